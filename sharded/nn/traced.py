"""What parallel layers are made of while a compiler traces them: plain tensors, and the ops of `fx/compiling/`.

Such a layer gives a whole tensor where it would give a ShardedTensor, and `fuse_model` then restores the
collectives of eager mode. Either kind of layer takes what the other gives, so a graph may break anywhere.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharded import compat, dynamo
from sharded.comm import Group
from sharded.comm.graphs import note_compiled
from sharded.fx.compiling import layer_ops
from sharded.fx.compiling.model_pass import fuse_model
from sharded.fx.library import group_named
from sharded.layout import Layout, Split
from sharded.nn.int8 import Int8Shard, Int8Weight
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.terms import is_pooling
from sharded.tensor.traced import shard_and_form

_ZERO_THAT_NEEDS_GRAD = torch.zeros((), device="cpu", requires_grad=True)


class Traceable(nn.Module):
    """A layer that can be traced. It is only where the code around it has no use for a ShardedTensor's methods."""

    _is_traced = False

    def _may_trace(self, *tensors: Any) -> bool:
        """An export can't break its graph, so it takes any layer."""
        dynamo.require_compiling()
        is_wanted = (self._is_traced or dynamo.is_exporting()) and not must_run_eagerly()
        return is_wanted and not any(isinstance(each, ShardedTensor) for each in tensors)


def must_run_eagerly() -> bool:
    """Whether a compiler has only a part of a model that may be trained. Traced layers have no backward."""
    return torch.is_grad_enabled() and _is_part_of_eager_call()


@dynamo.constant_in_graphs
def _is_part_of_eager_call() -> bool:
    """Activation checkpointing repeats such parts during the backward pass."""
    return (is_pooling() or compat.is_in_backward()) and dynamo.may_break_graph()


@dynamo.constant_in_graphs
def _prepare_graph(group_name: str) -> bool:
    if (group := group_named(group_name)).connection.c10d.has_nccl:
        note_compiled(group)
    dynamo.before_backend(fuse_model)
    return True


def _name_of(group: Group) -> str:
    if torch.compiler.is_dynamo_compiling():
        _prepare_graph(group.name)
    return group.name


def summed(partial: Tensor, group: Group) -> Tensor:
    return layer_ops.layer_sum(partial, _name_of(group))


def joined(local: Tensor, dim: int, split: Split, group: Group, op: str) -> Tensor:
    return layer_ops.join(local, dim, layer_ops.flat_spans(split), op, _name_of(group))


def first_ranks(tensor: Tensor, group: Group, op: str) -> Tensor:
    return layer_ops.first_ranks(tensor, op, _name_of(group))


def own_part(whole: Tensor, dim: int, split: Split, group: Group) -> Tensor:
    return layer_ops.own_part(whole, dim % whole.ndim, layer_ops.flat_spans(split), group.rank)


def buffer_of(parameter: Any, layout: Layout) -> Any:
    """This rank's part of a parameter, or None unless that lies as `layout` says."""
    if isinstance(parameter, Int8Weight):
        values, scale = buffer_of(parameter.qdata, layout), parameter.scale
        scale = shard_and_form(scale)[0] if isinstance(scale, ShardedTensor) else scale
        return None if values is None else Int8Shard(values, scale, parameter.dtype)
    if not isinstance(parameter, ShardedTensor):
        return parameter if layout.is_whole else None
    local, form = shard_and_form(parameter)
    return local if form.layout is layout else None


def depending_on(tensor: Tensor, parameters: Sequence[Any]) -> Tensor:
    """Shards never require grad. This keeps a backward pass from missing them, so that it reaches an op that raises."""
    if not torch.is_grad_enabled() or tensor.requires_grad or dynamo.is_exporting():
        return tensor
    needs_grad = any(each is not None and each.requires_grad for each in parameters)
    return tensor + _ZERO_THAT_NEEDS_GRAD if needs_grad else tensor


def linear(input: Tensor, weights: list[Any], bias: Tensor | None) -> Tensor:
    """The products of one input with several weights, side by side."""
    if isinstance(weights[0], Int8Shard):
        return layer_ops.int8_linear(_autocast(input), weights[0].values, weights[0].scale, _autocast(bias))
    return layer_ops.linear(_autocast(input), [_autocast(each) for each in weights], _autocast(bias))


def summed_linear(input: Tensor, weight: Any, bias: Tensor | None, group: Group) -> Tensor:
    """The sum of all ranks' products. In fp16 a term could overflow, so only the sum is rounded."""
    if _autocast(input).dtype is not torch.float16:
        return summed(linear(input, [weight], bias), group)
    if isinstance(weight, Int8Shard):
        term = layer_ops.int8_linear(input.float(), weight.values, weight.scale, None if bias is None else bias.float())
    else:
        term = layer_ops.wide_linear(input, weight, bias)
    return summed(term, group).half()


def _autocast(operand: Any) -> Any:
    """Autocast knows only torch's ops."""
    if operand is None or operand.dtype is torch.float64 or not torch.is_autocast_enabled(operand.device.type):
        return operand
    return operand.to(torch.get_autocast_dtype(operand.device.type))


def embedding(ids: Tensor, weight: Any) -> Tensor:
    rows, form = shard_and_form(weight)
    layout = form.layout
    if layout.split_dims != (0,) or layout.segmented_dim is not None or form.group.grid != layout.grid:
        return F.embedding(ids, whole(weight))
    vocabulary: Any = layout.splits[0]
    partial = layer_ops.look_up(ids, rows, vocabulary.spans[form.group.rank][0], layout.shape[0])
    return summed(depending_on(partial, [weight]), form.group)


def whole(weight: Any) -> Tensor:
    local, form = shard_and_form(weight)
    if len(form.layout.split_dims) != 1 or form.group.grid != form.layout.grid:
        return dynamo.eagerly(weight.full_tensor)
    (dim,) = form.layout.split_dims
    split: Any = form.layout.splits[dim]
    return joined(depending_on(local, [weight]), dim, split, form.group, "full_tensor")
