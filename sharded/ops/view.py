"""Views and reshapes. Torch works out each result on a meta tensor, and the split follows its dim."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.call import Call, Operand, Step, wrap_dim
from sharded.dispatch import rule
from sharded.errors import ShapeError, ShardingError
from sharded.form import Form
from sharded.planner import is_local
from sharded.reshapes import narrowed, permuted, reshaped
from sharded.tensor import ShardedTensor, wrap


def _on_meta(call: Call) -> tuple[Any, dict[str, Any]]:
    try:
        return call.rehearse(Operand.meta)
    except RuntimeError as error:
        raise ShapeError(f"{call.op}: {error} (input is {call.operands['input'].layout})") from None


@rule("view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze", first_operand_only=True)
def reshape(call: Call, input: Operand, *args: Any, **kwargs: Any) -> Step:
    result, arguments = _on_meta(call)
    slot, op = call.slot("input"), call.op
    if not input.sharded:  # plain.view_as(sharded)
        return lambda values: call.func(values[slot], result)
    if result.dtype != input.dtype:
        return _view_as_dtype(call, input, result.dtype)
    source, target = reshaped(input.layout, result.shape)
    form, local_shape = Form(call.group, target, result.stride()), target.local_shape(call.group.rank)

    def view(values: Sequence[Any]) -> Tensor:
        return values[slot]._view(values[slot]._local.view(local_shape), form)

    def copy(values: Sequence[Any]) -> ShardedTensor:
        return wrap(form.arrange(values[slot]._local_as(source, op, copy=True).view(local_shape)), form)

    def snapshot(values: Sequence[Any]) -> Tensor:
        moved = copy(values)
        moved._shared_memory().read_only = f"the {op} that made it moved data between ranks"
        return moved

    if not compat.is_alias(result, arguments["input"]):
        return copy
    return view if source is input.layout or is_local(input.layout, source) else snapshot


def _view_as_dtype(call: Call, input: Operand, dtype: torch.dtype) -> Step:
    if dtype.itemsize != input.dtype.itemsize or input.layout.pending:
        raise ShardingError("view: only reduced tensors can be viewed as another dtype, and only one of the same size")
    return lambda values: values[0]._view(values[0]._local.view(dtype), values[0]._form)


@rule("transpose swapaxes swapdims t permute movedim moveaxis")
def permute(call: Call, input: Operand, *args: Any, **kwargs: Any) -> Step:
    # With strides 0, 1, 2, ..., the result's strides spell out the permutation.
    numbered, _ = call.rehearse(lambda _: torch.empty_strided([1] * input.ndim, list(range(input.ndim)), device="meta"))
    order, slot = numbered.stride(), call.slot("input")
    form = Form(call.group, permuted(input.layout, order), tuple(input.strides[dim] for dim in order))
    return lambda values: values[slot]._view(values[slot]._local.permute(order), form)


ShardedTensor.T = property(lambda tensor: tensor.permute(tuple(reversed(range(tensor.ndim)))))  # type: ignore[assignment]
ShardedTensor.mT = property(lambda tensor: tensor.transpose(-2, -1))  # type: ignore[assignment]


@rule("chunk split split_with_sizes")
def split(call: Call, input: Operand, sections: Any = None, dim: int = 0, **sections_by_name: Any) -> Step:
    results, _ = _on_meta(call)
    dim, slot, rank = wrap_dim(operator.index(dim), input.ndim), call.slot("input"), call.group.rank
    held_start, held_stop = input.layout.box(rank)[dim]
    pieces, start = [], 0
    for result in results:
        layout = narrowed(input.layout, dim, start, result.shape[dim])
        local_start = min(max(start, held_start), held_stop) - held_start
        pieces.append((local_start, layout.local_shape(rank)[dim], Form(call.group, layout, input.strides)))
        start += result.shape[dim]

    def step(values: Sequence[Any]) -> tuple[Tensor, ...]:
        tensor = values[slot]
        return tuple(tensor._view(tensor._local.narrow(dim, first, length), form) for first, length, form in pieces)

    return step
