"""Ranks that stay alive between calls, as their parent process sees them.

The parent has three pipes to each rank: one for calls, one for questions, and one whose end shows a death. A thread on
each rank answers the questions, so collectives pay nothing for `lookout.py`.
"""

from __future__ import annotations

import gc
import math
import multiprocessing
import multiprocessing.util
import os
import pickle
import shutil
import tempfile
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch

from sharded.comm import settings
from sharded.launch import generators, interactive, interrupts, joining, numa, seeds, under_pytest
from sharded.launch.calls import Call, Reply
from sharded.launch.lookout import Lookout
from sharded.launch.processes import RankProcess
from sharded.launch.rank import serve
from sharded.launch.streaming import Stream
from sharded.ops.saving_shards import saving_shards
from sharded.specs.spec import as_integer

_PROCESSES: Any = multiprocessing.get_context("spawn")
# After one rank fails, how long the others get to finish before they count as stuck.
_GRACE_SECONDS = 3.0
# How long the ranks get to exit after `close`, or to stop a stream after Ctrl-C, before they are killed.
_EXIT_SECONDS = 10
# How long a call waits for another thread's stream that nobody reads. That thread may be waiting for the call.
_UNREAD_SECONDS = 10


def _stop(ranks: list[RankProcess], folder: str, parent: int) -> None:
    if os.getpid() != parent:  # a fork's copy of the pool is going away
        return
    for rank in ranks:
        rank.kill()  # all before any wait, so that none lives to report the others' deaths
    for rank in ranks:
        rank.clean_up()
    shutil.rmtree(folder, ignore_errors=True)


