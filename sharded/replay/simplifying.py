"""Takes out of a list of calls what a replay needn't do."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from sharded import compat
from sharded.replay.calls import Buffer, Call, CannotReplay, View

aten = torch.ops.aten

ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}


def for_outputs(calls: list[Call], outputs: list[View]) -> tuple[list[Call], list[View]]:
    """The calls that give these outputs, and those with another effect: on other ranks, on the cache, or by raising."""
    calls, outputs = _without_repeats(_without_repeated_heads(calls), outputs)
    effects = {each for each in calls if each.communicates or _writes_state(each) or _is_assertion(each)}
    return _needed(calls, effects, outputs), outputs


def for_reads(calls: list[Call]) -> list[Call]:
    """The calls that read a value on the host, and all that those need. They can run before the step, to guard it."""
    needed = _needed(calls, {each for each in calls if each.value is not None}, [])
    if any(each.communicates or _writes_state(each) or _reads_matrix(each) for each in needed):
        raise CannotReplay("a step reads on the host a value that its layers have computed")
    return needed


def apart_from_constants(calls: list[Call]) -> tuple[list[Call], list[Call]]:
    """Those that give the same at each step, and the rest."""
    changing = _written_in_place(calls)
    constants: set[Buffer] = set()
    once, always = [], []
    for call in calls:
        outputs = {each.buffer for each in call.outputs}
        is_constant = all(each.buffer in constants or each.buffer.is_literal for each in call.operands)
        if is_constant and not call.communicates and changing.isdisjoint(outputs):
            constants |= outputs
            once.append(call)
        else:
            always.append(call)
    return once, always


def _writes_state(call: Call) -> bool:
    return any(each.buffer.storage is not None for each in call.written)


def _is_assertion(call: Call) -> bool:
    return not call.outputs and call.value is None


def _reads_matrix(call: Call) -> bool:
    return any(
        each.buffer.storage is not None and each.dtype.is_floating_point and _is_matrix(each) for each in call.operands
    )


def _is_matrix(view: View) -> bool:
    return sum(size > 1 for size in view.shape) > 1


def _written_in_place(calls: list[Call]) -> set[Buffer]:
    return {view.buffer for call in calls for view in call.written}


def _needed(calls: list[Call], effects: set[Call], outputs: Iterable[View]) -> list[Call]:
    read, kept = {each.buffer for each in outputs}, []
    for call in reversed(calls):
        if call not in effects and not any(each.buffer in read for each in call.outputs):
            continue
        if getattr(call.function, "overloadpacket", None) in _ALLOCATIONS:
            continue
        if isinstance(call.function, compat.OpOverload):  # attention also gives what a backward pass would need
            call = replace(call, results=[each if each and each.buffer in read else None for each in call.results])
        read.update(each.buffer for each in call.operands)
        kept.append(call)
    return kept[::-1]


def _without_repeats(calls: list[Call], outputs: list[View]) -> tuple[list[Call], list[View]]:
    """Each layer converts the same mask, for one."""
    changing, kept = _written_in_place(calls), []
    firsts: dict[tuple, Call] = {}
    twins: dict[Buffer, Buffer] = {}

    def renamed(view: View) -> View:
        return replace(view, buffer=twins[view.buffer]) if view.buffer in twins else view

    for call in calls:
        if any(each.buffer in twins for each in call.operands):
            call = call.with_views(renamed)
        is_pure = not call.communicates and changing.isdisjoint(each.buffer for each in call.operands + call.outputs)
        first = firsts.setdefault((call.function, repr((call.args, call.kwargs))), call) if is_pure else call
        if first is call:
            kept.append(call)
        else:
            twins |= {own.buffer: other.buffer for own, other in zip(call.outputs, first.outputs, strict=True)}
    return kept, list(map(renamed, outputs))


def _without_repeated_heads(calls: list[Call]) -> list[Call]:
    """Attention can share a KV head between queries itself, where the step has copied it for each."""
    copies: dict[Buffer, tuple[View, View]] = {}  # the copy and its source, while neither has been written

    def source_of(view: View) -> View | None:
        copy, source = copies.get(view.buffer, (None, None))
        if not copy or not source or len(source.shape) != 5 or source.strides[2]:
            return None
        batch, heads, repeats, *rest = source.shape
        merged = replace(copy, shape=(batch, heads * repeats, *rest), strides=_without(copy.strides, 1))
        is_merged = view == merged and copy.strides[1] == repeats * copy.strides[2]
        return (
            replace(source, shape=_without(source.shape, 2), strides=_without(source.strides, 2)) if is_merged else None
        )

    changed = []
    for call in calls:
        if written := {each.buffer for each in call.written}:
            copies = {key: pair for key, pair in copies.items() if key not in written and pair[1].buffer not in written}
        elif call.function is aten.clone.default and (copy := call.results[0]):
            copies[copy.buffer] = copy, call.args[0]
        elif call.function is ATTENTION:
            key, value = map(source_of, call.args[1:3])
            if key and value and key.shape[1] == value.shape[1]:
                call = replace(call, args=(call.args[0], key, value, *call.args[3:]))
        changed.append(call)
    return changed


def _without(sizes: tuple[int, ...], dim: int) -> tuple[int, ...]:
    return sizes[:dim] + sizes[dim + 1 :]
