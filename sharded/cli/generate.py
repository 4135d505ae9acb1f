"""Split a Hugging Face model over ranks, and stream its greedy reply."""

import argparse
import os
import re
import reprlib
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

from sharded.cli.ranks import count_of_ranks, run_on_ranks
from sharded.comm import group_of, trace
from sharded.launch.joining import DEVICES, is_launched
from sharded.models.generation import Generation, read_prompt
from sharded.tensor.sharded_tensor import ShardedTensor

DTYPES = {
    "float32": "float32",
    "fp32": "float32",
    "bfloat16": "bfloat16",
    "bf16": "bfloat16",
    "float16": "float16",
    "fp16": "float16",
}
MAX_RANKS = 64  # that the command starts itself, all on this host
MAX_NEW_TOKENS = 1_000_000


def _count(text: str) -> int:
    digits = re.fullmatch(r"\s*\+?(\d{1,12}|\d{1,3}([,_]\d{3}){1,3})\s*", text)
    if not digits or (count := int(digits[1].replace(",", ""))) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to its limit, not {reprlib.repr(text)}")
    return count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder (%(default)s)")
    add("--ranks", type=_count, help="how many ranks to start (2, or 1 on a single GPU; under torchrun, its own)")
    add("--device", type=str.lower, choices=DEVICES, help="where they run (cuda, if there is a usable GPU for each)")
    add("--prompt", default="Explain in two sentences why the sky is blue.", help="sent as a chat message, if possible")
    add("--max-new-tokens", type=_count, default=64, help="the longest reply (%(default)s)")
    add("--dtype", type=str.lower, choices=DTYPES, default="float32", help="of the weights (%(default)s)")
    add("--compile", action="store_true", help="compile the decode step first; on a CPU that needs a C++ compiler")
    add("--check", action="store_true", help="compare with one process, and exit with 1 if the text differs")
    parser.epilog = (
        f"Limits: {MAX_RANKS} ranks (any number under torchrun), and {MAX_NEW_TOKENS:,} new tokens. The prompt must be "
        "UTF-8 and fit the model's context, and the reply ends when that is full. "
        "Exits with 2 for input that is unusable or exceeds a limit."
    )


def run(args: argparse.Namespace) -> int:
    if is_launched() and args.ranks not in (None, int(os.environ["WORLD_SIZE"])):
        raise ValueError(f"--ranks is {args.ranks}, but the launcher started {os.environ['WORLD_SIZE']}")
    if not is_launched() and args.ranks is not None and args.ranks > MAX_RANKS:
        raise ValueError(f"--ranks is {args.ranks:,}, but the limit is {MAX_RANKS}; use torchrun for more")
    if args.max_new_tokens > MAX_NEW_TOKENS:
        raise ValueError(f"--max-new-tokens is {args.max_new_tokens:,}, but the limit is {MAX_NEW_TOKENS:,}")
    args.model = os.path.expanduser(args.model)
    read_prompt(args.model, args.prompt)  # so that a wrong name or prompt fails before any rank starts
    return run_on_ranks(_generate, args, args.ranks, args.device)


def peak_rss() -> int:
    """The most memory that this process has held, in bytes."""
    # Linux's getrusage counts the process that started this one too, but some containers' /proc has nothing better.
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return 1024 * int(found[1])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak  # macOS counts bytes, and Linux KiB


def _local_bytes(parameter: torch.Tensor) -> int:
    if isinstance(parameter, ShardedTensor):
        return parameter.local_tensor().nbytes
    return parameter.nbytes


def _sizes_text(sizes: list[int]) -> str:
    return "; ".join(f"{size:,}" for size in sizes)


def _generate(args: argparse.Namespace) -> int:
    """Runs on every rank, and returns the exit status."""
    group = group_of(None)
    generation = Generation(args.model, args.prompt, DTYPES[args.dtype], args.max_new_tokens, args.compile)
    weight_bytes = group.all_gather_json(sum(_local_bytes(parameter) for parameter in generation.model.parameters()))
    if args.compile:
        _compile(generation, reports=group.rank == 0)
    start = time.perf_counter()
    with trace() as collectives:
        tokens = generation.stream_reply()
    seconds = time.perf_counter() - start
    peak_bytes = group.all_gather_json(peak_rss())
    if group.rank != 0:
        return 0

    if len(tokens) == generation.room < args.max_new_tokens:
        print("\nthe reply ends here because the model's context is full", file=sys.stderr)
    whole_bytes = sum(parameter.nbytes for parameter in generation.model.parameters())
    print(
        f"\n{len(tokens)} tokens in {seconds:.2f} s on {count_of_ranks(group.size)}: "
        f"{len(tokens) / seconds:.1f} tokens/s, with the prompt of {generation.prompt_length} tokens",
        f"weight bytes a rank: {_sizes_text(weight_bytes)} (the whole model: {whole_bytes:,})",
        f"peak RSS bytes a rank: {_sizes_text(peak_bytes)}",
        f"collectives on rank 0:\n{collectives}",
        sep="\n",
        file=sys.stderr,
    )
    if not args.check:
        return 0
    return _report_check(tokens, generation.reference_reply(tokens.device), DTYPES[args.dtype])


def _compile(generation: Generation, reports: bool) -> None:
    if reports:
        print("compiling the decode step, which may take minutes the first time", file=sys.stderr, flush=True)
    start = time.perf_counter()
    generation.compile()
    if reports:
        print(f"compiled in {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)


def _report_check(tokens: torch.Tensor, expected: torch.Tensor, dtype: str) -> int:
    if torch.equal(tokens, expected):
        print(f"check passed: all {len(tokens)} tokens match one process", file=sys.stderr)
        return 0
    first = next(index for index, (ours, theirs) in enumerate(zip(tokens, expected, strict=False)) if ours != theirs)
    hint = "" if dtype == "float32" else "; in half precision, rounding alone can cause that"
    print(f"check failed: token {first + 1} differs from one process{hint}", file=sys.stderr)
    return 1
