"""The step cache. A rule runs once for each kind of call, and later calls of that kind reuse its step."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, get_default_dtype, is_grad_enabled

from sharded.compat import any_requires_grad, is_autocast_on
from sharded.dispatch.call import Call, Entry, Step, apply_source, flatten, is_operator_variant, op_name
from sharded.dispatch.fallback import run_gathered, run_joined
from sharded.dispatch.out_argument import run_with_out
from sharded.dispatch.steps import by_signature
from sharded.errors import NoRule
from sharded.kernels import autocast
from sharded.layout.signatures import OpSignature
from sharded.tensor.autograd import guarded, needs_guard
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import AliasState, before_write, contents_of, finish_add, has_segments

MAX_CACHED_STEPS = 4096
step_cache: dict[tuple, Step] = {}


def _key(value: Any) -> Any:
    """All that a rule may know about an argument that is not a ShardedTensor."""
    kind = type(value)  # part of the key, because 1 == 1.0 == True
    if kind is int or kind is float:
        return kind, value
    if isinstance(value, Tensor):
        if value.layout is not torch.strided or value.is_nested:
            return kind, None, value.dtype, value.device
        return kind, (value.shape, value.stride()), value.dtype, value.device
    if isinstance(value, tuple | list):
        # A tensor in a list of sizes counts by its value. A list can't be hashed, so the step is then not kept.
        return kind, *([] if isinstance(item, Tensor) else _key(item) for item in value)
    if kind is slice:
        return kind, _key((value.start, value.stop, value.step))
    return kind, value


def cached_entry(name: str, func: Any, source: Any, *, first_operand_only: bool, lists: bool, segments: bool) -> Entry:
    """What runs in place of torch's `func`, given its rule. The options are those of `registry.rule`."""
    op = op_name(name)
    always_writes = is_operator_variant(name, "i") or (name.endswith("_") and not name.endswith("__"))
    declared = inspect.signature(source).parameters.values()
    parameters = [each.name for each in declared if each.kind is each.POSITIONAL_OR_KEYWORD][1:]

    def make_step(args: tuple, kwargs: dict[str, Any], writes: bool) -> Step | None:
        try:
            call = Call(op, func, parameters, args, kwargs, writes, lists)
            if call.has_segments and not segments:
                return None
            made = call.bind(partial(apply_source, source, func, call))(call.values)
            return by_signature(call, made) if isinstance(made, OpSignature) else made
        except NoRule:
            return None

    # Every op passes through here, so it is one function that makes as few calls as it can.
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
            target = args[0] if args else kwargs.get("input")
        if is_grad_enabled() and (AliasState.any_history or any_requires_grad(*values)):
            inputs = args[:1] if first_operand_only and args else values
            if needs_guard(inputs):
                return guarded(op, inputs, partial(entry, *args, **kwargs), target)
        if writes and type(target) is ShardedTensor:
            before_write(target, op)

        for value in values:
            kind = type(value)
            if kind is ShardedTensor:
                local, form, residual = contents_of(value)
                if residual is not None:
                    finish_add(value, op)
                    local, form, _ = contents_of(value)
                parts += form, local.dtype, local.is_cpu or local.device  # asking for the device is slow
            elif kind is int or kind is float:
                parts += kind, value
            else:
                parts.append(_key(value))
        key: tuple | None = tuple(parts)
        try:
            step = step_cache.get(key)  # type: ignore[arg-type]
        except TypeError:  # an argument that can't be hashed
            step = key = None

        if step is None:
            step = make_step(args, kwargs, writes)
            if step is None and any(map(has_segments, values)):
                return run_joined(op, entry, args, kwargs)
            if step is None:
                return run_gathered(op, func, args, kwargs)
            if len(step_cache) >= MAX_CACHED_STEPS:
                step_cache.clear()  # making steps again costs little, and tracking recency would slow every hit
            if key is not None:
                step_cache[key] = step
        return step(values)

    entry.__name__ = name
    return entry
