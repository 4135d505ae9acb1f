"""One rank's term of a sum may overflow where the sum doesn't. The result is then still torch's."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sharded
from sharded import ShardedTensor, Signature
from sharded.nn import ColumnParallelLinear, RowParallelLinear
from tests.oracle import (
    assert_exact,
    assert_gradient_matches,
    assert_gradients_as_in_torch,
    assert_matches,
    layouts,
    leaf,
    rank,
    shard,
    whole,
    without_fallback,
)
from tests.ranks import GLOO, device, on_cpus, on_ranks

HALF = torch.float16


def cancelling(rows=1):
    return torch.tensor([[300.0, 1, -300]] * rows, dtype=HALF)


def column(x):
    return torch.full((3, 1), 300, dtype=x.dtype)


PRODUCTS = {
    "matmul": lambda x: x @ column(x),
    "mv": lambda x: x.mv(column(x)[:, 0]),
    "dot": lambda x: x[0].dot(column(x)[:, 0]),
    "bmm": lambda x: x[None].bmm(column(x)[None]),
    "addmm": lambda x: torch.addmm(x.new_ones(1), x, column(x), alpha=2),
    "linear": lambda x: F.linear(x, column(x).T, bias=x.new_ones(1)),
    "einsum": lambda x: torch.einsum("ik,kj->ij", x, column(x)),
    "conv": lambda x: F.conv1d(x[..., None], column(x)[None]),
}


@on_ranks(2, 3, GLOO)
def test_products():
    for name, product in PRODUCTS.items():
        for x in layouts(cancelling(), [1]):
            with without_fallback():
                found = product(x)
                with torch.autocast(device().type, HALF):
                    cast = product(x.float())
                    assert_exact(cast, product(cancelling().float()))
            assert type(found) is type(product(x.float())), name
            assert_exact(found, product(cancelling()))


@on_cpus(3)
def test_other_sums():
    table, ids, scales = cancelling().T, torch.arange(3)[None], torch.full((1, 3), 300, dtype=HALF)
    found = F.embedding_bag(ids, shard(table, 0), mode="sum", per_sample_weights=scales)
    assert_exact(found, torch.tensor([[300]], dtype=HALF))
    project = sharded.register_sharding(lambda x, w: x @ w, Signature({"x": "i k", "w": "k j"}, ["i j"], summed="k"))
    assert project(shard(cancelling(), 1), column(table)).full_tensor() == 300
    terms = ShardedTensor.from_partial(torch.tensor([[1e10, 0.0, -1e10][rank()]]))
    for scale in lambda x: x * 1e30, lambda x: x / 1e-30, lambda x: x.add(x, alpha=1e30):
        assert_exact(scale(terms), torch.zeros(1))


@on_ranks(2, 3)
def test_gradients_that_are_sums():
    for product in torch.matmul, lambda x, w: F.linear(x, w.T):
        for x in layouts(cancelling().T, [0]):
            ours, theirs = (torch.ones(1, 1, dtype=HALF, requires_grad=True) for _ in range(2))
            product(x, ours).backward(column(x))
            product(whole(x), theirs).backward(column(x))
            assert_gradient_matches(ours, theirs)
        for x in shard(torch.randn(5, 4, dtype=HALF), 0), shard(torch.randn(5, 4, dtype=HALF), 1):
            assert_gradients_as_in_torch(product, [x, torch.randn(4, 3, dtype=HALF)], rtol=4e-3, atol=4e-3)


def layer_of(weight):
    layer = nn.Linear(weight.shape[1], weight.shape[0], dtype=weight.dtype)
    layer.load_state_dict({"weight": weight, "bias": torch.ones(len(weight))})
    return layer


@on_ranks(2, 3, autocast=[False, True])
def test_parallel_layers(autocast):
    dtype = torch.float32 if autocast else HALF
    row, wide = layer_of(column(cancelling()).T.to(dtype)), layer_of(cancelling().T.to(dtype))
    cases = [
        (RowParallelLinear, row, cancelling(), torch.ones(1, 1)),
        (RowParallelLinear, row, cancelling(20), torch.ones(20, 1)),
        (ColumnParallelLinear, wide, torch.ones(1, 1), torch.full((1, 3), 300)),
    ]
    for kind, stock, x, gradient in cases:
        ours, theirs, inputs = kind.from_module(stock), copy.deepcopy(stock), [leaf(x.to(dtype)) for _ in range(2)]
        with torch.autocast(device().type, HALF, enabled=autocast):
            found, expected = ours(inputs[0]), theirs(inputs[1])
            with torch.no_grad():
                assert_exact(ours(inputs[0]), expected)
        assert type(found) is ShardedTensor
        assert_exact(found, expected)
        for result in found, expected:
            result.backward(gradient.to(HALF))
        for pair in inputs, (ours.weight, theirs.weight), (ours.bias, theirs.bias):
            assert_gradient_matches(*pair)


class TwoProducts(nn.Module):
    """The terms of each product overflow, and so would those of their sum."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (layer_of(column(cancelling()).T.repeat(4, 1)) for _ in range(2))
        self.norm = nn.RMSNorm(4, dtype=HALF)

    def forward(self, x):
        total = self.first(x) * 2 + self.second(x)
        return self.norm(total), total


