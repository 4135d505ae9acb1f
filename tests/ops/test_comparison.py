import itertools

import torch

from tests.oracle import layouts, pending, refused, shard
from tests.ranks import on_ranks


@on_ranks()
def test_any_two_layouts_give_one_answer():
    values = torch.randn(5, 2)
    nudged = values.clone()
    nudged[-1, -1] += 0.01
    for left in layouts(values):
        for other, same in (values, True), (nudged, False):
            for right, op in itertools.product([other, *layouts(other)], [torch.equal, torch.allclose]):
                assert op(left, right) is same and op(right, left) is same
        assert left.allclose(nudged, atol=0.1) and not left.equal(nudged)


@on_ranks()
def test_shapes_nans_and_pending_sums():
    ones, nans = shard(torch.ones(3, 2), 0), shard(torch.tensor([1, 2, torch.nan]), 0)
    assert torch.allclose(ones, torch.ones(2)) and not torch.equal(ones, torch.ones(2))
    plain = nans.full_tensor()
    assert torch.equal(nans, nans) == torch.equal(plain, plain)  # on a GPU, torch finds any tensor equal to itself
    assert not torch.equal(nans, nans.clone())
    assert not torch.allclose(nans, nans) and torch.allclose(nans, nans, equal_nan=True)
    owed, value = pending(3, 2)
    assert torch.allclose(owed, shard(value, 1), atol=1e-6) and not torch.allclose(owed, value + 1)
    with refused(RuntimeError, "broadcast"):
        torch.allclose(ones, torch.ones(3))
    with refused(RuntimeError):
        torch.allclose(ones, shard(torch.ones(3, 2).double(), 1))
