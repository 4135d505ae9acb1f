import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

from sharded import ChunkShardingSpec, ShardingError, saving_shards
from sharded.tensor.state import form_of
from tests.commands import FIXTURES
from tests.oracle import assert_matches, communicates, layouts, pending, rank, refused, shard
from tests.ranks import on_ranks


def saved_and_loaded(tensor):
    file = io.BytesIO()
    with saving_shards():
        torch.save(tensor, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@on_ranks()
def test_round_trips_never_communicate():
    values = torch.randn(20, 4)
    owed, value = pending(20, 4, owned=True)
    cases = [(tensor.t(), values.t()) for tensor in layouts(values)] + [(owed, value), (owed + values, value + values)]
    for tensor, expected in cases:
        with communicates(), saving_shards():
            copies = pickle.loads(pickle.dumps(tensor)), saved_and_loaded(tensor)
        for each in copies:
            assert form_of(each).layout is form_of(tensor).layout
            assert_matches(each, expected)
    parameter = saved_and_loaded(nn.Parameter(shard(values, 0)))
    assert isinstance(parameter, nn.Parameter) and parameter.requires_grad


@on_ranks(2)
def test_format_version_1_still_opens():
    stored = torch.load(FIXTURES / f"shards-v1-rank{rank()}.pt", weights_only=True)
    values = torch.arange(80.0, device="cpu").view(20, 4)
    assert stored["split"].sharding_spec() == ChunkShardingSpec(1, [1, 0], sizes=[1, 3])
    assert isinstance(stored["parameter"], nn.Parameter)
    for name, factor in ("split", 1), ("parameter", 1), ("pending", 3), ("deferred", 4):
        assert_matches(stored[name], values * factor)


@on_ranks(2)
def test_a_shard_loads_only_where_it_belongs():
    with refused(ShardingError, f"rank {1 - rank()}'s shard"):
        torch.load(FIXTURES / f"shards-v1-rank{1 - rank()}.pt")
    with saving_shards():
        rebuild, (state,) = shard(torch.ones(4), 0).__reduce_ex__(2)
    with refused(ShardingError, "newer"):
        rebuild({**state, "version": 2})
    with refused(ShardingError, "no such group"):
        rebuild({**state, "group_ranks": list(range(dist.get_world_size() + 1))})


def test_a_shard_needs_its_group():
    with pytest.raises(ShardingError, match="full_tensor"):
        torch.load(FIXTURES / "shards-v1-rank0.pt")


@on_ranks()
def test_a_shallow_copy_shares_memory_and_a_pickle_does_not():
    tensor = shard(torch.ones(6, 2), 0)
    base, view = saved_and_loaded([tensor, tensor.view(-1)])
    view.zero_()
    assert_matches(base, torch.ones(6, 2))
    copy.copy(tensor[:3]).zero_()
    assert tensor.sum() == 6
