"""How users say which mesh axes split which dims."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sharded.errors import ShapeError
from sharded.layout import Layout, Span, Split, refined
from sharded.layout.grid import Axes
from sharded.specs.mesh import Mesh
from sharded.specs.metadata import Placement, ShardedTensorMetadata, TensorProperties
from sharded.specs.spec import BuiltInSpec, as_integer, as_list, shards_of


@dataclass(init=False)
class MeshShardingSpec(BuiltInSpec):
    """Splits dims over the axes of a mesh. Along the axes that it doesn't name, ranks hold replicas.

    Args:
        mesh: The `Mesh` of ranks.
        splits: Maps a dim to its axes, by name or by index: `{1: ("dp", "tp")}`. The first axis cuts the dim into
            chunks of ceil(n / k) elements, the next cuts each of those, and so on. It may also be text with a word for
            each dim, such as "R,S01,R", where R is a whole dim and S01 one that axes 0 and 1 split.
        pending: The axes whose ranks hold the terms of a pending sum.
        spans: Maps a dim to a (start, stop) for each position along its axes, in place of those chunks.

    Example:
        >>> mesh = sharded.Mesh((1, 2), names=("dp", "tp"))
        >>> x = sharded.shard_tensor(torch.ones(4, 6), sharded.MeshShardingSpec(mesh, {0: "dp", 1: "tp"}))
        >>> x.local_tensor().shape, str(x.sharding_spec())
        (torch.Size([4, 3]), '[S0, S1]')
    """

    mesh: Mesh
    splits: dict[int, Axes]
    pending: Axes
    spans: dict[int, list[Span]]

    def __init__(
        self,
        mesh: Mesh,
        splits: Mapping[int, Any] | str,
        *,
        pending: Any = (),
        spans: Mapping[int, Iterable[Span]] | None = None,
    ) -> None:
        if not isinstance(mesh, Mesh):
            raise ValueError(f"mesh must be a sharded.Mesh, not a {type(mesh).__name__}; see Mesh.from_device_mesh")
        if not isinstance(splits, Mapping | str):
            raise ValueError(f"splits must be a dict such as {{1: 'tp'}} or text such as 'R,S0', not {splits!r}")
        self._ndim: int | None = None  # text says how many dims the tensor has
        if isinstance(splits, str):
            splits = _parse(splits, mesh)
            self._ndim = len(splits)
        self.mesh, self.pending = mesh, tuple(sorted(_axes(mesh, pending)))
        self.splits = {as_integer(dim, "a dim"): axes for dim, each in splits.items() if (axes := _axes(mesh, each))}
        self.spans = {as_integer(dim, "a dim"): _spans(each) for dim, each in (spans or {}).items()}
        used = [axis for axes in (*self.splits.values(), self.pending) for axis in axes]
        for axis in used:
            if used.count(axis) > 1:
                raise ValueError(f"mesh axis {mesh.names[axis] if mesh.names else axis!r} is used twice")

    def build_metadata(self, tensor_sizes: Sequence[int], tensor_properties: TensorProperties) -> ShardedTensorMetadata:
        """Describes the shards that a tensor of this size would have. It needs no process group.

        Args:
            tensor_sizes: The shape of the whole tensor.
            tensor_properties: Its dtype and so on, which the result carries. Take them from any tensor's `metadata()`.

        Example:
            >>> spec = sharded.MeshShardingSpec(sharded.Mesh((2,)), "R,S0")
            >>> properties = sharded.ones(spec, 2, 2).metadata().tensor_properties
            >>> [shard.shard_sizes for shard in spec.build_metadata([5, 4], properties).shards_metadata]
            [[5, 2], [5, 2]]
        """
        layout = layout_of(self, tensor_sizes)
        shards = shards_of(layout, [Placement(rank) for rank in range(layout.grid.size)])
        return ShardedTensorMetadata(shards, torch.Size(tensor_sizes), tensor_properties)

    def __str__(self) -> str:
        if self._ndim is None or not all(0 <= dim < self._ndim for dim in self.splits):
            return repr(self)
        splits = [Split(self.splits[dim], ()) if dim in self.splits else None for dim in range(self._ndim)]
        return Layout(self.mesh._grid, [0] * self._ndim, splits, self.pending).notation()


def _axes(mesh: Mesh, axes: Any) -> Axes:
    if axes is None:
        return ()
    if isinstance(axes, str) or not isinstance(axes, Iterable):
        return (mesh._axis(axes),)
    return tuple(map(mesh._axis, axes))


def _spans(spans: Any) -> list[Span]:
    pairs = [
        [as_integer(edge, "an edge of a span") for edge in as_list(span, "a span")] for span in as_list(spans, "spans")
    ]
    if any(len(pair) != 2 or not 0 <= pair[0] <= pair[1] for pair in pairs):
        raise ValueError(f"a span is (start, stop) with 0 <= start <= stop, but got {spans}")
    return [(start, stop) for start, stop in pairs]


def _parse(text: str, mesh: Mesh) -> dict[int, Axes]:
    bracketed = re.fullmatch(r"\s*[\[(](.*)[\])]\s*", text, re.DOTALL)
    body, at = (bracketed[1], bracketed.start(1)) if bracketed else (text, 0)
    splits: dict[int, Axes] = {}
    for dim, part in enumerate(body.split(",") if body.strip() else []):
        word = "".join(part.split()).upper()
        axes = tuple(map(int, word[1:])) if re.fullmatch(r"R|S[0-9]+", word) else None
        if axes is None:
            problem = "write R for a whole dim, or S and the mesh axes that split it, such as S0 or S01"
        elif max(axes, default=0) >= len(mesh.shape):
            problem = f"{mesh} has no axis {max(axes)}"
        elif repeated := [axis for axis in dict.fromkeys(axes) if sum(splits.values(), axes).count(axis) > 1]:
            problem = f"mesh axis {repeated[0]} is used twice"
        else:
            splits[dim], at = axes, at + len(part) + 1
            continue
        marker = " " * (at + len(part) - len(part.lstrip())) + "^" * max(len(part.strip()), 1)
        raise ValueError(f"bad layout {text!r} at {part.strip()!r} (dim {dim}): {problem}\n  {text}\n  {marker}")
    return splits


def _by_dim(values: Mapping[int, Any], ndim: int) -> dict[int, Any]:
    for dim in values:
        if not -ndim <= dim < ndim:
            raise ValueError(f"the spec's dim {dim} is out of range for a tensor with {ndim} dims")
    if len(wrapped := {dim % ndim: value for dim, value in values.items()}) < len(values):
        raise ValueError(f"the spec names a dim twice, among {list(values)}")
    return wrapped


def layout_of(spec: MeshShardingSpec, shape: Sequence[int]) -> Layout:
    # Checked again, because users assign to specs.
    valid = MeshShardingSpec(spec.mesh, spec.splits, pending=spec.pending, spans=spec.spans)
    ndim = spec._ndim if valid._ndim is None else valid._ndim
    if ndim not in (None, len(shape)):
        raise ShapeError(f"the layout {spec} has {ndim} dims, but the tensor is {list(shape)}")
    grid, axes = valid.mesh._grid, _by_dim(valid.splits, len(shape))
    splits = [refined(grid, None, length, axes.get(dim, ())) for dim, length in enumerate(shape)]
    for dim, spans in _by_dim(valid.spans, len(shape)).items():
        split = Split.of(axes.get(dim, ()), spans, shape[dim])
        edges = [0, *(edge for span in sorted(split.spans) for edge in span), shape[dim]]
        if dim not in axes or len(spans) != grid.extent(split.axes) or edges[::2] != edges[1::2]:
            raise ShapeError(f"dim {dim} of {list(shape)} needs spans that tile it, one for each position, not {spans}")
        splits[dim] = split
    return Layout(grid, shape, splits, valid.pending)


def mesh_spec_of(layout: Layout, mesh: Mesh) -> MeshShardingSpec:
    """The inverse of `layout_of`."""
    splits = {dim: split for dim, split in enumerate(layout.splits) if split}
    spans = {
        dim: split.spans
        for dim, split in splits.items()
        if split != refined(layout.grid, None, layout.shape[dim], split.axes)
    }
    spec = MeshShardingSpec(
        mesh, {dim: split.axes for dim, split in splits.items()}, pending=layout.pending, spans=spans
    )
    spec._ndim = len(layout.shape)
    return spec
