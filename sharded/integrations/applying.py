"""Applies a feature's rows if all their targets are there. Otherwise the feature is refused for split models."""

import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from inspect import ismodule
from typing import Any

from torch import nn

from sharded import features
from sharded.comm import Group
from sharded.errors import ShardingError
from sharded.features import Feature
from sharded.integrations import wrapping
from sharded.integrations.rows import Patch, Read, is_older, locate, version_of
from sharded.nn.weights import group_of_model

_lock = threading.RLock()


def split_groups(args: tuple, kwargs: dict[str, Any]) -> list[Group]:
    """Of the split models among a call's arguments. A module may be one whose `__init__` is about to run."""
    models = [each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module) and vars(each)]
    return list(filter(None, map(group_of_model, models)))


@dataclass
class Integration:
    """What one feature needs of other packages.

    Attributes:
        module: The rows are applied as soon as this is imported. Without it, they wait for `features.require`.
        waits_for_group: They also wait for the first group.
        needs: The oldest release of the first row's package with which the feature works.
        entries: Public functions that lead to the feature, besides the patched ones. If it is refused, they all raise
            for the calls that `refuses` picks. Any other way in has to call `features.require`.
    """

    feature: Feature
    rows: Sequence[Read]
    module: str = ""
    waits_for_group: bool = False
    needs: str = ""
    entries: Sequence[str] = ()
    refuses: Callable[[tuple, dict[str, Any]], object] = split_groups
    _refusal: str | None = field(default=None, init=False)  # None until the rows have been tried
    _is_due: bool = field(default=False, init=False)

    @property
    def package(self) -> str:
        return self.rows[0].package

    def install(self) -> None:
        features.REFUSALS[self.feature] = self.refusal
        if not self.module:
            return
        wrapping.after_import(self.module, self._on_import)
        if self.waits_for_group:
            features.ON_FIRST_GROUP.append(self._on_due)
        else:
            self._on_due()

    def refusal(self) -> str:
        """Applies the rows if that is still to do. Returns why the feature is refused, or ""."""
        if self._refusal is None:
            # Looking may import. Under the lock, it could wait for a thread that imports and then wants the lock.
            lack = self._lack()
            with _lock:
                if self._refusal is None:
                    self._refusal = self._settle(lack)
        return self._refusal

    def rows_for_this_release(self) -> list[Read]:
        return [row for row in self.rows if not (row.since and is_older(row.package, row.since))]

    def _on_due(self) -> None:
        self._is_due = True
        if sys.modules.get(self.module):
            self.refusal()

    def _on_import(self) -> None:
        self._refusal = None  # the module may have been reloaded
        if self._is_due:
            self.refusal()

    def _lack(self) -> str:
        if self.needs and is_older(self.package, self.needs):
            return f"it needs {self.package} {self.needs} or later, and this is {_release(self.package)}"
        for row in self.rows_for_this_release():
            try:
                locate(row.target)
                holds = row.holds()
            except Exception:  # importing its module may raise anything, and the user's import must not fail
                return f"{_release(row.package)} has no {row.name}{_advice(row.package)}"
            if not holds:
                return f"{row.name} has changed in {_release(row.package)}{_advice(row.package)}"
        return ""

    def _settle(self, lack: str) -> str:
        for row in [] if lack else self.rows_for_this_release():
            try:
                row.apply()
            except Exception as error:  # the user's import must not fail
                lack = f"{row.name} has changed in {_release(row.package)} ({error!r}){_advice(row.package)}"
                break
        if not lack:
            return ""
        self._guard_entries()
        return f"{self.feature.value} is refused for split models: {lack}"

    def _guard_entries(self) -> None:
        patched = [row.target for row in self.rows if isinstance(row, Patch) and self.module and _is_public(row)]
        for target in (*patched, *self.entries):
            with suppress(Exception):  # it may be missing too, and the user's import must not fail
                owner, name = locate(target)
                wrap = wrapping.inside if ismodule(owner) else wrapping.around
                wrap(owner, name, self._refuse_if_split)

    def _refuse_if_split(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.refuses(args, kwargs) and (refusal := self.refusal()):
            raise ShardingError(refusal)
        return original(*args, **kwargs)


def _is_public(row: Patch) -> bool:
    name = row.name.rpartition(".")[2]
    return name == "__init__" or not name.startswith("_")


def _release(package: str) -> str:
    return f"{package} {version_of(package)}"


def _advice(package: str) -> str:
    return f"; upgrade sharded, or install a release of {package} that its README lists"
