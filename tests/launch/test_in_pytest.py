"""A test may hand the ranks a closure, and fail or skip there."""

import pytest
import torch.distributed as dist

from tests.commands import python
from tests.forked import forked_pool


@pytest.fixture(scope="module")
def pool():
    with forked_pool(2) as started:
        yield started


def test_a_closure_runs(pool):
    factor = 10

    def scaled(offset):
        yield factor * dist.get_rank() + offset

    assert pool.run(lambda: next(scaled(1))) == [1, 11]
    assert list(pool.stream(scaled, 2)) == [2]


def check_rank(expected):
    assert dist.get_rank() == expected


def test_a_failed_assert_shows_its_values(pool):
    def check_in_a_closure(expected):
        assert dist.get_rank() == expected

    for check in check_rank, check_in_a_closure:
        with pytest.raises(AssertionError, match=r"assert 1 == 0\n \+  where 1 = "):
            pool.run(check, 0)


@pytest.mark.parametrize("name", ["skip", "xfail", "fail"])
def test_an_outcome_reaches_the_test(pool, name):
    outcome = getattr(pytest, name)
    with pytest.raises(outcome.Exception, match="no GPU here") as raised:
        pool.run(lambda: getattr(pytest, name)("no GPU here"))
    assert raised.type is outcome.Exception


def test_one_ranks_skip_doesnt_hide_anothers_failure(pool):
    with pytest.raises((ZeroDivisionError, pytest.skip.Exception)) as raised:
        pool.run(lambda: 1 / 0 if dist.get_rank() else pytest.skip("not for rank 0"))
    assert raised.type is ZeroDivisionError


SCRIPT = """
import sharded

class Box:
    size = 2

def load():
    global model
    model = [Box()]

def count():
    return len(model)

if __name__ == "__main__":
    model, extra = "the parent's", 40

    def guarded(box):
        return type(box) is Box, extra + box.size

    with sharded.Pool(1, device="cpu") as pool:
        pool.run(load)
        pool.run(lambda: model.append(Box()))
        print(pool.run(count), pool.run(guarded, Box()), type(pool.run(lambda: model[1])[0]) is Box)
        extra = 0
        print(pool.run(guarded, Box()))
"""


@pytest.mark.slow
def test_closures_in_a_script_share_its_globals_and_classes(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = python(tmp_path / "script.py")
    assert result.stdout == "[2] [(True, 42)] True\n[(True, 2)]\n", result.stderr
