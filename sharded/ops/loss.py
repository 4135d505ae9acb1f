"""Each element's loss is computed on its own rank, and the losses are then reduced."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.dispatch.call import Call, Operand, Step
from sharded.dispatch.registry import composite, internal
from sharded.dispatch.steps import by_signature
from sharded.errors import NoRule
from sharded.ops.pointwise import elementwise
from sharded.ops.reduction import widened


def _check_options(reduction: str, *legacy: Any) -> None:
    if reduction not in ("none", "mean", "sum") or any(each is not None for each in legacy):
        raise NoRule


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else getattr(losses, reduction)()


@internal("loss", lambda func, *args, **options: func(*args, reduction="none", **options))
def _each_element(call: Call, func: Any, *operands: Operand, **options: Any) -> Step:
    checks_values = func is torch.nn.functional.binary_cross_entropy and operands[0].device.type == "cpu"
    return by_signature(call, replace(elementwise(call), saved=" ".join(call.operands)), may_fail=checks_values)


@composite(
    "F.mse_loss F.l1_loss F.smooth_l1_loss F.huber_loss F.soft_margin_loss F.hinge_embedding_loss F.poisson_nll_loss "
    "F.margin_ranking_loss F.kl_div F.binary_cross_entropy F.binary_cross_entropy_with_logits"
)
def elementwise_loss(
    func: Callable[..., Tensor],
    *operands: Tensor,
    reduction: str,
    size_average: Any = None,
    reduce: Any = None,
    **options: Any,
) -> Tensor:
    """Only the reduction communicates, as `sum` does."""
    name = func.__name__
    _check_options("sum" if (name, reduction) == ("kl_div", "batchmean") else reduction, size_average, reduce)
    weighted_mean = options.get("weight") is not None and "cross_entropy" not in name
    if weighted_mean or any(each.shape != operands[0].shape for each in operands):
        raise NoRule
    losses = _each_element(func, *operands, **options)
    if reduction == "batchmean":
        return losses.sum() / (losses.shape[0] if losses.ndim else 1)
    return _reduced(losses, reduction)


@composite("F.cross_entropy F.nll_loss")
def classification_loss(
    func: Callable[..., Tensor],
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """If the classes are split, a few numbers travel for each sample."""
    _check_options(reduction, size_average, reduce)
    from_logits = func is torch.nn.functional.cross_entropy
    dim = 1 if input.ndim > 1 else 0  # of the classes
    if not (input.ndim and input.numel() and input.is_floating_point() and 0 <= label_smoothing <= 1):
        raise NoRule
    classes, samples = input.shape[dim], (*input.shape[:dim], *input.shape[dim + 1 :])
    soft = from_logits and target.shape == input.shape and target.dtype == input.dtype and ignore_index < 0
    fits = soft or (target.shape == samples and target.dtype is torch.int64)
    dtype = _result_dtype(input)
    if not fits or (weight is not None and (weight.shape, _result_dtype(weight)) != ((classes,), dtype)):
        raise NoRule

    wide = widened(input.dtype)
    scores = input.log_softmax(dim, dtype=wide) if from_logits else input.to(wide)
    if weight is not None:
        scores = scores * weight.view(-1, *[1] * (input.ndim - dim - 1))
    if soft:
        losses = -(scores * (target * (1 - label_smoothing) + label_smoothing / classes)).sum(dim)
        return _reduced(losses, reduction).to(dtype)
    ignored = target == ignore_index
    target = target.masked_fill(ignored, 0)
    losses = -torch.gather(scores, dim, target.unsqueeze(dim)).sum(dim)
    if label_smoothing:
        losses = losses * (1 - label_smoothing) - scores.sum(dim) * (label_smoothing / classes)
    losses = losses.masked_fill(ignored, 0)
    if reduction == "mean":
        counted = ~ignored if weight is None else weight.to(wide)[target].masked_fill(ignored, 0)
        return (losses.sum() / counted.sum()).to(dtype)
    return _reduced(losses, reduction).to(dtype)


def _result_dtype(operand: Tensor) -> torch.dtype:
    """Every autocast computes these losses in fp32."""
    is_autocast = compat.is_autocast_on() and torch.is_autocast_enabled(operand.device.type)
    return widened(operand.dtype) if is_autocast else operand.dtype