def _check_callable(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function for the ranks to call, not {type(fn).__name__}")


def _cancelled_by_ctrl_c(call: Call) -> AbstractContextManager[None]:
    return interrupts.put_off(lambda: call.interrupt(_EXIT_SECONDS))


class Pool:
    """Starts ranks on this host, in one process group, and keeps them alive between calls.

    Use it as a context manager, or call `close`. A script needs the `if __name__ == "__main__"` guard. All ranks start
    with one seed for torch, NumPy and `random`, which is new for each pool. On a host with several NUMA nodes, each
    rank keeps to the CPUs of one.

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
        self._ranks: list[RankProcess] = []
        self._stop = weakref.finalize(self, _stop, self._ranks, folder, os.getpid())
        # At exit, this comes before multiprocessing waits for ranks, which may ignore its SIGTERM.
        multiprocessing.util.Finalize(self, self._stop, exitpriority=0)
        self._lock = threading.Lock()
        self._user: threading.Thread | None = None  # the thread whose call or stream holds the lock
        self._unread_since = math.inf  # when the open stream handed over its last item
        self._why_closed = ""
        self._was_closed = False  # by `close`, and not by a failure
        is_interactive = interactive.is_interactive()
        name = seeds.name_that_seeds()
        host = numa.Host.find()
        # Ranks that may use GPUs learn their places only once they have started CUDA.
        cpu_host = host if host and (device == "cpu" or joining.why_too_few_gpus(self._size)) else None
        try:
            with seeds.one_hash_seed(), interactive.main_hidden() if is_interactive else nullcontext():
                for rank in range(self._size):
                    arguments = rank, self._size, device, timeout, folder, host
                    with numa.starting_at(cpu_host.place_on_cpus(rank, self._size) if cpu_host else None):
                        self._ranks.append(RankProcess(_PROCESSES, name, serve, *arguments))
            self._lookout = Lookout([rank.pipes.questions for rank in self._ranks])
            start = Call(self._ranks, self._lookout, _GRACE_SECONDS)
            start.busy.update(start.everyone)  # each replies unasked, once it has joined the group
            replies = start.collect()
            if start.failures:
                self._stop()
            if error := start.first_cause(""):
                raise error
            self._why_on_cpu, imported = replies[0].value()
            self._session = interactive.Session(() if is_interactive else imported)
            if self._why_on_cpu and torch.cuda.device_count():
                message = f"sharded: the ranks use the CPU, because {self._why_on_cpu}. device='cpu' silences this."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        except BaseException:
            self._stop()
            raise

    def run(self, fn: Callable[..., Any], *args: Any) -> list[Any]:
        """Calls `fn(*args)` on every rank.

        The function, its arguments and its results are pickled, so gather a ShardedTensor before returning it.
        Globals that `fn` sets stay on the ranks for later calls.

        If a rank raises, so does this, with that rank's traceback. The pool then closes, unless all ranks returned
        and are in step. A rank that waits for one that has already returned raises CollectiveError.

        Args:
            fn: The function to call. It may be a closure, or one that was typed into a notebook or the REPL.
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
        with self._turn() as call:
            replies = self._call_all(call, fn, args)
            self._finish(call)
            return [reply.value() for reply in replies]

    def stream(self, fn: Callable[..., Iterator[Any]], *args: Any) -> Generator[Any, None, None]:
        """Runs the generator `fn(*args)` on every rank, and yields rank 0's items as they come.

        The ranks make an item only when you ask for it. Closing the iterator, as leaving a `for` loop over it does,
        closes their generators at the same item, and the pool stays usable. Until the iterator ends or is closed,
        this thread's calls are refused, and other threads' wait for as long as it is being read. Errors are raised as
        in `run`.

        Args:
            fn: A generator function. It may be a closure, or one that was typed into a notebook or the REPL.
            *args: Its arguments. Each rank gets a copy.

        Returns:
            An iterator over what rank 0 yields, with a `close` method.

        Example:
            >>> import itertools
            >>> with sharded.Pool(2, device="cpu") as pool:
            ...     for number in pool.stream(itertools.count, 7):
            ...         print(number)
            ...         if number == 8:
            ...             break
            ...     print(pool.run(dist.get_rank))
            7
            8
            [0, 1]
        """
        _check_callable(fn)
        items = self._stream(fn, args)
        next(items)  # so that bad arguments raise here, and an iterator that is never used still frees the pool
        return items

    def _stream(self, fn: Callable[..., Any], args: tuple) -> Generator[Any, None, None]:
        with self._turn() as call:
            stream, is_cancelled = None, True
            try:
                with _cancelled_by_ctrl_c(call):
                    self._call_all(call, generators.start, (fn, *args))
                    stream = Stream(call)
                if not call.failures:
                    yield from self._hand_over(None)
                while reply := self._step(call, stream.next_item):
                    has_item, item = reply.value()
                    if not has_item:
                        self._step(call, stream.run_out)
                        break
                    yield from self._hand_over(item)
                is_cancelled = False
            finally:
                # When Python exits, the pool has stopped, and this module's names may be gone.
                if stream and self._stop.alive and self._calling_process == os.getpid():
                    with _cancelled_by_ctrl_c(call):
                        with self._closing_if_interrupted():
                            stream.close()
                        self._finish(call, is_cancelled)
            self._check_open()  # or a stream that another thread's `close` has cut short would look complete

    def _hand_over(self, item: Any) -> Iterator[Any]:
        never, self._unread_since = math.inf, time.monotonic()  # `math` may be gone if Python's exit closes this
        try:
            yield item
        finally:
            self._unread_since = never

    def _step(self, call: Call, step: Callable[[], Reply | None]) -> Reply | None:
        self._check_open()
        self._user = threading.current_thread()
        with _cancelled_by_ctrl_c(call), self._closing_if_interrupted():
            return step()

    @contextmanager
    def _turn(self) -> Iterator[Call]:
        if self._user is threading.current_thread():
            gc.collect()  # which closes a stream that only garbage refers to
        if self._user is threading.current_thread():
            self._check_open()
            raise RuntimeError("this thread has a stream open on the pool; read it to its end, or call its close()")
        start = time.monotonic()
        while not self._lock.acquire(timeout=0.5):
            self._check_open()  # a stream may never be touched again, once its pool has closed
            if time.monotonic() - max(start, self._unread_since) > _UNREAD_SECONDS:
                raise RuntimeError(
                    f"another thread has a stream open on the pool, and has not read it for {_UNREAD_SECONDS} s; "
                    "read it to its end, or call its close()"
                )
        try:
            self._user, self._calling_process = threading.current_thread(), os.getpid()
            self._check_open()
            yield Call(self._ranks, self._lookout, _GRACE_SECONDS)
        except Exception:
            if self._was_closed:  # perhaps by another thread, so that the ranks seemed to die
                raise self._closed_error() from None
            raise
        finally:
            self._user = None
            self._lock.release()

    def _check_open(self) -> None:
        if not self._stop.alive:
            raise self._closed_error()

    def _closed_error(self) -> RuntimeError:
        return RuntimeError(f"this pool is closed{self._why_closed}; make a new one")

    def _call_all(self, call: Call, fn: Callable[..., Any], args: tuple) -> list[Reply]:
        request = self._pickle(fn, args)
        with self._closing_if_interrupted():
            call.send(call.everyone, request)
            replies = call.collect()
        if all(reply.loaded for reply in replies):
            self._session.confirm()
        return replies

    def _finish(self, call: Call, is_cancelled: bool = False) -> None:
        """Closes the pool unless every rank is ready for another call, and raises the call's error if it had one."""
        with self._closing_if_interrupted():
            if obstacle := call.settle():
                self._abort(obstacle)
        error = call.first_cause(self._why_closed)
        # A rank that doesn't yield learns of a cancellation only when it waits for one that has stopped.
        if error and not (is_cancelled and not obstacle and call.is_absence(error)):
            raise error

    @contextmanager
    def _closing_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._abort(f"a call was interrupted by {type(error).__name__}")
            raise

    def _pickle(self, fn: Callable[..., Any], args: tuple) -> bytes:
        _check_callable(fn)
        try:
            with saving_shards():
                return under_pytest.with_rewritten_asserts(self._session.dumps((fn, args)))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ValueError(f"the call can't be sent to the ranks: {error}") from error

    def _abort(self, reason: str) -> None:
        self._why_closed = f", because {reason}"
        self._stop()

    def close(self) -> None:
        """Stops the ranks and their children, and removes their files. Closing a pool again does nothing.

        Example:
            >>> pool = sharded.Pool(1, device="cpu")
            >>> pool.close()
            >>> pool.run(dist.get_rank)
            Traceback (most recent call last):
            RuntimeError: this pool is closed; make a new one
        """
        self._was_closed = True
        try:
            if self._stop.alive:
                for rank in self._ranks:
                    with suppress(OSError):
                        rank.pipes.calls.send_bytes(b"")  # an empty request asks a rank to exit
                deadline = time.monotonic() + _EXIT_SECONDS
                for rank in self._ranks:
                    rank.wait(max(0, deadline - time.monotonic()))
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
        fn: The function to call. It may be a closure.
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
