import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from sharded import Pool, ShardedTensor, spawn
from sharded.comm.transports import shared_file
from tests.forked import CONTEXT, forked_pool, is_running, wait_until


def scaled_rank(factor):
    return torch.tensor([dist.get_rank() * factor, dist.get_world_size()])


def fail_on(ranks, others_hang):
    if dist.get_rank() in ranks:
        raise KeyError("boom")
    if others_hang:
        ShardedTensor.from_partial(torch.ones(1)).full_tensor()


def test_spawn_returns_results_in_rank_order():
    assert [result.tolist() for result in spawn(scaled_rank, 2, 10)] == [[0, 2], [10, 2]]


def test_a_pool_lives_on_until_a_rank_is_stuck(monkeypatch):
    with forked_pool(2) as pool:
        processes = pool.run(os.getpid)
        with pytest.raises(KeyError, match="boom") as raised:
            pool.run(fail_on, [1], False)
        assert "rank 1 raised" in str(raised.value.__cause__) and "in fail_on" in str(raised.value.__cause__)
        assert pool.run(os.getpid) == processes
        monkeypatch.setattr("sharded.launch.pool._GRACE_SECONDS", 0.3)
        with pytest.raises(KeyError, match="boom") as raised:
            pool.run(fail_on, [0], True)
        assert "The pool is now closed" in str(raised.value.__cause__)
        with pytest.raises(RuntimeError, match="closed, because rank 1 was still running"):
            pool.run(os.getpid)
    for process in processes:
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


@pytest.mark.parametrize("size", [0, -1, 1.5, "2"])
def test_the_world_size_is_checked(size):
    with pytest.raises(ValueError, match="world_size"):
        Pool(size)


def test_a_call_that_cant_be_sent_leaves_the_pool_open():
    with forked_pool(2) as pool, ThreadPoolExecutor(4) as threads:
        with pytest.raises(ValueError, match="can't be sent to the ranks"):
            pool.run(abs, threading.Lock())
        with pytest.raises(TypeError, match="fn must be a function"):
            pool.run("main")
        assert list(threads.map(pool.run, [abs] * 50, range(50))) == [[each, each] for each in range(50)]


def stall_with_the_file_in_place(folder):
    make = shared_file.SharedFile.__init__

    def make_and_stall(*args, **kwargs):
        make(*args, **kwargs)
        (folder / f"rank-{os.getpid()}").touch()
        time.sleep(600 * dist.get_rank())

    shared_file.SharedFile.__init__ = make_and_stall
    ShardedTensor.from_partial(torch.ones(1)).full_tensor()


def be_a_parent(folder):
    os.setsid()
    os.dup2(os.open(folder / "stderr", os.O_WRONLY | os.O_CREAT), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    tempfile.tempdir = str(folder / "tmp")
    try:
        spawn(stall_with_the_file_in_place, 2, folder)
    except KeyboardInterrupt:
        sys.exit(130)


@pytest.mark.slow
@pytest.mark.skipif(bool(shared_file.why_unavailable()), reason=shared_file.why_unavailable())
@pytest.mark.parametrize("ending", ["killed", "Ctrl-C"])
def test_nothing_outlives_the_parent(ending, tmp_path, monkeypatch):
    def ranks():
        return [int(file.name.partition("-")[2]) for file in tmp_path.glob("rank-*")]

    def leftovers():
        files = [file for pid in ranks() for file in shared_file.FOLDER.glob(f"sharded-{pid}-*")]
        return [*files, *(tmp_path / "tmp").iterdir(), *filter(is_running, ranks())]

    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    parent = CONTEXT.Process(target=be_a_parent, args=[tmp_path])
    parent.start()
    try:
        wait_until(lambda: len(ranks()) == 2, 120)
        assert len(leftovers()) == 4
        parent.kill() if ending == "killed" else os.killpg(parent.pid, signal.SIGINT)  # as a terminal sends it
        parent.join(10)
        wait_until(lambda: not leftovers(), 10)
        assert parent.exitcode == (-signal.SIGKILL if ending == "killed" else 130)
        assert (tmp_path / "stderr").read_text() == ""
    finally:
        parent.kill()


@pytest.mark.parametrize("name", ["SHARDED_KERNELS", "SHARDED_TRANSPORT", "SHARDED_CHECK"])
def test_a_bad_setting_is_refused_before_any_rank_starts(name, monkeypatch):
    monkeypatch.setenv(name, "maybe")
    with pytest.raises(ValueError, match=f"{name} is 'maybe', but must be unset or one of"):
        Pool(2)


@pytest.mark.slow
def test_a_bad_setting_is_one_line_from_the_command():
    environment = os.environ | {"SHARDED_KERNELS": "off"}
    result = subprocess.run(
        [sys.executable, "-m", "sharded", "info"], env=environment, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 2
    assert result.stderr == "sharded: SHARDED_KERNELS is 'off', but must be unset or one of: 1, 0\n"
