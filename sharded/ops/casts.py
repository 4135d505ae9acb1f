"""These ops copy or convert a tensor. Where torch would return the tensor itself, so do they."""

from typing import Any

from torch import Tensor

from sharded.dispatch.call import Call, Operand, Step
from sharded.dispatch.registry import rule
from sharded.dispatch.steps import by_signature, solve_call
from sharded.layout.signatures import OpSignature
from sharded.tensor.state import local_of


def _copying(call: Call, linear: str = "") -> Step:
    def convert(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = call.func(input, *args, **kwargs)
        # The whole tensor needs a copy here, even if this rank's shard happens to be contiguous already.
        return result.clone() if result is input else result

    signature = OpSignature({"input": "..."}, ["..."], linear=linear)
    solution = solve_call(call, signature)
    call.runs_on_shards(solution)
    return by_signature(call, signature, lambda solution: convert, solution=solution)


@rule("clone contiguous", segments=True)
def clone(call: Call, input: Operand, *args: Any, **kwargs: Any) -> Step:
    """Copying needs no communication, and a pending sum stays pending."""
    return _copying(call, linear="input")


@rule(
    "to type type_as cpu cuda float double half bfloat16 chalf cfloat cdouble bool byte char short int long",
    first_operand_only=True,
    segments=True,
)
def cast(call: Call, input: Operand, *args: Any, **kwargs: Any) -> Step:
    """These need no communication."""
    if call.op == "type" and all(value is None for value in (*args, *kwargs.values())):
        return lambda values: local_of(values[0]).type()
    return _copying(call)
