"""Times this library beside its peers. Contenders take turns in one run, after their results are checked to agree.

Usage: python tools/bench.py [--only norm|decode] [--rounds N]. Run it while the machine is otherwise idle.
"""

import argparse
import platform
import statistics
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import sharded
from sharded.launch import available_cores

RANKS = 2
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HIDDEN, EPS = 4096, 1e-5
PROMPT_TOKENS, NEW_TOKENS = 7, 32

Samples = dict[str, list[float]]


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.device_count() >= RANKS else "cpu")


def now() -> float:
    if device().type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def take_turns(contenders: dict[str, Callable[[], Any]], rounds: int, turn_seconds: float = 0.2) -> Samples:
    """Seconds a call in each round. Every rank must call this."""

    def turn(contender: Callable[[], Any], calls: int) -> float:
        dist.barrier()
        start = now()
        for _ in range(calls):
            contender()
        slowest = torch.tensor((now() - start) / calls, device=device())
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return slowest.item()

    calls = {name: max(3, int(turn_seconds / turn(contender, 5))) for name, contender in contenders.items()}
    samples: Samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            samples[name].append(turn(contender, calls[name]))
    return samples


@torch.no_grad()
def norm_path(tokens: int, rounds: int) -> Samples:
    """Pending sum → add → RMSNorm → gather. The residual is split by token, as between a model's layers."""
    torch.manual_seed(0)
    terms, residual = torch.randn(RANKS, tokens, HIDDEN, device=device()), torch.randn(tokens, HIDDEN, device=device())
    weight, term = torch.randn(HIDDEN, device=device()), terms[dist.get_rank()]
    ours = sharded.shard_tensor(residual, sharded.ChunkShardingSpec(0, range(RANKS)))
    mesh = init_device_mesh(device().type, (RANKS,))
    theirs, their_weight = distribute_tensor(residual, mesh, [Shard(0)]), distribute_tensor(weight, mesh, [Replicate()])

    def fused() -> torch.Tensor:
        return sharded.add_rms_norm(sharded.ShardedTensor.from_partial(term), ours, weight, EPS, gather=True)[0]

    def dtensor() -> torch.Tensor:
        total = DTensor.from_local(term, mesh, [Partial()], run_check=False).redistribute(mesh, [Shard(0)]) + theirs
        return F.rms_norm(total, (HIDDEN,), their_weight, EPS).full_tensor()

    contenders = {"sharded": fused, "DTensor": dtensor}
    for contender in contenders.values():
        torch.testing.assert_close(contender(), F.rms_norm(terms.sum(0) + residual, (HIDDEN,), weight, EPS))
    return take_turns(contenders, rounds)


@cache
def model(split: bool) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    load = sharded.from_pretrained if split else transformers.AutoModelForCausalLM.from_pretrained
    return load(MODEL, dtype=torch.float32).to(device())


class Clock:
    """A streamer for `generate` that notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, token: torch.Tensor) -> None:
        self.times.append(now())

    def end(self) -> None:
        pass


@torch.inference_mode()
def decode(language_model: Any) -> tuple[list[int], float]:
    """The tokens, and seconds for each after the first."""
    ids, clock = torch.arange(100, 100 + PROMPT_TOKENS, device=device())[None], Clock()
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    tokens = language_model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, streamer=clock, **lengths
    )
    return tokens[0].tolist(), (clock.times[-1] - clock.times[1]) / (NEW_TOKENS - 1)


def decode_on_rank() -> tuple[list[int], float]:
    return decode(model(True))


def compare_decode(pool: sharded.Pool, rounds: int) -> Samples:
    contenders = {"sharded": lambda: pool.run(decode_on_rank)[0], "one process": lambda: decode(model(False))}
    ours, theirs = (contender()[0] for contender in contenders.values())
    assert ours == theirs, "the contenders generate different tokens"
    samples: Samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            samples[name].append(contender()[1])
    return samples


def report(work: str, samples: Samples) -> None:
    def cell(name: str) -> str:
        milliseconds = [1000 * seconds for seconds in samples[name]]
        return f"{name} {statistics.median(milliseconds):.3g} ms ({min(milliseconds):.3g} to {max(milliseconds):.3g})"

    ours, peer = samples
    ratio = statistics.median(samples[peer]) / statistics.median(samples[ours])
    print(f"{work:32}{cell(ours):38}{cell(peer):38}{ratio:6.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["norm", "decode"])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    with sharded.Pool(RANKS) as pool:
        print(
            f"torch {torch.__version__}, {platform.machine()}, {available_cores()} cores, fp32 on {device().type}; "
            f"threads: {pool.run(torch.get_num_threads)} on the ranks, {torch.get_num_threads()} in one process; "
            f"median (range) of {args.rounds} rounds"
        )
        if args.only != "decode":
            for tokens in 2, 64, 512:
                report(f"norm path, {tokens} x {HIDDEN}", pool.run(norm_path, tokens, args.rounds)[0])
        if args.only != "norm":
            report("SmolLM2-135M decode, a token", compare_decode(pool, args.rounds))


if __name__ == "__main__":
    main()
