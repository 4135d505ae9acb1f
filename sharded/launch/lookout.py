"""Finds a rank that waits for one that has already returned from the call.

While some ranks are busy and others idle, the parent asks the busy ones what they wait in. It then asks the idle ranks
that they wait for whether they have done their part. A busy rank is never counted as missing, so a slow one is safe.
"""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any, NamedTuple

from sharded.comm import waits
from sharded.comm.waits import Wait

# How long a message from an idle rank may still be on its way.
_MESSAGE_SECONDS = 3.0
# How long the call's own thread waits for an idle rank that has threads, any of which may or may not mean to come.
_THREAD_SECONDS = 10.0
# A thread that runs only these modules' code does housekeeping, or is a worker without a job.
_NEVER_COMMUNICATE = (
    "concurrent.futures.",
    "logging.",
    "multiprocessing.",
    "queue.",
    "selectors.",
    "sharded.comm.calls.",
    "sharded.launch.",
    "threading.",
    "torch._inductor.",
    "torch.utils.data.",
    "tqdm.",
)


class _Waiter(NamedTuple):
    rank: int
    wait: Wait
    is_call: bool  # it is the thread that runs the call


class _Missed(NamedTuple):
    """An idle rank's answer: it has not entered this waiter's collective."""

    waiter: _Waiter
    has_threads: bool


class Absence(NamedTuple):
    rank: int
    waiter: int
    wait: Wait
    is_final: bool  # the rank can no longer be expected


class Lookout:
    """The parent's side. It never waits for an answer, since a rank may hold the GIL for as long as it likes."""

    def __init__(self, pipes: Sequence[Connection]) -> None:
        self._pipes = pipes
        # A rank gets one question at a time. The value says whether the answer will still be of use.
        self._asked: dict[int, bool] = {}
        self._waiters: list[_Waiter] = []  # heard of since the last look
        self._missed_since: dict[int, dict[_Missed, float]] = {}

    def forget(self, rank: int) -> None:
        """The rank has a new request, so what it has said, or is about to say, is out of date."""
        self._waiters = [waiter for waiter in self._waiters if waiter.rank != rank]
        self._missed_since.pop(rank, None)
        if rank in self._asked:
            self._asked[rank] = False

    def awaited(self) -> dict[Connection, int]:
        return {self._pipes[rank]: rank for rank in self._asked}

    def look(self, busy: Collection[int], stopping: Collection[int]) -> None:
        """A `stopping` rank that is held up counts as idle to those that go on, or each would wait for the other."""
        waiters, self._waiters = self._waiters, []
        held_up = {waiter.rank for waiter in waiters if waiter.is_call and waiter.rank in stopping}
        for rank in range(len(self._pipes)):
            for_it = [waiter for waiter in waiters if rank in waiter.wait.peers and waiter.rank in busy]
            if rank in busy:
                for_it = [waiter for waiter in for_it if rank in held_up and waiter.rank not in stopping]
            if for_it:
                self._ask(rank, _list_missed, for_it)
            elif rank in busy:
                self._ask(rank, _list_waiters, rank)

    def hear(self, rank: int) -> list[Absence]:
        is_current = self._asked.pop(rank)
        try:
            answer = self._pipes[rank].recv()
        except (EOFError, OSError):  # a dead rank shows when its reply is read
            return []
        if not is_current:
            return []
        self._waiters += [each for each in answer if isinstance(each, _Waiter)]
        now, absences = time.monotonic(), []
        for missed in answer:
            if isinstance(missed, _Missed):
                seconds = now - self._missed_since.setdefault(rank, {}).setdefault(missed, now)
                absences.append(Absence(rank, missed.waiter.rank, missed.waiter.wait, seconds >= _patience(missed)))
        return absences

    def end_wait(self, wait: Wait, ranks: Collection[int], reason: str) -> None:
        for rank in ranks:
            with suppress(OSError):
                self._pipes[rank].send((waits.end, (wait, reason)))

    def _ask(self, rank: int, question: Callable[..., Any], *args: Any) -> None:
        if rank not in self._asked:
            self._asked[rank] = True
            with suppress(OSError):
                self._pipes[rank].send((question, args))


def _patience(missed: _Missed) -> float:
    if missed.has_threads:  # threads that wait for threads are left alone
        return _THREAD_SECONDS if missed.waiter.is_call else float("inf")
    return _MESSAGE_SECONDS if missed.waiter.wait.kind in ("message", "new group") else 0


# The rest runs in a thread of the rank.


def answer_questions(pipe: Connection) -> None:
    with suppress(EOFError, OSError):
        while True:
            question, args = pipe.recv()
            try:
                answer = question(*args)
            except Exception:  # the main thread may destroy a group meanwhile; the parent will ask again
                answer = []
            if question is not waits.end:
                pipe.send(answer)


def _stacks() -> tuple[FrameType, list[FrameType]]:
    """The top frame of the thread that runs calls, and those of the others."""
    stacks = sys._current_frames()
    del stacks[threading.get_ident()]  # it would make a cycle, which keeps every thread's locals alive
    return stacks.pop(threading.main_thread().ident or 0), list(stacks.values())


def _module(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


def _list_waiters(rank: int) -> list[_Waiter]:
    """Another thread's wait counts only while the call waits for a thread, since a later call may end it."""
    call, others = _stacks()
    own_group = waits.group_in_use(call)
    waits_for_thread = own_group is None and _module(call).startswith(("threading.", "sharded."))
    in_background = set() if waits_for_thread else {waits.group_in_use(top) for top in others} - {own_group}
    # An asynchronous collective over Gloo holds nobody up until its `wait`, which is native and has no frame.
    may_be_blocked = waits_for_thread or "wait" in call.f_code.co_names
    return [
        _Waiter(rank, wait, wait.group_name == own_group)
        for wait in waits.current()
        if wait.group_name not in in_background
        and (wait.kind != "gloo" or wait.group_name == own_group or may_be_blocked)
    ]


def _list_missed(waiters: list[_Waiter]) -> list[_Missed]:
    has_threads = _has_working_thread()  # first, since a thread may enter a collective and end in between
    return [_Missed(waiter, has_threads) for waiter in waiters if waits.is_absent_from(waiter.wait)]


def _has_working_thread() -> bool:
    if any(isinstance(thread, threading.Timer) for thread in threading.enumerate()):
        return True
    frames = [frame for top in _stacks()[1] for frame, _ in traceback.walk_stack(top)]
    return not all(_module(frame).startswith(_NEVER_COMMUNICATE) for frame in frames)
