"""Split a Hugging Face model over ranks, and stream its greedy reply."""

import argparse
import os
import re
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from sharded.cli.ranks import is_launched, run_on_ranks
from sharded.comm import group_of, trace
from sharded.launch.joining import DEVICES
from sharded.models.families import family_for
from sharded.models.pretrained import from_pretrained, import_transformers
from sharded.tensor.sharded_tensor import ShardedTensor

DTYPES = {"float32": "float32", "fp32": "float32", "bfloat16": "bfloat16", "bf16": "bfloat16"}
DTYPES |= {"float16": "float16", "fp16": "float16"}


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder (%(default)s)")
    add("--ranks", type=_positive, help="how many ranks to start (2, or 1 on a single GPU; under torchrun, its own)")
    add("--device", type=str.lower, choices=DEVICES, help="where they run (cuda, if there is a usable GPU for each)")
    add("--prompt", default="Explain in two sentences why the sky is blue.", help="sent as a chat message, if possible")
    add("--max-new-tokens", type=_positive, default=64, help="the longest reply (%(default)s)")
    add("--dtype", type=str.lower, choices=DTYPES, default="float32", help="of the weights (%(default)s)")
    add("--check", action="store_true", help="compare with one process, and exit with 1 if the text differs")


def run(args: argparse.Namespace) -> int:
    if is_launched() and args.ranks not in (None, int(os.environ["WORLD_SIZE"])):
        raise ValueError(f"--ranks is {args.ranks}, but the launcher started {os.environ['WORLD_SIZE']}")
    _check_model(args.model)
    return run_on_ranks(_generate, args, args.ranks, args.device)


def _quiet_transformers() -> Any:
    transformers = import_transformers()
    import huggingface_hub

    # Their warnings would repeat on every rank, and for each retry of a download.
    transformers.logging.set_verbosity_error()
    huggingface_hub.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return transformers


def _check_model(name: str) -> None:
    """Fails before any rank starts."""
    try:
        config = _quiet_transformers().AutoConfig.from_pretrained(name, trust_remote_code=False)
    except ImportError:
        raise
    except Exception as error:  # the hub's client has error types of its own
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise OSError(f"can't load the model {name!r}; check its name and the network. {reason}") from None
    family_for(config)


def _encode(tokenizer: Any, prompt: str) -> Any:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    if inputs["input_ids"].numel() == 0:
        raise ValueError("the prompt is empty")
    return inputs


def _greedy(model: Any, inputs: Any, args: argparse.Namespace, streamer: Any = None) -> torch.Tensor:
    with torch.inference_mode():
        ids = model.generate(
            **inputs, max_new_tokens=args.max_new_tokens, do_sample=False, num_beams=1, streamer=streamer
        )
    return ids[0, inputs["input_ids"].shape[1] :]


def peak_rss() -> int:
    """The most memory that this process has held, in bytes."""
    # Linux's getrusage counts the process that started this one too, but some containers' /proc has nothing better.
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return 1024 * int(found[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _generate(args: argparse.Namespace) -> int:
    transformers, group = _quiet_transformers(), group_of(None)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    inputs = _encode(tokenizer, args.prompt).to(group.default_device)
    model = from_pretrained(args.model, dtype=DTYPES[args.dtype])
    held = group.all_gather_json(
        sum((p._local if isinstance(p, ShardedTensor) else p).nbytes for p in model.parameters())
    )
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    start = time.perf_counter()
    with trace() as collectives:
        tokens = _greedy(model, inputs, args, streamer if group.rank == 0 else None)
    seconds = time.perf_counter() - start
    peaks = group.all_gather_json(peak_rss())
    if group.rank != 0:
        return 0

    whole = sum(parameter.nbytes for parameter in model.parameters())
    print(
        f"\n{len(tokens)} tokens in {seconds:.2f} s on {group.size} rank{'s' * (group.size > 1)}: "
        f"{len(tokens) / seconds:.1f} tokens/s, with the prompt of {inputs['input_ids'].shape[1]} tokens",
        f"weight bytes a rank: {'; '.join(f'{size:,}' for size in held)} (the whole model: {whole:,})",
        f"peak RSS bytes a rank: {'; '.join(f'{size:,}' for size in peaks)}",
        f"collectives on rank 0:\n{collectives}",
        sep="\n",
        file=sys.stderr,
    )
    return _check(tokens, inputs, args) if args.check else 0


def _check(tokens: torch.Tensor, inputs: Any, args: argparse.Namespace) -> int:
    single = import_transformers().AutoModelForCausalLM.from_pretrained(args.model, dtype=DTYPES[args.dtype])
    expected = _greedy(single.to(tokens.device), inputs, args)
    if torch.equal(tokens, expected):
        print(f"check passed: all {len(tokens)} tokens match one process", file=sys.stderr)
        return 0
    first = next(index for index, (ours, theirs) in enumerate(zip(tokens, expected, strict=False)) if ours != theirs)
    hint = "" if DTYPES[args.dtype] == "float32" else "; in half precision, rounding alone can cause that"
    print(f"check failed: token {first + 1} differs from one process{hint}", file=sys.stderr)
    return 1
