"""Ranks that die, stay away or are interrupted, and groups that are misused."""

import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from sharded import CollectiveError, ShardedTensor
from sharded.comm import group_of
from sharded.comm.transports import shared_file
from tests.comm.groups import TRANSPORTS, connect, new_group, sum_ones
from tests.forked import forked_pool, wait_until
from tests.oracle import rank
from tests.ranks import on_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these tests read /proc")

VICTIM = 2


def outlive_a_peer(transport, fault, folder):
    """Survivors stay alive until all have reported, so that none is released by another's exit."""
    group, death = dist.new_group(backend="gloo"), folder / "death"
    connect(group, transport)
    dist.barrier()

    def die():
        death.write_text(str(time.time()))
        os._exit(3) if fault == "exits" else os.kill(os.getpid(), signal.SIGKILL)

    if rank() == VICTIM:
        # Nearly all the time of the loop below is spent inside collectives, which take many steps each.
        threading.Timer(0.3, die).start() if fault == "is killed mid-stream" else die()
    large, spans = torch.ones(4 << 20, device="cpu"), tuple((each << 20, each + 1 << 20) for each in range(4))
    with pytest.raises(CollectiveError) as raised:
        for _ in range(1000):
            group_of(group).reduce(large, "some_op", 0, spans if fault == "is killed" else ())
    seconds = time.time() - float(death.read_text())
    with pytest.raises(CollectiveError, match="make a new group"):
        sum_ones(group)
    (folder / f"report-{rank()}").write_text(json.dumps([seconds, str(raised.value)]))
    wait_until(lambda: len(list(folder.glob("report-*"))) == 3)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("fault", ["exits", pytest.param("is killed", marks=pytest.mark.slow), "is killed mid-stream"])
def test_the_others_name_a_dead_rank_and_the_op(transport, fault, tmp_path, monkeypatch):
    monkeypatch.setattr("sharded.launch.pool._GRACE_SECONDS", 20)
    code = 3 if fault == "exits" else -signal.SIGKILL
    with forked_pool(4) as pool:
        with pytest.raises(CollectiveError, match=f"rank {VICTIM} exited with code {code}"):
            pool.run(outlive_a_peer, transport, fault, tmp_path)
        with pytest.raises(RuntimeError, match=f"closed, because rank {VICTIM} exited"):
            pool.run(os.getpid)
    for survivor in 0, 1, 3:
        seconds, message = json.loads((tmp_path / f"report-{survivor}").read_text())
        assert seconds < 5 and message.startswith("some_op (") and f"rank {VICTIM} exited" in message, message


def die_while_setting_up(folder):
    shared_file.FOLDER, make = folder, shared_file.SharedFile.__init__
    if rank() == 0:
        shared_file.SharedFile.__init__ = lambda *args, **kwargs: (make(*args, **kwargs), os._exit(3))
    with pytest.raises(CollectiveError, match="rank 0 exited"):
        sum_ones(None)
    (folder / f"left-{len(os.listdir(folder))}-files").touch()


@pytest.mark.skipif("shm" not in TRANSPORTS, reason="there is no shared memory")
def test_the_file_is_removed_if_its_maker_dies(tmp_path, monkeypatch):
    monkeypatch.setattr("sharded.launch.pool._GRACE_SECONDS", 20)
    with forked_pool(2) as pool, pytest.raises(CollectiveError, match="rank 0 exited with code 3"):
        pool.run(die_while_setting_up, tmp_path)
    assert os.listdir(tmp_path) == ["left-0-files"]


@pytest.mark.slow
@on_ranks(3, transport=TRANSPORTS)
def test_a_rank_that_never_arrives(transport):
    with new_group(transport) as group:
        group.set_timeout(timedelta(seconds=1))
        if rank() != 1:
            start, cpu = time.monotonic(), time.process_time()
            with pytest.raises(CollectiveError, match=r"^full_tensor") as raised:
                sum_ones(group)
            assert time.monotonic() - start < 5 and time.process_time() - cpu < 0.3
            with pytest.raises(CollectiveError, match="make a new group, since this one had an earlier failure"):
                sum_ones(group)
        messages = [None] * 3
        dist.all_gather_object(messages, rank() != 1 and str(raised.value))
        who = "rank 1 did not arrive" if transport == "shm" else "a rank did not arrive, or can't be reached,"
        assert f"{who} within the group's timeout of 1 s" in str(messages)
        if rank() == 1:  # late as it is, it doesn't wait for ranks that have given up
            with pytest.raises(CollectiveError, match="exited or left the group"):
                for _ in range(2):
                    sum_ones(group)
    with new_group(transport):
        pass


