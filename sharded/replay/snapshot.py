"""Notes the Python state that a step may read, and tells quickly whether any of it has changed."""

import dataclasses
import gc
import inspect
import weakref
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import partial
from itertools import chain
from numbers import Number
from operator import is_
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from sharded import compat
from sharded.kernels import native
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import form_of, local_of

ATOMS = (type(None), Number, str, bytes, torch.dtype, torch.device, Enum)
_COMMONEST_ATOMS = {type(None), bool, int, float, str}
_HEAP_TYPE = 1 << 9
# No step reads these attributes of a module.
_IGNORED = {"generation_config", *compat.TABLES_BESIDE_FORWARD}


class Contents:
    """The very objects that some dicts, lists and sets hold. Any other object holds its class and its `__dict__`."""

    def __init__(self, containers: Iterable[Any]) -> None:
        self._containers = tuple(containers)
        self._contents = self._read()

    def _read(self) -> tuple:
        contents: list[Any] = []
        for each in self._containers:
            if isinstance(each, dict):
                contents += chain.from_iterable(dict.items(each))
            else:
                contents += each if isinstance(each, list | set) else (type(each), vars(each))
            contents.append(each)
        return tuple(contents)

    def are_unchanged(self) -> bool:
        if native.cpu is not None:
            return native.cpu.same_contents(self._containers, self._contents)
        now = self._read()
        return len(now) == len(self._contents) and all(map(is_, now, self._contents))


class Description:
    """Equal for two states in which a step does the same to the same addresses. It keeps none of the state alive."""

    def __init__(self, facts: list[Any]) -> None:
        self._facts = tuple(facts)
        self._hash = hash(self._facts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Description) or (self._facts is not other._facts and self._facts != other._facts):
            return False
        self._facts = other._facts  # so that the next comparison is quick
        return True


class Snapshot:
    """Of modules, configs and containers, with their classes, and of where their tensors lie. It holds them all."""

    def __init__(self, *roots: Any) -> None:
        self._roots = roots
        self._facts: list[Any] = []
        self._numbers: dict[int, int] = {}  # of what has been seen, by its id
        self._containers: list[Any] = []
        self._tensors: list[Tensor] = []
        for root in roots:
            self._visit(root)
        self.description, self._contents = Description(self._facts), Contents(self._containers)
        self._places = _places_of(self._tensors)
        # Another thread may give a tensor new memory in the middle of a replay.
        self._storages = [each.untyped_storage() for each in self._tensors]
        self.addresses = {each.data_ptr() for each in self._storages}

    def renewed(self) -> "Snapshot":
        """Itself, if all is as it was. Otherwise a new one, whose description may still be equal."""
        is_current = self._contents.are_unchanged() and self._places == _places_of(self._tensors)
        return self if is_current else Snapshot(*self._roots)

    def _visit(self, value: Any) -> None:
        add, kind = self._facts.append, type(value)
        if isinstance(value, dict | list | set):
            self._visit_container(value)
        elif isinstance(value, tuple | frozenset):
            self._visit_all(value)
        elif isinstance(value, Tensor):
            self._visit_tensor(value)
        elif isinstance(value, nn.Module) or _holds_settings(value):
            self._visit_object(value)
        elif kind is FunctionType:
            self._facts += weakref.ref(value), weakref.ref(getattr(inspect.unwrap(value), "__code__", value))
        elif kind is MethodType:
            self._visit_all((value.__func__, value.__self__))
        elif kind is partial:
            self._visit_all((value.func, value.args, value.keywords))
        elif isinstance(value, type):
            self._visit_class(value)
        else:
            add(value if isinstance(value, ATOMS) else (weakref.ref(kind), id(value)))

    def _is_new(self, value: Any) -> bool:
        count = len(self._numbers)
        self._facts.append(number := self._numbers.setdefault(id(value), count))
        return number == count

    def _visit_container(self, value: Any) -> None:
        if not value:  # as most are
            self._containers.append(value)
            self._facts.append(())
        elif self._is_new(value):
            self._containers.append(value)
            self._visit_all(list(chain.from_iterable(dict.items(value))) if isinstance(value, dict) else value)

    def _visit_all(self, values: Any) -> None:
        self._facts.append(len(values))
        for each in values:
            (self._facts.append if type(each) in _COMMONEST_ATOMS else self._visit)(each)

    def _visit_object(self, value: Any) -> None:
        if self._is_new(value):
            self._containers += value, vars(value)
            self._visit_class(type(value))
            self._visit_all([each for item in vars(value).items() if item[0] not in _IGNORED for each in item])

    def _visit_class(self, kind: type) -> None:
        if not self._is_new(kind):
            return
        self._facts.append(weakref.ref(kind))
        if not kind.__flags__ & _HEAP_TYPE:  # it can't change
            return
        self._containers += gc.get_referents(vars(kind))  # the dict behind the read-only view
        for name, each in vars(kind).items():
            if type(each) is FunctionType or not (name.startswith("__") or isinstance(each, type)):
                self._facts.append(name)
                self._visit(each)
        for base in kind.__bases__:
            self._visit_class(base)

    def _visit_tensor(self, tensor: Any) -> None:
        if not self._is_new(tensor):
            return
        if hasattr(tensor, "__tensor_flatten__"):
            self._containers += tensor, vars(tensor)  # `Module.to` gives it another dict
            self._facts += type(tensor), tensor.dtype
            if type(tensor) is ShardedTensor:
                self._facts.append(form_of(tensor).layout)
                self._visit_tensor(local_of(tensor))
            else:
                self._visit_all([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
        elif tensor.layout is torch.strided and not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor)):
            self._tensors.append(tensor)
            self._facts += _place_of(tensor)


def _place_of(tensor: Tensor) -> tuple:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _places_of(tensors: list[Tensor]) -> Any:
    return (native.cpu and native.cpu.places_of(tensors)) or list(map(_place_of, tensors))


def _holds_settings(value: Any) -> bool:
    """Our own helpers are left out: what they keep follows from the modules, or changes at each call."""
    kind = type(value)
    if not hasattr(value, "__dict__") or isinstance(value, type) or kind.__module__.startswith("sharded."):
        return False
    return hasattr(kind, "to_dict") or dataclasses.is_dataclass(kind) or isinstance(value, Mapping | SimpleNamespace)
