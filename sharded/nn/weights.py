"""Turns a stock module's parameters into those of its parallel twin."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from sharded.comm import group_of
from sharded.layout import chunk_sizes
from sharded.scatter import shard_tensor
from sharded.spec import ChunkShardingSpec


class Weights:
    """Takes rank 0's values, so that ranks which were seeded differently still hold one model.

    A parameter that several modules share is converted once, and so stays tied. Meta parameters stay meta.
    """

    def __init__(self, process_group: ProcessGroup | None) -> None:
        self.process_group, self.group = process_group, group_of(process_group)
        self._converted: dict[tuple, tuple[Tensor, nn.Parameter]] = {}

    def split(self, parameter: Any, dim: int, unit: int = 1) -> Any:
        """Cut only at multiples of `unit`."""
        if parameter is None:
            return None
        key = (id(parameter), dim, unit)
        if key not in self._converted:
            ranks = self.group.size
            units = parameter.shape[dim] // unit
            sizes = [unit * (units // ranks + (rank < units % ranks)) for rank in range(ranks)]
            spec = ChunkShardingSpec(dim, range(ranks), sizes if unit > 1 else chunk_sizes(units, ranks))
            shard = shard_tensor(parameter.detach(), spec, None if parameter.is_meta else 0, self.process_group)
            # The original is kept too, so that its id is not reused.
            self._converted[key] = parameter, nn.Parameter(shard, parameter.requires_grad)
        return self._converted[key][1]

    def whole(self, parameter: Any) -> Any:
        if parameter is None:
            return None
        key = (id(parameter),)
        if key not in self._converted:
            self._converted[key] = parameter, nn.Parameter(self.first_ranks(parameter), parameter.requires_grad)
        return self._converted[key][1]

    def first_ranks(self, tensor: Tensor) -> Tensor:
        """A copy of rank 0's values."""
        if tensor.is_meta:
            return tensor.detach()
        self.group.together("parallelize", lambda: (None, {"shape": list(tensor.shape), "dtype": str(tensor.dtype)}))
        return self.group.broadcast(tensor.detach(), 0, "parallelize")
