"""Keeps a model's recordings between requests, and remembers which steps could not be recorded."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from sharded.comm import Group
from sharded.models.decoding.cache_outline import Room
from sharded.models.decoding.model_state import is_of_a_library, obstacle
from sharded.models.decoding.recording import Recording
from sharded.replay.code import Code
from sharded.replay.snapshot import Description

_MOST_RECORDINGS, _MOST_FAILURES = 8, 32
_MOST_BYTES = 512 << 20  # of recordings that no request is using. Most of that is their caches.
_COST_OF_RECORDING, _MOST_CREDIT = 10, 100.0  # in what one replay saves
_TRIES = 2  # rounding alone may fail a check, if it sends a token to another expert


class Key(NamedTuple):
    """All that a recording depends on, but for its code."""

    model: Description
    facts: Hashable  # of the step's inputs, and of torch's settings
    room: Room
    cache: Hashable


@dataclass(eq=False)
class Entry:
    key: Key
    number: int  # equal on all ranks
    code: Code
    recording: Recording

    def still_serves(self, cache: Any) -> bool:
        return self.recording.cache.holds(cache) and self.code.is_current()

    def may_load_again(self, key: Key) -> bool:
        return self.key == key and self.code.is_current() and self.recording.let_go(is_kept=True)


@dataclass
class _Failure:
    reason: str
    code: Code
    count: int


class Recordings:
    """Of one model. A request takes a recording out while it uses it, so streams that take turns have one each."""

    def __init__(self) -> None:
        self._idle: list[Entry] = []  # the one that was used last comes last
        self._failures: OrderedDict[Key, _Failure] = OrderedDict()
        self._credit = _MOST_CREDIT
        self.lock = threading.RLock()
        self.latest = "Decoding will be replayed, unless recording its step shows a reason not to."

    def note_step(self, why_eager: str, entry: Entry | None, *, was_recorded: bool) -> None:
        gain = -_COST_OF_RECORDING if was_recorded else 1 / _COST_OF_RECORDING if why_eager else 1
        self._credit = min(self._credit + gain, _MOST_CREDIT)
        if why_eager or not entry:
            self.latest = f"The latest decode step was not replayed, because {why_eager}."
        elif why_no_graph := entry.recording.why_no_graph:
            self.latest = f"Decoding is replayed. It has no CUDA graph, because {why_no_graph}."
        else:
            self.latest = "Decoding is replayed."

    def have_paid(self) -> bool:
        """Whether replays have lately saved the time that recording took."""
        return self._credit > 0

    def take(self, key: Key) -> Entry | None:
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

    def note_failure(self, key: Key, reason: str, code: Code) -> None:
        earlier = self._failures.pop(key, None)
        self._failures[key] = _Failure(reason, code, 1 + (earlier.count if earlier else 0))
        if len(self._failures) > _MOST_FAILURES:
            self._failures.popitem(last=False)

    def note_success(self, key: Key) -> None:
        self._failures.pop(key, None)

    def why_given_up(self, key: Key) -> str:
        failure = self._failures.get(key)
        return failure.reason if failure and failure.count >= _TRIES and failure.code.is_current() else ""

    def clear(self) -> None:
        self._idle.clear()


_of_models: weakref.WeakKeyDictionary[nn.Module, Recordings] = weakref.WeakKeyDictionary()


def recordings_of(model: nn.Module, group: Group) -> Recordings:
    if model not in _of_models:
        recordings = _of_models.setdefault(model, Recordings())
        # They hold the group's shared memory.
        weakref.finalize(group.process_group, _clear, weakref.ref(recordings))
    return _of_models[model]


def _clear(reference: weakref.ref[Recordings]) -> None:
    if recordings := reference():
        recordings.clear()


def how_it_decodes(model: nn.Module, group: Group) -> str:
    """A sentence for `describe`. A wrapper, such as PEFT's, generates with the model inside it."""
    loops = [each for each in model.modules() if is_of_a_library(getattr(type(each), "_sample", None))]
    if not loops:
        return "Decoding can't be replayed, because its loop is not transformers'."
    decoder = next((each for each in loops if each in _of_models), loops[0])
    if reason := obstacle(decoder, group):
        return f"Decoding can't be replayed, because {reason}."
    return _of_models.get(decoder, Recordings()).latest
