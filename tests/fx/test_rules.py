"""A graph's node gets its answers from the rules of eager mode, whichever of its sizes are symbolic."""

import pytest
import torch
import torch.nn.functional as F

from sharded.fx.compiling.rules import Part, keeps_pending, operand_parts


def last_node(function, *shapes):
    """As Dynamo traces it. Sizes of 2 and 3 are symbolic."""
    graphs, inputs = [], [torch.ones(shape) for shape in shapes]
    for each in inputs:
        torch._dynamo.maybe_mark_dynamic(each, [dim for dim, size in enumerate(each.shape) if size in (2, 3)])

    def backend(module, example_inputs):
        graphs.append(module.graph)
        return module

    torch.compiler.reset()
    torch.compile(function, fullgraph=True, backend=backend)(*inputs)
    return graphs[0].output_node().all_input_nodes[0]


def grouped_attention(query, key):
    return F.scaled_dot_product_attention(query, key, key, enable_gqa=True)


def causal_attention(query, key):
    return F.scaled_dot_product_attention(query, key, key, is_causal=True)


# A function, its inputs' shapes, and the dim of its result that is halved. Then the dims that operands need halved.
PARTS = {
    "einsum": (lambda x, y: torch.einsum("bhd,bdhk->bkh", x, y), [(2, 4, 5), (2, 5, 4, 7)], 2, [1, 2]),
    "linear": (lambda x, y: F.linear(x, y), [(2, 5), (8, 5)], 1, [0]),
    "stack in front": (lambda x: torch.stack([x, x]), [(2, 8)], 2, [1]),
    "cumsum of tokens": (lambda x: x.cumsum(0), [(2, 8)], 1, [1]),
    "cumsum of features": (lambda x: x.cumsum(1), [(2, 8)], 1, None),
    "triangle": (lambda x: x.tril(), [(8, 8)], 1, None),
    "one operand in two ways": (lambda x: x @ x, [(8, 8)], 1, None),
    "merged tokens": (lambda x: x.view(x.shape[0] * x.shape[1], 4, 5), [(2, 3, 20)], 1, [2]),
    "sizes that are equal by chance": (lambda x: x.view(6, 4, -1), [(2, 3, 4, 6)], 1, None),
    "a slice with a start": (lambda x: x[:, -7::2], [(2, 8)], 1, None),
    "a slice of tokens": (lambda x: x[1:, None], [(3, 8)], 2, [1]),
    "a view with a size of the whole": (lambda x: x.narrow(1, 0, 8), [(2, 8)], 1, None),
    "whole KV groups": (grouped_attention, [(2, 8, 3, 5), (2, 4, 3, 5)], 1, [1, 1]),
    "one KV head": (grouped_attention, [(2, 8, 3, 5), (2, 1, 3, 5)], 1, [1]),
    "a part of a KV group": (grouped_attention, [(2, 10, 3, 7), (2, 5, 3, 7)], 1, None),
    "causal queries": (causal_attention, [(1, 1, 8, 5), (1, 1, 8, 5)], 2, None),
}


def halves(node, dim):
    size = node.meta["example_value"].shape[dim]
    return Part(dim, (0, 0, size // 2, 1, size // 2, size))


@pytest.mark.parametrize("case", PARTS)
def test_the_parts_that_a_node_needs(case):
    function, shapes, dim, expected = PARTS[case]
    node = last_node(function, *shapes)
    parts = operand_parts(node, halves(node, dim))
    assert (parts and [part.dim for part in parts.values()]) == expected
    assert all(part == halves(operand, part.dim) for operand, part in (parts or {}).items())


# A function of a sum and a plain tensor, and whether it may run on the sum's terms.
SUMS = {
    "scaled": (lambda total, plain: -0.5 * total, True),
    "divided": (lambda total, plain: total / 4, True),
    "reshaped": (lambda total, plain: total.flatten(), True),
    "gated": (lambda total, plain: total * plain.sigmoid(), True),
    "by any tensor": (lambda total, plain: total * plain, False),
    "by a huge number": (lambda total, plain: total * 1e30, False),
    "over a gate": (lambda total, plain: total / plain.sigmoid(), False),
    "as a divisor": (lambda total, plain: 1 / total, False),
    "plus a number": (lambda total, plain: total + 1, False),
    "plus a residual": (lambda total, plain: total + plain, False),
    "squared": (lambda total, plain: total * total, False),
    "as bits": (lambda total, plain: total.view(torch.int32), False),
}


@pytest.mark.parametrize("case", SUMS)
def test_the_nodes_that_keep_a_sum_pending(case):
    function, expected = SUMS[case]
    node = last_node(function, (2, 8), (2, 8))
    assert keeps_pending(node, [each for each in node.all_input_nodes if "total" in each.name]) is expected
