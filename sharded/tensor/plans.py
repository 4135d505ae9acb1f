"""Reshard plans that users can read, price and run. Planning needs no process group."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from numbers import Real
from typing import Any

import torch

from sharded.comm.reshard import run_moves
from sharded.layout import Layout
from sharded.layout.grid import Grid
from sharded.layout.moves import Costs, Move, received, seconds, single_axis_moves
from sharded.layout.planner import BANDWIDTH, LATENCY, find_moves
from sharded.specs.mesh import Mesh
from sharded.specs.mesh_spec import MeshShardingSpec, layout_of, mesh_spec_of
from sharded.specs.metadata import Placement
from sharded.specs.spec import ChunkShardingSpec, ShardingSpec, as_integer, as_list, resolve
from sharded.tensor.autograd import keeps_value
from sharded.tensor.form import Form
from sharded.tensor.sharded_tensor import ShardedTensor, wrap
from sharded.tensor.state import finish_add, form_of, local_of

PerAxis = float | Sequence[float] | Mapping[Any, float] | None

MAX_DIMS, MAX_ELEMENTS = 64, 2**63 - 1  # more than torch's ops can take
_LONGEST_TIME = 1e100  # of a latency or of moving a byte, so that no cost overflows


@dataclass(frozen=True, repr=False)
class ReshardStep:
    """One collective, or a slice, which needs none."""

    _move: Move

    @property
    def kind(self) -> str:
        """A kind of event in `trace`, or "slice"."""
        return self._move.kind

    @property
    def axes(self) -> tuple[int, ...]:
        """The mesh axes that data crosses, or that a slice splits over."""
        source, target = self._move.source, self._move.target
        return self._move.axes or tuple(axis for axis in source.replica_axes if axis not in target.replica_axes)

    @property
    def result(self) -> MeshShardingSpec:
        return mesh_spec_of(self._move.target, Mesh._of(self._move.target.grid, None))

    def __repr__(self) -> str:
        if not self.axes:
            return f"{self.kind} -> {self.result}"
        noun = "axis" if len(self.axes) == 1 else "axes"
        return f"{self.kind} on {noun} {', '.join(map(str, self.axes))} -> {self.result}"


@dataclass(frozen=True, repr=False)
class ReshardPlan:
    """What `plan_reshard` returns."""

    steps: tuple[ReshardStep, ...]
    _source: Layout
    _target: Layout
    _costs: Costs
    _itemsize: int

    @cached_property
    def received(self) -> int:
        """The most elements that any rank receives from others."""
        return max(map(sum, zip(*(received(step._move) for step in self.steps), strict=True)), default=0)

    @cached_property
    def cost(self) -> float:
        """Modelled seconds."""
        return sum((seconds(step._move, self._costs) for step in self.steps), 0.0)

    @keeps_value
    def execute(self, tensor: ShardedTensor) -> ShardedTensor:
        """As `tensor.redistribute(target)`, by these steps. The tensor must lie as the plan's source says."""
        if not isinstance(tensor, ShardedTensor):
            raise ValueError(f"a plan runs on a ShardedTensor, not a {type(tensor).__name__}")
        finish_add(tensor, "reshard")
        group, layout = form_of(tensor).group, form_of(tensor).layout
        if layout.grid.size != self._source.grid.size or layout.on(self._source.grid) is not self._source:
            found, planned = (f"{each} ({each.spans_text()})" for each in (layout, self._source))
            raise ValueError(f"the plan starts from {planned}, but the tensor is {found}")
        for grid in self._source.grid, self._target.grid:
            Mesh._of(grid, None)._connect(group)
        if tensor.is_cpu:  # different plans would scramble the data. On a GPU this check would stall the stream.
            group.agree_on("execute", {"plan": f"{self.steps} {self._target.spans_text()}"})
        local = run_moves(group, local_of(tensor), [step._move for step in self.steps], "reshard", True)
        return wrap(local, Form(group, self._target))

    def __repr__(self) -> str:
        def price(elements: int, time: float) -> str:
            return f"{elements:,} elements ({elements * self._itemsize:,} bytes), {time * 1e6:,.1f} us"

        lines = [f"{list(self._source.shape)} from {self._source.notation()} to {self._target.notation()}"]
        for number, step in enumerate(self.steps, 1):
            lines.append(f"  {number}. {step}: {price(max(received(step._move)), seconds(step._move, self._costs))}")
        return "\n".join([*lines, f"  a rank receives at most {price(self.received, self.cost)} in all"])


def plan_reshard(
    shape: Sequence[int],
    source: ShardingSpec,
    target: ShardingSpec,
    *,
    direct: bool = True,
    latency: PerAxis = None,
    bandwidth: PerAxis = None,
    dtype: torch.dtype = torch.float32,
) -> ReshardPlan:
    """Finds the cheapest way from one layout to another. It needs no process group.

    Without `latency` and `bandwidth` this is the plan that `reshard` runs, in which a rank receives only what it lacks.

    Args:
        shape: The shape of the whole tensor.
        source: The spec that it has.
        target: The spec that it is to get.
        direct: With False, only collectives along one mesh axis are allowed.
        latency: The seconds that a collective takes to start: one number, one for each mesh axis, or a dict by axis.
        bandwidth: The bytes a second, given in the same ways.
        dtype: The tensor's dtype, for the number of bytes.

    Returns:
        A plan. It has `steps`, the most elements that a rank has `received`, a `cost` in seconds, and
        `execute(tensor)`. Printing it shows each step with its price.

    Raises:
        ValueError: The shape doesn't fit the specs, or is too large for a tensor.

    Example:
        >>> mesh = sharded.Mesh((2, 4))
        >>> source, target = sharded.MeshShardingSpec(mesh, "S0,S1"), sharded.MeshShardingSpec(mesh, "S0,R")
        >>> plan = sharded.plan_reshard([8, 8], source, target)
        >>> plan.steps, plan.received
        ((all_gather on axis 1 -> [S0, R],), 24)
    """
    return find_plan(shape, source, target, direct, latency, bandwidth, dtype, is_limited=False)


