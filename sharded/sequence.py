"""The sequence-parallel norm: reduce-scatter over tokens, add the residual and normalise, all-gather."""

from functools import lru_cache

from torch import Tensor

from sharded.comm import Group
from sharded.kernels.norm import Norm, add_norm
from sharded.layout import Layout, Split, chunk_sizes
from sharded.reshard import reshard

# With fewer tokens, one all-reduce beats two collectives. Not scaled by the world size, since result types follow it.
MIN_TOKENS = 16


@lru_cache(maxsize=1024)
def token_layout(pending: Layout, normalized_dims: int = 1, min_tokens: int = MIN_TOKENS) -> Layout:
    """Where a pending sum goes to be normalised: split by token, or with few tokens left whole.

    Tokens are dim 0 of [tokens, hidden], and dim 1 of [batch, tokens, ..., hidden].
    """
    dim = min(1, len(pending.shape) - normalized_dims - 1)
    if dim < 0 or pending.shape[dim] < min_tokens or pending.splits[dim]:
        return pending.summed()
    ranks = pending.mesh.size
    split = Split.from_sizes(pending.pending, ranks, range(ranks), chunk_sizes(pending.shape[dim], ranks))
    return pending.summed().with_split(dim, split)


def sequence_norm(
    group: Group, x: Tensor, source: Layout, rows: Layout, residual: Tensor | None, norm: Norm, gather: bool, op: str
) -> tuple[Tensor, Tensor]:
    """Returns (normed, x + residual), where `x` lies as `source` says.

    `rows` keeps the normalised dims whole. The residual and both results lie so, but `gather` makes `normed` whole.
    """
    if source.pending:
        dim, spans = (rows.split_dims[0], rows.spans(rows.split_dims[0])) if rows.split_dims else (0, ())
        return group.reduce_add_norm(x, dim, spans, residual, norm, gather, op)
    normed, total = add_norm(reshard(group, x, source, rows, op), residual, norm)
    return reshard(group, normed, rows, rows.whole(), op) if gather else normed, total
