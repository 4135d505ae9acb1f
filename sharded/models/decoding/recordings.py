"""Keeps a model's recordings between requests, and knows what keeps a model from being replayed."""

import inspect
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import nn

from sharded import compat, features
from sharded.comm import Group
from sharded.features import Feature
from sharded.models.decoding.recording import Recording
from sharded.replay.code import Code, is_known

_MOST_RECORDINGS, _MOST_FAILURES = 8, 32
_MOST_BYTES = 512 << 20  # of recordings that no request is using. Most of that is their caches.
_TRIES = 2  # rounding alone may fail a check, if it sends a token to another expert


@dataclass(eq=False)
class Entry:
    key: Hashable
    number: int  # equal on all ranks
    code: Code
    recording: Recording


@dataclass
class _Failure:
    reason: str
    code: Code
    count: int


class Recordings:
    """Of one model. A request takes a recording out while it uses it, so streams that take turns have one each."""

    def __init__(self) -> None:
        self._idle: list[Entry] = []  # the one that was used last comes last
        self._failures: OrderedDict[Hashable, _Failure] = OrderedDict()
        self.latest: str | None = None  # why the latest step was eager, or "" if it was replayed

    def take(self, key: Hashable) -> Entry | None:
        self._idle = [each for each in self._idle if each.code.is_current()]
        entry = next((each for each in reversed(self._idle) if each.key == key), None)
        if entry:
            self._idle.remove(entry)
        return entry

    def give_back(self, entry: Entry) -> None:
        if entry.recording.let_go(is_kept=entry.recording.nbytes <= _MOST_BYTES):
            self._idle.append(entry)
        while len(self._idle) > _MOST_RECORDINGS or sum(each.recording.nbytes for each in self._idle) > _MOST_BYTES:
            del self._idle[0]

    def note_failure(self, key: Hashable, reason: str, code: Code) -> None:
        earlier = self._failures.pop(key, None)
        self._failures[key] = _Failure(reason, code, 1 + (earlier.count if earlier else 0))
        if len(self._failures) > _MOST_FAILURES:
            self._failures.popitem(last=False)

    def note_success(self, key: Hashable) -> None:
        self._failures.pop(key, None)

    def why_given_up(self, key: Hashable) -> str:
        failure = self._failures.get(key)
        return failure.reason if failure and failure.count >= _TRIES and failure.code.is_current() else ""

    def clear(self) -> None:
        self._idle.clear()


_of_models: weakref.WeakKeyDictionary[nn.Module, Recordings] = weakref.WeakKeyDictionary()


def recordings_of(model: nn.Module, group: Group) -> Recordings:
    if model not in _of_models:
        _of_models[model] = recordings = Recordings()
        # They hold the group's shared memory.
        weakref.finalize(group.process_group, _clear, weakref.ref(recordings))
    return _of_models[model]


def _clear(reference: weakref.ref[Recordings]) -> None:
    if recordings := reference():
        recordings.clear()


def is_known_function(function: Any) -> bool:
    """Whether it is of a package whose code only computes, and so is all that it wraps."""
    while True:
        function = getattr(function, "__func__", None) or getattr(function, "func", function)
        name = function.__globals__.get("__name__") if inspect.isfunction(function) else type(function).__module__
        if not is_known(name):
            return False
        if not inspect.isfunction(function) or (function := getattr(function, "__wrapped__", None)) is None:
            return True


def has_users_hook(tables: list[dict]) -> bool:
    return any(tables) and not all(is_known_function(hook) for table in tables for hook in table.values())


def obstacle(model: Any, group: Group) -> str:
    """What rules a replay out, as far as that shows before a step has run."""
    if refusal := features.prepare(Feature.REPLAYING):
        return refusal
    if group.connection.checks:
        return "SHARDED_CHECK=1 compares the operands of every op"
    if has_users_hook(compat.global_hook_tables()[:2]):
        return "there is a forward hook for all modules"
    for name, module in model.named_modules():
        name, forward = name or "the model", vars(module).get("forward") or type(module).forward
        if has_users_hook(compat.forward_hook_tables(module)):
            return f"{name} has a forward hook"
        if compat.is_compiled(module) or hasattr(forward, "_torchdynamo_orig_callable"):
            return f"{name} is compiled"
        attention = getattr(vars(module).get("config"), "_attn_implementation", None)
        if attention not in (None, "sdpa", "eager"):
            return f"its attention is {attention!r}, and not 'sdpa' or 'eager'"
    return ""


def how_it_decodes(model: nn.Module, group: Group) -> str:
    """A sentence for `describe`. A wrapper, such as PEFT's, generates with the model inside it."""
    decoder = next((each for each in model.modules() if each in _of_models), model)
    latest = _of_models[decoder].latest if decoder in _of_models else None
    if reason := obstacle(decoder, group):
        return f"Decoding can't be replayed, because {reason}."
    if latest is None:
        return "Decoding will be replayed, unless recording its step shows a reason not to."
    return f"The latest decode step was not replayed, because {latest}." if latest else "Decoding is replayed."
