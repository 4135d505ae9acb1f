"""A rank's own part of a packed weight, for code that works on local tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded import dynamo
from sharded.fx.compiling import layer_ops
from sharded.kernels.packed import Packed, unpacked
from sharded.kernels.packed_linear import packed_grouped_linear, packed_linear
from sharded.tensor.traced import as_autocast_gives

_GROUPED_PRODUCTS = ("_grouped_mm", "grouped_mm_fallback")


class PackedShard:
    """Passes for a tensor in the code of experts, which picks, transposes and multiplies. Any other function gets it
    unpacked. It is no Tensor, so compilers and recorders see only its plain parts."""

    def __init__(self, packed: Packed, dtype: torch.dtype, is_transposed: bool) -> None:
        self.packed, self.dtype, self.is_transposed = packed, dtype, is_transposed

    @property
    def shape(self) -> torch.Size:
        *stack, rows, columns = self.packed.shape
        return torch.Size([*stack, columns, rows] if self.is_transposed else [*stack, rows, columns])

    @property
    def device(self) -> torch.device:
        return self.packed.values.device

    @property
    def T(self) -> PackedShard:
        return PackedShard(self.packed, self.dtype, not self.is_transposed)

    requires_grad = False

    def numel(self) -> int:
        return math.prod(self.shape)

    def transpose(self, first: int, second: int) -> Any:
        ndim = len(self.shape)
        is_of_matrices = sorted([first % ndim, second % ndim]) == [ndim - 2, ndim - 1]
        return self.T if is_of_matrices else self.dequantize().transpose(first, second)

    def __getitem__(self, index: Any) -> Any:
        picks_matrices = isinstance(index, int) or (isinstance(index, Tensor) and index.dtype is not torch.bool)
        if not picks_matrices or self.packed.values.ndim < 3:
            return self.dequantize()[index]
        return PackedShard(self.packed.matrices(index), self.dtype, self.is_transposed)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dequantize(), name)

    def __rmatmul__(self, input: Tensor) -> Tensor:
        return self.T.linear(input) if self.packed.values.ndim == 2 else input @ self.dequantize()

    def dequantize(self) -> Tensor:
        whole = (
            layer_ops.unpacked(*self.packed, self.dtype) if dynamo.is_reading() else unpacked(self.packed, self.dtype)
        )
        return whole.mT if self.is_transposed else whole

    def linear(self, input: Tensor, bias: Tensor | None = None, is_wide: bool = False) -> Tensor:
        """`F.linear`. If it `is_wide`, its result is in fp32."""
        if self.is_transposed:  # its scales run the wrong way for the kernels
            if not is_wide:
                return F.linear(input, self.dequantize(), bias)
            with torch.autocast(input.device.type, enabled=False):
                return F.linear(input.float(), self.dequantize().float(), None if bias is None else bias.float())
        input = input.float() if is_wide else as_autocast_gives(input)
        if dynamo.is_reading():
            return layer_ops.packed_linear(input, *self.packed, bias)
        return packed_linear(input, self.packed, bias)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = {name: each for name, each in (kwargs or {}).items() if each is not None}
        if len(args) > 1 and isinstance(args[0], Tensor) and isinstance(args[1], PackedShard):
            (input, weight, *others), name = args, getattr(func, "__name__", "")
            if name == "linear" and weight.packed.values.ndim == 2:
                return weight.linear(input, *others, **options)
            if name in ("matmul", "__matmul__") and not options:
                return weight.__rmatmul__(input)
            is_grouped = name in _GROUPED_PRODUCTS and input.ndim == 2 and len(others) + len(options) == 1
            if is_grouped and weight.is_transposed and (others or "offs" in options):
                return packed_grouped_linear(input, weight.packed, *others, *options.values())
        return func(*map(_plain, args), **{name: _plain(each) for name, each in (kwargs or {}).items()})


def _plain(value: Any) -> Any:
    return value.dequantize() if isinstance(value, PackedShard) else value
