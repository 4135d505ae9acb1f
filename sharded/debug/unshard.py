"""Joins the ranks' pieces of a tensor, one axis at a time and with no process group."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded.debug.closeness import Tolerance, difference, unravel
from sharded.debug.dims import Axis, Dims, DimSpec, InnerAxis, ParallelAxis
from sharded.layout import Span, chunk_sizes


class MissingRank(ValueError):
    """Some of a tensor's pieces are not there."""


class AxisInfo(NamedTuple):
    """Says where a rank lies on one parallel axis.

    Args:
        axis_rank: The rank's position along the axis, from 0.
        axis_size: The number of ranks along the axis.

    Example:
        >>> from sharded.debug import AxisInfo, ParallelAxis
        >>> rank = 5  # of 8 ranks, as 2 context-parallel groups of 4 tensor-parallel ones
        >>> info = {ParallelAxis.CP: AxisInfo(rank // 4, 2), ParallelAxis.TP: AxisInfo(rank % 4, 4)}
        >>> info[ParallelAxis.TP]
        AxisInfo(axis_rank=1, axis_size=4)
    """

    axis_rank: int
    axis_size: int


class UnshardPlan(NamedTuple):
    """How to join tensors along one parallel axis."""

    axis: Axis
    kind: str  # "sharded", "zigzag", "partial" or "replicated"
    dim: int | None  # the dim to join along; None for sums and replicas
    ndim: int
    groups: list[list[int]]  # indices of the tensors that become one, by their rank on the axis


Infos = Sequence[Mapping[Any, AxisInfo]]  # by axis


def compute_unshard_plan(dim_specs: Sequence[DimSpec], parallel_infos: Infos) -> list[UnshardPlan]:
    """Works out how to join the ranks' pieces of a tensor, one parallel axis at a time. It needs no process group.

    Args:
        dim_specs: The tensor's dims, from `parse_dims`.
        parallel_infos: For each rank, a mapping from each ParallelAxis to the rank's AxisInfo. Ranks may come in any
            order, which must be that of the tensors that the first plan will get.

    Returns:
        One plan for each split axis in dim order, and then one for each replicated axis. Pass them to
        `execute_unshard_plan` in that order.

    Raises:
        ValueError: A rank is missing or given twice, the sizes of an axis disagree, or the dims leave out an axis
            that has several ranks.

    Example:
        >>> from sharded.debug import AxisInfo, ParallelAxis, compute_unshard_plan, parse_dims
        >>> infos = [
        ...     {ParallelAxis.CP: AxisInfo(cp, 2), ParallelAxis.TP: AxisInfo(tp, 2)} for cp in (0, 1) for tp in (0, 1)
        ... ]
        >>> for plan in compute_unshard_plan(parse_dims("s[cp] h[tp]"), infos):
        ...     print(plan.axis.value, "joins", plan.groups, "along dim", plan.dim)
        cp joins [[0, 2], [1, 3]] along dim 0
        tp joins [[0, 1]] along dim 1
    """
    if isinstance(dim_specs, str) or not all(isinstance(spec, DimSpec) for spec in dim_specs):
        raise ValueError(f"dim_specs must come from parse_dims, but is {dim_specs!r}")
    uses = _axis_uses(dim_specs)
    if inner := [axis.value for axis in uses if isinstance(axis, InnerAxis)]:
        raise ValueError(f"only `sharded compare` joins along {inner[0]}; name a ParallelAxis in its place")
    for entry, info in enumerate(parallel_infos):
        if not isinstance(info, Mapping) or not all(
            isinstance(axis, ParallelAxis) and isinstance(place, AxisInfo) for axis, place in info.items()
        ):
            raise ValueError(f"parallel_infos[{entry}] must map ParallelAxis to AxisInfo, but is {info!r}")
    for axis, size in axis_sizes(parallel_infos).items():
        if size > 1 and axis not in uses:
            raise unmentioned(axis, size)
    return plans_for(dim_specs, parallel_infos)


def unmentioned(axis: Axis, size: int) -> ValueError:
    return ValueError(
        f"the axis {axis.value} is active, with {size} ranks, but the dims don't mention it; "
        f"put it on a dim, or add '# {axis.value}:replicated'"
    )


