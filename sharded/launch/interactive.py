"""Sends ranks what they can't import: a closure, or whatever was typed into a notebook or the REPL.

Cloudpickle sends classes, code and other objects by value. But it gives each function that it loads a private copy of
its globals, so a model that one call stored would be gone in the next. Here functions are instead rebuilt in the
rank's own module, as they would be in a script, and a `Session` sends the globals of `__main__` separately.
"""

import dis
import functools
import hashlib
import importlib
import inspect
import io
import linecache
import os
import pickle
import sys
from collections.abc import Callable, Collection, Iterator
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


class ResultOf:
    """Unpickles as what the function returns."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple:
        return self._call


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

    def note_writes(self, value: Any) -> None:
        if isinstance(value, FunctionType):
            self.written |= _names_in(list(_instructions(value.__code__)), "STORE_GLOBAL", "DELETE_GLOBAL")


class _ByName(pickle.Pickler):
    """Plain pickle, but it also refuses what a script defines under its guard, which ranks never run."""

    def __init__(self, file: io.BytesIO, imported: Collection[str]) -> None:
        super().__init__(file)
        self.imported, self.used_globals = imported, _UsedGlobals()

    def reducer_override(self, value: Any) -> Any:
        if _is_of_main(value):
            if not _is_importable(value, self.imported):
                raise pickle.PicklingError(f"the ranks have no {value.__qualname__}")
            self.used_globals.note_writes(value)
        return NotImplemented


def _dumps(value: Any, imported: Collection[str]) -> tuple[bytes, _UsedGlobals]:
    file = io.BytesIO()
    pickler = _pickler_class()(file, imported)
    pickler.dump(value)
    return file.getvalue(), pickler.used_globals


@functools.cache
def _pickler_class() -> Any:
    import cloudpickle  # only here, so that scripts also run from a source tree on a machine without it

    class Pickler(cloudpickle.Pickler):
        def __init__(self, file: io.BytesIO, imported: Collection[str]) -> None:
            super().__init__(file, pickle.HIGHEST_PROTOCOL)
            self.imported, self.used_globals = imported, _UsedGlobals()

        def reducer_override(self, value: Any) -> Any:
            if _is_of_main(value) and _is_importable(value, self.imported):
                self.used_globals.note_writes(value)
                return NotImplemented  # so it goes by name
            # Cloudpickle doesn't know modules that have a class of their own, such as `torch.backends.cudnn`.
            if isinstance(value, ModuleType) and value.__name__ in sys.modules:
                return importlib.import_module, (value.__name__,)
            # Cloudpickle would part two closures that share a variable. A cell travels empty and its function fills
            # it, because it may hold that very function.
            if isinstance(value, CellType):
                return _new_cell, ()
            # Cloudpickle would send only the name of a function under `functools.cache`.
            if isinstance(value, _CACHED_FUNCTION) and not _is_importable(value, self.imported):
                cached: Any = value
                return _new_cached_function, (cached.__wrapped__, cached.cache_parameters())
            if isinstance(value, FunctionType) and not _is_importable(value, self.imported):
                module = sys.modules.get(value.__globals__.get("__name__", ""))
                if module is not None and vars(module) is value.__globals__:
                    return _reduce_function(value, module, self.used_globals)
            if isinstance(value, type) and value.__module__ == "__main__":
                # Ranks reply with plain pickle, which looks the class of an instance up by its name.
                self.used_globals.read.add(value.__qualname__.partition(".")[0])
            return super().reducer_override(value)

    return Pickler


def _is_of_main(value: Any) -> bool:
    return isinstance(value, FunctionType | type | _CACHED_FUNCTION) and value.__module__ == "__main__"


def _is_importable(function: Any, imported: Collection[str]) -> bool:
    """`imported` has the names in the ranks' own `__main__`."""
    if function.__module__ == "__main__" and function.__qualname__.partition(".")[0] not in imported:
        return False
    found = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function


