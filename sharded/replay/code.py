"""Sees whose Python code a step runs. A replay runs none, so it must all be code that does nothing but compute."""

import gc
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, takewhile
from operator import attrgetter, is_
from traceback import walk_stack
from types import CodeType, FrameType, ModuleType
from typing import Any

from torch import Tensor

from sharded.replay.snapshot import Snapshot

_PACKAGES = {"torch", "sharded", "transformers", "peft", "torchao", "huggingface_hub", "packaging", "typing_extensions"}
_PACKAGES |= sys.stdlib_module_names - {"random", "unittest"}
_MODULES = (
    "namedtuple_",
    *("kernels._internals.", "kernels.layer."),  # they wrap layers that a hub could replace
    *("accelerate.utils.operations", "trl.trainer.utils"),  # trainers put wrappers from these round `forward`
)
# Debuggers keep what they see, and compiled code runs kernels that a recorder doesn't see.
_EXCEPTIONS = (
    "sharded.debug",
    "transformers.debug",
    "transformers.model_debug",
    "torch._inductor",
    "torch._functorch._aot_autograd",
    "torch.fx.graph_module",
)
# What these call is no part of the step, or runs again when its collective is replayed.
_BYSTANDERS = ("logging", "warnings", "importlib", "sharded.comm.connection")
_MODEL_CODE = ("transformers.", "peft.", "torch.nn.")


def is_known(module_name: Any) -> bool:
    name = str(module_name)
    return (name.partition(".")[0] in _PACKAGES or name.startswith(_MODULES)) and not name.startswith(_EXCEPTIONS)


class Code:
    """The functions that a step has run, and the global names that they use."""

    def __init__(self) -> None:
        self.foreign = ""  # the first function that is not known
        self._scopes: dict[CodeType, dict[str, Any]] = {}
        self._namespaces: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._functions: list[Any] = []
        self._values: list[Any] = []
        self._registries = Snapshot()
        self._description = self._registries.description

    @contextmanager
    def watching(self, *classes: type) -> Iterator[None]:
        """It also notes the methods of these classes."""
        tracer, collects = sys.gettrace(), gc.isenabled()
        try:
            gc.disable()  # or any object's finalizer might run
            sys.settrace(self._see)
            yield
        finally:
            sys.settrace(tracer)
            if collects:
                gc.enable()
        self._note_names(classes)

    def is_current(self) -> bool:
        self._registries = self._registries.renewed()
        return all(map(is_, self._read(), self._values)) and self._registries.description == self._description

    def _read(self) -> Iterator[Any]:
        """IPython's autoreload gives a function new code."""
        return chain(map(dict.get, self._namespaces, self._names), map(attrgetter("__code__"), self._functions))

    def _see(self, frame: FrameType, event: str, argument: Any) -> None:
        code, scope = frame.f_code, frame.f_globals
        if self._scopes.get(code) is scope:
            return
        self._scopes[code] = scope
        if not self.foreign and not is_known(name := scope.get("__name__")):
            inside = takewhile(lambda each: each.f_code in self._scopes, (each for each, _ in walk_stack(frame)))
            callers = [str(each.f_globals.get("__name__")) for each in inside]
            if not any(each in _BYSTANDERS or each.partition(".")[0] in _BYSTANDERS for each in callers):
                self.foreign = f"{name}.{getattr(code, 'co_qualname', code.co_name)}"

    def _note_names(self, classes: tuple[type, ...]) -> None:
        found: dict[tuple[int, str], dict[str, Any]] = {}
        for code, scope in self._scopes.items():
            namespaces = [scope] if str(scope.get("__name__")).startswith(_MODEL_CODE) else []
            for namespace in namespaces:  # it grows on the way, to follow a name such as `nn.functional.silu`
                for name in namespace.keys() & code.co_names:
                    found[id(namespace), name] = namespace
                    if isinstance(value := namespace[name], ModuleType) and not _is_among(vars(value), namespaces):
                        namespaces.append(vars(value))
        self._namespaces, self._names, self._scopes = list(found.values()), [name for _, name in found], {}
        self._functions = [inspect.unwrap(each) for each in self._read() if inspect.isfunction(each)]
        self._functions = list(filter(inspect.isfunction, self._functions))
        self._values = list(self._read())
        # Such as the table of attention functions.
        self._registries = Snapshot(Tensor, *classes, *(each for each in self._values if _is_registry(each)))
        self._description = self._registries.description


def _is_among(namespace: dict[str, Any], namespaces: list[dict[str, Any]]) -> bool:
    return any(each is namespace for each in namespaces)


def _is_registry(value: Any) -> bool:
    return isinstance(value, Mapping) and type(value).__module__.startswith("transformers.")