def plans_for(dim_specs: Sequence[DimSpec], parallel_infos: Infos) -> list[UnshardPlan]:
    """The plans for the axes that the dims mention, along which the ranks must fill a grid."""
    uses = _axis_uses(dim_specs)
    sizes = axis_sizes(parallel_infos)
    axes = [axis for axis in uses if axis in sizes]
    places = []  # for each tensor, its rank along each axis that is still to be joined
    for info in parallel_infos:
        places.append(tuple(info[axis].axis_rank if axis in info else 0 for axis in axes))
    check_grid(places, {axis: sizes[axis] for axis in axes})

    plans = []
    for axis in axes:
        # Tensors become one if they differ only along this axis, which comes first in their places.
        groups: dict[tuple[int, ...], list[int]] = {}
        for index in sorted(range(len(places)), key=places.__getitem__):
            groups.setdefault(places[index][1:], []).append(index)
        kind, dim = uses[axis]
        plans.append(UnshardPlan(axis, kind, dim, len(dim_specs), list(groups.values())))
        places = list(groups)
    return plans


def _axis_uses(dim_specs: Sequence[DimSpec]) -> dict[Axis, tuple[str, int | None]]:
    """The kind and the dim of each axis's plan, in the order of joining."""
    uses: dict[Axis, tuple[str, int | None]] = {}
    for dim, spec in enumerate(dim_specs):
        for axis, kind in reversed(list(zip(spec.axes, spec.kinds, strict=True))):  # the minor axis was cut last
            joined_dim = None if kind == "partial" else dim
            uses[axis] = kind, joined_dim
    if isinstance(dim_specs, Dims):
        for axis in dim_specs.replicated:
            uses[axis] = "replicated", None
    return uses


def axis_sizes(infos: Infos) -> dict[Axis, int]:
    if not infos:
        raise ValueError("parallel_infos must not be empty: it needs an entry for each rank")
    sizes: dict[Axis, int] = {}
    for info in infos:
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


def check_grid(places: list[tuple[int, ...]], sizes: dict[Axis, int]) -> None:
    """Raises unless each combination of ranks along the axes is there exactly once."""

    def name(place: tuple[int, ...]) -> str:
        if not sizes:
            return "a rank with no axes"
        return ", ".join(f"{axis.value} rank {rank}" for axis, rank in zip(sizes, place, strict=True))

    seen = set()
    for place in places:
        if place in seen:
            raise ValueError(f"duplicate rank: {name(place)} is given twice")
        seen.add(place)
    shape = tuple(sizes.values())
    count = math.prod(shape)
    for offset in range(count):
        place = unravel(offset, shape)
        if place not in seen:
            raise MissingRank(f"{name(place)} is missing: got {len(seen)} of {count} ranks")


