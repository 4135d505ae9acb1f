"""Sends what was typed into a notebook or the REPL to ranks, which have no file to import it from.

Functions travel by value, with the globals that they name. On a rank they all share `__main__`, as they would in a
script, so what one call leaves there the next one finds. Cloudpickle alone would give each call new globals; it is
needed only for classes.
"""

import dis
import functools
import hashlib
import importlib
import io
import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

try:
    from cloudpickle import Pickler
except ImportError:
    from pickle import Pickler

_CACHED_FUNCTION = type(functools.cache(len))
_ATTRIBUTES = "__defaults__ __kwdefaults__ __annotations__ __dict__ __doc__ __module__ __name__ __qualname__"


def is_interactive() -> bool:
    # Some notebooks and shells give `__main__` a file, and `python -` gives it one that doesn't exist.
    file = getattr(sys.modules["__main__"], "__file__", "")
    return hasattr(sys, "ps1") or not (file and (os.path.isfile(file) or sys.modules["__main__"].__spec__))


@contextmanager
def main_hidden() -> Iterator[None]:
    """Keeps multiprocessing from running `__main__`'s file in the processes that it starts."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _is_importable(function: Any) -> bool:
    found = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function and function.__module__ != "__main__"


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _submodules(module: ModuleType, attributes: set[str]) -> Iterator[ModuleType]:
    """Those that code may reach as `module.a.b`, which a rank has to import too."""
    for name in sorted(attributes):
        if found := sys.modules.get(f"{module.__name__}.{name}"):
            yield found
            yield from _submodules(found, attributes)


class _ByValue(Pickler):
    """Notes the globals of `__main__` that the functions read and write."""

    def __init__(self, value: Any) -> None:
        file = io.BytesIO()
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.read: set[str] = set()
        self.written: set[str] = set()
        self.dump(value)
        self.data = file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and value.__name__ in sys.modules:
            return importlib.import_module, (value.__name__,)
        if isinstance(value, CellType):  # filled by its function, which it may hold itself
            return _new_cell, ()
        if isinstance(value, _CACHED_FUNCTION) and not _is_importable(value):
            cached: Any = value
            return _new_cached_function, (cached.__wrapped__, cached.cache_parameters())
        if isinstance(value, FunctionType) and not _is_importable(value):
            module = sys.modules.get(value.__globals__.get("__name__", ""))
            if module and vars(module) is value.__globals__:
                return self._reduce_function(value, module)
        if isinstance(value, type) and value.__module__ == "__main__":
            if Pickler is pickle.Pickler:
                raise pickle.PicklingError(
                    f"the class {value.__name__} was typed in; `pip install cloudpickle` to send it"
                )
            self.read.add(value.__qualname__.partition(".")[0])  # so that ranks can return its instances by name
        return NotImplemented if Pickler is pickle.Pickler else super().reducer_override(value)

    def _reduce_function(self, function: FunctionType, module: ModuleType) -> tuple:
        code = function.__code__
        imports: list[ModuleType] = []
        if module is sys.modules["__main__"]:
            instructions = list(_instructions(code))
            read = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
            self.read |= read
            self.written |= {each.argval for each in instructions if each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")}
            attributes = {each.argval for each in instructions if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
            for name in sorted(read):
                if isinstance(package := vars(module).get(name), ModuleType):
                    imports += _submodules(package, attributes)
        contents = {}
        for index, cell in enumerate(function.__closure__ or ()):
            with suppress(ValueError):  # it is still empty
                contents[index] = cell.cell_contents
        # Version 2 of marshal gives the same bytes every time. The source is for tracebacks.
        arguments = marshal.dumps(code, 2), module, function.__closure__, linecache.getlines(code.co_filename), imports
        state = {name: getattr(function, name) for name in _ATTRIBUTES.split()}, contents
        return _new_function, arguments, state, None, None, _fill_function


def _new_cell() -> CellType:
    return CellType()


def _new_cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _new_function(data: bytes, module: ModuleType, cells: Any, source: list[str], imports: list) -> FunctionType:
    code = marshal.loads(data)
    linecache.cache[code.co_filename] = 0, None, source, code.co_filename
    return FunctionType(code, vars(module), closure=cells)


def _fill_function(function: Any, state: tuple[dict[str, Any], dict[int, Any]]) -> None:
    attributes, contents = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for index, value in contents.items():
        function.__closure__[index].cell_contents = value


def _with_globals(changed: dict[str, Any], call: Any) -> Any:
    vars(sys.modules["__main__"]).update(changed)
    return call


class _Request:
    def __init__(self, changed: dict[str, Any], call: Any) -> None:
        self._arguments = changed, call

    def __reduce__(self) -> tuple:
        return _with_globals, self._arguments


class Session:
    """Knows which globals one pool's ranks have.

    A global is sent again only once it has changed here, so ranks keep what they put into it. One that a function
    assigns with `global` is theirs from then on.
    """

    def __init__(self) -> None:
        self._sent: dict[str, tuple[int, bytes]] = {}
        self._theirs: set[str] = set()
        self._in_flight: tuple[dict[str, tuple[int, bytes]], set[str]] = {}, set()

    def dumps(self, call: Any) -> bytes:
        main, first = vars(sys.modules["__main__"]), _ByValue(call)
        versions: dict[str, tuple[int, bytes]] = {}
        written = first.written

        def visit(name: str) -> None:
            if name in main and name not in versions and name not in self._theirs:
                try:
                    pickled = _ByValue(main[name])
                except Exception as error:
                    raise pickle.PicklingError(f"the global {name!r}, which the function uses: {error}") from error
                versions[name] = id(main[name]), hashlib.blake2b(pickled.data).digest()
                written.update(pickled.written)
                for other in sorted(pickled.read):
                    visit(other)

        for name in sorted(first.read):
            visit(name)
        for name in self._sent:  # the methods of a model that the ranks hold may use these
            with suppress(pickle.PicklingError):
                visit(name)
        self._in_flight = versions, written
        changed = {name: main[name] for name, version in versions.items() if version != self._sent.get(name)}
        # One pickle for all, so that objects which several globals hold are still shared.
        return _ByValue(_Request(changed, call)).data if changed else first.data

    def confirm(self) -> None:
        """Every rank has loaded the last request."""
        self._sent |= self._in_flight[0]
        self._theirs |= self._in_flight[1]
