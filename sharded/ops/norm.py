"""LayerNorm and RMSNorm, alone or with the residual add."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sharded.autograd import forward_only
from sharded.comm import Group
from sharded.dispatch import handler
from sharded.errors import ShapeError
from sharded.form import contiguous_form
from sharded.kernels.norm import Norm, add_norm, apply_statistics, reference_add_norm, row_statistics, statistics_dtype
from sharded.layout import Layout, box_shape
from sharded.sequence import MIN_TOKENS, sequence_norm, token_layout
from sharded.tensor import ShardedTensor, local_as, plain, wrap, wrap_result


@handler("layer_norm")
@forward_only
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return normalize("layer_norm", input, checked_norm(input, True, normalized_shape, weight, bias, eps))


@handler("rms_norm")
@forward_only
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    return normalize("rms_norm", input, checked_norm(input, False, normalized_shape, weight, None, eps))


@forward_only
def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float | None, *, gather: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns (rms_norm(x + residual), x + residual), normalising the last dim, and changes no input.

    `x` may be plain, split by token or a pending sum, and `residual` plain, split by token or None. A pending sum
    is reduced, added and normalised in one step. With `gather`, the normed result is a plain, whole tensor.
    """
    return _add_and_normalize("add_rms_norm", x, residual, False, weight, None, eps, gather)


@forward_only
def add_layer_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, *, gather: bool = False
) -> tuple[Tensor, Tensor]:
    """As `add_rms_norm`, with LayerNorm."""
    return _add_and_normalize("add_layer_norm", x, residual, True, weight, bias, eps, gather)


def checked_norm(
    x: Tensor, centered: bool, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float | None
) -> Norm:
    """Validates on global shapes, so that all ranks raise together and the kernels can trust their arguments."""
    shape = tuple(shape)
    if not shape:
        raise ShapeError("normalized_shape must have at least one dim")
    if len(shape) > x.ndim:
        raise ShapeError("normalized_shape dim must not be greater than the dim of the sharded tensor.")
    if x.shape[-len(shape) :] != shape:
        raise ShapeError(
            f"Given normalized_shape={list(shape)}, expected input with shape [*, {', '.join(map(str, shape))}], "
            f"but got input of size {list(x.shape)}."
        )
    usual = x.dtype.is_floating_point and x.dtype.itemsize > 1
    for name, parameter in ("weight", weight), ("bias", bias):
        if parameter is not None:
            if parameter.shape != shape:
                raise ShapeError(f"{name} has shape {list(parameter.shape)}, but normalized_shape is {list(shape)}")
            usual = usual and parameter.dtype is x.dtype and parameter.device == x.device
    if not usual:  # Torch decides which mixtures it takes, but might not look at an empty shard.
        weight_like, bias_like = (None if each is None else _one_like(each) for each in (weight, bias))
        reference_add_norm(_one_like(x), None, Norm(centered, (1,), weight_like, bias_like, 1.0))
    if eps is None and not centered:
        eps = torch.finfo(statistics_dtype(x.dtype)).eps
    return Norm(centered, shape, weight, bias, float(eps))  # type: ignore[arg-type]


def _one_like(tensor: Tensor) -> Tensor:
    return torch.ones(1, dtype=tensor.dtype, device=tensor.device)


def _splits_rows(layout: Layout, norm: Norm) -> bool:
    return bool(layout.split_dims) and layout.split_dims[-1] >= len(layout.shape) - len(norm.shape)


def _whole(tensor: Any, op: str) -> Any:
    if isinstance(tensor, ShardedTensor):
        return tensor._local_as(tensor._form.layout.whole(), op)
    return None if tensor is None else plain(tensor)


def _with_whole_parameters(norm: Norm, op: str) -> Norm:
    return Norm(norm.centered, norm.shape, _whole(norm.weight, op), _whole(norm.bias, op), norm.eps)


