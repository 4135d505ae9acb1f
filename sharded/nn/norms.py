"""Norm layers on the sequence-parallel path. They take any tensor, and give a plain, whole one."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharded.autograd import forward_only
from sharded.nn.layers import ParallelLayer
from sharded.nn.weights import Weights
from sharded.ops.norm import checked_norm, normalize


class _ParallelNorm(ParallelLayer):
    def __init__(self, module: Any, weights: Weights) -> None:
        super().__init__(module, weights)
        self.normalized_shape, self.eps = _shape_and_eps(module)
        self.register_parameter("weight", weights.whole(module.weight))
        self.register_parameter("bias", weights.whole(getattr(module, "bias", None)))

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


def _shape_and_eps(module: Any) -> tuple[tuple[int, ...], float | None]:
    shape = module.normalized_shape if hasattr(module, "normalized_shape") else module.weight.shape
    return tuple(shape), module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps


@forward_only
def _rms_norm(input: Tensor, shape: tuple[int, ...], weight: Any, eps: float | None) -> Tensor:
    return normalize("rms_norm", input, checked_norm(input, False, shape, weight, None, eps), gather=True)


@forward_only
def _layer_norm(input: Tensor, shape: tuple[int, ...], weight: Any, bias: Any, eps: float | None) -> Tensor:
    return normalize("layer_norm", input, checked_norm(input, True, shape, weight, bias, eps), gather=True)


class LayerNorm(_ParallelNorm):
    """Reduces a pending sum, adds its residual, normalises and gathers, in one step."""

    _replaces = nn.LayerNorm

    def forward(self, input: Tensor) -> Tensor:
        return _layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_ParallelNorm):
    """As `LayerNorm`. It replaces nn.RMSNorm, or a model's own class that computes the same."""

    @classmethod
    def _check(cls, module: nn.Module) -> None:
        cls._check_unmodified(module)
        if type(module) is not nn.RMSNorm and not _behaves_as_rms_norm(module):
            raise ValueError(
                f"{type(module).__name__} doesn't compute weight * x / sqrt(mean(x²) + eps), as RMSNorm does"
            )

    def forward(self, input: Tensor) -> Tensor:
        return _rms_norm(input, self.normalized_shape, self.weight, self.eps)


def _behaves_as_rms_norm(module: nn.Module) -> bool:
    """Models define their own RMSNorm, and some differ (Gemma's uses 1 + weight), so try it out."""
    generator = torch.Generator().manual_seed(0)
    try:
        shape, eps = _shape_and_eps(module)
        weight, *rows = torch.randn(3, *shape, generator=generator, dtype=torch.float32, device="cpu")
        x = torch.stack([rows[0] + 1, rows[1] * (eps or 1e-7) ** 0.5]).unsqueeze(0)  # the second row shows eps
        found = torch.func.functional_call(module, {"weight": weight}, x)
        return getattr(module, "bias", None) is None and torch.allclose(
            found, F.rms_norm(x, list(shape), weight, eps), 1e-4, 1e-5
        )
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return False
