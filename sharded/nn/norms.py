"""Norm layers on the sequence-parallel path. They take any tensor, and give a plain, whole one."""

from __future__ import annotations

import copy
from threading import get_ident
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharded import compat, dynamo, markers
from sharded.fx import ops
from sharded.kernels import autocast
from sharded.kernels.modes import unobserved
from sharded.nn import local
from sharded.nn.layers import ParallelLayer, check_float
from sharded.nn.probing import shape_and_eps, weight_offset
from sharded.nn.weights import Weights
from sharded.ops.norm import normalize, validated_norm
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import form_of


class _ParallelNorm(ParallelLayer):
    _centered: ClassVar[bool]
    _formula: ClassVar[str]
    eps: Any
    _weight_offset: Any = 0.0
    _original: _Original | None = None  # for a model's own class; layers in old pickles lack the attribute

    def __init__(self, module: Any, weights: Weights, gather: bool = True) -> None:
        super().__init__(module, weights)
        self._gather = gather
        self.normalized_shape, self.eps = shape_and_eps(module)
        self.elementwise_affine = module.weight is not None
        self.register_parameter("weight", weights.whole(module.weight))
        self.register_parameter("bias", weights.whole(getattr(module, "bias", None)))
        if not self._is_stock(module):
            self._original, self._weight_offset = _Original(module), weight_offset(module, self._centered)

    @classmethod
    def _check(cls, module: nn.Module) -> None:
        check_float(module)
        cls._check_unmodified(module)
        if not cls._is_stock(module) and weight_offset(module, cls._centered) is None:
            raise ValueError(
                f"{cls.__name__} replaces a stock nn.{cls.__name__} or its like, "
                f"but {type(module).__name__} doesn't compute {cls._formula}"
            )

    def reset_parameters(self) -> None:
        """Makes it a norm that neither scales nor shifts, as torch's own does.

        Example:
            >>> norm = sharded.nn.RMSNorm.from_module(torch.nn.RMSNorm(2))
            >>> norm.reset_parameters()
            >>> norm.weight.tolist()
            [1.0, 1.0]
        """
        for parameter, value in (self.weight, 1 - self._weight_offset), (self.bias, 0):
            if parameter is not None:
                nn.init.constant_(parameter, value)  # type: ignore[arg-type]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "variance_epsilon":  # transformers' name for it
            self.eps = value

    def forward(self, input: Tensor) -> Tensor:
        """Gives the normalised tensor, plain and whole.

        Args:
            input: Any tensor: plain, split, a pending sum, or `residual + pending`.

        Example:
            >>> norm = sharded.nn.LayerNorm.from_module(torch.nn.LayerNorm(2, eps=0.0))
            >>> norm(sharded.ShardedTensor.from_partial(torch.tensor([[-1.0, 1.0]]))).tolist()
            [[-1.0, 1.0]]
        """
        weight, bias = compat.weight_and_bias(self)
        bias = bias if self._centered else None
        if local.may_trace(self._is_traced, input, weight, bias):
            return self._traced(input, weight, bias)
        settings = self._centered, self.normalized_shape, self.eps, self._weight_offset, self._gather
        if not torch.compiler.is_dynamo_compiling():
            return _normalized(input, weight, bias, *settings, self._original)
        return markers.in_graph(_normalized, input, weight, bias, *settings, self._dtype_for(input, weight, bias))

    def _dtype_for(self, input: Tensor, weight: Any, bias: Any) -> torch.dtype:
        dtypes = [None if each is None else each.dtype for each in (input, weight, bias)]
        if torch.is_autocast_enabled(input.device.type) or any(each not in (None, input.dtype) for each in dtypes):
            return self._result_dtype(input.device, *dtypes)
        return input.dtype

    def _traced(self, input: Tensor, weight: Any, bias: Any) -> Tensor:
        dtype = self._dtype_for(input, weight, bias)
        if dtype is not input.dtype:
            input = input.to(torch.promote_types(input.dtype, dtype))
        if self._centered:
            weight, bias = (None if each is None else each.to(input.dtype) for each in (weight, bias))
            return F.layer_norm(input, self.normalized_shape, weight, bias, self.eps).to(dtype)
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


def _normalized(input: Tensor, weight: Any, bias: Any, centered: bool, *settings: Any) -> Tensor:
    """The last setting says which dtype a model's own class gives: it is that class's `_Original`, or the dtype."""
    shape, eps, weight_offset, gather, original = settings
    op = "layer_norm" if centered else "rms_norm"
    if type(input) is ShardedTensor and get_ident() not in (group := form_of(input).group).connection.open_calls:
        group.ledger.note(op, {"the weight": weight, "the bias": bias})  # a model compares its own
    norm = validated_norm(input, centered, shape, weight, bias, eps)
    if weight_offset:
        norm = norm._replace(weight_offset=weight_offset)
    if norm.dtype is not None and original is not None:
        is_known = isinstance(original, torch.dtype)
        norm = norm._replace(dtype=original if is_known else original.result_dtype(input, weight, bias, norm.shape))
    return normalize(op, input, norm, gather)


class LayerNorm(_ParallelNorm, nn.LayerNorm):
    """An `nn.LayerNorm` that reduces a pending sum, adds its residual, normalises and gathers, all in one step.

    Make one with `from_module`. That also takes a model's own class, if it computes the same.

    Example:
        >>> norm = sharded.nn.LayerNorm.from_module(torch.nn.LayerNorm(4))
        >>> type(norm(sharded.ShardedTensor.from_partial(torch.ones(3, 4))))
        <class 'torch.Tensor'>
    """

    _replaces, _centered = nn.LayerNorm, True
    _formula = "weight * (x - mean(x)) / sqrt(var(x) + eps) + bias"


class RMSNorm(_ParallelNorm, nn.RMSNorm):
    """An `nn.RMSNorm` that reduces a pending sum, adds its residual, normalises and gathers, all in one step.

    Make one with `from_module`. That also takes a model's own class, if it computes the same or scales by 1 + weight.

    Example:
        >>> norm = sharded.nn.RMSNorm.from_module(torch.nn.RMSNorm(4))
        >>> type(norm(sharded.ShardedTensor.from_partial(torch.ones(3, 4))))
        <class 'torch.Tensor'>
    """

    _replaces, _centered = nn.RMSNorm, False
    _formula = "weight * x / sqrt(mean(x²) + eps)"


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
