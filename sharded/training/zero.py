"""Lets `ZeroRedundancyOptimizer` share out the state of split parameters among a model's replicas.

Torch shares them out by their whole sizes, so all ranks of one replica step the same parameters.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from sharded import compat
from sharded.comm import group_of
from sharded.errors import ShardingError
from sharded.tensor.form import contiguous_form
from sharded.tensor.sharded_tensor import ShardedTensor, wrap
from sharded.tensor.state import form_of, local_of
from sharded.training.data_groups import buffers_to_broadcast, data_group, groups_of, is_everyone, split_among
from sharded.training.optimizers import has_split_parameters, parameters_in, split_state

_TOOL = "ZeroRedundancyOptimizer"
_COUNTS_ALL_RANKS = "_sharded_counts_all_ranks"  # its user numbers the ranks as the world does


def split_parameters(params: Any) -> list[ShardedTensor]:
    """Among an optimizer's argument. It uses up no iterator."""
    if isinstance(params, dict):
        return split_parameters(params.get("params"))
    if isinstance(params, list | tuple | set):
        return [found for each in params for found in split_parameters(each)]
    return split_among([params])


def construct(original: Callable[..., None], zero: Any, /, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(zero, *args, **kwargs)
    options = call.arguments
    if hasattr(options["params"], "__iter__") and not isinstance(options["params"], Tensor):
        options["params"] = list(options["params"])
    if split := split_parameters(options["params"]):
        for name in "parameters_as_bucket_view", "overlap_with_ddp":  # both move the parameters into whole buckets
            if options.get(name):
                raise ShardingError(f"{_TOOL}: {name}=True is not offered for split parameters; leave it out")
        vars(zero)[_COUNTS_ALL_RANKS] = is_everyone(options.get("process_group"))
        options["process_group"] = data_group(_TOOL, split, options.get("process_group"))
    original(*call.args, **call.kwargs)


def add_group(original: Callable[..., None], zero: Any, param_group: Any) -> None:
    if zero.initialized and isinstance(param_group, dict):
        if hasattr(param_group.get("params"), "__next__"):
            param_group["params"] = list(param_group["params"])
        split, own = split_parameters(param_group), zero.process_group
        if split and (zero.parameters_as_bucket_view or data_group(_TOOL, split, own) is not own):
            raise ShardingError(f"{_TOOL}: this one was made for whole parameters; make it with the split ones")
    original(zero, param_group)


def broadcast_parameters(original: Callable[..., list], zero: Any, rank: int) -> list:
    parameters = list(parameters_in(zero._partition_parameters()[rank]))
    if not split_among(parameters):
        return original(zero, rank)
    buffers = buffers_to_broadcast(parameters, zero.process_group)
    return [dist.broadcast(each, group=zero.process_group, group_src=rank, async_op=True) for each in buffers]


def consolidate(original: Callable[..., None], zero: Any, to: int = 0) -> None:
    """Each rank of the replica that holds rank `to` gets the whole state on the CPU, as plain tensors."""
    groups = groups_of(split_among(parameters_in(zero.param_groups)))
    if not groups:
        return original(zero, to)
    if vars(zero).get(_COUNTS_ALL_RANKS):
        holds_it = group_of(zero.process_group).all_gather_json(any(to in each.global_ranks for each in groups), _TOOL)
        if True not in holds_it:
            raise ValueError(f"consolidate_state_dict: there is no rank {to}")
        to = holds_it.index(True)

    def pack(tensor: ShardedTensor) -> _Part:
        return _Part(tensor, groups.index(form_of(tensor).group))

    def gather(part: _Part) -> Tensor:
        local = part.local.to(zero.join_device).contiguous()  # one at a time, so that a GPU never holds more
        return wrap(local, contiguous_form(groups[part.group], part.layout)).full_tensor().cpu()

    with zero.optim.register_state_dict_post_hook(lambda _, state: compat.tree_map_only(ShardedTensor, pack, state)):
        original(zero, to)
    zero._all_state_dicts = compat.tree_map_only(_Part, gather, zero._all_state_dicts)


class _Part:
    """A shard on its way to another replica, where its group has other ranks."""

    def __init__(self, tensor: ShardedTensor, group: int) -> None:
        self.local, self.layout, self.group = local_of(tensor).cpu(), form_of(tensor).layout, group


def load_state(original: Callable[..., None], zero: Any, state_dict: dict[str, Any]) -> None:
    original(zero, split_state(zero, state_dict) if has_split_parameters(zero) else state_dict)
