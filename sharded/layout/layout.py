"""Who holds which part of a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import ClassVar, NamedTuple
from weakref import WeakValueDictionary

from sharded.layout.grid import Axes, Grid

Span = tuple[int, int]
Box = tuple[Span, ...]


class Split(NamedTuple):
    """One dim cut over some mesh axes, with a span for each position along them.

    The spans tile the dim in any order. Empty ones lie at its end, so that equal splits compare equal.
    """

    axes: Axes
    spans: tuple[Span, ...]

    @staticmethod
    def of(axes: Axes, spans: Iterable[Span], length: int) -> Split:
        return Split(axes, tuple(span if span[0] < span[1] else (length, length) for span in spans))

    @staticmethod
    def from_sizes(axes: Axes, positions: int, order: Iterable[int], sizes: Sequence[int]) -> Split:
        """Lays `sizes` end to end, on the positions in `order`. Other positions get nothing."""
        spans, start = [(0, 0)] * positions, 0
        for position, size in zip(order, sizes, strict=True):
            spans[position] = (start, start + size)
            start += size
        return Split.of(axes, spans, start)

    @property
    def order(self) -> list[int]:
        """Positions by where their span starts."""
        return sorted(range(len(self.spans)), key=self.spans.__getitem__)

    def rechunked(self, units: int, unit: int) -> Split:
        """Standard chunks, in this split's order, of a dim that may only be cut at multiples of `unit`."""
        sizes = [size * unit for size in chunk_sizes(units, len(self.spans))]
        return Split.from_sizes(self.axes, len(self.spans), self.order, sizes)


class Owner(NamedTuple):
    """The ranks at one position along some mesh axes."""

    axes: Axes
    position: int


