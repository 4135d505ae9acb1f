"""Turns a signature into the step that runs a call: move the operands, run the local op, wrap the result."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sharded.call import Call, Operand, Step
from sharded.form import Form, dense_strides, dim_order
from sharded.rules import Plan, Signature, solve
from sharded.tensor import ShardedTensor, local_as, wrap

# Given the plan, makes what runs on the shards in place of torch's op. It takes that op's arguments.
LocalOp = Callable[[Plan], Callable[..., Any]]


def plan_for(call: Call, signature: Signature) -> Plan:
    layouts = {name: operand.layout for name, operand in call.operands.items() if name in signature.inputs}
    return solve(call.op, signature, layouts)


def localize(call: Call, signature: Signature, plan: Plan) -> Callable[[Sequence[Any]], list[Any]]:
    """Makes the function that replaces each operand by this rank's part of it, moved as `plan` says."""
    group, op = call.group, call.op
    in_place, moved = [], []
    for name, operand in call.operands.items():
        target = plan.inputs.get(name, operand.layout)
        if operand.sharded and target is operand.layout:
            in_place.append(call.slot(name))
        else:
            moved.append((call.slot(name), target))
    counted_elsewhere = group.mesh.position(group.rank, plan.summed_axes) > 0
    zeroed = [call.slot(name) for name in signature.added.split() if counted_elsewhere and name in call.operands]

    def run(values: Sequence[Any]) -> list[Any]:
        shards = list(values)
        for slot in in_place:
            shards[slot] = shards[slot]._local
        for slot, target in moved:
            shards[slot] = local_as(shards[slot], target, group, op)
        for slot in zeroed:
            shards[slot] = torch.zeros_like(shards[slot])
        return shards

    return run


def by_signature(
    call: Call, signature: Signature, local: LocalOp | None = None, *, rehearse: bool = True, may_fail: bool = False
) -> Step:
    """`may_fail` is for ops that raise on bad values, which only some ranks may hold: then all ranks are told."""
    plan = plan_for(call, signature)
    (layout,), strides = plan.outputs, None
    if rehearse:
        result, arguments = call.rehearse(Operand.miniature)
        if result is NotImplemented:
            return lambda values: NotImplemented
        if not signature.mutates:
            for name, argument in arguments.items():
                if result is argument:
                    slot = call.slot(name)
                    return lambda values: values[slot]
        if not result.is_contiguous():
            strides = dense_strides(layout.shape, dim_order(result.stride()))

    to_shards, run = localize(call, signature, plan), call.bind(local(plan) if local else call.func)
    if may_fail and not all(target.is_whole for target in plan.inputs.values()):
        run = _failing_together(call, run)
    if signature.mutates:
        return _writing_step(call, call.slot(signature.mutates), to_shards, run)
    form = Form(call.group, layout, strides)
    if layout.is_whole:
        return lambda values: form.arrange(run(to_shards(values)))
    if form.is_contiguous:
        return lambda values: wrap(run(to_shards(values)).contiguous(), form)
    return lambda values: wrap(form.arrange(run(to_shards(values))), form)


def _failing_together(call: Call, run: Step) -> Step:
    return lambda shards: call.group.together(call.op, lambda: (run(shards), {}))


def _writing_step(call: Call, written: int, to_shards: Callable[[Sequence[Any]], list[Any]], run: Step) -> Step:
    read = [
        call.slot(name) for name, operand in call.operands.items() if operand.sharded and call.slot(name) != written
    ]

    def step(values: Sequence[Any]) -> Tensor:
        target, shards = values[written], to_shards(values)
        if isinstance(target, ShardedTensor) and target._memory:
            for slot in read:
                # Torch refuses operands that overlap the target, but here only some ranks would notice.
                if values[slot]._memory is target._memory and values[slot] is not target:
                    shards[slot] = shards[slot].clone()
        run(shards)
        return target

    return step
