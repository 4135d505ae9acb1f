"""Choosing shared memory, and waiting in it. Each test makes Gloo groups of its own, which it may break."""

import gc
import os
import tempfile
import threading
import time
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sharded import CollectiveError, ShardedTensor, trace
from sharded.comm import segment
from tests.oracle import rank, world
from tests.ranks import on_ranks

pytestmark = pytest.mark.skipif(bool(segment.why_unavailable()), reason=segment.why_unavailable())


@contextmanager
def new_group(seconds=60):
    dist.barrier()
    group = dist.new_group(backend="gloo", timeout=timedelta(seconds=seconds))
    yield group
    dist.barrier()
    dist.destroy_process_group(group)


def sum_ones(group, size=4, dtype=torch.float32):
    """Returns the transport that it took."""
    with trace() as traced:
        total = ShardedTensor.from_partial(torch.ones(size, dtype=dtype, device="cpu"), group).full_tensor()
    assert total.eq(world()).all()
    return traced.events[0].transport


@on_ranks(3)
def test_it_is_used_and_leaves_no_file():
    with tempfile.TemporaryDirectory() as own, new_group() as group:
        folders = [own]
        dist.broadcast_object_list(folders)
        with mock.patch.object(segment, "FOLDER", Path(folders[0])):
            assert sum_ones(group) == "shm"
        assert not os.listdir(folders[0])


@on_ranks(3, unlucky=[0, 2])
def test_if_one_rank_cant_attach_all_use_gloo(unlucky):
    with tempfile.TemporaryDirectory() as elsewhere:
        for obstacle in (
            mock.patch.object(segment, "FOLDER", Path(elsewhere)),  # another host or container
            mock.patch.object(segment, "FOLDER", Path(elsewhere, "absent")),
            mock.patch.object(segment.mmap, "mmap", side_effect=OSError("no memory")),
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
            time.sleep(1.5)
            sum_ones(group)
            return
        waiter, start, ticks = threading.Thread(target=sum_ones, args=[group]), time.process_time(), 0
        waiter.start()
        while waiter.is_alive():
            ticks += 1
            time.sleep(0.01)
        assert ticks > 10 and time.process_time() - start < 0.5


@on_ranks(2)
def test_the_groups_timeout_is_honoured():
    with new_group(seconds=2) as group:
        sum_ones(group)
        if rank() == 0:
            with pytest.raises(CollectiveError, match="rank 1 did not arrive within the group's timeout of 2 s"):
                sum_ones(group)
            with pytest.raises(CollectiveError, match="earlier failure"):
                sum_ones(group)


@on_ranks(3)
def test_ranks_that_disagree_all_raise():
    with new_group() as group:
        with pytest.raises(CollectiveError, match=r"ranks disagree.*float32 \[5\]"):
            sum_ones(group, size=4 + (rank() == 1))
        with pytest.raises(CollectiveError, match=r"ranks disagree.*bfloat16"):
            sum_ones(group, dtype=torch.bfloat16 if rank() else torch.float16)
        assert sum_ones(group) == "shm"


@on_ranks(2)
def test_destroying_a_group_frees_its_memory():
    def mappings():
        gc.collect()
        return Path("/proc/self/maps").read_text().count(f"{segment.FOLDER}/sharded-")

    before = mappings()
    with new_group() as group:
        survivor = ShardedTensor.from_partial(torch.ones(4, device="cpu"), group)
        survivor.relu()
        assert mappings() == before + 1
    del group
    assert mappings() == before
    with pytest.raises(CollectiveError, match="destroyed"):
        survivor.full_tensor()
