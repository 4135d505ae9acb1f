"""What runs in each process that a Pool starts."""

import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from sharded.comm import segment


def join_group(local_rank: int, local_ranks: int, **options: Any) -> None:
    """Makes the default process group: NCCL if each rank of this host has a GPU, and otherwise Gloo."""
    if dist.is_nccl_available() and torch.cuda.device_count() >= local_ranks:
        torch.cuda.set_device(local_rank)
        dist.init_process_group("nccl", **options)
    else:
        dist.init_process_group("gloo", **options)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _exit_as_orphan(folder: str) -> NoReturn:
    shutil.rmtree(folder, ignore_errors=True)
    segment.remove_files_of(os.getpid())
    os._exit(1)


def _exit_with_parent(folder: str) -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        _exit_as_orphan(folder)


def serve(rank: int, world_size: int, folder: str, pipe: Connection) -> None:
    """Answers each request with the fields of a `_Reply`, until an empty one comes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_exit_with_parent, args=[folder], daemon=True).start()
    for name in (name for _, name in socket.if_nameindex() if name in ("lo", "lo0")):
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = name
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), available_cores() // world_size)))
    join_group(rank, world_size, store=dist.FileStore(f"{folder}/store", world_size), rank=rank, world_size=world_size)
    try:
        while request := pipe.recv_bytes():
            pipe.send_bytes(_answer(request))
    except (EOFError, OSError):
        _exit_as_orphan(folder)
    if dist.is_initialized():
        dist.destroy_process_group()


def _answer(request: bytes) -> bytes:
    function = None
    try:
        function, args = pickle.loads(request)
        return pickle.dumps((pickle.dumps(function(*args)), None, True))
    except BaseException as error:
        return pickle.dumps((_pickle_error(error), traceback.format_exc(), function is not None))
    finally:
        with suppress(OSError, ValueError):
            sys.stdout.flush()


def _pickle_error(error: BaseException) -> bytes:
    try:
        pickled = pickle.dumps(error)
        if isinstance(pickle.loads(pickled), Exception):
            return pickled
    except Exception:
        pass
    return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
