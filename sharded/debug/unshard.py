"""Joins the ranks' pieces of a tensor, one axis at a time and with no process group."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from sharded.debug.closeness import Tolerance, difference, unravel
from sharded.debug.dims import Dims, DimSpec, ParallelAxis
from sharded.layout import Span, chunk_sizes


class MissingRank(ValueError):
    """Some of a tensor's pieces are not there."""


class AxisInfo(NamedTuple):
    """Where a rank lies on one axis."""

    axis_rank: int
    axis_size: int


class UnshardPlan(NamedTuple):
    axis: ParallelAxis
    kind: str  # "sharded", "zigzag", "partial" or "replicated"
    dim: int | None  # the dim to join along; None for sums and replicas
    ndim: int
    groups: list[list[int]]  # indices of the tensors that become one, by their rank on the axis


Infos = Sequence[Mapping[ParallelAxis, AxisInfo]]


def compute_unshard_plan(dim_specs: Sequence[DimSpec], parallel_infos: Infos) -> list[UnshardPlan]:
    """One plan for each split axis in dim order, and then one for each replicated axis. Run them in that order.

    `parallel_infos` has an entry for each rank, in the order of the tensors that the first plan will get.
    """
    if isinstance(dim_specs, str) or not all(isinstance(spec, DimSpec) for spec in dim_specs):
        raise ValueError(f"dim_specs must come from parse_dims, but is {dim_specs!r}")
    uses: dict[ParallelAxis, tuple[str, int | None]] = {}
    for dim, spec in enumerate(dim_specs):
        for axis, kind in reversed(list(zip(spec.axes, spec.kinds, strict=True))):  # the minor axis was cut last
            uses[axis] = kind, None if kind == "partial" else dim
    uses |= dict.fromkeys(dim_specs.replicated if isinstance(dim_specs, Dims) else (), ("replicated", None))

    sizes = _axis_sizes(parallel_infos)
    for axis, size in sizes.items():
        if size > 1 and axis not in uses:
            raise ValueError(
                f"the axis {axis.value} is active, with {size} ranks, but the dims don't mention it; "
                f"put it on a dim, or add '# {axis.value}:replicated'"
            )
    axes = [axis for axis in uses if axis in sizes]
    places = [tuple(info[axis].axis_rank if axis in info else 0 for axis in axes) for info in parallel_infos]
    _check_grid(places, {axis: sizes[axis] for axis in axes})

    plans = []
    for axis in axes:
        groups: dict[tuple[int, ...], list[int]] = {}
        for index in sorted(range(len(places)), key=places.__getitem__):
            groups.setdefault(places[index][1:], []).append(index)
        plans.append(UnshardPlan(axis, *uses[axis], len(dim_specs), list(groups.values())))
        places = list(groups)
    return plans


def _axis_sizes(infos: Infos) -> dict[ParallelAxis, int]:
    if not infos:
        raise ValueError("parallel_infos must not be empty: it needs an entry for each rank")
    sizes: dict[ParallelAxis, int] = {}
    for entry, info in enumerate(infos):
        if not isinstance(info, Mapping) or not all(
            isinstance(axis, ParallelAxis) and isinstance(place, AxisInfo) for axis, place in info.items()
        ):
            raise ValueError(f"parallel_infos[{entry}] must map ParallelAxis to AxisInfo, but is {info!r}")
        for axis, (rank, size) in info.items():
            if not (isinstance(rank, int) and isinstance(size, int) and 0 <= rank < size):
                raise ValueError(f"{axis.value} rank {rank!r} is out of range for an axis of size {size!r}")
            if sizes.setdefault(axis, size) != size:
                raise ValueError(f"inconsistent sizes for the axis {axis.value}: {sizes[axis]} and {size}")
    for axis, size in sizes.items():
        for entry, info in enumerate(infos):
            if size > 1 and axis not in info:
                raise ValueError(f"the axis {axis.value} is missing from parallel_infos[{entry}], but others have it")
    return sizes


def _check_grid(places: list[tuple[int, ...]], sizes: dict[ParallelAxis, int]) -> None:
    def name(place: tuple[int, ...]) -> str:
        return ", ".join(f"{axis.value} rank {rank}" for axis, rank in zip(sizes, place, strict=True))

    seen = set()
    for place in places:
        if place in seen:
            raise ValueError(f"duplicate rank: {name(place) or 'a rank with no axes'} is given twice")
        seen.add(place)
    shape = tuple(sizes.values())
    for offset in range(math.prod(shape)):
        if unravel(offset, shape) not in seen:
            raise MissingRank(f"{name(unravel(offset, shape))} is missing: got {len(seen)} of {math.prod(shape)} ranks")


