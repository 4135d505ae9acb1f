"""The registry of ops, and the cache of their plans.

An op is registered by name with either a rule, which sees described operands and is planned once for each kind of
call, or a handler, which sees the tensors each time. Its methods and operators are also set on the class, which
saves the detour through `__torch_function__`.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded.autograd import guarded, needs_guard
from sharded.call import Call, Step
from sharded.rules import Signature
from sharded.steps import by_signature
from sharded.tensor import HANDLERS, ShardedTensor

Function = TypeVar("Function", bound=Callable[..., Any])
Rule = Callable[..., Signature | Step]

MAX_PLANS = 4096
plans: dict[tuple, Step] = {}

_NAMESPACES = {"torch": torch, "Tensor": Tensor, "F": F, "special": torch.special}
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow")}


def _forms(names: str) -> Iterator[tuple[str, Callable[..., Any], bool]]:
    """(name, function, is a method) wherever torch has the name; "F.name" and the like pick one namespace."""
    for qualified in names.split():
        prefix, _, name = qualified.rpartition(".")
        spaces = [space for key, space in _NAMESPACES.items() if prefix in ("", key)]
        for space in spaces:
            func = getattr(space, name, None)
            if inspect.isroutine(func):
                yield name, func, space is Tensor


def _install(name: str, func: Callable[..., Any], is_method: bool, entry: Callable[..., Any]) -> None:
    HANDLERS[func] = entry
    # Python would prefer our reflected operator to the forward one of a plain left operand.
    if is_method and not (name.startswith("__r") and hasattr(Tensor, f"__{name[3:]}")):
        setattr(ShardedTensor, name, entry)


def handler(names: str) -> Callable[[Function], Function]:
    """Registers a function that runs in place of the named ops. It sees to autograd itself."""

    def register(function: Function) -> Function:
        for form in _forms(names):
            _install(*form, function)
        return function

    return register


def rule(names: str, *, first_operand_only: bool = False) -> Callable[[Rule], Rule]:
    """Registers `rule(call, *args, **kwargs)`, which returns a signature or a step. Its parameters name the operands.

    `first_operand_only` says that the result's values depend on no other tensor.
    """

    def register(function: Rule) -> Rule:
        parameters = inspect.signature(function).parameters.values()
        positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD][1:]
        for name, func, is_method in _forms(names):
            _install(name, func, is_method, _planned(name, func, function, positional, first_operand_only))
        return function

    return register


def _key(value: Any) -> Any:
    kind = type(value)  # part of the key, because 1 == 1.0 == True
    if kind is int or kind is float:
        return kind, value
    if isinstance(value, Tensor):
        if isinstance(value, ShardedTensor):
            return value._form, value.dtype, value.device
        return kind, value.shape, value.layout is torch.strided and value.stride(), value.dtype, value.device
    if isinstance(value, tuple | list):
        return kind, *map(_key, value)
    return kind, value


def _planned(
    name: str, func: Callable[..., Any], function: Rule, parameters: list[str], first_operand_only: bool
) -> Callable[..., Any]:
    always_writes = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    op = name.strip("_") if name.startswith("__") else name

    def plan(args: tuple, kwargs: dict[str, Any], writes: bool) -> Step:
        call = Call(op, func, parameters, args, kwargs, writes)
        made = call.bind(lambda *args, **kwargs: function(call, *args, **kwargs))(call.values)
        return by_signature(call, made) if isinstance(made, Signature) else made

    def entry(*args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values()) if kwargs else args
        writes = always_writes or bool(kwargs and kwargs.get("inplace"))
        target = (args[0] if args else kwargs["input"]) if writes else None
        inputs = args[:1] if first_operand_only and args else values
        if needs_guard(inputs):
            return guarded(op, inputs, lambda: entry(*args, **kwargs), target)
        if type(target) is ShardedTensor:
            target._before_write(op)

        parts = [entry, *kwargs]
        for value in values:
            if type(value) is ShardedTensor:
                if value._addend is not None:
                    value._add_addend(op)
                local = value._local
                parts += value._form, local.dtype, local.device
            else:
                parts.append(_key(value))
        key = tuple(parts)
        try:
            step = plans.get(key)
        except TypeError:  # an argument that can't be hashed
            return plan(args, kwargs, writes)(values)
        if step is None:
            if len(plans) >= MAX_PLANS:
                plans.clear()  # planning again costs little, and tracking recency would slow every hit
            step = plans[key] = plan(args, kwargs, writes)
        return step(values)

    entry.__name__ = name
    return entry
