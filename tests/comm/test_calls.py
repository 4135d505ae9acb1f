"""A rank that raises inside a joint call makes the others raise."""

import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sharded import CollectiveError
from sharded.comm import failing, group_of, joint_call
from sharded.comm.transports.c10d import C10dTransport
from tests.comm.groups import TRANSPORTS, new_group, sum_ones
from tests.oracle import rank
from tests.ranks import PURE_TORCH, on_ranks


def impatient():
    return mock.patch.object(failing, "PATIENCE_SECONDS", 0.3)


@on_ranks(3, transport=TRANSPORTS, sums_left=[0, 2])
def test_the_others_quote_the_error(transport, sums_left):
    with new_group(transport) as group, impatient():
        expected = (KeyError, "my bug") if rank() == 1 else (CollectiveError, r"rank 1 raised KeyError \('my bug'\)")
        with pytest.raises(expected[0], match=expected[1]), joint_call(group_of(group), "a call"):
            sum_ones(group)
            with joint_call(group_of(group), "an inner call"):
                if rank() == 1:
                    raise KeyError("my bug")
                for _ in range(sums_left):
                    sum_ones(group)
        sum_ones(group)


@on_ranks(3, transport=TRANSPORTS)
def test_an_error_on_all_ranks_leaves_the_group_usable(transport):
    with new_group(transport) as group:
        for _ in range(2):
            with pytest.raises(ValueError, match=f"on {rank()}"), joint_call(group_of(group), "a call"):
                sum_ones(group)
                raise ValueError(f"on {rank()} \udcff" + "é" * 300)
        with pytest.raises(CollectiveError, match="disagree"), joint_call(group_of(group), "a call"):
            group_of(group).agree_on(f"op {rank()}", {})
        sum_ones(group)


@pytest.mark.skipif("shm" not in TRANSPORTS, reason="there is no shared memory")
@on_ranks(3)
def test_each_of_several_errors_in_a_row_is_passed_on():
    with new_group("shm") as group:
        for number in range(3):
            with pytest.raises((KeyError, CollectiveError), match=f"bug {number}"), joint_call(group_of(group), "call"):
                if rank() == 1:
                    raise KeyError(f"bug {number}")
        sum_ones(group)


@on_ranks(3, transport=TRANSPORTS)
def test_a_rank_raises_though_the_others_wait_elsewhere(transport):
    with new_group(transport) as group, impatient():
        with pytest.raises((KeyError, CollectiveError), match="my bug"), joint_call(group_of(group), "a call"):
            if rank() == 1:
                raise KeyError("my bug")
            dist.barrier()
        if rank() == 1:
            dist.barrier()


@pytest.mark.slow
@on_ranks(PURE_TORCH)
def test_a_rank_that_waits_for_its_gpu_is_woken():
    """The event stands for a wait for a kernel, which only NCCL's abort ends."""
    aborted = threading.Event()
    with new_group() as group, impatient(), mock.patch.object(C10dTransport, "abort_nccl", lambda _: aborted.set()):
        start = time.monotonic()
        with pytest.raises((KeyError, CollectiveError), match="my bug"), joint_call(group_of(group), "a call"):
            group_of(group).reduce(torch.ones(2), "an op")
            if rank() == 1:
                raise KeyError("my bug")
            aborted.wait(30)
        assert time.monotonic() - start < 30