def execute_unshard_plan(plan: UnshardPlan, tensors: Sequence[Tensor]) -> list[Tensor]:
    """A new tensor for each of the plan's groups. Raises ValueError if replicas differ by more than rounding."""
    if not isinstance(plan, UnshardPlan) or plan.kind not in ("sharded", "zigzag", "partial", "replicated"):
        raise ValueError(f"unsupported kind of plan: {plan!r}; pass one item of what compute_unshard_plan returns")
    count = sum(map(len, plan.groups))
    if len(tensors) != count or not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise ValueError(
            f"the plan for {plan.axis.value} takes a list of {count} tensors, but got {len(tensors)} items"
        )
    if len(dtypes := {str(tensor.dtype) for tensor in tensors}) > 1:
        raise ValueError(f"inconsistent dtypes: {' and '.join(sorted(dtypes))}")
    return [_join(plan, [tensors[index].to(tensors[0].device) for index in group]) for group in plan.groups]


def _join(plan: UnshardPlan, pieces: list[Tensor]) -> Tensor:
    _, spans = place_group(plan, [tuple(piece.shape) for piece in pieces])
    if plan.dim is not None:
        chunks = [
            (span, chunk)
            for piece, own in zip(pieces, spans, strict=True)
            for span, chunk in zip(own, piece.split([stop - start for start, stop in own], plan.dim), strict=True)
        ]
        return torch.cat([chunk for _, chunk in sorted(chunks, key=lambda pair: pair[0])], plan.dim)
    if plan.kind == "partial":
        return add_up(pieces)
    for rank, piece in enumerate(pieces[1:], 1):
        if (index := difference(pieces[0], piece, Tolerance()).worst) is not None:
            raise ValueError(
                f"the replicas on {plan.axis.value} ranks 0 and {rank} differ: "
                f"element {list(index)} is {pieces[0][index].item()} and {piece[index].item()}"
            )
    return pieces[0].clone()


def add_up(terms: Iterable[Tensor]) -> Tensor:
    """Rounds once, as a reduction between ranks does."""
    terms = iter(terms)
    first = next(terms)
    if first.dtype is torch.bool:
        raise ValueError("a partial sum of bool tensors is unsupported")
    total = first.to(torch.float32 if first.is_floating_point() and first.itemsize < 4 else first.dtype, copy=True)
    for term in terms:
        total += term.to(total.dtype)
    return total.to(first.dtype)


def place_group(plan: UnshardPlan, shapes: list[tuple[int, ...]]) -> tuple[tuple[int, ...], list[list[Span]]]:
    """The shape that one group's pieces make, and the spans of `plan.dim` that each of them fills."""
    for shape in shapes:
        if len(shape) != plan.ndim:
            raise ValueError(f"the dims name {plan.ndim} dims, but a tensor has the shape {list(shape)}")
        if any(a != b and dim != plan.dim for dim, (a, b) in enumerate(zip(shapes[0], shape, strict=True))):
            raise ValueError(f"inconsistent sizes along {plan.axis.value}: shapes {list(shapes[0])} and {list(shape)}")
    if plan.dim is None:
        return shapes[0], [[] for _ in shapes]
    lengths = [shape[plan.dim] for shape in shapes]
    joined = (*shapes[0][: plan.dim], sum(lengths), *shapes[0][plan.dim + 1 :])
    zigzag = plan.kind == "zigzag"
    spans = list(pairwise(accumulate(_zigzag_chunks(lengths) if zigzag else lengths, initial=0)))
    return joined, [[spans[rank], spans[-1 - rank]] if zigzag else [spans[rank]] for rank in range(len(shapes))]


def _zigzag_chunks(lengths: list[int]) -> list[int]:
    """The sizes of the 2n chunks. Uneven ones must be as `torch.tensor_split` or `torch.chunk` cuts them."""
    total, count = sum(lengths), 2 * len(lengths)
    balanced = [total // count + (chunk < total % count) for chunk in range(count)]
    for sizes in balanced, chunk_sizes(total, count):
        if [sizes[rank] + sizes[-1 - rank] for rank in range(len(lengths))] == lengths:
            return sizes
    raise ValueError(f"inconsistent sizes: pieces of lengths {lengths} are no zigzag of {count} chunks")
