"""These ops work element by element, with broadcasting."""

import cmath
from contextvars import ContextVar
from numbers import Complex
from typing import Any

from sharded.dispatch.call import Call, Operand, Step
from sharded.dispatch.registry import rule
from sharded.dispatch.steps import by_signature
from sharded.errors import NoRule
from sharded.kernels.wide import overflows_easily
from sharded.layout.signatures import OpSignature, pattern
from sharded.ops.residual import is_residual_add, residual_add

ACTIVATIONS = """
    relu relu6 leaky_relu elu selu celu gelu silu mish sigmoid logsigmoid hardsigmoid tanh hardtanh hardswish
    softplus softsign softshrink hardshrink tanhshrink threshold
"""
UNARY = """
    abs absolute acos acosh angle arccos arccosh arcsin arcsinh arctan arctanh asin asinh atan atanh bitwise_not ceil
    conj conj_physical cos cosh deg2rad digamma erf erfc erfinv exp exp2 expm1 fix floor frac frexp i0 isfinite isinf
    isnan isneginf isposinf isreal lgamma log log10 log1p log2 logical_not logit mvlgamma nan_to_num polygamma positive
    rad2deg real reciprocal resolve_conj resolve_neg round rsqrt sgn sign signbit sin sinc sinh sqrt square tan trunc
"""
SPECIAL = """
    airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 chebyshev_polynomial_t chebyshev_polynomial_u chebyshev_polynomial_v
    chebyshev_polynomial_w entr erfcx expit gammainc gammaincc gammaln hermite_polynomial_h hermite_polynomial_he i0e i1
    i1e laguerre_polynomial_l legendre_polynomial_p log_ndtr modified_bessel_i0 modified_bessel_i1 modified_bessel_k0
    modified_bessel_k1 multigammaln ndtr ndtri psi scaled_modified_bessel_k0 scaled_modified_bessel_k1
    shifted_chebyshev_polynomial_t shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v
    shifted_chebyshev_polynomial_w spherical_bessel_j0 xlog1py zeta
"""
SEVERAL_OPERANDS = """
    addcdiv addcmul arctan2 atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor clamp
    clamp_max clamp_min clip complex copy copysign eq fill float_power fmax fmin gcd ge greater greater_equal gt
    heaviside hypot igamma igammac isclose lcm ldexp le lerp less less_equal logaddexp logaddexp2 logical_and logical_or
    logical_xor lt masked_fill maximum minimum ne nextafter not_equal polar pow xlogy zero
"""

_LARGEST_FACTOR = 2**16

# Checking a tensor would make a GPU wait, so code that knows this of its plain factors says so.
PLAIN_FACTORS_ARE_FINITE = ContextVar("plain_factors_are_finite", default=False)


def with_in_place(names: str) -> str:
    return " ".join(f"{name} {name}_" for name in names.split()) + " "


def operators(names: str) -> str:
    return " ".join(f"__{name}__ __r{name}__ __i{name}__" for name in names.split()) + " "


def elementwise(call: Call, linear: str = "") -> OpSignature:
    """Pending sums stay pending through the operands in `linear`, except in a write, which needs the value."""
    inputs = dict.fromkeys(call.operands, "...")
    if call.op not in ("neg", "negative") and any(overflows_easily(each.dtype) for each in call.operands.values()):
        linear = ""  # terms that cancel could overflow on their own
    if call.writes:
        return OpSignature(inputs, ["..."], mutates="input")
    return OpSignature(inputs, ["..."], linear=linear)


def is_finite(value: Any) -> bool:
    # Terms of opposite signs times infinity would add up to NaN.
    return isinstance(value, Complex) and cmath.isfinite(value)


def is_modest(factor: Any) -> bool:
    """Whether a sum's terms may be scaled by it. With a huge one, terms that cancel would overflow on their own."""
    return is_finite(factor) and abs(factor) <= _LARGEST_FACTOR


