"""What runs in each process that a Pool starts."""

import os
import pickle
import shutil
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from sharded.comm.group import raise_unread_differences
from sharded.comm.transports import shared_file
from sharded.errors import CollectiveError
from sharded.launch import generators, interactive, lookout, numa, processes, under_pytest
from sharded.launch.cores import available_cores
from sharded.launch.joining import join_group
from sharded.ops.saving_shards import saving_shards


def _exit_as_orphan(folder: str) -> NoReturn:
    shutil.rmtree(folder, ignore_errors=True)
    shared_file.remove_files_of(os.getpid())
    processes.kill_own_group()
    os._exit(1)


def serve(
    rank: int,
    world_size: int,
    device: str | None,
    timeout: timedelta,
    folder: str,
    host: numa.Host | None,
    pipes: processes.Pipes,
) -> None:
    """Replies once it has joined the group, and then to each request, until an empty one comes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    processes.become_leader(pipes, on_parents_death=lambda: _exit_as_orphan(folder))
    threading.Thread(target=lookout.answer_questions, args=[pipes.questions], daemon=True).start()
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):  # the ranks listen on loopback only
            os.environ["GLOO_SOCKET_IFNAME"] = interface
            os.environ["NCCL_SOCKET_IFNAME"] = interface
    if "LOCAL_RANK" in os.environ:  # it is the parent's, and torch would bind every rank to that GPU
        os.environ["LOCAL_RANK"] = str(rank)
    # After a timeout, torch's NCCL watchdog waits four times this before it ends the process: a minute, by default.
    os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "500")
    try:
        pipes.calls.send_bytes(_reply(_join, rank, world_size, device, timeout, folder, host))
        while request := pipes.calls.recv_bytes():
            pipes.calls.send_bytes(_answer(request))
    except (EOFError, OSError):
        _exit_as_orphan(folder)
    with suppress(Exception):  # nobody is left to hear of it
        generators.close_at(0)
    if dist.is_initialized():
        dist.destroy_process_group()
    processes.end_children()


def _join(
    rank: int, world_size: int, device: str | None, timeout: timedelta, folder: str, host: numa.Host | None
) -> tuple[str, set[str]]:
    """Returns why the ranks are on the CPU, and the names that the user's script has defined here."""
    try:
        store = dist.FileStore(f"{folder}/store", world_size)
        why_on_cpu = join_group(
            store, rank, world_size, local_rank=rank, local_ranks=world_size, device=device, timeout=timeout
        )
    except RuntimeError as error:
        raise CollectiveError(f"the ranks did not start together, with a timeout of {timeout}: {error}") from error
    _take_cores(rank, world_size, host, is_on_gpu=device != "cpu" and not why_on_cpu)
    return why_on_cpu, interactive.names_in_main()


def _take_cores(rank: int, world_size: int, host: numa.Host | None, is_on_gpu: bool) -> None:
    own_cores = available_cores() // world_size
    if host and (place := (host.place_by_gpu if is_on_gpu else host.place_on_cpus)(rank, world_size)):
        host.move_to(place)
        own_cores = place.cores
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), own_cores)))


def _answer(request: bytes) -> bytes:
    try:
        function, args = pickle.loads(request)
    except BaseException as error:
        return _failure(error, loaded=False)
    return _reply(function, *args)


def _reply(function: Callable[..., Any], *args: Any) -> bytes:
    """Calls `function`, and pickles the outcome as the fields of the parent's `_Reply`."""
    try:
        result = function(*args)
        raise_unread_differences()
        with saving_shards():  # no file is left, and whoever can't use a shard raises as it loads it
            return pickle.dumps((pickle.dumps(result), None, True))
    except BaseException as error:
        return _failure(error, loaded=True)
    finally:
        with suppress(OSError, ValueError):
            sys.stdout.flush()


def _failure(error: BaseException, loaded: bool) -> bytes:
    return pickle.dumps((_pickle_error(error), traceback.format_exc(), loaded))


def _pickle_error(error: BaseException) -> bytes:
    """An error that doesn't survive pickling, or that would end the parent as SystemExit does, is a RuntimeError."""
    try:
        pickled = pickle.dumps(under_pytest.picklable(error))
        if isinstance(pickle.loads(pickled), Exception) or under_pytest.outcome_of(error):
            return pickled
    except Exception:
        pass
    return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
