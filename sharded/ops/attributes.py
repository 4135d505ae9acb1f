"""What a tensor says about itself: shape, dtype, device and autograd state. None of it communicates."""

import inspect
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import Tensor

from sharded import compat
from sharded.autograd import refuse_backward
from sharded.dispatch import HANDLERS, composite, handler
from sharded.errors import ShardingError
from sharded.tensor import ShardedTensor

ShardedTensor.shape = property(attrgetter("_form.shape"))  # type: ignore[assignment]
for _name in ("dtype", "device", "ndim", "layout", "itemsize", "is_cpu", "is_cuda", "is_meta"):
    setattr(ShardedTensor, _name, property(attrgetter(f"_local.{_name}")))


def _on_wrapper(func: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with compat.without_subclasses():
            return func(*args, **kwargs)

    return run


# The wrapper has the global shape and carries the autograd state, so torch's own answers are right.
for _name, _descriptor in inspect.getmembers(Tensor, inspect.isgetsetdescriptor):
    if _name not in ("data", "T", "mT", "H", "mH", "real", "imag"):
        HANDLERS[_descriptor.__get__] = _on_wrapper(_descriptor.__get__)
for _func in (
    *(Tensor.requires_grad.__set__, Tensor.grad.__set__, Tensor.requires_grad_, Tensor.is_inference, Tensor.__dir__),  # type: ignore[attr-defined, union-attr]
    *(Tensor.numel, torch.numel, Tensor.nelement, Tensor.dim, Tensor.ndimension, Tensor.element_size, Tensor.__len__),
    *(Tensor.is_floating_point, torch.is_floating_point, Tensor.is_complex, torch.is_complex, Tensor.is_signed),
    *(Tensor.detach_, Tensor.is_same_size, torch.is_same_size, Tensor.is_shared, Tensor.is_pinned),
    *(torch.result_type, Tensor.get_device, torch._has_compatible_shallow_copy_type),
):
    HANDLERS[_func] = _on_wrapper(_func)


@handler("Tensor.size")
def size(tensor: ShardedTensor, dim: int | None = None) -> torch.Size | int:
    return tensor.shape if dim is None else tensor.shape[dim]


@handler("Tensor.stride")
def stride(tensor: ShardedTensor, dim: int | None = None) -> tuple[int, ...] | int:
    return tensor._form.strides if dim is None else tensor._form.strides[dim]


@handler("Tensor.is_contiguous")
def is_contiguous(tensor: ShardedTensor, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
    if memory_format is torch.contiguous_format:
        return tensor._form.is_contiguous
    return torch.empty_strided(tensor.shape, tensor._form.strides, device="meta").is_contiguous(
        memory_format=memory_format
    )


@composite("is_conj is_neg")
def flag(func: Callable[..., bool], input: ShardedTensor) -> bool:
    return func(input._local)


@handler("detach")
def detach(input: ShardedTensor) -> ShardedTensor:
    """Nothing."""
    input._add_addend("detach")
    return input._view(input._local, input._form)


def _set_data(tensor: ShardedTensor, value: Tensor) -> NoReturn:
    raise ShardingError("the .data of a ShardedTensor can't be assigned; replace the tensor or parameter instead")


ShardedTensor.data = property(detach, _set_data)  # type: ignore[assignment]


def _no_array_interface(tensor: ShardedTensor) -> NoReturn:
    raise AttributeError("a ShardedTensor has no single buffer to describe")


ShardedTensor.__cuda_array_interface__ = property(_no_array_interface)  # type: ignore[assignment]


def _backward(*args: Any, **kwargs: Any) -> NoReturn:
    refuse_backward("backward")


for _func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
    HANDLERS[_func] = _backward
