"""`residual + pending`, which waits for the norm that usually follows so that both run as one step."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sharded.comm.sequence import rows_layout
from sharded.compat import dispatch_mode_count
from sharded.dispatch.call import Call, Operand, Step
from sharded.kernels.modes import is_observed, unobserved
from sharded.tensor.form import Form
from sharded.tensor.sharded_tensor import local_as, wrap_result
from sharded.tensor.state import defer_add, moved_local


def is_residual_add(a: Operand, b: Operand) -> bool:
    if bool(a.layout.pending) == bool(b.layout.pending):
        return False
    alike = (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) and a.is_contiguous and b.is_contiguous
    return alike and a.ndim > 1 and a.dtype.is_floating_point


def residual_add(call: Call, a: Operand, b: Operand) -> Step:
    group, op = call.group, call.op
    pending_slot = 0 if call.values[0].layout.pending else 1
    source, other = (a.layout, b.layout) if a.layout.pending else (b.layout, a.layout)
    target = rows_layout(source, other)
    deferred, settled = Form(group, source), Form(group, target)

    def step(values: Sequence[Any]) -> Tensor:
        if dispatch_mode_count() and is_observed():
            return unobserved(step)(values)
        pending, residual = values[pending_slot], values[1 - pending_slot]
        rows = local_as(residual, target, group, op)
        total = defer_add(pending, residual, rows, deferred, target)
        if total is None:
            return wrap_result(moved_local(pending, target, op, copy=True).add_(rows), settled)
        return total

    return step
