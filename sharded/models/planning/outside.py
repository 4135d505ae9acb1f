"""Finds what a module's code may change outside the module, such as a global list of losses, and puts it back."""

import dis
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from sharded import compat

_LIBRARIES = {*sys.stdlib_module_names, "diffusers", "numpy", "sharded", "torch", "transformers"}
_INSTALLED = sysconfig.get_path("purelib")
_ABSENT = object()


class OutsideState:
    """It follows the names in the code, from `forward` on. What the code doesn't name is left to other threads."""

    def __init__(self, root: nn.Module) -> None:
        self._packages = {type(each).__module__.partition(".")[0] for each in root.modules()}
        self._seen: dict[int, Any] = {}
        self._owners: list[Any] = []  # of attributes: classes, Python modules and other objects
        self._read, self._assigned = {"forward", "__call__"}, set[str]()  # the names of attributes
        self._variables: list[tuple[Any, str, Any]] = []  # each with its owner and its value
        self._containers: list[tuple[Any, list]] = []
        self._tensors: list[Tensor] = []
        # The modules' own attributes are copied, so only their code matters.
        held = (each for module in root.modules() for each in (module, *vars(module).values()))
        self._reach(*dict.fromkeys(each if type(each) in (FunctionType, partial) else type(each) for each in held))
        count = 0
        while count < (count := len(self._seen)):
            for attributes in map(vars, list(self._owners)):
                for name in self._read & attributes.keys():
                    self._reach(attributes[name])
        self._variables += [(each, name, _value(each, name)) for each in self._owners for name in self._assigned]

    @contextmanager
    def kept(self) -> Iterator[None]:
        try:
            with _WritingCopies(self._tensors) if self._tensors else nullcontext():
                yield
        finally:
            for owner, name, value in self._variables:
                if _value(owner, name) is not value:
                    delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
            for container, items in self._containers:
                _refill(container, items)

    def _is_users(self, module_name: str | None) -> bool:
        """Any other library may have started something along with the change, which can't be undone."""
        package = (module_name or "").partition(".")[0]
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package not in _LIBRARIES and (package in self._packages or not file.startswith(_INSTALLED))

    def _reach(self, *values: Any) -> None:
        for value in values:
            if not isinstance(value, str | int | float | None) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._reach(*self._inside(value))

    def _inside(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self._tensors += [value] if value.layout is torch.strided else []
        elif isinstance(value, FunctionType):
            return list(self._named_by(value))
        elif isinstance(value, MethodType | staticmethod | classmethod | property | partial):
            return [getattr(value, name, None) for name in ("__func__", "__self__", "fget", "func", "args")]
        elif isinstance(value, ModuleType | type):
            if self._is_users(value.__module__ if isinstance(value, type) else vars(value).get("__name__")):
                self._owners.append(value)
                return value.__bases__ if isinstance(value, type) else ()
        elif isinstance(value, dict | list | set | deque):
            self._containers.append((value, items := _items(value)))
            return [type(value), *items]
        elif isinstance(value, tuple):
            return value
        elif type(value).__dictoffset__:
            self._owners.append(value)
            return [type(value), *([*value.children(), *value.buffers()] if isinstance(value, nn.Module) else ())]
        return ()

    def _named_by(self, function: FunctionType) -> Iterator[Any]:
        yield vars(function).get("__wrapped__")
        if not self._is_users(function.__globals__.get("__name__")):
            return
        yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        yield from (_value(each, "cell_contents") for each in cells.values())
        for step in _steps_of(function.__code__):
            name = step.argval
            if step.opname == "LOAD_GLOBAL":
                yield function.__globals__.get(name)
            elif step.opname == "STORE_GLOBAL":
                self._keep(_Globals(function), name)
            elif step.opname == "STORE_DEREF" and name in cells:
                self._keep(cells[name], "cell_contents")
            elif step.opname == "STORE_ATTR":
                self._assigned.add(name)
            elif step.opname == "IMPORT_NAME":
                yield sys.modules.get(name)
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
                self._read.add(name)

    def _keep(self, owner: Any, name: str) -> None:
        self._variables.append((owner, name, _value(owner, name)))


class _Globals:
    """A function's, as attributes. A notebook's belong to no module."""

    def __init__(self, function: FunctionType) -> None:
        self.__dict__ = function.__globals__


class _WritingCopies(TorchDispatchMode):
    """An op that would write one of these tensors gets a copy of it."""

    supports_higher_order_operators = True

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if hasattr(op, "overloadpacket") and compat.op_schema(op).is_mutable:
            args, kwargs = compat.tree_map_only(Tensor, self._own_or_copy, (args, kwargs))
        return op(*args, **kwargs or {})

    def _own_or_copy(self, tensor: Tensor) -> Tensor:
        return tensor.clone() if any(compat.is_alias(tensor, each) for each in self._tensors) else tensor


def _steps_of(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of its lambdas, comprehensions and inner functions."""
    for step in dis.get_instructions(code):
        yield from _steps_of(step.argval) if isinstance(step.argval, CodeType) else [step]


def _value(owner: Any, name: str) -> Any:
    if isinstance(owner, CellType):
        with suppress(ValueError):  # it is empty
            return owner.cell_contents
        return _ABSENT
    return vars(owner).get(name, _ABSENT)


def _items(container: Any) -> list:
    return [each for item in dict.items(container) for each in item] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list) -> None:
    if list(map(id, _items(container))) == list(map(id, items)):
        return
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(items[::2], items[1::2], strict=True)))
    else:
        container.update(items) if isinstance(container, set) else container.extend(items)
