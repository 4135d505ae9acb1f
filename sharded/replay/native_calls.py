"""Finds prepared native calls that compute what a recorded call does. A run of them needs no Python in between.

That is how a replay fuses. A rotary embedding or a gated activation is whichever pointwise ops the model uses for it,
so no pattern has to be matched.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sharded.kernels import linear, prepared
from sharded.kernels.packed_linear import grouped_product, prepared_grouped_product
from sharded.replay.calls import Call
from sharded.replay.simplifying import ATTENTION
from sharded.replay.torch_calls import ADD_NORM, COPIES

aten = torch.ops.aten

# Beyond this, torch's threads and vector code win back what its dispatch costs.
_MOST_ELEMENTS = 1 << 16


def prepared_calls(call: Call) -> list[Any] | None:
    """`call` has got tensors in place of its views."""
    prepare = _PREPARERS.get(call.function)
    found = prepare and prepare(*(call.written or call.results), *call.args, **call.kwargs)
    calls = found if isinstance(found, list) else [found]
    return calls if calls and all(each is not None for each in calls) else None


def _pointwise(name: str, out: Tensor, a: Any, b: Any = None, *, alpha: Any = 1) -> Any:
    takes = alpha == 1 and isinstance(a, Tensor) and out.numel() <= _MOST_ELEMENTS
    return prepared.pointwise(name, out, a, b) if takes else None


def _gelu(out: Tensor, x: Tensor, *, approximate: str = "none") -> Any:
    return _pointwise("gelu_tanh" if approximate == "tanh" else "gelu", out, x)


def _power(out: Tensor, x: Tensor, exponent: Any) -> Any:
    return _pointwise({2: "square", -0.5: "rsqrt"}[exponent], out, x) if exponent in (2, -0.5) else None


def _mean(out: Tensor, x: Tensor, dims: Sequence[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return prepared.mean(out, x) if dims in ([-1], [x.ndim - 1]) and dtype is None else None


def _cat(out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Any:
    parts = [each for each in parts if each.numel()]
    places = out.split([each.shape[dim] for each in parts], dim) if parts else ()
    return [_pointwise("copy", *pair) for pair in zip(places, parts, strict=True)]


def _product(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return prepared.linear(x, [weight.T], bias, out) if len(x) <= linear.most_tokens(x.dtype) else None


def _product_with_bias(out: Tensor, bias: Tensor, x: Tensor, weight: Tensor, **factors: Any) -> Any:
    return None if factors or bias.ndim != 1 else _product(out, x, weight, bias)


def _grouped_product(out: Tensor, x: Tensor, weights: Tensor, offsets: Any = None, *others: Any, **options: Any) -> Any:
    takes = not others and not options and x.ndim == 2 and weights.ndim == 3
    return prepared_grouped_product(out, x, weights.mT, offsets) if takes else None


def _attention(
    out: Tensor,
    sums: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if sums is not None or dropout_p or is_causal:
        return None
    return prepared.attention(query, key, value, attn_mask, query.shape[-1] ** -0.5 if scale is None else scale, out)


_POINTWISE = ("neg", "rsqrt", "sigmoid", "tanh", "silu", "relu")
_BINARY = ("add", "sub", "mul", "div")

# Each takes what the call writes, and then its arguments.
_PREPARERS: dict[Any, Callable[..., Any]] = {
    **{getattr(aten, name).default: partial(_pointwise, name) for name in _POINTWISE},
    **{getattr(aten, name + suffix).Tensor: partial(_pointwise, name) for name in _BINARY for suffix in ("", "_")},
    **dict.fromkeys(COPIES, lambda out, x, **_: _pointwise("copy", out, x)),
    aten.copy_.default: lambda out, _, x, *__: _pointwise("copy", out, x),
    aten.gelu.default: _gelu,
    aten.pow.Tensor_Scalar: _power,
    aten.mean.dim: _mean,
    aten.cat.default: _cat,
    aten.index_copy_.default: lambda _, target, dim, *args: prepared.index_copy(target, dim % target.ndim, *args),
    aten.index_select.default: lambda out, x, dim, index: prepared.index_select(out, x, dim % (x.ndim or 1), index),
    aten.mm.default: _product,
    aten.addmm.default: _product_with_bias,
    aten._grouped_mm.default: _grouped_product,
    ATTENTION: _attention,
    ADD_NORM: lambda normed, total, x, residual, norm: prepared.add_norm(x, residual, norm, normed, total),
    inspect.unwrap(linear.run_kernel): lambda out, x, weights, bias, *_: prepared.linear(x, weights, bias, out),
    inspect.unwrap(grouped_product): prepared_grouped_product,
}
