import os
import time

import pytest
import torch
import torch.distributed as dist

from sharded import Pool, spawn


def scaled_rank(factor):
    return torch.tensor([dist.get_rank() * factor, dist.get_world_size()])


def fail_on(ranks, others_hang):
    if dist.get_rank() in ranks:
        raise KeyError("boom")
    time.sleep(600 * others_hang)


def test_spawn_returns_results_in_rank_order():
    assert [result.tolist() for result in spawn(scaled_rank, 2, 10)] == [[0, 2], [10, 2]]


def test_a_pool_lives_on_until_a_rank_is_stuck():
    with Pool(2) as pool:
        processes = pool.run(os.getpid)
        with pytest.raises(KeyError, match="boom") as raised:
            pool.run(fail_on, [1], False)
        assert "rank 1 raised" in str(raised.value.__cause__) and "in fail_on" in str(raised.value.__cause__)
        assert pool.run(os.getpid) == processes
        with pytest.raises(KeyError, match="boom"):
            pool.run(fail_on, [0], True)
        with pytest.raises(RuntimeError, match="closed"):
            pool.run(os.getpid)
    for process in processes:
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


@pytest.mark.parametrize("size", [0, -1, 1.5, "2"])
def test_the_world_size_is_checked(size):
    with pytest.raises(ValueError, match="world_size"):
        Pool(size)
