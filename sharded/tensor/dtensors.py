"""Translates between DTensor's placements and layouts. DTensor is slow to import, so that waits for its first use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from sharded.comm.subgroups import device_mesh_of
from sharded.errors import ShapeError
from sharded.layout import Layout, refined
from sharded.specs.mesh import Mesh
from sharded.tensor.form import Form, dense_strides, dim_order

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def unpack(tensor: DTensor) -> tuple[Tensor, Form]:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not isinstance(tensor, DTensor):
        raise ValueError(f"from_dtensor needs a DTensor, not a {type(tensor).__name__}")
    mesh = Mesh.from_device_mesh(tensor.device_mesh)
    placements = [
        each if type(each) is Shard or (type(each) is Partial and each.reduce_op == "sum") else Replicate()
        for each in tensor.placements
    ]
    if placements != list(tensor.placements):
        tensor = tensor.redistribute(placements=placements)
    grid, group, local = mesh._grid, mesh._group, tensor.to_local()
    assert group is not None
    dims = {axis: each.dim % tensor.ndim for axis, each in enumerate(placements) if type(each) is Shard}
    splits = [
        refined(grid, None, length, tuple(axis for axis in dims if dims[axis] == dim))
        for dim, length in enumerate(tensor.shape)
    ]
    layout = Layout(grid, tensor.shape, splits, tuple(axis for axis in grid.axes if placements[axis].is_partial()))

    def check() -> tuple[Tensor, dict[str, Any]]:
        shape = layout.local_shape(group.rank)
        if local.shape != shape and (local.numel() or 0 not in shape):
            raise ShapeError(
                f"from_dtensor: the shard is {list(local.shape)}, but the DTensor's layout implies {list(shape)}"
            )
        return local if local.shape == shape else local.reshape(shape), {"shape": layout.shape}

    # `DTensor.from_local` guesses that shards are equal, and so may have a different shape on each rank.
    local = group.run_and_agree("from_dtensor", check)
    return local, Form(group, layout, dense_strides(layout.shape, dim_order(tensor.stride())))


def nearest_layout(layout: Layout) -> Layout:
    """With the same axes on each dim, cut as DTensor cuts: standard chunks, and the axes in the mesh's order."""
    splits = [refined(layout.grid, None, length, layout.axes_of([dim])) for dim, length in enumerate(layout.shape)]
    return Layout(layout.grid, layout.shape, splits, layout.pending)


def pack(local: Tensor, form: Form) -> DTensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    layout = form.layout
    used: dict[int, Any] = {axis: Shard(dim) for dim in layout.split_dims for axis in layout.axes_of([dim])}
    used |= dict.fromkeys(layout.pending, Partial())
    mesh = device_mesh_of(form.group, layout.grid, local.device.type)
    placements = [used.get(axis, Replicate()) for axis in layout.grid.axes]
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=form.shape, stride=form.strides)
