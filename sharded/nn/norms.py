"""Norm layers on the sequence-parallel path. They take any tensor, and give a plain, whole one."""

from __future__ import annotations

import copy
from collections.abc import Callable
from threading import get_ident
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from sharded import compat, dynamo
from sharded.fx import ops
from sharded.kernels import autocast
from sharded.kernels.modes import unobserved
from sharded.nn.layers import ParallelLayer, check_float
from sharded.nn.weights import Weights
from sharded.ops.norm import normalize, validated_norm
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import form_of


class _ParallelNorm(ParallelLayer):
    _centered: ClassVar[bool]
    _formula: ClassVar[str]
    _weight_offset: Any = 0.0
    _original: _Original | None = None  # for a model's own class; layers in old pickles lack the attribute

    def __init__(self, module: Any, weights: Weights, gather: bool = True) -> None:
        super().__init__(module, weights)
        self._gather = gather
        self.normalized_shape, self.eps = _shape_and_eps(module)
        self.register_parameter("weight", weights.whole(module.weight))
        self.register_parameter("bias", weights.whole(getattr(module, "bias", None)))
        if not self._is_stock(module):
            self._original = _Original(module)

    @classmethod
    def _check(cls, module: nn.Module) -> None:
        check_float(module)
        cls._check_unmodified(module)
        if not cls._is_stock(module) and _weight_offset(module, cls._centered) is None:
            raise ValueError(
                f"{cls.__name__} replaces a stock nn.{cls.__name__} or its like, "
                f"but {type(module).__name__} doesn't compute {cls._formula}"
            )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "variance_epsilon":  # transformers' name for it
            self.eps = value

    def _traced_forward(self, input: Tensor, eager: Callable[..., Tensor], *parameters: Any) -> Tensor:
        if not self._may_trace(input, *parameters):
            return dynamo.eagerly(eager, input, *parameters, self)
        weight, bias = (*parameters, None)[:2]
        dtypes = [None if each is None else each.dtype for each in (input, weight, bias)]
        dtype = input.dtype
        if torch.is_autocast_enabled(input.device.type) or any(each not in (None, dtype) for each in dtypes):
            dtype = self._result_dtype(input.device, *dtypes)
            input = input.to(torch.promote_types(input.dtype, dtype))
        if self._centered:
            weight, bias = (None if each is None else each.to(input.dtype) for each in (weight, bias))
            return F.layer_norm(input, self.normalized_shape, weight, bias, self.eps).to(dtype)  # type: ignore[arg-type]
        if self._weight_offset:
            return ops.offset_rms_norm(input, weight, self.eps, self._weight_offset).to(dtype)
        if weight is not None and weight.dtype is not input.dtype:  # which torch's op doesn't take
            return ops.rms_norm(input, weight, self.eps).to(dtype)
        return F.rms_norm(input, self.normalized_shape, weight, self.eps).to(dtype)

    @dynamo.constant_in_graphs
    def _result_dtype(self, device: torch.device, *dtypes: Any) -> torch.dtype:
        """Of an eager call whose input, weight and bias have these dtypes."""
        shape = self.normalized_shape
        x, weight, bias = (each and torch.ones(shape, dtype=each, device=device) for each in dtypes)
        if self._original is not None:
            return self._original.result_dtype(x, weight, bias, shape)
        return validated_norm(x, self._centered, shape, weight, bias, self.eps).dtype or x.dtype

    def extra_repr(self) -> str:
        """The text between the brackets when the layer is printed.

        Example:
            >>> sharded.nn.LayerNorm.from_module(torch.nn.LayerNorm(4))
            LayerNorm((4,), eps=1e-05)
        """
        return f"{self.normalized_shape}, eps={self.eps}"


def _shape_and_eps(module: Any) -> tuple[tuple[int, ...], float | None]:
    shape = module.normalized_shape if hasattr(module, "normalized_shape") else module.weight.shape
    eps = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    return tuple(shape), eps


def _rms_norm(input: Tensor, weight: Any, layer: RMSNorm) -> Tensor:
    if type(input) is ShardedTensor and get_ident() not in (group := form_of(input).group).connection.open_calls:
        group.ledger.note("rms_norm", {"the weight": weight})  # a model compares its own
    norm = validated_norm(input, False, layer.normalized_shape, weight, None, layer.eps)
    if layer._weight_offset:
        norm = norm._replace(weight_offset=layer._weight_offset)
    if norm.dtype is not None and layer._original is not None:
        norm = norm._replace(dtype=layer._original.result_dtype(input, weight, None, norm.shape))
    return normalize("rms_norm", input, norm, layer._gather)


def _layer_norm(input: Tensor, weight: Any, bias: Any, layer: LayerNorm) -> Tensor:
    if type(input) is ShardedTensor and get_ident() not in (group := form_of(input).group).connection.open_calls:
        group.ledger.note("layer_norm", {"the weight": weight, "the bias": bias})
    norm = validated_norm(input, True, layer.normalized_shape, weight, bias, layer.eps)
    if norm.dtype is not None and layer._original is not None:
        norm = norm._replace(dtype=layer._original.result_dtype(input, weight, bias, norm.shape))
    return normalize("layer_norm", input, norm, layer._gather)


