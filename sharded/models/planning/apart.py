"""Tries a user's code in a forked process, where it can change no global, class, cache or open file of the program."""

import gc
import os
import pickle
import random
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

from sharded.errors import ShardingError
from sharded.models.planning.labels import Labels
from sharded.models.planning.stand_ins import Copier, one_at_a_time, unseen, without_a_trace
from sharded.models.trust import package_of

Result = TypeVar("Result")

_KNOWN_PACKAGES = {*sys.stdlib_module_names, "diffusers", "kernels", "sharded", "torch", "transformers"}
_MOST_SECONDS = 300
_TICK, _TICKS_OF_A_STALL = 0.1, 10  # counted in ticks, so that a process which was only paused has not stalled


def apart(work: Callable[..., Result], model: nn.Module, *args: Any) -> Result:
    """`work(model, *args)`, which may run copies of the model's modules. Its result must be picklable.

    Code that waits for another thread, which a fork doesn't have, gets a SystemExit.
    """
    name, copier = type(model).__name__, Copier()
    with unseen():
        try:
            copies = copier((model, args))
            if not (is_known := all(map(_is_known, copier.originals))):
                model, args = copies  # a child can't read a GPU
        except Exception:  # it may hold anything, and most of its blocks can then still be tried
            is_known = False

    def run() -> Result:
        with without_a_trace():
            return work(model, *args)

    if is_known or not hasattr(os, "fork"):
        return run()
    with unseen(), Labels(float("inf")):
        torch.zeros(())  # a mode's first op imports much, which each child would repeat
    # Another thread may hold a lock at the moment of one fork, and on one rank only.
    for is_last in False, False, True:
        try:
            result, error = _in_child(run, goes_on_after_stall=is_last)
        except EOFError:
            continue
        except OSError as cause:
            raise ShardingError(f"parallelize could not try {name} in a forked process: {cause}; pass a plan") from None
        if error is not None:
            raise error
        return result
    raise ShardingError(f"the code of {name} crashed or hung when parallelize tried a copy on the CPU; pass a plan")


def _is_known(held: Any) -> bool:
    code = [held, type(held).forward] if isinstance(held, nn.Module) else [held]
    return all(package_of(each) in _KNOWN_PACKAGES for each in code)


def _in_child(work: Callable[[], Any], goes_on_after_stall: bool) -> tuple[Any, Exception | None]:
    """Raises EOFError if the child ends without a reply."""
    parent, (reader, writer) = os.getpid(), Pipe(duplex=False)
    with reader, writer:
        with one_at_a_time, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # from Python 3.12 on, of the very stalls that the child is watched for
            child = os.fork()
        if child == 0:
            try:
                _cut_ties(writer.fileno())
                threading.Thread(target=_watch, args=(parent, goes_on_after_stall)).start()
                writer.send_bytes(pickle.dumps(_outcome_of(work)))
            finally:
                os._exit(0)
        try:
            writer.close()
            if not reader.poll(_MOST_SECONDS):
                raise ShardingError(f"parallelize tried the model's code on the CPU for {_MOST_SECONDS} s; pass a plan")
            return pickle.loads(reader.recv_bytes())
        finally:
            with suppress(ProcessLookupError, ChildProcessError):  # the program may ignore SIGCHLD
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def _outcome_of(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error


def _cut_ties(kept_file: int) -> None:
    """The parent's finalisers, signal handlers, files and sockets are the parent's alone."""
    gc.freeze()
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGALRM})
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("it waits for another thread or process"))
    null = os.open(os.devnull, os.O_RDWR)
    for file in set(map(int, os.listdir("/dev/fd"))) - {kept_file}:
        os.dup2(null, file)
    torch.set_num_threads(1)  # OpenMP's threads are gone
    random.seed(0)  # a fork gets a new seed, and all ranks must find the same


def _watch(parent: int, goes_on_after_stall: bool) -> NoReturn:
    """Ends a child that is orphaned, or stalled and deaf to the signal."""
    idle_ticks = 0
    while os.getppid() == parent and idle_ticks < _TICKS_OF_A_STALL * (1 + goes_on_after_stall):
        start = time.process_time() - time.thread_time()
        if idle_ticks == _TICKS_OF_A_STALL:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGALRM)
        time.sleep(_TICK)
        has_worked = time.process_time() - time.thread_time() - start > _TICK / 500
        idle_ticks = 0 if has_worked else idle_ticks + 1
    os._exit(1)
