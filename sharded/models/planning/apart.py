"""Tries a user's code in a forked process, where it can change no global, class, cache or open file of the program."""

import gc
import os
import pickle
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
# Counted in ticks, so that a process which was only paused has not stalled.
_TICK, _TICKS_OF_A_STALL, _TICKS_BEFORE_SIGNAL = 0.1, 10, 100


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
            result, error = _in_child(run, is_last)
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


def _in_child(work: Callable[[], Any], is_last: bool) -> tuple[Any, Exception | None]:
    """Raises EOFError if the child ends without a reply."""
    parent, (reader, writer) = os.getpid(), Pipe(duplex=False)
    with reader, writer:
        with one_at_a_time, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python 3.12 warns that a fork may deadlock, which `_watch` handles
            child = os.fork()
        if child == 0:
            try:
                _cut_ties(writer.fileno())
                threading.Thread(target=_watch, args=(parent, is_last)).start()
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
    for module in filter(None, map(sys.modules.get, ["random", "numpy.random"])):
        module.seed(0)  # all ranks must find the same


def _watch(parent: int, is_last: bool) -> NoReturn:
    """Ends a child that is orphaned or stalled. The last one gets a signal first, and may go on."""
    main = threading.main_thread().ident or 0
    clock, idle_ticks = time.pthread_getcpuclockid(main), 0
    most_idle_ticks = _TICKS_OF_A_STALL + (_TICKS_BEFORE_SIGNAL if is_last else 0)
    while os.getppid() == parent and idle_ticks < most_idle_ticks:
        before = time.clock_gettime(clock)
        if idle_ticks == _TICKS_BEFORE_SIGNAL:
            signal.pthread_kill(main, signal.SIGALRM)
        time.sleep(_TICK)
        idle_ticks = 0 if time.clock_gettime(clock) > before or _has_helpers() else idle_ticks + 1
    os._exit(1)


def _has_helpers() -> bool:
    """Threads or processes that the child has started and may wait for, such as the compiler of a kernel."""
    with suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return threading.active_count() > 2
