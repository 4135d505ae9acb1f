"""ShardedTensor's own methods."""

import copy
import gc
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sharded import ChunkShardingSpec, ShardedTensor, ShardingError, _shard_tensor, trace
from sharded.dispatch import cache
from sharded.tensor.state import local_of
from tests.oracle import (
    assert_exact,
    assert_matches,
    communicates,
    even,
    layouts,
    pending,
    placement,
    rank,
    refused,
    shard,
    specs,
    world,
)
from tests.ranks import on_ranks


@on_ranks()
def test_reshard_equals_a_fresh_shard():
    values = torch.randn(5, 2, 7)
    every = [spec for dim in range(3) for spec in specs(values.shape, dim)]
    for source, target in itertools.product(every, repeat=2):
        tensor, fresh = shard(values, source), shard(values, target)
        moved = tensor.redistribute(target)
        assert moved is not tensor and tensor.metadata() == shard(values, source).metadata()
        assert tensor.reshard(target) is tensor
        for each in tensor, moved:
            assert each.metadata() == each._metadata == fresh.metadata()
            assert torch.equal(each.local_tensor(), fresh.local_tensor())


@on_ranks(2, 3, 4)
def test_reshard_receives_only_what_a_rank_lacks():
    tensor = shard(torch.randn(12, 12), 0)
    with communicates("all_to_all") as traced:
        tensor.reshard(even(1))
    part = 12 // world()
    assert traced.events[0].bytes == 4 * part * (12 - part)
    assert traced.events[0].op == "reshard"


@on_ranks(3)
def test_a_reshard_with_differing_specs_raises():
    tensor = shard(torch.randn(6, 6).cpu(), 0)
    with refused(ValueError, "spec differs"):
        tensor.reshard(ChunkShardingSpec(1, [2, 1, 0] if rank() else [0, 1, 2]))


@on_ranks()
def test_copies_never_alias():
    values = torch.randn(4, 3)
    tensor = shard(values, 0)
    for other in tensor.redistribute(even(0)), tensor.full_tensor(), tensor.clone(), copy.deepcopy(tensor):
        other.add_(1)
    assert_exact(tensor, values)


@on_ranks()
def test_describing_a_tensor_never_communicates():
    values = torch.randn(5, 4)
    for tensor in layouts(values):
        with communicates():
            assert (tensor.shape, tensor.size(), tensor.size(-1), tensor.ndim) == ((5, 4), (5, 4), 4, 2)
            assert (tensor.dim(), len(tensor), tensor.numel(), tensor.nbytes, tensor.stride()) == (2, 5, 20, 80, (4, 1))
            assert tensor.device == values.device and tensor.is_floating_point() and not tensor.requires_grad
            assert repr(tensor) == str(tensor) == f"{tensor}" and "[5, 4] split on dim" in repr(tensor)
            assert len(tensor.local_shards()) == 1 and tensor.local_shards()[0].metadata.placement == placement(rank())
            assert shard(values, tensor.sharding_spec()).metadata() == tensor.metadata()
    assert shard(values, 0).sharding_spec() == even(0)


@on_ranks()
def test_specs_and_metadata_are_copies():
    values, spec = torch.randn(5, 4), even(0)
    tensor, twin = shard(values, spec), shard(values, 0)
    spec.dim = tensor.sharding_spec().dim = 1
    tensor.metadata().shards_metadata.clear()
    tensor._metadata.shards_metadata.sort(key=lambda each: -each.placement.rank())
    assert tensor._metadata.shards_metadata[0].placement.rank() == world() - 1
    assert tensor._metadata == tensor.metadata() == twin.metadata() != shard(values.double(), 0).metadata()
    assert_exact(tensor, values)


@on_ranks()
def test_a_pending_sum_has_no_shards_until_it_is_resharded():
    for target in specs((5, 4), 1):
        tensor, value = pending(5, 4)
        for method in tensor.local_tensor, tensor.local_shards, tensor.sharding_spec, tensor.metadata:
            with refused(ShardingError, "reshard"):
                method()
        with communicates("reduce_scatter"):
            assert "pending" in repr(tensor)
            tensor.reshard(target)
        assert_matches(tensor, value)
        assert tensor.metadata() == shard(value, target).metadata()


