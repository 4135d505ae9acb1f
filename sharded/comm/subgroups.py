"""The process groups of a mesh: one for each set of its axes, so that every collective is an ordinary group's."""

from __future__ import annotations

import weakref
from functools import lru_cache
from itertools import combinations
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from sharded import compat
from sharded.comm.group import Group, group_of
from sharded.layout import Layout, Span
from sharded.layout.grid import Axes, Grid

# By the process group of all of a mesh's ranks: each subgroup that this rank is in, and torch's meshes.
_subgroups: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[tuple, Any]] = weakref.WeakKeyDictionary()
_device_meshes: dict[tuple[Group, Grid, str], weakref.ref[DeviceMesh]] = {}


class Subgroup(NamedTuple):
    """The ranks whose position in the grid differs from this rank's only along some axes."""

    group: Group
    peers: tuple[int, ...]  # their ranks in the mesh, in the group's order

    def spans(self, layout: Layout, dim: int) -> tuple[Span, ...]:
        return _spans(self.peers, layout, dim)


@lru_cache(maxsize=1024)
def _spans(peers: tuple[int, ...], layout: Layout, dim: int) -> tuple[Span, ...]:
    """Each peer's span of `dim`, within the stretch that they hold together."""
    spans = [span for rank, span in enumerate(layout.spans(dim)) if rank in peers]
    first, length = min(start for start, _ in spans), sum(stop - start for start, stop in spans)
    return tuple((start - first, stop - first) if start < stop else (length, length) for start, stop in spans)


def _known(everyone: Group) -> dict[tuple, Any]:
    return _subgroups.setdefault(everyone.process_group, {})


def _key(grid: Grid, axes: Axes) -> tuple:
    return grid.shape, tuple(axis for axis in grid.axes if axis in axes and grid.shape[axis] > 1)


@lru_cache(maxsize=1024)
def subgroup_of(everyone: Group, grid: Grid, axes: Axes) -> Subgroup:
    """Never communicates. `everyone` has all the ranks of the mesh."""
    peers = tuple(grid.line(everyone.rank, axes))
    if len(peers) == everyone.size:
        return Subgroup(everyone, peers)
    return Subgroup(_known(everyone)[_key(grid, axes)].within(everyone), peers)


def is_connected(everyone: Group, grid: Grid) -> bool:
    return len(grid.shape) == 1 or (grid.shape,) in _known(everyone)


def connect(grid: Grid, device_mesh: DeviceMesh | None = None) -> Group:
    """Makes the groups that the mesh lacks, and returns that of all its ranks. Every rank must call this.

    The mesh is `device_mesh`, or else covers the default group.
    """
    is_slice = device_mesh is not None and grid.size < dist.get_world_size()
    everyone = group_of(_group_of_slice(grid, device_mesh) if device_mesh is not None and is_slice else None)
    if device_mesh is not None:
        _device_meshes[everyone, grid, device_mesh.device_type] = weakref.ref(device_mesh)
    if is_connected(everyone, grid):
        return everyone
    ours = device_mesh is None  # the user's groups keep their own timeouts
    known, device = _known(everyone), everyone.default_device
    device_mesh = device_mesh or DeviceMesh(device.type, _ranks(everyone, grid))
    subsets = [axes for count in range(1, len(grid.shape)) for axes in combinations(grid.axes, count)]
    for axes in subsets:
        if _key(grid, axes) in known:
            continue
        if len(axes) == 1:
            process_group = device_mesh.get_group(axes[0])
        elif is_slice:
            process_group = compat.flattened_group(device_mesh[tuple(grid.names[axis] for axis in axes)])
        else:
            process_group, _ = dist.new_subgroups_by_enumeration(grid.lines(axes))
        if ours or (len(axes) > 1 and not is_slice):
            compat.copy_timeout(everyone.process_group, process_group, device)
        known[_key(grid, axes)] = group_of(process_group)
    # Kept for `device_mesh_of`, unless it refers to the group that must be free to die.
    known[grid.shape,] = device_mesh if ours and max(grid.shape) < grid.size else None
    return everyone


def _group_of_slice(grid: Grid, device_mesh: DeviceMesh) -> dist.ProcessGroup:
    if device_mesh.ndim == 1:
        return device_mesh.get_group()
    for process_group in compat.live_process_groups():  # `device_mesh_of` may have rebuilt it, without its root
        same_ranks = dist.get_process_group_ranks(process_group) == device_mesh.mesh.flatten().tolist()
        if same_ranks and (grid.shape,) in _subgroups.get(process_group, ()):
            return process_group
    if not compat.is_slice(device_mesh):  # only the root tells every rank which groups the others make
        raise ValueError("a DeviceMesh with several axes must cover all ranks, or be a slice of one that does")
    return compat.flattened_group(device_mesh)


def _ranks(everyone: Group, grid: Grid) -> torch.Tensor:
    return torch.tensor(everyone.global_ranks, device="cpu").view(grid.shape)


def device_mesh_of(everyone: Group, grid: Grid, device_type: str) -> DeviceMesh:
    """The one that the mesh came from, if that still lives, and otherwise a new one over the same groups."""
    if (kept := _device_meshes.get((everyone, grid, device_type))) and (device_mesh := kept()):
        return device_mesh
    if len(grid.shape) == 1:
        return DeviceMesh.from_group(everyone.process_group, device_type)
    if not grid.names and (own := _known(everyone)[grid.shape,]) and own.device_type == device_type:
        return own
    groups = [subgroup_of(everyone, grid, (axis,)).group.process_group for axis in grid.axes]
    names = grid.names or tuple(map(str, grid.axes))
    return DeviceMesh.from_group(groups, device_type, _ranks(everyone, grid), mesh_dim_names=names)
