"""Says whose code a module runs. Only code that we trust may see a rank's part of a tensor as a plain tensor."""

import inspect
import sys
from collections.abc import Iterable
from operator import itemgetter
from typing import Any

from torch import nn


def package_of(code: Any) -> str:
    """Where a function, a method, a class or an object's class was written."""
    code = code.__func__ if inspect.ismethod(code) else code
    if inspect.isfunction(code):  # a decorator copies `__module__` from what it wraps, but not the globals
        return str(code.__globals__.get("__name__")).partition(".")[0]
    return str(getattr(code, "__module__", None) or type(code).__module__).partition(".")[0]


def is_trusted(code: Any) -> bool:
    """Whether it is transformers' or ours. Transformers leaves hooks of its own, which only collect outputs."""
    return package_of(code) in ("transformers", "sharded")


def runs_trusted_code(module: nn.Module) -> bool:
    """Whether the module's own class and `forward` are torch's, transformers' or ours."""
    if "forward" in vars(module):
        return False
    packages = (f"{each.__module__}." for each in (type(module), type(module).forward))
    return all(each.startswith(("transformers.", "sharded.", "torch.nn.modules.")) for each in packages)


def own_class(module: nn.Module) -> Any:
    """`fully_shard` gives a module a subclass, which leaves its forward pass as it is."""
    kind = type(module)
    return kind.__bases__[-1] if kind.__module__.startswith("torch.distributed.fsdp.") else kind


def is_transformers_model(module: nn.Module) -> bool:
    """It goes by name, since transformers is slow to import and may not be installed."""
    return any(each.__name__ == "PreTrainedModel" for each in type(module).__mro__)


def is_diffusers_model(module: nn.Module) -> bool:
    return any(
        each.__name__ == "ModelMixin" and each.__module__.startswith("diffusers.") for each in type(module).__mro__
    )


def functions_of(kind: type) -> list[Any]:
    """What a module of this class may run: its methods, and the functions of their files that those call."""
    skipped = ("__init__", "_init_weights", "reset_parameters")
    methods = inspect.getmembers(kind, inspect.isfunction)
    found = [inspect.unwrap(method) for name, method in methods if name not in skipped]
    found = [each for each in found if inspect.isfunction(each) and not _is_framework(each.__module__)]
    for function in found:  # the list grows on the way
        called = (function.__globals__.get(name) for name in function.__code__.co_names)
        helpers = [each for each in called if inspect.isfunction(each) and each.__module__ == function.__module__]
        found += [each for each in helpers if each not in found]
    return found


def _is_framework(file: str) -> bool:
    """The files of the base classes, whose methods load, save and generate."""
    return file.startswith(("torch.", "transformers.")) and not file.startswith("transformers.models.")


def names_in_code(kind: type) -> set[str]:
    """The functions and attributes that a class's code uses."""
    return {name for function in functions_of(kind) for name in function.__code__.co_names}


class Helpers:
    """Notices if a function that these classes call, such as `apply_rotary_pos_emb`, is replaced in its file."""

    def __init__(self, kinds: Iterable[type]) -> None:
        names: dict[str, set[str]] = {}
        for function in (each for kind in kinds for each in functions_of(kind)):
            scope = function.__globals__
            called = {name for name in function.__code__.co_names if callable(scope.get(name))}
            if called and scope["__name__"].startswith("transformers.models."):
                names.setdefault(scope["__name__"], set()).update(called)
        self._getters = [(file, itemgetter(*called)) for file, called in names.items()]
        self._known = [getter(vars(sys.modules[file])) for file, getter in self._getters]

    def __deepcopy__(self, memo: dict) -> "Helpers":
        return self

    def are_unchanged(self) -> bool:
        return [getter(vars(sys.modules[file])) for file, getter in self._getters] == self._known
