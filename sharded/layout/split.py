"""How one dim is cut over the ranks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from sharded.layout.grid import Axes, Grid
from sharded.layout.spans import Span, chunk_sizes, end_to_end, merged, total_length, without


class Split(NamedTuple):
    """One dim, cut over some axes of a grid.

    As a rule each position along those axes has one of the `spans`. They tile the dim in any order. Empty ones lie at
    its end, so that equal splits compare equal.

    A fused weight gives a position several spans, and repeated heads give one span to several positions. Such a
    split has `segments` and no `spans`, so code that knows only of spans fails on it and can't misread it. A rank
    keeps its segments end to end in one buffer. A split with segments uses all axes of its grid.
    """

    axes: Axes
    spans: tuple[Span, ...]
    segments: tuple[tuple[Span, ...], ...] = ()  # for each position: ascending, apart, and none empty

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

    @staticmethod
    def from_segments(axes: Axes, held: Iterable[Iterable[Span]], length: int) -> Split:
        """From the spans that each position holds. The result has segments only if one span each can't say that."""
        segments = tuple(map(merged, held))
        if all(len(spans) <= 1 for spans in segments) and sum(map(total_length, segments)) == length:
            return Split.of(axes, (spans[0] if spans else (0, 0) for spans in segments), length)
        return Split(axes, (), segments)

    @property
    def held(self) -> tuple[tuple[Span, ...], ...]:
        """The spans of each position, with segments or without."""
        return self.segments or tuple((span,) for span in self.spans)

    @property
    def sizes(self) -> list[int]:
        """How many indices each position holds."""
        return [total_length(spans) for spans in self.held]

    @property
    def length(self) -> int:
        """The length of the whole dim."""
        return max(stop for spans in self.held for _, stop in spans)

    @property
    def order(self) -> list[int]:
        """The positions, sorted by where their span starts."""
        return sorted(range(len(self.spans)), key=self.spans.__getitem__)

    def with_held(self, held: Sequence[Sequence[Span]], length: int) -> Split:
        """The split of a view's dim, given what each span of `self.held` has become."""
        if self.segments:
            return Split.from_segments(self.axes, held, length)
        return Split.of(self.axes, (spans[0] for spans in held), length)

    def rechunked(self, units: int, unit: int) -> Split:
        """Standard chunks, in this split's order, of a dim that may only be cut at multiples of `unit`."""
        sizes = [size * unit for size in chunk_sizes(units, len(self.spans))]
        return Split.from_sizes(self.axes, len(self.spans), self.order, sizes)


class Owner(NamedTuple):
    """The ranks that hold a scalar: those at one position along some axes."""

    axes: Axes
    position: int
    copies: tuple[int, ...] = ()  # further positions that hold it, if it was picked from repeated segments


def refined(grid: Grid, split: Split | None, length: int, axes: Axes) -> Split | None:
    """Cuts each span into standard chunks over the first of `axes`, each of those over the next, and so on."""
    if not axes:
        return split
    spans = list(split.spans) if split else [(0, length)]
    for axis in axes:
        finer = []
        for start, stop in spans:
            chunks = end_to_end(chunk_sizes(stop - start, grid.shape[axis]))
            finer += [(start + low, start + high) for low, high in chunks]
        spans = finer
    earlier_axes = split.axes if split else ()
    return Split.of(earlier_axes + axes, spans, length)


@lru_cache(maxsize=1024)
def without_repeats(split: Split) -> Split:
    """Leaves each index with the first position that holds it: (0, 4) and (2, 6) become (0, 4) and (4, 6)."""
    kept: list[tuple[Span, ...]] = []
    taken: tuple[Span, ...] = ()
    for spans in split.held:
        kept.append(without(spans, taken))
        taken = merged(taken + spans)
    return Split.from_segments(split.axes, kept, split.length)
