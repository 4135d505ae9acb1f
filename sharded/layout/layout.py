"""Who holds which part of a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import product
from typing import ClassVar
from weakref import WeakValueDictionary

from sharded.layout.grid import Axes, Grid
from sharded.layout.spans import Box, Span, box_shape, total_length
from sharded.layout.split import Owner, Split, without_repeats


class Layout:
    """A global shape, a `Split` or None for each dim, and the mesh axes that still owe a sum.

    A 0-D tensor has no dim to split, so `owner` names the ranks that hold it, if not all do. Along the mesh
    axes that none of these use, ranks hold replicas.
    Immutable and interned: equal layouts are the same object, so they hash and compare in constant time.
    """

    __slots__ = (
        "__weakref__",
        "grid",
        "is_whole",
        "owner",
        "pending",
        "segmented_dim",
        "shape",
        "split_dims",
        "splits",
    )
    _interned: ClassVar[WeakValueDictionary[tuple, Layout]] = WeakValueDictionary()

    grid: Grid
    shape: tuple[int, ...]
    splits: tuple[Split | None, ...]
    pending: Axes
    owner: Owner | None
    split_dims: tuple[int, ...]
    segmented_dim: int | None  # the dim whose split has segments; no other dim is then split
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
            self.segmented_dim = None
            for dim in self.split_dims:
                if splits[dim].segments:  # type: ignore[union-attr]
                    self.segmented_dim = dim
            self.is_whole = not (self.split_dims or pending) and owner is None
            self = cls._interned.setdefault(key, self)
        return self

    def __reduce__(self) -> tuple:
        return Layout, (self.grid, self.shape, self.splits, self.pending, self.owner)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def has_repeats(self) -> bool:
        """Whether segments give some element to several ranks."""
        if self.owner:
            return bool(self.owner.copies)
        return any(split and sum(split.sizes) > length for split, length in zip(self.splits, self.shape, strict=True))

    def held(self, rank: int, dim: int) -> tuple[Span, ...]:
        """The spans of `dim` that `rank` holds. Without segments there is exactly one, which may be empty."""
        split = self.splits[dim]
        if split is None:
            return ((0, self.shape[dim]),)
        position = self.grid.position(rank, split.axes)
        return split.segments[position] if split.segments else (split.spans[position],)

    def boxes(self, rank: int) -> list[Box]:
        """A box for each span that `rank` holds, or one empty box if it holds none."""
        spans = [self.held(rank, dim) or [(length, length)] for dim, length in enumerate(self.shape)]
        return list(product(*spans))

    def box(self, rank: int) -> Box:
        """The one box that `rank` holds, in a layout without segments."""
        return tuple(
            split.spans[self.grid.position(rank, split.axes)] if split else (0, length)
            for length, split in zip(self.shape, self.splits, strict=True)
        )

    def local_shape(self, rank: int) -> tuple[int, ...]:
        if self.segmented_dim is None:
            return box_shape(self.box(rank))
        return tuple(total_length(self.held(rank, dim)) for dim in range(len(self.shape)))

    def holds_elements(self, rank: int) -> bool:
        if self.owner:
            return self.grid.position(rank, self.owner.axes) in (self.owner.position, *self.owner.copies)
        return 0 not in self.local_shape(rank)

    def spans(self, dim: int) -> tuple[Span, ...]:
        """The span of `dim` that each rank holds, in a layout without segments."""
        split = self.splits[dim]
        if split is None:
            return ((0, self.shape[dim]),) * self.grid.size
        return tuple(map(split.spans.__getitem__, self.grid.positions(split.axes)))

    def axes_of(self, dims: Iterable[int]) -> Axes:
        """The mesh axes that split `dims`."""
        return tuple(sorted(axis for dim in dims if (split := self.splits[dim]) for axis in split.axes))

    @property
    def replica_axes(self) -> Axes:
        owner_axes = self.owner.axes if self.owner else ()
        return self.grid.others(self.axes_of(self.split_dims) + self.pending + owner_axes)

    def spans_text(self) -> str:
        if (dim := self.segmented_dim) is not None:
            return f"dim {dim} in segments {[self.held(rank, dim) for rank in range(self.grid.size)]}"
        return ", ".join(f"dim {dim} in spans {self.spans(dim)}" for dim in self.split_dims)

    def with_split(self, dim: int, split: Split | None) -> Layout:
        return Layout(self.grid, self.shape, (*self.splits[:dim], split, *self.splits[dim + 1 :]), self.pending)

    def joined(self) -> Layout:
        """The nearest layout without segments.

        If dropping the repeats leaves each rank one span, that needs no communication. Otherwise the tensor is whole.
        """
        if self.segmented_dim is None:
            return self
        split = without_repeats(self.splits[self.segmented_dim])
        return self.with_split(self.segmented_dim, None if split.segments else split)

    def packed(self) -> Layout:
        """Of the tensor that the ranks' buffers of segments make when they are laid end to end, in rank order."""
        dim, ranks = self.segmented_dim, range(self.grid.size)
        if dim is None:
            return self
        sizes = [self.local_shape(rank)[dim] for rank in ranks]
        whole = Layout(self.grid, (*self.shape[:dim], sum(sizes), *self.shape[dim + 1 :]))
        return whole.with_split(dim, Split.from_sizes(self.grid.axes, self.grid.size, ranks, sizes))

    def summed(self, axes: Axes | None = None) -> Layout:
        """Once the pending sum is reduced along `axes`, or along all axes."""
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
        """The same shards in terms of another grid of the same ranks, if this one is 1-D or has that shape."""
        if grid.shape == self.grid.shape or self.is_whole:
            return Layout(grid, self.shape, self.splits, self.pending, self.owner)
        if len(self.grid.shape) > 1:
            return None
        splits = [split._replace(axes=grid.axes) if split else None for split in self.splits]
        owner = self.owner._replace(axes=grid.axes) if self.owner else None
        return Layout(grid, self.shape, splits, grid.axes if self.pending else (), owner)

    def whole(self) -> Layout:
        return Layout(self.grid, self.shape)

    def notation(self) -> str:
        """Such as "[R, S01, R]", where R is a whole dim and S01 one that is split over axes 0 and 1."""
        dims = ", ".join("S" + "".join(map(str, split.axes)) if split else "R" for split in self.splits)
        if self.pending:
            return f"[{dims}] pending on {', '.join(map(str, self.pending))}"
        return f"[{dims}]"

    def __repr__(self) -> str:
        if len(self.grid.shape) > 1:
            return f"{list(self.shape)} as {self.notation()} on {'x'.join(map(str, self.grid.shape))}"
        notes = [f"split on dim {dim}" for dim in self.split_dims]
        if self.pending:
            notes.append("with a pending sum")
        if self.owner:
            notes.append(f"on rank {self.owner.position}")
        return " ".join([str(list(self.shape)), *notes])
