"""Turns a signature into the step that runs a call: move the operands, run the local op, wrap the result."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.comm import Group
from sharded.comm.reshard import reshard
from sharded.dispatch.call import Call, StandIn, Step, miniature_of
from sharded.dispatch.half_sums import in_float32, with_wide_sums
from sharded.dispatch.local_step import local_step
from sharded.dispatch.recording import region_step
from sharded.errors import NoRule
from sharded.kernels import autocast
from sharded.kernels.modes import unobserved
from sharded.kernels.wide import overflows_easily
from sharded.layout import Layout
from sharded.layout.signatures import OpSignature, Solution, solve
from sharded.tensor.form import Form, contiguous_form, dense_strides, dim_order
from sharded.tensor.sharded_tensor import ShardedTensor, local_as, wrap_result
from sharded.tensor.state import is_shared, local_of, share_memory

# Given the solution, makes what runs on the shards in place of torch's op. It takes that op's arguments.
LocalOp = Callable[[Solution], Callable[..., Any]]


def solve_call(call: Call, signature: OpSignature) -> Solution:
    layouts = {name: operand.layout for name, operand in call.operands.items() if name in signature.inputs}
    return solve(call.op, signature, layouts)


def localize(call: Call, signature: OpSignature, solution: Solution) -> Callable[[Sequence[Any]], list[Any]]:
    """Makes the function that replaces each operand by this rank's part of it, moved as the solution says."""
    group, op = call.group, call.op
    in_place, moved = [], []
    for name, operand in call.operands.items():
        target = solution.inputs.get(name, operand.layout)
        if operand.sharded and target is operand.layout:
            in_place.append(call.slot(name))
        else:
            moved.append((call.slot(name), target))
    # A bias that is added to a pending sum must count once, so all ranks but the first add zeros.
    counted_elsewhere = call.grid.position(group.rank, solution.summed_axes) > 0
    zeroed = [call.slot(name) for name in signature.added.split() if counted_elsewhere and name in call.operands]

    def run(values: Sequence[Any]) -> list[Any]:
        shards = list(values)
        for slot in in_place:
            shards[slot] = local_of(shards[slot])
        for slot, target in moved:
            shards[slot] = local_as(shards[slot], target, group, op)
        for slot in zeroed:
            shards[slot] = torch.zeros_like(shards[slot])
        return shards

    return run


@unobserved
def by_signature(
    call: Call,
    signature: OpSignature,
    local: LocalOp | None = None,
    *,
    solution: Solution | None = None,
    rehearse: StandIn | bool = True,
    may_fail: bool = False,
    wide: Step | bool = False,
) -> Step:
    """The step for a call that `signature` describes. A single output pattern serves all of an op's results.

    Args:
        local: Makes what runs on the shards in place of torch's op.
        solution: Replaces the solver's.
        rehearse: Whether to try torch's op on stand-ins first, or a function that makes those.
        may_fail: The op raises on bad values, which only some ranks may hold. All ranks are then told.
        wide: Whether the op sums in fp32 for operands in fp16, as all with `factors` do. Or a step that gives its
            result in fp32 more quickly than widening all operands would.
    """
    solution = solution or solve_call(call, signature)
    if not (local or may_fail):
        call.runs_on_shards(solution)
    stand_in = rehearse if callable(rehearse) else miniature_of
    result, arguments = call.rehearse(stand_in) if rehearse else (None, {})
    if result is NotImplemented:
        return lambda values: NotImplemented
    examples: list[Any] = list(result) if isinstance(result, tuple) else [result]
    if rehearse and not signature.mutates:
        for name in call.operands:
            if result is arguments[name]:
                return itemgetter(call.slot(name))
            for example in examples:
                if compat.is_alias(example, arguments[name]):
                    raise NoRule  # a view, such as the real part of a complex tensor

    layouts = solution.outputs * len(examples) if len(solution.outputs) == 1 else solution.outputs
    if signature.open_ended:
        layouts = [_extended(*pair) for pair in zip(layouts, examples, strict=True)]
    forms = [_form_like(call.group, *pair) for pair in zip(layouts, examples, strict=True)]
    func = local(solution) if local else call.func
    rank = call.group.rank
    if local and compat.is_autocast_on():
        func = autocast.in_place_of(lambda: call.rehearse(stand_in)[0], func) if rehearse else autocast.blind(func)
    takes_empty_shards = (local or list(signature.outputs) == ["..."]) and not signature.open_ended
    idle = rehearse and not takes_empty_shards and all(0 in form.layout.local_shape(rank) for form in forms)
    special = idle or may_fail or signature.mutates or isinstance(result, tuple) or solution.summed_axes
    run = call.bind(func)
    if idle:
        run = _nothing_to_do(
            [
                (form.layout.local_shape(rank), each.dtype, each.device)
                for form, each in zip(forms, examples, strict=True)
            ],
            result,
        )
    if may_fail and not all(target.is_whole for target in solution.inputs.values()):
        run = _failing_on_all_ranks(call, run)
    step: Any = None if special else _step_without_moves(call, solution, func, forms[0])
    step = step or _step_with_moves(call, signature, solution, run, forms, result)
    if (signature.factors or signature.saved) and not signature.mutates:
        kind = type(result) if isinstance(result, tuple) else None
        step.recorded = region_step(call, signature, solution, run, forms, stand_in, kind)
        if (wide or signature.factors) and isinstance(result, Tensor) and overflows_easily(result.dtype):
            widened = wide if callable(wide) else in_float32(call, result.dtype)
            return with_wide_sums(call, solution, step, widened, result.dtype)
    return step


