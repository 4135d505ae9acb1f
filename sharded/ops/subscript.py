"""`x[...]` and `x[...] = value` take a view for the integers and slices, and then run an index op for the tensors."""

import operator
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded.comm.reshard import fill_spans
from sharded.dispatch.registry import composite
from sharded.errors import NoRule, ShapeError
from sharded.kernels.modes import unobserved
from sharded.ops.index import INDEX_DTYPES, take
from sharded.ops.view import sliced
from sharded.tensor.autograd import converted
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import form_of, has_segments, local_of

_ALL = slice(None)


class _Subscript(NamedTuple):
    view: Tensor
    dims: list[int]  # of the view, which the tensors address
    tensors: list[Tensor]

    def front(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The view with the addressed dims first, and a whole index of one shape for each."""
        indices: list[Tensor] = []
        for tensor in self.tensors:
            tensor = tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor
            indices += tensor.nonzero().unbind(1) if tensor.dtype is torch.bool else [tensor]
        try:
            indices = torch.broadcast_tensors(*(index.to(self.view.device) for index in indices))
        except RuntimeError as error:
            raise IndexError(f"shape mismatch: indexing tensors could not be broadcast together: {error}") from None
        return self.view.movedim(self.dims, list(range(len(self.dims)))), tuple(indices)

    def block(self, index: Tensor) -> tuple[list[int], list[int]]:
        """Where the index's dims lie in the result: first after `front`, and in place of adjacent dims in torch."""
        start = self.dims[0] if self.dims[-1] - self.dims[0] == len(self.dims) - 1 else 0
        return list(range(index.ndim)), list(range(start, start + index.ndim))


def _item(item: Any) -> Any:
    if isinstance(item, slice):
        return slice(*(None if each is None else operator.index(each) for each in (item.start, item.stop, item.step)))
    if isinstance(item, list) and item and all(isinstance(each, int) for each in item):
        return torch.tensor(item)
    if hasattr(item, "__array_interface__") and item.ndim:
        item = torch.tensor(item)
    if isinstance(item, Tensor) and (item.dtype in INDEX_DTYPES or (item.dtype is torch.bool and item.ndim)):
        return item if item.ndim else int(item)
    if item is None or item is Ellipsis or (isinstance(item, Integral) and not isinstance(item, bool)):
        return item
    raise NoRule


def _width(item: Any) -> int:
    """How many dims of the input an item uses up."""
    if isinstance(item, Tensor):
        return item.ndim if item.dtype is torch.bool else 1
    return 0 if item is None or item is Ellipsis else 1


def _parse(input: Tensor, subscript: Any) -> _Subscript:
    items = [_item(item) for item in (subscript if isinstance(subscript, tuple) else [subscript])]
    widths = [_width(item) for item in items]
    if sum(item is Ellipsis for item in items) > 1:
        raise NoRule
    basic: list[Any] = []
    dims: list[int] = []
    tensors, dim = [], 0
    for item, width in zip(items, widths, strict=True):
        if isinstance(item, Tensor):
            tensors.append(item)
            dims += range(dim, dim + width)
            basic += [_ALL] * width
        else:
            basic.append(item)
        if not isinstance(item, Integral):
            dim += input.ndim - sum(widths) if item is Ellipsis else max(width, 1)
    view = sliced(input, tuple(basic)) if isinstance(input, ShardedTensor) else input[tuple(basic)]
    addressed = iter(view.shape[dim] for dim in dims)
    for tensor in tensors:
        shape = [next(addressed) for _ in range(_width(tensor))]
        if tensor.dtype is torch.bool and list(tensor.shape) != shape:
            raise IndexError(f"The shape of the mask {list(tensor.shape)} does not match the indexed dims {shape}")
    return _Subscript(view, dims, tensors)


@composite("Tensor.__getitem__")
def read(func: Any, input: Tensor, subscript: Any) -> Tensor:
    """Integers and slices give a view, whose elements stay on their ranks. Index tensors are gathered, and then act as
    in `index_select`.
    """
    parsed = _parse(input, subscript)
    if not parsed.tensors:
        return parsed.view
    front, indices = parsed.front()
    taken = take(front, indices) if isinstance(front, ShardedTensor) else front[indices]
    return taken.movedim(*parsed.block(indices[0])).contiguous()


@composite("Tensor.__setitem__")
def write(func: Any, input: Tensor, subscript: Any, value: Any) -> None:
    """The target never moves. The value moves to the ranks where it is written."""
    if not isinstance(value, Tensor | int | float | complex):
        raise NoRule
    if has_segments(input) and _has_steps(subscript):
        return _write_through_whole(input, subscript, value)
    parsed = _parse(input, subscript)
    view = parsed.view
    if not isinstance(value, Tensor):
        value = torch.empty((), dtype=input.dtype, device=input.device).fill_(value)
    if not parsed.tensors:
        view.copy_(_without_leading_ones(value, view.ndim))
    elif len(parsed.tensors) == 1 and parsed.tensors[0].dtype is torch.bool and value.ndim == 0:
        trailing = [None] * (view.ndim - parsed.dims[-1] - 1)
        view.masked_fill_(parsed.tensors[0][(..., *trailing)].to(view.device), value)
    else:
        front, indices = parsed.front()
        ndim = indices[0].ndim + front.ndim - len(indices)
        value = _without_leading_ones(value, ndim)
        if value.ndim > ndim:
            raise ShapeError(
                f"a value of shape {list(value.shape)} can't be broadcast to an indexing result of {ndim} dims"
            )
        value = value[(None,) * (ndim - value.ndim)].movedim(*reversed(parsed.block(indices[0])))
        front.index_put_(indices, value)


def _has_steps(subscript: Any) -> bool:
    items = subscript if isinstance(subscript, tuple) else [subscript]
    return any(isinstance(item, slice) and item.step not in (None, 1) for item in items)


@unobserved
def _write_through_whole(input: Tensor, subscript: Any, value: Any) -> None:
    """A slice with a step may be no view of segments. So each rank writes a whole tensor with its own part in it."""
    form = form_of(input)
    dim, whole = form.layout.segmented_dim, local_of(input).new_empty(input.shape)
    assert dim is not None
    fill_spans(whole, dim, form.layout.held(form.group.rank, dim), local_of(input))
    whole = converted(input, whole.detach, lambda gradient: gradient)
    whole[subscript] = value
    input.copy_(whole)


def _without_leading_ones(value: Tensor, ndim: int) -> Tensor:
    while value.ndim > ndim and value.shape[0] == 1:
        value = value.squeeze(0)
    return value
