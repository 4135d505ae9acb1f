"""Who holds which part of a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple
from weakref import WeakValueDictionary

from sharded.mesh import Mesh

Span = tuple[int, int]
Box = tuple[Span, ...]


class Split(NamedTuple):
    """One dim cut over some mesh axes, with a span for each position along them.

    The spans tile the dim in any order. Empty ones lie at its end, so that equal splits compare equal.
    """

    axes: tuple[int, ...]
    spans: tuple[Span, ...]

    @staticmethod
    def of(axes: tuple[int, ...], spans: Iterable[Span], length: int) -> Split:
        return Split(axes, tuple(span if span[0] < span[1] else (length, length) for span in spans))

    @staticmethod
    def from_sizes(axes: tuple[int, ...], positions: int, order: Iterable[int], sizes: Sequence[int]) -> Split:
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


def chunk_sizes(length: int, chunks: int) -> list[int]:
    """As `torch.chunk` cuts, but always `chunks` long."""
    full = -(-length // chunks)
    return [max(0, min(full, length - index * full)) for index in range(chunks)]


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


class Layout:
    """A global shape, a `Split` or None for each dim, and the mesh axes that still owe a sum.

    A 0-D tensor has no dim to split, so `owner` names the one rank that holds it, if not all do.
    Immutable and interned: equal layouts are the same object, so they hash and compare in constant time.
    """

    __slots__ = ("__weakref__", "is_whole", "mesh", "owner", "pending", "shape", "split_dims", "splits")
    _interned: ClassVar[WeakValueDictionary[tuple, Layout]] = WeakValueDictionary()

    mesh: Mesh
    shape: tuple[int, ...]
    splits: tuple[Split | None, ...]
    pending: tuple[int, ...]
    owner: int | None
    split_dims: tuple[int, ...]
    is_whole: bool

    def __new__(
        cls,
        mesh: Mesh,
        shape: Iterable[int],
        splits: Iterable[Split | None] = (),
        pending: tuple[int, ...] = (),
        owner: int | None = None,
    ) -> Layout:
        shape = tuple(shape)
        splits = tuple(splits) or (None,) * len(shape)
        key = (mesh, shape, splits, pending, owner)
        self = cls._interned.get(key)
        if self is None:
            self = super().__new__(cls)
            self.mesh, self.shape, self.splits, self.pending, self.owner = key
            self.split_dims = tuple(dim for dim, split in enumerate(splits) if split)
            self.is_whole = not (self.split_dims or pending) and owner is None
            self = cls._interned.setdefault(key, self)
        return self

    def __reduce__(self) -> tuple:
        return Layout, (self.mesh, self.shape, self.splits, self.pending, self.owner)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def box(self, rank: int) -> Box:
        return tuple(
            split.spans[self.mesh.position(rank, split.axes)] if split else (0, length)
            for length, split in zip(self.shape, self.splits, strict=True)
        )

    def local_shape(self, rank: int) -> tuple[int, ...]:
        return box_shape(self.box(rank))

    def spans(self, dim: int) -> tuple[Span, ...]:
        """What each rank holds of `dim`."""
        split = self.splits[dim]
        if split and len(self.mesh.shape) == 1:
            return split.spans
        return tuple(self.box(rank)[dim] for rank in range(self.mesh.size))

    def spans_text(self) -> str:
        return ", ".join(f"dim {dim} in spans {self.spans(dim)}" for dim in self.split_dims)

    def with_split(self, dim: int, split: Split | None) -> Layout:
        return Layout(self.mesh, self.shape, (*self.splits[:dim], split, *self.splits[dim + 1 :]), self.pending)

    def summed(self) -> Layout:
        return Layout(self.mesh, self.shape, self.splits, (), self.owner)

    def whole(self) -> Layout:
        return Layout(self.mesh, self.shape)

    def __repr__(self) -> str:
        notes = [f"split on dim {dim}" for dim in self.split_dims] + ["with a pending sum"] * bool(self.pending)
        notes += [f"on rank {self.owner}"] * (self.owner is not None)
        return " ".join([str(list(self.shape)), *notes])
