"""Products of fp16 operands with a result in fp32.

Torch sums an fp16 product in fp32, and rounds once. One rank's term of that sum can overflow in fp16 where the whole
sum doesn't, so it must stay in fp32 until the ranks have added theirs up.
"""

from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.kernels import autocast
from sharded.kernels.linear import most_tokens, run_kernel
from sharded.kernels.tiles import tiled_linear


def overflows_easily(dtype: torch.dtype) -> bool:
    """The other dtypes have at least the range in which torch sums."""
    return dtype is torch.float16 or dtype is torch.complex32


def product_is_half(x: Tensor) -> bool:
    """Whether a linear layer gives fp16 for this input."""
    if compat.is_autocast_on() and x.dtype is not torch.float64 and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type) is torch.float16
    return x.dtype is torch.float16


def for_wide_gradient(operand: Any) -> Any:
    """An operand of `wide_linear`, in fp32 if it needs a gradient."""
    return operand.float() if operand is not None and operand.requires_grad and torch.is_grad_enabled() else operand


@autocast.blind
def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of the operands rounded to fp16, in fp32. An operand in fp32 gets its gradient without rounding."""
    if torch.is_grad_enabled() and compat.any_requires_grad(x, weight, bias):
        return _WideLinear.apply(x, weight, bias)
    return _linear(x.half(), weight.half(), None if bias is None else bias.half())


def _rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


def _product(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cuda and a.numel() and b.numel():
        return torch.mm(a, b, out_dtype=torch.float32)
    return a.float() @ b.float()


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not x.is_cpu:
        out = _product(_rows(x), weight.T).view(*x.shape[:-1], len(weight))
    elif (found := run_kernel(x, (weight,), bias, torch.float32, most_tokens(x.dtype))) is not None:
        return found
    else:
        out = tiled_linear(x, weight, None, torch.float32)
    return out if bias is None else out + bias


class _WideLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x, weight = x.half(), weight.half()
        of_x, of_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if of_weight else None, weight if of_x else None)
        ctx.shape = x.shape
        return _linear(x, weight, None if bias is None else bias.half()).detach()

    @staticmethod
    @autocast.blind
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        (x, weight), rows = ctx.saved_tensors, _rows(gradient).half()  # it is that of an fp16 result
        return (
            None if weight is None else _product(rows, weight).view(ctx.shape),
            None if x is None else _product(rows.T, _rows(x)),
            gradient if ctx.needs_input_grad[2] else None,  # autograd sums it to the bias's shape
        )