@on_ranks()
def test_no_op_changes_the_terms_of_a_pending_sum():
    local = torch.full((20, 4), rank() + 1.0)
    total = local.new_full((20, 4), world() * (world() + 1) / 2)
    for op in (
        lambda p: p.add_(1),
        lambda p: p.view(-1).mul_(2),
        lambda p: p.relu_(),
        lambda p: p.add_(p),
        lambda p: (p + total).mul_(2),
        lambda p: F.rms_norm(p, (4,)).add_(1),
    ):
        assert_matches(op(ShardedTensor.from_partial(local)), op(total.clone()))
        assert local.eq(rank() + 1).all()
    ShardedTensor.from_partial(local).full_tensor().add_(1)
    ShardedTensor.from_partial(local).reshard(even(0)).add_(1)
    assert local.eq(rank() + 1).all()


@on_ranks(2)
def test_it_has_no_memory_of_its_own():
    tensor = shard(torch.randn(4, 4), 0)
    for op in torch.Tensor.data_ptr, torch.Tensor.untyped_storage, torch.from_dlpack:
        with refused(ShardingError, "local_tensor"):
            op(tensor)
    assert tensor in [None, tensor] and not hasattr(tensor, "__cuda_array_interface__")
    with refused(RuntimeError):
        torch.utils.dlpack.to_dlpack(tensor)
    with refused(TypeError, "shard_tensor"):
        ShardedTensor(torch.zeros(4))


@on_ranks(2)
def test_as_a_parameter_of_a_stock_module():
    layer, x = nn.Linear(4, 6), torch.randn(3, 4, dtype=torch.float64)
    expected = copy.deepcopy(layer).double()(x).detach()
    layer.weight = nn.Parameter(_shard_tensor(layer.weight, even(0)))
    layer = copy.deepcopy(layer).double()
    assert isinstance(layer.weight, nn.Parameter) and layer.weight.local_tensor().dtype == torch.float64
    assert_matches(layer(x), expected)
    layer.load_state_dict({"weight": torch.ones(6, 4), "bias": torch.zeros(6)})
    assert_matches(layer(x), x.sum(1, keepdim=True).expand(3, 6))


@on_ranks(1)
def test_the_plan_cache_is_bounded_and_holds_no_tensor():
    tensor, other = shard(torch.arange(4), 0), torch.ones(4)
    assert [(tensor * one).dtype for one in (1, 1.0, True, other)] == [torch.int64, torch.float32] * 2
    alive = [weakref.ref(local_of(tensor)), weakref.ref(other)]
    del tensor, other
    gc.collect()
    assert [ref() for ref in alive] == [None, None]
    tensor = shard(torch.ones(1), 0)
    for scalar in range(cache.MAX_CACHED_STEPS + 10):
        tensor + scalar
    assert 0 < len(cache.step_cache) <= cache.MAX_CACHED_STEPS


@on_ranks(2)
def test_traces_nest_and_print():
    tensor = shard(torch.randn(4, 8), 0)
    with trace() as outer:
        tensor.full_tensor()
        with trace() as inner, pytest.raises(ValueError):
            tensor.full_tensor()
            raise ValueError
    tensor.full_tensor()
    assert (len(outer.events), len(inner.events)) == (2, 1)
    header, row, total = (line.split() for line in str(outer).splitlines())
    assert header == ["collective", "op", "transport", "calls", "bytes"]
    assert row == ["all_gather", "full_tensor", outer.events[0].transport, "2", "128"] and total == [
        "total",
        "2",
        "128",
    ]


@on_ranks(2, mode=[torch.enable_grad, torch.inference_mode])
def test_idioms_of_module_code(mode):
    with mode():
        values, layer = torch.randn(4, 3), nn.Linear(3, 4)
        layer.weight = nn.Parameter(shard(values.t().contiguous(), 0).t().clone())
        layer.weight.data += 1
        layer.weight.note = ["kept"]
        with communicates():
            twin = copy.deepcopy(layer.weight)
            assert torch.result_type(twin, 1j) is torch.complex64 and twin.is_same_size(values) and twin.real is twin
        assert (twin.stride(), twin.dim_order(), twin.note) == ((1, 4), (1, 0), ["kept"])
        assert_exact(layer.half().weight.detach(), (values + 1).half())
        assert torch.full((1,), shard(values, 0)[3, 1]).item() == values[3, 1].item()
