"""Ranks start processes of their own, and none outlives them."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from sharded import CollectiveError, ShardedTensor
from tests.commands import ROOT
from tests.forked import CONTEXT, forked_pool, is_running, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these tests read /proc")
kept = []


def use_workers(factor):
    rows = DataLoader(torch.arange(8.0), batch_size=2, num_workers=2)
    totals = [ShardedTensor.from_partial(batch).full_tensor().tolist() for batch in rows]
    context = multiprocessing.get_context()
    with context.Pool(1) as workers:
        return totals, workers.map(abs, [-factor]), context.get_start_method()


@pytest.mark.filterwarnings("ignore")
def test_ranks_use_workers_as_a_script_does():
    default = multiprocessing.get_all_start_methods()[0]
    with forked_pool(2) as pool:
        assert pool.run(use_workers, 3) == [([[0, 2], [4, 6], [8, 10], [12, 14]], [3], default)] * 2


def start_children():
    """Returns their ids, after this rank's own."""
    forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
    forked.start()
    shell = subprocess.Popen("trap '' TERM; sleep 600 & echo $!; wait", shell=True, stdout=-1, close_fds=False)
    kept.append(shell)
    return [os.getpid(), forked.pid, shell.pid, int(shell.stdout.readline())]


def raise_while_another_sleeps():
    time.sleep(600 * dist.get_rank())
    raise KeyError("boom")


def all_end(processes, seconds=5):
    wait_until(lambda: not any(map(is_running, processes)), seconds)


@pytest.mark.parametrize("ending", ["closed", "aborted", "Ctrl-C", "dropped", "a rank is killed between calls"])
def test_no_child_outlives_its_rank(ending, monkeypatch):
    monkeypatch.setattr("sharded.launch.pool._GRACE_SECONDS", 0.2)
    pool = forked_pool(2)
    first, second = pool.run(start_children)
    assert all(map(is_running, first + second))
    start = time.monotonic()
    if ending == "closed":
        pool.close()
    elif ending == "aborted":
        with pytest.raises(KeyError):
            pool.run(raise_while_another_sleeps)
    elif ending == "Ctrl-C":
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                pool.run(time.sleep, 60)
        finally:
            signal.signal(signal.SIGINT, previous)
    elif ending == "dropped":
        del pool
    else:
        os.kill(second[0], signal.SIGKILL)
        all_end(second)
        with pytest.raises(CollectiveError, match="rank 1 exited with code -9"):
            pool.run(os.getpid)
    all_end(first + second)
    assert time.monotonic() - start < 8


def die_after_a_native_fork(file):
    """Such a fork runs none of Python's handlers, and so keeps every pipe and socket open."""
    if dist.get_rank() == 1:
        library = ctypes.PyDLL(None)
        if not (child := library.fork()):
            library.sleep(60)
            os._exit(0)
        file.write_text(str(child))
        os._exit(3)


def test_a_death_is_seen_though_a_child_holds_the_pipes(tmp_path):
    with forked_pool(2) as pool:
        start = time.monotonic()
        with pytest.raises(CollectiveError, match="rank 1 exited with code 3"):
            pool.run(die_after_a_native_fork, tmp_path / "child")
        assert time.monotonic() - start < 5
        all_end([int((tmp_path / "child").read_text())])


def be_a_parent_with_a_fork(pipe):
    pool = forked_pool(2)
    first, second = pool.run(start_children)
    if not (fork := os.fork()):
        time.sleep(60)
        os._exit(0)
    pipe.send((first + second, fork))
    time.sleep(60)


@pytest.mark.slow
def test_no_child_outlives_a_killed_parent():
    ours, theirs = CONTEXT.Pipe()
    parent = CONTEXT.Process(target=be_a_parent_with_a_fork, args=[theirs])
    parent.start()
    theirs.close()
    processes, fork = ours.recv()
    try:
        parent.kill()
        all_end(processes)
    finally:
        os.kill(fork, signal.SIGKILL)


NEVER_CLOSED = """
import itertools, signal
from tests.forked import forked_pool
from tests.launch.test_children import start_children

pool = forked_pool(2)
print(*sum(pool.run(start_children), []))
pool.run(signal.signal, signal.SIGTERM, signal.SIG_IGN)
items = pool.stream(itertools.count)
next(items)
"""


@pytest.mark.slow
def test_a_pool_that_is_never_closed_lets_python_exit():
    result = subprocess.run([sys.executable, "-c", NEVER_CLOSED], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    processes = list(map(int, result.stdout.split()))
    assert len(processes) == 8
    all_end(processes)
