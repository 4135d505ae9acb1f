"""Ops that work element by element, with broadcasting."""

import cmath
from numbers import Complex
from typing import Any

import torch
from torch import Tensor

from sharded.call import Call, Operand, Step
from sharded.dispatch import handler, rule
from sharded.errors import ShardingError
from sharded.ops.residual import is_residual_add, residual_add
from sharded.rules import Signature
from sharded.steps import by_signature

ACTIVATIONS = """
    relu relu6 leaky_relu elu selu celu gelu silu mish sigmoid logsigmoid hardsigmoid tanh hardtanh hardswish
    softplus softsign softshrink hardshrink tanhshrink threshold
"""
OTHERS = "masked_fill nan_to_num abs exp log sqrt rsqrt square reciprocal pow clamp copy fill zero"


def with_in_place(names: str) -> str:
    return " ".join(f"{name} {name}_" for name in names.split())


def elementwise(call: Call, linear: str = "") -> Signature:
    """Pending sums stay pending through the operands in `linear`, except in a write, which needs the value."""
    inputs = dict.fromkeys(call.operands, "...")
    return Signature(inputs, ["..."], mutates="input") if call.writes else Signature(inputs, ["..."], linear=linear)


def _is_finite(value: Any) -> bool:
    # Terms of opposite signs times infinity would add up to NaN.
    return isinstance(value, Complex) and cmath.isfinite(value)


def _is_inexact(operand: Any) -> bool:
    return isinstance(operand, Operand) and (operand.dtype.is_floating_point or operand.dtype.is_complex)


@rule(with_in_place(ACTIVATIONS + OTHERS) + " __abs__ __pow__ __rpow__ __ipow__ __rdiv__ __rtruediv__")
def nonlinear(call: Call, input: Any, other: Any = None, *rest: Any, **options: Any) -> Signature:
    return elementwise(call)


@rule(with_in_place("neg negative") + " __neg__")
def neg(call: Call, input: Operand, **options: Any) -> Signature:
    return elementwise(call, "input")


@rule(with_in_place("add sub subtract") + " rsub __add__ __radd__ __iadd__ __sub__ __rsub__ __isub__")
def add(call: Call, input: Any, other: Any, *rest: Any, alpha: Any = 1, **options: Any) -> Signature | Step:
    if not (isinstance(input, Operand) and isinstance(other, Operand) and input.dtype == other.dtype):
        return elementwise(call)
    if call.op in ("add", "radd") and len(call.values) == 2 and is_residual_add(input, other):
        return residual_add(call, input, other)
    return elementwise(call, "input other" if _is_finite(alpha) else "")


@rule(with_in_place("mul multiply") + " __mul__ __rmul__ __imul__")
def mul(call: Call, input: Any, other: Any, **options: Any) -> Signature:
    if _is_inexact(input) and _is_finite(other):
        return elementwise(call, "input")
    return elementwise(call, "other" if _is_finite(input) and _is_inexact(other) else "")


@rule(with_in_place("div divide true_divide") + " __truediv__ __itruediv__ __idiv__")
def div(call: Call, input: Any, other: Any, *, rounding_mode: str | None = None, **options: Any) -> Step:
    scales = rounding_mode is None and _is_inexact(input) and _is_finite(other) and other != 0
    integers = rounding_mode is not None and not (_is_inexact(input) or _is_inexact(other))
    may_divide_by_zero = integers and isinstance(other, Operand) and other.device.type == "cpu"
    return by_signature(call, elementwise(call, "input" if scales else ""), may_fail=may_divide_by_zero)


@handler("F.dropout")
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    torch.nn.functional.dropout(torch.empty(0), p, training)  # checks p
    if training and p:
        raise ShardingError("dropout has no sharding rule in training mode; call .eval() on the model")
    return input
