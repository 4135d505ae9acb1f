"""Uneven pieces of a tensor, in the buffer of equal slots that NCCL's all-gather and reduce-scatter need."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sharded.layout import Span


def resized(shape: Sequence[int], dim: int, length: int) -> tuple[int, ...]:
    sizes = list(shape)
    sizes[dim] = length
    return tuple(sizes)


def _longest(spans: Sequence[Span]) -> int:
    return max(stop - start for start, stop in spans)


def _lies_as_whole(shape: Sequence[int], dim: int, spans: Sequence[Span]) -> bool:
    """Whether the slots, read in order, are the contiguous whole tensor followed by padding."""
    longest = _longest(spans)
    in_order = all(start == rank * longest or start == stop for rank, (start, stop) in enumerate(spans))
    return in_order and math.prod(shape[:dim]) == 1


class Slots(NamedTuple):
    """Row r of `buffer` starts with rank r's piece, which is contiguous. The rest of the row is never used."""

    buffer: Tensor
    shape: Sequence[int]  # of the whole tensor
    dim: int
    spans: Sequence[Span]

    @staticmethod
    def empty(like: Tensor, shape: Sequence[int], dim: int, spans: Sequence[Span]) -> Slots:
        return Slots(like.new_empty(len(spans), math.prod(resized(shape, dim, _longest(spans)))), shape, dim, spans)

    @staticmethod
    def cut_from(whole: Tensor, dim: int, spans: Sequence[Span]) -> Slots:
        """Of a contiguous tensor. Equal pieces that lie in order are not copied."""
        if whole.shape[dim] == len(spans) * _longest(spans) and _lies_as_whole(whole.shape, dim, spans):
            return Slots(whole.view(len(spans), whole.numel() // len(spans)), whole.shape, dim, spans)
        slots = Slots.empty(whole, whole.shape, dim, spans)
        for rank, (start, stop) in enumerate(spans):
            slots.piece(rank).copy_(whole.narrow(dim, start, stop - start))
        return slots

    def piece_shape(self, rank: int) -> tuple[int, ...]:
        start, stop = self.spans[rank]
        return resized(self.shape, self.dim, stop - start)

    def piece(self, rank: int) -> Tensor:
        shape = self.piece_shape(rank)
        return self.buffer[rank, : math.prod(shape)].view(shape)

    def joined(self) -> Tensor:
        """The whole tensor, contiguous. Where it can, it takes over the buffer of `Slots.empty`, with no copy."""
        padding = len(self.spans) * _longest(self.spans) - self.shape[self.dim]
        if padding < len(self.spans) and _lies_as_whole(self.shape, self.dim, self.spans):
            return self.buffer.resize_(self.shape)
        order = sorted(range(len(self.spans)), key=self.spans.__getitem__)
        return torch.cat([self.piece(rank) for rank in order], self.dim).contiguous()
