"""Ranks that stay alive between calls, as their parent process sees them."""

from __future__ import annotations

import multiprocessing
import pickle
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from sharded.comm import segment, settings
from sharded.errors import CollectiveError
from sharded.launch import interactive
from sharded.launch.rank import serve
from sharded.spec import as_integer

_PROCESSES: Any = multiprocessing.get_context("spawn")
# After one rank fails, how long the others get to finish before they count as stuck.
_GRACE_SECONDS = 3.0


class RankTraceback(Exception):
    """The cause of an exception that a rank raised: its traceback there."""


class _Reply(NamedTuple):
    rank: int
    pickled: bytes | None  # the result or the exception, or None if the rank died
    traceback: str | None = None
    loaded: bool = False  # whether it could unpickle the request

    @property
    def failed(self) -> bool:
        return self.pickled is None or self.traceback is not None


def _stop(processes: list[Any], pipes: list[Connection], folder: str) -> None:
    for process in processes:
        process.kill()  # all before any wait, so that none lives to report the others' deaths
    for process in processes:
        process.join()
        segment.remove_files_of(process.pid)
    for pipe in pipes:
        pipe.close()
    shutil.rmtree(folder, ignore_errors=True)


class Pool:
    """`world_size` ranks in one process group, which stay alive between calls. A context manager.

    They use NCCL if there is a GPU for each, and otherwise Gloo, with the cores divided among them.
    """

    def __init__(self, world_size: int) -> None:
        self._size = as_integer(world_size, "world_size")
        if self._size < 1:
            raise ValueError(f"world_size must be at least 1, not {world_size}")
        settings.read()
        folder = tempfile.mkdtemp(prefix="sharded-")
        self._processes: list[Any] = []
        self._pipes: list[Connection] = []
        self._stop = weakref.finalize(self, _stop, self._processes, self._pipes, folder)
        self._lock, self._why_closed = threading.Lock(), ""
        is_interactive = interactive.is_interactive()
        self._session = interactive.Session() if is_interactive else None
        try:
            with interactive.main_hidden() if is_interactive else nullcontext():
                for rank in range(self._size):
                    self._start(rank, folder)
        except BaseException:
            self._stop()
            raise

    def _start(self, rank: int, folder: str) -> None:
        ours, theirs = _PROCESSES.Pipe()
        self._pipes.append(ours)
        with theirs:
            process = _PROCESSES.Process(target=serve, args=(rank, self._size, folder, theirs), daemon=True)
            process.start()
        self._processes.append(process)

    def run(self, fn: Callable[..., Any], *args: Any) -> list[Any]:
        """Calls `fn(*args)` on every rank, and returns the results in rank order. All are pickled.

        If a rank raises, so does this, with that rank's traceback. The pool then closes unless all ranks returned.
        Globals that `fn` sets stay on the ranks for later calls.
        """
        with self._lock:
            if not self._stop.alive:
                raise RuntimeError(f"this pool is closed{self._why_closed}; make a new one")
            request = self._pickle(fn, args)
            try:
                replies = self._call(request)
            except BaseException as error:
                self._abort(f"a call was interrupted by {type(error).__name__}")
                raise
            if self._session and all(reply.loaded for reply in replies):
                self._session.confirm()
            if any(reply.failed for reply in replies):
                raise self._first_cause(replies)
        return [pickle.loads(reply.pickled) for reply in sorted(replies)]  # type: ignore[arg-type]

    def _pickle(self, fn: Callable[..., Any], args: tuple) -> bytes:
        if not callable(fn):
            raise TypeError(f"fn must be a function for the ranks to call, not {type(fn).__name__}")
        try:
            return self._session.dumps((fn, args)) if self._session else pickle.dumps((fn, args))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            hint = "" if self._session else "; in a script, define functions and classes at the top level"
            raise ValueError(f"the call can't be sent to the ranks: {error}{hint}") from error

    def _call(self, request: bytes) -> list[_Reply]:
        """In order of arrival, and without the ranks that are stuck after another failed."""
        self._send(request)
        replies: list[_Reply] = []
        waiting, deadline = {pipe: rank for rank, pipe in enumerate(self._pipes)}, None
        while waiting and (ready := wait(list(waiting), deadline and max(0, deadline - time.monotonic()))):
            arrived = [self._receive(waiting.pop(pipe)) for pipe in list(waiting) if pipe in ready]
            replies += sorted(arrived, key=lambda reply: reply.pickled is not None)  # a death causes errors
            if deadline is None and any(reply.failed for reply in replies):
                deadline = time.monotonic() + _GRACE_SECONDS
        return replies

    def _send(self, request: bytes) -> None:
        for pipe in self._pipes:
            with suppress(OSError):  # a dead rank shows when its reply is read
                pipe.send_bytes(request)

    def _receive(self, rank: int) -> _Reply:
        try:
            return _Reply(rank, *pickle.loads(self._pipes[rank].recv_bytes()))
        except (EOFError, OSError):
            self._processes[rank].join(_GRACE_SECONDS)  # for its own exit code
            return _Reply(rank, None)

    def _first_cause(self, replies: list[_Reply]) -> Exception:
        """Also closes the pool, unless every rank is ready for another call."""
        if lost := sorted(set(range(self._size)) - {reply.rank for reply in replies if reply.pickled}):
            died = [reply.rank for reply in replies if reply.pickled is None]
            self._abort(f"rank {died[0]} exited" if died else f"rank {lost[0]} was still running after another raised")
        closed = f"\nThe pool is now closed{self._why_closed}." if lost else ""
        causes: list[Exception] = []
        consequences: list[Exception] = []
        for rank, pickled, traceback, _ in replies:
            if pickled is None:
                causes.append(CollectiveError(f"rank {rank} exited with code {self._processes[rank].exitcode}"))
            elif traceback is not None:
                try:
                    error = pickle.loads(pickled)
                except Exception:  # its class exists only on the rank
                    error = RuntimeError(traceback.splitlines()[-1])
                error.__cause__ = RankTraceback(f"rank {rank} raised:\n\n{traceback}{closed}")
                (consequences if isinstance(error, CollectiveError) else causes).append(error)
        return (causes + consequences)[0]

    def _abort(self, reason: str) -> None:
        self._why_closed = f", because {reason}"
        self._stop()

    def close(self) -> None:
        """Stops the ranks."""
        try:
            if self._stop.alive:
                self._send(b"")
                deadline = time.monotonic() + 10
                for process in self._processes:
                    process.join(max(0, deadline - time.monotonic()))
        finally:
            self._stop()

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def spawn(fn: Callable[..., Any], world_size: int, *args: Any) -> list[Any]:
    """Starts `world_size` ranks, calls `fn(*args)` on each, and returns the results in rank order."""
    with Pool(world_size) as pool:
        return pool.run(fn, *args)
