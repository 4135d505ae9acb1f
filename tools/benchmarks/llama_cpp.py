"""llama.cpp as a peer, timed by its own benchmark programs.

conda-forge's build 9222 for x86-64 has no AVX kernels. A build from source is the stronger peer.
"""

import importlib.util
import json
import shutil
import statistics
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tools.benchmarks.timing import RANKS

NAME = "llama.cpp"
_RUNS, _STEPS = 3, 8  # its programs report the total of each run of steps


def why_missing() -> str:
    for program in "llama-bench", "llama-batched-bench", "llama-quantize":
        if not shutil.which(program):
            return f"{program} is not on PATH (conda-forge has it, in llama.cpp)"
    return "" if importlib.util.find_spec("gguf") else "the package gguf is not installed"


def write(model: Any, path: Path) -> None:
    """An fp32 Llama, with no tokenizer, since the benchmarks feed it random tokens."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().cpu()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, and not a head's two halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantised(path: Path, kind: str) -> Path:
    """A copy beside it, with every matrix in that kind."""
    target = path.with_stem(kind)
    subprocess.run(["llama-quantize", "--pure", path, target, kind], capture_output=True, check=True, timeout=600)
    return target


def _step_seconds(path: Path, batch: int, prompt_tokens: int, flash: int) -> float:
    if batch == 1:
        command = ["llama-bench", "-p", 0, "-d", prompt_tokens, "-n", _STEPS, "-r", _RUNS, "-o", "jsonl"]
    else:
        command = ["llama-batched-bench", "-npp", prompt_tokens, "-ntg", _STEPS, "--output-format", "jsonl"]
        command += ["-npl", ",".join([str(batch)] * _RUNS), "-c", batch * (prompt_tokens + _STEPS)]
    command += ["-m", path, "-t", RANKS, "-ngl", 0, "-fa", flash]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600)
    reports = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode or not reports:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    runs = [each / 1e9 for each in reports[0]["samples_ns"]] if batch == 1 else [each["t_tg"] for each in reports]
    return statistics.median(runs) / _STEPS


def timer(path: Path, batch: int, prompt_tokens: int) -> Callable[[], float]:
    """Gives the seconds of a decode step, with flash attention or without, whichever is faster for this work."""
    timers = [partial(_step_seconds, path, batch, prompt_tokens, flash) for flash in (0, 1)]
    return min(timers, key=lambda each: each())
