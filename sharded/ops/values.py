"""These ops hand values to Python. Every rank gets the whole value."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sharded.dispatch.registry import composite
from sharded.errors import NoRule
from sharded.tensor.sharded_tensor import ShardedTensor


@composite("item is_nonzero __bool__ __int__ __float__ __complex__ __index__")
def scalar(func: Callable[..., Any], input: ShardedTensor) -> Any:
    """The one element is sent to every rank."""
    if input.numel() != 1:
        return func(torch.zeros((), dtype=input.dtype, device="cpu").expand(input.shape))  # raises torch's error
    return func(input.full_tensor().detach())


@composite("tolist numpy __array__")
def contents(func: Callable[..., Any], input: Tensor, *args: Any, **options: Any) -> Any:
    """These gather the whole tensor. An array is a read-only copy."""
    if not isinstance(input, ShardedTensor):
        raise NoRule
    whole = input.full_tensor()
    if input.requires_grad:  # so that torch refuses what it refuses for a plain tensor
        whole.requires_grad_()
    result = func(whole, *args, **options)
    if hasattr(result, "setflags") and not options.get("copy"):
        result.setflags(write=False)  # in torch, a write to the array would reach the tensor
    return result
