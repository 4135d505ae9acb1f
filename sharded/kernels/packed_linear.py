"""Products with packed weights. They give gradients for the input and the bias, and keep nothing unpacked."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded import compat
from sharded.kernels import autocast, native, packed_gpu, prepared
from sharded.kernels.linear import linear, most_tokens, run_kernel
from sharded.kernels.modes import is_observed, one_call
from sharded.kernels.packed import Packed, unpacked
from sharded.kernels.tiles import tiled_linear, tiled_product


def packed_linear(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    """`F.linear`. The result is contiguous, and has the dtype of `x`, even under autocast."""
    bias = None if bias is None else bias.to(x.dtype)
    if torch.is_grad_enabled() and compat.any_requires_grad(x, bias):
        return _Product.apply(x, bias, None, weight)
    return _linear(x, weight, bias)


def packed_grouped_linear(x: Tensor, weights: Packed, offsets: Tensor) -> Tensor:
    """The rows of `x` up to each of the int32 `offsets`, times that matrix of the stack. Later rows give zeros."""
    if torch.is_grad_enabled() and x.requires_grad:
        return _Product.apply(x, None, offsets, weights)
    if x.is_cuda and len(x) <= packed_gpu.MOST_TOKENS:
        return packed_gpu.few_rows_grouped(x, weights, offsets)
    return grouped_product(x, weights, offsets)


@autocast.blind
def _linear(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    if x.is_cuda and (out := packed_gpu.few_tokens_linear(x, weight, bias)) is not None:
        return out
    if not _is_for_cpu_kernels(x):
        return F.linear(x, unpacked(weight, x.dtype), bias).contiguous()
    out = run_kernel(x, (weight,), bias, x.dtype, most_tokens(x.dtype, is_packed=True))
    return tiled_linear(x, weight, bias, x.dtype) if out is None else out


def _is_for_cpu_kernels(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in native.KERNEL_DTYPES


def _product(x: Tensor, weight: Packed) -> Tensor:
    """`x @ weight`."""
    if _is_for_cpu_kernels(x) and not torch.is_grad_enabled():
        return tiled_product(x, weight).to(x.dtype)
    return x @ unpacked(weight, x.dtype)


@one_call
def grouped_product(x: Tensor, weights: Tensor | Packed, offsets: Tensor) -> Tensor:
    """`packed_grouped_linear`, without gradients, and for a plain stack too."""
    x, shape = x.contiguous(), (len(x), weights.shape[1])
    if x.is_cpu and not is_observed():
        out = x.new_empty(shape)
        if call := prepared_grouped_product(out, x, weights, offsets):
            prepared.run((call,))
            return out
    out = x.new_zeros(shape)
    for index, rows in _groups(offsets):
        if isinstance(weights, Packed):
            out[rows] = _linear(x[rows], weights.matrices(index), None)
        else:
            out[rows] = linear(x[rows], weights[index], None)
    return out


def prepared_grouped_product(out: Tensor, x: Tensor, weights: Tensor | Packed, offsets: Tensor) -> prepared.Call | None:
    """None unless a matrix has few tokens on average."""
    has_few = len(x) <= most_tokens(x.dtype, isinstance(weights, Packed)) * weights.shape[0]
    return prepared.grouped_linear(x, weights, offsets, out) if has_few else None


def _groups(offsets: Tensor) -> list[tuple[int, slice]]:
    stops = offsets.tolist()
    spans = enumerate(zip([0, *stops], stops, strict=False))
    return [(index, slice(start, stop)) for index, (start, stop) in spans if start < stop]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, offsets: Tensor | None, weight: Packed) -> Tensor:
        ctx.weight, ctx.offsets = weight, offsets
        return (_linear(x, weight, bias) if offsets is None else grouped_product(x, weight, offsets)).detach()

    @staticmethod
    @autocast.blind
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        weight, of_x = ctx.weight, None
        if ctx.offsets is not None:
            of_x = gradient.new_zeros(len(gradient), weight.shape[-1])
            for index, rows in _groups(ctx.offsets):
                of_x[rows] = _product(gradient[rows], weight.matrices(index))
        elif ctx.needs_input_grad[0]:
            of_x = _product(gradient, weight)
        return of_x, gradient if ctx.needs_input_grad[1] else None, None, None  # autograd sums it to the bias's shape
