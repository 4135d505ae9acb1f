import itertools

import torch
import torch.nn.functional as F

from tests.oracle import assert_matches, assert_same_layout, communicates, layouts, pending, refused, shard, world
from tests.ranks import on_ranks

OPS = [torch.softmax, torch.log_softmax]


@on_ranks(name=["softmax", "log_softmax"])
def test_any_dim_keeps_the_layout(name):
    values = torch.randn(5, 2, 7) * 3
    for tensor, dim in itertools.product(layouts(values), range(-3, 3)):
        for space in torch, F, torch.Tensor, torch.special:
            with communicates(*["all_gather"] * (dim % 3 == tensor.sharding_spec().dim)):
                result = getattr(space, name)(tensor, dim=dim)
            assert_matches(result, getattr(values, name)(dim))
            assert_same_layout(result, tensor)


@on_ranks(2, 3, 4)
def test_only_row_statistics_travel():
    for op in OPS:
        with communicates("all_gather") as traced:
            op(shard(torch.randn(6, 1000), 1), 1)
        assert traced.events[0].bytes == 6 * 2 * 4 * (world() - 1)


@on_ranks()
def test_extreme_values():
    values = torch.randn(7, 6)
    values[0, :4] = values[1] = -torch.inf
    values[2] += 1e4
    values[3, 5], values[4, 0], values[5] = torch.inf, torch.nan, torch.finfo().min
    for tensor, op in itertools.product(layouts(values, [1]), OPS):
        assert_matches(op(tensor, 1), op(values, 1))


@on_ranks()
def test_dtypes_and_unusual_inputs():
    values, (owed, value) = torch.randn(3, 70), pending(3, 4)
    for op in OPS:
        for dtype in torch.bfloat16, torch.float16, torch.float64:
            assert_matches(op(shard(values.to(dtype), 1), 1), op(values.to(dtype).double(), 1).to(dtype))
            assert_matches(
                op(shard(values.to(dtype), 1), 1, dtype=torch.float32), op(values.to(dtype), 1, torch.float32)
            )
        assert_matches(op(shard(values, 1).t(), 0), op(values.t(), 0))
        assert_matches(op(shard(values[:, :0], 1), 1), op(values[:, :0], 1))
        assert_matches(op(owed, 1), op(value, 1))
        with refused(IndexError, "out of range"):
            op(shard(values, 1), 2)
        with refused(RuntimeError):
            op(shard(values.long(), 1), 1)
