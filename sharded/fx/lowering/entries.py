"""What Dynamo reads in place of our public functions that take a spec or a group. Each becomes one node.

A node holds only literals, so a spec goes in as its fields, on which Dynamo then guards.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from sharded import dynamo, markers
from sharded.comm import group_of
from sharded.errors import ShardingError
from sharded.fx import library
from sharded.fx.nodes import recorded
from sharded.ops import norm
from sharded.specs.mesh_spec import MeshShardingSpec
from sharded.specs.placing import place
from sharded.specs.spec import ChunkShardingSpec, validated
from sharded.tensor import factories, scatter
from sharded.tensor.form import Form
from sharded.tensor.sharded_tensor import ShardedTensor, from_shard, plain


def _fields(spec: Any) -> tuple:
    if type(spec) is ChunkShardingSpec:
        return None, spec.dim, [(each.rank(), str(each.device() or "")) for each in spec.placements], spec.sizes
    if type(spec) is MeshShardingSpec:
        return spec.mesh, list(spec.splits.items()), spec.pending, list(spec.spans.items())
    torch._dynamo.graph_break()  # a spec of the user's may depend on anything
    return (spec,)


def _spec(fields: tuple) -> Any:
    match fields:
        case None, dim, placements, sizes:
            return ChunkShardingSpec(
                dim, [f"{rank}/{device}" if device else rank for rank, device in placements], sizes
            )
        case mesh, splits, pending, spans:
            return MeshShardingSpec(mesh, dict(splits), pending=pending, spans=dict(spans))
    return fields[0]


def _name(process_group: ProcessGroup | None) -> str | None:
    return None if process_group is None else process_group.group_name


def _named(name: str | None) -> ProcessGroup | None:
    return None if name is None else library.process_group(name)


def redistribute(self: Any, spec: Any) -> Any:
    return markers.in_graph(_redistribute, self, _fields(spec))


def _redistribute(tensor: ShardedTensor, fields: tuple) -> Any:
    return tensor.redistribute(_spec(fields))


def shard_tensor(
    tensor: Tensor, sharding_spec: Any, src_rank: int | None = 0, process_group: ProcessGroup | None = None
) -> Any:
    """In eager code, the other ranks follow the source if it alone needs gradients. A graph can only compare that."""
    if src_rank is not None and dynamo.may_break_graph():
        return dynamo.eagerly(_shard_eagerly, tensor, sharding_spec, src_rank, process_group)
    return markers.in_graph(_shard_tensor, tensor, _fields(sharding_spec), src_rank, _name(process_group))


def _shard_eagerly(*args: Any) -> Any:
    return scatter.shard_tensor(*args)


def _shard_tensor(tensor: Tensor, fields: tuple, src_rank: int | None, group_name: str | None) -> Any:
    if type(spec := _spec(fields)) in (ChunkShardingSpec, MeshShardingSpec):
        return scatter.scatter(tensor, spec, src_rank, _named(group_name), may_ask=False)
    return _shard_eagerly(tensor, spec, src_rank, _named(group_name))


def from_partial(local: Tensor, process_group: ProcessGroup | None = None) -> Any:
    return markers.in_graph(_from_partial, local, _name(process_group))


def _from_partial(local: Tensor, group_name: str | None) -> Any:
    return ShardedTensor.from_partial(local, _named(group_name))


def from_local(local: Tensor, spec: Any, process_group: ProcessGroup | None = None) -> Any:
    """The shape depends on the other ranks' shards. Only a graph that may not break asks them, while it is made."""
    if type(spec) is not ChunkShardingSpec or dynamo.may_break_graph():
        return dynamo.eagerly(_from_local_eagerly, local, spec, process_group)
    fields, name = _fields(spec), _name(process_group)
    return markers.in_graph(_from_local, local, _with_sizes(fields, dynamo.fixed(local.shape), name), name)


def _from_local_eagerly(*args: Any) -> Any:
    return ShardedTensor.from_local(*args)


@dynamo.constant_in_graphs
def _with_sizes(fields: tuple, shape: tuple[int, ...], group_name: str | None) -> tuple:
    whole = ShardedTensor.from_local(torch.empty(shape, device="meta"), _without_devices(fields), _named(group_name))
    spec = validated(_spec(fields), len(shape))
    lengths = {each.placement.rank(): each.shard_sizes[spec.dim] for each in whole.metadata().shards_metadata}
    return None, spec.dim, fields[2], tuple(lengths[each.rank()] for each in spec.placements)


def _without_devices(fields: tuple) -> ChunkShardingSpec:
    return _spec((*fields[:2], [(rank, "") for rank, _ in fields[2]], fields[3]))


def _from_local(local: Tensor, fields: tuple, group_name: str | None) -> Any:
    group, spec = group_of(_named(group_name)), _spec(fields)
    shape = [sum(spec.sizes) if dim == spec.dim else size for dim, size in enumerate(local.shape)]
    layout, device = place(group, spec, shape, local)
    group.ledger.note("from_local", {"the shards": layout.spans_text(), "the dtype": local.dtype})
    return from_shard(plain(local).to(device), Form(group, layout), "from_local")


def _factory(name: str) -> Callable[..., Any]:
    def make(spec: Any, *args: Any, process_group: ProcessGroup | None = None, **options: Any) -> Any:
        return markers.in_graph(_make, name, _fields(spec), args, list(options.items()), _name(process_group))

    return make


def _make(name: str, fields: tuple, args: tuple, options: tuple, group_name: str | None) -> Any:
    return getattr(factories, name)(_spec(fields), *args, process_group=_named(group_name), **dict(options))


def _norm(name: str) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        return markers.in_graph(_add_norm, name, args, list(kwargs.items()))

    return run


def _add_norm(name: str, args: tuple, kwargs: tuple) -> Any:
    return getattr(norm, name)(*args, **dict(kwargs))


METHODS = {"redistribute": redistribute}
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    scatter.shard_tensor: shard_tensor,
    ShardedTensor.from_partial: from_partial,
    ShardedTensor.from_local: from_local,
    **{getattr(factories, name): _factory(name) for name in ("empty", "full", "zeros", "ones", "rand", "randn")},
    **{getattr(norm, name): _norm(name) for name in ("add_rms_norm", "add_layer_norm")},
}


def substitute(substitute_in_graph: Callable[..., Any]) -> None:
    for original, traced in FUNCTIONS.items():
        substitute_in_graph(original, skip_signature_check=True)(traced)


def call_method(call: Callable[..., Any], tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Wraps Dynamo's reading of each call of a tensor's method."""
    if name in METHODS and tensor.class_type is ShardedTensor:
        return dynamo.inline(tx, METHODS[name], [tensor, *args], kwargs)
    if name == "sharding_spec" and tensor.class_type is ShardedTensor and not (args or kwargs):
        with suppress(ShardingError):  # which the call then raises
            fields = _fields(recorded(tensor.as_proxy().node).sharding_spec())  # Dynamo guards on the inputs' layouts
            if fields[0] is None:
                return dynamo.inline(tx, _spec, [dynamo.variable(tx, fields)], {})
    return call(tensor, tx, name, args, kwargs)
