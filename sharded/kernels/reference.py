"""What each norm computes, in plain torch. It runs wherever no kernel does, and the kernels are checked against it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded.kernels import autocast, native
from sharded.kernels.native import address, dense


class Norm(NamedTuple):
    """Callers see to it that weight and bias have this shape, and that inputs end in it."""

    centered: bool  # LayerNorm; otherwise RMSNorm
    shape: tuple[int, ...]
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    weight_offset: float = 0.0  # Gemma scales by 1 + weight. The sum is in fp32, since bf16 would lose small weights.
    dtype: torch.dtype | None = None  # of the result, where that need not be the input's, as under autocast

    def is_native(self, x: Tensor, residual: Tensor | None) -> bool:
        """Whether the CPU kernel can run this."""
        fits = self.dtype is None or self.dtype is x.dtype
        return fits and native.accepts(x, residual, self.weight, self.bias) and 0 not in self.shape

    def keeps_dtype(self, x: Tensor, residual: Tensor | None) -> bool:
        """Whether all operands and the result have `x`'s dtype and device."""
        dtype, device = x.dtype, x.device
        for other in residual, self.weight, self.bias:
            if other is not None and (other.dtype is not dtype or other.device != device):
                return False
        return self.dtype is None or self.dtype is dtype

    def for_native(self) -> tuple[tuple, object]:
        """The extensions' form of this norm, and the tensors to keep alive while it is in use."""
        weight = None if self.weight is None else dense(self.weight)
        bias = None if self.bias is None else dense(self.bias)
        arguments = self.centered, math.prod(self.shape), self.eps, address(weight), address(bias), self.weight_offset
        return arguments, (weight, bias)

    def wide_weight(self, dtype: torch.dtype) -> Tensor | None:
        """The factor that rows are multiplied by, for arithmetic in `dtype`."""
        if self.weight is None or not self.weight_offset:
            return self.weight
        return self.weight.to(dtype) + self.weight_offset

    def statistics_shape(self, x: Tensor) -> tuple[int, ...]:
        return (2 if self.centered else 1, *x.shape[: -len(self.shape)], *[1] * len(self.shape))


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@autocast.blind
def add_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    if norm.keeps_dtype(total, None) and not norm.weight_offset:
        return torchs_norm(total, norm), total
    dtype = norm.dtype or total.dtype
    wide = statistics_dtype(torch.promote_types(total.dtype, dtype))
    weight, bias = (None if each is None else each.to(wide) for each in (norm.wide_weight(wide), norm.bias))
    return torchs_norm(total.to(wide), norm._replace(weight=weight, bias=bias)).to(dtype), total


def torchs_norm(x: Tensor, norm: Norm) -> Tensor:
    """Torch's own op, which knows neither `weight_offset` nor `dtype`."""
    if norm.centered:
        return F.layer_norm(x, norm.shape, norm.weight, norm.bias, norm.eps)
    return F.rms_norm(x, list(norm.shape), norm.weight, norm.eps)


@autocast.blind
def row_statistics(x: Tensor, norm: Norm) -> Tensor:
    dims = tuple(range(-len(norm.shape), 0))
    x = x.to(statistics_dtype(x.dtype))
    if x.numel() == 0:
        return x.new_zeros(norm.statistics_shape(x))
    if not norm.centered:
        return (x * x).mean(dims, keepdim=True).unsqueeze(0)
    mean = x.mean(dims, keepdim=True)
    return torch.stack([mean, (x - mean).square_().mean(dims, keepdim=True)])


@autocast.blind
def apply_statistics(x: Tensor, statistics: Tensor, counts: Sequence[int], norm: Norm) -> Tensor:
    def average(parts: Tensor) -> Tensor:
        weighted = [part * (count / sum(counts)) for part, count in zip(parts, counts, strict=True) if count]
        return sum(weighted[1:], weighted[0])

    if x.numel() == 0:
        return torch.empty_like(x, dtype=norm.dtype)
    if norm.centered:
        means, variances = statistics.unbind(1)
        mean = average(means)
        # Variance within the parts plus variance between them: no large squares are subtracted.
        out = (x - mean).mul_(torch.rsqrt(average(variances + (means - mean).square()) + norm.eps))
    else:
        out = x * torch.rsqrt(average(statistics[:, 0]) + norm.eps)
    if (weight := norm.wide_weight(out.dtype)) is not None:
        out.mul_(weight)
    if norm.bias is not None:
        out.add_(norm.bias)
    return out.to(norm.dtype or x.dtype)


@autocast.blind
def norm_gradients(
    gradient: Tensor, of_total: Tensor | None, total: Tensor, norm: Norm, wanted: Sequence[bool]
) -> tuple:
    """It takes ShardedTensors too."""
    wide, dims = statistics_dtype(torch.promote_types(total.dtype, gradient.dtype)), tuple(range(-len(norm.shape), 0))
    x, gradient, weight = total.to(wide), gradient.to(wide), norm.wide_weight(wide)
    if norm.centered:
        x = x - x.mean(dims, keepdim=True)
    scale = torch.rsqrt(x.square().mean(dims, keepdim=True) + norm.eps)
    x = x * scale
    weighted = gradient if weight is None else gradient * weight
    of_input = weighted - x * (x * weighted).mean(dims, keepdim=True)
    if norm.centered:
        of_input = of_input - weighted.mean(dims, keepdim=True)
    of_input = of_input * scale if of_total is None else of_input * scale + of_total
    of_weight = _sum_of_rows(x * gradient, norm) if wanted[0] else None
    return of_input.to(total.dtype), of_weight, _sum_of_rows(gradient, norm) if wanted[1] else None


def _sum_of_rows(tensor: Tensor, norm: Norm) -> Tensor:
    dims = tuple(range(tensor.ndim - len(norm.shape)))
    return tensor.sum(dims) if dims else tensor.clone()
