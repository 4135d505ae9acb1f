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
from sharded.tensor.form import Form, dense_strides, dim_order
from sharded.tensor.sharded_tensor import ShardedTensor, wrap
from sharded.tensor.state import DeferredResidual

FORMAT_VERSION = 1


def _layout_state(layout: Layout) -> dict[str, Any]:
    splits = [split and tuple(split) for split in layout.splits]
    return {
        "mesh": layout.grid.shape,
        "shape": layout.shape,
        "splits": splits,
        "pending": layout.pending,
        "owner": layout.owner and layout.owner.position,
        "owner_axes": layout.owner and layout.owner.axes,
        "axis_names": layout.grid.names,
    }


def _layout(state: dict[str, Any]) -> Layout:
    splits = [split and Split(*split) for split in state["splits"]]
    owner = None if state["owner"] is None else Owner(state.get("owner_axes", (0,)), state["owner"])
    return Layout(Grid(state["mesh"], state.get("axis_names", ())), state["shape"], splits, state["pending"], owner)


def _own(local: Tensor, tensor: ShardedTensor) -> Tensor:
    """Torch would store the whole buffer behind a view, and loaded views would share it without our knowing."""
    return local.clone() if tensor._memory or local.untyped_storage().nbytes() > local.nbytes else local


def _state(tensor: ShardedTensor) -> dict[str, Any]:
    group, addend = tensor._form.group, tensor._addend
    return {
        "version": FORMAT_VERSION,
        "group_ranks": group.global_ranks,
        "rank": group.rank,
        "layout": _layout_state(tensor._form.layout),
        "dim_order": dim_order(tensor._form.strides),
        "local": _own(tensor._local, tensor),
        "addend": addend and {"rows": addend.rows.clone(), "layout": _layout_state(addend.layout)},
        "requires_grad": tensor.requires_grad,
        "is_parameter": isinstance(tensor, torch.nn.Parameter),
        "attributes": {name: value for name, value in vars(tensor).items() if not name.startswith("_")},
    }


def _from_state(state: dict[str, Any], group: Group) -> ShardedTensor:
    layout = _layout(state["layout"])
    form = Form(group, layout, dense_strides(layout.shape, state["dim_order"]))
    tensor: Any = wrap(form.arrange(state["local"]), form)
    tensor._addend = state["addend"] and DeferredResidual(state["addend"]["rows"], _layout(state["addend"]["layout"]))
    tensor = torch.nn.Parameter(tensor, False) if state["is_parameter"] else tensor
    vars(tensor).update(state["attributes"])
    return tensor.requires_grad_(state["requires_grad"])


@handler("Tensor.__reduce_ex__")
def reduce(tensor: ShardedTensor, protocol: int) -> tuple:
    return rebuild, (_state(tensor),)


def rebuild(state: dict[str, Any]) -> ShardedTensor:
    """Stored pickles call this by its module and name."""
    if state["version"] != FORMAT_VERSION:
        raise ShardingError(f"this shard has format version {state['version']}, which needs a newer torch-sharded")
    group = _find_group(state["group_ranks"], Grid(state["layout"]["mesh"]))
    if group.rank != state["rank"]:
        raise ShardingError(f"this is rank {state['rank']}'s shard, which rank {group.rank} can't load as its own")
    return _from_state(state, group)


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
    state = _state(tensor)
    if state["local"] is tensor._local:
        state["local"] = tensor._local.clone()
    return _from_state(state | {"attributes": copy.deepcopy(state["attributes"], memo)}, tensor._form.group)


def _shallow_copy(tensor: ShardedTensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)  # as in torch, it shares the memory


ShardedTensor.__copy__ = _shallow_copy  # type: ignore[attr-defined]
torch.serialization.add_safe_globals([rebuild])
