"""Contenders take turns in one run, after their results are checked to agree."""

import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from sharded.launch.joining import why_too_few_gpus, why_unusable

RANKS = 2
OURS, EAGER = "sharded", "sharded, eager"

Contenders = dict[str, Callable[[], Any]]
Timers = dict[str, Callable[[], float]]  # each does its work once, and returns the seconds
Samples = dict[str, list[float]]


class Row(NamedTuple):
    """Seconds in each round, for each contender. Ours is first."""

    work: str
    samples: Samples

    def median(self, name: str) -> float:
        return statistics.median(self.samples[name])

    def ratios(self) -> dict[str, float]:
        """How many times as long each peer takes."""
        ours, *peers = self.samples
        return {peer: self.median(peer) / self.median(ours) for peer in peers}


@cache
def device() -> torch.device:
    """Of the ranks, and of the one process that they are compared with."""
    has_gpus = not why_too_few_gpus(RANKS) and not why_unusable(dist.get_rank() if dist.is_initialized() else 0)
    return torch.device("cuda" if has_gpus else "cpu")


def now() -> float:
    if device().type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def whole(result: Any) -> Any:
    if isinstance(result, tuple | list):
        return [whole(each) for each in result]
    return result.full_tensor() if hasattr(result, "full_tensor") else result


def turn(contender: Callable[[], Any], calls: int) -> float:
    """Seconds a call, on the slowest rank."""
    dist.barrier()
    start = now()
    for _ in range(calls):
        contender()
    slowest = torch.tensor((now() - start) / calls, dtype=torch.float64, device=device())
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def check(contenders: Contenders, expected: Any, **tolerances: float) -> None:
    for name, contender in contenders.items():
        torch.testing.assert_close(whole(contender()), expected, msg=lambda text: f"{name}: {text}", **tolerances)  # noqa: B023


def in_turns(timers: Timers, rounds: int) -> Samples:
    samples: Samples = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            samples[name].append(timer())
    return samples


def take_turns(contenders: Contenders, rounds: int, turn_seconds: float = 0.1) -> Samples:
    """Every rank must call this."""
    calls = {name: max(2, int(turn_seconds / turn(contender, 3))) for name, contender in contenders.items()}
    return in_turns({name: partial(turn, contender, calls[name]) for name, contender in contenders.items()}, rounds)