def find_plan(
    shape: Sequence[int],
    source: ShardingSpec,
    target: ShardingSpec,
    direct: bool,
    latency: PerAxis,
    bandwidth: PerAxis,
    dtype: torch.dtype,
    is_limited: bool,
) -> ReshardPlan:
    """As `plan_reshard`. With `is_limited`, a search that could take too long raises ValueError."""
    mesh = _mesh_of(source, target)
    start, end = _layout(source, shape, mesh), _layout(target, shape, mesh)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"dtype must be a torch.dtype, not {dtype!r}")
    speeds = _per_axis(bandwidth, BANDWIDTH, mesh, "bandwidth")
    if min(speeds) < 1 / _LONGEST_TIME:
        raise ValueError(f"bandwidth must be more than 0, and at least {1 / _LONGEST_TIME:g}")
    costs = Costs(_per_axis(latency, LATENCY, mesh, "latency"), tuple(dtype.itemsize / speed for speed in speeds))
    if max(costs.latency) > _LONGEST_TIME:
        raise ValueError(f"latency must be at most {_LONGEST_TIME:g}")
    alike = direct and not start.pending and all(len(set(each)) == 1 for each in costs)
    as_reshard = alike or (direct and latency is None and bandwidth is None)
    return _plan(start, end, costs, as_reshard, bool(direct), dtype.itemsize, is_limited)


@lru_cache(maxsize=256)
def _plan(
    source: Layout, target: Layout, costs: Costs, as_reshard: bool, direct: bool, itemsize: int, is_limited: bool
) -> ReshardPlan:
    moves = find_moves(source, target, None if as_reshard else costs, direct, is_limited)
    return ReshardPlan(tuple(map(ReshardStep, moves)), source, target, costs, itemsize)


def one_step_layouts(shape: Sequence[int], spec: ShardingSpec) -> list[ReshardStep]:
    """Lists every step that one gather, all-to-all, slice or reduction along a single mesh axis can take.

    Args:
        shape: The shape of the whole tensor.
        spec: The spec to start from.

    Returns:
        The steps. Each has a `kind`, the mesh `axes` that it uses, and the spec that is its `result`.

    Example:
        >>> sharded.one_step_layouts([8, 8], sharded.MeshShardingSpec(sharded.Mesh((4,)), "S0,R"))
        [all_gather on axis 0 -> [R, R], all_to_all on axis 0 -> [R, S0]]
    """
    return list(map(ReshardStep, single_axis_moves(_layout(spec, shape, _mesh_of(spec)))))


def _mesh_of(*specs: ShardingSpec) -> Mesh:
    """Chunk specs on their own lie on a line of ranks, up to the last that they name."""
    for spec in specs:
        if not isinstance(spec, MeshShardingSpec | ChunkShardingSpec):
            raise ValueError(f"expected a MeshShardingSpec or a ChunkShardingSpec, but got {spec!r}")
    meshes = [spec.mesh for spec in specs if isinstance(spec, MeshShardingSpec)]
    if len({mesh.shape for mesh in meshes}) > 1:
        raise ValueError(f"a plan needs both layouts on one mesh, but they are on {meshes[0]} and {meshes[1]}")
    if meshes:
        return meshes[0]
    chunked: Any = specs
    return Mesh((1 + max(Placement(each).rank() for spec in chunked for each in spec.placements),))


def _layout(spec: ShardingSpec, shape: Sequence[int], mesh: Mesh) -> Layout:
    shape = [as_integer(size, "a size") for size in as_list(shape, "shape")]
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape {shape} has a negative size")
    if len(shape) > MAX_DIMS:
        raise ValueError(f"the shape has {len(shape):,} dims, but the limit is {MAX_DIMS}")
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ValueError("the shape is too large: the limit is 2**63 - 1 elements")
    if isinstance(spec, MeshShardingSpec):
        layout = layout_of(spec, shape)
    else:
        layout, _ = resolve(spec, shape, torch.float32, Grid((mesh._grid.size,)))
    return layout.on(mesh._grid) or layout


def _per_axis(given: Any, default: float, mesh: Mesh, name: str) -> tuple[float, ...]:
    axes = mesh._grid.axes
    if given is None or isinstance(given, Real):
        values: list[Any] = [default if given is None else given] * len(axes)
    elif isinstance(given, Mapping):
        named = {mesh._axis(axis): value for axis, value in given.items()}
        values = [named.get(axis, default) for axis in axes]
    else:
        values = as_list(given, name)
    if len(values) != len(axes) or not all(isinstance(each, int | float) and 0 <= each < math.inf for each in values):
        raise ValueError(f"{name} needs a finite number of 0 or more for each axis of {mesh}, but is {given!r}")
    return tuple(map(float, values))
