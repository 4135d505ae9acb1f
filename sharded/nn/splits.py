"""Which parts of one dim each rank holds, where a layout's single span for each rank can't say it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from sharded.comm import Group
from sharded.kernels import autocast
from sharded.layout import Layout, Span, Split, chunk_sizes
from sharded.tensor.form import contiguous_form
from sharded.tensor.sharded_tensor import ShardedTensor, local_as, wrap


def end_to_end(sizes: Iterable[int]) -> list[Span]:
    return list(pairwise(accumulate(sizes, initial=0)))


@dataclass(frozen=True)
class Pieces:
    """A rank keeps its spans end to end in one buffer. A fused weight has several, and repeated heads overlap."""

    group: Group
    length: int
    spans: tuple[tuple[Span, ...], ...]  # for each rank: ascending, and none empty

    def __deepcopy__(self, memo: dict) -> Pieces:
        return self

    @staticmethod
    def of(group: Group, parts: Sequence[Sequence[Span]]) -> Pieces:
        """For a dim that is made of `parts`, each of which gives every rank one span."""
        held: list[list[Span]] = [[] for _ in range(group.size)]
        offset = 0
        for part in parts:
            for spans, (start, stop) in zip(held, part, strict=True):
                if start < stop:
                    continues = spans and spans[-1][1] == offset + start
                    spans.append((spans.pop()[0] if continues else offset + start, offset + stop))
            offset += max(stop for _, stop in part)
        return Pieces(group, offset, tuple(map(tuple, held)))

    @staticmethod
    def even(group: Group, length: int, parts: int = 1) -> Pieces:
        return Pieces.of(group, [end_to_end(chunk_sizes(length // parts, group.size))] * parts)

    @cached_property
    def sizes(self) -> list[int]:
        return [sum(stop - start for start, stop in spans) for spans in self.spans]

    @cached_property
    def is_split(self) -> bool:
        """Whether a layout can say this after all."""
        return self._first_holders is not None and sum(self.sizes) == self.length

    @cached_property
    def _first_holders(self) -> list[int] | None:
        """How much each rank adds to what lower ranks hold, if its additions lie in one span."""
        if any(len(spans) > 1 for spans in self.spans):
            return None
        stops = accumulate((spans[0][1] if spans else 0 for spans in self.spans), max, initial=0)
        return [stop - start for start, stop in pairwise(stops)]

    def layout(self, shape: Sequence[int], dim: int, sizes: list[int] | None = None) -> Layout:
        """Of all ranks' buffers, end to end on `dim`."""
        sizes, ranks = sizes or self.sizes, self.group.size
        layout = Layout(self.group.grid, (*shape[:dim], sum(sizes), *shape[dim + 1 :]))
        return layout.with_split(dim, Split.from_sizes((0,), ranks, range(ranks), sizes))

    def packed(self, local: Tensor, dim: int, sizes: list[int] | None = None) -> ShardedTensor:
        return wrap(local.contiguous(), contiguous_form(self.group, self.layout(local.shape, dim, sizes)))

    @autocast.blind
    def select(self, whole: Tensor, dim: int, rank: int) -> Tensor:
        """What `rank` holds of a plain tensor, in new memory."""
        return torch.cat([whole.narrow(dim, start, stop - start) for start, stop in self.spans[rank] or [(0, 0)]], dim)

    def take(self, tensor: Tensor, dim: int, op: str) -> Tensor:
        """This rank's buffer, from a plain or sharded tensor."""
        if self.is_split:
            return local_as(tensor, self.layout(tensor.shape, dim), self.group, op)
        return self.select(
            local_as(tensor, Layout(self.group.grid, tensor.shape), self.group, op), dim, self.group.rank
        )

    def join(self, local: Tensor, dim: int, op: str) -> ShardedTensor:
        """The tensor of which `local` is this rank's buffer. It is gathered only if ranks have several spans."""
        if (sizes := self._first_holders) is not None:
            size = sizes[self.group.rank]
            return self.packed(local.narrow(dim, local.shape[dim] - size, size), dim, sizes)
        packed = self.packed(local, dim)
        spans = [span for spans in self.spans for span in spans]
        parts = packed._local_as(packed._form.layout.whole(), op).split([stop - start for start, stop in spans], dim)
        whole = local.new_empty((*local.shape[:dim], self.length, *local.shape[dim + 1 :]))
        for (start, stop), part in zip(spans, parts, strict=True):
            whole.narrow(dim, start, stop - start).copy_(part)
        return wrap(whole, contiguous_form(self.group, Layout(self.group.grid, whole.shape)))
