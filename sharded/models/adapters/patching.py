"""Steps into an optional library that has no hook for what we need, without importing it ourselves."""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, patch: Callable[[Any], None]) -> None:
    """Calls `patch` with the module of that name: now if it is loaded, and else as soon as it is."""
    if sys.modules.get(name):
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, patch))


class _Watcher:
    def __init__(self, name: str, patch: Callable[[Any], None]) -> None:
        self._name, self._patch = name, patch

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later_finders = [each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later_finders)), None)
        if spec:
            around(spec.loader, "exec_module", self._run_and_patch)
        return spec

    def _run_and_patch(self, run: Callable[[ModuleType], None], module: ModuleType) -> None:
        run(module)
        if module.__name__ == self._name:  # a loader may serve several modules
            self._patch(module)


def around(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Calls of a function or method go to `replacement(original, ...)`. A release that lacks it is left alone."""
    if original := getattr(owner, name, None):
        is_class_method = isinstance(inspect.getattr_static(owner, name, None), classmethod)
        original = original.__func__ if is_class_method else original

        @wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, classmethod(call) if is_class_method else call)
