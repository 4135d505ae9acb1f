"""These ops multiply matrices. The operands may be split by batch, row or column, or on the dim that is summed over."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

from sharded.dispatch.call import Call, Operand, Step
from sharded.dispatch.registry import internal, rule
from sharded.dispatch.steps import by_signature
from sharded.errors import NoRule
from sharded.kernels.wide import for_wide_gradient, wide_linear
from sharded.layout.signatures import OpSignature, Solution
from sharded.ops.fused import wanted_splits
from sharded.ops.pointwise import is_finite

# The two factors' patterns, and the product's.
_PRODUCTS = {
    "bmm": ("batch row inner", "batch inner column", "batch row column"),
    "mm": ("row inner", "inner column", "row column"),
    "mv": ("row inner", "inner", "row"),
    "dot": ("inner", "inner", ""),
    "outer": ("row", "column", "row column"),
    "addbmm": ("batch row inner", "batch inner column", "row column"),
}
_SAME_AS = {"vdot": "dot", "ger": "outer", "addmm": "mm", "baddbmm": "bmm", "addmv": "mv", "addr": "outer"}


def _product(call: Call, term: str = "") -> OpSignature:
    op = call.op.rstrip("_")
    *factors, result = _PRODUCTS[_SAME_AS.get(op, op)]
    # Positional operands come first, and torch's names for the others (mat, vec; batch1, batch2) sort into their order.
    names = sorted(call.operands, key=lambda name: (min(call.slot(name), call.positional), name != "input", name))
    patterns = [result, *factors] if term else factors
    if len(names) != len(patterns) or names[0] != "input":
        raise NoRule
    summed = "inner batch" if op == "addbmm" else "inner"
    inputs = dict(zip(names, patterns, strict=True))
    options: dict[str, Any] = {"added": term, "broadcast": term, "factors": " ".join(names[-2:])}
    return OpSignature(inputs, [result], summed=summed, mutates=call.mutates, **options)


@rule("bmm mm mv dot vdot outer ger")
def product(call: Call, input: Operand, mat2: Operand | None = None, **named: Operand) -> OpSignature:
    """These need no communication. If the dim that is summed over is split, the result is a pending sum."""
    if len(call.values) != 2:
        raise NoRule
    return _product(call)


@rule("addmm addmm_ baddbmm baddbmm_ addbmm addbmm_ addmv addmv_ addr addr_", segments=True)
def add_product(call: Call, input: Operand, *factors: Operand, beta: Any = 1, alpha: Any = 1, **named: Operand) -> Step:
    """These need no communication. If the dim that is summed over is split, the result is a pending sum."""
    if len(factors) + len(named) != 2 or not (is_finite(alpha) and is_finite(beta)):
        raise NoRule
    if call.has_segments and not call.writes:  # only a write lies as its target does, and so leaves no sum
        raise NoRule
    run, slot = call.bind(call.func), call.slot("input")

    def local(solution: Solution) -> Callable[..., Tensor]:
        # With nothing to contract, torch's addmv would return the term as it is, and not broadcast it.
        shape = solution.outputs[0].local_shape(call.group.rank)
        return call.unbind(lambda shards: run([*shards[:slot], shards[slot].expand(shape), *shards[slot + 1 :]]))

    return by_signature(call, _product(call, "input"), local)


@rule("matmul linalg.matmul __matmul__ __rmatmul__")
def matmul(call: Call, input: Operand, other: Any) -> OpSignature | Step:
    """These need no communication. If the dim that is summed over is split, the result is a pending sum."""
    if not isinstance(other, Operand):
        refusal, _ = call.rehearse()
        return lambda values: refusal
    first, second = ("other", "input") if call.op == "rmatmul" else ("input", "other")
    left, row = ("inner", "") if call.operands[first].ndim == 1 else ("... row inner", "row")
    right, column = ("inner", "") if call.operands[second].ndim == 1 else ("... inner column", "column")
    return OpSignature({first: left, second: right}, [f"... {row} {column}"], summed="inner", factors="input other")


def _is_fused_layer(call: Call, input: Operand, weight: Operand) -> bool:
    """Of a model that keeps the layer's class. As our own layers do, it takes or gives features in segments."""
    dim, split = weight.layout.segmented_dim, input.layout.splits[-1] if input.ndim else None
    if dim is None or weight.ndim != 2 or weight.layout.splits[dim] not in wanted_splits(call.group, weight.shape[dim]):
        return False
    if dim == 0:
        return not input.sharded
    return split == weight.layout.splits[1] and not (weight.layout.has_repeats or input.layout.pending)


def _linear_signature(call: Call, input: Operand, weight: Operand, bias: Operand | None = None) -> OpSignature:
    if call.has_segments and not _is_fused_layer(call, input, weight):
        raise NoRule
    features = "out_features" if weight.ndim != 1 else ""
    inputs = {"input": "... in_features", "weight": f"{features} in_features", "bias": f"... {features}"}
    return OpSignature(
        inputs, [f"... {features}"], summed="in_features", added="bias", broadcast="bias", factors="input weight"
    )


_wide_linear = internal("linear", wide_linear, segments=True)(_linear_signature)


def _with_wide_gradients(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _wide_linear(*map(for_wide_gradient, (input, weight, bias)))


@rule("F.linear", segments=True)
def linear(call: Call, input: Operand, weight: Operand, bias: Operand | None = None) -> Step:
    """These need no communication. If the dim that is summed over is split, the result is a pending sum."""
    # An internal rule needs an operand that is still sharded after its cast.
    is_usual = weight.ndim == 2 and any(each.layout.split_dims for each in call.operands.values())
    wide = call.bind(_with_wide_gradients) if is_usual else True
    return by_signature(call, _linear_signature(call, input, weight, bias), wide=wide)


@rule("einsum", lists=True)
def einsum(call: Call, equation: str, *operands: Any) -> OpSignature:
    """These need no communication. If the dim that is summed over is split, the result is a pending sum."""
    if not isinstance(equation, str):
        raise NoRule
    call.rehearse()  # torch checks the equation
    left, arrow, right = equation.replace(" ", "").partition("->")
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    inputs, diagonals = {}, []
    for name, term in zip(call.operands, left.split(","), strict=True):
        inputs[name] = re.findall(r"\.\.\.|\w", term)
        diagonals += [letter for letter in inputs[name] if inputs[name].count(letter) > 1]
    sizes = {name: _letter_sizes(words, call.operands[name].shape) for name, words in inputs.items()}
    longer = {letter for each in sizes.values() for letter, size in each.items() if size != 1}
    patterns = {  # a letter of size 1 broadcasts
        name: " ".join("1" if word in longer and sizes[name][word] == 1 else word for word in words)
        for name, words in inputs.items()
    }
    # An operand without the letter would multiply each rank's term, and infinity times an empty term's 0 is NaN.
    in_all = set.intersection(*(set(each.split()) for each in patterns.values()))
    summed = " ".join(letter for letter in sorted(in_all) if letter.isalpha() and letter not in right)
    result = " ".join(re.findall(r"\.\.\.|\w", right))
    return OpSignature(patterns, [result], whole=" ".join(diagonals), summed=summed, factors=" ".join(patterns))


def _letter_sizes(words: list[str], shape: tuple[int, ...]) -> dict[str, int]:
    at = words.index("...") if "..." in words else len(words)
    return dict(zip(words[:at], shape, strict=False)) | dict(zip(words[:at:-1], shape[::-1], strict=False))
