"""Checksums of a module's weights. All ranks add to a pending sum, so only its weights can show which one is at fault.

A weight gets a checksum for each index along a dim, which is the same however that dim is split.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from sharded.debug.pieces import Piece

Checksums = Mapping[str, Any]  # by the weight's name

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _WeightDim(NamedTuple):
    """Two runs' checksums can be compared only where all of this is equal."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    dim: int


def checksums_of(piece: Piece) -> dict[str, Any]:
    """Takes wrapping sums of a weight's bits, which don't depend on the order of adding.

    A dim gets checksums only if the piece holds all of every other dim.
    """
    value = piece.value
    by_dim = {}
    if value.itemsize in _INTEGERS and piece.spans and not piece.is_sum:
        bits = value.view(_INTEGERS[value.itemsize])
        for dim, spans in enumerate(piece.spans):
            others = [other for other in range(value.ndim) if other != dim]
            if all(value.shape[other] == piece.shape[other] for other in others):
                sums = bits.sum(others, dtype=bits.dtype) if others else bits.clone()
                by_dim[dim] = {"spans": [list(span) for span in spans], "sums": sums.cpu()}
    return {"dtype": str(value.dtype), "shape": list(piece.shape), "dims": by_dim}


def differing(baseline: Mapping[int, Checksums], target: Mapping[int, Checksums]) -> dict[str, list[int]]:
    """The weights that are known to differ from the baseline's, each with the target's ranks on which it does."""
    expected: dict[_WeightDim, dict[int, int]] = {}
    for checksums in baseline.values():
        for key, sums in _by_index(checksums).items():
            expected[key] = sums | expected.get(key, {})  # of replicas, the first counts
    found: dict[str, set[int]] = {}
    for rank, checksums in target.items():
        for key, sums in _by_index(checksums).items():
            known = expected.get(key, {})
            if any(sums[index] != known[index] for index in sums.keys() & known.keys()):
                found.setdefault(key.name, set()).add(rank)
    return {name: sorted(ranks) for name, ranks in found.items()}


def _by_index(checksums: Checksums) -> dict[_WeightDim, dict[int, int]]:
    """For each dim of each weight, maps an index of the whole weight to its checksum."""
    by_index = {}
    try:
        for name, weight in checksums.items():
            for dim, stored in weight["dims"].items():
                key = _WeightDim(str(name), weight["dtype"], tuple(weight["shape"]), dim)
                indices = (index for span in stored["spans"] for index in range(*span))
                by_index[key] = dict(zip(indices, stored["sums"].tolist(), strict=True))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError("the checksums of its weights are damaged") from None
    return by_index
