"""Uneven pieces of a tensor, in the buffer of equal slots that NCCL's all-gather and reduce-scatter need."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from sharded.layout import Span


def resized(shape: Sequence[int], dim: int, length: int) -> tuple[int, ...]:
    sizes = list(shape)
    sizes[dim] = length
    return tuple(sizes)


class _Cut(NamedTuple):
    shape: Sequence[int]  # of the whole tensor
    dim: int
    pieces: list[tuple[tuple[int, ...], int]]  # each rank's shape and count of elements
    room: int  # in each slot
    order: list[int]  # of the ranks, by where their pieces start
    padding: int | None  # in `dim`, if the slots, read in order, are the contiguous whole tensor and then padding


@lru_cache(maxsize=1024)
def _cut(shape: Sequence[int], dim: int, spans: Sequence[Span]) -> _Cut:
    shapes = [resized(shape, dim, stop - start) for start, stop in spans]
    longest = max(each[dim] for each in shapes)
    in_order = all(start == rank * longest or start == stop for rank, (start, stop) in enumerate(spans))
    padding = len(spans) * longest - shape[dim] if in_order and math.prod(shape[:dim]) == 1 else None
    pieces, order = [(each, math.prod(each)) for each in shapes], sorted(range(len(spans)), key=spans.__getitem__)
    return _Cut(shape, dim, pieces, math.prod(resized(shape, dim, longest)), order, padding)


class Slots(NamedTuple):
    """Row r of `buffer` starts with rank r's piece, which is contiguous. The rest of the row is never used."""

    buffer: Tensor
    cut: _Cut

    @staticmethod
    def empty(like: Tensor, shape: Sequence[int], dim: int, spans: Sequence[Span]) -> Slots:
        cut = _cut(shape, dim, spans)
        return Slots(like.new_empty((len(spans), cut.room)), cut)

    @staticmethod
    def cut_from(whole: Tensor, dim: int, spans: Sequence[Span]) -> Slots:
        """Of a contiguous tensor. Equal pieces that lie in order are not copied."""
        if (cut := _cut(whole.shape, dim, spans)).padding == 0:
            return Slots(whole.view(len(spans), cut.room), cut)
        slots = Slots.empty(whole, whole.shape, dim, spans)
        for rank, (start, stop) in enumerate(spans):
            slots.piece(rank).copy_(whole.narrow(dim, start, stop - start))
        return slots

    def piece(self, rank: int) -> Tensor:
        (shape, count), row = self.cut.pieces[rank], self.buffer[rank]
        return (row if count == self.cut.room else row[:count]).view(shape)

    def joined(self) -> Tensor:
        """The whole tensor, contiguous. Where it can, it takes over the buffer of `Slots.empty`, with no copy."""
        cut = self.cut
        if cut.padding is not None and cut.padding < len(cut.pieces):
            return self.buffer.resize_(cut.shape)
        return torch.cat([self.piece(rank) for rank in cut.order], cut.dim).contiguous()
