"""Random ops. Each rank draws for the whole tensor and keeps its part.

So ranks with one seed get what one process would, shards never repeat, and the generators stay in step.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sharded.autograd import forward_only
from sharded.dispatch import composite
from sharded.errors import NoRule
from sharded.form import Form, dense_strides, dim_order
from sharded.layout import Layout
from sharded.reshard import region
from sharded.tensor import ShardedTensor, wrap_result


def _blank(tensor: Any) -> Tensor:
    """A plain tensor that torch would draw into in the same order."""
    if not isinstance(tensor, ShardedTensor):
        raise NoRule
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _my_part(whole: Tensor, form: Form) -> Tensor:
    rank = form.group.rank
    return region(whole, form.layout.whole().box(rank), form.layout.box(rank))


def _keep_my_part(whole: Tensor, like: Form) -> Tensor:
    layout = Layout(like.layout.mesh, like.shape, like.layout.splits)
    form = Form(like.group, layout, dense_strides(like.shape, dim_order(whole.stride())))
    return wrap_result(form.arrange(_my_part(whole, form).clone()), form)


@composite("uniform_ normal_ bernoulli_ random_ exponential_ cauchy_ log_normal_ geometric_")
def fill(func: Callable[..., Tensor], input: Tensor, *args: Any, **options: Any) -> Tensor:
    """Nothing."""
    return input.copy_(func(_blank(input), *args, **options))


@composite("init.uniform_ init.normal_ init.constant_ init.kaiming_uniform_")
def initialize(func: Callable[..., Tensor], tensor: Tensor, **options: Any) -> Tensor:
    """Nothing. Fans come from the whole shape. The rest of `nn.init` is written in terms of other ops."""
    with torch.no_grad():
        return tensor.copy_(func(_blank(tensor), **options))


@composite("rand_like randn_like randint_like")
def like(
    func: Callable[..., Tensor], input: ShardedTensor, *args: Any, requires_grad: bool = False, **options: Any
) -> Tensor:
    """Nothing."""
    return _keep_my_part(func(_blank(input), *args, **options), input._form).requires_grad_(requires_grad)


@forward_only
def _draw_on_values(
    func: Callable[..., Tensor], input: ShardedTensor, may_fail: bool, options: dict[str, Any]
) -> Tensor:
    """For ops whose draws don't depend on the values, so that zeros can stand in for other ranks' shards."""
    form, op = input._form, func.__name__
    if not form.layout.split_dims:
        return func(form.arrange(input.full_tensor()), **options)
    whole = form.arrange(input._local.new_zeros(input.shape))
    _my_part(whole, form).copy_(input._local)
    drawn = form.group.together(op, lambda: (func(whole, **options), {})) if may_fail else func(whole, **options)
    return _keep_my_part(drawn, form)


@composite("F.dropout F.dropout1d F.dropout2d F.dropout3d F.alpha_dropout F.feature_alpha_dropout")
def dropout(func: Callable[..., Tensor], input: ShardedTensor, p: float, training: bool, inplace: bool) -> Tensor:
    """Nothing."""
    func(torch.empty([1] * input.ndim, device="cpu"), p, False)  # checks the arguments
    if not (training and p):
        return input
    dropped = _draw_on_values(func, input, False, {"p": p, "training": True})
    return input.copy_(dropped) if inplace else dropped


@composite("bernoulli", repeatable=False)
def bernoulli(func: Callable[..., Tensor], input: ShardedTensor, *, generator: torch.Generator | None = None) -> Tensor:
    """Nothing, but CPU ranks tell each other of a probability out of range."""
    return _draw_on_values(func, input, input.is_cpu, {"generator": generator})
