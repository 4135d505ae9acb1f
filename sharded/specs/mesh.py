"""A grid of ranks with named axes, and its process groups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from sharded.comm import Group, group_of
from sharded.comm.subgroups import connect, is_connected
from sharded.layout.grid import Grid
from sharded.specs.spec import as_integer, as_list

MAX_AXES = 10  # layouts are written with one digit for each axis


class Mesh:
    """Arranges the ranks as a grid, in row-major order, so that each axis can split a different dim.

    If it has as many ranks as the default process group, its process groups are made now, so every rank must make it.
    A mesh of any other size serves for planning alone.

    Args:
        shape: How many ranks lie along each axis.
        names: A name for each axis, which specs can use in place of its index.

    Example:
        >>> mesh = sharded.Mesh((2, 4), names=("dp", "tp"))
        >>> mesh.shape, mesh.names
        ((2, 4), ('dp', 'tp'))
    """

    _group: Group | None = None  # where the mesh is tied to certain ranks

    def __init__(self, shape: Sequence[int], names: Sequence[str] | None = None) -> None:
        self._shape = tuple(as_integer(size, "a mesh size") for size in as_list(shape, "the shape of a mesh"))
        self._names = None if names is None else tuple(as_list(names, "names"))
        if not 0 < len(self._shape) <= MAX_AXES or min(self._shape) < 1:
            raise ValueError(f"a mesh needs 1 to {MAX_AXES} axes of size 1 or more, but the shape is {self._shape}")
        if self._names is not None:
            distinct = {name for name in self._names if isinstance(name, str) and name}
            if not len(distinct) == len(self._names) == len(self._shape):
                raise ValueError(f"a mesh of shape {self._shape} needs a different name for each axis, not {names}")
        if dist.is_initialized() and dist.get_world_size() == self._grid.size:
            connect(self._grid)

    @staticmethod
    def from_device_mesh(device_mesh: DeviceMesh) -> Mesh:
        """A mesh over the same ranks and process groups as one of torch's.

        Args:
            device_mesh: A `DeviceMesh`. It may be a slice of a larger one.

        Example:
            >>> from torch.distributed.device_mesh import init_device_mesh
            >>> sharded.Mesh.from_device_mesh(init_device_mesh("cpu", (2,), mesh_dim_names=("tp",)))
            Mesh((2,), names=('tp',))
        """
        if not isinstance(device_mesh, DeviceMesh):
            raise ValueError(f"expected a DeviceMesh, but got a {type(device_mesh).__name__}")
        ranks = device_mesh.mesh.flatten().tolist()
        if ranks != sorted(ranks):
            raise ValueError(f"the ranks of a mesh must ascend in row-major order, but are {device_mesh.mesh.tolist()}")
        if dist.get_rank() not in ranks:
            raise ValueError(f"rank {dist.get_rank()} is not in the mesh {device_mesh.mesh.tolist()}")
        mesh = Mesh._of(Grid(tuple(device_mesh.shape), device_mesh.mesh_dim_names or ()), None)
        mesh._group = connect(mesh._grid, device_mesh)
        return mesh

    @staticmethod
    def _of(grid: Grid, group: Group | None) -> Mesh:
        mesh = Mesh.__new__(Mesh)
        mesh._shape, mesh._names, mesh._group = grid.shape, grid.names or None, group
        return mesh

    @property
    def shape(self) -> tuple[int, ...]:
        """How many ranks lie along each axis. For `Mesh((2, 4))` it is `(2, 4)`."""
        return self._shape

    @property
    def names(self) -> tuple[str, ...] | None:
        """The name of each axis, such as `("dp", "tp")`, or None if the mesh was given none."""
        return self._names

    @property
    def _grid(self) -> Grid:
        return Grid(self._shape, self._names if self._names and len(self._shape) > 1 else ())

    def _axis(self, axis: Any) -> int:
        """The index of an axis that is given by name or index."""
        if isinstance(axis, str):
            if axis in (self._names or ()):
                return (self._names or ()).index(axis)
        elif -len(self._shape) <= (index := as_integer(axis, "a mesh axis that is not a name")) < len(self._shape):
            return index % len(self._shape)
        raise ValueError(f"{self} has no axis {axis!r}")

    def _connect(self, group: Group) -> None:
        """Checks that the mesh fits `group`. One that was made before the default group gets its groups now."""
        if self._group not in (None, group):
            raise ValueError(
                f"{self} is on the ranks {self._group.global_ranks}, in another process group than the tensor"
            )
        if self._grid.size != group.size:
            raise ValueError(f"{self} has {self._grid.size} ranks, but the process group has {group.size}")
        if not is_connected(group, self._grid):
            if group is not group_of(None):
                raise ValueError(f"to use {self} on a subgroup, slice a DeviceMesh and call Mesh.from_device_mesh")
            connect(self._grid)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and (self._shape, self._names) == (other._shape, other._names)

    def __hash__(self) -> int:
        return hash(self._shape)

    def __deepcopy__(self, memo: dict) -> Mesh:
        return self

    def __reduce__(self) -> tuple:
        return Mesh._of, (Grid(self._shape, self._names or ()), None)  # loading must not wait for other ranks

    def __repr__(self) -> str:
        return f"Mesh({self._shape}, names={self._names})" if self._names else f"Mesh({self._shape})"
