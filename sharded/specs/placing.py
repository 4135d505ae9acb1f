"""Applies a spec on a group: checks it, and finds the layout and this rank's device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from sharded.comm import Group, group_of
from sharded.errors import ShapeError
from sharded.layout import Layout, Split
from sharded.specs.mesh import Mesh
from sharded.specs.mesh_spec import MeshShardingSpec, layout_of, mesh_spec_of
from sharded.specs.metadata import Placement
from sharded.specs.spec import ChunkShardingSpec, ShardingSpec, as_integer, resolve, spec_of, validated


def check_rank(group: Group, rank: Any, name: str) -> int:
    rank = as_integer(rank, name)
    if not 0 <= rank < group.size:
        raise ValueError(f"{name}={rank} is out of range: the group has ranks 0 to {group.size - 1}")
    return rank


def check_plain(tensor: Any, name: str) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__"):
        raise ValueError(f"{name} must be a plain tensor, not a {type(tensor).__name__}; to move shards, use reshard")
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise ValueError(f"{name} must be a dense tensor; sparse, nested and quantised ones can't be sharded")


def group_for(spec: ShardingSpec, process_group: ProcessGroup | None) -> Group:
    """With no process group, that of the spec's mesh or else the default one."""
    if process_group is None and isinstance(spec, MeshShardingSpec) and getattr(spec.mesh, "_group", None):
        return spec.mesh._group  # type: ignore[return-value]
    return group_of(process_group)


def place(
    group: Group, spec: ShardingSpec, shape: Sequence[int], like: Tensor, *, may_be_pending: bool = False
) -> tuple[Layout, torch.device]:
    if isinstance(spec, MeshShardingSpec):
        layout = layout_of(spec, shape)
        if layout.pending and not may_be_pending:
            raise ValueError("the spec has a pending sum; only ShardedTensor.from_local can make one from its terms")
        spec.mesh._connect(group)
        return layout, group.locate(like.device)
    layout, placements = resolve(spec, shape, like.dtype, group.grid)
    return layout, device_for(group, placements, like)


def device_for(group: Group, placements: Sequence[Placement], like: Tensor) -> torch.device:
    """A rank whose placement names no device keeps that of `like`, unless others name another kind of device."""
    named = {placement.rank(): device for placement in placements if (device := placement.device())}
    kinds = {device.type for device in named.values()} or {like.device.type}
    if len(kinds) > 1:
        raise ValueError(f"the placements {placements} mix CPUs and GPUs")
    kind = kinds.pop()
    device = like.device if like.device.type == kind else torch.device(kind)
    if kind != "cuda":
        return device
    gpus = {rank: gpu for rank, gpu in named.items() if gpu.index is not None}
    device = usable_gpu(group, gpus.get(group.rank, device), f"the placements {placements} name GPUs")
    group.gpus.update(gpus)
    return device


def usable_gpu(group: Group, gpu: torch.device, request: str) -> torch.device:
    """With its index. `request` says who asked for it."""
    if not torch.cuda.is_available():
        raise ValueError(f"{request}, but CUDA is not available")
    if (gpu.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"rank {group.rank} is placed on {gpu}, but sees {torch.cuda.device_count()} GPUs")
    return group.locate(gpu)


def placements_of(group: Group, device: torch.device) -> list[Placement]:
    """Every rank's placement, for a tensor whose shard here is on `device`."""
    if device.type == "cuda":
        return [Placement(f"{rank}/{group.gpus.get(rank, 'cuda')}") for rank in range(group.size)]
    return [Placement(f"{rank}/cpu" if device.type == "cpu" else rank) for rank in range(group.size)]


def spec_for(group: Group, layout: Layout, device: torch.device) -> ShardingSpec:
    """The inverse of `place`."""
    if len(layout.grid.shape) > 1:
        return mesh_spec_of(layout, Mesh._of(layout.grid, group))
    return spec_of(layout, placements_of(group, device))


def place_shards(group: Group, local: Tensor, spec: ShardingSpec) -> tuple[Layout, torch.device]:
    """As `place`, for shards that exist already. Their lengths are exchanged."""
    if isinstance(spec, MeshShardingSpec):
        return _layout_of_shards(group, local, spec), local.device

    def check_arguments() -> tuple[ChunkShardingSpec, dict[str, Any]]:
        check_plain(local, "local")
        if not isinstance(spec, ChunkShardingSpec):
            raise ValueError(f"from_local needs a ChunkShardingSpec or a MeshShardingSpec, not {type(spec).__name__}")
        chunks = validated(spec, local.ndim)
        facts = {
            "spec": f"dim {chunks.dim} on ranks {[each.rank() for each in chunks.placements]}, sizes {chunks.sizes}",
            "shape": ["*" if dim == chunks.dim else size for dim, size in enumerate(local.shape)],
            "dtype": str(local.dtype),
            "kind of device": device_for(group, chunks.placements, local).type,
        }
        return chunks, facts

    chunks = group.run_and_agree("from_local", check_arguments)
    lengths = dict(enumerate(group.all_gather_json(local.shape[chunks.dim])))
    sizes = [lengths.pop(placement.rank(), 0) for placement in chunks.placements]
    shape = [sum(sizes) if dim == chunks.dim else size for dim, size in enumerate(local.shape)]
    found = ChunkShardingSpec(chunks.dim, chunks.placements, sizes)
    placed = group.run_on_all("from_local", lambda: place(group, found, shape, local))
    if any(lengths.values()):
        raise ShapeError(
            f"from_local: ranks that the spec leaves out must pass empty shards, but have lengths {lengths}"
        )
    if chunks.sizes not in (None, sizes):
        raise ShapeError(f"from_local: the spec gives sizes {chunks.sizes}, but the shards have lengths {sizes}")
    return placed


def _layout_of_shards(group: Group, local: Tensor, spec: MeshShardingSpec) -> Layout:
    def check_arguments() -> tuple[Layout, dict[str, Any]]:
        check_plain(local, "local")
        outline = layout_of(MeshShardingSpec(spec.mesh, spec.splits, pending=spec.pending), local.shape)
        if outline.pending and local.dtype is torch.bool:
            raise ValueError("from_local: bool tensors have no sum of their own dtype; cast to an integer dtype")
        return outline, {
            "spec": f"{outline.notation()} {outline.grid.shape} {spec.spans}",
            "dtype": str(local.dtype),
            "kind of device": group.locate(local.device).type,
        }

    outline = group.run_and_agree("from_local", check_arguments)
    spec.mesh._connect(group)
    grid = outline.grid
    shapes = [tuple(shape) for shape in group.all_gather_json(local.shape)]
    shape, splits = list(shapes[0]), list(outline.splits)
    for dim, split in enumerate(outline.splits):
        if split:
            lengths = dict(zip(grid.positions(split.axes), (each[dim] for each in shapes), strict=True))
            order = range(len(lengths))
            shape[dim] = sum(lengths.values())
            splits[dim] = Split.from_sizes(split.axes, len(order), order, [lengths[at] for at in order])
    given = layout_of(spec, shape).splits
    named = {dim % len(shape) for dim in spec.spans}
    layout = Layout(
        grid, shape, [(given if dim in named else splits)[dim] for dim in range(len(shape))], outline.pending
    )
    if shapes != [layout.local_shape(rank) for rank in range(group.size)]:
        raise ShapeError(
            f"from_local: the ranks' shards, of shapes {shapes}, don't fit together as {layout.notation()}"
        )
    return layout
