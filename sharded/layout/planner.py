"""Chooses the moves that take a tensor from one layout to another. Every rank finds the same ones."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, count

from sharded.layout.layout import Layout
from sharded.layout.moves import Costs, Move, direct_move, seconds, single_axis_moves

# The order of magnitude of a fast network: seconds, and bytes a second.
LATENCY, BANDWIDTH = 5e-6, 1e10
# The search takes time quadratic in this. Two axes on a tensor of up to 6 dims have fewer layouts.
_MAX_STOPS = 64
# A search's work is the number of moves that it prices, times the ranks. A limited search runs to its end if that is
# sure to stay within both limits. A larger one gets a short trial, as its target may be near.
MAX_MOVES, MAX_WORK = 120_000, 150_000_000
_TRIAL_WORK = 500_000
_OVERHEAD = 200  # of pricing a move, in ranks


@lru_cache(maxsize=1024)
def find_moves(
    source: Layout, target: Layout, costs: Costs | None = None, direct: bool = True, is_limited: bool = False
) -> tuple[Move, ...]:
    """Without `costs`, all axes are alike, and then nothing beats one direct move.

    With `is_limited`, a search that is too large raises ValueError.
    """
    if source is target:
        return ()
    if (dim := source.segmented_dim) is not None:
        joined = source.joined()
        first = Move("join" if joined.is_whole else "select", source.grid.axes, source, joined, dim)
        return first, *find_moves(joined, target)
    if (dim := target.segmented_dim) is not None:
        return *find_moves(source, target.whole()), Move("select", (), target.whole(), target, dim)
    if source.owner:
        spread = Layout(source.grid, (), (), source.pending)
        return Move("broadcast", source.owner.axes, source, spread), *find_moves(spread, target)
    source, target = _on_one_grid(source, target)
    if not set(target.pending) <= set(source.pending) or (target.pending and source.grid != target.grid):
        raise ValueError(f"a pending sum can be reduced, but not made: {source} can't become {target}")
    if source.grid != target.grid and source.pending:
        return *find_moves(source, source.summed()), *find_moves(source.summed(), target)
    if direct and (costs is None or source.grid != target.grid) and (move := direct_move(source, target)):
        return (move,)
    axes = len(source.grid.shape)
    stop_count = 0 if not direct else _MAX_STOPS if costs else 1
    most_moves = _most_moves(source, stop_count) if is_limited else math.inf
    if most_moves < stop_count + axes:  # too few to leave the source
        raise _too_large(source)
    stops = _nearby(target) if stop_count > 1 else [target] * stop_count
    return _search(source, target, costs or Costs((LATENCY,) * axes, (4 / BANDWIDTH,) * axes), stops, most_moves)


def _most_moves(source: Layout, stop_count: int) -> float:
    """How many moves a limited search may price."""
    axes, dims = len(source.grid.shape), len(source.shape)
    layouts = 0
    for splitting in range(axes + 1):
        orders = math.prod(range(dims, dims + splitting))  # each axis goes on some dim, anywhere among those before
        layouts += math.comb(axes, splitting) * orders * 2 ** min(len(source.pending), axes - splitting)
    moves = layouts * (axes * dims + min(stop_count, layouts))
    if moves <= MAX_MOVES and moves * source.grid.size <= MAX_WORK:
        return math.inf
    return _TRIAL_WORK // (source.grid.size + _OVERHEAD)


def _too_large(source: Layout) -> ValueError:
    return ValueError(
        f"the search for a plan is too large: with {len(source.shape)} dims, and {source.grid.size:,} ranks on "
        f"{len(source.grid.shape)} axes, it could pass the limit of {MAX_MOVES:,} moves, or {MAX_WORK:,} moves "
        "times ranks; use fewer of those, or sharded.plan_reshard, which has no such limit"
    )


def _on_one_grid(source: Layout, target: Layout) -> tuple[Layout, Layout]:
    if source.grid == target.grid:
        return source, target
    if len(target.grid.shape) > 1 and (lifted := source.on(target.grid)):
        return lifted, target
    return source, target.on(source.grid) or target


def _nearby(target: Layout) -> list[Layout]:
    """The layouts that are the fewest single-axis moves away, itself included."""
    found = [target]
    for layout in found:
        for move in single_axis_moves(layout):
            if move.target not in found:
                found.append(move.target)
            if len(found) == _MAX_STOPS:
                return found
    return found


def _search(
    source: Layout, target: Layout, costs: Costs, stops: Sequence[Layout], most_moves: float
) -> tuple[Move, ...]:
    """Dijkstra's search over single-axis moves, and direct moves to `stops`."""
    found, visited = count(), set()
    queue: list[tuple[float, int, int, Layout, tuple[Move, ...]]] = [(0.0, 0, next(found), source, ())]
    while queue:
        cost, _, _, layout, route = heapq.heappop(queue)
        if layout is target:
            return route
        if layout in visited:
            continue
        visited.add(layout)
        directs = (direct_move(layout, stop) for stop in stops if stop not in visited)
        for move in chain(single_axis_moves(layout, target), directs):
            most_moves -= 1
            if most_moves < 0:
                raise _too_large(source)
            if move and move.target not in visited and set(target.pending) <= set(move.target.pending):
                total = round(cost + seconds(move, costs), 15)  # so that a tie goes to the shorter route
                heapq.heappush(queue, (total, len(route), next(found), move.target, (*route, move)))
    raise ValueError(f"no single-axis moves lead from {source} to {target}, whose spans don't nest; use direct=True")
