"""Ranks that stay alive between calls, as their parent process sees them."""

from __future__ import annotations

import multiprocessing
import pickle
import shutil
import tempfile
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch

from sharded.comm import settings
from sharded.comm.transports import shared_file
from sharded.errors import CollectiveError
from sharded.launch import interactive, joining, progress
from sharded.launch.rank import serve
from sharded.specs.spec import as_integer

_PROCESSES: Any = multiprocessing.get_context("spawn")
# After one rank fails, how long the others get to finish before they count as stuck.
_GRACE_SECONDS = 3.0
# How long `close` lets the ranks exit by themselves before it kills them.
_EXIT_SECONDS = 10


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
        shared_file.remove_files_of(process.pid)
    for pipe in pipes:
        pipe.close()
    shutil.rmtree(folder, ignore_errors=True)


class Pool:
    """Starts ranks on this host, in one process group, and keeps them alive between calls.

    Use it as a context manager, or call `close`. A script needs the `if __name__ == "__main__"` guard.

    Args:
        world_size: The number of ranks.
        device: "cpu" or "cuda". By default the ranks use GPUs if there is a usable one for each, and otherwise the
            CPU, with a warning if the host has GPUs.
        timeout: How long a rank waits for the others, at start-up and in each collective. The default is 30 minutes.

    Example:
        >>> import os
        >>> with sharded.Pool(2, device="cpu") as pool:
        ...     processes = pool.run(os.getpid)
        ...     pool.run(os.getpid) == processes  # the same two processes answer each call
        True
    """

    def __init__(self, world_size: int, *, device: str | None = None, timeout: timedelta | None = None) -> None:
        self._size = as_integer(world_size, "world_size")
        if self._size < 1:
            raise ValueError(f"world_size must be at least 1, not {world_size}")
        device = joining.checked_device(device)
        timeout = joining.checked_timeout(timeout)
        settings.read()  # so that a bad setting raises before any rank starts
        if device == "cuda" and (obstacle := joining.why_too_few_gpus(self._size)):
            raise ValueError(f"the device is 'cuda', but {obstacle}")
        folder = tempfile.mkdtemp(prefix="sharded-")
        self._processes: list[Any] = []
        self._pipes: list[Connection] = []
        self._stop = weakref.finalize(self, _stop, self._processes, self._pipes, folder)
        self._lock = threading.Lock()
        self._why_closed = ""
        is_interactive = interactive.is_interactive()
        self._session = interactive.Session() if is_interactive else None
        try:
            with interactive.main_hidden() if is_interactive else nullcontext():
                for rank in range(self._size):
                    self._start(rank, device, timeout, folder)
            self._why_on_cpu: str = self._results(self._collect())[0]
            if self._why_on_cpu and torch.cuda.device_count():
                message = f"sharded: the ranks use the CPU, because {self._why_on_cpu}. device='cpu' silences this."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        except BaseException:
            self._stop()
            raise

    def _start(self, rank: int, device: str | None, timeout: timedelta, folder: str) -> None:
        ours, theirs = _PROCESSES.Pipe()
        self._pipes.append(ours)
        with theirs:
            arguments = rank, self._size, device, timeout, folder, theirs
            process = _PROCESSES.Process(target=serve, args=arguments, daemon=True)
            process.start()
        self._processes.append(process)

    def run(self, fn: Callable[..., Any], *args: Any) -> list[Any]:
        """Calls `fn(*args)` on every rank.

        The function, its arguments and its results are pickled, so gather a ShardedTensor before returning it.
        Globals that `fn` sets stay on the ranks for later calls.

        If a rank raises, so does this, with that rank's traceback. The pool then closes, unless all ranks returned
        and are in step.

        Args:
            fn: The function to call. In a script, it must be defined at the top level. In a notebook or the REPL, it
                may be any function that was typed in.
            *args: Its arguments. Each rank gets a copy.

        Returns:
            A list of what each rank returned, in rank order.

        Example:
            >>> with sharded.Pool(2, device="cpu") as pool:
            ...     print(pool.run(dist.get_rank))
            ...     print(pool.run(torch.arange, 3))
            [0, 1]
            [tensor([0, 1, 2]), tensor([0, 1, 2])]
        """
        with self._lock:
            if not self._stop.alive:
                raise RuntimeError(f"this pool is closed{self._why_closed}; make a new one")
            request = self._pickle(fn, args)
            try:
                self._send(request)
                replies = self._collect()
                if any(reply.failed for reply in replies):
                    self._close_unless_ready(replies)
            except BaseException as error:
                self._abort(f"a call was interrupted by {type(error).__name__}")
                raise
            if self._session and all(reply.loaded for reply in replies):
                self._session.confirm()
            return self._results(replies)

    def _results(self, replies: list[_Reply]) -> list[Any]:
        if any(reply.failed for reply in replies):
            raise self._first_cause(replies)
        in_rank_order = sorted(replies, key=lambda reply: reply.rank)
        return [pickle.loads(reply.pickled) for reply in in_rank_order]  # type: ignore[arg-type]

    def _pickle(self, fn: Callable[..., Any], args: tuple) -> bytes:
        if not callable(fn):
            raise TypeError(f"fn must be a function for the ranks to call, not {type(fn).__name__}")
        try:
            return self._session.dumps((fn, args)) if self._session else pickle.dumps((fn, args))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            hint = "" if self._session else "; in a script, define functions and classes at the top level"
            raise ValueError(f"the call can't be sent to the ranks: {error}{hint}") from error

    def _collect(self, deadline: float | None = None) -> list[_Reply]:
        """Waits for the ranks' replies, and returns them in order of arrival.

        A rank is left out if it misses the deadline, or is still busy a while after another has failed.
        """
        replies: list[_Reply] = []
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        while waiting:
            seconds_left = None if deadline is None else max(0, deadline - time.monotonic())
            ready = wait(list(waiting), seconds_left)
            if not ready:
                break
            arrived = []
            for pipe in list(waiting):
                if pipe in ready:
                    rank = waiting.pop(pipe)
                    arrived.append(self._receive(rank))
            # Deaths go first, since they cause the errors that arrive with them.
            replies += sorted(arrived, key=lambda reply: reply.pickled is not None)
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

    def _close_unless_ready(self, replies: list[_Reply]) -> None:
        """After a failure, the pool stays open only if every rank is ready for another call."""
        died = [reply.rank for reply in replies if reply.pickled is None]
        still_running = set(range(self._size)) - {reply.rank for reply in replies}
        if died:
            self._abort(f"rank {died[0]} exited")
        elif still_running:
            self._abort(f"rank {min(still_running)} was still running after another raised")
        elif not self._are_in_step():
            self._abort("a rank raised, and the ranks' GPUs have failed or may be in different collectives")

    def _are_in_step(self) -> bool:
        self._send(pickle.dumps((progress.report, ())))
        replies = self._collect(time.monotonic() + _GRACE_SECONDS)
        if len(replies) < self._size or any(reply.failed for reply in replies):
            return False
        return progress.are_in_step(self._results(replies))

    def _first_cause(self, replies: list[_Reply]) -> Exception:
        """The error to raise. A rank's CollectiveError comes last, since another's failure usually caused it."""
        closed = f"\nThe pool is now closed{self._why_closed}." if self._why_closed else ""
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
                if isinstance(error, CollectiveError):
                    consequences.append(error)
                else:
                    causes.append(error)
        return (causes + consequences)[0]

    def _abort(self, reason: str) -> None:
        self._why_closed = f", because {reason}"
        self._stop()

    def close(self) -> None:
        """Stops the ranks and removes their files. Closing a pool again does nothing.

        Example:
            >>> pool = sharded.Pool(1, device="cpu")
            >>> pool.close()
            >>> pool.run(dist.get_rank)
            Traceback (most recent call last):
            RuntimeError: this pool is closed; make a new one
        """
        try:
            if self._stop.alive:
                self._send(b"")  # an empty request asks a rank to exit
                deadline = time.monotonic() + _EXIT_SECONDS
                for process in self._processes:
                    process.join(max(0, deadline - time.monotonic()))
        finally:
            self._stop()

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def spawn(
    fn: Callable[..., Any], world_size: int, *args: Any, device: str | None = None, timeout: timedelta | None = None
) -> list[Any]:
    """Starts ranks on this host, calls `fn(*args)` on each, and stops them.

    It is one `Pool.run` on a new `Pool`. A script needs the `if __name__ == "__main__"` guard.

    Args:
        fn: The function to call. In a script, it must be defined at the top level.
        world_size: The number of ranks.
        *args: The arguments of `fn`. They are pickled, and so are its results.
        device: "cpu" or "cuda". By default the ranks use GPUs if there is a usable one for each, and otherwise the
            CPU, with a warning if the host has GPUs.
        timeout: How long a rank waits for the others, at start-up and in each collective. The default is 30 minutes.

    Returns:
        A list of what each rank returned, in rank order.

    Example:
        >>> sharded.spawn(dist.get_rank, 2, device="cpu")
        [0, 1]
    """
    with Pool(world_size, device=device, timeout=timeout) as pool:
        return pool.run(fn, *args)
