"""LayerNorm and RMSNorm run alone, or fused with the add of a residual."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.comm import Group, subgroup_of
from sharded.comm.sequence import MIN_TOKENS, rows_layout, sequence_norm
from sharded.dispatch.call import Call, Operand, Step
from sharded.dispatch.local_step import direct_step, local_step
from sharded.dispatch.noting import checks_agreement
from sharded.dispatch.registry import handler
from sharded.errors import ShapeError
from sharded.kernels import autocast, native, reference
from sharded.kernels.modes import is_observed, unobserved
from sharded.kernels.norm import Norm, add_norm, apply_statistics, row_statistics, statistics_dtype
from sharded.kernels.reference import torchs_norm
from sharded.layout import Layout
from sharded.ops.norm_backward import keeps_rows_whole, recorded_norm
from sharded.tensor.autograd import is_recording
from sharded.tensor.form import Form, contiguous_form
from sharded.tensor.sharded_tensor import ShardedTensor, joined_copy, local_as, plain, wrap, wrap_result
from sharded.tensor.state import contents_of, finish_add, form_of, has_segments, keep_sum, local_of, moved_local

Kind = tuple[torch.dtype, torch.device] | None  # of an optional tensor

_PLAIN_TYPES = (Tensor, torch.nn.Parameter, type(None))
_USUAL_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def _layer_norm_step(
    call: Call,
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    cudnn_enable: Any = True,
) -> Step:
    return _local_norm(call, True, normalized_shape, weight, bias, eps) or call.bind(layer_norm)


def _rms_norm_step(call: Call, input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Step:
    return _local_norm(call, False, normalized_shape, weight, None, eps) or call.bind(rms_norm)


def _local_norm(call: Call, centered: bool, shape: Any, weight: Any, bias: Any, eps: Any) -> Step | None:
    """The step for a valid call in which this rank holds whole rows, and nothing has to be moved or cast."""
    x = call.operands.get("input")
    if x is None or not x.sharded or x.dtype not in _USUAL_DTYPES or compat.is_autocast_on():
        return None
    if not (isinstance(shape, tuple | list) and shape and all(type(size) is int for size in shape)):
        return None
    shape = tuple(shape)
    has_own_rows = not (x.layout.pending or x.layout.is_whole) and keeps_rows_whole(x.layout, len(shape))
    if x.shape[-len(shape) :] != shape or not has_own_rows:
        return None
    parameters = {name: each for name, each in (("weight", weight), ("bias", bias)) if each is not None}
    for each in parameters.values():
        is_plain = isinstance(each, Operand) and not (each.sharded or each.subclass)
        if not is_plain or (each.shape, each.dtype, each.device) != (shape, x.dtype, x.device):
            return None
    if eps is None and not centered:
        eps = default_eps(x.dtype)
    if type(eps) not in (int, float):
        return None
    return _norm_step(call, x, Norm(centered, shape, None, None, float(eps)), list(parameters))


def _norm_step(call: Call, x: Operand, norm: Norm, parameters: list[str]) -> Step:
    """It runs the kernel that `add_norm` would choose."""
    form, slots = Form(call.group, x.layout), [call.slot(name) for name in ("input", *parameters)]

    def kernel(local: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        return add_norm(local, None, Norm(norm.centered, norm.shape, weight, bias, norm.eps))[0]

    if norm.is_native(x.miniature(), None):
        kernel = native.prepared_norm(norm.centered, math.prod(norm.shape), norm.eps, x.dtype, kernel)
    elif x.device.type != "cuda":
        return local_step(call, form, call.func)
    if parameters == ["bias"]:
        return direct_step(slots, form, lambda local, bias: kernel(local, None, bias))
    return direct_step(slots, form, kernel)


@handler("layer_norm", shortcut=_layer_norm_step)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    """If the normalised dims are split, two numbers travel for each row. A pending sum is reduced in the same step."""
    return normalize("layer_norm", input, validated_norm(input, True, normalized_shape, weight, bias, eps))


@handler("rms_norm", shortcut=_rms_norm_step)
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """If the normalised dims are split, one number travels for each row. A pending sum is reduced in the same step."""
    return normalize("rms_norm", input, validated_norm(input, False, normalized_shape, weight, None, eps))


@checks_agreement("add_rms_norm")
def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float | None, *, gather: bool = False
) -> tuple[Tensor, Tensor]:
    """Adds a residual and applies RMSNorm to the last dim, in one fused step. It changes no input.

    Args:
        x: A plain tensor, one that is split by token, or a pending sum, which is reduced in the same step.
        residual: What to add to `x`. It may be plain, split by token or None.
        weight: The norm's scale, or None.
        eps: Is added to the mean square. None means torch's default.
        gather: Whether the normed result is to be a plain, whole tensor.

    Returns:
        `rms_norm(x + residual)`, and `x + residual`.

    Example:
        >>> pending = sharded.ShardedTensor.from_partial(torch.ones(2, 4))
        >>> normed, total = sharded.add_rms_norm(pending, torch.ones(2, 4), None, 0.0, gather=True)
        >>> normed[0], total[0]
        (tensor([1., 1., 1., 1.]), tensor([3., 3., 3., 3.]))
    """
    return _add_and_normalize("add_rms_norm", x, residual, False, weight, None, eps, gather)


@checks_agreement("add_layer_norm")
def add_layer_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, *, gather: bool = False
) -> tuple[Tensor, Tensor]:
    """Adds a residual and applies LayerNorm to the last dim, in one fused step. It changes no input.

    Args:
        x: A plain tensor, one that is split by token, or a pending sum, which is reduced in the same step.
        residual: What to add to `x`. It may be plain, split by token or None.
        weight: The norm's scale, or None.
        bias: The norm's shift, or None.
        eps: Is added to the variance.
        gather: Whether the normed result is to be a plain, whole tensor.

    Returns:
        `layer_norm(x + residual)`, and `x + residual`.

    Example:
        >>> pending = sharded.ShardedTensor.from_partial(torch.ones(1, 2))
        >>> normed, total = sharded.add_layer_norm(pending, torch.tensor([[0.0, 4.0]]), None, None, 0.0, gather=True)
        >>> normed, total
        (tensor([[-1.,  1.]]), tensor([[2., 6.]]))
    """
    return _add_and_normalize("add_layer_norm", x, residual, True, weight, bias, eps, gather)


def validated_norm(
    x: Tensor, centered: bool, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float | None
) -> Norm:
    """Validates on global shapes, so that all ranks raise together and the kernels can trust their arguments."""
    local = local_of(x) if type(x) is ShardedTensor else x
    shape, dtype, is_cpu = tuple(shape), local.dtype, local.is_cpu
    _check_shape(x.shape, shape)
    usual = dtype in _USUAL_DTYPES
    for name, parameter in ("weight", weight), ("bias", bias):
        if parameter is not None:
            if parameter.shape != shape:
                raise ShapeError(f"{name} has shape {list(parameter.shape)}, but normalized_shape is {list(shape)}")
            same_device = parameter.is_cpu if is_cpu else parameter.device == local.device
            usual = usual and same_device and parameter.dtype is dtype
    result_dtype = None
    if not usual or compat.is_autocast_on():
        result_dtype = _result_dtype(centered, autocast.state(), *map(_kind, (local, weight, bias)))
    if eps is None and not centered:
        eps = default_eps(dtype)
    return Norm(centered, shape, weight, bias, float(eps), 0.0, result_dtype)  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _check_shape(whole: torch.Size, shape: tuple[int, ...]) -> None:
    if not shape:
        raise ShapeError("normalized_shape must have at least one dim")
    if len(shape) > len(whole):
        raise ShapeError("normalized_shape dim must not be greater than the dim of the sharded tensor.")
    if whole[-len(shape) :] != shape:
        raise ShapeError(
            f"Given normalized_shape={list(shape)}, expected input with shape [*, {', '.join(map(str, shape))}], "
            f"but got input of size {list(whole)}."
        )


@cache
@unobserved
def default_eps(dtype: torch.dtype) -> float:
    return torch.finfo(statistics_dtype(dtype)).eps


def _kind(tensor: Tensor | None) -> Kind:
    return None if tensor is None else (tensor.dtype, tensor.device)


@cache
@unobserved
def _result_dtype(centered: bool, autocast_state: tuple, *kinds: Kind) -> torch.dtype:
    """Tries torch's norm on one element. It decides which mixtures it takes, but might not look at an empty shard."""
    x, weight, bias = (kind and torch.ones(1, dtype=kind[0], device=kind[1]) for kind in kinds)
    return torchs_norm(x, Norm(centered, (1,), weight, bias, 1.0)).dtype  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _rows_form(group: Group, x: Layout, residual: Layout | None, normalized_dims: int, min_tokens: int) -> Form | None:
    """Where the rows are normalised, or None if an operand cuts through them or has segments."""
    if not all(keeps_rows_whole(each, normalized_dims) for each in (x, residual) if each):
        return None
    return Form(group, rows_layout(x, residual, normalized_dims, min_tokens))


