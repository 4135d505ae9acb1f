import itertools

import pytest
import torch

from sharded import ShardedTensor, ShardingError, trace
from tests.oracle import (
    assert_exact,
    assert_matches,
    communicates,
    even,
    layouts,
    pending,
    refused,
    shard,
    specs,
)
from tests.ranks import on_ranks

VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: torch.transpose(x, dim0=1, dim1=0),
    lambda x: x.permute(2, 0, 1),
    lambda x: torch.permute(x, (-2, 0, 2)),
    lambda x: x.mT,
    lambda x: x.movedim(0, 2),
    lambda x: x.unsqueeze(1),
    lambda x: x.view(4, 1, 6, 5, 1).squeeze(),
    lambda x: x.view(torch.int32).view(torch.float32),
    lambda x: x.detach(),
    lambda x: x[2],
    lambda x: x[:, -1],
    lambda x: x[3, 4, 1],
    lambda x: x[3, 4, 1].view(1, 1)[0],
    lambda x: x[1:2, 4, 1].view(()),
    lambda x: x[None, 1::2, ..., None, 1:4],
    lambda x: x[:, 5:2],
    lambda x: x[::3, ::4, ::9],
    lambda x: x.narrow(1, 2, 3).unbind(1)[1],
    lambda x: x.tensor_split(4, 2)[3],
    lambda x: list(x)[3],
    lambda x: x.chunk(3)[1],
    lambda x: torch.chunk(x, 4, dim=-2)[2],
    lambda x: x.split(2, -1)[2],
    lambda x: x.split(split_size=4, dim=1)[0],
    lambda x: torch.split(x, [1, 0, 5], 1)[2],
    lambda x: torch.split(x, [1, 0, 3])[1],
]


@on_ranks()
def test_views_are_free_and_writes_go_both_ways():
    values = torch.randn(4, 6, 5)
    for view in VIEWS:
        for tensor in layouts(values):
            plain = values.clone()
            with communicates():
                found, expected = view(tensor), view(plain)
                for base, alias in (tensor, found), (plain, expected):
                    alias.mul_(2)
                    base.add_(1)
            assert type(found) is ShardedTensor and found.is_contiguous() == expected.is_contiguous()
            assert_exact(found, expected)
            assert_exact(tensor, plain)


@on_ranks()
def test_chunk_and_split_give_every_piece():
    values = torch.randn(7, 4)
    for tensor, dim in itertools.product(layouts(values), (0, 1, -1, -2)):
        for op in torch.chunk, torch.split, torch.Tensor.chunk, torch.Tensor.split:
            for found, expected in zip(op(tensor, 3, dim), op(values, 3, dim), strict=True):
                assert_exact(found, expected)


@on_ranks(1, 2, 4)
def test_the_split_follows_its_dim():
    values = torch.randn(16, 35, 26)
    for dim in 0, -3:
        with communicates():
            unfolded = shard(values, dim).view(4, 4, 35, 26)
            folded = unfolded.reshape(16, 35, 26)
        assert unfolded.metadata() == shard(values.view(4, 4, 35, 26), 0).metadata()
        assert folded.metadata() == shard(values, 0).metadata()
        assert_exact(unfolded, values.view(4, 4, 35, 26))


@on_ranks()
def test_uneven_flattening_is_free():
    values = torch.randn(10, 6)
    for tensor in layouts(values, [0]):
        with communicates():
            flat = tensor.view(-1)
            flat.view(10, 2, 3).add_(1)
        assert_exact(flat, values.view(-1) + 1)


@on_ranks()
def test_every_reshape_gives_torchs_values():
    shapes = [(24,), (4, 6), (6, 4), (2, 3, 4), (1, 24), (2, 1, 12), (3, 8, 1)]
    for group in shapes, [(1,), (1, 1), ()], [(0, 3), (3, 0), (0,), (2, 0, 5)]:
        for old, new in itertools.product(group, repeat=2):
            values = torch.randn(old)
            for tensor in layouts(values):
                found = tensor.view(new)
                assert type(found) is ShardedTensor
                assert_exact(found, values.view(new))
    values = torch.randn(4, 6)
    for tensor in layouts(values):
        assert_exact(torch.reshape(tensor.t(), shape=(3, -1)), values.t().reshape(3, -1))
        assert_exact(torch.ones(24).view_as(tensor), torch.ones(4, 6))


