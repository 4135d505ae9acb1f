"""A rank waits for one that has already returned from the call. A slow rank must not be taken for such a one."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from tqdm import tqdm

import sharded
from sharded import CollectiveError, compat
from tests import strict_nccl
from tests.comm.groups import TRANSPORTS, connect, sum_ones
from tests.forked import forked_pool
from tests.launch.test_hosts import pose_as_nccl
from tests.ranks import pool_of

needs_shm = pytest.mark.skipif("shm" not in TRANSPORTS, reason="there is no shared memory")
RETURNED = "rank 1 has already returned from the call, but rank 0 waits for it"
SLOW = 0.4  # many times as long as the parent takes to find a rank that waits in vain, once `look_often` is used
kept = {}


@pytest.fixture
def look_often(monkeypatch):
    monkeypatch.setattr("sharded.launch.calls._LOOK_SECONDS", 0.05)
    monkeypatch.setattr("sharded.launch.lookout._MESSAGE_SECONDS", 0.3)
    monkeypatch.setattr("sharded.launch.pool._GRACE_SECONDS", 1)


@contextmanager
def raises_in_seconds(kind=CollectiveError, match=RETURNED):
    start = time.monotonic()
    with pytest.raises(kind, match=match) as raised:
        yield raised
    assert time.monotonic() - start < 8


def on_rank_0(function, *args):
    if dist.get_rank() == 0:
        function(*args)


def save(folder, ranks):
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    model = sharded.parallelize(transformers.LlamaForCausalLM(config))
    if dist.get_rank() in ranks:
        model.save_pretrained(folder)


@pytest.mark.slow
@needs_shm
def test_saving_on_rank_0_alone(tmp_path):
    pool = pool_of(2, "cpu")
    pool.run(save, tmp_path, [])
    with raises_in_seconds():
        pool.run(save, tmp_path, [0])
    pool.run(save, tmp_path, [0, 1])
    assert (tmp_path / "model.safetensors").exists()


def catch_it():
    """Idle threads of libraries don't hide that a rank has returned."""
    kept["workers"] = ThreadPoolExecutor(1)
    kept["workers"].submit(list, tqdm(range(1), leave=False)).result()
    if dist.get_rank() != 1:
        with pytest.raises(CollectiveError) as raised:
            sum_ones(None)
        return str(raised.value)


def in_a_thread():
    with ThreadPoolExecutor(1) as threads:
        threads.submit(sum_ones, None).result()


def sum_in_a_subgroup(ranks):
    if "pair" not in kept:
        kept["pair"] = dist.new_group([1, 2])
    if dist.get_rank() in ranks:
        return sum_ones(kept["pair"])


def raise_on_rank_1():
    if dist.get_rank() == 1:
        raise KeyError("boom")
    sum_ones(None)


@pytest.mark.slow
@needs_shm
def test_over_shared_memory_the_ranks_raise_and_the_pool_lives_on(look_often):
    with forked_pool(3) as pool:
        pool.run(sum_ones, None)
        for message in pool.run(catch_it)[::2]:
            assert message.startswith("full_tensor (") and "rank 1 has already returned" in message
        assert pool.run(sum_ones, None) == ["shm"] * 3
        with raises_in_seconds(match="rank [12] has already returned"):
            pool.run(on_rank_0, in_a_thread)
        assert pool.run(sum_ones, None) == ["shm"] * 3
        pool.run(sum_in_a_subgroup, [1, 2])
        with raises_in_seconds(match="rank 2 has already returned from the call, but rank 1 waits"):
            pool.run(sum_in_a_subgroup, [1])
        assert pool.run(sum_in_a_subgroup, [1, 2]) == [None, "shm", "shm"]
        with raises_in_seconds(KeyError, "boom"):
            pool.run(raise_on_rank_1)
        assert pool.run(sum_ones, None) == ["shm"] * 3


def start_a_heartbeat():
    def beat():
        while True:
            time.sleep(0.1)

    threading.Thread(target=beat, daemon=True).start()


@pytest.mark.slow
@pytest.mark.parametrize("collective", [sum_ones, dist.barrier])
def test_an_unrelated_thread_only_delays_the_error(collective, look_often, monkeypatch):
    monkeypatch.setattr("sharded.launch.lookout._THREAD_SECONDS", 0.3)
    with forked_pool(2) as pool:
        pool.run(sum_ones, None)
        pool.run(start_a_heartbeat)
        with raises_in_seconds():
            pool.run(on_rank_0, collective, None)


def wait_in_vain(how):
    group, tensor = dist.new_group([0, 1]) if how == "subgroup" else None, torch.ones(1)
    if how == "gloo":
        connect(None, "gloo")
    if how == "strict nccl":
        strict_nccl.install()
    if how == "after messages" and dist.get_rank() != 0:  # they raise Gloo's own count on the rank that returns
        for _ in range(3):
            dist.send(tensor, 2) if dist.get_rank() == 1 else dist.recv(tensor, 1)
    if dist.get_rank() == 1 or (how in ("subgroup", "send", "recv") and dist.get_rank() == 2):
        return
    if how in ("first collective", "gloo", "strict nccl"):
        sum_ones(None)
    elif how in ("send", "recv"):
        getattr(dist, how)(tensor, 1)
    elif how == "new_group":
        dist.new_group()
    elif how == "barrier":
        dist.barrier()
    else:
        dist.all_reduce(tensor, group=group)


