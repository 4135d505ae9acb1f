"""The table of ops, and the decorators that fill it.

An op is registered by name, in one of three ways:

- A *rule* sees descriptions of the operands, and makes a step that is cached for each kind of call.
- A *composite* is written in terms of other ops.
- A *handler* sees the tensors, and does everything itself. It may have a rule as a shortcut for its simplest calls.

The docstring of each says what the op communicates. An op that is not registered runs by gathering.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded import compat, dynamo
from sharded.dispatch.cache import cached_entry
from sharded.dispatch.call import Entry, Step, apply_source, is_operator_variant, op_name
from sharded.dispatch.fallback import run_gathered
from sharded.dispatch.native_entry import apply, as_method, named_as
from sharded.dispatch.noting import noting
from sharded.dispatch.out_argument import run_with_out
from sharded.errors import NoRule
from sharded.kernels.modes import is_asked_by_dynamo

Function = TypeVar("Function", bound=Callable[..., Any])


class Registration(NamedTuple):
    name: str
    func: Callable[..., Any]  # torch's
    source: Callable[..., Any]  # the rule, composite or handler


REGISTRY: list[Registration] = []
RULES: dict[Any, Registration] = {}  # those that are rules, by torch's function
# What runs in place of each of torch's functions.
HANDLERS: dict[Callable[..., Any], Entry] = {}
# Those of them that also become methods of ShardedTensor, which saves the detour through `__torch_function__`.
METHODS: dict[str, Entry] = {}

_sources: dict[Callable[..., Any], Callable[..., Any]] = {}
_NAMESPACES = {"torch": torch, "Tensor": Tensor, "F": F, "special": torch.special}
_NAMED_ONLY = {"linalg": torch.linalg, "fft": torch.fft, "init": torch.nn.init}


def torch_function(cls: type, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
    """ShardedTensor's `__torch_function__`."""
    if len(types) > 1 and any(hasattr(each, "goes_before_sharded_tensors") for each in types):
        return NotImplemented
    return apply(HANDLERS.get(func) or _gathering_entry(func), args, kwargs)


def _gathering_entry(func: Any) -> Entry:
    name = getattr(func, "__name__", str(func))
    if name in ("__get__", "__set__"):  # of a property, whose name says more
        name = getattr(func.__self__, "__name__", name)
    if is_asked_by_dynamo():  # for the storage, say, by which it tells aliases. One rank may compile by itself.
        return partial(_answer_of_wrapper, func)
    return noting(name, lambda *args, **kwargs: run_gathered(op_name(name), func, args, kwargs))


def _answer_of_wrapper(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    dynamo.require_compiling()  # without our patches it would run collectives on fake tensors
    with compat.without_subclasses():
        return func.__name__ != "_is_view" and func(*args, **kwargs)  # a view goes into a graph without its base


def route(func: Callable[..., Any], entry: Entry, source: Callable[..., Any]) -> None:
    """Makes `entry` run in place of `func`. A second source for it is an error, so no order of imports matters."""
    if (earlier := _sources.setdefault(func, source)) is not source:
        raise ValueError(f"{func} is registered twice: by {earlier.__qualname__} and by {source.__qualname__}")
    HANDLERS[func] = entry


def _torch_functions(names: str) -> Iterator[tuple[str, Callable[..., Any], bool]]:
    """(name, function, whether it is a method) wherever torch has the name. "F.name" and the like pick a namespace."""
    for qualified in names.split():
        prefix, _, name = qualified.rpartition(".")
        namespaces = [(_NAMESPACES | _NAMED_ONLY)[prefix]] if prefix else _NAMESPACES.values()
        for namespace in namespaces:
            func = getattr(namespace, name, None)
            if inspect.isroutine(func):
                yield name, func, namespace is Tensor


def _noted(name: str, entry: Entry) -> Entry:
    noted = noting(name, entry)
    return entry if noted is entry else named_as(entry, noted)


def _registrar(names: str, make_entry: Callable[[str, Any, Any], Entry]) -> Callable[[Function], Function]:
    def register(source: Function) -> Function:
        for name, func, is_method in _torch_functions(names):
            entry = _noted(name, make_entry(name, func, source))
            route(func, entry, source)
            REGISTRY.append(Registration(name, func, source))
            # Python would prefer our reflected operator to the forward one of a plain left operand.
            # And ShardedTensor has a `gather` of its own, which passes torch's arguments on.
            if is_method and not is_operator_variant(name, "r") and name != "gather":
                METHODS[name] = as_method(entry, name)
        return source

    return register


def handler(names: str, *, shortcut: Callable[..., Step] | None = None) -> Callable[[Function], Function]:
    """Registers a function that runs in place of the named ops. It sees to autograd and to segments itself.

    A `shortcut` is a rule that makes steps for the calls that need less. For the others, its step is the handler.
    """

    def make_entry(name: str, func: Any, source: Any) -> Entry:
        return cached_entry(name, func, shortcut, segments=True, handler=source) if shortcut else source

    return _registrar(names, make_entry)


def composite(names: str, *, repeatable: bool = True) -> Callable[[Function], Function]:
    """Registers `function(torch's function, *args, **kwargs)`, which may raise NoRule before it has any effect.

    Serving `out=` may run an op twice, so one that draws random numbers is not `repeatable`.
    """

    def make_entry(name: str, func: Any, source: Any) -> Entry:
        def entry(*args: Any, **kwargs: Any) -> Any:
            if repeatable and "out" in kwargs:
                return run_with_out(op_name(name), func, entry, args, kwargs)
            try:
                return apply_source(source, func, func, *args, **kwargs)
            except NoRule:
                pass
            return run_gathered(op_name(name), func, args, kwargs)

        entry.__name__ = name
        return entry

    return _registrar(names, make_entry)


def rule(
    names: str, *, first_operand_only: bool = False, lists: bool = False, segments: bool = False
) -> Callable[[Function], Function]:
    """Registers `rule(call, *args, **kwargs)`, which returns a signature or a step, or raises NoRule.

    Args:
        names: The ops, between spaces. The rule's own parameters name their operands.
        first_operand_only: The result's values depend on no other tensor than the first.
        lists: Operands may come in lists.
        segments: The rule is right for operands with segments, of which several ranks may hold the same element. So
            it must not sum or merge over a dim that has them. Other rules get copies that have none.
    """

    def make_entry(name: str, func: Any, source: Any) -> Entry:
        RULES[func] = Registration(name, func, source)
        return cached_entry(name, func, source, first_operand_only=first_operand_only, lists=lists, segments=segments)

    return _registrar(names, make_entry)


def internal(
    name: str, func: Callable[..., Any], *, lists: bool = False, segments: bool = False
) -> Callable[[Callable[..., Any]], Entry]:
    """Makes a rule for `func` that composites can call, without exposing it to torch."""
    return partial(cached_entry, name, func, lists=lists, segments=segments)
