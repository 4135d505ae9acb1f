"""Starts ranks on this host, without a launcher."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

from sharded.errors import CollectiveError
from sharded.spec import as_integer

# After one rank fails, how long the others get to finish before they count as stuck.
_GRACE_SECONDS = 3.0


class RankTraceback(Exception):
    """The cause of an exception that a rank raised: its traceback there."""


def join_group(local_rank: int, local_ranks: int, **options: Any) -> None:
    """Makes the default process group: NCCL if each rank of this host has a GPU, and otherwise Gloo."""
    if dist.is_nccl_available() and torch.cuda.device_count() >= local_ranks:
        torch.cuda.set_device(local_rank)
        dist.init_process_group("nccl", **options)
    else:
        dist.init_process_group("gloo", **options)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)


def _serve(rank: int, world_size: int, store: str, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for name in (name for _, name in socket.if_nameindex() if name in ("lo", "lo0")):
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = name
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), available_cores() // world_size)))
    join_group(rank, world_size, store=dist.FileStore(store, world_size), rank=rank, world_size=world_size)
    while request := pipe.recv_bytes():
        try:
            function, args = pickle.loads(request)
            reply = pickle.dumps((pickle.dumps(function(*args)), None))
        except BaseException as error:
            reply = pickle.dumps((_pickle_error(error), traceback.format_exc()))
        sys.stdout.flush()
        pipe.send_bytes(reply)
    if dist.is_initialized():
        dist.destroy_process_group()


def _pickle_error(error: BaseException) -> bytes:
    try:
        pickled = pickle.dumps(error)
        if isinstance(pickle.loads(pickled), Exception):
            return pickled
    except Exception:
        pass
    return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))


def _stop(processes: list[Any], pipes: list[Connection], folder: str) -> None:
    for process in processes:
        process.kill()
        process.join()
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
        context, folder = multiprocessing.get_context("spawn"), tempfile.mkdtemp(prefix="sharded-")
        self._processes: list[Any] = []
        self._pipes: list[Connection] = []
        self._stop = weakref.finalize(self, _stop, self._processes, self._pipes, folder)
        for rank in range(self._size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self._size, f"{folder}/store", theirs), daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def run(self, fn: Callable[..., Any], *args: Any) -> list[Any]:
        """Calls `fn(*args)` on every rank, and returns the results in rank order. All are pickled.

        If a rank raises, so does this, with that rank's traceback. The pool then closes unless all ranks returned.
        """
        if not self._stop.alive:
            raise RuntimeError("this pool is closed; make a new one")
        if getattr(fn, "__module__", "") == "__main__" and not hasattr(sys.modules["__main__"], "__file__"):
            raise ValueError("ranks can't import a function that was typed in interactively; put it in a module")
        request = pickle.dumps((fn, args))
        try:
            replies = self._call(request)
        except BaseException:
            self._stop()
            raise
        if len(replies) < self._size or any(reply is None for reply in replies.values()):
            self._stop()
        failures = []
        for rank, reply in replies.items():
            if reply is None:
                raise CollectiveError(f"rank {rank} exited with code {self._processes[rank].exitcode}")
            if reply[1] is not None:
                error = pickle.loads(reply[0])
                error.__cause__ = RankTraceback(f"rank {rank} raised:\n\n{reply[1]}")
                failures.append(error)
        if failures:  # a CollectiveError is more likely a consequence than the cause
            raise min(failures, key=lambda error: isinstance(error, CollectiveError))
        return [pickle.loads(replies[rank][0]) for rank in range(self._size)]  # type: ignore[index]

    def _call(self, request: bytes) -> dict[int, tuple[bytes, str | None] | None]:
        """Replies in order of arrival: (result, None), (exception, traceback), or None for a rank that died."""
        self._send(request)
        replies: dict[int, tuple[bytes, str | None] | None] = {}
        waiting, deadline = {pipe: rank for rank, pipe in enumerate(self._pipes)}, None
        while waiting and (ready := wait(list(waiting), deadline and max(0, deadline - time.monotonic()))):
            for pipe in [pipe for pipe in waiting if pipe in ready]:
                try:
                    reply = pickle.loads(pipe.recv_bytes())
                except (EOFError, OSError):
                    reply = None
                replies[waiting.pop(pipe)] = reply
                if deadline is None and (reply is None or reply[1] is not None):
                    deadline = time.monotonic() + _GRACE_SECONDS
        return replies

    def _send(self, request: bytes) -> None:
        for pipe in self._pipes:
            with suppress(OSError):  # a dead rank shows when its reply is read
                pipe.send_bytes(request)

    def close(self) -> None:
        """Stops the ranks."""
        if self._stop.alive:
            self._send(b"")
            deadline = time.monotonic() + 10
            for process in self._processes:
                process.join(max(0, deadline - time.monotonic()))
            self._stop()

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def spawn(fn: Callable[..., Any], world_size: int, *args: Any) -> list[Any]:
    """Starts `world_size` ranks, calls `fn(*args)` on each, and returns the results in rank order."""
    with Pool(world_size) as pool:
        return pool.run(fn, *args)
