"""Inputs that have broken other sharded tensors. On 3 ranks, 7 rows lie 3/3/1 and 4 rows 2/2/0."""

import math
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from sharded import ChunkShardingSpec, ShardingError, saving_shards
from tests.oracle import assert_exact, assert_matches, communicates, pending, refused, shard, without_fallback
from tests.ranks import PURE_TORCH, on_ranks


def write(tensor, change):
    change(tensor)
    return tensor


def masked_rows():
    values = torch.randn(3, 6)
    values[0, :2] = values[1] = -math.inf
    return values


# Each is a whole tensor, its split dim, and what is done to it.
CASES = {
    "uneven mean": (
        lambda: torch.arange(28.0).view(7, 4),
        0,
        lambda x: torch.stack([x.mean(), x[:4].mean(), x[:1].mean()]),
    ),
    "mean of 4 rows": (lambda: torch.arange(16.0).view(4, 4), 0, torch.mean),
    "mean of 1 row": (lambda: torch.arange(4.0).view(1, 4), 0, torch.mean),
    "empty shard": (lambda: torch.randn(4, 5), 0, lambda x: x.amax(0)),
    "fewer tokens than ranks": (lambda: torch.randn(2, 1, 4), 1, lambda x: F.linear(x, torch.randn(3, 4))),
    "view across shards": (lambda: torch.randn(1, 5, 12), 2, lambda x: x.view(1, 5, 4, 3)),
    "write through a view": (lambda: torch.ones(6, 2), 0, lambda x: write(x, lambda x: x[:2].zero_())),
    "indexed write": (
        lambda: torch.ones(2, 6),
        1,
        lambda x: write(x, lambda x: x.__setitem__((slice(None), 4), -math.inf)),
    ),
    "negative dim": (lambda: torch.ones(1, 6), 1, lambda x: x.cumsum(-1)),
    "global index": (lambda: torch.tensor([[1.0, 2, 3, 4, 9, 5]]), 1, lambda x: x.argmax(-1)),
    "infinities": (masked_rows, 1, lambda x: x.softmax(1)),
    "large values": (lambda: torch.randn(2, 6) + 1e4, 1, lambda x: x.softmax(1)),
    "rms_norm": (lambda: torch.randn(2, 7), 1, lambda x: F.rms_norm(x, (7,), torch.randn(7))),
    "layer_norm": (lambda: torch.randn(2, 7), 1, lambda x: F.layer_norm(x, (7,), torch.randn(7), torch.randn(7))),
    "half-precision mean": (lambda: torch.full((6,), 30000.0).half(), 0, torch.mean),
    "plain operand": (lambda: torch.randn(6, 4), 0, lambda x: x * torch.randn(4)),
    "random": (lambda: torch.ones(7, 4), 0, torch.rand_like),
    "keywords": (lambda: torch.randn(4, 3), 0, lambda x: torch.add(x, x, alpha=2).softmax(0, dtype=torch.float64)),
}


@on_ranks(3, PURE_TORCH, case=CASES)
def test_as_in_torch(case):
    make, dim, op = CASES[case]
    values = make()
    with without_fallback():
        torch.manual_seed(1)
        found = op(shard(values, dim))
    torch.manual_seed(1)
    assert_matches(found, op(values))


@on_ranks(3, PURE_TORCH)
def test_what_needs_no_communication():
    flat, heads = shard(torch.randn(4, 256), 0), torch.randn(3, 2, 4, 5, 8)
    with communicates():
        flat.view(-1)
        attended = F.scaled_dot_product_attention(*(shard(each, 1) for each in heads), is_causal=True)
    assert_matches(attended, F.scaled_dot_product_attention(*heads, is_causal=True))


@on_ranks(3, PURE_TORCH)
def test_pending_sums():
    (owed, value), x, weight, bias = pending(4, 3), torch.randn(2, 7), torch.randn(3, 7), torch.randn(3)
    assert_matches(owed + 10, value + 10)
    assert_matches(owed.clamp_(max=0.1), value.clamp(max=0.1))
    assert_matches(F.linear(shard(x, 1), shard(weight, 1), bias), F.linear(x, weight, bias))


@on_ranks(3, PURE_TORCH)
def test_values_and_placements():
    assert shard(torch.arange(6.0), 0).sum().item() == 15.0
    a, b = torch.randn(2, 7, 2)
    assert_exact(shard(a, 0) + shard(b, ChunkShardingSpec(0, [2, 0, 1])), a + b)
    moved = shard(a, 0).reshard(ChunkShardingSpec(0, [1, 2, 0]))
    assert torch.equal(moved.local_tensor(), a.chunk(3)[(dist.get_rank() - 1) % 3])
    out = torch.zeros(4, dtype=torch.int64)
    shard(torch.full((4,), 16777217), 0).gather(dst=0, out=out)
    assert dist.get_rank() or out.tolist() == [16777217] * 4


@on_ranks(3, PURE_TORCH)
def test_what_must_raise():
    table = shard(torch.randn(10, 2), 0)
    if table.is_cpu:  # on a GPU this is a device-side assert, as in torch
        with refused(IndexError):
            F.embedding(torch.tensor([99]), table)
    with saving_shards():
        files = [pickle.dumps(table)]
    dist.broadcast_object_list(files)
    if dist.get_rank():
        with pytest.raises(ShardingError, match="rank 0's shard"):
            pickle.loads(files[0])
