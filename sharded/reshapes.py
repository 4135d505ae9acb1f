"""How a split follows its dim through views."""

import math
from collections.abc import Sequence

from sharded.layout import Layout, Split, box_shape


def permuted(layout: Layout, order: Sequence[int]) -> Layout:
    shape, splits = [layout.shape[dim] for dim in order], [layout.splits[dim] for dim in order]
    return Layout(layout.mesh, shape, splits, layout.pending)


def narrowed(layout: Layout, dim: int, start: int, length: int) -> Layout:
    """Every element stays with its owner."""
    shape, splits = list(layout.shape), list(layout.splits)
    shape[dim] = length
    if split := splits[dim]:
        spans = ((max(low - start, 0), min(high - start, length)) for low, high in split.spans)
        splits[dim] = Split.of(split.axes, spans, length)
    return Layout(layout.mesh, shape, splits, layout.pending)


def reshaped(layout: Layout, shape: Sequence[int]) -> tuple[Layout, Layout]:
    """The layout that the input needs, which is its own wherever spans can express the result, and the result's."""
    before: list[Split | None] = [None] * len(layout.shape)
    after: list[Split | None] = [None] * len(shape)
    for dim, split in enumerate(layout.splits):
        if split is None or not shape:
            continue
        old_dim, old_split = dim, split
        followed = _follow(layout.shape, dim, split, shape)
        if followed is None:
            old_dim, old_split = _realign(layout.shape, dim, split, shape)
            followed = _follow(layout.shape, old_dim, old_split, shape)
        # Where two splits would meet in one dim, the later is given up.
        if followed and before[old_dim] is None and after[followed[0]] is None:
            before[old_dim], after[followed[0]] = old_split, followed[1]
    return Layout(layout.mesh, layout.shape, before, layout.pending), Layout(layout.mesh, shape, after, layout.pending)


def _follow(old: Sequence[int], dim: int, split: Split, new: Sequence[int]) -> tuple[int, Split] | None:
    """The dim and split of `new` that give each rank the elements it has."""
    outer, inner = math.prod(old[:dim]), math.prod(old[dim + 1 :])
    # Several dims start at the same place when some have size 1. Prefer an equal length, a long one, a near one.
    starting_here = [new_dim for new_dim in range(len(new)) if math.prod(new[:new_dim]) == outer]
    starting_here.sort(key=lambda new_dim: (new[new_dim] != old[dim], new[new_dim] == 1, abs(new_dim - dim)))
    if 0 in old:
        new_dim = (starting_here or [0])[0]
        return new_dim, split if new[new_dim] == old[dim] else split.rechunked(new[new_dim], 1)
    for new_dim in starting_here:
        unit = math.prod(new[new_dim + 1 :])
        if all(edge * inner % unit == 0 for span in split.spans for edge in span):
            spans = ((start * inner // unit, stop * inner // unit) for start, stop in split.spans)
            return new_dim, Split.of(split.axes, spans, new[new_dim])
    if old[dim] in box_shape(split.spans):  # one rank holds everything
        spans = ((0, new[0] if start < stop else 0) for start, stop in split.spans)
        return 0, Split.of(split.axes, spans, new[0])
    return None


def _realign(old: Sequence[int], dim: int, split: Split, new: Sequence[int]) -> tuple[int, Split]:
    """A split that can be followed, on the nearest dim that starts where a dim of `new` does."""
    new_inner = {math.prod(new[:new_dim]): math.prod(new[new_dim + 1 :]) for new_dim in range(len(new))}
    dim = next(near for near in range(dim, -1, -1) if math.prod(old[:near]) in new_inner)
    inner = math.prod(old[dim + 1 :])
    unit = math.lcm(inner, new_inner[math.prod(old[:dim])]) // inner
    return dim, split.rechunked(old[dim] // unit, unit)
