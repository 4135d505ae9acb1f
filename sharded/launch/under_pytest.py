"""Lets code on a rank fail or skip as it would in the test that started the pool."""

import importlib
import pickle
import sys
from functools import lru_cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType
from typing import Any

from sharded import compat
from sharded.launch.interactive import ResultOf

_OUTCOMES = ("skip", "xfail", "fail")  # xfail's exception is a kind of fail's


def outcome_of(error: BaseException) -> str:
    """The name of pytest's function that raises such an error, or ""."""
    pytest = sys.modules.get("pytest")
    return next((name for name in _OUTCOMES if pytest and isinstance(error, getattr(pytest, name).Exception)), "")


def picklable(error: BaseException) -> Any:
    """Pickle can't find the classes of pytest's outcomes."""
    return ResultOf(_new_outcome, name, str(error)) if (name := outcome_of(error)) else error


def _new_outcome(name: str, message: str) -> BaseException:
    return getattr(importlib.import_module("pytest"), name).Exception(message)


def with_rewritten_asserts(request: bytes) -> bytes:
    """The same request, for which a rank imports test modules as pytest has here, so that asserts show their values."""
    if "pytest" not in sys.modules or not (files := _test_files(len(sys.modules))):
        return request
    return pickle.dumps(ResultOf(_load_request, files, request))


@lru_cache(maxsize=1)
def _test_files(module_count: int) -> dict[str, str]:
    """By module name. Pytest also rewrites the packages of installed plugins, which would only slow the ranks down."""
    files = compat.files_that_pytest_rewrote()
    return {name: file for name, file in files.items() if "site-packages" not in file}


# The rest runs in the rank.


class _Loader(SourceFileLoader):
    def get_code(self, name: str) -> CodeType | None:
        return compat.code_that_pytest_runs(self.path) or super().get_code(name)


class _Finder:
    def __init__(self) -> None:
        self.files: dict[str, str] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        file = self.files.get(name)
        return spec_from_file_location(name, file, loader=_Loader(name, file)) if file else None


_finder = _Finder()


def _load_request(files: dict[str, str], request: bytes) -> Any:
    _finder.files = files
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    return pickle.loads(request)