SLOW_TO_END = [pytest.param(how, marks=pytest.mark.slow) for how in ("strict nccl", "new_group")]


@pytest.mark.parametrize(
    "how", ["first collective", "gloo", "barrier", "subgroup", "after messages", "send", "recv", *SLOW_TO_END]
)
def test_over_torch_the_pool_closes_and_says_why(how, look_often):
    with forked_pool(3) as pool:
        with raises_in_seconds(match="rank 1 has already returned from the call, but rank [02] waits for it"):
            pool.run(wait_in_vain, how)
        with pytest.raises(RuntimeError, match="closed, because rank 1 has already returned"):
            pool.run(dist.get_rank)


def wait_for_the_gpu(how):
    pose_as_nccl("idle")
    progress = compat.collective_progress
    shown = "nccl" if how == "enqueued" else None
    compat.collective_progress = lambda backend: progress("gloo") if backend == shown else frozenset()
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1), async_op=how == "enqueued")
        time.sleep(60)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["enqueued", "connecting"])
def test_a_rank_that_waits_for_its_gpu(how, look_often):
    with forked_pool(2) as pool, raises_in_seconds(match=f"{RETURNED} in a collective on its GPU"):
        pool.run(wait_for_the_gpu, how)


def be_slow(how):
    rank, tensor = dist.get_rank(), torch.ones(1)
    if how == "alone":
        time.sleep(SLOW * (rank == 0))
    elif how == "in a subgroup":
        group = dist.new_group([0, 2])
        if rank != 1:
            for collective in sum_ones, sum_ones, dist.barrier:
                time.sleep(SLOW * (rank == 2))
                collective(group)
    elif how == "to send to a gather":
        # Rank 1 has done its part, but the messages have raised Gloo's count on the rank that waits.
        if rank != 1:
            dist.send(tensor, 2) if rank == 0 else dist.recv(tensor, 0)
        time.sleep(SLOW * (rank == 2))
        dist.gather(tensor, [torch.ones(1) for _ in range(3)] if rank == 0 else None, dst=0)
    elif how == "to send":
        time.sleep(SLOW * (rank == 2))
        if rank != 1:
            dist.send(tensor, 0) if rank == 2 else dist.recv(tensor)
    elif how == "in a thread":

        def work():
            for collective in sum_ones, dist.barrier:
                time.sleep(SLOW * (rank == 1))
                collective(None)

        threading.Thread(target=work, daemon=True).start() if rank == 1 else work()
    return rank


@pytest.mark.slow
def test_a_slow_rank_is_not_a_missing_one(look_often):
    with forked_pool(3) as pool:
        pool.run(sum_ones, None)
        for how in "alone", "in a subgroup", "to send to a gather", "to send", "in a thread":
            assert pool.run(be_slow, how) == [0, 1, 2]


def start_in_the_background(collective, ranks):
    if dist.get_rank() in ranks:
        threads = ThreadPoolExecutor(1)
        kept["job"] = threads.submit(lambda: (time.sleep(SLOW * dist.get_rank()), collective(None)))
        threads.shutdown(wait=False)


def finish_the_job():
    kept.pop("job").result()


@pytest.mark.slow
@pytest.mark.parametrize("collective", [sum_ones, dist.barrier])
def test_threads_that_outlive_their_call_are_left_alone(collective, look_often, monkeypatch):
    monkeypatch.setattr("sharded.launch.lookout._THREAD_SECONDS", 0)
    with forked_pool(2) as pool:
        pool.run(sum_ones, None)
        pool.run(start_in_the_background, collective, [0, 1])
        pool.run(on_rank_0, finish_the_job)
        pool.run(start_in_the_background, collective, [0])
        pool.run(on_rank_0, time.sleep, SLOW)  # meanwhile its thread waits for one that a later call starts
        pool.run(start_in_the_background, collective, [1])
        pool.run(finish_the_job)


def give_up_on_rank_1():
    group = kept["group"] = dist.new_group()
    if dist.get_rank() == 0:
        group.set_timeout(timedelta(seconds=0.1))
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()


def test_a_collective_that_has_failed_is_no_wait(look_often):
    with forked_pool(2) as pool:
        pool.run(give_up_on_rank_1)
        pool.run(on_rank_0, time.sleep, SLOW)
        assert pool.run(dist.get_rank) == [0, 1]


def start_a_sum(rank):
    if dist.get_rank() == rank:
        kept["sum"] = torch.ones(1)
        kept["work"] = dist.all_reduce(kept["sum"], async_op=True)
        time.sleep(SLOW)


def finish_the_sum():
    kept["work"].wait()
    return kept["sum"].item()


def test_an_asynchronous_collective_may_be_joined_in_a_later_call(look_often):
    with forked_pool(2) as pool:
        pool.run(start_a_sum, 0)
        pool.run(start_a_sum, 1)
        assert pool.run(finish_the_sum) == [2, 2]
