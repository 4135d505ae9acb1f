"""Attention on operands that are split by token."""

from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from sharded import Mesh, MeshShardingSpec, ShardedTensor, trace
from sharded.kernels import attention as local
from sharded.layout import attention as ways
from sharded.tensor.state import form_of
from tests.oracle import (
    assert_gradients_as_in_torch,
    assert_matches,
    communicates,
    receives_at_most,
    shard,
    specs,
    without_fallback,
    world,
)
from tests.ranks import GLOO, on_cpus, on_ranks, slow_except
from tools.benchmarks.growth import peak_bytes

attend = partial(F.scaled_dot_product_attention, enable_gqa=True)
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def operands(heads, kv_heads, queries, keys, width=4):
    """With tokens outside heads in memory, as a model's are."""
    return [torch.randn(2, *sizes, width).transpose(1, 2) for sizes in [(queries, heads), *[(keys, kv_heads)] * 2]]


def masks(heads, queries, keys):
    sees = torch.rand(queries, keys) > 0.3
    sees[0] = False
    padding = torch.zeros(2, 1, 1, keys)
    padding[0, ..., : keys // 2] = -torch.inf
    yield from ({}, {"is_causal": True, "scale": 0.3})
    yield from ({"attn_mask": each} for each in (sees, padding, torch.randn(heads, queries, keys)))


@on_ranks(1, 2, 3, 4, GLOO, heads=slow_except([(6, 6), (5, 5), (1, 1), (6, 2), (10, 5), (4, 1)], (5, 5), (6, 2)))
def test_any_lengths_heads_and_masks(heads):
    for lengths in (13, 13), (2, 2), (11, 5), (7, 19), (1, 40):
        tensors = operands(*heads, *lengths)
        splits = list(zip(*(specs(each.shape, 2) for each in tensors), strict=True))
        for at, options in enumerate(masks(heads[0], *lengths)):
            query, key, value = map(shard, tensors, splits[(at + lengths[0]) % len(splits)])
            for inputs in (query, key, value), (tensors[0], key, value), (query, *tensors[1:]):
                with without_fallback():
                    assert_gradients_as_in_torch(partial(attend, **options), inputs, **CLOSE)


@on_ranks(3, heads=[6, 4, 2])
def test_the_result_lies_as_the_queries_do(heads):
    tensors = operands(heads, heads, 13, 13)
    query, key, value = (shard(each.transpose(1, 2).contiguous(), 1).transpose(1, 2) for each in tensors)
    for is_causal in False, True:
        found, expected = attend(query, key, value, is_causal=is_causal), attend(*tensors, is_causal=is_causal)
        assert form_of(found).layout is form_of(query).layout
        assert found.stride() == expected.stride()
        assert type(attend(tensors[0], key, value, is_causal=is_causal)) is torch.Tensor


@on_ranks(3, is_causal=[False, True])
def test_trading_tokens_for_heads_moves_a_share_of_the_operands(is_causal):
    tensors = operands(6, 6, 60, 60, 16)
    split = [shard(each, 2) for each in tensors]
    with receives_at_most(0.35 * sum(each.nbytes for each in tensors)), communicates(*["all_to_all"] * 4):
        found = attend(*split, is_causal=is_causal)
    assert_matches(found, attend(*tensors, is_causal=is_causal), **CLOSE)


@on_ranks(2, 3, 4, heads=[1, 5], is_causal=[False, True])
def test_every_rank_computes_about_as_many_scores(heads, is_causal):
    split, computed = [shard(each, 2) for each in operands(heads, heads, 240, 240)], []

    class Counting(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "scaled_dot_product" in func.__name__:
                skips_half = (kwargs or {}).get("is_causal") or args[4:5] == (True,)
                computed.append(args[0][..., 0].numel() * (args[0].shape[-2] / 2 if skips_half else args[1].shape[-2]))
            return func(*args, **kwargs or {})

    with Counting():
        attend(*split, is_causal=is_causal)
    share = 2 * heads * 240 * 240 / world() / (2 if is_causal else 1)
    assert 0.9 * share < sum(computed) < 1.2 * share


@on_ranks(2, 3, 4, queries_are_split=[False, True])
def test_decoding_moves_nothing_that_grows_with_the_cache(queries_are_split):
    received = []
    for keys in 200, 2000:
        query, *cache = operands(4, 2, 1, keys, 8)
        split = [shard(query, 1) if queries_are_split else query, *(shard(each, 2) for each in cache)]
        with trace() as traced:
            found = attend(*split)
        assert_matches(found, attend(query, *cache), **CLOSE)
        received.append(sum(event.bytes for event in traced.events))
    assert received[0] == received[1] <= 1.25 * query.nbytes * (world() - 1) + query.nbytes * queries_are_split


@on_ranks(3)
def test_rows_that_a_finite_mask_hides_weigh_all_keys_alike():
    query, *cache = operands(2, 2, 1, 100)
    mask = torch.full((1, 100), torch.finfo(torch.float32).min)
    for spec in specs(cache[0].shape, 2):
        assert_matches(
            attend(query, *(shard(each, spec) for each in cache), mask), attend(query, *cache, mask), **CLOSE
        )


@on_ranks(2)
def test_several_blocks_on_a_rank():
    with mock.patch.multiple(local, _QUERIES_IN_A_BLOCK=3, _ELEMENTS_IN_A_BLOCK=1):
        for lengths in (40, 40), (40, 31), (3, 400):
            for options in masks(1, *lengths):
                inputs = [shard(each, 2) for each in operands(1, 1, *lengths)]
                assert_gradients_as_in_torch(partial(attend, **options), inputs, **CLOSE)


@on_ranks(2, 3, heads=[(7, 7), (4, 2), (10, 5)])
def test_long_keys_travel_in_rounds(heads):
    tensors = operands(*heads, 17, 17)  # no other test has cached a step for this length
    query, *cache = (shard(each.transpose(1, 2).contiguous(), 1).transpose(1, 2) for each in tensors)
    with mock.patch.object(ways, "_KEY_ELEMENTS_IN_A_ROUND", 1):
        for options in masks(heads[0], 17, 17):
            for first in query, tensors[0]:
                assert_gradients_as_in_torch(partial(attend, **options), [first, *cache], **CLOSE)
        with trace() as traced:
            found = attend(query, *cache, is_causal=True)
    assert found.stride() == attend(*tensors, is_causal=True).stride()
    one_kv_head = cache[0].nbytes / heads[1]
    assert max(event.bytes for event in traced.events) <= one_kv_head * heads[0] / heads[1]


@on_ranks(3)
def test_a_split_mask_gets_its_gradient():
    for lengths, dim in product([(9, 9), (1, 50)], range(3)):
        inputs = [*(shard(each, 2) for each in operands(4, 4, *lengths)), shard(torch.randn(4, *lengths), dim)]
        assert_gradients_as_in_torch(attend, inputs, **CLOSE)


@on_ranks(2, dim=[0, 1, 2])
def test_masks_that_only_describe_their_values(dim):
    for bias, lengths in product([causal_lower_right, causal_upper_left], [(2, 2), (3, 20)]):
        inputs = [shard(each, dim) for each in operands(2, 2, *lengths)]
        with without_fallback():
            assert_gradients_as_in_torch(partial(attend, attn_mask=bias(*lengths)), inputs, **CLOSE)


@on_ranks(2)
def test_unusual_shapes():
    query, key, value = operands(4, 4, 1, 30)
    for inputs in (query, key, value[:, :2]), (query[..., :0], key[..., :0], value):
        assert_matches(attend(*(shard(each, 2) for each in inputs)), attend(*inputs), **CLOSE)


@on_ranks(3, dims=[2, 3, 5])
def test_other_numbers_of_dims(dims):
    for queries, is_causal in product((1, 30), (False, True)):
        inputs = [shard(torch.randn(2, 2, 4, length, 4)[(0,) * (5 - dims)], -2) for length in (queries, 30, 30)]
        assert_gradients_as_in_torch(partial(F.scaled_dot_product_attention, is_causal=is_causal), inputs, **CLOSE)


@on_ranks(4, heads=slow_except([(8, 4), (6, 3), (3, 3)], (6, 3)))
def test_on_a_mesh(heads):
    splits = [{2: (0, 1)}, {0: 0, 2: 1}, {1: 0, 2: 1}, {2: 0}, {2: 1}]
    for lengths, of_query, of_keys in product([(12, 12), (2, 50)], splits, splits):
        query, *cache = operands(*heads, *lengths)
        specs = (MeshShardingSpec(Mesh((2, 2)), each) for each in (of_query, of_keys, of_keys))
        inputs = list(map(shard, (query, *cache), specs))
        for is_causal in False, True:
            assert_gradients_as_in_torch(partial(attend, is_causal=is_causal), inputs, **CLOSE)


@on_ranks(2, queries=[1, 64])
def test_half_precision_and_autocast(queries):
    tensors = [each.bfloat16() for each in operands(3, 3, queries, 64, 16)]
    exact = attend(*(each.double() for each in tensors))
    found = attend(*(shard(each, 2) for each in tensors))
    with torch.autocast(tensors[0].device.type, torch.bfloat16):
        cast = attend(*(shard(each.float(), 2) for each in tensors))
    for each in found, cast:
        assert isinstance(each, ShardedTensor)
        assert_matches(each, exact.bfloat16(), rtol=0.02, atol=0.01)


@pytest.mark.slow
@on_cpus(2, 4, heads=[1, 4])
def test_no_rank_stores_the_scores_or_a_mask(heads):
    peaks = []
    for tokens in 6000, 18000:
        inputs = [shard(torch.randn(1, heads, tokens, 16), 2).requires_grad_() for _ in range(3)]
        peaks.append(peak_bytes(lambda inputs=inputs: attend(*inputs, is_causal=True).sum().backward()))
    assert peaks[1] < 3.2 * peaks[0] and peaks[1] < 18000 * 18000 * 4 / 50
