"""Time and memory at ten times the benchmark's sizes. This runs on every rank."""

import statistics
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from tools.benchmarks.ops import local_norm_contenders, norm_path_contenders, split_dim_contenders
from tools.benchmarks.timing import OURS, check, device, take_turns

FACTORS = (1, 2, 5, 10)
# Each makes contenders for so many rows, starting from the largest size that the benchmark times.
WORK: dict[str, tuple[int, Callable[[int], Any]]] = {
    "norm path": (2048, norm_path_contenders),
    "local add + RMSNorm": (512, lambda rows: local_norm_contenders("RMSNorm", torch.float32, rows)),
    "softmax over the split dim": (64, lambda rows: split_dim_contenders("softmax", rows)),
    "layer_norm over the split dim": (64, lambda rows: split_dim_contenders("layer_norm", rows)),
}


class Point(NamedTuple):
    rows: int
    seconds: float
    peak_bytes: int
    clone_seconds: float  # for a tensor of that many bytes, which shows what caches and the allocator do


def peak_bytes(run: Callable[[], Any]) -> int:
    """The most that one call has allocated through torch at any time, results included."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
    mine = [each for each in events if each.device_type().name.lower() == device().type]
    return max(accumulate(each.nbytes() for each in sorted(mine, key=lambda each: each.start_ns())), default=0)


def growth(rounds: int) -> dict[str, list[Point]]:
    found: dict[str, list[Point]] = {work: [] for work in WORK}
    for work, (base, make) in WORK.items():
        for rows in (base * factor for factor in FACTORS):
            contenders, expected = make(rows)
            ours = contenders[OURS]
            check({OURS: ours}, expected)
            peak = peak_bytes(ours)
            samples = take_turns({OURS: ours, "clone": torch.ones(peak // 4, device=device()).clone}, rounds)
            found[work].append(Point(rows, statistics.median(samples[OURS]), peak, statistics.median(samples["clone"])))
    return found
