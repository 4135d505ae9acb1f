"""How a split follows its dim through views."""

import math
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from sharded.layout.layout import Layout
from sharded.layout.spans import Box, Span, box_shape
from sharded.layout.split import Owner, Split


def permuted(layout: Layout, order: Sequence[int]) -> Layout:
    shape = [layout.shape[dim] for dim in order]
    splits = [layout.splits[dim] for dim in order]
    return Layout(layout.grid, shape, splits, layout.pending)


def narrowed(layout: Layout, dim: int, start: int, length: int) -> Layout:
    """The layout of `tensor.narrow(dim, start, length)`, in which every element stays with its owner."""
    shape, splits = list(layout.shape), list(layout.splits)
    shape[dim] = length
    if split := splits[dim]:
        held = [[(max(low - start, 0), min(high - start, length)) for low, high in spans] for spans in split.held]
        splits[dim] = split.with_held(held, length)
    return Layout(layout.grid, shape, splits, layout.pending)


class Walk(NamedTuple):
    """How one dim of a view runs through its base: along `dim`, `step` apart. With no `dim` it stands still."""

    length: int
    dim: int | None = None
    step: int = 0


def strided(layout: Layout, starts: Sequence[int], walks: Sequence[Walk]) -> Layout:
    """A view that begins at the index `starts`. Every element stays with its owner."""
    shape = [walk.length for walk in walks]
    splits: list[Split | None] = [None] * len(walks)
    owners = [layout.owner] if layout.owner else []
    for dim, split in enumerate(layout.splits):
        if split is None:
            continue
        new_dim = next((index for index, walk in enumerate(walks) if walk.dim == dim), None)
        if new_dim is None:
            owners.append(_owner(split, starts[dim]))
            continue
        walk = walks[new_dim]
        held = [[_span_in_view(span, starts[dim], walk) for span in spans] for spans in split.held]
        splits[new_dim] = split.with_held(held, walk.length)
    return _held_by(owners, Layout(layout.grid, shape, splits, layout.pending))


