"""Descriptions of shards that are handed to users. They are copies: changing one changes no tensor."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import total_ordering

import torch

_PLACEMENT = re.compile(r"(?:rank\s*:\s*)?([0-9]+)(?:\s*/\s*((?:cpu|cuda)(?::[0-9]+)?))?")


@total_ordering
class Placement:
    """A rank and perhaps its device. It equals its other spellings, and an unnamed device matches any."""

    def __init__(self, source: object) -> None:
        match = _PLACEMENT.fullmatch(str(source).strip().lower())
        if match is not None:
            with suppress(RuntimeError):  # torch refuses some device indices
                self._rank = int(match[1])
                self._device = torch.device(match[2]) if match[2] else None
                return
        raise ValueError(f"malformed placement {source!r}: write a rank such as 2, 'rank:2/cpu' or 'rank:2/cuda:0'")

    def rank(self) -> int:
        return self._rank

    def device(self) -> torch.device | None:
        return self._device

    def __eq__(self, other: object) -> bool:
        try:
            other = Placement(other)
        except ValueError:
            return NotImplemented
        devices = {self._device, other._device} - {None}
        return self._rank == other._rank and len(devices) < 2

    def __lt__(self, other: object) -> bool:
        return self._rank < Placement(other)._rank

    def __hash__(self) -> int:
        return hash(self._rank)

    def __str__(self) -> str:
        return f"rank:{self._rank}/{self._device}" if self._device else f"rank:{self._rank}"

    def __repr__(self) -> str:
        return repr(str(self))


@dataclass
class ShardMetadata:
    """Says where one shard lies in the whole tensor, and which rank holds it.

    Args:
        shard_offsets: The index of the shard's first element, in each dim.
        shard_sizes: The shard's shape.
        placement: The rank and perhaps its device, such as 1 or "rank:1/cpu".

    Example:
        >>> x = sharded.ones(sharded.ChunkShardingSpec(0, [0, 1]), 4, 3)
        >>> x.metadata().shards_metadata[1] == sharded.ShardMetadata([2, 0], [2, 3], "rank:1")
        True
    """

    shard_offsets: list[int]
    shard_sizes: list[int]
    placement: Placement

    def __post_init__(self) -> None:
        self.shard_offsets, self.shard_sizes = list(self.shard_offsets), list(self.shard_sizes)
        self.placement = Placement(self.placement)


@dataclass
class Shard:
    """One rank's piece of a tensor, as `ShardedTensor.local_shards` gives it.

    Args:
        tensor: The piece, as a plain tensor.
        metadata: The `ShardMetadata` that says where it lies.

    Example:
        >>> (shard,) = sharded.ones(sharded.ChunkShardingSpec(0, [0, 1]), 4).local_shards()
        >>> shard.tensor, shard.metadata.shard_sizes
        (tensor([1., 1.]), [2])
    """

    tensor: torch.Tensor
    metadata: ShardMetadata


@dataclass
class TensorProperties:
    dtype: torch.dtype
    requires_grad: bool = False
    layout: torch.layout = torch.strided


@dataclass
class ShardedTensorMetadata:
    shards_metadata: list[ShardMetadata]
    size: torch.Size
    tensor_properties: TensorProperties

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ShardedTensorMetadata):
            return NotImplemented
        return self._in_rank_order() == other._in_rank_order()

    def _in_rank_order(self) -> tuple:
        return sorted(self.shards_metadata, key=lambda shard: shard.placement), self.size, self.tensor_properties
