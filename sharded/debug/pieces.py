"""What one rank holds of a tensor, and the whole tensor that all ranks' pieces make."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sharded.debug.closeness import Tolerance, difference
from sharded.debug.unshard import MissingRank, add_up
from sharded.layout import Span

Index = tuple[int, ...]
Spans = list[list[Span]]  # for each dim, the spans of the whole tensor that a piece holds end to end


class Piece(NamedTuple):
    """What one rank holds of a tensor, and where that lies in the whole."""

    rank: int
    value: Tensor
    shape: tuple[int, ...]  # of the whole tensor
    spans: Spans | None  # None for a scalar that another rank holds
    group: tuple[int, ...] = ()  # the ranks that must each have a piece
    term: int = 0  # the whole tensor is a sum of `terms` tensors, and this is a piece of one
    terms: int = 1
    addend: Piece | None = None  # added to that sum after it is rounded

    @staticmethod
    def whole(rank: int, value: Tensor) -> Piece:
        return Piece(rank, value, tuple(value.shape), [[(0, size)] for size in value.shape])

    @property
    def is_sum(self) -> bool:
        return self.terms > 1 or self.addend is not None

    def blocks(self) -> Iterator[tuple[tuple[slice, ...], Tensor]]:
        """Each box of the whole tensor that this piece holds, and its values."""
        if self.spans is None:
            return
        for pairs in itertools.product(*map(_slice_pairs, self.spans)):
            box = tuple(in_whole for in_whole, _ in pairs)
            yield box, self.value[tuple(in_piece for _, in_piece in pairs)]

    def element(self, index: Index) -> Tensor | None:
        """The value at an index of the whole tensor, or None if this piece doesn't hold it."""
        for box, block in self.blocks():
            if all(span.start <= at < span.stop for at, span in zip(index, box, strict=True)):
                return block[tuple(at - span.start for at, span in zip(index, box, strict=True))]
        return None


def _slice_pairs(spans: list[Span]) -> Iterator[tuple[slice, slice]]:
    """Yields where each span of one dim lies in the whole tensor, and where in the piece."""
    offset = 0
    for start, stop in spans:
        yield slice(start, stop), slice(offset, offset + stop - start)
        offset += stop - start


class Conflict(NamedTuple):
    """The worst element on which two replicas differ."""

    element: Index
    ranks: tuple[int, int]
    values: tuple[complex, complex]
    error: float


class Whole:
    """The tensor that `pieces` make. Where replicas differ it has the lowest rank's values, and a `conflict`."""

    def __init__(self, pieces: Sequence[Piece], tolerance: Tolerance) -> None:
        self.pieces = pieces
        self._tolerance = tolerance
        self.conflict: Conflict | None = None
        self.value = self._assemble(pieces)

    def _assemble(self, pieces: Sequence[Piece]) -> Tensor:
        _check_alike(pieces)
        finished = []
        terms_by_group: dict[tuple[int, ...], list[Piece]] = {}
        for piece in pieces:
            if piece.is_sum:
                terms_by_group.setdefault(piece.group, []).append(piece)
            else:
                finished.append(piece)
        for terms in terms_by_group.values():  # each group's sum is a replica of the whole tensor
            finished.append(Piece.whole(terms[0].rank, self._sum(terms)))
        return self._overlay(finished)

    def _sum(self, pieces: list[Piece]) -> Tensor:
        terms = pieces[0].terms
        if len({(piece.terms, piece.addend is None) for piece in pieces}) > 1:
            raise ValueError("the ranks disagree on the terms of the pending sum")

        def whole_term(term: int) -> Tensor:
            return self._overlay([piece for piece in pieces if piece.term == term])

        total = add_up(map(whole_term, range(terms)))  # lazily, so that the terms are not all in memory at once
        addends = [piece.addend for piece in pieces if piece.addend]
        return add_up([total, self._assemble(addends)]) if addends else total

    def _overlay(self, pieces: list[Piece]) -> Tensor:
        """Copies each piece into its place, and compares those that overlap."""
        if not pieces or sum(piece.value.numel() for piece in pieces) < math.prod(pieces[0].shape):
            raise MissingRank("the ranks' pieces don't cover the tensor")
        whole = pieces[0].value.new_empty(pieces[0].shape)
        held = whole.new_zeros(whole.shape, dtype=torch.bool)
        for piece in pieces:
            for box, block in piece.blocks():
                if held[box].any():
                    earlier = torch.where(held[box], whole[box], block)
                    self._check_replica(pieces, piece, box, earlier, block)
                    block = earlier
                whole[box] = block
                held[box] = True
        if not held.all():
            raise MissingRank("the ranks' pieces don't cover the tensor")
        return whole

    def _check_replica(
        self, pieces: list[Piece], piece: Piece, box: tuple[slice, ...], earlier: Tensor, block: Tensor
    ) -> None:
        if torch.equal(earlier, block):
            return
        found = difference(earlier, block, self._tolerance)
        if found.worst is not None and (not self.conflict or found.absolute > self.conflict.error):
            index = tuple(span.start + at for span, at in zip(box, found.worst, strict=True))
            first = next(other.rank for other in pieces if other.element(index) is not None)
            values = earlier[found.worst].item(), block[found.worst].item()
            self.conflict = Conflict(index, (first, piece.rank), values, found.absolute)


def _check_alike(pieces: Sequence[Piece]) -> None:
    first = pieces[0]
    for piece in pieces:
        if (piece.shape, piece.value.dtype) != (first.shape, first.value.dtype):
            raise ValueError(
                f"inconsistent tensors: rank {first.rank} has {list(first.shape)} {first.value.dtype}, "
                f"and rank {piece.rank} has {list(piece.shape)} {piece.value.dtype}"
            )
    expected_ranks = {rank for piece in pieces for rank in piece.group}
    absent = expected_ranks - {piece.rank for piece in pieces}
    if absent:
        raise MissingRank(f"there is no file from {ranks_text(absent)}")


def ranks_text(ranks: Iterable[int]) -> str:
    ranks = sorted(ranks)
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {', '.join(map(str, ranks))}"
