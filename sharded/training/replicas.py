"""The data axis: when a model is split over a part of the world, the other ranks hold replicas of it."""

from functools import cached_property
from weakref import WeakKeyDictionary

import torch.distributed as dist

from sharded import compat
from sharded.comm import Group, group_of
from sharded.errors import ShardingError


class Replicas:
    """Their `count`, and the `index` of this rank's, follow from the model's group without communication."""

    def __init__(self, ranks: list[int]) -> None:
        self._ranks = ranks
        stride = ranks[1] - ranks[0] if len(ranks) > 1 else 1
        outer, inner = divmod(ranks[0], stride * len(ranks))
        self.count, self.index = dist.get_world_size() // len(ranks), outer * stride + inner

    @cached_property
    def across(self) -> Group:
        """The ranks that hold the same part as this one, one in each replica. All ranks must first ask together."""
        world = group_of(None)
        reports = world.all_gather_json([self.index, self._ranks], "finding a model's replicas")
        groups = sorted({(index, tuple(ranks)) for index, ranks in reports})
        is_numbered = [index for index, _ in groups] == list(range(self.count))
        if not is_numbered or len({len(ranks) for _, ranks in groups}) > 1:
            raise ShardingError(
                f"data parallelism needs the ranks' models split over one axis of a DeviceMesh, but their groups are "
                f"{[list(ranks) for _, ranks in groups]}"
            )
        columns = [list(column) for column in zip(*(ranks for _, ranks in groups), strict=True)]
        own, _ = dist.new_subgroups_by_enumeration(columns)
        compat.copy_timeout(world.process_group, own, world.default_device)
        return group_of(own)


_known: WeakKeyDictionary[Group, Replicas] = WeakKeyDictionary()


def replicas_of(group: Group) -> Replicas:
    return _known.setdefault(group, Replicas(list(group.global_ranks)))
