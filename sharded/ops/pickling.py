"""Pickles and copies hold this rank's part alone, so making one never communicates."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sharded import compat
from sharded.comm import Group, group_of
from sharded.comm.subgroups import is_connected
from sharded.dispatch.registry import handler
from sharded.errors import ShardingError
from sharded.layout import Layout, Owner, Split
from sharded.layout.grid import Grid
from sharded.ops.saving_shards import refuse_unless_asked
from sharded.tensor.form import Form, dense_strides, dim_order
from sharded.tensor.sharded_tensor import ShardedTensor, wrap
from sharded.tensor.state import (
    DeferredResidual,
    contents_of,
    deferred_residual_of,
    form_of,
    has_segments,
    is_shared,
    local_of,
    restore_deferred_add,
)

FORMAT_VERSION = 1
FUSED_FORMAT_VERSION = 1  # of a tensor with segments


def _layout_state(layout: Layout) -> dict[str, Any]:
    owner = layout.owner
    return {
        "mesh": layout.grid.shape,
        "shape": layout.shape,
        "splits": [(split.axes, split.spans) if split else None for split in layout.splits],
        "pending": layout.pending,
        "owner": owner.position if owner else None,
        "owner_axes": owner.axes if owner else None,
        "owner_copies": owner.copies if owner else (),
        "axis_names": layout.grid.names,
    }


def _layout(state: dict[str, Any]) -> Layout:
    splits = [Split(*split) if split else None for split in state["splits"]]
    owner = None
    if state["owner"] is not None:
        owner = Owner(state.get("owner_axes", (0,)), state["owner"], state.get("owner_copies", ()))
    return Layout(Grid(state["mesh"], state.get("axis_names", ())), state["shape"], splits, state["pending"], owner)


def _own_buffer(tensor: ShardedTensor) -> Tensor:
    """Torch would store the whole buffer behind a view, and loaded views would share it without our knowing."""
    local = local_of(tensor)
    return local.clone() if is_shared(tensor) or local.untyped_storage().nbytes() > local.nbytes else local


def _dense_form(group: Group, layout: Layout, order: list[int]) -> Form:
    return Form(group, layout, dense_strides(layout.shape, order))


def _wrapper_state(tensor: ShardedTensor) -> dict[str, Any]:
    return {
        "requires_grad": tensor.requires_grad,
        "is_parameter": isinstance(tensor, torch.nn.Parameter),
        "attributes": {name: value for name, value in vars(tensor).items() if not name.startswith("_")},
    }


def _with_wrapper_state(tensor: Any, state: dict[str, Any]) -> ShardedTensor:
    if state["is_parameter"]:
        tensor = torch.nn.Parameter(tensor, False)
    vars(tensor).update(state.get("attributes", {}))
    return tensor.requires_grad_(state["requires_grad"])


def _shard_state(tensor: ShardedTensor) -> dict[str, Any]:
    form, residual = form_of(tensor), deferred_residual_of(tensor)
    return {
        "version": FORMAT_VERSION,
        "group_ranks": form.group.global_ranks,
        "rank": form.group.rank,
        "layout": _layout_state(form.layout),
        "dim_order": dim_order(form.strides),
        "local": _own_buffer(tensor),
        "addend": {"rows": residual.rows.clone(), "layout": _layout_state(residual.layout)} if residual else None,
        **_wrapper_state(tensor),
    }


def _fused_state(tensor: ShardedTensor) -> dict[str, Any]:
    """The buffers are stored as the shards of an ordinary tensor, beside the spans that they belong to."""
    form = form_of(tensor)
    layout, dim = form.layout, form.layout.segmented_dim
    assert dim is not None
    return {
        "version": FUSED_FORMAT_VERSION,
        "packed": wrap(_own_buffer(tensor), _dense_form(form.group, layout.packed(), dim_order(form.strides))),
        "length": layout.shape[dim],
        "spans": tuple(layout.held(rank, dim) for rank in range(form.group.size)),
        **_wrapper_state(tensor),
    }


@handler("Tensor.__reduce_ex__")
def reduce(tensor: ShardedTensor, protocol: int) -> tuple:
    """Pickling needs no communication, and stores this rank's part alone. So it raises outside `saving_shards`."""
    refuse_unless_asked()
    if has_segments(tensor):
        return rebuild_fused, (_fused_state(tensor),)
    return rebuild, (_shard_state(tensor),)


def _check_version(state: dict[str, Any], known: int) -> None:
    if state["version"] != known:
        raise ShardingError(f"this shard has format version {state['version']}, which needs a newer torch-sharded")


def rebuild(state: dict[str, Any]) -> ShardedTensor:
    """Stored pickles call this, by the name that `stored_names` gives it."""
    _check_version(state, FORMAT_VERSION)
    group = _find_group(state["group_ranks"], Grid(state["layout"]["mesh"]))
    if group.rank != state["rank"]:
        raise ShardingError(f"this is rank {state['rank']}'s shard, which rank {group.rank} can't load as its own")
    form = _dense_form(group, _layout(state["layout"]), state["dim_order"])
    tensor = wrap(form.arrange(state["local"]), form)
    if stored := state["addend"]:
        restore_deferred_add(tensor, DeferredResidual(stored["rows"], _layout(stored["layout"])))
    return _with_wrapper_state(tensor, state)


def rebuild_fused(state: dict[str, Any]) -> ShardedTensor:
    """As `rebuild`, for a tensor with segments."""
    _check_version(state, FUSED_FORMAT_VERSION)
    packed = form_of(state["packed"])
    grid, (dim,) = packed.layout.grid, packed.layout.split_dims
    whole = Layout(grid, (*packed.shape[:dim], state["length"], *packed.shape[dim + 1 :]))
    layout = whole.with_split(dim, Split.from_segments(grid.axes, state["spans"], state["length"]))
    tensor = wrap(local_of(state["packed"]), _dense_form(packed.group, layout, dim_order(packed.strides)))
    return _with_wrapper_state(tensor, state)


def _find_group(global_ranks: list[int], grid: Grid) -> Group:
    groups = [
        group_of(each) for each in compat.live_process_groups() if dist.get_process_group_ranks(each) == global_ranks
    ]
    for group in groups:
        if is_connected(group, grid):
            return group
    if groups:
        raise ShardingError(
            f"this shard lies on a mesh of shape {grid.shape}; make that Mesh on every rank, then load it"
        )
    raise ShardingError(
        f"this shard belongs to a process group of the ranks {global_ranks}, and this process is in no such group; "
        "to take a tensor out of its group, call .full_tensor() first"
    )


@handler("Tensor.__deepcopy__")
def deepcopy(tensor: ShardedTensor, memo: dict) -> ShardedTensor:
    """Copying needs no communication."""
    local, form, residual = contents_of(tensor)
    dense = _dense_form(form.group, form.layout, dim_order(form.strides))
    duplicate = wrap(dense.arrange(local.clone()), dense)
    if residual:
        restore_deferred_add(duplicate, DeferredResidual(residual.rows.clone(), residual.layout))
    return _with_wrapper_state(duplicate, copy.deepcopy(_wrapper_state(tensor), memo))


def shallow_copy(tensor: ShardedTensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)  # as in torch, it shares the memory
