"""A rank's process, and the processes that it starts: they form one process group, and end together."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from sharded.comm.transports import shared_file

_HAS_GROUPS = hasattr(os, "killpg")
# A fork that kept one of these open would hide this process's death from the other end.
_closed_in_forks: weakref.WeakSet[Connection] = weakref.WeakSet()


def _close_after_fork() -> None:
    for pipe in _closed_in_forks:
        pipe.close()


if _HAS_GROUPS:
    os.register_at_fork(after_in_child=_close_after_fork)


class Pipes(NamedTuple):
    """One end of each pipe between a rank and its parent."""

    calls: Connection  # requests for the rank's main thread
    questions: Connection  # for a thread that answers even while the rank is busy
    lifeline: Connection  # carries nothing, and so ends only when the other process does


def _wait_for_end(lifeline: Connection) -> None:
    with suppress(EOFError, OSError):
        lifeline.recv_bytes()


def _kill_group(leader: int) -> None:
    if _HAS_GROUPS:
        with suppress(ProcessLookupError, PermissionError):  # it is not yet made, or only zombies are left
            os.killpg(leader, signal.SIGKILL)


class RankProcess:
    """The parent's side. It runs `serve(*args, pipes)` in a new process."""

    def __init__(self, context: Any, name: Any, serve: Callable[..., None], *args: Any) -> None:
        ours, theirs = zip(*(context.Pipe() for _ in Pipes._fields), strict=True)
        self.pipes = Pipes(*ours)
        _closed_in_forks.add(self.pipes.lifeline)
        self._process = context.Process(name=name, target=serve, args=(*args, Pipes(*theirs)), daemon=True)
        try:
            self._process.start()
        finally:
            for pipe in theirs:
                pipe.close()
        self._cleaner = threading.Thread(target=self._kill_children_at_end, daemon=True)
        self._cleaner.start()

    def _kill_children_at_end(self) -> None:
        """In a thread, since a rank may die between calls."""
        _wait_for_end(self.pipes.lifeline)
        _kill_group(self._process.pid)

    @property
    def exit_code(self) -> int | None:
        return self._process.exitcode

    def wait(self, seconds: float) -> None:
        """`Process.join` with a timeout would wait for a pipe that the rank's children inherit."""
        self._cleaner.join(seconds)

    def kill(self) -> None:
        self._process.kill()
        if self._cleaner.is_alive():  # afterwards, the group's number may be another's
            _kill_group(self._process.pid)

    def clean_up(self) -> None:
        """Follows `kill`."""
        self._process.join()
        if self._cleaner is not threading.current_thread():  # the garbage collector may stop a pool from any thread
            self.wait(1)
        shared_file.remove_files_of(self._process.pid)
        for pipe in self.pipes:
            pipe.close()


# The rest runs in the rank.


def become_leader(pipes: Pipes, on_parents_death: Callable[[], None]) -> None:
    """Lets this process start others as a script can, in a process group that can be killed as one."""
    multiprocessing.current_process().daemon = False  # the parent's copy stays one, and so never holds up its exit
    multiprocessing.set_start_method(None, force=True)  # it is "spawn" only because that started this process
    if _HAS_GROUPS:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a terminal may stop a background group that prints
        for pipe in pipes:
            os.set_inheritable(pipe.fileno(), False)
            _closed_in_forks.add(pipe)

    def watch_parent() -> None:
        _wait_for_end(pipes.lifeline)
        on_parents_death()

    threading.Thread(target=watch_parent, daemon=True).start()


def end_children() -> None:
    """Python would wait for these before it exits."""
    for child in multiprocessing.active_children():
        if not child.daemon:
            child.kill()


def kill_own_group() -> None:
    _kill_group(os.getpid())
