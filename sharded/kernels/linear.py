"""A linear layer. On the CPU, our own kernel takes a few tokens, and half precision is widened for many."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded import compat
from sharded.kernels import autocast, native
from sharded.kernels.modes import compiler, is_observed, one_call, recorder
from sharded.kernels.packed import Packed
from sharded.kernels.tiles import SLOW_DTYPES, tiled_linear, tiled_product

# With more tokens, BLAS wins back the time in which it copies the weight, or in which we widen it first.
_IS_VECTORISED = native.cpu is not None and native.cpu.instruction_set() != "portable"
_BLAS_TOKENS, _WIDENING_TOKENS = (64, 128) if _IS_VECTORISED else (4, 8)
_FEW_TOKENS = min(16, _BLAS_TOKENS)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def most_tokens(dtype: torch.dtype, is_packed: bool = False) -> int:
    """For which our own kernel is the quickest."""
    if dtype is torch.float32:
        return _WIDENING_TOKENS if is_packed else _BLAS_TOKENS
    return _WIDENING_TOKENS if dtype in SLOW_DTYPES else _FEW_TOKENS


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, for a 2-D weight, where autograd records nothing. The result is contiguous."""
    # With gradients, fp32 takes BLAS. A pass without them, such as DPO's reference, should round alike.
    may_take_more = x.dtype is not torch.float32 or recorder() is not None
    most = most_tokens(x.dtype) if may_take_more else _FEW_TOKENS
    if (out := run_kernel(x, (weight,), bias, x.dtype, most)) is not None:
        return out
    if _is_worth_widening(x, weight, bias):
        return tiled_linear(x, weight, bias, x.dtype)
    return F.linear(x, weight, bias).contiguous()


def recorded_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, for a 2-D weight, with gradients."""
    if _is_worth_widening(x, weight, bias) and not compat.is_in_forward_mode() and not compat.has_transforms():
        return _WidenedLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def linear_of_all(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    """The products with several weights, side by side, as stored programs ask for them."""
    if len(weights) == 1:
        return linear(x, weights[0], bias)
    biases = [None] * len(weights) if bias is None else bias.split([len(each) for each in weights])
    return torch.cat([linear(x, *pair) for pair in zip(weights, biases, strict=True)], -1)


@one_call
def run_kernel(
    x: Tensor, weights: tuple[Tensor | Packed, ...], bias: Tensor | None, dtype: torch.dtype, max_tokens: int
) -> Tensor | None:
    """The result is in `dtype`. None for operands that the kernel doesn't take, or if a user's mode would miss it."""
    if native.cpu is None or not x.is_cpu or compat.is_autocast_on() or is_observed() or compiler():
        return None
    like = x if x.dtype is dtype else x.new_empty(0, dtype=dtype)
    return native.cpu.linear(x.contiguous(), weights, bias, like, max_tokens, torch.get_num_threads())


def _is_worth_widening(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Operands that don't fit together are left to torch, for its errors."""
    if x.dtype not in SLOW_DTYPES or not x.is_cpu or compat.is_autocast_on():
        return False
    for each in (x, weight) if bias is None else (x, weight, bias):
        if type(each) not in _PLAIN_TYPES or each.dtype is not x.dtype or each.layout is not torch.strided:
            return False
    fits = x.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1])
    return fits and weight.is_cpu and x.shape[:-1].numel() > 4


class _WidenedLinear(torch.autograd.Function):
    """It saves the operands as they are, and not their copies in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        of_x, of_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if of_weight else None, weight if of_x else None)
        return linear(x, weight, bias).detach()

    @staticmethod
    @autocast.blind
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        (x, weight), wide = ctx.saved_tensors, gradient.float()
        of_x = of_weight = None
        if weight is not None:
            of_x = wide @ weight.float() if torch.is_grad_enabled() else tiled_product(wide, weight)
        if x is not None:
            of_weight = wide.flatten(0, -2).T @ x.flatten(0, -2).float()
        return of_x, of_weight, wide if ctx.needs_input_grad[2] else None  # autograd sums and rounds them
