"""Tries a user's code in a forked process, where it can change no global, class or cache of the program."""

import gc
import os
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

from sharded.errors import ShardingError
from sharded.models.planning.labels import Labels
from sharded.models.planning.stand_ins import Copier, without_a_trace
from sharded.models.trust import package_of

Result = TypeVar("Result")

_KNOWN_PACKAGES = {*sys.stdlib_module_names, "diffusers", "sharded", "torch", "transformers"}
_MOST_SECONDS = 300


def apart(work: Callable[..., Result], model: nn.Module, *args: Any) -> Result:
    """`work(model, *args)`, which may run copies of the model's modules. Its result must be picklable."""
    with without_a_trace():
        copier = Copier()
        try:
            model, args = copier((model, args))  # a child can't read a GPU
            is_known = all(map(_is_known, copier.originals))
        except Exception:  # it may hold anything, and most of its blocks can then still be tried
            is_known = False
        if is_known or not hasattr(os, "fork"):
            return work(model, *args)
        with Labels(float("inf")):
            torch.zeros(())  # a mode's first op imports much, which each child would repeat
        reader, writer = Pipe(duplex=False)
        with writer:
            if (child := os.fork()) == 0:
                _serve(lambda: work(model, *args), writer)
    try:
        if not reader.poll(_MOST_SECONDS):
            raise EOFError
        result, error = pickle.loads(reader.recv_bytes())
    except EOFError:
        raise ShardingError(
            f"the code of {type(model).__name__} crashed or hung when parallelize tried a copy on the CPU; pass a plan"
        ) from None
    finally:
        reader.close()
        with suppress(ProcessLookupError, ChildProcessError):  # the program may ignore SIGCHLD
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    if error is not None:
        raise error
    return result


def _is_known(held: Any) -> bool:
    code = [held, type(held).forward] if isinstance(held, nn.Module) else [held]
    return all(package_of(each) in _KNOWN_PACKAGES for each in code)


def _serve(work: Callable[[], Any], writer: Any) -> NoReturn:
    try:
        gc.freeze()  # the finalisers of the parent's garbage are the parent's to run
        torch.set_num_threads(1)  # OpenMP's threads are gone
        for stream in 1, 2:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        try:
            reply: tuple = work(), None
        except Exception as error:
            reply = None, error
        writer.send_bytes(pickle.dumps(reply))
    finally:
        os._exit(0)
