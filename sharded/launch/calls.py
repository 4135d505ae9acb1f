"""One `run` or `stream`, as the parent sees it: requests go out, replies come in, and failures are put in order."""

import pickle
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, NamedTuple

from sharded.comm import waits
from sharded.comm.group import forget_notes
from sharded.errors import CollectiveError
from sharded.launch import progress, under_pytest
from sharded.launch.lookout import Absence, Lookout
from sharded.launch.processes import RankProcess

# How often the parent looks for ranks that wait in vain.
_LOOK_SECONDS = 0.2


class RankTraceback(Exception):
    """The cause of an exception that a rank raised: its traceback there."""


class Reply(NamedTuple):
    rank: int
    pickled: bytes | None  # the result or the exception, or None if the rank died
    traceback: str | None = None
    loaded: bool = False  # whether it could unpickle the request

    @property
    def failed(self) -> bool:
        return self.pickled is None or self.traceback is not None

    def value(self) -> Any:
        return pickle.loads(self.pickled)  # type: ignore[arg-type]


def request(function: Callable[..., Any], *args: Any) -> bytes:
    return pickle.dumps((function, args))


class Call:
    """A rank has one request at a time. After one fails, the others get `grace` seconds before they count as stuck."""

    def __init__(self, ranks: Sequence[RankProcess], lookout: Lookout, grace: float) -> None:
        self._ranks, self._lookout, self._grace = ranks, lookout, grace
        self.everyone = range(len(ranks))
        self.busy: set[int] = set()
        self.paused: set[int] = set()  # ranks that are idle only because their generator is at a `yield`
        self.needed: set[int] = set()  # those of them that another rank has waited for
        self.stopping: set[int] = set()  # ranks that close their generator while others still run theirs
        self.failures: list[Reply] = []
        self.is_interrupted = False  # by a Ctrl-C that is yet to be raised
        self._deadline = float("inf")
        self._next_look = 0.0
        self._ended: dict[waits.Wait, str] = {}  # waits for a returned rank, and what the waiting ranks were told
        self._failures_before_ending = 0

    def send(self, ranks: Iterable[int], message: bytes) -> None:
        for rank in ranks:
            self.busy.add(rank)
            self._lookout.forget(rank)
            with suppress(OSError):  # a dead rank shows when its reply is read
                self._ranks[rank].pipes.calls.send_bytes(message)
            self._next_look = time.monotonic() + _LOOK_SECONDS

    def limit(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def interrupt(self, seconds: float) -> None:
        self.is_interrupted = True
        self.limit(seconds)

    @property
    def goes_on(self) -> bool:
        return not (self.failures or self.is_interrupted or self.is_overdue)

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self._deadline

    def collect(self) -> list[Reply]:
        """The busy ranks' replies in rank order, but for those that miss the deadline."""
        replies: list[Reply] = []
        while self.busy and not self.is_overdue:
            replies += self.receive()
        return sorted(replies, key=lambda reply: reply.rank)

    def receive(self) -> list[Reply]:
        """Waits a moment for replies."""
        calls, questions = {self._ranks[rank].pipes.calls: rank for rank in self.busy}, self._lookout.awaited()
        ready = wait([*calls, *questions], max(0, min(self._next_look, self._deadline) - time.monotonic()))
        replies = [self._read(rank) for pipe, rank in calls.items() if pipe in ready]
        if not replies:  # otherwise the caller may have more for those ranks to do
            for pipe, rank in questions.items():
                if pipe in ready:
                    self._act_on(self._lookout.hear(rank))
            replies = self._look()
        self.busy -= {reply.rank for reply in replies}
        # Deaths go first, since they cause the errors that arrive with them.
        self.failures += sorted((each for each in replies if each.failed), key=lambda each: each.pickled is not None)
        if self.failures:
            self.limit(self._grace)
        return replies

    def _read(self, rank: int) -> Reply:
        try:
            return Reply(rank, *pickle.loads(self._ranks[rank].pipes.calls.recv_bytes()))
        except (EOFError, OSError):
            self._ranks[rank].wait(self._grace)  # for its own exit code
            return Reply(rank, None)

    def _look(self) -> list[Reply]:
        """Returns deaths that no pipe shows, because a process that native code forked keeps it open."""
        if time.monotonic() < self._next_look:
            return []
        self._next_look = time.monotonic() + _LOOK_SECONDS
        if self.stopping or len(self.busy) < len(self._ranks):
            self._lookout.look(self.busy, self.stopping)
        dead = [rank for rank in self.busy if self._ranks[rank].exit_code is not None]
        return [Reply(rank, None) for rank in dead if not self._ranks[rank].pipes.calls.poll()]

    def _act_on(self, absences: list[Absence]) -> None:
        for rank, waiter, its_wait, is_final in absences:
            if waiter not in self.busy:
                continue
            if rank in self.paused:
                self.needed.add(rank)
            elif is_final and its_wait not in self._ended:
                if not self._ended:
                    self._failures_before_ending = len(self.failures)
                has_left = "is closing its generator" if rank in self.busy else "has already returned from the call"
                reason = f"rank {rank} {has_left}, but rank {waiter} waits for it"
                self._ended[its_wait] = f"{reason} in {its_wait.what}; every rank of a group must run its collectives"
                self._lookout.end_wait(its_wait, self.busy, self._ended[its_wait])
                if not its_wait.can_restart:
                    self.limit(self._grace)  # not every wait can be ended from within the rank

    def settle(self) -> str:
        """Makes the ranks ready for another call. Returns why they can't be, or ""."""
        if died := [reply.rank for reply in self.failures if reply.pickled is None]:
            return f"rank {died[0]} exited"
        if reason := self._fatal_wait():
            return reason
        if self.busy:
            after = "another raised" if self.failures else "its stream was interrupted"
            return f"rank {min(self.busy)} was still running after {after}"
        if self._ended and self._ask_all(waits.restart_groups, list(self._ended)) is None:
            return next(iter(self._ended.values()))
        if self.failures or self._ended:
            reports = self._ask_all(forget_notes) and self._ask_all(progress.report)
            if reports is None or not progress.are_in_step(reports):
                return "a rank raised, and the ranks' GPUs have failed or may be in different collectives"
        return ""

    def _fatal_wait(self) -> str:
        return next((reason for each, reason in self._ended.items() if not each.can_restart), "")

    def _ask_all(self, function: Callable[..., Any], *args: Any) -> list[Any] | None:
        """None unless every rank answers in good time."""
        call = Call(self._ranks, self._lookout, self._grace)
        call.limit(self._grace)
        call.send(self.everyone, request(function, *args))
        replies = call.collect()
        return None if call.busy or call.failures else [reply.value() for reply in replies]

    def is_absence(self, error: BaseException) -> bool:
        """Whether `error` says only that a rank waited for one that had returned."""
        return isinstance(error, CollectiveError) and any(reason in str(error) for reason in self._ended.values())

    def first_cause(self, why_closed: str) -> BaseException | None:
        """The error to raise. A rank's CollectiveError comes last, since another's failure usually caused it."""
        closed = f"\nThe pool is now closed{why_closed}." if why_closed else ""
        fatal_wait = self._fatal_wait()
        causes: list[BaseException] = []
        consequences: list[BaseException] = []
        for index, (rank, pickled, traceback, _) in enumerate(self.failures):
            if pickled is None or traceback is None:
                causes.append(CollectiveError(f"rank {rank} exited with code {self._ranks[rank].exit_code}"))
                continue
            try:
                error = pickle.loads(pickled)
            except Exception:  # its class exists only on the rank
                error = RuntimeError(traceback.splitlines()[-1])
            if fatal_wait and index >= self._failures_before_ending and not self.is_absence(error):
                error = CollectiveError(fatal_wait)  # torch's own collectives report only a closed connection
            error.__cause__ = RankTraceback(f"rank {rank} raised:\n\n{traceback}{closed}")
            (consequences if isinstance(error, CollectiveError) else causes).append(error)
        # A rank may have caught its error. But NCCL gives none, only results that are garbage.
        if fatal_wait and (self.busy or any(each.kind == "nccl" for each in self._ended)):
            consequences.append(CollectiveError(fatal_wait))
        causes.sort(key=lambda error: under_pytest.outcome_of(error) in ("skip", "xfail"))  # these would hide a failure
        return next(iter(causes + consequences), None)
