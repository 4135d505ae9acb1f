import itertools
import operator

import torch
import torch.nn.functional as F
from torch import nn

from sharded import ShardingError
from tests.oracle import assert_exact, assert_matches, communicates, layouts, pending, refused, shard, specs
from tests.ranks import on_ranks


def with_plain(values):
    return [values, *layouts(values)]


@on_ranks()
def test_batch_row_and_column_splits_are_local():
    a, b = torch.randn(5, 4, 3), torch.randn(5, 3, 2)
    cases = [(shard(a, spec), shard(b, spec)) for spec in specs(a.shape, 0)]
    cases += [(left, b) for left in layouts(a, [0, 1])] + [(a, right) for right in layouts(b, [0, 2])]
    for (left, right), op in itertools.product(cases, [torch.bmm, torch.Tensor.bmm, torch.matmul, operator.matmul]):
        with communicates():
            result = op(left, right)
            result.local_tensor()
        assert_matches(result, a @ b)


@on_ranks()
def test_a_split_contraction_is_a_pending_sum():
    a, b, bias = torch.randn(2, 3, 3), torch.randn(2, 3, 3), torch.randn(3)
    for spec in specs(a.shape, 2):
        with communicates():
            product = torch.bmm(shard(a, spec), shard(b, spec).mT)
            projected = F.linear(shard(a, spec), shard(b[:1], spec).squeeze(0), bias)
        for result, expected in (product, a @ b.mT), (projected, F.linear(a, b[0], bias)):
            with refused(ShardingError, "pending"):
                result.local_tensor()
            assert_matches(result, expected)


@on_ranks(
    shapes=[
        ((2, 3, 4), (2, 4, 5)),
        ((3, 4), (4, 2)),
        ((4,), (2, 4, 3)),
        ((3, 4), (4,)),
        ((4,), (4,)),
        ((2, 1, 3, 4), (2, 4, 1)),
    ]
)
def test_matmul_on_any_two_layouts(shapes):
    a, b = map(torch.randn, shapes)
    for left, right in itertools.product(with_plain(a), with_plain(b)):
        assert_matches(left @ right, a @ b)
    owed, value = pending(*shapes[0])
    assert_matches(owed @ shard(b, 0), value @ b)


@on_ranks()
def test_linear_on_any_layouts():
    x, weight, bias = torch.randn(2, 1, 4), torch.randn(5, 4), torch.randn(5)
    for left, right in itertools.product(with_plain(x), with_plain(weight)):
        for added, value in (
            (None, None),
            (bias, bias),
            (shard(bias, 0), bias),
            (bias[:1], bias[:1]),
            (bias[0], bias[0]),
        ):
            assert_matches(F.linear(left, right, bias=added), F.linear(x, weight, value))
    assert_matches(F.linear(shard(x, 2), weight[0]), F.linear(x, weight[0]))


@on_ranks()
def test_embedding_on_any_layouts():
    ids, table = torch.tensor([[0, 9, 4], [4, 3, 7]]), torch.randn(10, 2)
    table[5], table[3] = torch.inf, torch.nan
    for left, right in itertools.product(with_plain(ids), with_plain(table)):
        with communicates() if left is ids or right is table else torch.no_grad():
            result = F.embedding(left, right, padding_idx=0)
        assert_exact(result, table[ids])
    assert_exact(torch.embedding(shard(table, 0), ids.int()), table[ids])
    assert_exact(F.embedding(ids[0, 1], shard(table, 0)), table[9])
    assert_exact(nn.Embedding.from_pretrained(table)(shard(ids[:0], 1)), table[ids[:0]])


@on_ranks()
def test_bad_operands_raise_on_every_rank():
    a, table = shard(torch.randn(1, 4, 5), 0), torch.randn(10, 2)
    for op, error, message in [
        (lambda: torch.bmm(a, torch.randn(2, 5, 6)), ValueError, "batch sizes differ"),
        (lambda: torch.bmm(a, torch.randn(5, 6)), RuntimeError, "mat2 must have 3 dims"),
        (lambda: a @ torch.randn(4, 6), RuntimeError, "inner sizes differ"),
        (lambda: a @ torch.randn(5, 6).double(), RuntimeError, None),
        (lambda: a @ 2, TypeError, None),
        (lambda: F.linear(a, torch.randn(3, 5), torch.randn(2)), ValueError, "out_features sizes differ"),
        (lambda: F.embedding(torch.ones(2), shard(table, 0)), RuntimeError, "int32 or int64"),
    ]:
        with refused(error, message):
            op()
    if a.is_cpu:  # on a GPU this is a device-side assert, as in torch
        for ids in torch.tensor([1, 2, 99]), torch.tensor([-1, 2, 3]):
            for left, right in (ids, shard(table, 0)), (ids, shard(table, 1)), (shard(ids, 0), table):
                with refused(IndexError, "out of range"):
                    F.embedding(left, right)


@on_ranks(3)
def test_empty_shards_give_what_the_others_do():
    a, b = torch.randn(4, 4), torch.randn(4)
    for dtype in torch.float16, torch.bfloat16:
        with torch.autocast(a.device.type, dtype):
            assert_matches(shard(a, 0) @ a, a @ a)
    assert_matches(torch.addmv(b[0], vec=b, mat=shard(a, 1)), torch.addmv(b[0], a, b))
    a[0, 0] = torch.inf
    assert_matches(torch.einsum("ij,k->ij", a, shard(b.abs(), 0)), a * b.abs().sum())
