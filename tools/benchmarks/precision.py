"""Half precision beside our own fp32, and packed weights beside llama.cpp's."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import sharded
from tools.benchmarks import llama_cpp
from tools.benchmarks.models import MODEL, ONE_PROCESS, PREFILL_TOKENS, PROMPT_TOKENS, decode, load, model, prefill
from tools.benchmarks.timing import OURS, RANKS, Row, Timers, device, in_turns

BATCH, FP32 = 32, "our fp32"
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
QUANTISED = {"int8": "Q8_0", "int4": "Q4_0"}  # compressed-tensors' scales are for a row and for 32 columns


def _timer(
    pool: sharded.Pool, work: Callable[..., tuple[torch.Tensor, float]], **options: object
) -> Callable[[], float]:
    """Its first call, which may load a model or record a step, is done here."""

    def seconds() -> float:
        return max(each for _, each in pool.run(partial(work, OURS, **options)))

    seconds()
    return seconds


def _check(pool: sharded.Pool, expected: torch.Tensor, **options: object) -> None:
    """By the logits, since rounding may change the tokens."""
    found = pool.run(partial(prefill, OURS, **options))[0][0].float()
    error = (found.softmax(-1) - expected.softmax(-1)).abs().sum()
    assert error < 0.2, f"{options} moves the next token's probabilities by {error} in all"


def _half_precision(pool: sharded.Pool, rounds: int) -> Iterator[Row]:
    expected = pool.run(prefill, OURS)[0][0]
    for dtype in HALVES.values():
        _check(pool, expected, dtype=dtype)
    works = {f"prefill of {PREFILL_TOKENS} tokens": prefill, f"decode of {BATCH}, a step": partial(decode, batch=BATCH)}
    for what, work in works.items():
        timers = {name: _timer(pool, work, dtype=dtype) for name, dtype in {FP32: torch.float32, **HALVES}.items()}
        samples = in_turns(timers, rounds)
        for name in HALVES:
            yield Row(f"{name} {what}", {OURS: samples[name], FP32: samples[FP32]})


def _write_quantised(folder: Path, kind: str) -> torch.Tensor:
    """With the head too, as in llama.cpp. Returns the logits of a plain model with the weights that it stands for."""
    from tests.models.quantised_files import compress, is_projection

    plain = load(ONE_PROCESS, MODEL, torch.bfloat16).cpu()
    plain.config.tie_word_embeddings = False
    plain.lm_head.weight = torch.nn.Parameter(plain.lm_head.weight.detach().clone())
    plain.save_pretrained(folder)
    meant = compress(folder, kind, lambda key, tensor: key == "lm_head.weight" or is_projection(key, tensor))
    plain.float().load_state_dict(meant, strict=False)
    with torch.no_grad():
        return plain(torch.arange(100, 100 + PREFILL_TOKENS)[None], logits_to_keep=1).logits


def _packed(pool: sharded.Pool, folder: Path, rounds: int) -> Iterator[Row]:
    if why_not := llama_cpp.why_missing() if device().type == "cpu" else "the ranks are on GPUs":
        print(f"{llama_cpp.NAME} is left out, because {why_not}")
    else:
        llama_cpp.write(model(ONE_PROCESS), folder / "model.gguf")
    for kind, peers_kind in QUANTISED.items():
        options = {"name": str(folder / kind), "dtype": torch.bfloat16}
        _check(pool, _write_quantised(folder / kind, kind), **options)
        timers: Timers = {OURS: _timer(pool, decode, **options)}
        if not why_not:
            path = llama_cpp.quantised(folder / "model.gguf", peers_kind)
            timers[f"{llama_cpp.NAME} {peers_kind}"] = llama_cpp.timer(path, 1, PROMPT_TOKENS)
        yield Row(f"{kind} decode, a token", in_turns(timers, rounds))


def precision(rounds: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, sharded.Pool(RANKS, device=device().type) as pool:
        yield from _half_precision(pool, min(rounds, 5))
        yield from _packed(pool, Path(folder), rounds)