@on_ranks()
def test_a_write_lands_in_the_base_just_when_it_does_in_torch():
    for shape, op in itertools.product(
        [(4, 6), (2, 3), (1, 4)],
        [
            lambda x: x.reshape(-1),
            lambda x: x.t().reshape(-1),
            lambda x: x.t().contiguous(),
            lambda x: x.chunk(2, 1)[0].contiguous(),
            lambda x: x.chunk(2, 1)[0].flatten(),
            lambda x: x.to(torch.float32, copy=True),
        ],
    ):
        values = torch.randn(shape)
        for tensor, prepare in itertools.product(layouts(values), [torch.clone, lambda x: x.t() + 1]):
            base, plain = prepare(tensor), prepare(values)
            with trace() as traced:
                result = op(base)
            try:
                result.add_(1)
                op(plain).add_(1)
            except ShardingError:
                assert traced.events, "only a view that communicated may refuse a write"
            assert_exact(base, plain)


@on_ranks(3)
def test_a_view_that_communicates_is_a_read_only_snapshot():
    values = torch.randn(1, 5, 12)
    tensor = shard(values, 2)
    with communicates("all_to_all"):
        snapshot = tensor.view(1, 5, 4, 3)
    for alias in snapshot, snapshot.transpose(0, 1), snapshot.chunk(2, 1)[0]:
        with refused(ShardingError, "read-only"):
            alias.mul_(2)
    kept = snapshot.clone()
    tensor.add_(1)
    assert_exact(kept.mul_(2), values.view(1, 5, 4, 3) * 2)


@on_ranks()
def test_resharding_never_loses_a_write():
    values = torch.randn(4, 6)
    base = shard(values, 0)
    moved, left_behind = base.t().reshard(even(0)), base.t()
    base.add_(1).reshard(even(1)).add_(1)
    for view in moved, left_behind:
        with refused(ShardingError, "read-only"):
            view.add_(1)
    assert_exact(base, values + 1 + 1)


@on_ranks()
def test_views_of_a_pending_sum_stay_views():
    for write_to in range(3):
        for owned in False, True:
            tensor, value = pending(4, 6, owned=owned)
            with communicates():
                found, expected = ([x, x.t(), x.view(-1).chunk(3)[1]] for x in (tensor, value))
            assert_matches(found[2], expected[2])
            with communicates("all_reduce"):
                found[write_to].relu_()
            expected[write_to].relu_()
            for pair in zip(found, expected, strict=True):
                assert_matches(*pair)
            assert_matches(shard(value, tensor.sharding_spec()), value)


@on_ranks()
def test_an_operand_may_overlap_the_target():
    values = torch.randn(4, 4)
    for spec in specs((4, 4), 0):
        tensor = shard(values, spec)
        assert_exact(tensor.add_(tensor.t()), values + values.t())


@on_ranks()
def test_errors_are_torchs_on_every_rank():
    values = torch.randn(2, 6)
    for op in (
        lambda x: x.view(5, -1),
        lambda x: x.view(-1, -1),
        lambda x: x.view(0, -1),
        lambda x: x.t().view(-1),
        lambda x: x.transpose(0, 2),
        lambda x: x.permute(0, 0),
        lambda x: x.permute(0),
        lambda x: x.chunk(0),
        lambda x: x.chunk(2, 5),
        lambda x: x.split([1, 2], 1),
        lambda x: x.view("6"),
    ):
        with pytest.raises((RuntimeError, IndexError, TypeError)) as in_torch:
            op(values)
        for tensor in layouts(values):
            with refused(in_torch.type):
                op(tensor)


@on_ranks()
def test_the_split_dim_of_a_reshape_does_not_depend_on_the_world_size():
    assert shard(torch.randn(4, 6), 1).reshape(1, 24).sharding_spec().dim == 1
    assert shard(torch.randn(2, 3, 4), 2).reshape(2, 12).sharding_spec().dim == 1


@on_ranks(2)
def test_sizes_given_as_tensors_count_by_value():
    values = torch.randn(4, 6)
    for size in map(torch.tensor, [2, 4]):
        for op in (
            lambda x, n: x.view(n, -1),
            lambda x, n: x.view((n, -1)),
            lambda x, n: x.narrow(1, n, 2),
            lambda x, n: x[:n],
        ):
            assert_exact(op(shard(values, 0), size), op(values, size))


@on_ranks(3)
def test_inference_mode_treats_all_ranks_alike():
    ordinary = shard(torch.zeros(4, 2), 0)
    with torch.inference_mode():
        views, frozen = [ordinary[2], ordinary[2, 0]], shard(torch.zeros(4, 2), 0)
    for view in views:
        view += 1
    assert ordinary.sum() == 3
    for write in lambda x: x[2].zero_(), lambda x: x.cumprod_(1):
        with refused(RuntimeError, "inference tensor"):
            write(frozen)
    with refused(ShardingError, "expanded"):
        ordinary[:1].expand(3, 2).index_fill_(0, torch.tensor([1]), 1)
