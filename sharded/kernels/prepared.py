"""Kernel calls whose operands are checked once, and which then run many times on the same memory.

Each function returns None for operands that its kernel doesn't take. A call holds addresses, so the caller keeps the
tensors alive and in place. It uses as many threads as torch had when it was prepared. Floats are fp32, bf16 and fp16.
Unless a function says otherwise, an output overlaps no input.
"""

import math
from collections.abc import Sequence
from typing import NewType

import torch
from torch import Tensor

from sharded.kernels import native
from sharded.kernels.packed import Packed
from sharded.kernels.reference import Norm

Call = NewType("Call", object)


def run(calls: tuple[Call, ...]) -> None:
    """Runs calls in turn, without the GIL. Collectives need their transport's `run_prepared`."""
    if calls:
        native.cpu.run(calls)


def linear(x: Tensor, weights: Sequence[Tensor | Packed], bias: Tensor | None, out: Tensor) -> Call | None:
    """The products with the weights, side by side. `out` may have another float dtype than `x`."""
    return native.cpu and native.cpu.prepare_linear(x, tuple(weights), bias, out, torch.get_num_threads())


def grouped_linear(x: Tensor, weights: Tensor | Packed, offsets: Tensor, out: Tensor) -> Call | None:
    """`F.linear` of the rows up to each offset, with that matrix of the stack. Later rows become zeros."""
    return native.cpu and native.cpu.prepare_grouped_linear(x, weights, offsets, out, torch.get_num_threads())


def fits_norm(x: Tensor, norm: Norm) -> bool:
    """Whether `x` ends in the norm's shape, and the result has its dtype."""
    return x.shape[x.ndim - len(norm.shape) :] == tuple(norm.shape) and norm.dtype in (None, x.dtype)


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm, normed: Tensor, total: Tensor | None) -> Call | None:
    """`total = x + residual` and `normed = norm(total)`. Either output may be `x` or `residual` itself."""
    if not fits_norm(x, norm) or any(each is not None and each.shape != x.shape for each in (residual, normed, total)):
        return None
    operands = x, residual, norm.weight, norm.bias, normed, total
    others = norm.centered, math.prod(norm.shape), norm.eps, norm.weight_offset, torch.get_num_threads()
    return native.cpu and native.cpu.prepare_add_norm(*operands, *others)


def pointwise(name: str, out: Tensor, a: Tensor, b: Tensor | float | None = None) -> Call | None:
    """A formula of `kFormulaNames` in csrc/strided.h, in fp32 and rounded once.

    The inputs broadcast to `out`, which may be one of them. Strides and float dtypes may be mixed.
    """
    return native.cpu and native.cpu.prepare_pointwise(name, out, a, b, torch.get_num_threads())


def mean(out: Tensor, a: Tensor) -> Call | None:
    """Over the last dim, which `out` may keep."""
    return native.cpu and native.cpu.prepare_mean(out, a, torch.get_num_threads())


def index_copy(target: Tensor, dim: int, index: Tensor, source: Tensor) -> Call | None:
    """`target.index_copy_`, for any real dtype. An index out of range raises IndexError when the call runs."""
    return native.cpu and native.cpu.prepare_indexed_copy(target, source, dim, index, True)


def index_select(out: Tensor, source: Tensor, dim: int, index: Tensor) -> Call | None:
    """`torch.index_select`, for any real dtype. An index out of range raises IndexError when the call runs."""
    return native.cpu and native.cpu.prepare_indexed_copy(out, source, dim, index, False)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, out: Tensor) -> Call | None:
    """Non-causal `scaled_dot_product_attention` of a few queries, with grouped heads and an additive mask.

    Keys and values are never read where the mask is -inf for all their queries. A wholly masked query gives zeros.
    """
    return native.cpu and native.cpu.prepare_attention(query, key, value, mask, scale, out, torch.get_num_threads())
