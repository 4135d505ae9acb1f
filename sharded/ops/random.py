"""These ops draw random numbers. Each rank draws for the whole tensor and keeps its part.

So ranks with one seed get what one process would, shards never repeat, and the generators stay in step. Where several
ranks hold the same elements, as replicas on a mesh or as repeated heads, they take the first one's draw, so that they
agree whatever their seeds.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sharded.comm import subgroup_of
from sharded.dispatch.registry import composite
from sharded.errors import NoRule
from sharded.kernels.modes import unobserved
from sharded.layout import Layout
from sharded.tensor.autograd import is_recording, keeps_value
from sharded.tensor.form import Form, dense_strides, dim_order
from sharded.tensor.sharded_tensor import ShardedTensor, local_as, wrap_result
from sharded.tensor.state import finish_add, form_of, has_segments, local_of, moved_local


def _blank(tensor: Any) -> Tensor:
    """A plain tensor that torch would draw into in the same order."""
    if not isinstance(tensor, ShardedTensor):
        raise NoRule
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


@keeps_value
def _keep_my_part(whole: Tensor, like: Form) -> Tensor:
    layout = Layout(like.layout.grid, like.shape, like.layout.splits)
    form = Form(like.group, layout, dense_strides(like.shape, dim_order(whole.stride())))
    if like.layout.has_repeats:
        whole = like.group.broadcast(whole, 0, "random")
    mine = local_as(whole, layout, like.group, "random").clone()
    if len(layout.grid.shape) > 1 and layout.grid.extent(layout.replica_axes) > 1:
        mine = subgroup_of(like.group, layout.grid, layout.replica_axes).group.broadcast(mine, 0, "random")
    return wrap_result(form.arrange(mine), form)


@composite("uniform_ normal_ bernoulli_ random_ exponential_ cauchy_ log_normal_ geometric_")
def fill(func: Callable[..., Tensor], input: ShardedTensor, *args: Any, **options: Any) -> Tensor:
    """These need no communication, except that ranks which hold the same elements take the first one's draw."""
    return input.copy_(_keep_my_part(func(_blank(input), *args, **options), form_of(input)))


@composite("init.uniform_ init.normal_ init.kaiming_uniform_")
def initialize(func: Callable[..., Tensor], tensor: ShardedTensor, **options: Any) -> Tensor:
    """These communicate as `uniform_` does. Fans come from the whole shape. The rest of `nn.init` is written in terms
    of other ops.
    """
    with torch.no_grad():
        return tensor.copy_(_keep_my_part(func(_blank(tensor), **options), form_of(tensor)))


@composite("rand_like randn_like randint_like")
def like(
    func: Callable[..., Tensor], input: ShardedTensor, *args: Any, requires_grad: bool = False, **options: Any
) -> Tensor:
    """These need no communication, except that ranks which hold the same elements take the first one's draw."""
    return _keep_my_part(func(_blank(input), *args, **options), form_of(input)).requires_grad_(requires_grad)


@unobserved
def _among_zeros(input: ShardedTensor, op: str) -> Tensor:
    """A whole tensor that has only this rank's values."""
    form = form_of(input)
    whole, layout = form.arrange(local_of(input).new_zeros(input.shape)), form.layout.summed()
    local_as(whole, layout, form.group, op).copy_(moved_local(input, layout, op))
    return whole


def _draw_on_values(
    func: Callable[..., Tensor], input: ShardedTensor, may_fail: bool, options: dict[str, Any]
) -> Tensor:
    """For ops whose draws don't depend on the values, so that zeros can stand in for other ranks' shards."""
    op = func.__name__
    finish_add(input, op)
    form = form_of(input)
    if not form.layout.split_dims:
        return func(form.arrange(input.full_tensor()), **options)
    # Repeats take rank 0's result, so it needs all the values.
    whole = form.arrange(input.full_tensor()) if has_segments(input) else _among_zeros(input, op)
    drawn = form.group.run_on_all(op, lambda: func(whole, **options)) if may_fail else func(whole, **options)
    return _keep_my_part(drawn, form)


@unobserved
def _check_arguments(dropout: Callable[..., Tensor], ndim: int, p: float) -> None:
    dropout(torch.empty([1] * ndim, device="cpu"), p, False)


@composite("F.dropout F.dropout1d F.dropout2d F.dropout3d F.alpha_dropout F.feature_alpha_dropout")
def dropout(func: Callable[..., Tensor], input: ShardedTensor, p: float, training: bool, inplace: bool) -> Tensor:
    """These need no communication, except that ranks which hold the same elements take the first one's draw."""
    _check_arguments(func, input.ndim, p)
    if not (training and p):
        return input
    # On a GPU, torch draws other numbers in place than out of place.
    options = {"p": p, "training": True, "inplace": inplace}
    if not is_recording([input]):
        dropped = _draw_on_values(func, input, False, options)
    elif "alpha" in func.__name__:  # which shifts too
        raise NoRule
    else:
        dropped = input * func(torch.ones_like(input), **options)
    return input.copy_(dropped) if inplace else dropped


@composite("bernoulli", repeatable=False)
def bernoulli(func: Callable[..., Tensor], input: ShardedTensor, *, generator: torch.Generator | None = None) -> Tensor:
    """This communicates as `uniform_` does, and CPU ranks tell each other of a probability that is out of range."""
    if is_recording([input]):
        raise NoRule
    return _draw_on_values(func, input, input.is_cpu, {"generator": generator})
