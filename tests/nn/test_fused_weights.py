"""Weights that are fused, or have repeated heads, behave as the originals do."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sharded import ShardedTensor, ShardingError
from sharded.comm import group_of
from sharded.nn.splits import even_split, split_of_parts
from sharded.nn.weights import Weights
from tests.commands import FIXTURES
from tests.models.models import CLOSE, FAMILIES, with_twin
from tests.oracle import assert_exact, assert_matches, communicates, even, rank, refused, shard, whole, world
from tests.ranks import on_ranks


def weights(values):
    """Of 6 rows: as two fused halves, and with the middle rows repeated."""
    group = group_of(None)
    repeated = split_of_parts([[(0, 4), *[(2, 6)] * (world() - 1)]])
    return [Weights(None).split(nn.Parameter(values), 0, each) for each in (even_split(group, 6, 2), repeated)]


@on_ranks(2, 4)
def test_reading_gives_the_original():
    values, x = torch.randn(6, 4), torch.randn(3, 4)
    for weight in weights(values):
        assert isinstance(weight, ShardedTensor) and isinstance(weight, nn.Parameter) and weight.shape == (6, 4)
        for op in [
            lambda w: w.T,
            lambda w: w[1:5] * 2,
            lambda w: w.sum(0),
            lambda w: F.linear(x, w),
            lambda w: torch.cat([w, w]),
            lambda w: w.data.double(),
            lambda w: x.to(w),
            lambda w: torch.zeros(6, 4).copy_(w),
        ]:
            torch.testing.assert_close(whole(op(weight)), op(values))
        assert_exact(weight.redistribute(even(1)), values)
        assert torch.equal(weight.detach().to_dtensor().full_tensor(), values)
        out = weight.detach().gather(out=torch.empty(6, 4))
        assert rank() != 0 or torch.equal(out, values)
        for piece in weight.local_shards():
            start, size = piece.metadata.shard_offsets[0], piece.metadata.shard_sizes[0]
            assert torch.equal(piece.tensor, values[start : start + size])
        with communicates():
            assert "holds" in repr(weight) and weight.to(torch.float32) is weight
            weight.detach().copy_(copy.deepcopy(weight).half().detach())
        for call in weight.sharding_spec, lambda w=weight: w.reshard(even(0)):
            with refused(ShardingError, "no spec describes it"):
                call()
        with pytest.raises(ShardingError, match="gradients"):
            weight.full_tensor().sum().backward()


@on_ranks(2, 4)
@torch.no_grad()
def test_a_write_lands_or_raises():
    values, other = torch.randn(6, 4), torch.randn(6, 4)
    for weight in weights(values):
        expected = values.clone()
        for write in [
            lambda w: w.mul_(2),
            lambda w: w.data.__iadd__(other),
            lambda w: w.__setitem__((slice(1, 5), 2), 7),
            lambda w: w.copy_(shard(other, 1)),
            lambda w: w.copy_(other[0]),
            lambda w: nn.init.constant_(w, 3),
        ]:
            write(weight), write(expected)
            assert torch.equal(weight.full_tensor(), expected)
        for write in lambda w: w[2].zero_(), lambda w: torch.add(other, 1, out=w):
            with pytest.raises(ShardingError, match="read-only"):
                write(weight)


@on_ranks(2)
def test_state_dicts_load_in_every_direction():
    ids = torch.randint(101, (1, 5))
    source, reference = with_twin(FAMILIES["phi3"]())
    with communicates():
        torch.save(source.state_dict(), file := io.BytesIO())
        own = torch.load(io.BytesIO(file.getvalue()))
    for state in own, reference.state_dict():
        for assign in False, True:
            for model in with_twin(FAMILIES["phi3"]())[: 1 if assign else 2]:
                model.load_state_dict(state, assign=assign)
                assert_matches(model(ids).logits, reference(ids).logits, **CLOSE)


@on_ranks(2)
def test_the_stored_format_still_loads():
    weight = torch.load(FIXTURES / f"pieces-v1-rank{rank()}.pt")
    assert isinstance(weight, nn.Parameter)
    assert weight.full_tensor().tolist() == torch.arange(24.0).view(6, 4).tolist()
