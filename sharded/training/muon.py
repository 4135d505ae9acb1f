"""Muon's Newton-Schulz iteration, which on a split matrix would take three collectives in each of its rounds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sharded.nn.loading import own_copy
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import form_of


def orthogonalize(original: Callable[..., Tensor], update: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """One gather in bf16, which torch computes in. The rounds would amplify the rounding of a split product."""
    if not isinstance(update, ShardedTensor):
        return original(update, *args, **kwargs)
    whole = update.bfloat16().full_tensor()  # type: ignore[attr-defined]
    result = original(whole, *args, **kwargs)
    if update.dtype is torch.bfloat16:  # torch then scales its argument in place, and that may be the momentum
        update.copy_(own_copy(whole, form_of(update)))
    return own_copy(result, form_of(update))
