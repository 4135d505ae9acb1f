"""The collectives that take a tensor from one layout to another, and what each of them moves."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from operator import mul
from typing import Literal, NamedTuple

from sharded.layout.grid import Axes, Grid
from sharded.layout.layout import Layout
from sharded.layout.spans import Box, Span, box_shape
from sharded.layout.split import Split, refined


class Move(NamedTuple):
    """One collective, or a step that needs none: a slice or a select.

    Two kinds serve segments. A select picks the target's spans out of the source's, and a join gathers segments into
    the whole tensor.
    """

    kind: Literal["slice", "all_gather", "all_to_all", "all_reduce", "reduce_scatter", "broadcast", "select", "join"]
    axes: Axes  # of the source's grid
    source: Layout
    target: Layout
    dim: int = 0  # of an all-gather, a reduce-scatter, a select or a join


class Costs(NamedTuple):
    """For each mesh axis, the seconds that a collective takes to start, and then for each element received."""

    latency: tuple[float, ...]
    per_element: tuple[float, ...]


def intersect(a: Box, b: Box) -> Box | None:
    common = tuple((max(s[0], t[0]), min(s[1], t[1])) for s, t in zip(a, b, strict=True))
    return common if all(start < stop for start, stop in common) else None


def transfer(source: Layout, target: Layout, sender: int, receiver: int) -> Box | None:
    """What `sender` gives `receiver`. Of several ranks with the same data, the one in line with the receiver sends."""
    line = source.grid.positions(source.grid.others(source.axes_of(source.split_dims)))
    return intersect(source.box(sender), target.box(receiver)) if line[sender] == line[receiver] else None


@lru_cache(maxsize=1024)
def _lengths_near(grid: Grid, split: Split | None, target: Layout, fixed: Axes) -> tuple[int, ...]:
    """For each rank, how much of its span of a 1-D `target` lies with the ranks in its position along `fixed`."""
    wanted = target.spans(0)
    if not (split and fixed):
        return box_shape(wanted)
    lines: list[set[Span]] = [set() for _ in range(grid.extent(fixed))]
    for line, position in zip(grid.positions(fixed), grid.positions(split.axes), strict=True):
        lines[line].add(split.spans[position])
    spans = [tuple(sorted(line)) for line in lines]
    totals = [[0, *accumulate(box_shape(line))] for line in spans]

    def below(line: int, edge: int) -> int:
        """How many indices before `edge` the ranks of that line hold."""
        begun = bisect_right(spans[line], (edge, -1))
        if not begun:
            return 0
        past_the_edge = max(spans[line][begun - 1][1] - edge, 0)
        return totals[line][begun] - past_the_edge

    return tuple(below(line, b) - below(line, a) for line, (a, b) in zip(grid.positions(fixed), wanted, strict=True))


def _elements_near(source: Layout, target: Layout, fixed: Axes) -> list[int]:
    """For each rank, the elements of its target that it can get without crossing the axes in `fixed`."""
    whole_dims = [dim for dim, splits in enumerate(zip(source.splits, target.splits, strict=True)) if not any(splits)]
    counts = [math.prod(source.shape[dim] for dim in whole_dims)] * source.grid.size
    for dim, split in enumerate(source.splits):
        if dim not in whole_dims:
            fixed_here = tuple(axis for axis in split.axes if axis in fixed) if split else ()
            wanted = Layout(target.grid, (target.shape[dim],), (target.splits[dim],))
            counts = list(
                map(mul, counts, _lengths_near(source.grid, split if fixed_here else None, wanted, fixed_here))
            )
    return counts


def crossed_axes(source: Layout, target: Layout) -> Axes:
    wanted = _elements_near(source, target, ())
    return tuple(
        axis for axis in source.axes_of(source.split_dims) if _elements_near(source, target, (axis,)) != wanted
    )


def is_local(source: Layout, target: Layout) -> bool:
    """Whether every rank already holds its part of `target`."""
    return not crossed_axes(source, target)


def same_shards(a: Layout, b: Layout) -> bool:
    boxes = (a.boxes(rank) == b.boxes(rank) for rank in range(a.grid.size))
    return a is b or ((a.pending, a.owner) == (b.pending, b.owner) and all(boxes))


def direct_move(source: Layout, target: Layout) -> Move | None:
    """One collective that does it all. Without a sum to reduce there is always one: the exchange of boxes."""
    changed = [dim for dim, split in enumerate(source.splits) if split != target.splits[dim]]
    if reduced := tuple(axis for axis in source.pending if axis not in target.pending):
        summed = source.summed(reduced)
        if target is summed:
            return Move("all_reduce", reduced, source, target)
        if len(changed) == 1 and target.coarsened(changed[0], reduced) is summed:
            return Move("reduce_scatter", reduced, source, target, changed[0])
        return None
    if not (axes := crossed_axes(source, target)):
        return Move("slice", (), source, target)
    if len(changed) == 1:
        dim, kept = changed[0], target.axes_of(changed)
        gathered = tuple(axis for axis in source.axes_of(changed) if axis not in kept)
        if gathered and source.coarsened(dim, gathered) is target:
            return Move("all_gather", gathered, source, target, dim)
    return Move("all_to_all", axes, source, target)


def single_axis_moves(source: Layout, goal: Layout | None = None) -> Iterator[Move]:
    """Every move from `source` that uses one axis of the grid.

    An axis that starts to split a dim becomes its minor axis, and only the minor axis can stop splitting it. New spans
    are standard chunks, or those that the `goal` has.
    """

    def split_further(layout: Layout, axis: int) -> Iterator[tuple[int, Layout]]:
        for dim, split in enumerate(layout.splits):
            yield dim, layout.with_split(dim, refined(layout.grid, split, layout.shape[dim], (axis,)))
            if goal is None or (final := goal.splits[dim]) is None or axis not in final.axes:
                continue
            later_axes = final.axes[final.axes.index(axis) + 1 :]
            if stage := goal.coarsened(dim, later_axes):
                cut = layout.with_split(dim, stage.splits[dim])
                if cut.coarsened(dim, (axis,)) is layout:
                    yield dim, cut

    for axis in source.replica_axes:
        yield from (Move("slice", (axis,), source, target) for _, target in split_further(source, axis))
    for axis in source.pending:
        summed = source.summed((axis,))
        yield Move("all_reduce", (axis,), source, summed)
        yield from (Move("reduce_scatter", (axis,), source, target, dim) for dim, target in split_further(summed, axis))
    for dim, split in enumerate(source.splits):
        if split and (gathered := source.coarsened(dim, minor := split.axes[-1:])):
            yield Move("all_gather", minor, source, gathered, dim)
            for new_dim, target in split_further(gathered, minor[0]):
                if target is not source and (new_dim != dim or goal):
                    yield Move("all_to_all", minor, source, target)


def received(move: Move) -> list[int]:
    """The elements that each rank gets from others, as `trace` counts them."""
    source, target, peers = move.source, move.target, move.source.grid.extent(move.axes)
    wanted = _elements_near(source, target, ())
    if move.kind == "reduce_scatter":
        return [count * (peers - 1) for count in wanted]
    if move.kind == "all_reduce":
        return [2 * count * (peers - 1) // peers for count in wanted]
    return [count - held for count, held in zip(wanted, _elements_near(source, target, move.axes), strict=True)]


def seconds(move: Move, costs: Costs) -> float:
    """The time of the slowest rank. Each element pays for the slowest axis that it crosses."""
    axes = sorted((axis for axis in move.axes if move.source.grid.shape[axis] > 1), key=costs.per_element.__getitem__)
    if move.kind == "slice" or not axes:
        return 0.0
    latency = max(costs.latency[axis] for axis in axes)
    if "reduce" in move.kind:
        return latency + max(received(move)) * costs.per_element[axes[-1]]
    near = _elements_near(move.source, move.target, ())
    times = [latency] * len(near)
    for at in reversed(range(len(axes))):
        far, near = near, _elements_near(move.source, move.target, tuple(axes[at:]))
        times = [time + (a - b) * costs.per_element[axes[at]] for time, a, b in zip(times, far, near, strict=True)]
    return max(times)
