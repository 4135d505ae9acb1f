"""RMSNorm and LayerNorm: over whole rows, with the residual add fused in, and in two halves for split rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded.kernels import native
from sharded.kernels.native import address, dense


class Norm(NamedTuple):
    """Callers see to it that weight and bias have this shape, and that inputs end in it."""

    centered: bool  # LayerNorm; otherwise RMSNorm
    shape: tuple[int, ...]
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    def is_native(self, x: Tensor, residual: Tensor | None) -> bool:
        return native.accepts(x, residual, self.weight, self.bias) and 0 not in self.shape

    def for_native(self) -> tuple[tuple, object]:
        """The extension's form of this norm, and the tensors to keep alive while it is in use."""
        weight = None if self.weight is None else dense(self.weight)
        bias = None if self.bias is None else dense(self.bias)
        return (self.centered, math.prod(self.shape), self.eps, address(weight), address(bias)), (weight, bias)


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """Returns (norm(x + residual), x + residual). Without a residual, the sum is `x` itself."""
    if not norm.is_native(x, residual):
        return reference_add_norm(x, residual, norm)
    rows, total = dense(x), x
    out = torch.empty_like(rows)
    if residual is not None:
        residual, total = dense(residual), torch.empty_like(rows)
    arguments, _alive = norm.for_native()
    native.cpu.add_norm(
        native.DTYPE_CODES[x.dtype],
        arguments,
        x.numel() // arguments[1],
        rows.data_ptr(),
        address(residual),
        total.data_ptr(),
        out.data_ptr(),
        torch.get_num_threads(),
    )
    return out, total


def reference_add_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    if norm.centered:
        return F.layer_norm(total, norm.shape, norm.weight, norm.bias, norm.eps), total
    return F.rms_norm(total, list(norm.shape), norm.weight, norm.eps), total


def row_statistics(x: Tensor, norm: Norm) -> Tensor:
    """Of this rank's part of each row: its mean and variance stacked, or its mean square alone."""
    dims = tuple(range(-len(norm.shape), 0))
    x = x.to(statistics_dtype(x.dtype))
    if x.numel() == 0:
        return x.new_zeros((1 + norm.centered, *x.shape[: -len(dims)], *[1] * len(dims)))
    if not norm.centered:
        return (x * x).mean(dims, keepdim=True).unsqueeze(0)
    mean = x.mean(dims, keepdim=True)
    return torch.stack([mean, (x - mean).square_().mean(dims, keepdim=True)])


def apply_statistics(x: Tensor, statistics: Tensor, counts: Sequence[int], norm: Norm) -> Tensor:
    """Normalises this rank's part of each row, given every part's `row_statistics` and element count."""

    def average(parts: Tensor) -> Tensor:
        weighted = [part * (count / sum(counts)) for part, count in zip(parts, counts, strict=True) if count]
        return sum(weighted[1:], weighted[0])

    if x.numel() == 0:
        return torch.empty_like(x)
    if norm.centered:
        means, variances = statistics.unbind(1)
        mean = average(means)
        # Variance within the parts plus variance between them: no large squares are subtracted.
        out = (x - mean).mul_(torch.rsqrt(average(variances + (means - mean).square()) + norm.eps))
    else:
        out = x * torch.rsqrt(average(statistics[:, 0]) + norm.eps)
    if norm.weight is not None:
        out.mul_(norm.weight)
    if norm.bias is not None:
        out.add_(norm.bias)
    return out.to(x.dtype)
