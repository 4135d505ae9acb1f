"""All that an op's rule needs to know about a sharded tensor, apart from its dtype and device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from sharded.comm import Group
from sharded.layout import Layout


def dim_order(strides: Sequence[int]) -> list[int]:
    """Dims from the outermost in memory to the innermost."""
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    strides, stride = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = stride
        stride *= max(shape[dim], 1)
    return tuple(strides)


def is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    expected = dense_strides(shape)
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, strides, expected, strict=True))


class Form:
    """A layout on a group, with the strides that the whole tensor would have in torch. Interned like layouts.

    Whether an op copies or aliases follows from these strides and never from a shard's own, which differ between
    ranks: an empty shard is always contiguous. Shards keep their dims in the same order in memory.
    """

    __slots__ = ("__weakref__", "group", "is_contiguous", "layout", "shape", "strides", "wrapper_strides")
    _interned: ClassVar[WeakValueDictionary[tuple, Form]] = WeakValueDictionary()

    group: Group
    layout: Layout
    strides: tuple[int, ...]
    shape: torch.Size
    is_contiguous: bool
    wrapper_strides: tuple[int, ...] | None  # torch makes a wrapper more quickly without any

    def __new__(cls, group: Group, layout: Layout, strides: tuple[int, ...] | None = None) -> Form:
        key = (group, layout, strides or dense_strides(layout.shape))
        self = cls._interned.get(key)
        if self is None:
            self = super().__new__(cls)
            self.group, self.layout, self.strides = key
            self.shape = torch.Size(layout.shape)
            self.is_contiguous = not strides or is_contiguous(layout.shape, strides)
            self.wrapper_strides = None if self.strides == dense_strides(layout.shape) else self.strides
            self = cls._interned.setdefault(key, self)
        return self

    def __deepcopy__(self, memo: dict) -> Form:
        return self

    def arrange(self, local: Tensor) -> Tensor:
        """`local` with its dims in this form's order in memory, copied only if they are not."""
        if self.is_contiguous:
            return local.contiguous()
        order = dim_order(self.strides)
        return local.permute(order).contiguous().movedim(list(range(len(order))), order)


@lru_cache(maxsize=1024)
def contiguous_form(group: Group, layout: Layout) -> Form:
    return Form(group, layout)


@lru_cache(maxsize=1024)
def pending_form(group: Group, shape: tuple[int, ...]) -> Form:
    return Form(group, Layout(group.grid, shape, pending=(0,)))
