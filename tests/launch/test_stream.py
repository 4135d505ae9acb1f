"""`Pool.stream`."""

import gc
import itertools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import pytest
import torch
import torch.distributed as dist

import sharded
from sharded import CollectiveError
from sharded.comm import group_of
from tests.comm.groups import TRANSPORTS, sum_ones
from tests.forked import forked_pool, wait_until
from tests.ranks import GLOO, pool_of

kept = {}
stops = []  # on each rank: how many items each of its generators had made when it ended


@pytest.fixture(scope="module")
def shared_pool():
    with forked_pool(3) as started:
        yield started


@pytest.fixture
def pool(shared_pool):
    """Every test leaves it usable."""
    shared_pool.run(take_stops)
    yield shared_pool
    assert shared_pool.run(sum_ones, None) == [TRANSPORTS[0]] * 3


def take_stops():
    taken, stops[:] = stops[:], []
    return taken


def numbers(length=10**9, lag=None, fails_on=(), seconds=0):
    """With a `lag`, nothing but the pool keeps the ranks in step."""
    made = 0
    try:
        while made < length:
            sum_ones(None) if lag is None else time.sleep(lag * dist.get_rank())
            if made == 2 and dist.get_rank() in fails_on:
                raise KeyError("boom")
            time.sleep(seconds * made)
            made += 1
            yield made if dist.get_rank() == 0 else threading.Lock()  # which can't be pickled
    finally:
        dist.barrier()
        stops.append(made)


def test_it_yields_the_items_of_rank_0(pool):
    assert list(pool.stream(numbers, 4)) == [1, 2, 3, 4]
    assert list(pool.stream(numbers, 0)) == []
    assert pool.run(take_stops) == [[4, 0]] * 3


def wait_for_the_caller(file):
    if dist.get_rank() == 0:
        yield "first"
    wait_until(file.exists)
    yield None


def test_an_item_does_not_wait_for_the_other_ranks(pool, tmp_path):
    items = pool.stream(wait_for_the_caller, tmp_path / "seen")
    assert next(items) == "first"
    (tmp_path / "seen").touch()
    assert list(items) == [None]


@pytest.mark.parametrize("lag", [None, 0.02])
@pytest.mark.parametrize("ending", ["close", "break", "garbage", KeyError, KeyboardInterrupt])
def test_all_ranks_stop_at_the_same_item(pool, ending, lag):
    if ending in ("close", "garbage"):
        items = pool.stream(numbers, 100, lag)
        assert list(itertools.islice(items, 3)) == [1, 2, 3]
        if ending == "close":
            items.close()
        cycle = [items]
        cycle.append(cycle)
        del items, cycle
    elif ending == "break":
        for number in pool.stream(numbers, 100, lag):
            if number == 3:
                break
    else:
        with pytest.raises(ending):
            for number in pool.stream(numbers, 100, lag):
                if number == 3:
                    raise ending
    assert pool.run(take_stops) == [[3]] * 3


def test_ctrl_c_while_an_item_is_made_only_cancels(pool):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        items = pool.stream(numbers, 100, None, (), 0.5)
        next(items)
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            next(items)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert pool.run(take_stops) == [[2]] * 3


@pytest.mark.parametrize("method", ["send_bytes", "recv_bytes"])
def test_ctrl_c_at_any_message_leaves_the_pool_usable(pool, method, monkeypatch):
    transfer, previous = getattr(Connection, method), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for moment in range(12):
            count = itertools.count()

            def transfer_and_press(*args, moment=moment, count=count):
                result = transfer(*args)
                if next(count) == moment:
                    signal.raise_signal(signal.SIGINT)
                return result

            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(Connection, method, transfer_and_press)
                list(pool.stream(numbers, 3))
            first, *others = pool.run(take_stops)
            assert others == [first, first] and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)


def threads_and_files():
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_200_cancelled_requests_in_a_row(pool):
    pool.run(sum_ones, None)
    gc.collect()  # earlier tests' garbage may hold files
    before = [threads_and_files(), *pool.run(threads_and_files)]
    lengths = [request % 5 for request in range(200)]
    for length in lengths:
        items = pool.stream(numbers)
        assert list(itertools.islice(items, length)) == list(range(1, length + 1))
        items.close()
    assert pool.run(take_stops) == [[length for length in lengths if length]] * 3
    assert [threads_and_files(), *pool.run(threads_and_files)] == before


def load_a_model(ids):
    """Returns what the plain model generates."""
    from tests.models.models import tiny, with_twin

    kept["model"], plain = with_twin(tiny())
    return plain.generate(ids, max_new_tokens=4)[0, ids.shape[1] :].tolist()


def tokens(ids, all_yield):
    for token in sharded.stream(kept["model"], ids, max_new_tokens=50):
        if all_yield or dist.get_rank() == 0:
            yield token.item()


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, GLOO])
def test_cancelled_generations_leave_the_pool_usable(world):
    started, ids = pool_of(world, "cpu"), torch.tensor([[5, 6]])
    expected = started.run(load_a_model, ids)[0]
    for length, all_yield in itertools.product([0, 1, 4], [True, False]):
        assert list(itertools.islice(started.stream(tokens, ids, all_yield), length)) == expected[:length]


def only_rank_0_yields(length):
    try:
        for number in range(length):
            sum_ones(None)
            if dist.get_rank() == 0:
                yield number
    finally:
        dist.barrier()
        stops.append("stopped")


