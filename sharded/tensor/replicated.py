"""A plain tensor, marked as equal on all ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from sharded import compat, dynamo
from sharded.comm import Group, group_of
from sharded.comm.agreement.fingerprints import checksum
from sharded.specs.placing import check_plain
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.traced import is_dense


class ReplicatedTensor(Tensor):
    """Marks a plain tensor as equal on all ranks, without copying or checking it.

    Ops among replicated tensors keep the mark. With a plain tensor they give a plain one, and with a ShardedTensor
    they give a ShardedTensor.

    Args:
        data: This rank's copy of the values.
        process_group: The ranks that hold the same values. It defaults to all of them.

    Example:
        >>> bias = sharded.ReplicatedTensor(torch.tensor([1.0, 2.0]))
        >>> (sharded.zeros(sharded.ChunkShardingSpec(0, [0, 1]), 2, 2) + bias).tolist()
        [[1.0, 2.0], [1.0, 2.0]]
    """

    _group: Group

    def __new__(cls, data: Tensor, process_group: ProcessGroup | None = None) -> ReplicatedTensor:
        if torch.compiler.is_dynamo_compiling() and is_dense(data):
            return _mark(data, _group_named(None if process_group is None else process_group.group_name))
        check_plain(data, "data")
        return _mark(data, group_of(process_group))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if ShardedTensor in types:
            return NotImplemented
        tensors = [leaf for leaf in compat.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        groups = [tensor._group for tensor in tensors if isinstance(tensor, cls)]
        if any(each is not groups[0] for each in groups):
            raise ValueError("these ReplicatedTensors belong to different process groups")
        with compat.without_subclasses():
            result = func(*args, **(kwargs or {}))
        if func in torch.overrides.get_default_nowrap_functions():
            return result
        group = groups[0] if groups and len(groups) == len(tensors) else None
        return compat.tree_map_only(Tensor, lambda tensor: _with_group(tensor, group), result)

    def validate(self) -> bool:
        """Returns True if all ranks hold the same bits, and otherwise raises ValueError on every rank.

        Example:
            >>> sharded.ReplicatedTensor(torch.ones(3)).validate()
            True
        """

        def fingerprint() -> tuple[bool, dict[str, Any]]:
            data = self.as_subclass(Tensor)
            return True, {"shape": list(data.shape), "dtype": str(data.dtype), "checksum of the values": checksum(data)}

        return self._group.run_and_agree("ReplicatedTensor.validate", fingerprint)

    def __deepcopy__(self, memo: dict) -> ReplicatedTensor:
        data = self.as_subclass(Tensor).detach().clone()
        return _mark(data, self._group).requires_grad_(self.requires_grad)  # type: ignore[return-value]

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Stored as a plain tensor, since nothing says that whoever loads it does so on every rank.
        return self.as_subclass(Tensor).detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)


@dynamo.constant_in_graphs
def _group_named(name: str | None) -> Group:
    return group_of(None if name is None else compat.resolve_process_group(name))


def _mark(tensor: Tensor, group: Group) -> ReplicatedTensor:
    marked = tensor.as_subclass(ReplicatedTensor)
    marked._group = group
    return marked


def _with_group(tensor: Tensor, group: Group | None) -> Tensor:
    """`tensor` with the mark if there is a group, and without it if there is none."""
    if isinstance(tensor, ReplicatedTensor):
        return tensor if group is not None else tensor.as_subclass(Tensor)
    return _mark(tensor, group) if group is not None else tensor
