"""Splits whole optimizer state that is loaded as its parameters are split."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sharded import compat
from sharded.comm import group_of
from sharded.comm.reshard import select
from sharded.layout import Layout
from sharded.nn.load_notes import fingerprint
from sharded.tensor.form import Form, dense_strides, dim_order
from sharded.tensor.sharded_tensor import ShardedTensor, wrap
from sharded.tensor.state import form_of
from sharded.tensor.traced import is_dense

_OP = "an optimizer's load_state_dict"
_STATE = "state."  # torch's flat names for an optimizer's state start so


def parameters_in(groups: list[dict[str, Any]]) -> Iterator[Any]:
    return (each for group in groups for each in group["params"])


def has_split_parameters(optimizer: Optimizer) -> bool:
    return any(isinstance(each, ShardedTensor) for each in parameters_in(optimizer.param_groups))


def load_state(original: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    if not has_split_parameters(optimizer):
        return original(optimizer, *args, **kwargs)
    with optimizer.register_load_state_dict_pre_hook(split_state):  # after the user's own, which may renumber the state
        return original(optimizer, *args, **kwargs)


def split_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """The result shares no memory with the plain tensors. Each part stays on its device, for torch to move."""
    saved = parameters_in(state_dict["param_groups"])
    parameters = dict(zip(saved, parameters_in(optimizer.param_groups), strict=False))  # torch reports a misfit
    state = {
        key: compat.tree_map_only(Tensor, partial(_own_copy, parameters.get(key)), value)
        for key, value in state_dict["state"].items()
    }
    return {**state_dict, "state": state}


def _own_copy(like: Any, value: Tensor) -> Tensor:
    if not is_dense(value):
        return value
    if not _is_split_with_shape(like, value.shape):
        return value.clone()
    form = form_of(like)
    # Ranks that had read different files would otherwise each keep a part of another state.
    form.group.ledger.note(_OP, {f"the state of a parameter of shape {list(like.shape)}": fingerprint(value)})
    return _split_like(like, _part(value, form.layout, form.group.rank).clone())


def _is_split_with_shape(like: Any, shape: torch.Size) -> bool:
    return isinstance(like, ShardedTensor) and like.shape == shape and bool(form_of(like).layout.split_dims)


def _part(whole: Tensor, layout: Layout, rank: int) -> Tensor:
    part = whole.detach()
    for dim in layout.split_dims:
        held = [(start, stop) for start, stop in layout.held(rank, dim) if start < stop]
        part = select(part, dim, [(0, layout.shape[dim])], held)
    return part


def _split_like(like: Tensor, local: Tensor) -> ShardedTensor:
    form = form_of(like)
    dense = Form(form.group, form.layout.summed(), dense_strides(form.shape, dim_order(form.strides)))
    return wrap(dense.arrange(local), dense)


def distribute_state(
    original: Callable[..., Any], whole: dict[str, Any], own: dict[str, Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Serves `full_state_dict=True`. Torch alone would first move all of `whole` to the device."""
    parts = {
        key: _own_copy(own[key], value)
        for key, value in whole.items()
        if key.startswith(_STATE) and isinstance(value, Tensor) and isinstance(own.get(key), ShardedTensor)
    }
    return original(whole | parts, own, *args, **kwargs)


def broadcast_state(
    original: Callable[..., Any],
    whole: dict[str, Any],
    own: dict[str, Any],
    keys: list[str],
    device: torch.device,
    pg: Any = None,
) -> None:
    """Serves `broadcast_from_rank0=True`, part by part. Ranks other than 0 have only a size and a dtype in `whole`."""
    for key in keys:
        value, like = whole[key], own.get(key)
        shape = value.shape if isinstance(value, Tensor) else value.size
        if not (key.startswith(_STATE) and isinstance(like, Tensor) and _is_split_with_shape(like, shape)):
            original(whole, own, [key], device, pg)
            continue
        form, everyone = form_of(like), group_of(pg)
        for rank in range(form.group.size):
            part = torch.empty(form.layout.local_shape(rank), dtype=value.dtype, device=device)
            if everyone.rank == 0:
                part.copy_(_part(value, form.layout, rank))
            part = everyone.broadcast(part, 0, _OP)
            if rank == form.group.rank:
                own[key] = _split_like(like, part)