def _reduce_function(function: FunctionType, module: ModuleType, used_globals: _UsedGlobals) -> tuple:
    """Tells pickle how to rebuild `function` with the rank's own `module` for its globals."""
    code = function.__code__
    submodules: list[ModuleType] = []
    if module is sys.modules["__main__"]:
        instructions = list(_instructions(code))
        read = _names_in(instructions, "LOAD_GLOBAL", "LOAD_NAME")
        used_globals.read |= read
        used_globals.note_writes(function)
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


# Ranks call the functions from here to `Session`, most of them as they unpickle a request.


def names_in_main() -> set[str]:
    return set(vars(sys.modules["__main__"]))


def _globals_of(module: ModuleType) -> dict[str, Any]:
    """Multiprocessing fills `__main__` with a copy of a script's globals, but its functions use the original."""
    if module.__name__ == "__mp_main__":
        for value in vars(module).values():
            for each in vars(value).values() if isinstance(value, type) else [value]:
                if isinstance(each, FunctionType) and inspect.unwrap(each).__module__ == module.__name__:
                    return getattr(inspect.unwrap(each), "__globals__", vars(module))
    return vars(module)


def _new_cell() -> CellType:
    return CellType()


def _new_cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _new_function(
    code: CodeType, module: ModuleType, cells: Any, source: list[str], submodules: list[ModuleType]
) -> FunctionType:
    """`submodules` is an argument only because unpickling it imports them."""
    linecache.cache[code.co_filename] = 0, None, source, code.co_filename
    return FunctionType(code, _globals_of(module), closure=cells)


def _fill_function(function: Any, state: tuple[dict[str, Any], dict[int, Any]]) -> None:
    attributes, cell_contents = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for index, value in cell_contents.items():
        function.__closure__[index].cell_contents = value


def _set_globals(changed: dict[str, Any], call: Any) -> Any:
    main = sys.modules["__main__"]
    _globals_of(main).update(changed)
    vars(main).update(changed)
    return call


class _Version(NamedTuple):
    """Differs once a global has been changed in place, or bound to another object, even an equal one."""

    identity: int
    digest: bytes


class Session:
    """Knows which globals one pool's ranks have, where cloudpickle would send them all anew with each call.

    A global is sent again only once it has changed here, so ranks keep what they put into it. One that a function
    assigns with `global` is theirs from then on. So are the `imported` ones, which the top level of a script has made.
    """

    def __init__(self, imported: Collection[str]) -> None:
        self._imported = imported
        self._sent: dict[str, _Version] = {}
        self._owned_by_ranks = set(imported)
        # What the last request adds to those two, if the ranks can load it.
        self._unconfirmed_sent: dict[str, _Version] = {}
        self._unconfirmed_owned: set[str] = set()

    def dumps(self, call: Any) -> bytes:
        self._unconfirmed_sent, self._unconfirmed_owned = {}, set()
        if self._imported and not self._sent:  # most scripts need nothing else
            with suppress(pickle.PicklingError, AttributeError, TypeError):
                pickler = _ByName(file := io.BytesIO(), self._imported)
                pickler.dump(call)
                self._unconfirmed_owned = pickler.used_globals.written
                return file.getvalue()
        return self._dumps_by_value(call)

    def _dumps_by_value(self, call: Any) -> bytes:
        """Pickles `call` together with the globals that it needs and that the ranks don't have yet."""
        main_globals = vars(sys.modules["__main__"])
        pickled_call, used_by_call = _dumps(call, self._imported)
        versions: dict[str, _Version] = {}
        written = set(used_by_call.written)

        def visit(name: str) -> None:
            """Notes the version of a global, and of those that it uses in turn."""
            if name not in main_globals or name in versions or name in self._owned_by_ranks:
                return
            try:
                pickled, used = _dumps(main_globals[name], self._imported)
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
        request, _ = _dumps(ResultOf(_set_globals, changed, call), self._imported)
        return request

    def confirm(self) -> None:
        """Records that every rank has loaded the last request."""
        self._sent |= self._unconfirmed_sent
        self._owned_by_ranks |= self._unconfirmed_owned
