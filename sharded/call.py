"""One call of an op as its rule sees it: tensors are described, so that a cached plan can't keep one alive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded.comm import Group
from sharded.errors import ShardingError
from sharded.form import dim_order, is_contiguous
from sharded.layout import Layout
from sharded.tensor import ShardedTensor

# Runs a planned call, given the positional arguments followed by the keyword arguments' values.
Step = Callable[[Sequence[Any]], Any]


class Operand(NamedTuple):
    layout: Layout
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    sharded: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.strides)

    @property
    def is_contiguous(self) -> bool:
        return is_contiguous(self.shape, self.strides)

    def meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")

    def miniature(self) -> Tensor:
        """Ones, at most 2 long in each dim, with the same order of dims in memory and gaps in the same places."""
        shape = [min(size, 2) for size in self.shape]
        if self.is_contiguous:
            return torch.ones(shape, dtype=self.dtype, device=self.device)
        strides, extent, gapless = [0] * self.ndim, 1, 1
        for dim in reversed(dim_order(self.strides)):
            if shape[dim] == 1:
                strides[dim] = extent
            elif self.strides[dim]:
                strides[dim] = extent if self.strides[dim] == gapless else 2 * extent
                extent, gapless = 2 * strides[dim], self.strides[dim] * self.shape[dim]
        return torch.ones(extent, dtype=self.dtype, device=self.device).as_strided(shape, strides)


class Call:
    def __init__(
        self,
        op: str,
        func: Callable[..., Any],
        parameters: Sequence[str],
        args: tuple,
        kwargs: dict[str, Any],
        writes: bool,
    ) -> None:
        self.op, self.func, self.writes = op, func, writes
        self.positional, self.keywords = len(args), tuple(kwargs)
        unnamed = [f"argument {index + 1}" for index in range(len(parameters), len(args))]
        self.names = [*parameters[: len(args)], *unnamed, *kwargs]
        values = [*args, *kwargs.values()]
        groups = {value._form.group for value in values if isinstance(value, ShardedTensor)}
        if len(groups) > 1:
            raise ShardingError(f"{op}: the operands belong to different process groups")
        if not groups or kwargs.get("out") is not None:
            raise ShardingError(f"{op}: out= and lists of sharded tensors are not supported")
        self.group: Group = groups.pop()
        self.values = [self._describe(value) if isinstance(value, Tensor) else value for value in values]
        self.operands = {name: v for name, v in zip(self.names, self.values, strict=True) if isinstance(v, Operand)}

    def _describe(self, tensor: Tensor) -> Operand:
        if isinstance(tensor, ShardedTensor):
            return Operand(tensor._form.layout, tensor._form.strides, tensor.dtype, tensor.device, True)
        if hasattr(tensor, "__tensor_flatten__") or tensor.layout is not torch.strided:
            raise ShardingError(f"{self.op}: a ShardedTensor mixes only with dense plain and replicated tensors")
        return Operand(Layout(self.group.mesh, tensor.shape), tensor.stride(), tensor.dtype, tensor.device, False)

    def slot(self, name: str) -> int:
        return self.names.index(name)

    def bind(self, func: Callable[..., Any]) -> Step:
        """`func`, taking its arguments in one list as steps do."""
        positional, keywords = self.positional, self.keywords
        if not keywords:
            return lambda values: func(*values)
        return lambda values: func(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))

    def rehearse(self, stand_in: Callable[[Operand], Tensor]) -> tuple[Any, dict[str, Any]]:
        """Runs torch's own op on stand-ins, and returns its result and the arguments by name.

        All ranks see the same stand-ins, so a bad argument raises on all of them before any communication.
        """
        values = [stand_in(value) if isinstance(value, Operand) else value for value in self.values]
        return self.bind(self.func)(values), dict(zip(self.names, values, strict=True))


def wrap_dim(dim: Any, ndim: int) -> int:
    """As torch reads a dim: negative ones count from the end, and a scalar has one."""
    ndim = max(ndim, 1)
    if not -ndim <= dim < ndim:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-ndim}, {ndim - 1}], but got {dim})")
    return dim % ndim