def _whole(tensor: Any, op: str) -> Any:
    if isinstance(tensor, ShardedTensor):
        return (
            tensor.full_tensor() if is_recording([tensor]) else moved_local(tensor, form_of(tensor).layout.whole(), op)
        )
    return None if tensor is None else plain(tensor)


def _with_whole_parameters(norm: Norm, op: str) -> Norm:
    if type(norm.weight) in _PLAIN_TYPES and type(norm.bias) in _PLAIN_TYPES:
        return norm
    return norm._replace(weight=_whole(norm.weight, op), bias=_whole(norm.bias, op))


_differentiable_add_norm = unobserved(reference.add_norm)  # torch's `rms_norm` writes to a result of its own


def _plain_norm(op: str, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    run = _differentiable_add_norm if is_recording((x, residual, norm.weight, norm.bias)) else add_norm
    return run(plain(x), _whole(residual, op), _with_whole_parameters(norm, op))


def normalize(op: str, x: Tensor, norm: Norm, gather: bool = False) -> Tensor:
    """The norm of any tensor. A pending sum is reduced, and a deferred add is finished, in the same step."""
    if type(x) is not ShardedTensor:
        return _plain_norm(op, x, None, norm)[0]
    if torch.is_grad_enabled() and is_recording((x, norm.weight, norm.bias)):
        return recorded_norm(op, form_of(x).group, lambda: (normalize(op, x, norm, gather),), x, None, norm)[0]
    if compat.dispatch_mode_count() and is_observed():  # the work differs once `x` has kept its sum
        return unobserved(normalize)(op, x, norm, gather)
    local, form, deferred = contents_of(x)
    group, source = form.group, form.layout
    # A deferred add has chosen its layout already.
    rows = _rows_form(group, deferred.layout if deferred else source, None, len(norm.shape), MIN_TOKENS)
    if rows is None:
        if has_segments(x):
            return normalize(op, joined_copy(x, op), norm, gather)
        finish_add(x, op)
        split = _over_split_rows(op, x, norm)
        return _whole(split, op) if gather else split
    norm = _with_whole_parameters(norm, op)
    if source is rows.layout and not gather:
        return wrap_result(add_norm(local, None, norm)[0].contiguous(), rows)
    residual = deferred.rows if deferred else None
    normed, total = sequence_norm(group, local, source, rows.layout, residual, norm, gather, op)
    if source.pending:
        keep_sum(x, total, rows.layout)  # `x` is the residual stream, which the next layer adds to
    return normed if gather else wrap_result(normed.contiguous(), rows)


def _over_split_rows(op: str, x: ShardedTensor, norm: Norm) -> ShardedTensor:
    """Each rank measures its part of each row, and the ranks exchange those statistics."""
    group, layout = form_of(x).group, form_of(x).layout.summed()
    row = Layout(layout.grid, norm.shape, layout.splits[-len(norm.shape) :])
    weight, bias = (None if each is None else local_as(each, row, group, op) for each in (norm.weight, norm.bias))
    part = norm._replace(shape=row.local_shape(group.rank), weight=weight, bias=bias)
    local = moved_local(x, layout, op)
    subgroup = subgroup_of(group, row.grid, row.axes_of(row.split_dims))
    statistics = subgroup.group.stack(row_statistics(local, part), op)
    counts = [math.prod(row.local_shape(peer)) for peer in subgroup.peers]
    return wrap(apply_statistics(local, statistics, counts, part).contiguous(), contiguous_form(group, layout))


def _are_alike(a: Tensor, b: Tensor) -> bool:
    same_device = b.is_cpu if a.is_cpu else a.device == b.device
    return same_device and a.dtype is b.dtype and a.shape == b.shape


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
    if residual is not None and not _are_alike(x, residual):
        x, residual = x + residual, None  # torch's broadcasting and promotion, unfused
    norm = validated_norm(x, centered, x.shape[-1:] if weight is None else weight.shape, weight, bias, eps)
    sharded = [each for each in (x, residual) if type(each) is ShardedTensor]
    if not sharded:
        return _plain_norm(op, x, residual, norm)
    if not is_recording((x, residual, weight, bias)):
        return _sum_and_normalize(op, x, residual, norm, gather)
    if residual is None:
        return normalize(op, x, norm, gather), x
    return recorded_norm(
        op, form_of(sharded[0]).group, partial(_sum_and_normalize, op, x, residual, norm, gather), x, residual, norm
    )


@unobserved
def _sum_and_normalize(op: str, x: Tensor, residual: Tensor | None, norm: Norm, gather: bool) -> tuple[Tensor, Tensor]:
    """One of the two is a ShardedTensor, and they are alike in shape, dtype and device."""
    group: Any = None
    source = other = None
    if type(residual) is ShardedTensor:
        finish_add(residual, op)
        group, other = form_of(residual).group, form_of(residual).layout
    if type(x) is ShardedTensor:
        finish_add(x, op)
        local, form, _ = contents_of(x)
        group, source = form.group, form.layout
    else:
        local = plain(x)
    source = source or Layout(other.grid, x.shape)  # type: ignore[union-attr]
    # Without the gather there is one collective either way, and the reduce-scatter is the cheaper.
    rows = _rows_form(group, source, other, len(norm.shape), MIN_TOKENS if gather else 0)
    if rows is None:
        total = x if residual is None else x + residual
        return normalize(op, total, norm, gather), total
    residual_rows = None if residual is None else local_as(residual, rows.layout, group, op)
    norm = _with_whole_parameters(norm, op)
    normed, total = sequence_norm(group, local, source, rows.layout, residual_rows, norm, gather, op)
    if not gather:
        normed = wrap_result(normed.contiguous(), rows)
    if residual is None and not source.pending:
        return normed, x
    return normed, wrap_result(total.contiguous(), rows)