@pytest.mark.slow
@on_ranks(2, 3)
@torch.no_grad()
def test_compiled_layers():
    stock = TwoProducts()
    model = copy.deepcopy(stock)
    for name in "first", "second":
        setattr(model, name, layer := RowParallelLinear.from_module(getattr(stock, name)))
        layer._is_traced = True  # as in a transformers model
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for tokens in 2, 20:
        torch.testing.assert_close(compiled(cancelling(tokens)), stock(cancelling(tokens)))


@on_cpus(2, 3)
def test_attention_with_dropout():
    query, key, value = 200 + torch.randn(1, 2, 5, 8), 200 + torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 8)

    def attend(*operands):
        torch.manual_seed(1)
        return F.scaled_dot_product_attention(*operands, dropout_p=0.1)

    for dtype, autocast in (HALF, False), (torch.float32, True):
        operands = [each.to(dtype) for each in (query, key, value)]
        with torch.autocast("cpu", HALF, enabled=autocast):
            expected = attend(*operands)
            for dim in 1, 2:
                # Scores near 100,000 are rounded to 0.01 even in fp32.
                assert_matches(attend(*map(partial(shard, spec=dim), operands)), expected, rtol=0, atol=0.05)
        assert expected.isfinite().all()


@on_cpus(2, 3)
def test_a_gradient_of_attention_that_is_a_sum():
    query, key, gradient = torch.zeros(1, 1, 12, 2, dtype=HALF), torch.zeros(1, 1, 1, 2, dtype=HALF), cancelling()
    gradient = (gradient * 100).T.repeat_interleave(4, 0).expand(1, 1, 12, 2)
    value = leaf(key)
    F.scaled_dot_product_attention(shard(query, 2), key, value).backward(gradient)
    assert_exact(value.grad, torch.full_like(key, 400))


@pytest.mark.slow
@on_cpus(3, family=["llama", "gpt2"])
def test_a_model(family):
    from tests.models.models import FAMILIES, padded_batch, with_twin

    (model, reference), close = with_twin(FAMILIES[family]().half()), {"rtol": 0.03, "atol": 0.1}
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for batch in padded_batch(1, 1), padded_batch(2, 17):
        with torch.no_grad():
            expected = reference(**batch).logits
            assert_matches(model(**batch).logits, expected, **close)
            if batch["input_ids"].numel() > 1:
                assert_matches(compiled(**batch).logits, expected, **close)
    for each in model, reference:
        each(**batch, labels=batch["input_ids"]).loss.backward()
    for pair in zip(model.parameters(), reference.parameters(), strict=True):
        assert_gradient_matches(*pair, **close)
