"""How users say where shards go, and the translation to and from layouts."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch.distributed import ProcessGroup

from sharded.errors import ShapeError
from sharded.layout import Layout, Split, box_shape, chunk_sizes
from sharded.layout.grid import Grid
from sharded.specs.metadata import Placement, ShardedTensorMetadata, ShardMetadata, TensorProperties


class ShardingSpec(ABC):
    """The base class of specs, which say how to split a tensor over the ranks of a group.

    `ChunkShardingSpec` and `MeshShardingSpec` cover most needs. A spec of your own implements both methods, and its
    shards must tile the tensor along one dim.

    Example:
        >>> isinstance(sharded.ChunkShardingSpec(0, [0, 1]), sharded.ShardingSpec)
        True
    """

    @abstractmethod
    def build_metadata(self, tensor_sizes: Sequence[int], tensor_properties: TensorProperties) -> ShardedTensorMetadata:
        """Describes the shards that a tensor of this size would have. It needs no process group.

        Args:
            tensor_sizes: The shape of the whole tensor.
            tensor_properties: Its dtype and so on, which the result carries. Take them from any tensor's `metadata()`.

        Example:
            >>> spec = sharded.ChunkShardingSpec(0, [0, 1])
            >>> properties = sharded.ones(spec, 2, 2).metadata().tensor_properties
            >>> [shard.shard_sizes for shard in spec.build_metadata([5, 4], properties).shards_metadata]
            [[3, 4], [2, 4]]
        """

    @abstractmethod
    def shard(self, tensor: torch.Tensor, src_rank: int | None = 0, process_group: ProcessGroup | None = None) -> Any:
        """Splits a tensor as this spec says, and returns the ShardedTensor. `shard_tensor` calls this.

        Args:
            tensor: The whole tensor. Every rank passes one of the same shape and dtype.
            src_rank: The rank whose values all ranks get. With None, each rank slices its own copy.
            process_group: The ranks to split it over. It defaults to all of them.

        Example:
            >>> sharded.ChunkShardingSpec(0, [0, 1]).shard(torch.ones(4, 3)).local_tensor().shape
            torch.Size([2, 3])
        """


class BuiltInSpec(ShardingSpec):
    _scatter: ClassVar[Callable[..., Any]]  # makes the tensor, which this layer can't; `install.py` supplies it

    def shard(self, tensor: torch.Tensor, src_rank: int | None = 0, process_group: ProcessGroup | None = None) -> Any:
        """Splits a tensor as this spec says, and returns the ShardedTensor. `shard_tensor` calls this.

        Args:
            tensor: The whole tensor. Every rank passes one of the same shape and dtype.
            src_rank: The rank whose values all ranks get. With None, each rank slices its own copy.
            process_group: The ranks to split it over. It defaults to all of them.

        Example:
            >>> sharded.ChunkShardingSpec(0, [0, 1]).shard(torch.ones(4, 3)).local_tensor().shape
            torch.Size([2, 3])
        """
        return BuiltInSpec._scatter(tensor, self, src_rank, process_group)


@dataclass(init=False)
class ChunkShardingSpec(BuiltInSpec):
    """Cuts one dim into chunks, and puts chunk i on `placements[i]`.

    Args:
        dim: The dim to cut. A negative one counts from the end.
        placements: Where each chunk goes: "rank:2/cuda:2", "rank:2/cpu", or the bare rank 2, which keeps the tensor's
            device. Ranks count within the group, and one that is left out holds an empty shard.
        sizes: The length of each chunk. By default, k chunks of a dim of length n have ceil(n / k) elements, until
            none are left.

    Example:
        >>> spec = sharded.ChunkShardingSpec(dim=0, placements=[1, 0], sizes=[1, 3])
        >>> x = sharded.shard_tensor(torch.arange(4), spec)
        >>> x.local_tensor().tolist() == ([1, 2, 3] if dist.get_rank() == 0 else [0])
        True
    """

    dim: int
    placements: list[Placement]
    sizes: list[int] | None

    def __init__(self, dim: int, placements: Iterable[Any], sizes: Iterable[int] | None = None) -> None:
        self.dim = as_integer(dim, "dim")
        self.placements = [Placement(placement) for placement in as_list(placements, "placements")]
        self.sizes = None if sizes is None else [as_integer(size, "a size") for size in as_list(sizes, "sizes")]
        if not self.placements:
            raise ValueError("placements is empty")
        _check_distinct(self.placements)
        if self.sizes is not None and (len(self.sizes) != len(self.placements) or min(self.sizes) < 0):
            raise ValueError(f"sizes needs a length of 0 or more for each placement, but got {self.sizes}")

    def build_metadata(self, tensor_sizes: Sequence[int], tensor_properties: TensorProperties) -> ShardedTensorMetadata:
        """Describes the shards that a tensor of this size would have. It needs no process group.

        Args:
            tensor_sizes: The shape of the whole tensor.
            tensor_properties: Its dtype and so on, which the result carries. Take them from any tensor's `metadata()`.

        Example:
            >>> spec = sharded.ChunkShardingSpec(1, [0, 1])
            >>> properties = sharded.ones(spec, 2, 2).metadata().tensor_properties
            >>> [shard.shard_sizes for shard in spec.build_metadata([5, 4], properties).shards_metadata]
            [[5, 2], [5, 2]]
        """
        spec, shape = validated(self, len(tensor_sizes)), list(tensor_sizes)
        length = shape[spec.dim]
        sizes = chunk_sizes(length, len(spec.placements)) if spec.sizes is None else spec.sizes
        if sum(sizes) != length:
            raise ShapeError(f"sizes {sizes} add up to {sum(sizes)}, but dim {self.dim} of {shape} is {length} long")
        shards = []
        for placement, size, stop in zip(spec.placements, sizes, accumulate(sizes), strict=True):
            shard = ShardMetadata([0] * len(shape), shape, placement)
            shard.shard_offsets[spec.dim] = stop - size if size else length  # empty shards lie at the end
            shard.shard_sizes[spec.dim] = size
            shards.append(shard)
        return ShardedTensorMetadata(shards, torch.Size(shape), tensor_properties)


@dataclass
class WholeSpec(BuiltInSpec):
    """A whole copy on every rank, as a sum has once it is reduced."""

    placements: list[Placement]

    def build_metadata(self, tensor_sizes: Sequence[int], tensor_properties: TensorProperties) -> ShardedTensorMetadata:
        shards = [ShardMetadata([0] * len(tensor_sizes), list(tensor_sizes), place) for place in self.placements]
        return ShardedTensorMetadata(shards, torch.Size(tensor_sizes), tensor_properties)


def as_integer(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ValueError(f"{what} must be an integer, not {value!r}")
    return operator.index(value)


def as_list(values: Any, what: str) -> list:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise ValueError(f"{what} must be a list, not {values!r}")
    return list(values)


def _check_distinct(placements: list[Placement]) -> None:
    if len({placement.rank() for placement in placements}) < len(placements):
        raise ValueError(f"a rank is repeated in the placements {placements}; each rank holds one shard")


def validated(spec: ChunkShardingSpec, ndim: int) -> ChunkShardingSpec:
    """A copy with a non-negative dim, checked again because users assign to specs."""
    spec = ChunkShardingSpec(spec.dim, spec.placements, spec.sizes)
    if not -ndim <= spec.dim < ndim:
        raise ValueError(f"the spec's dim {spec.dim} is out of range for a tensor with {ndim} dims")
    spec.dim %= ndim
    return spec


def resolve(spec: ShardingSpec, shape: Sequence[int], dtype: torch.dtype, grid: Grid) -> tuple[Layout, list[Placement]]:
    """The layout that `spec` gives a tensor, and the placements that it names."""
    if not isinstance(spec, ShardingSpec):
        raise ValueError(f"expected a ShardingSpec, such as sharded.ChunkShardingSpec, but got a {type(spec)}")
    shards = spec.build_metadata(torch.Size(shape), TensorProperties(dtype)).shards_metadata
    placements = [Placement(shard.placement) for shard in shards]
    _check_distinct(placements)
    for placement in placements:
        if placement.rank() >= grid.size:
            raise ValueError(f"placement {placement!r} is out of range: the group has ranks 0 to {grid.size - 1}")

    whole = Layout(grid, shape)
    if isinstance(spec, ChunkShardingSpec):
        dims: Iterable[int] = [spec.dim % len(shape)]
    elif len(shards) == grid.size and all(tuple(shard.shard_sizes) == whole.shape for shard in shards):
        return whole, placements
    else:
        dims = range(len(shape))
    for dim in dims:
        ordered = sorted(zip(placements, shards, strict=True), key=lambda pair: pair[1].shard_offsets[dim])
        ranks = [place.rank() for place, _ in ordered]
        sizes = [shard.shard_sizes[dim] for _, shard in ordered]
        layout = whole.with_split(dim, Split.from_sizes((0,), grid.size, ranks, sizes))
        if sum(sizes) == shape[dim] and all(_holds(layout, place.rank(), shard) for place, shard in ordered):
            return layout, placements
    raise ValueError(f"the shards of {type(spec).__name__} don't tile {list(shape)} along one dim")


def _holds(layout: Layout, rank: int, shard: ShardMetadata) -> bool:
    box = layout.box(rank)
    in_place = 0 in shard.shard_sizes or list(shard.shard_offsets) == [start for start, _ in box]
    return in_place and tuple(shard.shard_sizes) == box_shape(box)


def spec_of(layout: Layout, placements: list[Placement]) -> ShardingSpec:
    """The inverse of `resolve`, given every rank's placement."""
    for dim, split in enumerate(layout.splits):
        if split is None:
            continue
        ordered = [placements[rank] for rank in split.order]
        sizes = list(box_shape(tuple(sorted(split.spans))))
        for chunks in range(len(sizes), 0, -1):
            if sizes[:chunks] == chunk_sizes(layout.shape[dim], chunks):
                return ChunkShardingSpec(dim, ordered[:chunks])
        return ChunkShardingSpec(dim, ordered, sizes)
    return WholeSpec(placements)


def shards_of(layout: Layout, placements: list[Placement]) -> list[ShardMetadata]:
    """The shards of all ranks, in rank order. A rank has one, or one for each of its segments."""
    return [
        ShardMetadata([start for start, _ in box], list(box_shape(box)), placement)
        for rank, placement in enumerate(placements)
        for box in layout.boxes(rank)
    ]
