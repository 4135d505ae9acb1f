"""Softmax needs only each row's maximum and its sum from the other ranks."""

import math
from typing import Any

import torch
from torch import Tensor

from sharded.comm import Group
from sharded.dispatch.call import Call, Operand, Step, wrap_dim
from sharded.dispatch.local_step import direct_step, recipe_of
from sharded.dispatch.registry import rule
from sharded.dispatch.steps import by_signature
from sharded.kernels.modes import unobserved
from sharded.kernels.norm import statistics_dtype
from sharded.layout.signatures import OpSignature

SIGNATURE = OpSignature({"input": "..."}, ["..."])


@unobserved
def _across_ranks(group: Group, x: Tensor, dim: int, log: bool, op: str) -> Tensor:
    wide = x.to(statistics_dtype(x.dtype))
    if x.shape[dim]:
        peak = wide.amax(dim, keepdim=True)
    else:  # An empty shard contributes -inf, so that it never wins the max.
        peak = wide.new_full((*x.shape[:dim], 1, *x.shape[dim + 1 :]), -math.inf)
    # A shard that is all -inf must add 0 to the sum, and -inf minus -inf is NaN.
    exponentials = (wide - peak.clamp(min=torch.finfo(wide.dtype).min)).exp_()
    peaks, sums = group.stack(torch.stack([peak, exponentials.sum(dim, keepdim=True)]), op).unbind(1)
    top = peaks.amax(0)
    total = (sums * (peaks - top).exp()).sum(0)
    if log:
        return torch.sub(wide, top, out=exponentials).sub_(total.log()).to(x.dtype)
    return exponentials.mul_((peak - top).exp() / total).to(x.dtype)


@rule("softmax log_softmax")
def softmax(call: Call, input: Operand, dim: Any = None, dtype: torch.dtype | None = None, **options: Any) -> Step:
    """Over the split dim, two numbers travel for each row. Other dims need no communication."""
    dim, log = wrap_dim(dim, input.ndim), call.op == "log_softmax"
    if dim not in input.layout.split_dims:
        step = by_signature(call, SIGNATURE)
        if recipe := recipe_of(step):  # `F.softmax` ends in the method, so the shard skips torch's Python wrapper
            return direct_step(
                [call.slot("input")], recipe.form, Tensor.log_softmax if log else Tensor.softmax, dim, dtype
            )
        return step
    group = call.across(input.layout, dim).group

    def local(input: Tensor, *_: Any, **__: Any) -> Tensor:
        return _across_ranks(group, input.to(dtype or input.dtype), dim, log, call.op)

    return by_signature(call, SIGNATURE, lambda solution: local)