def _span_in_view(span: Span, start: int, walk: Walk) -> Span:
    """Which indices of a view, that begins at `start` of its base, fall in that span of the base."""
    low, high = (min(max(-((start - edge) // walk.step), 0), walk.length) for edge in span)
    return low, high


def _owner(split: Split, index: int) -> Owner:
    holders = [at for at, spans in enumerate(split.held) if any(low <= index < high for low, high in spans)]
    first, *copies = holders or [0]
    return Owner(split.axes, first, tuple(copies))


def _held_by(owners: Sequence[Owner], layout: Layout) -> Layout:
    """`layout`, with nothing on the ranks that are not among all of `owners`."""
    if not owners:
        return layout
    grid, position = layout.grid, 0
    axes = tuple(axis for owner in owners for axis in owner.axes)
    for owner in owners:
        position = position * grid.extent(owner.axes) + owner.position
    copies = owners[0].copies  # they come from segments, which leave no axis for a second owner
    if not layout.shape:
        return Layout(grid, (), (), layout.pending, Owner(axes, position, copies))
    if copies:
        held = [[(0, layout.shape[0])] if at in (position, *copies) else [] for at in range(grid.size)]
        return layout.with_split(0, Split.from_segments(axes, held, layout.shape[0]))
    first = layout.splits[0] or Split((), ((0, layout.shape[0]),))
    spans = [span if at == position else (0, 0) for at in range(grid.extent(axes)) for span in first.spans]
    return layout.with_split(0, Split.of(axes + first.axes, spans, layout.shape[0]))


def keeps_segments(layout: Layout, shape: Sequence[int]) -> bool:
    """Whether each segment is still one span of one dim after a reshape. `reshaped` takes no other segments."""
    dim = layout.segmented_dim
    if dim is None or (split := layout.splits[dim]) is None:
        return True
    return layout.numel > 0 and _follow(layout.shape, dim, split, shape) is not None


def reshaped(layout: Layout, shape: Sequence[int]) -> tuple[Layout, Layout]:
    """Two layouts: the one that the input must have to be reshaped locally, and that of the result.

    The first is the input's own wherever spans can express the result. Otherwise the input has to move first.
    """
    if layout.owner or (layout.split_dims and not shape):
        owners = [layout.owner] if layout.owner else [_owner(split, 0) for split in layout.splits if split]
        return layout, _held_by(owners, Layout(layout.grid, shape, (), layout.pending))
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
    source = Layout(layout.grid, layout.shape, before, layout.pending)
    if source is not layout and len(layout.axes_of(layout.split_dims)) > 1 and (target := _in_place(layout, shape)):
        return layout, target
    return source, Layout(layout.grid, shape, after, layout.pending)


def _in_place(layout: Layout, shape: Sequence[int]) -> Layout | None:
    """The result's layout if each rank's elements still form a box, and otherwise None.

    This covers a reshape that merges two split dims, or that parts a dim which several axes split.
    """
    grid = layout.grid
    axes = tuple(axis for split in layout.splits if split for axis in split.axes)
    boxes = [_box_in(layout.box(rank), layout.shape, shape) for rank in range(grid.size)]
    if None in boxes or not layout.numel:
        return None
    held = {rank: box for rank, box in enumerate(boxes) if box}
    # An axis belongs to the first dim whose span changes along it, and to dim 0 if there is none.
    lines = {axis: [[held[rank] for rank in line if rank in held] for line in grid.lines((axis,))] for axis in axes}
    dims = range(len(shape))
    homes = {
        axis: next((dim for dim in dims if any(len({box[dim] for box in line}) > 1 for line in lines[axis])), 0)
        for axis in axes
    }
    splits = []
    for dim in dims:
        over = tuple(axis for axis in axes if homes[axis] == dim)
        spans = {grid.position(rank, over): box[dim] for rank, box in held.items()}
        if sum(box_shape(tuple(spans.values()))) != shape[dim]:
            return None
        every = (spans.get(position, (0, 0)) for position in range(grid.extent(over)))
        splits.append(Split.of(over, every, shape[dim]) if over else None)
    target = Layout(grid, shape, splits, layout.pending)
    fits = (target.box(rank) == box if box else not target.holds_elements(rank) for rank, box in enumerate(boxes))
    return target if all(fits) else None


def _box_in(box: Box, old: Sequence[int], new: Sequence[int]) -> Box | None:
    """The same elements as a box of `new`: () if there are none, and None if they don't form one."""
    if 0 in box_shape(box):
        return ()
    first, last = (_reindexed(corner, old, new) for corner in ([a for a, _ in box], [b - 1 for _, b in box]))
    found = tuple((start, end + 1) for start, end in zip(first, last, strict=True))
    return found if _runs(found, new) == _runs(box, old) else None


def _reindexed(index: Sequence[int], old: Sequence[int], new: Sequence[int]) -> list[int]:
    flat = sum(at * math.prod(old[dim + 1 :]) for dim, at in enumerate(index))
    return [flat // math.prod(new[dim + 1 :]) % length for dim, length in enumerate(new)]


def _runs(box: Box, shape: Sequence[int]) -> list[tuple[int, int]]:
    """The (count, stride) pairs that walk a box in a contiguous tensor, innermost first and as few as can be."""
    runs: list[tuple[int, int]] = []
    for dim, count in reversed(list(enumerate(box_shape(box)))):
        stride = math.prod(shape[dim + 1 :])
        if runs and math.prod(runs[-1]) == stride:
            runs[-1] = runs[-1][0] * count, runs[-1][1]
        elif count != 1:
            runs.append((count, stride))
    return runs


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
        if all(edge * inner % unit == 0 for spans in split.held for span in spans for edge in span):
            held = [[(start * inner // unit, stop * inner // unit) for start, stop in spans] for spans in split.held]
            return new_dim, split.with_held(held, new[new_dim])
    return _follow_each_part(old, dim, split, new) if split.segments else None


def _follow_each_part(old: Sequence[int], dim: int, split: Split, new: Sequence[int]) -> tuple[int, Split] | None:
    """For a fused dim whose parts get a dim of their own, as in [3, heads, size]. They must all be split alike."""
    outer = math.prod(old[:dim])
    count = next((size // outer for size in accumulate(new, mul) if size > outer and not size % outer), 0)
    if not count or old[dim] % count:
        return None
    length = old[dim] // count
    part = split.with_held([[(low, min(high, length)) for low, high in spans] for spans in split.held], length)
    if part.segments or _repeated(part, count) != split:
        return None
    return _follow([*old[:dim], count, length, *old[dim + 1 :]], dim + 1, part, new)


def _repeated(split: Split, count: int) -> Split:
    length = split.length
    held = [
        [(low + at * length, high + at * length) for at in range(count) for low, high in each] for each in split.held
    ]
    return Split.from_segments(split.axes, held, count * length)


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
