"""Matrix products. Batch, row and column splits are local, and a split contraction leaves a pending sum."""

from typing import Any

from sharded.call import Call, Operand, Step
from sharded.dispatch import rule
from sharded.rules import Signature


@rule("bmm")
def bmm(call: Call, input: Operand, mat2: Operand, *, out: None = None) -> Signature:
    return Signature({"input": "batch row inner", "mat2": "batch inner column"}, ["batch row column"], summed="inner")


@rule("mm")
def mm(call: Call, input: Operand, mat2: Operand, *, out: None = None) -> Signature:
    return Signature({"input": "row inner", "mat2": "inner column"}, ["row column"], summed="inner")


@rule("matmul __matmul__")
def matmul(call: Call, input: Operand, other: Any, *, out: None = None) -> Signature | Step:
    if not isinstance(other, Operand):
        refusal, _ = call.rehearse(Operand.miniature)
        return lambda values: refusal
    left, row = ("inner", "") if input.ndim == 1 else ("... row inner", "row")
    right, column = ("inner", "") if other.ndim == 1 else ("... inner column", "column")
    return Signature({"input": left, "other": right}, [f"... {row} {column}"], summed="inner")


@rule("F.linear")
def linear(call: Call, input: Operand, weight: Operand, bias: Operand | None = None) -> Signature:
    features = "out_features" if weight.ndim != 1 else ""
    inputs = {"input": "... in_features", "weight": f"{features} in_features", "bias": f"... {features}"}
    if bias is not None and features and bias.shape[-1:] in ((), (1,)) and weight.shape[:1] != bias.shape[-1:]:
        inputs["bias"] = "... 1" if bias.ndim else ""
    return Signature(inputs, [f"... {features}"], summed="in_features", added="bias")