def _is_inexact(operand: Any) -> bool:
    return isinstance(operand, Operand) and (operand.dtype.is_floating_point or operand.dtype.is_complex)


@rule(
    with_in_place(ACTIVATIONS + UNARY + SPECIAL + SEVERAL_OPERANDS)
    + operators("abs pos invert pow and or xor lshift rshift eq ne lt le gt ge")
    + "__rdiv__ __rtruediv__",
    segments=True,
)
def nonlinear(call: Call, input: Any = None, other: Any = None, *rest: Any, **options: Any) -> OpSignature:
    """These need no communication."""
    return elementwise(call)


@rule("where", segments=True)
def where(call: Call, *operands: Any, **named: Any) -> OpSignature:
    """These need no communication."""
    if len(call.values) != 3:
        raise NoRule  # with one argument it is `nonzero`
    return elementwise(call)


@rule("prelu", segments=True)
def prelu(call: Call, input: Operand, weight: Operand) -> OpSignature:
    """These need no communication."""
    channels = "d1" if weight.layout.numel > 1 and input.ndim > 1 else "1"
    inputs = {"input": pattern(input.ndim), "weight": channels if weight.ndim else ""}
    return OpSignature(inputs, [pattern(input.ndim)])


@rule(with_in_place("neg negative") + "__neg__", segments=True)
def neg(call: Call, input: Operand) -> OpSignature:
    """Negating needs no communication, and a pending sum stays pending."""
    return elementwise(call, "input")


@rule(with_in_place("add sub subtract rsub") + operators("add sub"), segments=True)
def add(call: Call, input: Any, other: Any, *rest: Any, alpha: Any = 1) -> OpSignature | Step:
    """Adding needs no communication. The sum of two pending sums stays pending, and `residual + pending` may be
    deferred until a norm.
    """
    if not (isinstance(input, Operand) and isinstance(other, Operand) and input.dtype == other.dtype):
        return elementwise(call)
    if call.op in ("add", "radd") and len(call.values) == 2 and not call.has_segments and is_residual_add(input, other):
        return residual_add(call, input, other)
    return elementwise(call, "input other" if is_modest(alpha) else "")


@rule(with_in_place("mul multiply") + operators("mul"), segments=True)
def mul(call: Call, input: Any, other: Any) -> OpSignature | Step:
    """Multiplying needs no communication. A pending sum times a number of modest size stays pending."""
    if _is_inexact(input) and _is_inexact(other) and input.sharded != other.sharded and not call.writes:
        name = "input" if input.sharded else "other"
        if call.operands[name].layout.pending:
            # The step that is always right comes first, since a question takes the first as its answer.
            reducing, keeping = (by_signature(call, elementwise(call, linear)) for linear in ("", name))
            return lambda values: (keeping if PLAIN_FACTORS_ARE_FINITE.get() else reducing)(values)
    if _is_inexact(input) and is_modest(other):
        return elementwise(call, "input")
    return elementwise(call, "other" if is_modest(input) and _is_inexact(other) else "")


@rule(with_in_place("div divide true_divide") + "__truediv__ __itruediv__ __idiv__", segments=True)
def div(call: Call, input: Any, other: Any, *, rounding_mode: str | None = None) -> OpSignature | Step:
    """Dividing needs no communication. A pending sum divided by a number that is not tiny stays pending."""
    if rounding_mode is not None:
        return whole_division(call, input, other)
    is_linear = _is_inexact(input) and is_finite(other) and other != 0 and is_modest(1 / other)
    return elementwise(call, "input" if is_linear else "")


@rule(with_in_place("floor_divide remainder fmod") + operators("floordiv mod"), segments=True)
def whole_division(call: Call, input: Any, other: Any) -> Step:
    """No tensor data travels, but CPU ranks tell each other of an integer division by zero."""
    integers = all(not _is_inexact(each) and each.device.type == "cpu" for each in call.operands.values())
    return by_signature(call, elementwise(call), may_fail=integers)
