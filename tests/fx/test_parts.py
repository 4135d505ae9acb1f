"""A graph keeps heads and features split between a column and a row layer, and joins them where it must."""

import pytest
import torch
import torch.nn.functional as F

import sharded
from sharded.comm import group_of
from sharded.layout import Split
from sharded.nn.traced import Traced
from tests.oracle import world
from tests.ranks import on_ranks

HEADS, WIDTH = 6, 4
FEATURES = HEADS * WIDTH


def heads_of(x):
    return x.view(*x.shape[:-1], -1, WIDTH).transpose(1, 2)


def features_of(x):
    return x.permute(0, 2, 1, 3).flatten(2)


def attention(x, y, plain):
    mask = plain[:, None, :, :1] + plain[:, None, None, :, 1]
    return features_of(F.scaled_dot_product_attention(heads_of(x), heads_of(y), heads_of(x * y), mask))


def spelled_attention(x, y, plain):
    scores = heads_of(x) @ heads_of(y).transpose(-1, -2) + heads_of(plain)[..., :1]
    return features_of(F.dropout(scores.softmax(-1).type_as(scores), 0.5, False) @ heads_of(y))


def grouped_attention(x, y, plain):
    queries = heads_of(x)[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) * torch.arange(12.0).view(12, 1, 1)
    output = F.scaled_dot_product_attention(queries, heads_of(y), heads_of(y), enable_gqa=True)
    return features_of(output.reshape(x.shape[0], HEADS, 2, -1, WIDTH).sum(2, keepdim=True).flatten(1, 2))


def rotated(x, y, plain):
    x = heads_of(x)
    halves, pairs = torch.cat([-x[..., 2:], x[..., :2]], -1), torch.stack([x[..., 1::2], x[..., ::2]], -1)
    return features_of(F.rms_norm(halves.view_as(x) + pairs.reshape_as(x), [WIDTH]))


def in_place(x, y, plain):
    gate = F.silu(x * 2, True)
    return gate * y


def written_through_a_view(x, y, plain):
    result = x * y
    result[..., :3] = 0
    return result


def written_later(x, y, plain):
    result = x * plain
    plain.add_(1)
    return result + plain + y


def by_the_width(x, y, plain):
    return (x + y) / x.size(-1)


# Each function with the number of all-gathers that it keeps, apart from the one of its result.
CASES = {
    "gated": (lambda x, y, plain: F.gelu(x) * y + plain[0, 0], 0),
    **{each.__name__: (each, 0) for each in (attention, spelled_attention, grouped_attention, rotated, by_the_width)},
    "layer norm": (lambda x, y, plain: F.layer_norm(x * y, [FEATURES], plain[0, 0], plain[0, 1]), 1),
    "rms norm": (lambda x, y, plain: F.rms_norm(x * y, [FEATURES], plain[0, 0]), 1),
    "norm of a plain tensor": (lambda x, y, plain: F.rms_norm(plain, [FEATURES]) * x, 0),
    "softmax of features": (lambda x, y, plain: x.softmax(2) * y, 1),
    "softmax of heads": (lambda x, y, plain: features_of(heads_of(x).softmax(1)) * y, 1),
    "mean of features": (lambda x, y, plain: x - x.mean(-1, keepdim=True), 1),
    "swapped halves": (lambda x, y, plain: torch.cat([x[..., 12:], x[..., :12]], -1), 1),
    "cut heads": (lambda x, y, plain: x.view(2, -1, 1, FEATURES).flip(-1).flatten(2), 1),
    "interleaved": (lambda x, y, plain: x.view(2, -1, WIDTH, HEADS).transpose(2, 3).flatten(2), 1),
    **{each.__name__: (each, None) for each in (in_place, written_through_a_view, written_later)},
}


@pytest.mark.slow
@on_ranks(3, case=list(CASES))
@torch.no_grad()
def test_only_the_joins_that_are_needed_stay(case):
    (function, gathers), group = CASES[case], group_of(None)
    split = Split.from_sizes((0,), world(), [2, 0, 1], [3 * WIDTH, 2 * WIDTH, WIDTH])

    def block(x, y, plain):
        how = Traced(group, "test")
        x, y = (how.joined(how.part(each, 2, split), 2, split) for each in (x, y))
        return how.joined(how.part(function(x, y, plain), 2, split), 2, split)

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="eager")
    for tokens in 5, 8, 3:
        inputs = [torch.randn(2, tokens, FEATURES) for _ in range(3)]
        expected = function(*(each.clone() for each in inputs))
        with sharded.trace() as collectives:
            torch.testing.assert_close(compiled(*inputs), expected, rtol=1e-4, atol=1e-4)
        assert gathers is None or len(collectives.events) == gathers + 1
