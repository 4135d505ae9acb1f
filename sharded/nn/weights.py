"""Turns a stock module's parameters into those of its parallel twin."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from sharded.comm import Group, group_of
from sharded.kernels import autocast
from sharded.nn.pieced import pieced
from sharded.nn.pieces import Pieces
from sharded.specs.spec import ChunkShardingSpec
from sharded.tensor.scatter import shard_tensor


def device_facts(module: nn.Module, group: Group) -> dict[str, Any]:
    """For ranks to agree on. If the rank's GPU is still undecided, it becomes the module's."""
    return {"kind of device": sorted({group.locate(each.device).type for each in module.parameters()})}


class Weights:
    """Takes rank 0's values, so that ranks which were seeded differently still hold one model.

    A parameter that several modules share is converted once, and so stays tied. Meta parameters stay meta.
    """

    def __init__(self, process_group: ProcessGroup | None) -> None:
        self.process_group, self.group = process_group, group_of(process_group)
        self._converted: dict[tuple, tuple[Tensor, nn.Parameter]] = {}

    def split(self, parameter: Any, dim: int, pieces: Pieces | None = None) -> Any:
        """Into even chunks, unless `pieces` says otherwise."""
        if parameter is None:
            return None
        pieces = pieces or Pieces.even(self.group, parameter.shape[dim])
        key = (id(parameter), dim, pieces)
        if key not in self._converted:
            shard = self._scatter(parameter.detach(), dim, pieces)
            # The original is kept too, so that its id is not reused.
            self._converted[key] = parameter, nn.Parameter(shard, parameter.requires_grad)
        return self._converted[key][1]

    @autocast.blind
    def _scatter(self, whole: Tensor, dim: int, pieces: Pieces) -> Tensor:
        ranks, source = range(self.group.size), None if whole.is_meta else 0
        spec = ChunkShardingSpec(dim, ranks, pieces.sizes)
        if pieces.is_split:
            return shard_tensor(whole, spec, source, self.process_group)
        if self.group.rank == source:
            packed = torch.cat([pieces.select(whole, dim, rank) for rank in ranks], dim)
        else:
            packed = whole.new_empty(pieces.layout(whole.shape, dim).shape)
        return pieced(shard_tensor(packed, spec, source, self.process_group)._local, pieces, dim)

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
        facts = {"shape": list(tensor.shape), "dtype": str(tensor.dtype), "kind of device": tensor.device.type}
        self.group.agree_on("parallelize", facts)
        return self.group.broadcast(tensor.detach(), 0, "parallelize")
