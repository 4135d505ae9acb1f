"""The sequence-parallel norm: reduce-scatter over tokens, add the residual and normalise, all-gather."""

from functools import lru_cache

from torch import Tensor

from sharded.comm import Group, subgroup_of
from sharded.comm.reshard import reshard
from sharded.kernels.norm import Norm, add_norm
from sharded.layout import Layout, Span, refined
from sharded.layout.moves import is_local
from sharded.layout.planner import find_moves

# With fewer tokens, one all-reduce beats two collectives. Not scaled by the world size, since result types follow it.
MIN_TOKENS = 16


def token_dim(ndim: int, normalized_dims: int) -> int:
    """Tokens are dim 0 of [tokens, hidden], and dim 1 of [batch, tokens, ..., hidden]."""
    return min(1, ndim - normalized_dims - 1)


@lru_cache(maxsize=1024)
def token_layout(pending: Layout, normalized_dims: int = 1, min_tokens: int = MIN_TOKENS) -> Layout:
    """Where a pending sum goes to be normalised: split by token, or with few tokens left whole."""
    dim = token_dim(len(pending.shape), normalized_dims)
    if dim < 0 or pending.shape[dim] < min_tokens:
        return pending.summed()
    return pending.summed().with_split(
        dim, refined(pending.grid, pending.splits[dim], pending.shape[dim], pending.pending)
    )


def rows_layout(x: Layout, residual: Layout | None, normalized_dims: int = 1, min_tokens: int = MIN_TOKENS) -> Layout:
    """Where `x + residual` goes: as the residual lies, unless that leaves the axes of x's pending sum unused."""
    own = token_layout(x, normalized_dims, min_tokens) if x.pending else x
    if residual is None or not residual.split_dims:
        return own
    unused = residual.grid == x.grid and set(x.pending) <= set(residual.replica_axes)
    return own if x.pending and unused and is_local(residual, own) else residual.summed()


@lru_cache(maxsize=1024)
def _one_reduction(group: Group, source: Layout, rows: Layout) -> tuple[Group, int, tuple[Span, ...]] | None:
    """The group, dim and spans, if one collective takes `source` to `rows`."""
    first, *more = find_moves(source, rows)
    if more:
        return None
    subgroup = subgroup_of(group, first.source.grid, first.axes)
    spans = subgroup.spans(first.target, first.dim) if first.kind == "reduce_scatter" else ()
    return subgroup.group, first.dim, spans


def sequence_norm(
    group: Group, x: Tensor, source: Layout, rows: Layout, residual: Tensor | None, norm: Norm, gather: bool, op: str
) -> tuple[Tensor, Tensor]:
    """Returns (normed, x + residual), where `x` lies as `source` says.

    `rows` keeps the normalised dims whole. The residual and both results lie so, but `gather` makes `normed` whole.
    """
    if source.pending and (reduction := _one_reduction(group, source, rows)):
        peers, dim, spans = reduction
        normed, total = peers.reduce_add_norm(x, dim, spans, residual, norm, gather, op)
        if gather and source.split_dims:
            normed = reshard(group, normed, source.summed(), source.whole(), op)
        return normed, total
    normed, total = add_norm(reshard(group, x, source, rows, op), residual, norm)
    if gather:
        normed = reshard(group, normed, rows, rows.whole(), op)
    return normed, total
