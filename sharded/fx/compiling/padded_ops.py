"""The ops that move a model's tokens, in a form that decides at each call whether there are enough to split them.

A rank's tokens come in a tensor of the whole shape. They fill its front, and the rest is never read as a result. So a
graph has the same shapes on every rank and at every length, and no guard makes a rank compile again. With fewer tokens
than `MIN_TOKENS`, every rank has all of them, as in eager mode.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sharded.comm.sequence import MIN_TOKENS, token_dim
from sharded.fx import ops
from sharded.fx.library import define, group_named
from sharded.kernels.norm import Norm
from sharded.ops.norm import default_eps


def _padded(rows: Tensor, shape: Sequence[int]) -> Tensor:
    whole = rows.new_empty(shape)
    whole.view(-1)[: rows.numel()] = rows.reshape(-1)
    return whole


def _unpadded(padded: Tensor, dim: int, group_name: str) -> Tensor:
    shape = ops.piece_shape(padded.shape, dim, group_name)
    return padded.reshape(-1)[: math.prod(shape)].view(shape)


def _scatter(x: Tensor, dim: int, group_name: str) -> Tensor:
    if x.shape[dim] < MIN_TOKENS:
        return group_named(group_name).reduce(x, "all_reduce").detach()
    return _padded(ops.reduce_scatter(x, dim, group_name), x.shape)


def _slice(x: Tensor, dim: int, size: int, group_name: str) -> Tensor:
    if size < MIN_TOKENS:
        return x.new_empty(x.shape).copy_(x)
    return _padded(ops.slice_tokens(x, dim, size, group_name), x.shape)


def _gather(x: Tensor, dim: int, size: int, group_name: str) -> Tensor:
    if size < MIN_TOKENS:
        return x.new_empty(x.shape).copy_(x)
    return ops.gather_tokens(_unpadded(x, dim, group_name), dim, size, group_name)


def _sum_and_norm(x: Tensor, residual: Tensor | None, *others: Any) -> tuple[Tensor, Tensor]:
    weight, bias, eps, centered, dims, gather, group_name, *offset = others  # torch leaves a default value out
    shape = x.shape
    dim = token_dim(len(shape), dims)
    if shape[dim] >= MIN_TOKENS:
        normed, total = ops.sum_and_norm(x, None if residual is None else _unpadded(residual, dim, group_name), *others)
        return normed if gather else _padded(normed, shape), _padded(total, shape)
    # Tracing has validated the norm.
    norm = Norm(centered, shape[-dims:], weight, bias, default_eps(x.dtype) if eps is None else eps, *offset)
    return group_named(group_name).reduce_add_norm(
        x, 0, (), residual, norm, False, "layer_norm" if centered else "rms_norm"
    )


def _like(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


# What stands for each op of the graph pass.
PADDED = {
    ops.reduce_scatter: define("_padded_scatter", ops.SCATTER, _scatter, _like, keeps_order=True),
    ops.slice_tokens: define("_padded_slice", ops.PIECES, _slice, _like),
    ops.gather_tokens: define("_padded_gather", ops.PIECES, _gather, _like, keeps_order=True),
    ops.reduce_scatter_norm: define(
        "_sum_and_norm", ops.SUM_AND_NORM, _sum_and_norm, lambda x, *others: (_like(x), _like(x)), keeps_order=True
    ),
}
