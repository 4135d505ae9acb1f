"""SGLang's way to describe a piece: `dims` text, and the rank's place on each axis."""

from collections.abc import Sequence
from typing import Any

from sharded.debug.dims import AXES, Axis, Dims, ParallelAxis, parse_dims
from sharded.debug.pieces import Piece
from sharded.debug.unshard import (
    AxisInfo,
    MissingRank,
    UnshardPlan,
    axis_sizes,
    check_grid,
    place_group,
    plans_for,
    unmentioned,
)
from sharded.layout import Layout, Span

Info = dict[Axis, AxisInfo]

_INFO_KEYS = "sglang_parallel_info", "megatron_parallel_info"
# What an axis means in a dump that doesn't report it.
_STAND_INS = {"ep": "moe_ep", "moe_ep": "ep", "attn_tp": "tp", "moe_tp": "tp"}


def _parallel_info(meta: dict[str, Any]) -> dict[str, Any]:
    """The ranks and sizes that SGLang or Megatron reported.

    A dumper that can import both frameworks writes both keys, and only error flags under the idle one.
    """
    infos = [meta[key] for key in _INFO_KEYS if isinstance(meta.get(key), dict)]
    infos = [info for info in infos if any(str(key).endswith("_rank") for key in info)]
    if len(infos) > 1 and _axes(infos[0]) != _axes(infos[1]):
        raise ValueError(f"its {' and '.join(_INFO_KEYS)} disagree")
    return infos[0] if infos else {}


def _axes(info: dict[str, Any]) -> Info:
    axes = {}
    for name, axis in AXES.items():
        prefix = name if f"{name}_size" in info else _STAND_INS.get(name, name)
        if info.get(f"{prefix}_size") not in (None, 1):
            axes[axis] = AxisInfo(info.get(f"{prefix}_rank"), info[f"{prefix}_size"])  # type: ignore[arg-type]
    return axes


def stage_of(meta: dict[str, Any]) -> int:
    """The pipeline stage that wrote a file."""
    stage = _parallel_info(meta).get("pp_rank")
    return stage if isinstance(stage, int) else 0


def topology_of(meta: dict[str, Any]) -> dict[str, Any]:
    """The size of each axis that has several ranks, the pipeline's too."""
    sizes = _parallel_info(meta).items()
    return {key: size for key, size in sizes if str(key).endswith("_size") and size not in (None, 1)}


def place(pieces: Sequence[Piece], metas: Sequence[dict[str, Any]]) -> list[Piece]:
    """Gives whole pieces the spans and terms that their metas imply. Each pipeline stage holds a replica."""
    placed = []
    for stage in sorted(set(map(stage_of, metas))):
        in_stage = [index for index, meta in enumerate(metas) if stage_of(meta) == stage]
        stage_pieces = _place_stage([pieces[index] for index in in_stage], [metas[index] for index in in_stage])
        ranks = tuple(piece.rank for piece in stage_pieces)
        placed += [piece._replace(group=ranks) for piece in stage_pieces]
    return placed


def _agreed_dims(metas: list[dict[str, Any]]) -> Dims | None:
    """The dims that all ranks give, however they spell them, or None if no rank gives any."""
    texts = [meta["dims"] if meta.get("dims") else None for meta in metas]
    if all(text is None for text in texts):
        return None
    dims = parse_dims("" if texts[0] is None else texts[0])
    for text in texts:
        if text == texts[0]:
            continue
        other = None if text is None else parse_dims(text)
        if other is None or other != dims or vars(other) != vars(dims):
            raise ValueError(f"the ranks disagree on the dims: {texts[0]!r} and {text!r}")
    return dims


def _place_stage(pieces: list[Piece], metas: list[dict[str, Any]]) -> list[Piece]:
    """Places the pieces of one pipeline stage. Without dims, they stay replicas."""
    dims = _agreed_dims(metas)
    if dims is None:
        return pieces
    if any(piece.value.ndim != len(dims) for piece in pieces):
        raise ValueError(f"dims {metas[0]['dims']!r} don't fit the shapes {[list(piece.shape) for piece in pieces]}")
    infos = [_axes(_parallel_info(meta)) for meta in metas]
    if not any(infos) and not any(spec.axes for spec in dims):
        return pieces
    splitting = [axis for spec in dims for axis in spec.axes]
    mentioned = [*splitting, *dims.replicated]
    ranks = list(zip(pieces, infos, strict=True))
    if dims.data_axis not in mentioned and (busy := _without_idle(ranks, dims.data_axis)):
        ranks = busy
        mentioned.append(dims.data_axis)
    _check_all_ranks(infos, mentioned)

    # Axes overlap, as attn_tp and tp do. So the splitting ones alone place a piece, and those in one place are copies.
    copies: dict[tuple, list[Piece]] = {}
    for piece, info in ranks:
        copies.setdefault(_place_along(info, splitting), []).append(piece)
    plans = plans_for(list(dims), [dict(place) for place in copies])
    _check_mentioned(infos, mentioned)

    # Follows the unshard plans without moving any values. Each tensor is the list of the pieces that would make it.
    tensors = list(copies.values())
    for first, *others in tensors:
        if other := next((piece for piece in others if piece.shape != first.shape), None):
            raise ValueError(
                f"inconsistent sizes: the dims make ranks {first.rank} and {other.rank} replicas, "
                f"but they have {list(first.shape)} and {list(other.shape)}"
            )
    for plan in plans:
        tensors = [_join(plan, [tensors[index] for index in group]) for group in plan.groups]
    if len(set(map(len, copies.values()))) > 1:
        fewest = min(copies, key=lambda place: len(copies[place]))
        where = ", ".join(f"{axis.value} rank {rank}" for axis, (rank, _) in fewest)
        raise MissingRank(f"a replica of {where} is missing")
    return sorted(tensors[0], key=lambda piece: piece.rank)


