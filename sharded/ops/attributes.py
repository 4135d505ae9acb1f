"""These ops ask a tensor about itself: its shape, dtype, device and autograd state."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from sharded import compat
from sharded.dispatch.registry import composite, handler, route
from sharded.errors import ShardingError
from sharded.kernels.modes import is_asked_by_dynamo
from sharded.tensor.assigning import assign_data
from sharded.tensor.linking import link
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import finish_add, form_of, is_view, local_of, origin_of, tie_version, unguarded, view_of
from sharded.tensor.traced import is_floating_point, property_of_local, whole_shape


def _on_wrapper(func: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with compat.without_subclasses():
            return func(*args, **kwargs)

    return run


def _answered_by_the_wrapper() -> Iterator[Callable[..., Any]]:
    """The wrapper has the global shape and carries the autograd state, so torch's own answers to these are right."""
    for name, descriptor in inspect.getmembers(Tensor, inspect.isgetsetdescriptor):
        if name not in ("data", "T", "mT", "H", "mH", "real", "imag"):  # these give tensors
            yield descriptor.__get__
    for name in "__dir__", "numel", "nelement", "dim", "ndimension", "element_size", "__len__":
        yield getattr(Tensor, name)
    # Autograd clears a view's hooks while it holds the view's lock, so gathering there would never end.
    for name in "grad", "_grad", "grad_dtype", "_backward_hooks", "_post_accumulate_grad_hooks":
        yield from (getattr(Tensor, name).__set__, getattr(Tensor, name).__delete__)
    yield from (Tensor.is_floating_point, torch.numel)


for _func in _answered_by_the_wrapper():
    route(_func, _on_wrapper(_func), _on_wrapper)


@composite(
    "is_conj is_neg is_inference is_pinned is_shared torch.is_floating_point is_complex is_signed get_device "
    "result_type _has_compatible_shallow_copy_type"
)
def as_for_the_shard(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """These need no communication, since every rank's shard gives the same answer."""
    return func(*map(_shard_of, args), **{name: _shard_of(value) for name, value in kwargs.items()})


def _shard_of(value: Any) -> Any:
    return local_of(unguarded(value)) if isinstance(value, ShardedTensor) else value


def _on_meta(tensor: ShardedTensor) -> Tensor:
    return torch.empty_strided(tensor.shape, form_of(tensor).strides, dtype=tensor.dtype, device="meta")


@composite("is_same_size dim_order storage_offset")
def as_for_the_whole(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """These describe the whole tensor, and need no communication."""
    if (
        func is Tensor.storage_offset
        and is_view(args[0])
        and not (is_asked_by_dynamo() or compat.is_looking_for_symbols())
    ):
        raise ShardingError("storage_offset: a view of a ShardedTensor has no single buffer to be offset in")
    args, kwargs = compat.tree_map_only(ShardedTensor, _on_meta, (args, kwargs))
    return func(*args, **kwargs)


@handler("detach_")
def detach_in_place(input: ShardedTensor) -> Tensor:
    """Detaching in place needs no communication."""
    with compat.without_subclasses(), torch.inference_mode(False):
        return Tensor.detach_(input)


@handler("Tensor.size")
def size(tensor: ShardedTensor, dim: int | None = None) -> torch.Size | int:
    """These describe the whole tensor, and need no communication."""
    return tensor.shape if dim is None else tensor.shape[dim]


@handler("Tensor.stride")
def stride(tensor: ShardedTensor, dim: int | None = None) -> tuple[int, ...] | int:
    """These describe the whole tensor, and need no communication."""
    return form_of(tensor).strides if dim is None else form_of(tensor).strides[dim]


@handler("Tensor.is_contiguous")
def is_contiguous(tensor: ShardedTensor, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
    """These describe the whole tensor, and need no communication."""
    if memory_format is torch.contiguous_format:
        return form_of(tensor).is_contiguous
    return _on_meta(tensor).is_contiguous(memory_format=memory_format)


def data(input: ShardedTensor) -> ShardedTensor:
    finish_add(input, "detach")
    return view_of(input, local_of(input), form_of(input), None)


@handler("detach")
def detach(input: ShardedTensor) -> Tensor:
    """Detaching needs no communication, but it finishes a deferred add."""
    if torch.is_inference_mode_enabled():
        return data(input)
    if origin_of(input) and not tie_version(input):
        link([input])
    with compat.without_subclasses():
        return Tensor.detach(input)  # so that the two share a version counter


@handler("Tensor.module_load")
def module_load(tensor: Tensor, other: Tensor, assign: bool = False) -> Tensor:
    """Torch loads a state dict through this if it is set to swap tensors. It communicates as `copy_` does."""
    return (other if assign else tensor.copy_(other)).detach()


def _no_array_interface(tensor: ShardedTensor) -> NoReturn:
    raise AttributeError("a ShardedTensor has no single buffer to describe")


PROPERTIES = {
    "shape": property(whole_shape),
    **{name: property_of_local(name) for name in ("dtype", "device", "ndim", "layout", "itemsize")},
    **{name: property_of_local(name) for name in ("is_cpu", "is_cuda", "is_meta")},
    "is_floating_point": is_floating_point,
    "data": property(data, assign_data),
    "__cuda_array_interface__": property(_no_array_interface),
}
