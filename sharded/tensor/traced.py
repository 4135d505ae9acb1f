"""What traced code may ask of a tensor. Dynamo is kept out of the rest of this layer."""

from typing import Any

import torch
from torch import Tensor

from sharded.errors import ShardingError
from sharded.tensor.form import Form


def is_dense(value: Any) -> bool:
    """Whether it is a tensor whose memory holds its elements, unlike a split, sparse or quantised one."""
    if not isinstance(value, Tensor) or hasattr(value, "__tensor_flatten__"):
        return False
    return value.layout == torch.strided and not value.is_nested and not value.is_quantized


def as_autocast_gives(operand: Any) -> Any:
    """An operand of a product of ours. Autocast knows only torch's ops."""
    if operand is None or operand.dtype is torch.float64 or not torch.is_autocast_enabled(operand.device.type):
        return operand
    return operand.to(torch.get_autocast_dtype(operand.device.type))


def shard_and_form(tensor: Any) -> tuple[Tensor, Form]:
    """For a weight, which never has a deferred add."""
    return tensor._local, tensor._form


def property_of_local(name: str) -> property:
    def get(tensor: Any) -> Any:
        try:
            return getattr(tensor._local, name)
        except ShardingError:  # a snapshot whose base has been written can still be described
            return getattr(tensor._guarded, name)

    return property(get)


def whole_shape(tensor: Any) -> torch.Size:
    return tensor._form.shape


def is_floating_point(tensor: Any) -> bool:
    """A transformers model asks its parameters this to find its `dtype`."""
    return tensor.dtype.is_floating_point
