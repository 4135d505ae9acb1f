import math
from functools import partial

import torch

from tests.oracle import (
    assert_as_in_torch,
    assert_matches,
    communicates,
    pending,
    receives_at_most,
    refused,
    shard,
    world,
)
from tests.ranks import on_ranks

NAMES = "sum nansum mean nanmean prod amax amin any all logsumexp var std var_mean std_mean max min argmax argmin"
REDUCTIONS = [getattr(torch, name) for name in NAMES.split()]
REDUCTIONS += [torch.count_nonzero, torch.aminmax, *(partial(torch.norm, p=p) for p in (0, 1, 2, 3, -1, math.inf))]


@on_ranks()
def test_on_uneven_and_empty_shards():
    values = torch.randn(5, 2, 3)
    for op in REDUCTIONS:
        assert_as_in_torch(partial(op, dim=0), values, [0, 1])
        assert_as_in_torch(partial(op, dim=-2), values, [1])
        if op is not torch.logsumexp:
            assert_as_in_torch(op, values, [2])
    assert_as_in_torch(lambda x: x.sum(axis=(0, 2), keepdims=True), values)
    assert_as_in_torch(lambda x: (x.var(False), x.std(0, False, True), x.var((0, 1), correction=2)), values)


@on_ranks()
def test_ties_nans_and_infinities():
    values = torch.randint(3, (7, 6)).float()
    values[2, 1] = values[5, 1] = values[6, 2] = math.nan
    values[:3, 3], values[:, 4], values[4, 5] = -math.inf, -math.inf, math.inf
    for op in (
        torch.max,
        torch.min,
        torch.argmax,
        torch.argmin,
        torch.amax,
        torch.logsumexp,
        torch.nanmean,
        torch.cumsum,
    ):
        assert_as_in_torch(partial(op, dim=0), values, [0])
    for part in values, values[:, [0, 3]], values[:, [0]].expand(7, 2):
        assert_as_in_torch(lambda x: (x.argmax(), x.t().argmin(), x.max()), part)
    if values.is_cpu:  # elsewhere torch leaves the order of ties open
        assert_as_in_torch(lambda x: x.topk(3, 0), values)
        assert_as_in_torch(lambda x: x.topk(4, sorted=False), torch.randn(9))
        assert_as_in_torch(lambda x: x.topk(2, 0, largest=False), values[:, :1])


@on_ranks(dtype=[torch.float16, torch.bfloat16])
def test_half_precision_accumulates_and_travels_in_fp32(dtype):
    cancelling = torch.tensor([60000.0, 60000, 1, 3, -60000, -60000, 5]).to(dtype)
    for op in torch.sum, torch.mean, torch.std, partial(torch.logsumexp, dim=0), lambda x: x.cumsum(0)[-1]:
        assert_matches(op(shard(cancelling, 0)), op(cancelling.double()).to(dtype))
    with communicates("all_reduce") as traced:
        shard(torch.ones(8, 60, dtype=dtype), 0).sum(0)
    assert all(event.bytes >= 60 * 4 for event in traced.events)


@on_ranks()
def test_result_dtypes():
    values = torch.randint(-9, 9, (5, 2))
    for dtype in torch.bool, torch.uint8, torch.int32, torch.complex64:
        assert_as_in_torch(
            lambda x: (x.sum(0), x.prod(0), x.any(0), x.cumsum(0), x.count_nonzero()), values.to(dtype), [0]
        )
    assert_as_in_torch(lambda x: (x.sum(0, dtype=torch.int8), x.mean(dtype=torch.float64), x.logsumexp(0)), values, [0])
    assert_as_in_torch(lambda x: (x.sum(dtype=torch.int64), x.cumsum(0, dtype=torch.int32)), values / 4, [0])
    assert_as_in_torch(lambda x: (x.var(0), x.norm(dim=0)), torch.randn(5, 2, dtype=torch.complex64), [0])
    with refused(RuntimeError):
        shard(values, 0).mean()
    with refused(IndexError):
        shard(values, 0).amax(2)


@on_ranks()
def test_variance_is_stable():
    values = torch.randn(600) + 1000
    assert_matches(shard(values, 0).var(), values.double().var().float(), rtol=1e-4, atol=0)


@on_ranks(2, 3, 4)
def test_only_statistics_and_candidates_travel():
    rows, peers = 4, world() - 1
    tensor = shard(torch.randn(rows, 3000), 1)
    for op in REDUCTIONS:
        with receives_at_most(rows * peers * 12):
            op(tensor, dim=1)
        with communicates():
            op(tensor, dim=0)
    with receives_at_most(rows * peers * 4):
        assert tensor.cumsum(1).metadata() == tensor.metadata()
    with receives_at_most(rows * peers * 12 * 6):
        tensor.topk(5)
    tensor[0] = 1
    with receives_at_most(rows * peers * 12 * 6 + 3000 * 4):  # one row of ties
        tensor.topk(5)
    owed, value = pending(rows, 30)
    with receives_at_most(rows * peers * 4):
        means = owed.mean(1)
    assert_matches(means, value.mean(1))


@on_ranks()
def test_ops_along_a_dim():
    for op in (
        lambda x: x.cumsum(0),
        lambda x: x.cumsum_(-1),
        lambda x: x.cumprod_(0),
        lambda x: x.sort(dim=0, descending=True),
        lambda x: x.topk(4, 0),
        lambda x: x.topk(5, 0, False),
        lambda x: x.topk(0),
        lambda x: x.kthvalue(2),
        lambda x: x.median(0),
        lambda x: x.flip(1).roll(1, 0),
        lambda x: x.tril_(-1).triu(-3),
        lambda x: torch.nn.functional.pad(x, (1, 2), "reflect"),
        lambda x: x.repeat(2, 1, 3),
    ):
        assert_as_in_torch(op, torch.randn(5, 3))
