"""One rank's part of attention, where it has only some of the queries or only some of the keys."""

import math
from collections.abc import Iterator
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sharded.kernels.norm import statistics_dtype

_QUERIES_IN_A_BLOCK = 1024  # a block computes its masked corner too
_ELEMENTS_IN_A_BLOCK = 1 << 22  # of scores, or of widened keys


def causal_from(first: int, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Causal attention for a run of queries that starts at position `first`."""
    end, keys = first + query.shape[-2], key.shape[-2]
    if not first and end <= keys:  # flash attention takes `is_causal` only for as many keys as queries
        return F.scaled_dot_product_attention(query, key[..., :end, :], value[..., :end, :], is_causal=True, **options)
    masked_end = min(max(keys, first), end)  # later queries see every key
    edges = sorted({*range(first, masked_end, _QUERIES_IN_A_BLOCK), masked_end, end})
    results = []
    for (start, stop), rows in zip(pairwise(edges), query.split([b - a for a, b in pairwise(edges)], -2), strict=True):
        attend = _up_to_last_key if start < masked_end else F.scaled_dot_product_attention
        results.append(attend(rows, key[..., :stop, :], value[..., :stop, :], **options))
    return torch.cat(results, -2)


def _up_to_last_key(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """The last query sees all keys, and each one before it sees one fewer. No mask of that size is stored."""
    rows, keys = query.shape[-2], key.shape[-2]
    if not query.is_cpu:
        from torch.nn.attention.bias import causal_lower_right  # it imports Dynamo

        return F.scaled_dot_product_attention(query, key, value, causal_lower_right(rows, keys), **options)
    # On the CPU torch would store that mask. With the queries reversed, its rows are windows on one line.
    mask = F.pad(query.new_zeros(keys), (0, rows - 1), value=-math.inf).unfold(0, keys, 1)
    return F.scaled_dot_product_attention(query.flip(-2), key, value, mask, **options).flip(-2)


def scale_for(query: Tensor, scale: float | None) -> float:
    return max(query.shape[-1], 1) ** -0.5 if scale is None else scale


def partial_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal_offset: int | None, scale: float | None
) -> Tensor:
    """What these keys add to each query's result. Query i sees key j only if `j <= i + causal_offset`.

    A row holds the weighted sum of the values, the sum of the weights, and the score that has weight 1. One log-sum-exp
    in place of the last two would lose the sum where a mask has made all scores hugely negative.
    """
    scaled = query.to(statistics_dtype(query.dtype)) * scale_for(query, scale)
    elements_a_key = max(math.prod(query.shape[:-1]), math.prod(key.shape[:-2]) * key.shape[-1], 1)
    size = max(_ELEMENTS_IN_A_BLOCK // elements_a_key, 64)
    attend: Any = _attend_to_block
    if key.shape[-2] > size and torch.is_grad_enabled():  # or the backward pass would keep every block's scores
        attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)

    def blocks() -> Iterator[Tensor]:
        for at, (keys, values) in enumerate(zip(key.split(size, -2), value.split(size, -2), strict=True)):
            start = at * size
            own_mask = mask if mask is None or mask.shape[-1:] in ((), (1,)) else mask[..., start : start + size]
            yield attend(scaled, keys, values, own_mask, None if causal_offset is None else causal_offset - start)

    return reduce(merge, blocks())


def _attend_to_block(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, offset: int | None) -> Tensor:
    scores = _product_by_kv_head(query, key.to(query.dtype).mT)
    if offset is not None:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril(offset)
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf) if mask.dtype is torch.bool else scores + mask
    peak = F.pad(scores.detach(), (0, 1), value=-math.inf) if not key.shape[-2] else scores.detach()
    peak = peak.amax(-1, keepdim=True)
    weights = _relative_to(peak, scores)
    weighted = _product_by_kv_head(weights, value.to(query.dtype))
    statistics = (each.expand(*weighted.shape[:-1], 1) for each in (weights.sum(-1, keepdim=True), peak))
    return torch.cat([weighted, *statistics], -1)


def _product_by_kv_head(rows: Tensor, matrix: Tensor) -> Tensor:
    """The heads of a KV group become rows of one product, so that no key or value is repeated."""
    if min(rows.ndim, matrix.ndim) < 3 or not 0 < matrix.shape[-3] < rows.shape[-3]:
        return rows @ matrix
    grouped = rows.unflatten(-3, (matrix.shape[-3], rows.shape[-3] // matrix.shape[-3]))
    return (grouped.flatten(-3, -2) @ matrix).unflatten(-2, grouped.shape[-3:-1]).flatten(-4, -3)


def _relative_to(peak: Tensor, scores: Tensor) -> Tensor:
    return (scores - peak.clamp(min=torch.finfo(peak.dtype).min)).exp()  # -inf minus -inf would be NaN


def merge(first: Tensor, second: Tensor) -> Tensor:
    """Of two results of `partial_attention` on different keys."""
    peak = torch.maximum(first[..., -1:], second[..., -1:]).detach()
    terms = [each[..., :-1] * _relative_to(peak, each[..., -1:].detach()) for each in (first, second)]
    return torch.cat([terms[0] + terms[1], peak], -1)


def finish(merged: Tensor) -> Tensor:
    """A query that sees no key gets zeros, as in torch."""
    total = merged[..., -2:-1]
    return merged[..., :-2] / total.masked_fill(total == 0, 1)
