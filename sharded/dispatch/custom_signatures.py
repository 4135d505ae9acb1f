"""Checks a user's Signature against the op's parameters, and completes it for the solver."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from sharded import compat
from sharded.layout.signatures import OpSignature, Signature


class Parameters(NamedTuple):
    """The last three are known only for an op with a schema."""

    op: str
    signature: inspect.Signature
    has_schema: bool = False
    required_tensors: Sequence[str] = ()
    others: Sequence[str] = ()  # that never hold a tensor
    written: Sequence[str] = ()


def parameters_of(op: Callable[..., Any]) -> Parameters:
    schema = next(iter(compat.schemas(op).values()), None)
    if schema is None:
        # Torch's built-in functions have no signature, but it keeps a stand-in for each.
        described = torch.overrides.get_testing_overrides().get(op, op) if not inspect.isfunction(op) else op
        return Parameters(getattr(op, "__name__", repr(op)), inspect.signature(described))
    arguments, parameter = schema.arguments, inspect.Parameter
    signature = inspect.Signature(
        [
            parameter(
                each.name,
                parameter.KEYWORD_ONLY if each.kwarg_only else parameter.POSITIONAL_OR_KEYWORD,
                default=each.default_value if each.has_default_value() else parameter.empty,
            )
            for each in arguments
        ]
    )
    return Parameters(
        schema.name,
        signature,
        True,
        [each.name for each in arguments if str(each.type) in ("Tensor", "List[Tensor]")],
        [each.name for each in arguments if "Tensor" not in str(each.type)],
        [each.name for each in arguments if each.alias_info and each.alias_info.is_write],
    )


def check_signature(signature: Signature, parameters: Parameters) -> None:
    op, inputs, outputs = parameters.op, signature.inputs, signature.outputs
    if not isinstance(inputs, Mapping) or not isinstance(outputs, list | tuple):
        raise ValueError(f"{op}: a Signature takes a dict of input patterns and a list of output patterns")
    for name in inputs:
        if name not in parameters.signature.parameters:
            raise ValueError(f"{op} has no parameter {name!r}; it has {', '.join(parameters.signature.parameters)}")
        if name in parameters.others:
            raise ValueError(f"{op}: the parameter {name!r} is not a tensor, so it can't have a pattern")
    for name in parameters.required_tensors:
        if name not in inputs:
            raise ValueError(f"{op}: the signature has no pattern for the tensor parameter {name!r}")
    named = {**{repr(name): each for name, each in inputs.items()}, **{f"output {n}": p for n, p in enumerate(outputs)}}
    for name, pattern in named.items():
        words = pattern.split() if isinstance(pattern, str) else [""]
        if words.count("...") > 1 or not all(word.isidentifier() or word in ("...", "1") for word in words):
            raise ValueError(
                f"{op}: the pattern of {name} is {pattern!r}; write labels between spaces, with at most one '...'"
            )
    labels = {word for pattern in named.values() for word in pattern.split() if word.isidentifier()}
    for field, text in ("whole", signature.whole), ("summed", signature.summed):
        if not isinstance(text, str) or not labels.issuperset(text.split()):
            raise ValueError(f"{op}: {field}={text!r} must be labels from the patterns, between spaces")


def for_solver(signature: Signature, written: Sequence[str]) -> OpSignature:
    """`signature` has a pattern for each tensor of one call. Written operands become outputs, before the op's own."""
    inputs = [pattern.split() for pattern in signature.inputs.values()]
    known = {"...", "1"}.union(*inputs)
    outputs = [signature.inputs[name] for name in written] + list(signature.outputs)
    if not outputs:  # a Python function, which may write any operand
        outputs = [" ".join(word for word in inputs[0] if all(word in words for words in inputs))]
    # A scalar may lie on one rank, and the result of a broadcast need not fit the target.
    keeps_layout = written and signature.inputs[written[0]].split() and "..." not in signature.inputs[written[0]]
    diagonals = [word for words in (*inputs, *map(str.split, outputs)) for word in words if words.count(word) > 1]
    # An operand without the label might be added, as a bias is, and would then count once for each rank.
    summed = [label for label in signature.summed.split() if not written and all(label in words for words in inputs)]
    return OpSignature(
        signature.inputs,
        [" ".join(word if word in known else "?" for word in pattern.split()) for pattern in outputs],
        whole=" ".join([signature.whole, *diagonals]),
        summed=" ".join(summed),
        mutates=written[0] if keeps_layout else "",
    )
