"""The step cache. A rule runs once for each kind of call, and later calls of that kind reuse its step."""

from __future__ import annotations

from contextvars import ContextVar
from functools import partial
from threading import get_ident
from typing import Any, ClassVar

import torch
from torch import Tensor, get_default_dtype, is_grad_enabled

from sharded.comm.group import known_groups
from sharded.compat import any_requires_grad, is_autocast_on, is_in_backward, on_real_tensors
from sharded.dispatch import native_entry
from sharded.dispatch.call import Call, Entry, Step, apply_source, flatten, is_operator_variant, op_name, parameters_of
from sharded.dispatch.fallback import run_gathered, run_joined, with_snapshots_read
from sharded.dispatch.out_argument import run_with_out
from sharded.dispatch.recording import through_torch
from sharded.dispatch.steps import by_signature
from sharded.errors import NoRule, ShardingError
from sharded.kernels import autocast
from sharded.kernels.modes import compiler
from sharded.layout.signatures import OpSignature
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import before_write, contents_of, finish_add, has_segments, has_snapshots, unguarded

MAX_CACHED_STEPS = 4096
step_cache = native_entry.StepCache()
find_step = step_cache.get
native_entry.configure(step_cache)
# Marks the key of a call that writes. Native code never adds it, so it can't run such a step without `before_write`.
WRITES = object()


class _Place:
    """Of the call whose step this thread is making. A rule that asks gets one step for each answer."""

    latest: ClassVar[ContextVar[_Place]] = ContextVar("place")

    def __init__(self) -> None:
        is_in_call = any(get_ident() in each.connection.open_calls for each in known_groups())
        self.is_in_model, self.was_asked = is_in_call or is_in_backward() or compiler() is not None, False

    @staticmethod
    def now() -> _Place:
        _Place.latest.set(place := _Place())
        return place


def may_be_in_model() -> bool:
    """For a rule: whether its call is part of a model's, of a backward pass or of a graph."""
    place = _Place.latest.get(None) or _Place()
    place.was_asked = True
    return place.is_in_model


def _key(value: Any) -> tuple:
    """All that a rule may know about an argument that is not a ShardedTensor.

    A call's key has these end to end, since one flat tuple is quicker to make and to hash than nested ones.
    """
    kind = type(value)  # part of the key, because 1 == 1.0 == True
    if kind is int or kind is float or value is None:
        return kind, value
    if isinstance(value, Tensor):
        device = value.is_cpu or value.device
        if value.layout is not torch.strided or value.is_nested:
            return kind, None, None, value.dtype, device
        return kind, value.shape, value.stride(), value.dtype, device
    if kind is slice:
        value = value.start, value.stop, value.step
    elif not isinstance(value, tuple | list):
        # A number that is hashed by its address may change. A list can't be hashed, so the step is then not kept.
        may_change = kind.__hash__ is object.__hash__ and (hasattr(kind, "__index__") or hasattr(kind, "__float__"))
        return kind, [] if may_change else value
    parts = [kind, len(value)]
    for item in value:
        # A tensor in a list of sizes counts by its value, which may change too.
        parts += [[]] if isinstance(item, Tensor) else _key(item)
    return tuple(parts)


def cached_entry(
    name: str,
    func: Any,
    source: Any,
    *,
    first_operand_only: bool = False,
    lists: bool = False,
    segments: bool = False,
    handler: Entry | None = None,
) -> Entry:
    """What runs in place of torch's `func`, given its rule. The options are those of `registry.rule`.

    A `handler` gets the calls that can have no step, and those with a deferred add, which it finds unfinished.
    """
    op = op_name(name)
    always_writes = is_operator_variant(name, "i") or (name.endswith("_") and not name.endswith("__"))
    parameters = parameters_of(source)

    def make_step(args: tuple, kwargs: dict[str, Any], writes: bool) -> Step | None:
        if compiler():  # eager code shares the step
            with on_real_tensors():
                return make_step(args, kwargs, writes)
        try:
            call = Call(op, func, parameters, args, kwargs, writes, lists)
            if call.has_segments and not segments:
                return None
            made = call.bind(partial(apply_source, source, func, call))(call.values)
            return by_signature(call, made) if isinstance(made, OpSignature) else made
        except NoRule:
            return None
        except ShardingError:
            if handler is None:
                raise
            return None  # the handler may take operands that no rule can, such as those of several groups

    # Without the extension every op passes through here, so it is one function that makes as few calls as it can.
    # csrc/dispatch.cpp builds the same key.
    def entry(*args: Any, **kwargs: Any) -> Any:
        values: Any = args
        writes, target = always_writes, None
        parts: list[Any] = [entry, is_autocast_on() and autocast.state(), get_default_dtype()]
        if kwargs:
            if "out" in kwargs:
                return run_with_out(op, func, entry, args, kwargs)
            values = (*args, *kwargs.values())
            writes = writes or bool(kwargs.get("inplace"))
            parts += kwargs
        if lists:
            parts += [len(value) for value in values if type(value) in (list, tuple)]
            values = flatten(values)
        if writes:
            parts.append(WRITES)
            target = args[0] if args else kwargs.get("input")
        records = is_grad_enabled() and any_requires_grad(*(args[:1] if first_operand_only and args else values))
        if records and handler:
            return handler(*args, **kwargs)
        if writes and type(target) is ShardedTensor and not records:
            if has_snapshots(target):
                args, kwargs = with_snapshots_read(args, kwargs)
                before_write(target, op)
                return entry(*args, **kwargs)
            before_write(target, op)

        for value in values:
            kind = type(value)
            if kind is ShardedTensor:
                try:
                    local, form, residual = contents_of(value)
                except ShardingError:  # it is stale, which is no matter to `x.view_as(value)`
                    if not first_operand_only or len(args) != 2 or value is not args[1] or value is args[0]:
                        raise
                    return entry(args[0], unguarded(value), **kwargs)
                if residual is not None:
                    if handler:
                        return handler(*args, **kwargs)
                    finish_add(value, op)
                    local, form, _ = contents_of(value)
                parts += form, local.dtype, local.is_cpu or local.device  # asking for the device is slow
            elif kind is int or kind is float or value is None:
                parts += kind, value
            else:
                parts += _key(value)
        key: tuple | None = tuple(parts)
        try:
            step = find_step(key)  # type: ignore[arg-type]
        except TypeError:  # an argument that can't be hashed
            step = key = None

        if step is None:
            place = _Place.now()
            step = None if key is None else find_step((*key, place.is_in_model))
        if step is None:
            step = make_step(args, kwargs, writes)
            if key is not None and place.was_asked:
                key = *key, place.is_in_model
            if step is None and handler:
                return handler(*args, **kwargs)
            if step is None and any(map(has_segments, values)):
                return run_joined(op, entry, args, kwargs)
            if step is None:
                return run_gathered(op, func, args, kwargs)
            if len(step_cache) >= MAX_CACHED_STEPS:
                step_cache.clear()  # making steps again costs little, and tracking recency would slow every hit
            if key is not None:
                step_cache[key] = step
        if not records:
            return step(values)
        if recorded := getattr(step, "recorded", None):
            return recorded(values)
        return through_torch(func, args, kwargs, values, target)

    entry.__name__ = name
    return entry if always_writes or lists else native_entry.with_native_entry(entry)
