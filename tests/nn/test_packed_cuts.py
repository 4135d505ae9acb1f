"""Cutting and joining a packed weight gives what the same does to its floats."""

import random

import torch

from sharded.kernels.packed import Packed
from sharded.models.files.lazy import lazy_view
from sharded.models.quantised.base import Format, Scheme
from sharded.nn import packed_cuts as cuts
from sharded.nn.packed import PackedWeight
from sharded.nn.packed_shard import PackedShard


def drawn(draw):
    code, shape = draw.choice(["int4", "int8", "fp4"]), (draw.randint(2, 13), 2 * draw.randint(2, 9))
    like = Scheme(code, draw.choice([1, 3, 4, 99]), draw.choice([2, 4, 6, 99]), torch.float32, code == "int4").empty(
        shape
    )
    parts = [torch.randint(1, 100, each.shape).to(each.dtype) for each in cuts.parts_of(like)]
    return cuts.with_parts(like, parts)


def steps(draw, shape):
    dim = draw.randrange(2)
    start = 2 * draw.randrange(shape[dim] // 2)
    piece = (slice(None),) * dim + (slice(start, start + 2 * draw.randint(1, 4)),)
    return [
        lambda w: w[piece],
        lambda w: torch.cat([w, w[:], w], dim).contiguous(),
        lambda w: torch.stack([w, w.clone()]).mT.chunk(2)[1].squeeze(0),
        lambda w: torch.stack([w, w]).permute(0, 2, 1).unbind()[0].T.split(2, 1)[0],
    ]


def test_a_large_stack_is_unpacked_matrix_by_matrix(monkeypatch):
    matrix = PackedWeight.of(drawn(random.Random(1)), torch.float32)
    stack, expected = torch.stack([matrix, matrix]), matrix.dequantize().expand(2, -1, -1)
    monkeypatch.setattr("sharded.kernels.packed._LARGEST_STACK", 0)
    assert torch.equal(stack.dequantize(), expected)


def test_views_and_joins_stay_packed_in_memory_and_in_files():
    draw = random.Random(0)
    torch.manual_seed(0)
    for _ in range(25):
        packed: Packed = drawn(draw)
        weights = PackedWeight.of(packed, torch.float32), Format({}).weight("w", cuts.mapped(packed, lazy_view), {})
        floats, chosen = weights[0].dequantize(), steps(draw, packed.shape)
        for weight in weights:
            found, expected = weight, floats
            for step in chosen:
                found, expected = step(found), step(expected)
                assert type(found) is type(weight) and torch.equal(found.dequantize(), expected)
            finer = cuts.with_blocks(weight.packed, (1, 2))
            assert torch.equal(cuts.with_blocks(finer, cuts.blocks_of(weight.packed)).scale, packed.scale)


def test_a_term_of_a_sum_in_fp16_does_not_overflow_whichever_way_the_weight_is_stored():
    packed = Packed(torch.full((32, 32), 100, dtype=torch.int8), torch.ones(32, 1), None, "int8", 1, 32)
    for is_transposed in False, True:
        for dtype in torch.float16, torch.float32:
            with torch.autocast("cpu", torch.float16, enabled=dtype is torch.float32):
                x, bias = torch.full((2, 32), 100, dtype=dtype), torch.ones(32, dtype=dtype)
                term = PackedShard(packed, dtype, is_transposed).linear(x, bias, is_wide=True)
            torch.testing.assert_close(term, torch.full((2, 32), 32 * 100 * 100 + 1.0))
