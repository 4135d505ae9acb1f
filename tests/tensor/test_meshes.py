"""Tensors on a real 2 x 2 mesh."""

import copy
import io
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh

import sharded
from sharded import ChunkShardingSpec, Mesh, MeshShardingSpec, ShardedTensor, plan_reshard, shard_tensor, trace
from tests.layout.layouts import every_spec, every_tensor, on_square, square
from tests.oracle import (
    assert_exact,
    assert_matches,
    assert_same_layout,
    communicates,
    pending,
    rank,
    refused,
    shard,
    without_fallback,
)
from tests.ranks import device, exhaustive_except, on_ranks, slow_except


def most_on_any_rank(counts):
    counts = torch.tensor(counts)
    dist.all_reduce(counts, dist.ReduceOp.MAX)
    return counts.tolist()


@pytest.mark.slow
@on_ranks(4, shape=exhaustive_except([(4, 8, 4), (5, 1, 3)], (5, 1, 3)))
def test_every_pair_of_layouts_moves_what_its_plan_says(shape):
    values, mesh, traced, planned = torch.randn(shape), square(), [], []
    with mock.patch("torch.distributed.distributed_c10d._new_process_group_helper", side_effect=AssertionError):
        for source, target in itertools.product(every_spec(mesh, 3), repeat=2):
            x, fresh = shard_tensor(values, source, None), shard_tensor(values, target, None)
            for direct in True, False:
                plan = plan_reshard(shape, source, target, direct=direct)
                with trace() as t:
                    moved = x.redistribute(target) if direct else plan.execute(x)
                assert [each.kind for each in t.events] == [step.kind for step in plan.steps if step.kind != "slice"]
                assert torch.equal(moved.local_tensor(), fresh.local_tensor()) and moved.sharding_spec() == target
                traced.append(sum(each.bytes for each in t.events))
                planned.append(4 * plan.received)
    assert most_on_any_rank(traced) == planned


@on_ranks(4)
def test_pending_sums_on_some_axes():
    values, traced, planned = torch.randint(9, (6, 4)).float(), [], []
    for axis, target in itertools.product((0, 1), every_spec(square(), 2)):
        for source in every_spec(square(), 2, (axis,)):
            x = on_square(values, source.splits, axis)
            with trace() as t:
                moved = x.redistribute(target)
            assert_exact(moved, values)
            traced.append(sum(each.bytes for each in t.events))
            planned.append(4 * plan_reshard(values.shape, source, target).received)
    assert most_on_any_rank(traced) == planned
    x, total = pending(6, 4)
    x.reshard(MeshShardingSpec(square(), "S1,R", pending="dp"))
    with communicates():
        doubled = x + x
    assert_matches(doubled, 2 * total)
    with refused(ValueError, "not made"):
        on_square(values, "S0,R").redistribute(MeshShardingSpec(square(), "S0,R", pending=1))


def written(op):
    def run(x):
        op(x)
        return x

    return run


IDS = torch.tensor([2, 0, 2])
OPS = [
    lambda x: x.softmax(0),
    lambda x: F.layer_norm(x, x.shape),
    lambda x: F.rms_norm(x, x.shape[1:], torch.arange(1.0, 1 + x.shape[1])),
    lambda x: x.mean(),
    lambda x: x.sum(1),
    lambda x: x.var(0, correction=0),
    lambda x: x.argmax(),
    lambda x: x.max(0).indices,
    lambda x: x.cumsum(0),
    lambda x: x.topk(2, 0).indices,
    lambda x: x @ x.T,
    lambda x: x.reshape(-1),
    lambda x: x[2],
    lambda x: x[2, 0].view(1) + x[:, -1],
    lambda x: x[1][0].sum(),
    lambda x: x[IDS, IDS * 0],
    lambda x: torch.cat([x, x[1:]]),
    lambda x: F.embedding(IDS, x),
    lambda x: F.embedding_bag(IDS[None], x, mode="max"),
    lambda x: F.cross_entropy(x.T, IDS[:1].expand(x.shape[1])),
    written(lambda x: x[2, 0].add_(5)),
    written(lambda x: x[:, -1].mul_(2)),
    written(lambda x: x.index_put_((IDS, IDS * 0), torch.ones(3), accumulate=True)),
]


@on_ranks(4, shape=slow_except([(5, 3), (3, 1)], (3, 1)))
def test_ops_under_every_layout(shape):
    values = torch.randn(shape, dtype=torch.float32)
    for op in OPS:
        for x in every_tensor(values):
            with without_fallback():
                found = op(x)
            assert_matches(found, op(values.clone()))


@on_ranks(4)
def test_statistics_travel_along_their_own_axis_and_views_stay():
    values = torch.randn(4, 6, 8)
    x = on_square(values, "S0,R,S1")
    with communicates("all_gather") as t:
        x.softmax(-1)
    assert t.events[0].bytes == 2 * (2 * 6) * 4
    with communicates():
        merged = on_square(values[:2], "S0,S1,R").view(-1)
        views = [x.view(24, 8), x.view(4, 6, 2, 4), merged, merged.view(2, 6, 8)]
    assert str(merged.sharding_spec()) == "[S01]"
    for view in views:
        assert_exact(view, values.flatten()[: view.numel()].view(view.shape))


