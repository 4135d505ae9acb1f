"""How a split follows its dim through views."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from sharded.layout import Layout, Split, box_shape
from sharded.mesh import Mesh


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


class Walk(NamedTuple):
    """How one dim of a view runs through its base: along `dim`, `step` apart. With no `dim` it stands still."""

    length: int
    dim: int | None = None
    step: int = 0


def strided(layout: Layout, starts: Sequence[int], walks: Sequence[Walk]) -> Layout:
    """A view that begins at the index `starts`. Every element stays with its owner."""
    shape = [walk.length for walk in walks]
    splits: list[Split | None] = [None] * len(walks)
    owner = layout.owner
    for dim, split in enumerate(layout.splits):
        if split is None:
            continue
        new_dim = next((index for index, walk in enumerate(walks) if walk.dim == dim), None)
        if new_dim is None:
            owner = next(rank for rank, (low, high) in enumerate(layout.spans(dim)) if low <= starts[dim] < high)
            continue
        length, _, step = walks[new_dim]
        spans = (tuple(min(max(-((starts[dim] - edge) // step), 0), length) for edge in span) for span in split.spans)
        splits[new_dim] = Split.of(split.axes, spans, length)  # type: ignore[arg-type]
    return Layout(layout.mesh, shape, splits, layout.pending) if owner is None else held_by(owner, layout.mesh, shape)


def held_by(owner: int, mesh: Mesh, shape: Sequence[int]) -> Layout:
    """All of a tensor on one rank."""
    if not shape:
        return Layout(mesh, (), owner=owner)
    axes = tuple(range(len(mesh.shape)))
    return Layout(mesh, shape).with_split(0, Split.from_sizes(axes, mesh.size, [owner], shape[:1]))


def reshaped(layout: Layout, shape: Sequence[int]) -> tuple[Layout, Layout]:
    """The layout that the input needs, which is its own wherever spans can express the result, and the result's."""
    if layout.owner is not None or (layout.split_dims and not shape):
        holds = (rank for rank in range(layout.mesh.size) if 0 not in layout.local_shape(rank))
        return layout, held_by(next(holds) if layout.owner is None else layout.owner, layout.mesh, shape)
    before: list[Split | None] = [None] * len(layout.shape)
    after: list[Split | None] = [None] * len(shape)
    for dim, split in enumerate(layout.splits):
        if split is None:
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
    return None


def _realign(old: Sequence[int], dim: int, split: Split, new: Sequence[int]) -> tuple[int, Split]:
    """A split that can be followed, on the nearest dim that starts where a dim of `new` does."""
    sole_holder = old[dim] in box_shape(split.spans)
    new_inner = {math.prod(new[:new_dim]): math.prod(new[new_dim + 1 :]) for new_dim in range(len(new))}
    dim = next(near for near in range(dim, -1, -1) if math.prod(old[:near]) in new_inner)
    if sole_holder:  # then everything can stay where it is
        return dim, Split.from_sizes(split.axes, len(split.spans), split.order[:1], [old[dim]])
    inner = math.prod(old[dim + 1 :])
    unit = math.lcm(inner, new_inner[math.prod(old[:dim])]) // inner
    return dim, split.rechunked(old[dim] // unit, unit)
