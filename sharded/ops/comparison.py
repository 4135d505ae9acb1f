"""These ops compare two whole tensors, and give every rank the same answer."""

from collections.abc import Sequence
from typing import Any

import torch

from sharded.dispatch.call import Call, Operand, Step
from sharded.dispatch.registry import rule
from sharded.dispatch.steps import localize, solve_call
from sharded.layout.signatures import OpSignature

SIGNATURE = OpSignature({"input": "...", "other": "..."}, ["..."])


@rule("allclose equal", segments=True)
def compare(call: Call, input: Operand, other: Operand, *args: Any, **kwargs: Any) -> Step:
    """Each rank compares its own shards, and one flag travels."""
    if call.op == "equal" and isinstance(other, Operand) and input.shape != other.shape:
        return lambda values: False
    solution = solve_call(call, SIGNATURE)
    call.rehearse()
    to_shards, run = localize(call, SIGNATURE, solution), call.bind(call.func)

    def step(values: Sequence[Any]) -> bool:
        differs = torch.tensor(int(not run(to_shards(values))), device=input.device)
        return not call.group.reduce(differs, call.op)

    return step
