"""Sends what was typed into a notebook or the REPL to ranks, which have no file to import it from.

Cloudpickle sends classes, code and other objects by value. But it gives each function that it loads a private copy of
its globals, so a model that one call stored would be gone in the next. Here functions are instead rebuilt in the
rank's own module, as they would be in a script, and a `Session` sends the globals of `__main__` separately.
"""

import dis
import functools
import hashlib
import importlib
import io
import linecache
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

_CACHED_FUNCTION = type(functools.cache(len))
_FUNCTION_ATTRIBUTES = (
    "__defaults__",
    "__kwdefaults__",
    "__annotations__",
    "__dict__",
    "__doc__",
    "__module__",
    "__name__",
    "__qualname__",
)


def is_interactive() -> bool:
    """Whether `__main__` was typed in, so that ranks can't import it."""
    if hasattr(sys, "ps1"):
        return True
    # Some notebooks and shells give `__main__` a file, and `python -` gives it one that doesn't exist.
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", "")
    if not file:
        return True
    return not os.path.isfile(file) and main.__spec__ is None


@contextmanager
def main_hidden() -> Iterator[None]:
    """Keeps multiprocessing from running `__main__`'s file in the processes that it starts."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@dataclass
class _UsedGlobals:
    """The names in `__main__` that the functions in one pickle read and assign."""

    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)


def _dumps(value: Any) -> tuple[bytes, _UsedGlobals]:
    file = io.BytesIO()
    pickler = _pickler_class()(file)
    pickler.dump(value)
    return file.getvalue(), pickler.used_globals


@functools.cache
def _pickler_class() -> Any:
    import cloudpickle  # only here, so that scripts also run from a source tree on a machine without it

    class Pickler(cloudpickle.Pickler):
        def __init__(self, file: io.BytesIO) -> None:
            super().__init__(file, pickle.HIGHEST_PROTOCOL)
            self.used_globals = _UsedGlobals()

        def reducer_override(self, value: Any) -> Any:
            # Cloudpickle doesn't know modules that have a class of their own, such as `torch.backends.cudnn`.
            if isinstance(value, ModuleType) and value.__name__ in sys.modules:
                return importlib.import_module, (value.__name__,)
            # Cloudpickle would part two closures that share a variable. A cell travels empty and its function fills
            # it, because it may hold that very function.
            if isinstance(value, CellType):
                return _new_cell, ()
            # Cloudpickle would send only the name of a function under `functools.cache`.
            if isinstance(value, _CACHED_FUNCTION) and not _is_importable(value):
                cached: Any = value
                return _new_cached_function, (cached.__wrapped__, cached.cache_parameters())
            if isinstance(value, FunctionType) and not _is_importable(value):
                module = sys.modules.get(value.__globals__.get("__name__", ""))
                if module is not None and vars(module) is value.__globals__:
                    return _reduce_function(value, module, self.used_globals)
            if isinstance(value, type) and value.__module__ == "__main__":
                # Ranks reply with plain pickle, which looks the class of an instance up by its name.
                self.used_globals.read.add(value.__qualname__.partition(".")[0])
            return super().reducer_override(value)

    return Pickler


def _is_importable(function: Any) -> bool:
    found = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function and function.__module__ != "__main__"


def _reduce_function(function: FunctionType, module: ModuleType, used_globals: _UsedGlobals) -> tuple:
    """Tells pickle how to rebuild `function` with the rank's own `module` for its globals."""
    code = function.__code__
    submodules: list[ModuleType] = []
    if module is sys.modules["__main__"]:
        instructions = list(_instructions(code))
        read = _names_in(instructions, "LOAD_GLOBAL", "LOAD_NAME")
        used_globals.read |= read
        used_globals.written |= _names_in(instructions, "STORE_GLOBAL", "DELETE_GLOBAL")
        attribute_names = _names_in(instructions, "LOAD_ATTR", "LOAD_METHOD")
        for name in sorted(read):
            package = vars(module).get(name)
            if isinstance(package, ModuleType):
                submodules.extend(_submodules(package, attribute_names))

    attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    cell_contents = {}
    for index, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # the cell is still empty
            cell_contents[index] = cell.cell_contents

    source = linecache.getlines(code.co_filename)  # cloudpickle sends none, and the rank's tracebacks need it
    arguments = code, module, function.__closure__, source, submodules
    return _new_function, arguments, (attributes, cell_contents), None, None, _fill_function


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions of `code`, and of the functions, classes and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _names_in(instructions: list[dis.Instruction], *opnames: str) -> set[str]:
    return {instruction.argval for instruction in instructions if instruction.opname in opnames}


