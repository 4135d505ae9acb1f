"""Our part of a dump's meta, under "sharded": exact spans and terms. docs/contributing.md has the format."""

from typing import Any

from torch import Tensor

from sharded.debug.files import dense
from sharded.debug.pieces import Piece, Spans

FORMAT_VERSION = 1
KEY = "sharded"


def piece_state(piece: Piece) -> dict[str, Any]:
    """Everything about `piece` but its rank and its value, as data that `weights_only` loads."""
    spans = None
    if piece.spans is not None:
        spans = [[list(span) for span in dim_spans] for dim_spans in piece.spans]
    addend = None
    if piece.addend is not None:
        addend = piece_state(piece.addend) | {"value": piece.addend.value}
    return {
        "version": FORMAT_VERSION,
        "shape": list(piece.shape),
        "spans": spans,
        "group": list(piece.group),
        "term": piece.term,
        "terms": piece.terms,
        "addend": addend,
    }


def piece_from(state: Any, rank: int, value: Tensor) -> Piece:
    """Undoes `piece_state`. The state comes from a file, so anything may be wrong with it."""
    try:
        if state["version"] != FORMAT_VERSION:
            raise ValueError(f"it has format version {state['version']!r}, which needs a newer torch-sharded")
        spans = state["spans"]
        if spans:
            spans = [[tuple(span) for span in dim_spans] for dim_spans in spans]
        addend = state["addend"]
        piece = Piece(
            rank,
            dense(value),
            tuple(state["shape"]),
            spans,
            tuple(state["group"]),
            state["term"],
            state["terms"],
            piece_from(addend, rank, addend["value"]) if addend else None,
        )
        if _is_sound(piece):
            return piece
    except (AttributeError, IndexError, KeyError, TypeError):
        pass
    raise ValueError("its layout is damaged, or doesn't fit its value")


def _is_count(number: Any) -> bool:
    return type(number) is int and number >= 0


def _is_sound(piece: Piece) -> bool:
    if not all(map(_is_count, (*piece.shape, *piece.group, piece.term, piece.terms))):
        return False
    if piece.term >= piece.terms:
        return False
    if piece.addend is not None and piece.addend.shape != piece.shape:
        return False
    return piece.spans is None or _spans_fit(piece.spans, piece.shape, piece.value.shape)


def _spans_fit(spans: Spans, whole_shape: tuple[int, ...], value_shape: tuple[int, ...]) -> bool:
    """Whether the spans lie inside the whole tensor, and add up to the value's shape."""
    if len(spans) != len(whole_shape):
        return False
    lengths = []
    for dim_spans, size in zip(spans, whole_shape, strict=True):
        for span in dim_spans:
            if len(span) != 2 or not all(map(_is_count, span)) or not span[0] <= span[1] <= size:
                return False
        lengths.append(sum(stop - start for start, stop in dim_spans))
    return lengths == list(value_shape)
