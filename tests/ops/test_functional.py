"""Attention, losses, embedding bags and einsum."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from sharded import ChunkShardingSpec
from tests.oracle import (
    assert_as_in_torch,
    assert_matches,
    communicates,
    layouts,
    receives_at_most,
    shard,
    without_fallback,
    world,
)
from tests.ranks import on_ranks


@on_ranks(kv_heads=[6, 3, 1])
def test_attention_on_any_layout(kv_heads):
    query, key, value = torch.randn(2, 6, 5, 4), torch.randn(2, kv_heads, 7, 4), torch.randn(2, kv_heads, 7, 3)
    for options in {"is_causal": True}, {"attn_mask": torch.randn(6, 1, 7)}, {"attn_mask": torch.rand(5, 7) > 0.3}:
        attend = partial(F.scaled_dot_product_attention, enable_gqa=True, scale=0.3, **options)
        expected = attend(query, key, value)
        cases = [(each, shard(key, 1), value) for each in layouts(query)]
        for operands in cases + [(query, shard(key, dim), shard(value, dim)) for dim in range(4)]:
            with without_fallback():
                assert_matches(attend(*operands), expected)


@on_ranks(2, 3, 4)
def test_attention_in_whole_kv_groups_is_local():
    query, (key, value) = torch.randn(2, 9, 5, 4), torch.randn(2, 2, 3, 7, 4)
    groups = [2, *[0] * (world() - 2), 1]
    heads, kv = (ChunkShardingSpec(1, range(world()), [size * each for each in groups]) for size in (3, 1))
    with communicates():
        found = F.scaled_dot_product_attention(shard(query, heads), shard(key, kv), shard(value, kv), enable_gqa=True)
    assert_matches(found, F.scaled_dot_product_attention(query, key, value, enable_gqa=True))


@on_ranks(reduction=["none", "mean", "sum"])
def test_losses(reduction):
    logits, classes, weight = torch.randn(4, 5), torch.tensor([4, -100, 0, 2]), torch.rand(5)
    probabilities = torch.randn(4, 5).softmax(1)
    for target, weighted, smoothing in itertools.product([classes, probabilities], [None, weight], [0.0, 0.2]):
        assert_as_in_torch(
            partial(F.cross_entropy, target=target, weight=weighted, reduction=reduction, label_smoothing=smoothing),
            logits,
        )
    for loss in F.mse_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits, F.kl_div:
        if (loss, reduction) != (F.kl_div, "mean"):
            assert_as_in_torch(partial(loss, target=probabilities, reduction=reduction), logits)
    assert_matches(
        F.nll_loss(shard(logits, 0), shard(classes, 0), weight, reduction=reduction),
        F.nll_loss(logits, classes, weight, reduction=reduction),
    )
    logits[:, 1] = -torch.inf
    assert_as_in_torch(partial(F.cross_entropy, target=classes, reduction=reduction), logits)


@on_ranks(2, 3, 4)
def test_cross_entropy_exchanges_statistics():
    logits, target = torch.randn(8, 5000), torch.randint(5000, (8,))
    with receives_at_most(8 * 4 * 3 * (world() - 1)):
        loss = F.cross_entropy(shard(logits, 1), target)
    assert_matches(loss, F.cross_entropy(logits, target))
    assert_matches(
        F.cross_entropy(shard(logits.half(), 1), target), F.cross_entropy(logits.half().float(), target).half()
    )
    if logits.is_cpu:
        for dim in 0, 1:
            with pytest.raises(IndexError):
                F.cross_entropy(shard(logits, dim), shard(torch.tensor([0] * 7 + [5000]), 0))


@on_ranks(mode=["sum", "mean", "max"])
def test_embedding_bag(mode):
    table, ids = torch.randn(7, 2), torch.tensor([6, 0, 3, 3, 1, 5])
    table[2] = torch.inf
    scales = {"per_sample_weights": torch.randn(6)} if mode == "sum" else {}
    for bag in (
        lambda x: F.embedding_bag(ids.view(2, 3), x, mode=mode),
        lambda x: F.embedding_bag(ids, x, torch.tensor([0, 2, 2, 4]), mode=mode, padding_idx=-4, **scales),
        lambda x: F.embedding_bag(ids, x, torch.tensor([0, 1, 6]), mode=mode, include_last_offset=True),
    ):
        assert_as_in_torch(bag, table)
    with receives_at_most(0 if mode != "max" else 16 * world()):
        F.embedding_bag(ids.view(2, 3), shard(table, 0), mode=mode)


@on_ranks()
def test_products_with_a_term_and_einsum():
    values, other, term = torch.randn(2, 3, 3), torch.randn(2, 3, 4), torch.randn(4)
    for op in (
        lambda x: torch.baddbmm(term, x, other, beta=2, alpha=3),
        lambda x: torch.addmm(term * torch.nan, x[0], other[0], beta=0),
        lambda x: torch.addbmm(term, x, other),
        lambda x: x.baddbmm_(other, other.mT),
        lambda x: torch.einsum("bij,bjk->bki", x, other),
        lambda x: torch.einsum("...j,...jk", [x[:, 0], other]),
        lambda x: torch.einsum("bii,bi,k->", x, x[:, 0], term),
        lambda x: torch.einsum("...ij,ij->i", x, other[0, :1, :3]),
    ):
        assert_as_in_torch(op, values)
    with communicates():
        torch.einsum("bij,bjk->bik", shard(values, 2), shard(other, 1))
