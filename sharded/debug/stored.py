"""Our part of a dump's meta, under "sharded": exact spans and terms. docs/debugging.md describes the format."""

from typing import Any

from torch import Tensor

from sharded.debug.files import dense
from sharded.debug.pieces import Piece

FORMAT_VERSION = 1
KEY = "sharded"


def piece_state(piece: Piece) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "shape": list(piece.shape),
        "spans": piece.spans and [[list(span) for span in spans] for spans in piece.spans],
        "group": list(piece.group),
        "term": piece.term,
        "terms": piece.terms,
        "addend": piece.addend and piece_state(piece.addend) | {"value": piece.addend.value},
    }


def piece_from(state: Any, rank: int, value: Tensor) -> Piece:
    try:
        if state["version"] != FORMAT_VERSION:
            raise ValueError(f"it has format version {state['version']!r}, which needs a newer torch-sharded")
        spans, addend = state["spans"], state["addend"]
        piece = Piece(
            rank,
            dense(value),
            tuple(state["shape"]),
            spans and [[tuple(span) for span in dim] for dim in spans],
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


def _is_sound(piece: Piece) -> bool:
    ends = [end for spans in piece.spans or () for span in spans for end in span]
    if not all(type(n) is int and n >= 0 for n in (*piece.shape, *piece.group, *ends, piece.term, piece.terms)):
        return False
    if piece.term >= piece.terms or (piece.addend and piece.addend.shape != piece.shape):
        return False
    return piece.spans is None or (
        len(piece.spans) == len(piece.shape)
        and all(len(s) == 2 and s[0] <= s[1] <= n for dim, n in zip(piece.spans, piece.shape, strict=True) for s in dim)
        and [sum(stop - start for start, stop in spans) for spans in piece.spans] == list(piece.value.shape)
    )