def _finish(group: Group, normed: Tensor, rows: Layout, gather: bool) -> Tensor:
    return normed if gather or rows.is_whole else wrap(normed.contiguous(), contiguous_form(group, rows))


def normalize(op: str, x: Tensor, norm: Norm, gather: bool = False) -> Tensor:
    if not isinstance(x, ShardedTensor):
        return add_norm(plain(x), None, _with_whole_parameters(norm, op))[0]
    if x._addend and _splits_rows(x._addend.layout, norm):
        x._add_addend(op)
    group, source, addend = x._form.group, x._form.layout, x._addend
    if _splits_rows(source, norm):
        normed = _over_split_rows(op, x, norm)
        return _whole(normed, op) if gather else normed
    rows = addend.layout if addend else token_layout(source, len(norm.shape)) if source.pending else source
    residual = addend.rows if addend else None
    normed, total = sequence_norm(group, x._local, source, rows, residual, _with_whole_parameters(norm, op), gather, op)
    if source.pending and x._form.is_contiguous and not (x._memory and (x._memory.viewed or x._memory.exposed)):
        x._become(x._like_self(total), rows)  # so that the residual stream, which is `x`, is not reduced again
    return _finish(group, normed, rows, gather)


def _over_split_rows(op: str, x: ShardedTensor, norm: Norm) -> Tensor:
    group, layout, dims = x._form.group, x._form.layout, len(norm.shape)
    row = Layout(layout.mesh, norm.shape, layout.splits[-dims:])
    weight, bias = (None if each is None else local_as(each, row, group, op) for each in (norm.weight, norm.bias))
    part = Norm(norm.centered, row.local_shape(group.rank), weight, bias, norm.eps)
    statistics = group.stack(row_statistics(x._local, part), op)
    counts = [torch.Size(box_shape(row.box(rank))).numel() for rank in range(group.size)]
    return _finish(group, apply_statistics(x._local, statistics, counts, part), layout, False)


def _add_and_normalize(
    op: str,
    x: Tensor,
    residual: Tensor | None,
    centered: bool,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    gather: bool,
) -> tuple[Tensor, Tensor]:
    if not isinstance(x, Tensor) or not (residual is None or isinstance(residual, Tensor)):
        raise TypeError(f"{op}: x must be a tensor, and residual a tensor or None")
    if residual is not None and (residual.shape, residual.dtype, residual.device) != (x.shape, x.dtype, x.device):
        x, residual = x + residual, None  # torch's broadcasting and promotion, unfused
    norm = checked_norm(x, centered, x.shape[-1:] if weight is None else weight.shape, weight, bias, eps)
    if isinstance(residual, ShardedTensor):
        residual._add_addend(op)
    if isinstance(x, ShardedTensor):
        x._add_addend(op)
    forms = [each._form for each in (x, residual) if isinstance(each, ShardedTensor)]
    if not forms:
        return add_norm(plain(x), _whole(residual, op), _with_whole_parameters(norm, op))
    group, last = forms[0].group, forms[-1].layout
    if any(_splits_rows(form.layout, norm) for form in forms):
        total = x if residual is None else x + residual
        return normalize(op, total, norm, gather), total

    source = x._form.layout if isinstance(x, ShardedTensor) else last.whole()
    if last.split_dims or not source.pending:
        rows = last if last.split_dims else source
    else:  # Without the gather there is one collective either way, and the reduce-scatter is the cheaper.
        rows = token_layout(source, len(norm.shape), MIN_TOKENS if gather else 0)
    local = x._local if isinstance(x, ShardedTensor) else plain(x)
    addend = None if residual is None else local_as(residual, rows, group, op)
    normed, total = sequence_norm(group, local, source, rows, addend, _with_whole_parameters(norm, op), gather, op)
    unchanged = residual is None and not source.pending
    return _finish(group, normed, rows, gather), x if unchanged else wrap_result(
        total.contiguous(), contiguous_form(group, rows)
    )
