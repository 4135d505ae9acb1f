"""The kinds of row in the table. A target is written "module:name", and its name may be dotted."""

import importlib
import re
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from functools import reduce
from typing import Any

from sharded.integrations import wrapping


def version_of(package: str) -> str:
    return str(getattr(importlib.import_module(package), "__version__", "of an unknown version"))


def is_older(package: str, release: str) -> bool:
    installed, wanted = ([int(each) for each in re.findall(r"\d+", text)] for text in (version_of(package), release))
    return installed < wanted


def locate(target: str) -> tuple[Any, str]:
    """The module or class that has the target, and its name there. Raises ImportError or AttributeError without it."""
    module_name, _, path = target.partition(":")
    *holders, name = path.split(".")
    owner = reduce(getattr, holders, importlib.import_module(module_name))
    getattr(owner, name)
    return owner, name


@dataclass(frozen=True)
class Read:
    """A private name that the feature uses, and leaves as it is."""

    target: str
    why: str  # no public name or hook serves
    _: KW_ONLY
    since: str = ""  # earlier releases neither have the target nor need the row
    holds: Callable[[], bool] = lambda: True  # tries what we assume of the target, where its name doesn't show that

    @property
    def name(self) -> str:
        return self.target.replace(":", ".")

    @property
    def package(self) -> str:
        return re.split(r"[.:]", self.target)[0]

    def apply(self) -> None:
        """There is nothing to change."""


@dataclass(frozen=True)
class Change(Read):
    """A list or a setting that we add to. `change` gets the target."""

    change: Callable[[Any], object]

    def apply(self) -> None:
        self.change(getattr(*locate(self.target)))


@dataclass(frozen=True)
class Patch(Read):
    """Calls of the target go to `replacement(original, ...)`, which changes nothing for a model that is not split."""

    replacement: Callable[..., Any]
    _: KW_ONLY
    imported_by_name: bool = False  # whether users write `from module import name`
    other_owners: Callable[[], Iterable[type]] = tuple  # classes that may define a method of that name too

    def apply(self) -> None:
        owner, name = locate(self.target)
        wrap = wrapping.inside if self.imported_by_name else wrapping.around
        for each in owner, *(each for each in self.other_owners() if name in vars(each)):
            if wrapping.replacement_of(each, name) is not self.replacement:
                wrap(each, name, self.replacement)
