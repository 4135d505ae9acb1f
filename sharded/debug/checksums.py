"""Checksums of a module's weights. All ranks add to a pending sum, so only its weights can show which one is at fault.

A weight gets a checksum for each index along a dim, which is the same however that dim is split.
"""

from collections.abc import Mapping
from typing import Any

import torch

from sharded.debug.pieces import Piece

Checksums = Mapping[str, Any]  # by the weight's name

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksums_of(piece: Piece) -> dict[str, Any]:
    """Wrapping sums of the bits, which don't depend on the order of adding."""
    value, sums = piece.value, {}
    if value.itemsize in _INTEGERS and piece.spans and not piece.is_sum:
        bits = value.view(_INTEGERS[value.itemsize])
        for dim, spans in enumerate(piece.spans):
            others = [other for other in range(value.ndim) if other != dim]
            if all(value.shape[other] == piece.shape[other] for other in others):
                total = bits.sum(others, dtype=bits.dtype) if others else bits.clone()
                sums[dim] = {"spans": [list(span) for span in spans], "sums": total.cpu()}
    return {"dtype": str(value.dtype), "shape": list(piece.shape), "dims": sums}


def differing(baseline: Mapping[int, Checksums], target: Mapping[int, Checksums]) -> dict[str, list[int]]:
    """The weights that are known to differ from the baseline's, each with the target's ranks on which it does."""
    expected: dict[tuple, dict[int, int]] = {}
    for checksums in baseline.values():
        for key, sums in _by_index(checksums).items():
            expected[key] = sums | expected.get(key, {})
    found: dict[str, set[int]] = {}
    for rank, checksums in target.items():
        for key, sums in _by_index(checksums).items():
            if sums | expected.get(key, {}) != expected.get(key, {}) | sums:  # they disagree where both are known
                found.setdefault(key[0], set()).add(rank)
    return {name: sorted(ranks) for name, ranks in found.items()}


def _by_index(checksums: Checksums) -> dict[tuple, dict[int, int]]:
    try:
        return {
            (str(name), weight["dtype"], tuple(weight["shape"]), dim): dict(
                zip((at for span in part["spans"] for at in range(*span)), part["sums"].tolist(), strict=True)
            )
            for name, weight in checksums.items()
            for dim, part in weight["dims"].items()
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError("the checksums of its weights are damaged") from None