def execute_unshard_plan(plan: UnshardPlan, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Joins tensors along one parallel axis: it concatenates shards, adds up terms, or compares replicas.

    Args:
        plan: One item of what `compute_unshard_plan` returns.
        tensors: For the first plan, each rank's piece, in the order of `parallel_infos`. For a later plan, what the
            one before it returned.

    Returns:
        A new tensor for each of the plan's groups. After the last plan there is only one, the whole tensor.

    Raises:
        ValueError: The tensors don't fit the plan or each other, or replicas differ by more than rounding.

    Example:
        >>> from sharded.debug import AxisInfo, ParallelAxis, compute_unshard_plan, execute_unshard_plan, parse_dims
        >>> infos = [{ParallelAxis.CP: AxisInfo(rank, 2)} for rank in range(2)]
        >>> tensors = [torch.tensor([0, 3]), torch.tensor([1, 2])]
        >>> for plan in compute_unshard_plan(parse_dims("s[cp:zigzag]"), infos):
        ...     tensors = execute_unshard_plan(plan, tensors)
        >>> tensors
        [tensor([0, 1, 2, 3])]
    """
    if not isinstance(plan, UnshardPlan) or plan.kind not in ("sharded", "zigzag", "partial", "replicated"):
        raise ValueError(f"unsupported kind of plan: {plan!r}; pass one item of what compute_unshard_plan returns")
    count = sum(map(len, plan.groups))
    if len(tensors) != count or not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise ValueError(
            f"the plan for {plan.axis.value} takes a list of {count} tensors, but got {len(tensors)} items"
        )
    dtypes = {str(tensor.dtype) for tensor in tensors}
    if len(dtypes) > 1:
        raise ValueError(f"inconsistent dtypes: {' and '.join(sorted(dtypes))}")
    joined = []
    for group in plan.groups:
        pieces = [tensors[index].to(tensors[0].device) for index in group]
        joined.append(_join(plan, pieces))
    return joined


def _join(plan: UnshardPlan, pieces: list[Tensor]) -> Tensor:
    _, spans = place_group(plan, [tuple(piece.shape) for piece in pieces])
    if plan.dim is not None:
        chunks: list[tuple[Span, Tensor]] = []
        for piece, piece_spans in zip(pieces, spans, strict=True):
            lengths = [stop - start for start, stop in piece_spans]
            chunks.extend(zip(piece_spans, piece.split(lengths, plan.dim), strict=True))
        chunks.sort(key=lambda span_and_chunk: span_and_chunk[0])
        return torch.cat([chunk for _, chunk in chunks], plan.dim)
    if plan.kind == "partial":
        return add_up(pieces)
    for rank, piece in enumerate(pieces[1:], 1):
        index = difference(pieces[0], piece, Tolerance()).worst
        if index is not None:
            raise ValueError(
                f"the replicas on {plan.axis.value} ranks 0 and {rank} differ: "
                f"element {list(index)} is {pieces[0][index].item()} and {piece[index].item()}"
            )
    return pieces[0].clone()


def add_up(terms: Iterable[Tensor]) -> Tensor:
    """Sums in float32 or wider and rounds once, as a reduction between ranks does."""
    terms = iter(terms)
    first = next(terms)
    if first.dtype is torch.bool:
        raise ValueError("a partial sum of bool tensors is unsupported")
    is_narrow_float = first.is_floating_point() and first.itemsize < 4
    total = first.to(torch.float32 if is_narrow_float else first.dtype, copy=True)
    for term in terms:
        total += term.to(total.dtype)
    return total.to(first.dtype)


def place_group(plan: UnshardPlan, shapes: list[tuple[int, ...]]) -> tuple[tuple[int, ...], list[list[Span]]]:
    """The shape that one group's pieces make, and the spans of `plan.dim` that each of them fills."""
    for shape in shapes:
        if len(shape) != plan.ndim:
            raise ValueError(f"the dims name {plan.ndim} dims, but a tensor has the shape {list(shape)}")
        if any(shape[dim] != shapes[0][dim] for dim in range(plan.ndim) if dim != plan.dim):
            raise ValueError(f"inconsistent sizes along {plan.axis.value}: shapes {list(shapes[0])} and {list(shape)}")
    if plan.dim is None:
        return shapes[0], [[] for _ in shapes]
    lengths = [shape[plan.dim] for shape in shapes]
    joined = (*shapes[0][: plan.dim], sum(lengths), *shapes[0][plan.dim + 1 :])
    if plan.kind == "zigzag":
        spans = _end_to_end(_zigzag_chunks(lengths))
        return joined, [[spans[rank], spans[-1 - rank]] for rank in range(len(shapes))]
    return joined, [[span] for span in _end_to_end(lengths)]


def _end_to_end(lengths: list[int]) -> list[Span]:
    return list(pairwise(accumulate(lengths, initial=0)))


def _zigzag_chunks(lengths: list[int]) -> list[int]:
    """The sizes of the 2n chunks. Uneven ones must be as `torch.tensor_split` or `torch.chunk` cuts them."""
    total = sum(lengths)
    count = 2 * len(lengths)
    size, remainder = divmod(total, count)
    balanced = [size + 1 if chunk < remainder else size for chunk in range(count)]
    for sizes in balanced, chunk_sizes(total, count):
        if [sizes[rank] + sizes[-1 - rank] for rank in range(len(lengths))] == lengths:
            return sizes
    raise ValueError(f"inconsistent sizes: pieces of lengths {lengths} are no zigzag of {count} chunks")
