"""Products with packed weights. They give gradients for the input and the bias, and keep nothing unpacked."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded import compat
from sharded.kernels import autocast
from sharded.kernels.linear import scaled_linear
from sharded.kernels.modes import one_call
from sharded.kernels.packed import Packed, unpacked


def packed_linear(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    """`F.linear`. The result is contiguous, and has the dtype of `x`, or under autocast the one that that gives."""
    if compat.is_autocast_on():
        x = _as_autocast_would(x)
    bias = None if bias is None else bias.to(x.dtype)
    if torch.is_grad_enabled() and compat.any_requires_grad(x, bias):
        return _Product.apply(x, bias, None, weight)
    return _linear(x, weight, bias)


def packed_grouped_linear(x: Tensor, weights: Packed, offsets: Tensor) -> Tensor:
    """The rows of `x` up to each of the int32 `offsets`, times that matrix of the stack. Later rows give zeros."""
    if torch.is_grad_enabled() and x.requires_grad:
        return _Product.apply(x, None, offsets, weights)
    return _grouped_linear(x, *weights, offsets)


def _as_autocast_would(x: Tensor) -> Tensor:
    is_cast = x.dtype is not torch.float64 and torch.is_autocast_enabled(x.device.type)
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_cast else x


@autocast.blind
def _linear(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    if weight.code == "int8" and weight.zeros is None and weight.scale.shape == (len(weight.values), 1):
        return scaled_linear(x, weight.values, weight.scale.float(), bias)
    return F.linear(x, unpacked(weight, x.dtype), bias).contiguous()


@one_call
def _grouped_linear(x: Tensor, *others: Any) -> Tensor:
    weights, offsets = Packed(*others[:-1]), others[-1]
    out = x.new_zeros(len(x), weights.shape[1])
    for index, rows in _groups(offsets):
        out[rows] = _linear(x[rows], weights.matrices(index), None)
    return out


def _groups(offsets: Tensor) -> list[tuple[int, slice]]:
    stops = offsets.tolist()
    spans = enumerate(zip([0, *stops], stops, strict=False))
    return [(index, slice(start, stop)) for index, (start, stop) in spans if start < stop]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, offsets: Tensor | None, weight: Packed) -> Tensor:
        ctx.weight, ctx.offsets = weight, offsets
        return (_linear(x, weight, bias) if offsets is None else _grouped_linear(x, *weight, offsets)).detach()

    @staticmethod
    @autocast.blind
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        weight, of_x = ctx.weight, None
        if ctx.offsets is not None:
            of_x = gradient.new_zeros(len(gradient), weight.shape[-1])
            for index, rows in _groups(ctx.offsets):
                of_x[rows] = gradient[rows] @ unpacked(weight.matrices(index), gradient.dtype)
        elif ctx.needs_input_grad[0]:
            of_x = gradient @ unpacked(weight, gradient.dtype)
        return of_x, gradient if ctx.needs_input_grad[1] else None, None, None  # autograd sums it to the bias's shape
