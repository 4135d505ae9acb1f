"""The data axis: when a model is split over a part of the world, the other ranks hold replicas of it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch.distributed as dist

from sharded import compat
from sharded.comm import Group, group_of
from sharded.comm.failing import telling_others
from sharded.comm.group import known_groups
from sharded.errors import CollectiveError, ShardingError


class Replicas:
    """Their `count`, and the `index` of this rank's, follow from the model's group without communication."""

    def __init__(self, group: Group) -> None:
        self._group, ranks = ref(group), group.global_ranks
        stride = ranks[1] - ranks[0] if group.size > 1 else 1
        outer, inner = divmod(ranks[0], stride * group.size)
        self.count, self.index = dist.get_world_size() // group.size, outer * stride + inner

    @property
    def group(self) -> Group:
        """The ranks of this replica."""
        group = self._group()
        assert group is not None
        return group

    @cached_property
    def across(self) -> Group:
        """The ranks that hold the same part as this one, one in each replica. All ranks must first ask together."""
        return self._new_data_axis()

    @cached_property
    def _across_for_messages(self) -> Group:
        """Torch's own collectives run on `across`, and might take the notice of an error for their data."""
        return self._new_data_axis()

    def _new_data_axis(self) -> Group:
        world = group_of(None)
        reports = world.all_gather_json([self.index, self.group.global_ranks], "finding a model's replicas")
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

    def meet(self, op: str, value: Any = None) -> list[Any]:
        """Waits for all ranks of all replicas, and returns each one's small JSON value."""
        values = self.group.all_gather_json(value, op)
        if self.group.size == dist.get_world_size():
            return values
        return [each for replica in self._across_for_messages.all_gather_json(values, op) for each in replica]

    @contextmanager
    def together(self, op: str) -> Iterator[None]:
        """If the block raises on any rank, it raises on all."""
        with ExitStack() as stack:
            if self.group.size < dist.get_world_size():
                stack.enter_context(self._telling_other_replicas())
            stack.enter_context(telling_others(self.group.connection, is_patient=False, may_lag=True))
            self.meet(op)
            yield
            self.meet(f"the end of {op}")

    @contextmanager
    def _telling_other_replicas(self) -> Iterator[None]:
        """If they don't come to a meeting soon, they may be waiting for this one's gradients. That wait is ended."""
        connection = self._across_for_messages.connection
        try:
            with telling_others(connection, is_patient=False):
                try:
                    yield
                except RuntimeError as error:
                    if reason := connection.notices.reason():  # torch's own error would name only a closed socket
                        raise CollectiveError(reason) from error
                    raise
        except BaseException:
            for group in known_groups() if connection.failure else ():
                if group.connection.is_usable() and not set(group.global_ranks) <= set(self.group.global_ranks):
                    group.connection.leave(connection.failure)
                    group.connection.c10d.leave()
            raise


_known: WeakKeyDictionary[Group, Replicas] = WeakKeyDictionary()


def replicas_of(group: Group) -> Replicas:
    return _known.setdefault(group, Replicas(group))