def _place_along(info: Info, axes: list[Axis]) -> tuple[tuple[Axis, AxisInfo], ...]:
    return tuple((axis, info[axis]) for axis in axes if axis in info)


def _check_all_ranks(infos: list[Info], axes: list[Axis]) -> None:
    for axis, size in axis_sizes(infos).items():
        if axis in axes:
            check_grid(list({(info[axis].axis_rank,) for info in infos}), {axis: size})


def _without_idle(ranks: list[tuple[Piece, Info]], axis: Axis) -> list[tuple[Piece, Info]]:
    """The ranks of the only data-parallel group that got a request, if there is one. The others dump empty tensors."""
    busy = {info.get(axis) for piece, info in ranks if piece.value.numel()} or {ranks[0][1].get(axis)}
    return [(piece, info) for piece, info in ranks if info.get(axis) in busy] if len(busy) == 1 else []


def _check_mentioned(infos: list[Info], mentioned: list[Axis]) -> None:
    """Raises unless the axes that the dims leave out only renumber the ranks, as Megatron's sp does those of tp."""
    places = {_place_along(info, mentioned) for info in infos}
    for axis, size in axis_sizes(infos).items():
        is_implied = len({_place_along(info, [*mentioned, axis]) for info in infos}) == len(places)
        lacks_ranks = isinstance(axis, ParallelAxis) and len({info[axis] for info in infos}) < size
        if axis not in mentioned and (lacks_ranks or not is_implied):
            raise unmentioned(axis, size)
    if len(places) < len(infos):
        raise ValueError("duplicate rank: two files give the same rank on every axis")


def _join(plan: UnshardPlan, tensors: list[list[Piece]]) -> list[Piece]:
    """The pieces of `tensors`, placed in the one tensor that `plan` would make of them."""
    shape, spans = place_group(plan, [pieces[0].shape for pieces in tensors])
    joined = []
    for axis_rank, pieces in enumerate(tensors):
        for piece in pieces:
            if plan.kind == "partial":
                piece = piece._replace(term=piece.term * len(tensors) + axis_rank, terms=piece.terms * len(tensors))
            elif plan.dim is not None and piece.spans:
                piece.spans[plan.dim] = _within(piece.spans[plan.dim], spans[axis_rank])
            joined.append(piece._replace(shape=shape))
    return joined


def _within(inner: list[Span], outer: list[Span]) -> list[Span]:
    """Where `inner` lies in the whole, if it counts along the spans `outer` laid end to end.

    For example, [(1, 3)] within [(0, 2), (6, 8)] is [(1, 2), (6, 7)].
    """
    spans = []
    for inner_start, inner_stop in inner:
        offset = 0  # the length of the outer spans so far
        for outer_start, outer_stop in outer:
            length = outer_stop - outer_start
            start = max(inner_start - offset, 0)
            stop = min(inner_stop - offset, length)
            if start < stop:
                spans.append((outer_start + start, outer_start + stop))
            offset += length
    return spans


def describe(layout: Layout, rank: int) -> dict[str, Any]:
    """The meta that lets SGLang's own tools join a tensor, or nothing if its words can't describe the layout."""
    grid = layout.grid
    names_needed = len(layout.split_dims)
    if layout.pending:
        names_needed += 1
    if layout.replica_axes:
        names_needed += 1
    if names_needed > len(ParallelAxis):
        return {}
    if layout.owner is not None or (layout.pending and not layout.shape):
        return {}
    unused_names = (axis.value for axis in ParallelAxis)
    info = {}

    def name_axes(axes: tuple[int, ...], order: list[int] | None = None) -> str:
        """Gives these axes of the grid the next of SGLang's names, and notes this rank's place along them."""
        name = next(unused_names)
        position = grid.position(rank, axes)
        info[f"{name}_rank"] = order.index(position) if order else position
        info[f"{name}_size"] = grid.extent(axes)
        return name

    names_by_dim = [[name_axes(split.axes, split.order)] if split else [] for split in layout.splits]
    if layout.pending:
        names_by_dim[-1].append(f"{name_axes(layout.pending)}:partial")
    words = [f"d{dim}[{','.join(names)}]" if names else f"d{dim}" for dim, names in enumerate(names_by_dim)]
    if layout.replica_axes:
        words.append(f"# {name_axes(layout.replica_axes)}:replicated")
    return {"dims": " ".join(words), _INFO_KEYS[0]: info}
