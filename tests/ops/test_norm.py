import itertools
import re

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from sharded import ShardedTensor, ShardingError, add_layer_norm, add_rms_norm
from tests.oracle import (
    assert_exact,
    assert_matches,
    assert_same_layout,
    communicates,
    layouts,
    pending,
    refused,
    shard,
    whole,
    world,
)
from tests.ranks import on_ranks

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def randomized(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module.requires_grad_(False)


@on_ranks(shape=[(26,), (35, 26), (16, 35, 26)], kind=[nn.LayerNorm, nn.RMSNorm])
def test_stock_modules_keep_the_layout(shape, kind):
    values = torch.randn(16, 35, 26)
    for affine, tensor in itertools.product([True, False], layouts(values)):
        module = randomized(kind(shape, elementwise_affine=affine))
        rows_are_split = tensor.sharding_spec().dim >= 3 - len(shape)
        with communicates(*["all_gather"] * rows_are_split) as traced:
            result = module(tensor)
        rows = values.numel() // torch.Size(shape).numel()
        assert sum(event.bytes for event in traced.events) <= rows * 2 * 4 * (world() - 1)
        assert_matches(result, module(values))
        assert_same_layout(result, tensor)


@on_ranks(dtype=FLOATS)
def test_dtypes_strides_and_sharded_parameters(dtype):
    values, weight, bias = (torch.randn(shape).to(dtype) for shape in [(7, 2), 7, 7])
    layer = F.layer_norm(values.t().double(), (7,), weight.double(), bias.double()).to(dtype)
    rms = F.rms_norm(values.t().double(), (7,), weight.double(), 1e-3).to(dtype)
    for tensor in values, *layouts(values):
        assert_matches(torch.layer_norm(tensor.t(), [7], shard(weight, 0), bias), layer)
        assert_matches(torch.rms_norm(tensor.t(), [7], shard(weight, 0), eps=1e-3), rms)


@on_ranks()
def test_statistics_merge_stably():
    values = torch.randn(3, 500) + 1000
    expected = F.layer_norm(values.double(), (500,))
    torchs_error = (F.layer_norm(values, (500,)) - expected).abs().max()
    for tensor in layouts(values):
        assert (F.layer_norm(tensor, (500,)).full_tensor() - expected).abs().max() <= 4 * torchs_error
    large = torch.full((2, 7), 30000.0).half()
    assert_matches(F.rms_norm(shard(large, 1), (7,)), torch.ones(2, 7).half())


@on_ranks()
def test_torchs_defaults_and_mixed_dtypes():
    tiny, weight = torch.randn(3, 7) * 1e-3, torch.randn(7)
    for dim in 0, 1:
        for values in tiny, tiny.double(), tiny.bfloat16():
            assert_matches(F.rms_norm(shard(values, dim), (7,)), F.rms_norm(values, (7,)))
        if tiny.is_cpu:
            assert_matches(
                F.layer_norm(shard(tiny.bfloat16(), dim), (7,), weight), F.layer_norm(tiny.bfloat16(), (7,), weight)
            )


@on_ranks()
def test_errors():
    for tensor in shard(torch.randn(16, 35, 26), 0), shard(torch.randn(16, 35, 26), 2):
        with refused(
            ValueError, re.escape("normalized_shape dim must not be greater than the dim of the sharded tensor.")
        ):
            nn.LayerNorm((14, 55, 35, 26))(tensor)
        text = "Given normalized_shape=[35], expected input with shape [*, 35], but got input of size [16, 35, 26]."
        with refused(ValueError, re.escape(text)):
            nn.LayerNorm(35)(tensor)
        with refused(RuntimeError, "weight has shape"):
            F.rms_norm(tensor, (26,), torch.ones(25))
        with refused(RuntimeError):
            F.layer_norm(tensor.long(), (26,))
        with refused(RuntimeError):
            F.layer_norm(tensor, (26,), torch.ones(26).double())
    with refused(RuntimeError):
        add_rms_norm(pending(4, 8)[0], torch.ones(4, 7), torch.ones(8), 1e-5)
    with refused(ShardingError, "TwoTensor"):  # a wrapper has no memory for the kernel to read
        add_rms_norm(torch.ones(4, 8), None, TwoTensor(torch.ones(8), torch.ones(8)), 1e-5)
    with refused(ValueError):
        add_rms_norm(pending(4, 8)[0], torch.ones(4, 8), torch.ones(7), 1e-5)


@on_ranks(shape=[(2, 9), (37, 9), (2, 19, 9), (3, 1, 9), (9,)], dtype=[torch.float32, torch.bfloat16])
def test_add_norm_on_every_kind_of_input(shape, dtype):
    (owed, a), b = pending(*shape, dtype=dtype), torch.randn(shape).to(dtype)
    weight, bias, tokens = torch.randn(9).to(dtype), torch.randn(9).to(dtype), max(0, len(shape) - 2)
    residuals = [None, b, *layouts(b, [tokens]), shard(b, -1)]
    for x, residual, gather in itertools.product([a, shard(a, tokens), owed], residuals, [False, True]):
        total = a if residual is None else a + b
        for (normed, added), expected in [
            (
                add_rms_norm(x, residual, weight, 1e-5, gather=gather),
                F.rms_norm(total.double(), (9,), weight.double(), 1e-5),
            ),
            (
                add_layer_norm(x, residual, None, bias, 1e-5, gather=gather),
                F.layer_norm(total.double(), (9,), None, bias.double()),
            ),
        ]:
            assert not gather or type(normed) is torch.Tensor
            assert_matches(normed, expected.to(dtype))
            assert_matches(added, total)
        assert_matches(x, a)
        assert residual is None or torch.equal(whole(residual), b)


@on_ranks()
def test_add_norm_broadcasts_and_promotes():
    (owed, a), weight = pending(20, 8), torch.randn(8).double()
    for residual in torch.randn(8).double(), torch.randn(20, 8).double():
        normed, total = add_rms_norm(owed, residual, weight, 1e-5, gather=True)
        assert_matches(total, a + residual, rtol=1e-6, atol=1e-6)
        assert_matches(normed, F.rms_norm(whole(total), (8,), weight, 1e-5))
    other, b = pending(20, 8)
    assert_matches(add_rms_norm(owed, other, None, 1e-5)[1], a + b)


@on_ranks()
def test_the_collectives_of_add_norm():
    many, few, weight = pending(1, 50, 8)[0], pending(1, 2, 8)[0], torch.ones(8)
    with communicates("reduce_scatter", "all_gather"):
        _, stream = add_rms_norm(many, torch.ones(1, 50, 8), weight, 1e-5, gather=True)
    assert stream.sharding_spec().dim == 1
    with communicates("reduce_scatter"):
        normed, _ = add_rms_norm(many, stream, weight, 1e-5)
    assert_same_layout(normed, stream)
    with communicates():
        add_layer_norm(stream, stream, weight, weight, 1e-5)
    with communicates("all_reduce"):
        add_rms_norm(few, torch.ones(1, 2, 8), weight, 1e-5, gather=True)
    with communicates("reduce_scatter"):
        assert type(add_rms_norm(few, None, weight, 1e-5)[0]) is ShardedTensor


@on_ranks(tokens=[3, 50], dtype=[torch.float32, torch.bfloat16])
def test_a_deferred_residual_add_equals_the_immediate_one(tokens, dtype):
    (immediate, value), residual = pending(2, tokens, 8, dtype=dtype), torch.randn(2, tokens, 8).to(dtype)
    expected = residual + immediate
    assert_matches(expected, residual + value)
    with communicates("reduce_scatter" if tokens == 50 else "all_reduce") as traced:
        total = residual + immediate.clone()
        assert not traced.events
        normed = F.rms_norm(total, (8,), eps=1e-5)
        doubled = total * 2  # the norm has settled it
    assert_exact(total, whole(expected))
    assert_exact(doubled, whole(expected) * 2)
    assert_matches(normed, F.rms_norm(whole(expected), (8,), eps=1e-5))
    assert_matches(F.layer_norm(residual + immediate.clone(), (tokens, 8)), F.layer_norm(whole(expected), (tokens, 8)))


@on_ranks(mode=[torch.no_grad, torch.inference_mode])
def test_later_writes_never_reach_a_deferred_sum(mode):
    values = torch.randn(20, 8)

    def handed_out_earlier():
        tensor = shard(values, 0)
        local = tensor.local_tensor()
        return tensor, lambda: local.zero_()

    with mode():
        for make in (
            lambda: (plain := values.clone(), plain.zero_),
            lambda: (tensor := shard(values, 0), tensor.zero_),
            lambda: (tensor := shard(values, 0), tensor.t().zero_),
            lambda: (tensor := shard(values, 0), lambda: tensor.local_tensor().zero_()),
            handed_out_earlier,
        ):
            (residual, overwrite), (owed, value) = make(), pending(20, 8, owned=True)
            total = residual + owed
            overwrite()
            owed.zero_()
            assert_matches(total, values + value)
        local = values.clone()
        total = ShardedTensor.from_partial(local) + values
        local.zero_()
        assert_matches(total, values * (world() + 1))
