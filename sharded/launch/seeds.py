"""Gives the ranks of a pool one seed, so that the plain tensors which they draw are equal."""

import multiprocessing.spawn
import operator
import os
import random
import secrets
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch

from sharded.launch.interactive import ResultOf

_starting = threading.Lock()


@contextmanager
def one_hash_seed() -> Iterator[None]:
    """Processes that start inside go through a set of strings in one order. Only the environment can set that."""
    with _starting:
        if is_ours := "PYTHONHASHSEED" not in os.environ:
            os.environ["PYTHONHASHSEED"] = str(1 + secrets.randbits(31))
        try:
            yield
        finally:
            if is_ours:
                del os.environ["PYTHONHASHSEED"]


def name_that_seeds() -> Any:
    """A name for processes, which gives them all one new seed as they unpickle it.

    Nothing else of ours reaches a process before it runs the top level of the user's script. Code there may draw
    weights, which must be equal too, or set a seed of its own, which must hold.
    """
    find_package = ResultOf(multiprocessing.spawn.prepare, {"sys_path": sys.path})
    seed = ResultOf(_seed_once, secrets.randbits(32))  # NumPy takes no more bits
    return ResultOf(operator.getitem, [find_package, seed, "sharded-rank"], -1)


@cache  # a process gets its name again after the script has run
def _seed_once(seed: int) -> None:
    with suppress(ImportError):
        import numpy.random

        numpy.random.seed(seed)
    random.seed(seed)
    torch.manual_seed(seed)
