"""A linear layer on a few tokens, as in decoding, where the time goes into reading the weight."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded import compat
from sharded.kernels import native
from sharded.kernels.modes import one_call

# With more tokens the arithmetic counts too, and BLAS is better at that.
_IS_VECTORISED = native.cpu is not None and native.cpu.instruction_set() != "portable"
MAX_TOKENS = 16 if _IS_VECTORISED else 4
_MAX_INT8_TOKENS = 16 if _IS_VECTORISED else 8  # BLAS needs an int8 weight converted first


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, for a 2-D weight. The result is contiguous."""
    out = run_kernel(x, (weight,), bias, None, MAX_TOKENS)
    return F.linear(x, weight, bias).contiguous() if out is None else out


def linear_of_all(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    """The products with several weights, side by side, as stored programs ask for them."""
    if len(weights) == 1:
        return linear(x, weights[0], bias)
    biases = [None] * len(weights) if bias is None else bias.split([len(each) for each in weights])
    return torch.cat([linear(x, *pair) for pair in zip(weights, biases, strict=True)], -1)


def few_tokens_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """None unless our own kernel takes the call."""
    return run_kernel(x, (weight,), bias, None, MAX_TOKENS)


def scaled_linear(x: Tensor, values: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for the weight `values * scale`, with int8 values and a float32 scale for each row, as in torchao."""
    needs_gradient = torch.is_grad_enabled() and compat.any_requires_grad(x, bias)
    if not needs_gradient and (out := run_kernel(x, (values,), bias, scale, _MAX_INT8_TOKENS)) is not None:
        return out
    out = F.linear(x, values.to(x.dtype))
    out = out * scale.flatten().to(out.dtype)  # not in place, since selective checkpointing may have stored it
    return (out if bias is None else (out + bias).to(out.dtype)).to(x.dtype).contiguous()


@one_call
def run_kernel(
    x: Tensor, weights: tuple[Tensor, ...], bias: Tensor | None, scale: Tensor | None, max_tokens: int
) -> Tensor | None:
    """None for operands that the kernel doesn't take."""
    if native.cpu is None or not x.is_cpu or compat.is_autocast_on():
        return None
    return native.cpu.linear(x.contiguous(), weights, bias, scale, max_tokens, torch.get_num_threads())