def test_ranks_need_not_yield(pool):
    assert list(pool.stream(only_rank_0_yields, 50)) == list(range(50))


@pytest.mark.slow
@pytest.mark.skipif("shm" not in TRANSPORTS, reason="there is no shared memory")
def test_a_rank_that_does_not_yield_stops_at_its_next_collective(pool):
    for _ in pool.stream(only_rank_0_yields, 10**9):
        break
    assert pool.run(take_stops) == [["stopped"]] * 3


def from_a_helper_thread(ranks_that_yield):
    """The thread makes an item when asked, and the ranks' threads vote on whether to go on."""
    with ThreadPoolExecutor(1) as helper:

        def vote(to_stop):
            return any(helper.submit(group_of(None).all_gather_json, to_stop).result())

        made = 0
        try:
            while not vote(False):
                made += 1
                if dist.get_rank() in ranks_that_yield:
                    yield made
        except GeneratorExit:
            vote(True)
        stops.append(made)


@pytest.mark.parametrize("ranks_that_yield", [[0], [0, 1, 2]], ids=str)
def test_a_helper_thread_may_run_the_collectives(pool, ranks_that_yield):
    assert list(itertools.islice(pool.stream(from_a_helper_thread, ranks_that_yield), 3)) == [1, 2, 3]
    assert pool.run(take_stops) == [[3]] * 3


def others_yield_more():
    for number in range(20):
        sum_ones(None)
        if dist.get_rank() or number % 5 == 0:
            yield number


@pytest.mark.slow
def test_ranks_may_yield_more_often_than_rank_0(pool):
    assert list(pool.stream(others_yield_more)) == [0, 5, 10, 15]


def test_bad_arguments_raise_at_the_call(pool):
    with pytest.raises(TypeError, match="fn must be a function"):
        pool.stream("numbers")
    with pytest.raises(ValueError, match="can't be sent to the ranks"):
        pool.stream(numbers, threading.Lock())
    with pytest.raises(TypeError, match="fn must be a generator function, but it returned int"):
        pool.stream(os.getpid)
    with pytest.raises(TypeError, match="missing 1 required positional argument"):
        pool.stream(only_rank_0_yields)


def test_this_thread_is_refused_and_another_waits(pool):
    items = pool.stream(numbers)
    next(items)
    for call in pool.run, pool.stream:
        with pytest.raises(RuntimeError, match="this thread has a stream open"):
            call(numbers)
    with ThreadPoolExecutor(1) as threads:
        other = threads.submit(pool.run, take_stops)
        time.sleep(0.1)
        assert next(items) == 2 and not other.done()
        items.close()
        assert other.result(30) == [[2]] * 3


def test_a_thread_does_not_wait_for_ever_for_an_unread_stream(pool, monkeypatch):
    monkeypatch.setattr("sharded.launch.pool._UNREAD_SECONDS", 0.1)
    items = pool.stream(numbers, 2)
    with ThreadPoolExecutor(1) as threads, pytest.raises(RuntimeError, match="another thread has a stream open"):
        threads.submit(pool.run, take_stops).result(30)
    assert list(items) == [1, 2]


def fail_on_rank_1_alone():
    yield 1
    if dist.get_rank() == 1:
        raise KeyError("boom")
    yield 2


def fail_when_closed():
    try:
        yield 1
    finally:
        raise KeyError("boom")


def yield_a_lock():
    try:
        yield threading.Lock()
    finally:
        dist.barrier()


def test_errors_come_as_from_run(pool):
    items = pool.stream(numbers, 5, None, [0, 1, 2])
    assert [next(items), next(items)] == [1, 2]
    with pytest.raises(KeyError, match="boom") as raised:
        next(items)
    assert "in numbers" in str(raised.value.__cause__)
    with pytest.raises(KeyError, match="boom") as raised:
        list(pool.stream(fail_on_rank_1_alone))
    assert "rank 1 raised" in str(raised.value.__cause__)
    items = pool.stream(fail_when_closed)
    next(items)
    with pytest.raises(KeyError, match="boom"):
        items.close()
    with pytest.raises(TypeError, match="cannot pickle"):
        next(pool.stream(yield_a_lock))


def exit_on_rank_1():
    yield 1
    if dist.get_rank() == 1:
        os._exit(3)
    yield sum_ones(None)


def test_a_death_ends_the_stream_and_the_pool():
    with forked_pool(2) as pool:
        with pytest.raises(CollectiveError, match="rank 1 exited with code 3"):
            list(pool.stream(exit_on_rank_1))
        with pytest.raises(RuntimeError, match="closed, because rank 1 exited"):
            pool.stream(numbers)


def leave_a_mark(folder):
    try:
        yield from itertools.count()
    finally:
        dist.barrier()
        (folder / str(dist.get_rank())).touch()


def test_closing_the_pool_closes_its_stream(tmp_path):
    with forked_pool(2) as pool:
        items = pool.stream(leave_a_mark, tmp_path)
        next(items)
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]
    with pytest.raises(RuntimeError, match="this pool is closed"):
        next(items)


def test_a_reader_is_told_that_another_thread_has_closed_the_pool():
    with forked_pool(2) as pool, ThreadPoolExecutor() as threads:
        items = pool.stream(itertools.count)
        next(items)
        reader = threads.submit(list, items)
        pool.close()
        with pytest.raises(RuntimeError, match="closed"):
            reader.result(30)
