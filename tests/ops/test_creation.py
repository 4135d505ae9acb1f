"""New tensors, random ones, and values that reach Python."""

import torch
import torch.nn.functional as F
from torch import nn

import sharded
from sharded import ShardedTensor
from tests.oracle import (
    assert_as_in_torch,
    assert_exact,
    assert_same_layout,
    communicates,
    even,
    layouts,
    pending,
    refused,
    shard,
    specs,
    without_fallback,
)
from tests.ranks import on_ranks


def seeded(op, *args, **kwargs):
    """The result, and the next random number, which shows that the generator is left where it should be."""
    torch.manual_seed(5)
    return op(*args, **kwargs), torch.rand(1)


@on_ranks()
def test_factories():
    for spec in [*specs((7, 4), 0), *specs((7, 4), 1)]:
        for name in "zeros", "ones", "rand", "randn":
            with communicates():
                found, _ = seeded(getattr(sharded, name), spec, 7, 4, dtype=torch.float64)
            assert_exact(found, seeded(getattr(torch, name), 7, 4, dtype=torch.float64)[0])
        for value in 3, 2.5, True:
            assert_exact(sharded.full(spec, (7, 4), value), torch.full((7, 4), value))
        assert_same_layout(sharded.empty(spec, (7, 4)), shard(torch.empty(7, 4), spec))
    assert sharded.ones(even(0), 4, requires_grad=True).is_leaf
    with refused(ValueError, "out of range"):
        sharded.zeros(even(2), 7, 4)
    with refused(RuntimeError):
        sharded.rand(even(0), 1, dtype=torch.int64)


@on_ranks()
def test_like_and_new():
    values = torch.randn(7, 4)
    for tensor in *layouts(values), pending(7, 4)[0]:
        with communicates(), without_fallback():
            made = [torch.zeros_like(tensor), torch.full_like(tensor, 3, dtype=torch.int8), tensor.new_ones(2)]
            assert torch.ones_like(tensor, requires_grad=True).requires_grad
        for found, expected in zip(made, [torch.zeros(7, 4), torch.full((7, 4), 3).char(), torch.ones(2)], strict=True):
            assert_exact(found, expected)
    assert_same_layout(torch.empty_like(shard(values, 1)), shard(values, 1))


@on_ranks()
def test_random_ops_draw_what_one_process_does():
    for op in (
        torch.rand_like,
        lambda x: torch.randn_like(x.t()),
        lambda x: torch.randint_like(x, 9),
        lambda x: x.normal_(1, 2),
        lambda x: x[:, 1:3].uniform_(),
        lambda x: x[2, 1].exponential_(),
        lambda x: x.bernoulli(),
        lambda x: F.dropout(x.t(), 0.3),
        lambda x: F.dropout(x, 0.3, inplace=True),
    ):
        assert_as_in_torch(lambda x, op=op: seeded(op, x), torch.rand(7, 4), rtol=0, atol=0)
    with communicates():
        assert type(F.dropout(torch.rand_like(shard(torch.ones(7, 4), 0)))) is ShardedTensor


@on_ranks(
    name=[
        "xavier_uniform_",
        "xavier_normal_",
        "kaiming_uniform_",
        "kaiming_normal_",
        "trunc_normal_",
        "orthogonal_",
        "eye_",
        "zeros_",
    ]
)
def test_nn_init_uses_the_whole_shape(name):
    for tensor in layouts(torch.empty(7, 4)):
        parameter = nn.Parameter(tensor)
        with without_fallback():
            assert seeded(getattr(nn.init, name), parameter)[0] is parameter
        assert_exact(parameter.detach(), seeded(getattr(nn.init, name), torch.empty(7, 4))[0])


@on_ranks()
def test_values_reach_python_on_every_rank():
    values = torch.arange(6.0).view(3, 2)
    for tensor in layouts(values):
        with without_fallback():
            assert tensor.tolist() == tensor.cpu().numpy().tolist() == values.tolist()
            assert (tensor[2, 1].item(), float(tensor[1:2, 1]), int(tensor[2, 0]), bool(tensor[0, 0])) == (
                5,
                3,
                4,
                False,
            )
            assert not tensor.cpu().numpy().flags.writeable
        for op in bool, torch.Tensor.item:
            with refused(RuntimeError):
                op(tensor)
    owed, value = pending()
    assert abs(owed.item() - value.item()) < 1e-6
