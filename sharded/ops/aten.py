"""These ops are called only by torch itself, under autograd. Most use the rule of an op that users call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sharded.dispatch.aten import ANY_POINTWISE_OP, ENTRY_MAKERS, gathering
from sharded.dispatch.call import Call, Operand, Step, wrap_dim
from sharded.dispatch.registry import internal
from sharded.errors import NoRule
from sharded.kernels.modes import is_asked_by_dynamo
from sharded.layout import Layout, Split
from sharded.layout.signatures import OpSignature
from sharded.layout.spans import offset_in
from sharded.ops import attributes, casts, index, pointwise, reduction, view
from sharded.ops.fused import split_round
from sharded.tensor.form import Form, contiguous_form, dense_strides, dim_order
from sharded.tensor.sharded_tensor import ShardedTensor, wrap, wrap_result
from sharded.tensor.state import contents_of, form_of, local_of, restore_deferred_add

aten = torch.ops.aten


def _by_rule(names: Sequence[str], rule: Callable[..., Any], **options: bool) -> None:
    def make_entry(op: Any) -> Any:
        return internal(op.overloadpacket.__name__, op, **options)(rule)

    ENTRY_MAKERS.update(dict.fromkeys(names, make_entry))


def _by_function(*names: str) -> Callable[[Any], Any]:
    """The function gets the overload first."""

    def register(function: Any) -> Any:
        ENTRY_MAKERS.update(dict.fromkeys(names, lambda op: lambda *args, **kwargs: function(op, *args, **kwargs)))
        return function

    return register


# Not all of them are tagged as pointwise. Torch's own functions for some take other arguments.
_ACTIVATIONS = [name + ending for name in pointwise.ACTIVATIONS.split() for ending in ("", "_", "_backward")]

_by_rule([ANY_POINTWISE_OP, *_ACTIVATIONS], pointwise.nonlinear, segments=True)
_by_rule(["_to_copy"], casts.cast, segments=True)
_by_rule(["slice", "split"], view.parts, segments=True)
_by_rule(["_unsafe_view"], view.reshape, segments=True)
_by_rule(["linalg_vector_norm"], reduction.norm)


@_by_function("detach", "alias")
def _alias(op: Any, input: ShardedTensor) -> Tensor:
    if is_asked_by_dynamo():  # which gives a fake input its history so, and must not finish its add
        local, form, residual = contents_of(input)
        return restore_deferred_add(wrap(local, form), residual)
    return attributes.data(input)


@_by_function("_reshape_alias")
def _reshape_alias(op: Any, input: Tensor, sizes: Sequence[int], strides: Sequence[int]) -> Tensor:
    return input.view(sizes)


@_by_function("_local_scalar_dense", "item")
def _item(op: Any, input: ShardedTensor) -> Any:
    return input.full_tensor().item()  # torch is reading an argument as a number


@_by_function("new_empty_strided")
def _new_empty_strided(op: Any, input: ShardedTensor, shape: Any, strides: Any, **options: Any) -> Tensor:
    """Autograd copies a gradient into such a tensor, so one of the same shape lies as the gradient does."""
    form = form_of(input)
    if tuple(shape) != form.shape or not form.layout.split_dims:
        return op(local_of(input), shape, strides, **options)
    like = Form(form.group, form.layout.summed(), dense_strides(shape, dim_order(strides)))
    return wrap_result(
        like.arrange(local_of(input).new_empty(like.layout.local_shape(form.group.rank), **options)), like
    )


@_by_function("index", "index_put", "index_put_", "_index_put_impl_")
def _index(op: Any, input: Tensor, indices: list[Any], *others: Any) -> Tensor:
    """The rules take only indices of one shape, into the first dims."""
    if any(each is None for each in indices):
        return gathering(op, input, indices, *others)
    if op is aten.index.Tensor:
        return index.take(input, tuple(indices))
    write = torch.index_put if op is aten.index_put.default else torch.index_put_
    return write(input, tuple(indices), *others[:2])


@_by_function("_softmax", "_log_softmax")
def _softmax(op: Any, input: Tensor, dim: int, half_to_float: bool) -> Tensor:
    softmax = input.softmax if op is aten._softmax.default else input.log_softmax
    return softmax(dim, dtype=torch.float32 if half_to_float else None)


@internal("softmax_backward", lambda gradient, result, op, *others: op(gradient, result, *others))
def _softmax_backward_of_rows(call: Call, gradient: Operand, result: Operand, op: Any, dim: int, dtype: Any) -> Any:
    labels = [f"d{each}" for each in range(result.ndim)]
    pattern = " ".join(labels)
    return OpSignature({"result": pattern, "gradient": pattern}, [pattern], whole=" ".join(labels[dim : dim + 1]))


@_by_function("_softmax_backward_data", "_log_softmax_backward_data")
def _softmax_backward(op: Any, gradient: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """Over the split dim, one number travels for each row."""
    dim = wrap_dim(dim, result.ndim)
    if not (isinstance(result, ShardedTensor) and dim in form_of(result).layout.split_dims):
        return _softmax_backward_of_rows(gradient, result, op, dim, dtype)
    wide = reduction.widened(dtype)
    gradient, result = gradient.to(wide), result.to(wide)
    if op is aten._softmax_backward_data.default:
        weighted = result * gradient
        return weighted.addcmul_(result, weighted.sum(dim, keepdim=True), value=-1).to(dtype)
    return result.exp().mul_(-gradient.sum(dim, keepdim=True)).add_(gradient).to(dtype)


@_by_function("select_backward")
def _select_backward(op: Any, gradient: Tensor, sizes: Sequence[int], dim: int, at: int) -> Tensor:
    at %= sizes[dim]
    return _slice_backward(gradient.unsqueeze(dim), sizes, dim, at, at + 1, 1)


@internal("slice_backward", aten.slice_backward.default)
def _slice_backward(call: Call, input: Operand, sizes: Any, dim: int, start: int, stop: int, step: int) -> Step:
    """The zeros in front of and behind the slice go to the ranks that hold its ends, so nothing travels."""
    if not input.layout.numel:
        raise NoRule
    dim, layout, rank = wrap_dim(dim, input.ndim), input.layout, call.group.rank
    start, count = slice(start, stop, step).indices(sizes[dim])[0], input.shape[dim]
    if step == 1 and (wanted := split_round(call.group, layout, dim, start, sizes[dim])):
        return _among_segments(call, Layout(layout.grid, sizes).with_split(dim, wanted[0]), dim, start, count)
    splits = list(layout.splits)
    if split := splits[dim]:
        edges = {0: 0, count: sizes[dim]}
        spans = [tuple(edges.get(edge, start - start % step + edge * step) for edge in span) for span in split.spans]
        splits[dim] = Split.of(split.axes, spans, sizes[dim])
    form = contiguous_form(call.group, Layout(layout.grid, sizes, splits, layout.pending))
    (low, high), shape = layout.box(rank)[dim], form.layout.local_shape(rank)
    first = start + low * step - form.layout.box(rank)[dim][0] if low < high else 0

    def run(values: Sequence[Any]) -> Tensor:
        local = aten.slice_backward(local_of(values[0]), shape, dim, first, first + (high - low) * step, step)
        return wrap_result(local, form)

    return run


def _among_segments(call: Call, layout: Layout, dim: int, start: int, count: int) -> Step:
    """The gradient of a fused layer's result lies as that does."""
    form, held = contiguous_form(call.group, layout), layout.held(call.group.rank, dim)
    shape, first, stop = layout.local_shape(call.group.rank), offset_in(held, start), offset_in(held, start + count)
    return lambda values: wrap_result(aten.slice_backward(local_of(values[0]), shape, dim, first, stop, 1), form)


ENTRY_MAKERS["slice_backward"] = lambda op: _slice_backward
