"""Where a parameter lies at rest under `fully_shard`: each rank's part of it is cut once more, over the data axis."""

from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from sharded.comm import Group, group_of
from sharded.errors import ShardingError
from sharded.layout import Layout, Span, Split, chunk_sizes
from sharded.layout.grid import Grid
from sharded.layout.spans import end_to_end, offset_in, total_length


class TrainingMesh(NamedTuple):
    """All ranks. Along any third axis they hold replicas, as with torch's hybrid sharding."""

    group: Group  # the model's
    grid: Grid
    tensor_axis: int
    data_axis: int

    @staticmethod
    def of(group: Group, data: DeviceMesh) -> "TrainingMesh":
        """It follows from the ranks' numbers, without communication."""
        lines = [group.global_ranks, *(group_of(data.get_group(at)).global_ranks for at in range(data.ndim))]
        strides = [line[1] - line[0] if len(line) > 1 else dist.get_world_size() for line in lines]
        order = sorted(range(len(lines)), key=lambda at: -strides[at])
        grid = Grid(tuple(len(lines[at]) for at in order))
        if grid.size != dist.get_world_size() or any(
            grid.line(dist.get_rank(), (axis,)) != list(lines[at]) for axis, at in enumerate(order)
        ):
            raise ShardingError(
                f"fully_shard: the model is split over the ranks {group.global_ranks}, so the mesh must have one rank "
                f"of each such group, but it has {data.mesh.tolist()}; split the model over one axis of a DeviceMesh, "
                'and pass the others, as in mesh=mesh["data"]'
            )
        return TrainingMesh(group, grid, order.index(0), order.index(len(lines) - 1))

    @property
    def data_size(self) -> int:
        return self.grid.shape[self.data_axis]

    def at_rest(self, in_use: Layout, dim: int) -> Layout:
        """The data axis cuts each rank's buffer into standard chunks along `dim`. Segments must lie along it too."""
        grid, tensor, data = self.grid, self.tensor_axis, self.data_axis
        splits = [split and split._replace(axes=(tensor,)) for split in in_use.splits]
        length, split = in_use.shape[dim], splits[dim]
        chunks = [_chunks(held, self.data_size) for held in (split.held if split else [((0, length),)])]
        if split is None:
            splits[dim] = Split.from_segments((data,), chunks[0], length)
        elif split.segments:
            places = zip(grid.positions((tensor,)), grid.positions((data,)), strict=True)
            splits[dim] = Split.from_segments(grid.axes, [chunks[part][chunk] for part, chunk in places], length)
        else:
            splits[dim] = Split.from_segments((tensor, data), [each for part in chunks for each in part], length)
        return Layout(grid, in_use.shape, splits)


def _chunks(held: tuple[Span, ...], count: int) -> list[list[Span]]:
    """The spans in each chunk of a buffer that holds these end to end. Some may be empty."""
    shifts = [start - offset_in(held, start) for start, _ in held]
    return [
        [(max(start, low + shift), min(stop, high + shift)) for (start, stop), shift in zip(held, shifts, strict=True)]
        for low, high in end_to_end(chunk_sizes(total_length(held), count))
    ]
