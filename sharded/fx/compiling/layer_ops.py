"""The ops that parallel layers become in a graph. Their operands are plain tensors, and their weights a rank's own."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from sharded.comm.reshard import reshard
from sharded.comm.transports.slots import resized
from sharded.fx.library import define, group_named
from sharded.kernels import autocast, packed, wide
from sharded.kernels import packed_linear as products
from sharded.kernels.linear import linear_of_all
from sharded.layout import Layout, Span, Split
from sharded.layout.grid import Grid
from sharded.ops.embedding import look_up as look_up_own_rows
from sharded.ops.norm import normalize, validated_norm
from sharded.tensor.form import contiguous_form
from sharded.tensor.sharded_tensor import local_as, wrap


def _fake_linear(x: Tensor, weights: list[Tensor], *others: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], sum(each.shape[0] for each in weights))


def flat_spans(split: Split) -> list[int]:
    """A split as an op's argument: a rank, a start and a stop for each span. A rank without any gets an empty one."""
    held = [spans or [(split.length, split.length)] for spans in split.held]
    return [number for rank, spans in enumerate(held) for span in spans for number in (rank, *span)]


def spans_of_rank(spans: Sequence[int], rank: int) -> list[Span]:
    triples = zip(spans[::3], spans[1::3], spans[2::3], strict=True)
    return [(start, stop) for holder, start, stop in triples if holder == rank]


@lru_cache(maxsize=1024)
def _layout(grid: Grid, ranks: int, shape: Sequence[int], dim: int, spans: tuple[int, ...]) -> Layout:
    held, length = [spans_of_rank(spans, rank) for rank in range(ranks)], max(spans[2::3])
    return Layout(grid, resized(shape, dim, length)).with_split(dim, Split.from_segments((0,), held, length))


def _join(local: Tensor, dim: int, spans: list[int], op: str, group_name: str) -> Tensor:
    """The whole tensor, from each rank's spans of `dim`."""
    group = group_named(group_name)
    layout = _layout(group.grid, group.size, local.shape, dim, tuple(spans))
    return reshard(group, local, layout, layout.whole(), op, copy=True).detach()


def _own_part(whole: Tensor, dim: int, spans: list[int], rank: int) -> Tensor:
    """A copy of one rank's spans of `dim`. The other ranks' spans are there for `parts.py`."""
    parts = [whole.narrow(dim, start, stop - start) for start, stop in spans_of_rank(spans, rank)]
    return torch.cat(parts, dim).contiguous()


def _norm_of_part(
    local: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    centered: bool,
    weight_offset: float,
    spans: list[int],
    group_name: str,
) -> Tensor:
    """This rank's spans of a norm over the last dim. Only statistics travel."""
    group = group_named(group_name)
    layout = _layout(group.grid, group.size, local.shape, local.ndim - 1, tuple(spans))
    x = wrap(local.detach().contiguous(), contiguous_form(group, layout))
    norm = validated_norm(x, centered, x.shape[-1:], weight, bias, eps)._replace(
        dtype=None, weight_offset=weight_offset
    )
    op = "layer_norm" if centered else "rms_norm"
    return local_as(normalize(op, x, norm), layout, group, op).detach()


norm_of_part = define(
    "_norm_of_part",
    "(Tensor local, Tensor? weight, Tensor? bias, float? eps, bool centered, float weight_offset, int[] spans, "
    "str group_name) -> Tensor",
    _norm_of_part,
    lambda local, *others: local.new_empty(local.shape),
    keeps_order=True,
)
own_part = define("_own_part", "(Tensor whole, int dim, int[] spans, int rank) -> Tensor", _own_part, _own_part)
linear = define(
    "_linear",
    "(Tensor x, Tensor[] weights, Tensor? bias) -> Tensor",
    linear_of_all,
    _fake_linear,
)
wide_linear = define(
    "_wide_linear",
    "(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    lambda x, weight, bias: wide.wide_linear(x, weight, bias).contiguous(),
    lambda x, weight, bias: _fake_linear(x, [weight]).float(),
)
_PACKED = "Tensor values, Tensor scale, Tensor? zeros, str code, int block_rows, int block_columns"
_packed_linear = autocast.blind(products.packed_linear)
packed_linear = define(
    "_packed_linear",
    f"(Tensor x, {_PACKED}, Tensor? bias) -> Tensor",
    lambda x, *others: _packed_linear(x, packed.Packed(*others[:6]), others[6]),
    lambda x, values, *others: _fake_linear(x, [values]),
)
unpacked = define(
    "_unpacked",
    f"({_PACKED}, ScalarType dtype) -> Tensor",
    lambda *others: packed.unpacked(packed.Packed(*others[:6]), others[6]).contiguous(),
    lambda *others: others[0].new_empty(packed.Packed(*others[:6]).shape, dtype=others[6]),
)
define(  # only stored programs hold it
    "_int8_linear",
    "(Tensor x, Tensor values, Tensor scale, Tensor? bias) -> Tensor",
    lambda x, values, scale, bias: _packed_linear(
        x, packed.Packed(values, scale, None, "int8", 1, max(values.shape[1], 1)), bias
    ),
    lambda x, values, *others: _fake_linear(x, [values]),
)
look_up = define(
    "_look_up",
    "(Tensor ids, Tensor rows, int start, int vocabulary) -> Tensor",
    lambda ids, rows, start, vocabulary: look_up_own_rows(ids, rows, (start, start + len(rows)), vocabulary),
    lambda ids, rows, start, vocabulary: rows.new_empty(*ids.shape, rows.shape[1]),
)
layer_sum = define(
    "_layer_sum",
    "(Tensor x, str group_name) -> Tensor",
    lambda x, group_name: group_named(group_name).reduce(x, "all_reduce").detach(),
    lambda x, group_name: x.new_empty(x.shape),
    keeps_order=True,
)
join = define(
    "_join",
    "(Tensor local, int dim, int[] spans, str op, str group_name) -> Tensor",
    _join,
    lambda local, dim, spans, *others: local.new_empty(resized(local.shape, dim, max(spans[2::3]))),
    keeps_order=True,
)
first_ranks = define(
    "_first_ranks",
    "(Tensor x, str op, str group_name) -> Tensor",
    lambda x, op, group_name: group_named(group_name).broadcast(x.contiguous(), 0, op).detach(),
    lambda x, op, group_name: x.new_empty(x.shape),
    keeps_order=True,
)
