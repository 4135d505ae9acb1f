"""Split a Hugging Face model over ranks, and stream its reply."""

import argparse
import os
import re
import resource
import secrets
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sharded.cli import options
from sharded.cli.ranks import count_of_ranks, run_on_ranks
from sharded.comm import group_of, trace
from sharded.launch.joining import DEVICES, is_launched
from sharded.models.generation import Generation, Request, base_of, is_adapter, reference_reply
from sharded.models.quantised.formats import packed_weights
from sharded.nn.packed import stored_parts
from sharded.tensor.sharded_tensor import ShardedTensor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_RANKS = 64  # that the command starts itself, all on this host
MAX_NEW_TOKENS = 1_000_000
_COLDEST = 1e-5  # below it, the logits may overflow

_temperature = options.number(lambda value: value == 0 or value >= _COLDEST, f"0, or a number from {_COLDEST:g} up")
_top_k = options.whole_number(-1, 10**12, "a whole number of tokens, or 0 for all")
_top_p = options.number(lambda value: 0 < value <= 1, "a number above 0 and at most 1")
_min_p = options.number(lambda value: 0 <= value <= 1, "a number from 0 to 1")
_penalty = options.number(lambda value: 0.01 <= value <= 100, "a number from 0.01 to 100, where 1 changes nothing")
_seed = options.whole_number(0, 2**64 - 1, "a whole number from 0 to 2**64 - 1")


class _Reply(NamedTuple):
    tokens: list[int]
    device: torch.device
    dtype: torch.dtype
    is_quantised: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", type=options.name_or_folder, help=f"a name on the hub, or a folder ({MODEL}, or the adapter's base)")
    add("--adapter", type=options.name_or_folder, help="a PEFT adapter's folder, or its name on the hub")
    options.add_loading_arguments(parser, dtype="float32")
    add("--ranks", type=options.count, help="how many to start (2, or 1 on a single GPU; under torchrun, its own)")
    add("--device", type=str.lower, choices=DEVICES, help="where they run (cuda, if there is a usable GPU for each)")
    add("--prompt", default="Explain in two sentences why the sky is blue.", help="sent as a chat message, if possible")
    add("--system", "--system-prompt", help="a system message before it")
    add("--max-new-tokens", type=options.count, default=64, help="the longest reply (%(default)s)")
    add("--repetition-penalty", type=_penalty, help="above 1, tokens that have occurred become less likely")
    add("--compile", action="store_true", help="compile the decode step first; on a CPU that needs a C++ compiler")
    add("--check", action="store_true", help="compare with one process, and exit with 1 if the text differs")
    about = "The reply is greedy, unless one of the first five is given. The model's generation config has the rest."
    add = parser.add_argument_group("sampling", about).add_argument
    add("--sample", "--do-sample", action="store_true", help="sample as the model's generation config says")
    add("--temperature", type=_temperature, help="divides the logits; 0 is greedy")
    add("--top-k", type=_top_k, help="keep this many of the likeliest tokens; 0 keeps all")
    add("--top-p", type=_top_p, help="keep the likeliest tokens, until they add up to this probability")
    add("--min-p", type=_min_p, help="keep the tokens with at least this share of the likeliest one's probability")
    add("--seed", type=_seed, help="as for torch.manual_seed (a new one, which is printed)")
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
    args.request = _request(args)
    args.request.read_prompt()  # so that a wrong name or prompt fails before any rank starts
    reply = run_on_ranks(_generate, args, args.ranks, args.device)
    if reply is None or not args.check:
        return 0
    return _report_check(reply, reference_reply(args.request, reply.device))


def _request(args: argparse.Namespace) -> Request:
    model, adapter, revision = args.model, args.adapter, args.revision
    if model and not adapter and is_adapter(model):
        model, adapter = None, model
    if adapter:
        base, trained_on = base_of(adapter)
        if not (model or base):
            raise ValueError(f"the adapter {adapter} names no base model; pass --model")
        if model in (None, base):
            model, revision = base, revision or trained_on
    return Request(
        model=model or MODEL,
        adapter=adapter,
        hub_options={"revision": revision, "trust_remote_code": args.trust_remote_code},
        dtype=args.dtype,
        prompt=args.prompt,
        system=args.system,
        max_new_tokens=args.max_new_tokens,
        decoding=_decoding(args),
        seed=secrets.randbits(32) if args.seed is None else args.seed,
    )


def _decoding(args: argparse.Namespace) -> dict[str, Any]:
    """The options for `generate`."""
    top_k = args.top_k and max(args.top_k, 0)  # other tools keep all tokens with -1
    sampling = {"temperature": args.temperature, "top_k": top_k, "top_p": args.top_p, "min_p": args.min_p}
    given = {name: value for name, value in sampling.items() if value is not None}
    samples = bool(args.sample or given) and args.temperature != 0
    penalty = {"repetition_penalty": args.repetition_penalty} if args.repetition_penalty else {}
    return {"do_sample": samples, **(given if samples else {}), **penalty}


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


def _generate(args: argparse.Namespace) -> _Reply | None:
    """Runs on every rank. Only rank 0 returns the reply."""
    group = group_of(None)
    generation = Generation(args.request, group.default_device)
    stored = [part for named in generation.model.named_parameters() for _, part in stored_parts(*named)]
    weight_bytes = group.all_gather_json(sum(map(_local_bytes, stored)))
    if group.rank == 0 and generation.samples:
        print(f"sampling with --seed {args.request.seed}", file=sys.stderr, flush=True)
    if args.compile:
        _compile(generation, reports=group.rank == 0)
    start = time.perf_counter()
    with trace() as collectives:
        tokens = generation.reply(prints=group.rank == 0)
    seconds = time.perf_counter() - start
    peak_bytes = group.all_gather_json(peak_rss())
    if group.rank != 0:
        return None

    if len(tokens) == generation.room < args.max_new_tokens:
        print("\nthe reply ends here because the model's context is full", file=sys.stderr)
    whole_bytes = sum(each.nbytes for each in stored)
    print(
        f"\n{len(tokens)} tokens in {seconds:.2f} s on {count_of_ranks(group.size)}: "
        f"{len(tokens) / seconds:.1f} tokens/s, with the prompt of {generation.prompt_length} tokens",
        f"weight bytes a rank: {_sizes_text(weight_bytes)} (the whole model: {whole_bytes:,})",
        f"peak RSS bytes a rank: {_sizes_text(peak_bytes)}",
        f"collectives on rank 0:\n{collectives}",
        sep="\n",
        file=sys.stderr,
    )
    return _Reply(tokens, group.default_device, generation.model.dtype, bool(packed_weights(generation.model)))


def _compile(generation: Generation, reports: bool) -> None:
    if reports:
        print("compiling the decode step, which may take minutes the first time", file=sys.stderr, flush=True)
    start = time.perf_counter()
    generation.compile()
    if reports:
        print(f"compiled in {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)


def _report_check(reply: _Reply, expected: list[int]) -> int:
    tokens = reply.tokens
    if tokens == expected:
        print(f"check passed: all {len(tokens)} tokens match one process", file=sys.stderr)
        return 0
    first = next(index for index, (ours, theirs) in enumerate(zip(tokens, expected, strict=False)) if ours != theirs)
    hint = "" if reply.dtype is torch.float32 else "; in half precision, rounding alone can cause that"
    if reply.is_quantised:
        hint += "; that process unpacks with transformers' own code, which misreads fp8 weights with a short last block"
    print(f"check failed: token {first + 1} differs from one process{hint}", file=sys.stderr)
    return 1