def _step_with_moves(
    call: Call, signature: OpSignature, solution: Solution, run: Step, forms: list[Form], result: Any
) -> Step:
    to_shards = localize(call, signature, solution)
    if signature.mutates:
        return _writing_step(call, signature.mutates, solution, to_shards, run)
    if isinstance(result, tuple):
        kind = type(result)
        return lambda values: kind(
            [wrap_result(form.arrange(each), form) for each, form in zip(run(to_shards(values)), forms, strict=True)]
        )
    (form,) = forms
    return lambda values: wrap_result(form.arrange(run(to_shards(values))), form)


def _step_without_moves(call: Call, solution: Solution, func: Callable[..., Tensor], form: Form) -> Step | None:
    """None unless nothing moves, and there is one contiguous, sharded result."""
    if call.has_lists or not form.is_contiguous or form.layout.is_whole:
        return None
    for name, operand in call.operands.items():
        if solution.inputs.get(name, operand.layout) is not operand.layout or operand.subclass:
            return None
    return local_step(call, form, func)


def _extended(layout: Layout, example: Tensor) -> Layout:
    more = example.shape[len(layout.shape) :]
    if example.ndim < len(layout.shape) or (0 in example.shape[: len(layout.shape)]) != (0 in layout.shape):
        raise NoRule  # a result that was not asked for, and has none of the leading dims
    return Layout(layout.grid, (*layout.shape, *more), (*layout.splits, *[None] * len(more)), layout.pending)


def _form_like(group: Group, layout: Layout, example: Tensor | None) -> Form:
    """Takes the sizes that the signature left open, and the order of dims in memory, from the rehearsal's result."""
    if example is None:
        return Form(group, layout)
    if example.ndim != len(layout.shape):
        raise NoRule
    if -1 in layout.shape:
        shape = [found if size < 0 else size for size, found in zip(layout.shape, example.shape, strict=True)]
        layout = Layout(layout.grid, shape, layout.splits, layout.pending)
    if example.is_contiguous():
        return contiguous_form(group, layout)
    return Form(group, layout, dense_strides(layout.shape, dim_order(example.stride())))


def _nothing_to_do(results: list[tuple[tuple[int, ...], torch.dtype, torch.device]], example: Any) -> Step:
    """For a rank whose results are empty. Some ops refuse empty inputs, and this rank alone would raise."""
    several = isinstance(example, tuple)

    def run(shards: Sequence[Any]) -> Any:
        empties = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in results]
        return empties if several else empties[0]

    return run


def _failing_on_all_ranks(call: Call, run: Step) -> Step:
    return lambda shards: call.group.run_on_all(call.op, lambda: run(shards))


def _writing_step(
    call: Call, name: str, solution: Solution, to_shards: Callable[[Sequence[Any]], list[Any]], run: Step
) -> Step:
    written = call.slot(name)
    home, used = call.operands[name].layout, solution.inputs[name]  # how the target lies, and how the op needs it
    read = [call.slot(other) for other, operand in call.operands.items() if operand.sharded and other != name]

    def step(values: Sequence[Any]) -> Tensor:
        target, shards = values[written], to_shards(values)
        if type(target) is ShardedTensor and is_shared(target):
            for slot in read:
                # Torch refuses operands that overlap the target, but here only some ranks would notice.
                if share_memory(values[slot], target):
                    shards[slot] = shards[slot].clone()
        if used is home:
            run(shards)
        else:  # the op needs the target laid out otherwise, so the write is carried back
            shards[written] = shards[written].clone()
            run(shards)
            local_of(target).copy_(reshard(call.group, shards[written], used, home, call.op))
        return target

    return step
