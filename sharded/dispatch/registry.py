"""The registry of ops, and the cache of their plans.

An op is registered by name in one of three ways. A *rule* sees described operands, and is planned once for each kind
of call. A *composite* is written in terms of other ops. A *handler* sees the tensors, and does everything itself. The
docstring of each says what the op communicates. Anything else runs by gathering.

Methods and operators are also set on the class, which saves the detour through `__torch_function__`.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, get_default_dtype, is_grad_enabled

from sharded.compat import any_requires_grad, is_autocast_on
from sharded.dispatch.call import Call, Step, flatten, parameter_name
from sharded.dispatch.fallback import run_gathered
from sharded.dispatch.steps import by_signature
from sharded.errors import NoRule
from sharded.kernels import autocast
from sharded.layout.signatures import OpSignature
from sharded.tensor.agreement import checks_agreement
from sharded.tensor.autograd import guarded, needs_guard
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import AliasState

Function = TypeVar("Function", bound=Callable[..., Any])
Entry = Callable[..., Any]


class Registration(NamedTuple):
    name: str
    func: Callable[..., Any]  # torch's
    source: Callable[..., Any]  # the rule, composite or handler


REGISTRY: list[Registration] = []
HANDLERS: dict[Callable[..., Any], Entry] = {}
MAX_CACHED_STEPS = 4096
step_cache: dict[tuple, Step] = {}

_NAMESPACES = {"torch": torch, "Tensor": Tensor, "F": F, "special": torch.special}
_NAMED_ONLY = {"linalg": torch.linalg, "fft": torch.fft, "init": torch.nn.init}


def _torch_function(cls: type, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
    entry = HANDLERS.get(func)
    if entry is None:
        name = getattr(func, "__name__", str(func))
        name = getattr(func.__self__, "__name__", name) if name in ("__get__", "__set__") else name
        gathered = checks_agreement(name)(lambda *args, **kwargs: run_gathered(_op_name(name), func, args, kwargs))
        return gathered(*args, **kwargs or {})
    return entry(*args, **kwargs) if kwargs else entry(*args)


ShardedTensor.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment, method-assign]


def _op_name(name: str) -> str:
    return name.strip("_") if name.startswith("__") else name


def _is_variant(name: str, prefix: str) -> bool:
    """Whether `name` is the reflected ("r") or in-place ("i") form of an operator."""
    return name.startswith(f"__{prefix}") and hasattr(Tensor, f"__{name[3:]}")


def _forms(names: str) -> Iterator[tuple[str, Callable[..., Any], bool]]:
    """(name, function, is a method) wherever torch has the name; "F.name" and the like pick one namespace."""
    for qualified in names.split():
        prefix, _, name = qualified.rpartition(".")
        for space in [(_NAMESPACES | _NAMED_ONLY)[prefix]] if prefix else _NAMESPACES.values():
            func = getattr(space, name, None)
            if inspect.isroutine(func):
                yield name, func, space is Tensor


def _registrar(names: str, make_entry: Callable[[str, Any, Any], Entry]) -> Callable[[Function], Function]:
    def register(source: Function) -> Function:
        for name, func, is_method in _forms(names):
            HANDLERS[func] = entry = checks_agreement(name)(make_entry(name, func, source))
            REGISTRY.append(Registration(name, func, source))
            # Python would prefer our reflected operator to the forward one of a plain left operand.
            if is_method and not _is_variant(name, "r") and name != "gather":
                setattr(ShardedTensor, name, entry)
        return source

    return register


def handler(names: str) -> Callable[[Function], Function]:
    """Registers a function that runs in place of the named ops. It sees to autograd itself."""
    return _registrar(names, lambda name, func, source: source)


def composite(names: str, *, repeatable: bool = True) -> Callable[[Function], Function]:
    """Registers `function(torch's function, *args, **kwargs)`, which may raise NoRule before it has any effect.

    Serving `out=` may run an op twice, so one that draws random numbers is not `repeatable`.
    """

    def make_entry(name: str, func: Any, source: Any) -> Entry:
        def entry(*args: Any, **kwargs: Any) -> Any:
            if repeatable and "out" in kwargs:
                return _with_out(_op_name(name), func, entry, args, kwargs)
            try:
                return _apply(source, func, func, *args, **kwargs)
            except NoRule:
                pass
            return run_gathered(_op_name(name), func, args, kwargs)

        return entry

    return _registrar(names, make_entry)


def rule(names: str, *, first_operand_only: bool = False, lists: bool = False) -> Callable[[Function], Function]:
    """Registers `rule(call, *args, **kwargs)`, which returns a signature or a step, or raises NoRule.

    Its parameters name the operands. `first_operand_only` says that the result's values depend on no other tensor,
    and `lists` that operands may come in lists.
    """
    return _registrar(names, partial(_cached_entry, first_operand_only=first_operand_only, lists=lists))


def _apply(source: Callable[..., Any], func: Any, first: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Arguments that `source` has no parameters for belong to an overload that it doesn't cover."""
    try:
        if kwargs:
            kwargs = {parameter_name(func, key): value for key, value in kwargs.items()}
        return source(first, *args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        raise NoRule from None


def _with_out(op: str, func: Any, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
    rest = {key: value for key, value in kwargs.items() if key != "out"}
    out = kwargs["out"]
    if out is None:
        return entry(*args, **rest)
    is_sharded = any(isinstance(value, ShardedTensor) for value in flatten((*args, *rest.values())))
    result = autocast.blind(entry if is_sharded else func)(*args, **rest)  # torch never autocasts an op with `out`
    results, outs = flatten([tuple(result) if isinstance(result, tuple) else result]), flatten([out])
    for target, value in zip(outs, results, strict=False):
        if type(target) is Tensor and not target.numel() and isinstance(value, Tensor) and value.dtype is target.dtype:
            target.resize_(value.shape)
    kinds = [
        [(each.shape, each.dtype, each.device) for each in side if isinstance(each, Tensor)] for side in (results, outs)
    ]
    if kinds[0] != kinds[1]:  # torch resizes, casts or refuses, in ways that differ from op to op
        return run_gathered(op, func, args, kwargs)
    for target, value in zip(outs, results, strict=True):
        target.copy_(value)
    return type(result)(outs) if isinstance(result, tuple) else out


def _key(value: Any) -> Any:
    kind = type(value)  # part of the key, because 1 == 1.0 == True
    if kind is int or kind is float:
        return kind, value
    if isinstance(value, Tensor):
        strides = value.layout is torch.strided and not value.is_nested and (value.shape, value.stride())
        return kind, strides, value.dtype, value.device
    if isinstance(value, tuple | list):
        # A tensor in a list of sizes counts by its value, so a list stands in for it, and the plan is not kept.
        return kind, *([] if isinstance(item, Tensor) else _key(item) for item in value)
    return (kind, _key((value.start, value.stop, value.step))) if kind is slice else (kind, value)


def _cached_entry(name: str, func: Any, source: Any, *, first_operand_only: bool, lists: bool) -> Entry:
    op, always_writes = _op_name(name), _is_variant(name, "i") or (name.endswith("_") and not name.endswith("__"))
    declared = inspect.signature(source).parameters.values()
    parameters = [each.name for each in declared if each.kind is each.POSITIONAL_OR_KEYWORD][1:]

    def make_step(args: tuple, kwargs: dict[str, Any], writes: bool) -> Step | None:
        try:
            call = Call(op, func, parameters, args, kwargs, writes, lists)
            made = call.bind(partial(_apply, source, func, call))(call.values)
            return by_signature(call, made) if isinstance(made, OpSignature) else made
        except NoRule:
            return None

    def entry(*args: Any, **kwargs: Any) -> Any:
        values: Any = args
        writes, target = always_writes, None
        parts: list[Any] = [entry, is_autocast_on() and autocast.state(), get_default_dtype()]
        if kwargs:
            if "out" in kwargs:
                return _with_out(op, func, entry, args, kwargs)
            values, writes = (*args, *kwargs.values()), writes or bool(kwargs.get("inplace"))
            parts += kwargs
        if lists:
            parts += [len(value) for value in values if type(value) in (list, tuple)]
            values = flatten(values)
        if writes:
            target = args[0] if args else kwargs.get("input")
        if is_grad_enabled() and (AliasState.any_history or any_requires_grad(*values)):  # saves the call, as a rule
            inputs = args[:1] if first_operand_only and args else values
            if needs_guard(inputs):
                return guarded(op, inputs, partial(entry, *args, **kwargs), target)
        if writes and type(target) is ShardedTensor:
            target._before_write(op)

        for value in values:
            kind = type(value)
            if kind is ShardedTensor:
                if value._addend is not None:
                    value._add_addend(op)
                local = value._local
                parts += value._form, local.dtype, local.is_cpu or local.device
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
            if step is None:
                return run_gathered(op, func, args, kwargs)
            if len(step_cache) >= MAX_CACHED_STEPS:
                step_cache.clear()  # planning again costs little, and tracking recency would slow every hit
            if key is not None:
                step_cache[key] = step
        return step(values)

    entry.__name__ = name
    return entry


def internal(name: str, func: Callable[..., Any], *, lists: bool = False) -> Callable[[Callable[..., Any]], Entry]:
    """Makes a rule for `func` callable by composites, without exposing it to torch."""
    return lambda source: _cached_entry(name, func, source, first_operand_only=False, lists=lists)
