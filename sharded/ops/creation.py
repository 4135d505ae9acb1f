"""These ops make a new tensor that takes its shape, dtype or device from a sharded one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sharded.dispatch.call import Call, Operand, Step
from sharded.dispatch.registry import composite, internal
from sharded.errors import NoRule
from sharded.layout import Layout
from sharded.tensor.form import Form, dense_strides, dim_order
from sharded.tensor.sharded_tensor import ShardedTensor, wrap_result
from sharded.tensor.state import local_of


def form_like(call: Call, input: Operand, example: Tensor) -> Form:
    """`input`'s shards, in `example`'s order in memory. A sum that is pending doesn't carry over."""
    layout = Layout(input.layout.grid, input.shape, input.layout.splits)
    return Form(call.group, layout, dense_strides(input.shape, dim_order(example.stride())))


@composite("empty_like zeros_like ones_like full_like")
def like(func: Callable[..., Tensor], input: Tensor, *args: Any, requires_grad: bool = False, **options: Any) -> Tensor:
    """These need no communication. The result is split as the input is."""
    if not isinstance(input, ShardedTensor) or options.get("layout", torch.strided) is not torch.strided:
        raise NoRule
    with torch.no_grad():
        result = _like(input, func, *args, **options)
    return result.requires_grad_() if requires_grad else result


@internal("like", lambda input, func, *args, **options: func(input, *args, **options), segments=True)
def _like(call: Call, input: Operand, *args: Any, **options: Any) -> Step:
    if len(call.operands) > 1:
        raise NoRule
    form, run = form_like(call, input, call.rehearse()[0]), call.bind(call.func)

    def step(values: Sequence[Any]) -> Tensor:
        return wrap_result(form.arrange(run([local_of(values[0]), *values[1:]])), form)

    return step


@composite("new new_empty new_zeros new_ones new_full new_empty_strided new_tensor")
def new(func: Callable[..., Tensor], input: Tensor, *args: Any, **options: Any) -> Tensor:
    """These need no communication. The result is a plain tensor."""
    if not isinstance(input, ShardedTensor):
        raise NoRule
    return func(local_of(input), *args, **options)


@composite("eye")
def eye(func: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
    """Filling a sharded `out` needs no communication."""
    return func(*args, **options)


@composite("init.constant_")
def constant(func: Callable[..., Tensor], tensor: Tensor, val: float) -> Tensor:
    """Filling a tensor with one value needs no communication."""
    with torch.no_grad():
        return tensor.fill_(val)
