"""Pools whose ranks fork from a process that has done their imports, and so start at once."""

import multiprocessing
import os
import time
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import torch

from sharded import Pool
from sharded.launch import pool

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["pytest", "sharded"])


def forked_pool(size, **options):
    """For a test that breaks its pool."""
    with mock.patch.object(pool, "_PROCESSES", CONTEXT):
        return Pool(size, **{"device": "cpu"} | options)


@cache
def _server_for(**settings):
    """One for each environment, since the package reads its settings as it is imported."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload(["tests.preloaded"])
    return server


def preloaded_pool(size, **settings):
    """For the tests that share a pool. The settings are environment variables."""
    with mock.patch.dict(os.environ, settings):
        if torch.cuda.is_available():  # an import may start CUDA, which a fork then can't use
            return Pool(size, device="cpu")
        with mock.patch.object(forkserver, "connect_to_new_process", _server_for(**settings).connect_to_new_process):
            return forked_pool(size)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