@on_ranks(4, tokens=[3, 17])
def test_data_and_tensor_parallel_norm_path(tokens):
    hidden, weight, scale = torch.randn(3, tokens, 8), torch.randn(8, 8), torch.randn(8)
    residual, features, split = on_square(hidden, "S0,R,R"), on_square(hidden, "S0,R,S1"), on_square(weight, "R,S1")
    total = hidden + F.linear(hidden, weight)
    with communicates("reduce_scatter" if tokens > 16 else "all_reduce"):
        summed = residual + F.linear(features, split)
        normed = F.rms_norm(summed, (8,), scale)
    assert_matches(summed, total)
    assert_matches(normed, F.rms_norm(total, (8,), scale))
    for other in None, hidden, residual, shard(hidden, 1), on_square(hidden, "S1,R,R", 0):
        normed, summed = sharded.add_rms_norm(F.linear(features, split), other, scale, 1e-5, gather=True)
        expected = total - hidden * (other is None)
        assert type(normed) is torch.Tensor
        assert_matches(summed, expected)
        assert_matches(normed, F.rms_norm(expected, (8,), scale, 1e-5))


@on_ranks(4)
def test_meshes_mix_with_chunk_specs_and_each_other():
    values, shuffled = torch.randn(7, 5), ChunkShardingSpec(1, [2, 0, 3, 1])
    x = on_square(values, "S1,S0")
    with without_fallback():
        assert_exact(shard(values, shuffled) + x, values + values)
    for spec in shuffled, MeshShardingSpec(Mesh((4, 1)), "S1,S0"), MeshShardingSpec(Mesh((2, 2)), "R,S10"):
        assert_exact(x.reshard(spec), values)
        assert_same_layout(x, shard_tensor(values, spec))
        assert_exact(on_square(values.round(), "S0,R", 1).reshard(spec), values.round())
    assert shard_tensor(values, MeshShardingSpec(Mesh((4,)), "R,S0")).sharding_spec().dim == 1


@on_ranks(4)
def test_making_and_storing():
    values, spec = torch.randn(7, 5), MeshShardingSpec(square(), {0: "tp"})
    assert_exact(shard_tensor(values + rank(), spec, src_rank=3), values + 3)
    for x in on_square(values, "S10,R")[2:], on_square(values, "S0,S1")[4], on_square(values, "R,S1")[:, 1:]:
        whole = x.full_tensor()
        assert_same_layout(shard_tensor(whole, x.sharding_spec(), None), x)
        assert_exact(ShardedTensor.from_local(x.local_tensor(), x.sharding_spec()), whole)
        out = torch.empty_like(whole)
        x.gather(dst=1, out=out)
        assert rank() != 1 or torch.equal(out, whole)
    for x in on_square(values, "S0,S1")[4, 3], on_square(values, "S1,R", 0):
        with sharded.saving_shards():
            torch.save(x, file := io.BytesIO())
        for again in torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(x):
            assert_exact(again, x.full_tensor())
    assert ShardedTensor.from_local(values[: 1 + 3 * (rank() % 2)], spec).shape == (5, 5)
    torch.manual_seed(rank())
    drawn = sharded.randn(spec, 6, 2)
    drawn[0, 0].uniform_()
    drawn[5].normal_()
    assert_exact(drawn, drawn.full_tensor())
    assert sharded.ReplicatedTensor(drawn.full_tensor()).validate()


@on_ranks(4)
def test_bad_input_raises_on_every_rank():
    values, spec = torch.randn(4, 4), MeshShardingSpec(square(), "S0,R")
    with refused(ValueError, "has 6 ranks"):
        shard_tensor(values, MeshShardingSpec(Mesh((2, 3)), "S0,R"))
    with refused(ValueError, "spec differs"):
        shard_tensor(values, MeshShardingSpec(square(), {0: rank() % 2}))
    with refused(ValueError, "don't fit together"):
        ShardedTensor.from_local(values[: 1 + (rank() == 3)], spec)
    with refused(ValueError, "pending"):
        shard_tensor(values, MeshShardingSpec(square(), "S0,R", pending=1))
    with refused(ValueError, "starts from"):
        plan_reshard((4, 4), spec, MeshShardingSpec(square(), "R,R")).execute(on_square(values, "S1,R"))


@on_ranks(4)
def test_three_axes_and_slices_of_a_device_mesh():
    values = torch.randn(5, 3)
    cube = init_device_mesh(device().type, (2, 1, 2), mesh_dim_names=("pp", "dp", "tp"))
    meshes = [Mesh.from_device_mesh(each) for each in (cube, cube["dp", "tp"], cube["pp"])]
    for mesh in meshes:
        for spec in every_spec(mesh, 2):
            assert_matches(shard_tensor(values, spec).softmax(0), values.softmax(0))
    ours = shard_tensor(values, MeshShardingSpec(meshes[1], "S0,S1"))  # nothing keeps that slice alive
    assert_exact(ShardedTensor.from_dtensor(ours.to_dtensor()) + ours, values + values)
    with refused(ValueError, "another process group"):
        on_square(values, "S0,R").redistribute(MeshShardingSpec(meshes[1], "S0,R"))


@on_ranks(1)
def test_a_mesh_of_one_rank():
    values = torch.randn(5, 3)
    for spec in every_spec(Mesh((1, 1)), 2):
        assert_matches(shard_tensor(values, spec).softmax(0).view(-1), values.softmax(0).view(-1))
