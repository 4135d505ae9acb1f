"""What a tensor says about itself: shape, dtype, device and autograd state. None of it communicates."""

import inspect
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import Tensor

from sharded import compat
from sharded.dispatch.registry import HANDLERS, composite, handler
from sharded.errors import ShardingError
from sharded.tensor.autograd import refuse_backward
from sharded.tensor.sharded_tensor import ShardedTensor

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
for _name in "requires_grad_ __dir__ numel nelement dim ndimension element_size __len__".split():  # noqa: SIM905
    HANDLERS[getattr(Tensor, _name)] = _on_wrapper(getattr(Tensor, _name))
for _func in Tensor.requires_grad.__set__, Tensor.grad.__set__, torch.numel:  # type: ignore[attr-defined, union-attr]
    HANDLERS[_func] = _on_wrapper(_func)


@composite(
    "is_conj is_neg is_inference is_pinned is_shared is_floating_point is_complex is_signed get_device result_type "
    "_has_compatible_shallow_copy_type"
)
def as_for_the_shard(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    args, kwargs = compat.tree_map_only(ShardedTensor, attrgetter("_local"), (args, kwargs))
    return func(*args, **kwargs)


def _on_meta(tensor: ShardedTensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor._form.strides, dtype=tensor.dtype, device="meta")


@composite("is_same_size dim_order storage_offset")
def as_for_the_whole(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if func is Tensor.storage_offset and args[0]._has_base:
        raise ShardingError("storage_offset: a view of a ShardedTensor has no single buffer to be offset in")
    args, kwargs = compat.tree_map_only(ShardedTensor, _on_meta, (args, kwargs))
    return func(*args, **kwargs)


@handler("detach_")
def detach_in_place(input: ShardedTensor) -> Tensor:
    with compat.without_subclasses(), torch.inference_mode(False):
        return Tensor.detach_(input)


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
    return _on_meta(tensor).is_contiguous(memory_format=memory_format)


@handler("detach")
def detach(input: ShardedTensor) -> ShardedTensor:
    """Nothing."""
    input._add_addend("detach")
    return input._view(input._local, input._form)


def _set_data(tensor: ShardedTensor, value: Tensor) -> None:
    if getattr(value, "_local", None) is tensor._local:  # as `x.data += 1` assigns
        return
    raise ShardingError("the .data of a ShardedTensor can't be assigned; replace the tensor or parameter instead")


ShardedTensor.data = property(detach, _set_data)  # type: ignore[assignment]


def _no_array_interface(tensor: ShardedTensor) -> NoReturn:
    raise AttributeError("a ShardedTensor has no single buffer to describe")


ShardedTensor.__cuda_array_interface__ = property(_no_array_interface)  # type: ignore[assignment]


def _backward(*args: Any, **kwargs: Any) -> NoReturn:
    refuse_backward("backward")


for _func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
    HANDLERS[_func] = _backward
