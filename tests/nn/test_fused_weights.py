"""Weights that are fused, or have repeated heads, behave as the originals do."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from sharded import ShardedTensor, ShardingError, saving_shards
from sharded.comm import group_of
from sharded.nn.splits import even_split, split_of_parts
from sharded.nn.weights import Weights
from sharded.tensor.state import form_of
from tests.commands import FIXTURES
from tests.models.models import CLOSE, FAMILIES, with_twin
from tests.oracle import (
    assert_exact,
    assert_gradients_as_in_torch,
    assert_matches,
    communicates,
    even,
    rank,
    refused,
    shard,
    whole,
    without_fallback,
    world,
)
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
        assert_gradients_as_in_torch(lambda w: whole(w) * w.t().sum(0, keepdim=True).t(), [weight])


ROWS = [4, 1]

# Each takes a weight, a second one that lies alike, and a plain tensor of that shape.
LOCAL_WRITES = {
    "mul_": lambda w, v, x: w.mul_(2),
    "+= on .data": lambda w, v, x: w.data.__iadd__(x),
    "an optimizer's step": lambda w, v, x: w.addcdiv_(v * 0.1 + w, (v * v).sqrt().add_(1), value=-0.5),
    "lerp_": lambda w, v, x: w.lerp_(v, 0.25),
    "copy_ of a row": lambda w, v, x: w.copy_(x[0]),
    "constant_": lambda w, v, x: nn.init.constant_(w, 3),
    "out=": lambda w, v, x: torch.add(x, 1, out=w),
    "a row": lambda w, v, x: w[2].zero_(),
    "an element": lambda w, v, x: w[3, 1].add_(5),
    "rows from another weight": lambda w, v, x: w.__setitem__(slice(1, 5), v[1:5]),
    "part of a column": lambda w, v, x: w.__setitem__((slice(1, 5), 2), 7),
    "every second row": lambda w, v, x: w.__setitem__(slice(1, None, 2), x[:3]),
    "listed rows": lambda w, v, x: w.__setitem__(ROWS, x[:2]),
    "a mask": lambda w, v, x: w.__setitem__(v > 0, 1.5),
    "index_add_": lambda w, v, x: w.index_add_(0, torch.tensor([5, 2, 2]), x[:3]),
    "a chunk of the transpose": lambda w, v, x: w.T.chunk(2, 1)[1].neg_(),
    "a flat view": lambda w, v, x: w.view(-1)[5:17].zero_(),
    "a view by heads": lambda w, v, x: w.view(6, 2, 2)[1:, 0].mul_(3),
    "merging an adapter": lambda w, v, x: w.addmm_(x[:, :2], x[:2]),
}
OTHER_WRITES = {
    "copy_ of another split": lambda w, v, x: w.copy_(shard(x, 1)),
    "a rule that needs one span": lambda w, v, x: w.tril_(),
    "along the fused dim": lambda w, v, x: w.cumsum_(0),
}


@on_ranks(2, 4, name=[*LOCAL_WRITES, *OTHER_WRITES])
@torch.no_grad()
def test_a_write_lands(name):
    values, second, plain = torch.randn(3, 6, 4)
    write, expected = (LOCAL_WRITES | OTHER_WRITES)[name], values.clone()
    write(expected, second, plain)
    for weight, other in zip(weights(values), weights(second), strict=True):
        with communicates() if name in LOCAL_WRITES else without_fallback():
            write(weight, other, plain)
        assert_matches(weight, expected)


@on_ranks(2, 4)
@torch.no_grad()
def test_a_write_that_cannot_land_raises():
    values = torch.randn(6, 4)
    fused, repeated = weights(values)
    for view in fused.view(4, 6), fused[::2], repeated.view(4, 6), fused.diagonal():
        with pytest.raises(ShardingError, match="read-only"):
            view.zero_()
    assert_exact(fused, values)
    assert_exact(repeated, values)


@on_ranks(2, 4)
@torch.no_grad()
def test_views_of_a_result_are_live():
    values = torch.randn(6, 4)
    fused, repeated = weights(values)
    views = [lambda y: y.view(-1), lambda y: y[::2]]
    for weight, more_views in (fused, [lambda y: y.view(4, 6)]), (repeated, []):
        for view in views + more_views:
            result, expected = weight * 2, values * 2
            found, plain = view(result), view(expected)
            for tensor in result, expected:
                tensor.add_(1)
            for tensor in found, plain:
                tensor[1:].mul_(3)
            assert_exact(found, plain)
            assert_exact(result, expected)


@on_ranks(2)
@torch.no_grad()
def test_a_result_keeps_its_segments_if_any_rank_holds_its_buffer():
    values = torch.randn(6, 4)
    result = weights(values)[0] * 2
    if rank() == 0:
        result.local_tensor()
    with pytest.raises(ShardingError, match="read-only"):
        result.view(4, 6).zero_()
    assert_exact(result, values * 2)


@on_ranks(2)
def test_pruning_a_fused_layer():
    model, reference = with_twin(FAMILIES["gpt2"]())
    for each in model, reference:
        prune.l1_unstructured(each.transformer.h[0].attn.c_attn, "weight", 0.3)
    ids = torch.randint(101, (1, 5))
    assert_matches(model(ids).logits, reference(ids).logits, **CLOSE)


@on_ranks(2, 4)
@torch.no_grad()
def test_repeated_rows_stay_equal_whatever_the_seeds():
    _, weight = weights(torch.ones(6, 4))
    torch.manual_seed(rank())
    for draw in [
        lambda w: w.normal_(),
        lambda w: nn.init.kaiming_uniform_(w),
        lambda w: w[3].uniform_(),
        lambda w: w[3, 1].uniform_(),
        lambda w: w.add_(torch.randn_like(w)),
        lambda w: F.dropout(w, inplace=True),
    ]:
        draw(weight)
        assert_exact(weight, weight.full_tensor())


@on_ranks(2, 4)
def test_copies_and_pickles_keep_the_segments():
    values = torch.randn(6, 4)
    for weight in weights(values):
        for view in lambda w: w, lambda w: w.T, lambda w: w[3], lambda w: w[3, 1]:
            original = view(weight.detach())
            with communicates(), saving_shards():
                torch.save(original, file := io.BytesIO())
                copies = torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(original)
            for each in copies:
                assert form_of(each).layout is form_of(original).layout
                assert_exact(each, view(values))


@on_ranks(2)
def test_state_dicts_load_in_every_direction():
    ids = torch.randint(101, (1, 5))
    source, reference = with_twin(FAMILIES["phi3"]())
    with communicates(), saving_shards():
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
