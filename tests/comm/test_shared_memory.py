"""Choosing shared memory, and waiting in it. Each test makes Gloo groups of its own, which it may break."""

import gc
import os
import re
import shutil
import subprocess
import tempfile
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sharded import CollectiveError, ShardedTensor
from sharded.comm import group_of
from sharded.comm.intent import to_gather_json
from sharded.comm.transports import shared_file
from tests.comm.groups import new_group, sum_ones
from tests.oracle import rank
from tests.ranks import on_ranks, pool_of

pytestmark = pytest.mark.skipif(bool(shared_file.why_unavailable()), reason=shared_file.why_unavailable())


@on_ranks(3)
def test_it_is_used_and_leaves_no_file():
    with tempfile.TemporaryDirectory() as own, new_group() as group:
        folders = [own]
        dist.broadcast_object_list(folders)
        with mock.patch.object(shared_file, "FOLDER", Path(folders[0])):
            assert sum_ones(group) == "shm"
        assert not os.listdir(folders[0])


@on_ranks(3, unlucky=[0, 2])
def test_if_one_rank_cant_attach_all_use_gloo(unlucky):
    with tempfile.TemporaryDirectory() as elsewhere:
        for obstacle in (
            mock.patch.object(shared_file, "FOLDER", Path(elsewhere)),  # another host or container
            mock.patch.object(shared_file, "FOLDER", Path(elsewhere, "absent")),
            mock.patch.object(shared_file.mmap, "mmap", side_effect=OSError("no memory")),
            mock.patch.dict(os.environ, SHARDED_TRANSPORT="torch"),
        ):
            with new_group() as group, obstacle if rank() == unlucky else nullcontext():
                assert sum_ones(group) == "gloo"
        assert not os.listdir(elsewhere)


@on_ranks(2)
def test_a_waiting_rank_sleeps_and_releases_the_gil():
    with new_group() as group:
        sum_ones(group)
        if rank() == 1:
            time.sleep(1)
            sum_ones(group)
            return
        waiter, start, ticks = threading.Thread(target=sum_ones, args=[group]), time.process_time(), 0
        waiter.start()
        while waiter.is_alive():
            ticks += 1
            time.sleep(0.01)
        assert ticks > 10 and time.process_time() - start < 0.3


@pytest.fixture
def small_tmpfs(tmp_path):
    """A real one of 3 MiB, in a mount namespace of its own."""
    script = 'mount -t tmpfs -o size=3m none "$0" && echo mounted && exec cat'
    if not shutil.which("unshare"):
        pytest.skip("there is no unshare")
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user can't make a mount namespace")
        yield Path(f"/proc/{holder.pid}/root{tmp_path}")


def sum_in(folder):
    with new_group() as group, mock.patch.object(shared_file, "FOLDER", folder):
        return sum_ones(group, size=1 << 20)


def test_too_little_room_means_gloo(small_tmpfs):
    assert pool_of(2).run(sum_in, small_tmpfs) == ["gloo"] * 2 and not os.listdir(small_tmpfs)
    with pytest.raises(OSError, match="No space"):
        (small_tmpfs / "filler").write_bytes(bytes(4 << 20))
    assert pool_of(2).run(sum_in, small_tmpfs) == ["gloo"] * 2 and os.listdir(small_tmpfs) == ["filler"]


@on_ranks(2)
def test_the_file_is_private():
    names = set()
    for _ in range(2):
        with new_group("shm") as group:
            file = group_of(group).connection.host.shared_file._file
            assert (os.fstat(file).st_mode & 0o777, os.fstat(file).st_nlink) == (0o600, 0)
            names.add(re.search(r"-([0-9a-f]{32}) ", os.readlink(f"/proc/self/fd/{file}"))[1])
    assert len(names) == 2


@on_ranks(2)
def test_a_corrupt_message_is_refused():
    for garbage in b"\xff\xff\xff\xff", b"\x02\0\0\0{]":
        with new_group("shm") as process_group:
            group = group_of(process_group)
            if rank() == 1:
                group.connection.host.gather_bytes(to_gather_json("share"), garbage.ljust(256, b"\0"))
            else:
                with pytest.raises(CollectiveError, match=r"rank 1 sent a.* corrupt"):
                    group.all_gather_json(None)


@on_ranks(2)
def test_destroying_a_group_frees_its_memory():
    def mappings():
        gc.collect()
        return Path("/proc/self/maps").read_text().count(f"{shared_file.FOLDER}/sharded-")

    before = mappings()
    with new_group() as group:
        survivor = ShardedTensor.from_partial(torch.ones(4, device="cpu"), group)
        survivor.relu()
        assert mappings() == before + 1
    del group
    assert mappings() == before
    with pytest.raises(CollectiveError, match="destroyed"):
        survivor.full_tensor()
