"""Products in fp16 that would leave a pending sum, forward or backward. They run in fp32, and round after the sum."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sharded.dispatch.call import Call, Step
from sharded.dispatch.recording import in_terms_of_other_ops, needs_of
from sharded.kernels import autocast
from sharded.layout.signatures import Solution
from sharded.tensor.sharded_tensor import rounded


def in_float32(call: Call, dtype: torch.dtype) -> Step:
    """Makes the same call on wider operands. Under autocast, torch would round them to `dtype` first."""
    run, wide = autocast.blind(call.bind(call.func)), torch.promote_types(dtype, torch.float32)

    def widen(value: Any) -> Any:
        return value.to(dtype).to(wide) if isinstance(value, Tensor) and value.dtype is not torch.bool else value

    return lambda values: run(list(map(widen, values)))


def with_wide_sums(call: Call, solution: Solution, step: Any, wide: Step, dtype: torch.dtype) -> Step:
    """`step` for the calls in which no rank computes only a term. `wide` gives the result in fp32 for the others."""

    def rounding(values: Sequence[Any]) -> Tensor:
        return rounded(wide(values), dtype, call.op)

    if solution.summed_axes:
        return in_terms_of_other_ops(rounding)
    needs = needs_of(dict.fromkeys(call.operands), solution, call.group.rank)
    get_terms = [call.slot(name) for name, need in zip(call.operands, needs, strict=True) if need.summed_over]
    narrow = step.recorded
    step.recorded = lambda values: (rounding if any(values[at].requires_grad for at in get_terms) else narrow)(values)
    return step