class LayerNorm(_ParallelNorm):
    """An `nn.LayerNorm` that reduces a pending sum, adds its residual, normalises and gathers, all in one step.

    Make one with `from_module`. That also takes a model's own class, if it computes the same.

    Example:
        >>> norm = sharded.nn.LayerNorm.from_module(torch.nn.LayerNorm(4))
        >>> type(norm(sharded.ShardedTensor.from_partial(torch.ones(3, 4))))
        <class 'torch.Tensor'>
    """

    _replaces, _centered = nn.LayerNorm, True
    _formula = "weight * (x - mean(x)) / sqrt(var(x) + eps) + bias"

    def forward(self, input: Tensor) -> Tensor:
        """Gives the normalised tensor, plain and whole.

        Args:
            input: Any tensor: plain, split, a pending sum, or `residual + pending`.

        Example:
            >>> norm = sharded.nn.LayerNorm.from_module(torch.nn.LayerNorm(2, eps=0.0))
            >>> norm(sharded.ShardedTensor.from_partial(torch.tensor([[-1.0, 1.0]]))).tolist()
            [[-1.0, 1.0]]
        """
        if is_compiling():
            return self._traced_forward(input, _layer_norm, *compat.weight_and_bias(self))
        return _layer_norm(input, *compat.weight_and_bias(self), self)


class RMSNorm(_ParallelNorm):
    """An `nn.RMSNorm` that reduces a pending sum, adds its residual, normalises and gathers, all in one step.

    Make one with `from_module`. That also takes a model's own class, if it computes the same or scales by 1 + weight.

    Example:
        >>> norm = sharded.nn.RMSNorm.from_module(torch.nn.RMSNorm(4))
        >>> type(norm(sharded.ShardedTensor.from_partial(torch.ones(3, 4))))
        <class 'torch.Tensor'>
    """

    _replaces, _centered = nn.RMSNorm, False
    _formula = "weight * x / sqrt(mean(x²) + eps)"

    def __init__(self, module: Any, weights: Weights, gather: bool = True) -> None:
        super().__init__(module, weights, gather)
        self._weight_offset = 0.0 if self._is_stock(module) else _weight_offset(module, centered=False)

    def forward(self, input: Tensor) -> Tensor:
        """Gives the normalised tensor, plain and whole.

        Args:
            input: Any tensor: plain, split, a pending sum, or `residual + pending`.

        Example:
            >>> norm = sharded.nn.RMSNorm.from_module(torch.nn.RMSNorm(2, eps=0.0))
            >>> norm(sharded.ShardedTensor.from_partial(torch.tensor([[-1.0, 1.0]]))).tolist()
            [[-1.0, 1.0]]
        """
        if is_compiling():
            return self._traced_forward(input, _rms_norm, compat.weight_and_bias(self)[0])
        return _rms_norm(input, compat.weight_and_bias(self)[0], self)


class _Original:
    """A model's own norm. With mixed dtypes or under autocast, its result's dtype need not be that of torch's norm."""

    def __init__(self, module: nn.Module) -> None:
        self._module = copy.copy(module)  # trying it out swaps its weight, which the user's module must not see
        vars(self._module)["_parameters"] = dict.fromkeys(vars(module)["_parameters"])
        self._dtypes: dict[tuple, torch.dtype] = {}

    def result_dtype(
        self, input: Tensor, weight: Tensor | None, bias: Tensor | None, shape: tuple[int, ...]
    ) -> torch.dtype:
        dtypes = {name: each.dtype for name, each in [("weight", weight), ("bias", bias)] if each is not None}
        key = autocast.state(), input.device.type, input.dtype, *dtypes.values()
        if key not in self._dtypes:
            self._dtypes[key] = self._tried_dtype(input, dtypes, shape)
        return self._dtypes[key]

    @unobserved
    def _tried_dtype(self, input: Tensor, dtypes: dict[str, torch.dtype], shape: tuple[int, ...]) -> torch.dtype:
        x = torch.ones(1, 1, *shape, dtype=input.dtype, device=input.device)
        ones = {name: x.new_ones(shape, dtype=dtype) for name, dtype in dtypes.items()}
        return torch.func.functional_call(self._module, ones, x).dtype


@unobserved
@autocast.blind
def _weight_offset(module: nn.Module, centered: bool) -> float | None:
    """Models define their own norms, and some differ (Gemma's uses 1 + weight), so try it out.

    The result is None if the module computes something else.
    """
    generator = torch.Generator().manual_seed(0)
    has_bias = getattr(module, "bias", None) is not None
    if has_bias and not centered:
        return None
    try:
        shape, eps = _shape_and_eps(module)
        weight, bias, *rows = torch.randn(5, *shape, generator=generator, dtype=torch.float32, device="cpu")
        spike = torch.zeros_like(weight)
        spike.view(-1)[0] = 1
        # The second row shows eps. The last two and the large weight show a clamp, wherever it is applied.
        x = torch.stack([rows[0] + 1, rows[1] * (eps or 1e-7) ** 0.5, rows[2] * 1e6, spike]).unsqueeze(0)
        others = {"bias": bias} if has_bias else {}

        def matches(offset: float, scale: float) -> bool:
            found = torch.func.functional_call(module, {"weight": weight * scale} | others, x)
            if centered:
                expected = F.layer_norm(x, shape, weight * scale, others.get("bias"), 1e-5 if eps is None else eps)
            else:
                expected = F.rms_norm(x, list(shape), weight * scale + offset, eps)
            return found.shape == expected.shape and torch.allclose(found, expected, 1e-4, 1e-5 * scale)

        for offset in (0.0,) if centered else (0.0, 1.0):
            if matches(offset, 1) and matches(offset, 1e6):
                return offset
    except (AttributeError, TypeError, ValueError, RuntimeError):
        pass
    return None