def _submodules(module: ModuleType, attribute_names: set[str]) -> Iterator[ModuleType]:
    """The modules that code may reach as `module.a.b`, which a rank has to import too.

    Cloudpickle's own search misses those that only an inner function or a comprehension names.
    """
    for name in sorted(attribute_names):
        submodule = sys.modules.get(f"{module.__name__}.{name}")
        if submodule is not None:
            yield submodule
            yield from _submodules(submodule, attribute_names)


# Ranks call the next five functions as they unpickle a request.


def _new_cell() -> CellType:
    return CellType()


def _new_cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _new_function(
    code: CodeType, module: ModuleType, cells: Any, source: list[str], submodules: list[ModuleType]
) -> FunctionType:
    """`submodules` is an argument only because unpickling it imports them."""
    linecache.cache[code.co_filename] = 0, None, source, code.co_filename
    return FunctionType(code, vars(module), closure=cells)


def _fill_function(function: Any, state: tuple[dict[str, Any], dict[int, Any]]) -> None:
    attributes, cell_contents = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for index, value in cell_contents.items():
        function.__closure__[index].cell_contents = value


def _set_globals(changed: dict[str, Any], call: Any) -> Any:
    vars(sys.modules["__main__"]).update(changed)
    return call


@dataclass
class _CallWithGlobals:
    """Unpickles as `call`, once it has put `changed` into the rank's `__main__`."""

    changed: dict[str, Any]
    call: Any

    def __reduce__(self) -> tuple:
        return _set_globals, (self.changed, self.call)


class _Version(NamedTuple):
    """Differs once a global has been changed in place, or bound to another object, even an equal one."""

    identity: int
    digest: bytes


class Session:
    """Knows which globals one pool's ranks have, where cloudpickle would send them all anew with each call.

    A global is sent again only once it has changed here, so ranks keep what they put into it. One that a function
    assigns with `global` is theirs from then on.
    """

    def __init__(self) -> None:
        self._sent: dict[str, _Version] = {}
        self._owned_by_ranks: set[str] = set()
        # What the last request adds to those two, if the ranks can load it.
        self._unconfirmed_sent: dict[str, _Version] = {}
        self._unconfirmed_owned: set[str] = set()

    def dumps(self, call: Any) -> bytes:
        """Pickles `call` together with the globals that it needs and that the ranks don't have yet."""
        main_globals = vars(sys.modules["__main__"])
        pickled_call, used_by_call = _dumps(call)
        versions: dict[str, _Version] = {}
        written = set(used_by_call.written)

        def visit(name: str) -> None:
            """Notes the version of a global, and of those that it uses in turn."""
            if name not in main_globals or name in versions or name in self._owned_by_ranks:
                return
            try:
                pickled, used = _dumps(main_globals[name])
            except Exception as error:
                raise pickle.PicklingError(f"the global {name!r}, which the function uses: {error}") from error
            versions[name] = _Version(id(main_globals[name]), hashlib.blake2b(pickled).digest())
            written.update(used.written)
            for other in sorted(used.read):
                visit(other)

        for name in sorted(used_by_call.read):
            visit(name)
        for name in self._sent:  # the methods of a model that the ranks hold may use these
            with suppress(pickle.PicklingError):
                visit(name)
        self._unconfirmed_sent = versions
        self._unconfirmed_owned = written

        changed = {name: main_globals[name] for name, version in versions.items() if version != self._sent.get(name)}
        if not changed:
            return pickled_call
        # One pickle for all, so that objects which several globals hold are still shared.
        request, _ = _dumps(_CallWithGlobals(changed, call))
        return request

    def confirm(self) -> None:
        """Records that every rank has loaded the last request."""
        self._sent |= self._unconfirmed_sent
        self._owned_by_ranks |= self._unconfirmed_owned
