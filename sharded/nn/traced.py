"""Split work while a compiler traces it: plain tensors, and the ops of `fx/compiling/`.

It gives a whole tensor where eager work gives a ShardedTensor, and `fuse_model` then restores the collectives of
eager mode. Either kind takes what the other gives, so a graph may break anywhere.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded import dynamo
from sharded.comm import Group
from sharded.comm.graphs import note_compiled
from sharded.fx.compiling import layer_ops
from sharded.fx.compiling.model_pass import fuse_model
from sharded.fx.library import group_named
from sharded.kernels.packed import Packed
from sharded.layout import Layout, Split
from sharded.nn.packed import PackedWeight
from sharded.nn.packed_shard import PackedShard
from sharded.tensor.sharded_tensor import ShardedTensor, local_as
from sharded.tensor.traced import as_autocast_gives, shard_and_form

_ZERO_THAT_NEEDS_GRAD = torch.zeros((), device="cpu", requires_grad=True)


class Traced:
    """The twin of `Eager` in `local.py`, which says what each method does. `parameters` are those of the work."""

    needs_fixed_shapes = True

    def __init__(self, group: Group, op: str, parameters: Sequence[Any] = ()) -> None:
        self.group, self.op, self._parameters = group, op, parameters
        if torch.compiler.is_dynamo_compiling():
            _prepare_graph(group.name)

    def compare(self, tensor: Tensor, name: str) -> None:
        """A graph compares only a model's inputs and weights."""

    def shared(self, tensor: Tensor) -> Tensor:
        return whole(tensor) if isinstance(tensor, ShardedTensor) else tensor

    def part(self, tensor: Tensor, dim: int, split: Split) -> Tensor:
        return layer_ops.own_part(tensor, dim % tensor.ndim, layer_ops.flat_spans(split), self.group.rank)

    def shard(self, parameter: Any, layout: Layout, *, is_factor: bool = False, is_added_once: bool = False) -> Any:
        if parameter is None:
            return None
        own = _as_stored(parameter, layout)
        if own is None and isinstance(parameter, PackedWeight):
            own = dynamo.eagerly(parameter.shard, layout, self.group)
        elif own is None:
            own = dynamo.eagerly(local_as, parameter, layout, self.group, self.op)
        return None if is_added_once and self.group.rank else own

    def enter(self, *operands: Any) -> Sequence[Any]:
        return operands

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return layer_ops.linear(
            as_autocast_gives(self._dependent(input)), [as_autocast_gives(weight)], as_autocast_gives(bias)
        )

    def wide_linear(self, input: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        return layer_ops.wide_linear(input, weight, bias)

    def is_half(self, input: Tensor) -> bool:
        return as_autocast_gives(input).dtype is torch.float16

    def joined(self, local: Tensor, dim: int, split: Split, saved: Any = (), keeps_segments: bool = False) -> Tensor:
        spans = layer_ops.flat_spans(split)
        return layer_ops.join(self._dependent(local), dim % local.ndim, spans, "full_tensor", self.group.name)

    def summed(self, term: Tensor, saved: Any = (), to_half: bool = False) -> Tensor:
        total = layer_ops.layer_sum(self._dependent(term), self.group.name)
        return total.half() if to_half else total

    def first_ranks(self, tensor: Tensor) -> Tensor:
        return layer_ops.first_ranks(tensor, self.op, self.group.name)

    def _dependent(self, tensor: Tensor) -> Tensor:
        """Shards never require grad. With this, a backward pass that would miss them reaches an op that raises."""
        if not torch.is_grad_enabled() or tensor.requires_grad or dynamo.is_exporting():
            return tensor
        needs_grad = any(isinstance(each, Tensor) and each.requires_grad for each in self._parameters)
        return tensor + _ZERO_THAT_NEEDS_GRAD if needs_grad else tensor


@dynamo.constant_in_graphs
def _prepare_graph(group_name: str) -> bool:
    if (group := group_named(group_name)).connection.c10d.has_nccl:
        note_compiled(group)
    dynamo.before_backend(fuse_model)
    return True


def _as_stored(parameter: Any, layout: Layout) -> Any:
    """This rank's buffer, or None unless that lies as `layout` says."""
    if isinstance(parameter, PackedWeight):
        return own_packed(parameter) if _lies_as(parameter, layout) else None
    if not isinstance(parameter, ShardedTensor):
        return parameter if layout.is_whole else None
    local, form = shard_and_form(parameter)
    return local if form.layout is layout else None


def _lies_as(weight: PackedWeight, layout: Layout) -> bool:
    form = weight.packing.form
    if form is None:
        return layout.is_whole
    splits = form.layout.splits
    return layout.splits == ((*splits[:-2], splits[-1], splits[-2]) if weight.packing.is_transposed else splits)


def own_packed(weight: PackedWeight) -> PackedShard:
    parts = weight.qdata, weight.scale, weight.zeros
    values, scale, zeros = (shard_and_form(each)[0] if isinstance(each, ShardedTensor) else each for each in parts)
    code, block_rows, block_columns, dtype, is_transposed = weight.packing[:5]
    return PackedShard(Packed(values, scale, zeros, code, block_rows, block_columns), dtype, is_transposed)  # type: ignore[arg-type]


def embedding(ids: Tensor, weight: Any) -> Tensor:
    rows, form = shard_and_form(weight)
    layout = form.layout
    if layout.split_dims != (0,) or layout.segmented_dim is not None or form.group.grid != layout.grid:
        return F.embedding(ids, whole(weight))
    vocabulary: Any = layout.splits[0]
    term = layer_ops.look_up(ids, rows, vocabulary.spans[form.group.rank][0], layout.shape[0])
    return Traced(form.group, "embedding", [weight]).summed(term)


def whole(weight: Any) -> Tensor:
    local, form = shard_and_form(weight)
    if len(form.layout.split_dims) != 1 or form.group.grid != form.layout.grid:
        return dynamo.eagerly(weight.full_tensor)
    (dim,) = form.layout.split_dims
    split: Any = form.layout.splits[dim]
    return Traced(form.group, "full_tensor", [weight]).joined(local, dim, split)