def chunk_sizes(length: int, chunks: int) -> list[int]:
    """As `torch.chunk` cuts, but always `chunks` long."""
    full = -(-length // chunks)
    return [max(0, min(full, length - index * full)) for index in range(chunks)]


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def refined(grid: Grid, split: Split | None, length: int, axes: Axes) -> Split | None:
    """Each span cut into standard chunks over the first of `axes`, each of those over the next, and so on."""
    if not axes:
        return split
    spans = split.spans if split else ((0, length),)
    for axis in axes:
        spans = tuple(
            (start + stop - size, start + stop)
            for start, end in spans
            for sizes in [chunk_sizes(end - start, grid.shape[axis])]
            for size, stop in zip(sizes, accumulate(sizes), strict=True)
        )
    return Split.of((split.axes if split else ()) + axes, spans, length)


class Layout:
    """A global shape, a `Split` or None for each dim, and the mesh axes that still owe a sum.

    A 0-D tensor has no dim to split, so `owner` names the ranks that hold it, if not all do. Along the mesh
    axes that none of these use, ranks hold replicas.
    Immutable and interned: equal layouts are the same object, so they hash and compare in constant time.
    """

    __slots__ = ("__weakref__", "grid", "is_whole", "owner", "pending", "shape", "split_dims", "splits")
    _interned: ClassVar[WeakValueDictionary[tuple, Layout]] = WeakValueDictionary()

    grid: Grid
    shape: tuple[int, ...]
    splits: tuple[Split | None, ...]
    pending: Axes
    owner: Owner | None
    split_dims: tuple[int, ...]
    is_whole: bool

    def __new__(
        cls,
        grid: Grid,
        shape: Iterable[int],
        splits: Iterable[Split | None] = (),
        pending: Axes = (),
        owner: Owner | None = None,
    ) -> Layout:
        shape = tuple(shape)
        splits = tuple(splits) or (None,) * len(shape)
        key = (grid, shape, splits, pending, owner)
        self = cls._interned.get(key)
        if self is None:
            self = super().__new__(cls)
            self.grid, self.shape, self.splits, self.pending, self.owner = key
            self.split_dims = tuple(dim for dim, split in enumerate(splits) if split)
            self.is_whole = not (self.split_dims or pending) and owner is None
            self = cls._interned.setdefault(key, self)
        return self

    def __reduce__(self) -> tuple:
        return Layout, (self.grid, self.shape, self.splits, self.pending, self.owner)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def box(self, rank: int) -> Box:
        return tuple(
            split.spans[self.grid.position(rank, split.axes)] if split else (0, length)
            for length, split in zip(self.shape, self.splits, strict=True)
        )

    def local_shape(self, rank: int) -> tuple[int, ...]:
        return box_shape(self.box(rank))

    def holds_elements(self, rank: int) -> bool:
        if self.owner:
            return self.grid.position(rank, self.owner.axes) == self.owner.position
        return 0 not in self.local_shape(rank)

    def spans(self, dim: int) -> tuple[Span, ...]:
        """What each rank holds of `dim`."""
        split = self.splits[dim]
        if split is None:
            return ((0, self.shape[dim]),) * self.grid.size
        return tuple(map(split.spans.__getitem__, self.grid.positions(split.axes)))

    def axes_of(self, dims: Iterable[int]) -> Axes:
        """The mesh axes that split `dims`."""
        return tuple(sorted(axis for dim in dims if (split := self.splits[dim]) for axis in split.axes))

    @property
    def replica_axes(self) -> Axes:
        return self.grid.others(self.axes_of(self.split_dims) + self.pending + (self.owner.axes if self.owner else ()))

    def spans_text(self) -> str:
        return ", ".join(f"dim {dim} in spans {self.spans(dim)}" for dim in self.split_dims)

    def with_split(self, dim: int, split: Split | None) -> Layout:
        return Layout(self.grid, self.shape, (*self.splits[:dim], split, *self.splits[dim + 1 :]), self.pending)

    def summed(self, axes: Axes | None = None) -> Layout:
        """Reduced along `axes`, or in full."""
        pending = () if axes is None else tuple(axis for axis in self.pending if axis not in axes)
        return Layout(self.grid, self.shape, self.splits, pending, self.owner)

    def coarsened(self, dim: int, axes: Axes) -> Layout | None:
        """With `dim` gathered along some of the axes that split it. None if that leaves gaps in what a rank holds."""
        split = self.splits[dim]
        if split is None or not set(axes) <= set(split.axes):
            return None
        kept = tuple(axis for axis in split.axes if axis not in axes)
        if not kept:
            return self.with_split(dim, None)
        parts: list[set[Span]] = [set() for _ in range(self.grid.extent(kept))]
        for position, (start, stop) in zip(self.grid.positions(kept), self.spans(dim), strict=True):
            if start < stop:
                parts[position].add((start, stop))
        spans = [(min(each)[0], max(each)[1]) if each else (0, 0) for each in parts]
        if sum(box_shape(tuple(spans))) != self.shape[dim]:
            return None
        return self.with_split(dim, Split.of(kept, spans, self.shape[dim]))

    def on(self, grid: Grid) -> Layout | None:
        """The same shards in terms of another mesh of the same ranks, if this one is 1-D or has that shape."""
        if grid.shape == self.grid.shape or self.is_whole:
            return Layout(grid, self.shape, self.splits, self.pending, self.owner)
        if len(self.grid.shape) > 1:
            return None
        splits = [split and split._replace(axes=grid.axes) for split in self.splits]
        owner = self.owner and self.owner._replace(axes=grid.axes)
        return Layout(grid, self.shape, splits, self.pending and grid.axes, owner)

    def whole(self) -> Layout:
        return Layout(self.grid, self.shape)

    def notation(self) -> str:
        """Such as "[R, S01, R]", where R is a whole dim and S01 one that is split over axes 0 and 1."""
        dims = ", ".join("S" + "".join(map(str, split.axes)) if split else "R" for split in self.splits)
        return f"[{dims}]" + f" pending on {', '.join(map(str, self.pending))}" * bool(self.pending)

    def __repr__(self) -> str:
        if len(self.grid.shape) > 1:
            return f"{list(self.shape)} as {self.notation()} on {'x'.join(map(str, self.grid.shape))}"
        notes = [f"split on dim {dim}" for dim in self.split_dims] + ["with a pending sum"] * bool(self.pending)
        notes += [f"on rank {self.owner.position}"] if self.owner else []
        return " ".join([str(list(self.shape)), *notes])
