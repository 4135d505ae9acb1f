"""The two ways to put a replacement round a function, and the way to learn that a module has been imported."""

import inspect
import sys
from collections.abc import Callable
from functools import partial, update_wrapper, wraps
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

_REPLACEMENT = "_sharded_replacement"


def replacement_of(owner: Any, name: str) -> Any:
    target = getattr(owner, name)
    return getattr(target.fget if isinstance(target, property) else target, _REPLACEMENT, None)


def around(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Calls of a module's function, or of a class's method or property, go to `replacement(original, ...)`."""
    stored = inspect.getattr_static(owner, name)
    kind = type(stored) if isinstance(stored, classmethod | staticmethod | property) else None
    original = stored.fget if kind is property else stored.__func__ if kind else getattr(owner, name)

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(call, _REPLACEMENT, replacement)
    setattr(owner, name, kind(call) if kind else call)


def inside(module: Any, name: str, replacement: Callable[..., Any]) -> None:
    """As `around`, for a public function, which users may have imported by name. So the object itself changes."""
    public = getattr(module, name)
    function = inspect.unwrap(public)
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    update_wrapper(original, function)
    del original.__wrapped__  # type: ignore[attr-defined]
    function.__code__ = _call_replacement.__code__
    function.__kwdefaults__ = {"_sharded_call": partial(replacement, original)}
    function.__wrapped__ = original  # for `help` and `inspect.signature`
    setattr(public, _REPLACEMENT, replacement)


def _call_replacement(*args: Any, _sharded_call: Any, **kwargs: Any) -> Any:
    """This code runs with another module's globals, so it can't name any."""
    return _sharded_call(*args, **kwargs)


def after_import(name: str, react: Callable[[], object]) -> None:
    """Calls `react` each time that the module of that name has been run. It doesn't import the module."""
    sys.meta_path.insert(0, _Watcher(name, react))


class _Watcher:
    def __init__(self, name: str, react: Callable[[], object]) -> None:
        self._name, self._react = name, react

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later_finders = [each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later_finders)), None)
        if spec and spec.loader:
            around(spec.loader, "exec_module", self._run_and_react)
        return spec

    def _run_and_react(self, run: Callable[[ModuleType], None], module: ModuleType) -> None:
        run(module)
        if module.__name__ == self._name:  # a loader may serve several modules
            self._react()
