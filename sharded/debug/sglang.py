"""SGLang's way to describe a piece: `dims` text, and the rank's place on each axis."""

from collections.abc import Sequence
from typing import Any

from sharded.debug.dims import Dims, ParallelAxis, parse_dims
from sharded.debug.pieces import Piece
from sharded.debug.unshard import AxisInfo, compute_unshard_plan, place_group
from sharded.layout import Layout, Span

Info = dict[ParallelAxis, AxisInfo]

_INFO_KEYS = "sglang_parallel_info", "megatron_parallel_info"
_SHARE_RANKS = ParallelAxis.SP, ParallelAxis.EP  # these are laid over the ranks of the other axes


def _parallel_info(meta: dict[str, Any]) -> dict[str, Any]:
    """A dumper that can import both frameworks writes both keys, and only error flags under the idle one."""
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
    stage = _parallel_info(meta).get("pp_rank")
    return stage if isinstance(stage, int) else 0


def place(pieces: Sequence[Piece], metas: Sequence[dict[str, Any]]) -> list[Piece]:
    """Gives whole pieces the spans and terms that their metas imply. Each pipeline stage holds a replica."""
    placed = []
    for stage in sorted(set(map(stage_of, metas))):
        own = [index for index, meta in enumerate(metas) if stage_of(meta) == stage]
        group = tuple(pieces[index].rank for index in own)
        placed += _place([pieces[index]._replace(group=group) for index in own], [metas[index] for index in own])
    return placed


def _place(pieces: list[Piece], metas: list[dict[str, Any]]) -> list[Piece]:
    """Without dims, the pieces stay replicas."""
    texts = [meta.get("dims") or None for meta in metas]
    if all(text is None for text in texts):
        return pieces
    dims = parse_dims(texts[0] or "")
    for text in texts:
        if text != texts[0] and (not text or (other := parse_dims(text)) != dims or vars(other) != vars(dims)):
            raise ValueError(f"the ranks disagree on the dims: {texts[0]!r} and {text!r}")
    if any(piece.value.ndim != len(dims) for piece in pieces):
        raise ValueError(f"dims {texts[0]!r} don't fit the shapes {[list(piece.shape) for piece in pieces]}")
    infos = [_axes(_parallel_info(meta)) for meta in metas]
    if not any(infos) and not any(spec.axes for spec in dims):
        return pieces
    joined = [[piece] for piece in pieces]
    for plan in compute_unshard_plan(dims, _without_aliases(infos, dims)):
        parts, joined = joined, []
        for group in plan.groups:
            shape, spans = place_group(plan, [parts[index][0].shape for index in group])
            joined.append([])
            for position, index in enumerate(group):
                for piece in parts[index]:
                    if plan.kind == "partial":
                        piece = piece._replace(term=piece.term * len(group) + position, terms=piece.terms * len(group))
                    elif plan.dim is not None and piece.spans:
                        piece.spans[plan.dim] = _within(piece.spans[plan.dim], spans[position])
                    joined[-1].append(piece._replace(shape=shape))
    return sorted(joined[0], key=lambda piece: piece.rank)


def _within(inner: list[Span], outer: list[Span]) -> list[Span]:
    """Where `inner` lies in the whole, if it counts along the spans `outer` laid end to end."""
    spans = []
    for start, stop in inner:
        for low, high in outer:
            if max(start, 0) < min(stop, high - low):
                spans.append((low + max(start, 0), min(low + stop, high)))
            start, stop = start - (high - low), stop - (high - low)
    return spans


def _without_aliases(infos: list[Info], dims: Dims) -> list[Info]:
    """Drops an axis that splits nothing and only renumbers the ranks: Megatron's sp ranks are its tp ranks."""
    splitting = {axis for spec in dims for axis in spec.axes}
    for axis in (*_SHARE_RANKS, ParallelAxis.TP):
        if axis in splitting or (axis not in _SHARE_RANKS and not splitting.intersection(_SHARE_RANKS)):
            continue
        rest = [{other: at for other, at in info.items() if other is not axis} for info in infos]
        places = {info.get(axis) for info in infos}
        complete = all(at and at.axis_size == len(places) for at in places)
        if complete and len({tuple(info.items()) for info in rest}) == len(infos):
            infos = rest
    return infos


def describe(layout: Layout, rank: int) -> dict[str, Any]:
    """The meta that lets SGLang's own tools join a tensor, if its words suffice. Axes are named as they come."""
    grid, spare = layout.grid, layout.replica_axes
    if len(layout.split_dims) + bool(layout.pending) + bool(spare) > len(ParallelAxis):
        return {}
    if layout.owner is not None or (layout.pending and not layout.shape):
        return {}
    names, info = (axis.value for axis in ParallelAxis), {}

    def name(axes: tuple[int, ...], order: list[int] | None = None) -> str:
        axis, position = next(names), grid.position(rank, axes)
        info[f"{axis}_rank"] = order.index(position) if order else position
        info[f"{axis}_size"] = grid.extent(axes)
        return axis

    words = [[name(split.axes, split.order)] if split else [] for split in layout.splits]
    if layout.pending:
        words[-1].append(f"{name(layout.pending)}:partial")
    text = [f"d{dim}[{','.join(axes)}]" if axes else f"d{dim}" for dim, axes in enumerate(words)]
    text += [f"# {name(spare)}:replicated"] if spare else []
    return {"dims": " ".join(text), _INFO_KEYS[0]: info}
