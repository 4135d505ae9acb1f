"""Pools for tests that break them. Their ranks fork from one process that has imported torch, and so start at once."""

import multiprocessing
import time
from pathlib import Path
from unittest import mock

from sharded import Pool
from sharded.launch import pool

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["pytest", "sharded"])


def forked_pool(size, **options):
    with mock.patch.object(pool, "_PROCESSES", CONTEXT):
        return Pool(size, **{"device": "cpu"} | options)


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
