"""The graph pass, before and after, and the time that it and the reshard planner take."""

import itertools
import time

import torch

import sharded
from sharded.layout import moves, planner
from sharded.tensor import plans
from tools.benchmarks import llama_block
from tools.benchmarks.timing import OURS, Row, check, device, take_turns


def graph_pass(rounds: int) -> list[Row]:
    """Runs on every rank."""
    rows = []
    for tokens in 8, 256:
        before, after, x = llama_block.before_and_after(tokens, device=device())
        contenders = {OURS: lambda: after(x), "before the pass": lambda: before(x)}  # noqa: B023
        check(contenders, before(x), rtol=1e-4, atol=1e-4)
        rows.append(Row(f"4 Llama layers after the graph pass, {tokens} tokens", take_turns(contenders, rounds, 0.3)))
    timers = {f"{layers} layers": llama_block.pass_timer(layers) for layers in (10, 100)}
    return [*rows, Row("running the graph pass", {name: [timer() for _ in range(3)] for name, timer in timers.items()})]


def _cold(shape: tuple[int, ...], mesh: sharded.Mesh, source: str, target: str, **options: object) -> float:
    for cached in planner.find_moves, plans._plan, moves._lengths_near:
        cached.cache_clear()
    start = time.perf_counter()
    specs = sharded.MeshShardingSpec(mesh, source), sharded.MeshShardingSpec(mesh, target)
    str(sharded.plan_reshard(shape, *specs, dtype=torch.float32, **options))
    return time.perf_counter() - start


def reshard_planner() -> list[Row]:
    """A sample for each pair of layouts, with empty caches."""
    layouts = ["R,R,R", "R,S01,R", "S01,R,R", "R,R,S10", "S0,S1,R", "S1,R,S0", "R,S0,R"]
    pairs, small, large = list(itertools.permutations(layouts, 2)), sharded.Mesh((4, 4)), sharded.Mesh((32, 32))
    modes = {"direct": {}, "single-axis": {"direct": False}, "unequal axes": {"bandwidth": (1e9, 1e11)}}
    rows = [
        Row(f"planning on 4 x 4, {mode}", {OURS: [_cold((64, 32, 16), small, *pair, **options) for pair in pairs]})
        for mode, options in modes.items()
    ]
    return [*rows, Row("planning on 32 x 32, direct", {OURS: [_cold((4096,) * 3, large, *pair) for pair in pairs]})]