@on_ranks(2, transport=TRANSPORTS)
def test_ctrl_c_ends_a_wait(transport):
    with new_group(transport) as group:
        if rank() == 0:
            previous, start = signal.signal(signal.SIGINT, signal.default_int_handler), time.monotonic()
            try:
                threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
                with pytest.raises(KeyboardInterrupt):
                    sum_ones(group)
            finally:
                signal.signal(signal.SIGINT, previous)
            with pytest.raises(CollectiveError, match="interrupted by KeyboardInterrupt"):
                sum_ones(group)
    assert rank() or time.monotonic() - start < 10  # with the group destroyed, which joins Gloo's threads


@on_ranks(2, transport=TRANSPORTS)
def test_a_destroyed_group_is_refused_even_while_it_is_held(transport):
    with new_group(transport) as group:
        tensor = ShardedTensor.from_partial(torch.ones(4, device="cpu"), group)
    with pytest.raises(CollectiveError, match=r"full_tensor .* its process group has been destroyed"):
        tensor.full_tensor()


def make_the_default_group_again(store):
    own, old = rank(), ShardedTensor.from_partial(torch.ones(2))
    old.full_tensor()
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=own, world_size=2)
    with pytest.raises(CollectiveError, match="destroyed"):
        old.full_tensor()
    return ShardedTensor.from_partial(torch.ones(2)).relu().tolist()


def test_the_default_group_can_be_made_again(tmp_path):
    with forked_pool(2) as pool:
        assert pool.run(make_the_default_group_again, str(tmp_path / "store")) == [[2, 2]] * 2


def count(group, start, steps=300):
    size = dist.get_world_size(group)
    for step in range(start, start + steps):
        assert group_of(group).reduce(torch.full((5,), step, device="cpu"), "count").eq(size * step).all()


@on_ranks(3)
def test_threads_with_a_group_each_dont_meet():
    """Each rank starts them in another order, and so sets the groups up in another."""
    with new_group() as first, new_group() as second, new_group("gloo") as third, ThreadPoolExecutor(3) as threads:
        work = [(first, 0), (second, 1000), (third, 2000, 30)]
        jobs = []
        for each in work[rank() :] + work[: rank()]:
            jobs.append(threads.submit(count, *each))
            time.sleep(0.05)
        for job in jobs:
            job.result()


@on_ranks(2, transport=TRANSPORTS)
def test_two_threads_in_one_group_are_refused(transport):
    with new_group(transport) as group, ThreadPoolExecutor(1) as threads:
        if rank() == 0:
            first = threads.submit(sum_ones, group)
            wait_until(group_of(group).connection._lock.locked)
            with pytest.raises(CollectiveError, match="two threads used one process group at once"):
                sum_ones(group)
        dist.barrier()
        with pytest.raises(CollectiveError, match="left the group" if rank() else "two threads"):
            first.result() if rank() == 0 else [sum_ones(group), sum_ones(group)]


def test_two_jobs_on_one_host_dont_meet():
    with forked_pool(2) as one, forked_pool(2) as other, ThreadPoolExecutor(2) as threads:
        for job in [threads.submit(one.run, count, None, 0), threads.submit(other.run, count, None, 1000)]:
            job.result()


def listening_addresses():
    sum_ones(None)
    sockets = set()
    for file in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            sockets.add(os.readlink(file))
    tables = [path for path in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if path.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


@on_ranks(2)
def test_ranks_listen_on_loopback_only():
    found = listening_addresses()
    assert found and found <= {"0100007F", "00000000000000000000000001000000"}
