"""SGLang's way to describe a piece: `dims` text, and the rank's place on each axis."""

from collections.abc import Sequence
from typing import Any

from sharded.debug.dims import Dims, ParallelAxis, parse_dims
from sharded.debug.pieces import Piece
from sharded.debug.unshard import AxisInfo, UnshardPlan, compute_unshard_plan, place_group
from sharded.layout import Layout, Span

Info = dict[ParallelAxis, AxisInfo]

_INFO_KEYS = "sglang_parallel_info", "megatron_parallel_info"
_OVERLAID_AXES = ParallelAxis.SP, ParallelAxis.EP  # these are laid over the ranks of the other axes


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
    for axis in ParallelAxis:
        prefix = "moe_ep" if axis is ParallelAxis.EP and "ep_size" not in info else axis.value
        if info.get(f"{prefix}_size") not in (None, 1):
            axes[axis] = AxisInfo(info.get(f"{prefix}_rank"), info[f"{prefix}_size"])  # type: ignore[arg-type]
    return axes


def stage_of(meta: dict[str, Any]) -> int:
    """The pipeline stage that wrote a file."""
    stage = _parallel_info(meta).get("pp_rank")
    return stage if isinstance(stage, int) else 0


def place(pieces: Sequence[Piece], metas: Sequence[dict[str, Any]]) -> list[Piece]:
    """Gives whole pieces the spans and terms that their metas imply. Each pipeline stage holds a replica."""
    placed = []
    for stage in sorted(set(map(stage_of, metas))):
        in_stage = [index for index, meta in enumerate(metas) if stage_of(meta) == stage]
        ranks = tuple(pieces[index].rank for index in in_stage)
        stage_pieces = [pieces[index]._replace(group=ranks) for index in in_stage]
        placed += _place_stage(stage_pieces, [metas[index] for index in in_stage])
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
        if other is None or other != dims or other.replicated != dims.replicated:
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
    # Follows the unshard plans without moving any values. Each tensor is the list of the pieces that would make it.
    tensors = [[piece] for piece in pieces]
    for plan in compute_unshard_plan(dims, _without_aliases(infos, dims)):
        tensors = [_join(plan, [tensors[index] for index in group]) for group in plan.groups]
    return sorted(tensors[0], key=lambda piece: piece.rank)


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


def _without_aliases(infos: list[Info], dims: Dims) -> list[Info]:
    """Drops an axis that splits nothing and only renumbers the ranks: Megatron's sp ranks are its tp ranks."""
    splitting = {axis for spec in dims for axis in spec.axes}
    candidates = list(_OVERLAID_AXES)
    if splitting.intersection(_OVERLAID_AXES):
        candidates.append(ParallelAxis.TP)
    for axis in candidates:
        if axis in splitting:
            continue
        without_axis = [{other: place for other, place in info.items() if other is not axis} for info in infos]
        places = {info.get(axis) for info in infos}
        is_complete = all(place is not None and place.axis_size == len(places) for place in places)
        if is_complete and _are_distinct(without_axis):
            infos = without_axis
    return infos


def _are_distinct(infos: list[Info]) -> bool:
    return len({tuple(info.items()) for info in infos}) == len(infos)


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
