"""The process group over which one of torch's data-parallel tools may work on split tensors, part by part."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from sharded.comm import Group, group_of
from sharded.comm.agreement.fingerprints import digest
from sharded.errors import ShardingError
from sharded.nn.packed import stored_parts
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import before_write, form_of, local_of
from sharded.training.replicas import replicas_of


def _unpacked(tensors: Iterable[Any]) -> Iterator[Any]:
    for each in tensors:
        yield from (part for _, part in stored_parts("", each))


def split_among(tensors: Iterable[Any]) -> list[ShardedTensor]:
    return [each for each in _unpacked(tensors) if isinstance(each, ShardedTensor)]


def groups_of(split: Iterable[ShardedTensor]) -> list[Group]:
    return list(dict.fromkeys(form_of(each).group for each in split))


def is_everyone(process_group: ProcessGroup | None) -> bool:
    return process_group is None or dist.get_world_size(process_group) == dist.get_world_size()


def _crosses(process_group: ProcessGroup, groups: Iterable[Group]) -> bool:
    """Whether it meets each of them in this rank alone."""
    ranks = set(dist.get_process_group_ranks(process_group))
    return all(len(ranks.intersection(group.global_ranks)) == 1 for group in groups)


def data_group(tool: str, split: Sequence[ShardedTensor], given: ProcessGroup | None) -> ProcessGroup:
    """All ranks stand for the replicas among them. Any other group must hold the same parts on each of its ranks."""
    groups = groups_of(split)
    widest = max(groups, key=lambda group: group.size)
    across = replicas_of(widest).across if is_everyone(given) else group_of(given)
    parts = digest([(form.layout.shape, form.layout.boxes(form.group.rank)) for form in map(form_of, split)])
    fits = len(set(across.all_gather_json(parts, tool))) == 1 and _crosses(across.process_group, groups)
    if not all(widest.all_gather_json(fits, tool)):
        raise ShardingError(
            f"{tool}: the ranks of process_group must hold the same parts of the model, each in another replica, but "
            f"the model is split over {widest.global_ranks} and the group has {across.global_ranks}; split all "
            "replicas alike, and pass the group of the mesh's data axis, or none"
        )
    return across.process_group


def buffers_to_broadcast(tensors: Sequence[Tensor], process_group: ProcessGroup) -> list[Tensor]:
    """The plain memory behind the tensors, if a broadcast over that group moves it between replicas."""
    split = split_among(tensors)
    if not split or not _crosses(process_group, groups_of(split)):
        return list(tensors)
    for each in split:
        before_write(each, "broadcast")
    buffers = (local_of(each) if isinstance(each, ShardedTensor) else each for each in _unpacked(tensors))
    return [each.detach() for each in buffers if each.numel()]
