import torch

from sharded import ShardedTensor
from tests.oracle import (
    assert_as_in_torch,
    assert_exact,
    communicates,
    even,
    layouts,
    rank,
    receives_at_most,
    refused,
    shard,
    whole,
    without_fallback,
)
from tests.ranks import PURE_TORCH, on_ranks

ALL = slice(None)


def subscripts():
    rows, columns, mask = torch.tensor([4, 0, -2]), torch.tensor([[1], [0]]), torch.rand(5, 4, 3) > 0.5
    return [
        *(2, -1, (ALL, 3), (1, 2, 0), slice(1, None, 2), (..., None, 1), (slice(3, 1), 0), torch.tensor(3)),
        *(rows, [3, 1], (ALL, columns), (rows, columns), (rows, ALL, columns), (1, ALL, columns), (None, ..., columns)),
        *(mask, mask[:, 0, 0], (ALL, mask[0]), (rows[:0], 1)),
    ]


@on_ranks()
def test_reading():
    values = torch.randn(5, 4, 3)
    values[4, 1] = torch.tensor([torch.nan, -0.0, torch.inf])
    for subscript in subscripts():
        assert_as_in_torch(lambda x, at=subscript: (x[at], x[at].signbit()), values, rtol=0, atol=0)


@on_ranks()
def test_writing():
    values = torch.randn(5, 4, 3)
    for subscript in subscripts():
        new = torch.randn(values[subscript].shape)

        def assign(x, at=subscript, new=new):
            x[at] = 7
            after_a_scalar = x.clone()
            x[at] = shard(new, -1) if new.ndim and type(x) is not torch.Tensor else new
            x[at] += 1
            return after_a_scalar

        assert_as_in_torch(assign, values, rtol=0, atol=0)


@on_ranks()
def test_index_ops():
    values, rows = torch.randn(5, 4), torch.tensor([4, 0, 2])
    index, source = torch.rand(5, 4).argsort(0)[:3], torch.randn(3, 4)
    for op in (
        lambda x: x.index_select(0, rows),
        lambda x: x.gather(0, index),
        lambda x: x.gather(dim=0, index=index[:, :3]),
        lambda x: x.take_along_dim(index[:, :1], 0),
        lambda x: x.scatter(0, index, source),
        lambda x: x.scatter_(0, index[:, :2], 3.0),
        lambda x: x.scatter_add_(0, index // 2, source),
        lambda x: x.scatter_reduce(0, index // 2, source, "amax", include_self=False),
        lambda x: x.index_copy_(0, rows, source),
        lambda x: x.index_add(0, rows // 3, source, alpha=2),
        lambda x: x.index_fill_(1, torch.tensor([-1]), 2),
        lambda x: x.index_put_((rows // 3,), source, accumulate=True),
        lambda x: torch.where(x > 0, x, source[0]),
    ):
        assert_as_in_torch(op, values)
    for tensor in layouts(values):
        for split_index in layouts(index):
            with without_fallback():
                assert_exact(tensor.gather(0, split_index), values.gather(0, index))
                assert_exact(tensor.scatter(0, split_index, shard(source, 1)), values.scatter(0, index, source))


@on_ranks()
def test_joining():
    a, b = torch.randn(5, 2), torch.randn(5, 2).double()
    for other in b, *layouts(b):
        for dim in 0, -1:
            for op in torch.cat, torch.stack:
                for tensor in layouts(a):
                    with without_fallback():
                        assert_exact(op([tensor, other, tensor], dim), op([a, b, a], dim))
    with communicates():
        cache = torch.cat([torch.tensor([]), shard(a, 1), shard(a, 1)], -2)
    assert_exact(cache, torch.cat([a, a]))


@on_ranks(2, 3, 4)
def test_only_what_is_used_moves():
    tensor = shard(torch.randn(4, 3000), 1)
    with communicates():
        last = tensor[:, -1]
        tensor[:, 4] += 1
        tensor[1, 7] = 2
        tensor[tensor > 2] = 2
        tensor[[0, 2]].expand(5, 2, 3000)
        tensor.index_copy_(1, torch.tensor([0, 2999]), torch.ones(4, 2))
    with receives_at_most(4 * 4):
        last.full_tensor()
    with receives_at_most(4):
        assert tensor[1, 7].item() == 2
    with receives_at_most(2 * 4 * 2 * 4):
        tensor[:, [5, 2000]]


@on_ranks()
def test_bad_indices_raise_on_every_rank():
    values = torch.randn(4, 2)
    for tensor in layouts(values):
        for op in lambda x: x[4], lambda x: x[0, 0, 0], lambda x: x[torch.ones(3, dtype=torch.bool)]:
            with refused(IndexError):
                op(tensor)
        if tensor.is_cpu:  # on a GPU these are device-side asserts, as in torch
            for op in (
                lambda x: x[[0, 4]],
                lambda x: x.__setitem__([-5], 0),
                lambda x: x.index_select(0, torch.tensor([-1])),
                lambda x: x.scatter_(0, torch.tensor([[0, 4]]), 1),
            ):
                with refused(IndexError, "out of bounds"):
                    op(tensor)
        assert_exact(tensor, values)
    if values.is_cpu:
        with refused(RuntimeError, "out of bounds"):
            shard(values, 0).gather(1, shard(torch.tensor([[0], [0], [0], [2]]), 0))


@on_ranks(3, PURE_TORCH, dtype=[torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e8m0fnu, torch.uint16])
def test_a_table_of_a_dtype_without_arithmetic(dtype):
    values, ids = (torch.rand(7, 4) * 9).to(dtype), torch.tensor([[6, 0], [3, 3]])
    look_ups = [lambda x: x[ids], lambda x: x[ids, ids % 4], lambda x: x.index_select(0, ids[0])]
    for look_up in *look_ups, lambda x: x[torch.arange(7) % 2 == 0], lambda x: torch.nn.functional.embedding(ids, x):
        for table in layouts(values):
            found = whole(look_up(table))
            assert found.dtype is dtype and found.tolist() == look_up(values).tolist()


@on_ranks(3)
def test_each_rank_looks_up_ids_of_its_own():
    """As docs/migrating.md advises."""
    table, ids = torch.randn(7, 4), torch.randint(7, (3, 5))
    joined = ShardedTensor.from_local(ids[rank(), None], even(0))
    assert_exact(torch.nn.functional.embedding(joined, shard(table, 0)), table[ids])
