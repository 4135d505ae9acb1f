"""Torch's own attention and transformer layers, split with no plan."""

import pytest
import torch
from torch import nn

from sharded import parallelize
from sharded.errors import ShapeError
from tests.models.models import with_twin
from tests.models.own_models import assert_runs_and_trains_alike, split_names, with_random_weights
from tests.oracle import refused, world
from tests.ranks import on_cpus, slow_except

OPTIONS = {
    "packed": {},
    "batch first": {"batch_first": True, "dropout": 0.3},
    "separate": {"kdim": 7, "vdim": 9, "bias": False},
    "extra tokens": {"add_bias_kv": True, "add_zero_attn": True, "dropout": 0.3},
}


def padding(batch, tokens):
    return torch.arange(tokens) >= torch.tensor([tokens, tokens - 2, 1])[:batch, None]


@on_cpus(1, 2, 3, 4, kind=slow_except(OPTIONS, "batch first"))
def test_multihead_attention(kind):
    model, reference = with_twin(with_random_weights(nn.MultiheadAttention(12, 3, **OPTIONS[kind])))
    assert split_names(model) == {name for name, _ in reference.named_parameters()} - {"out_proj.bias"}
    query, key, value = torch.randn(5, 2, 12), torch.randn(5, 2, model.kdim), torch.randn(5, 2, model.vdim)
    inputs = [each.transpose(0, 1) if model.batch_first else each for each in (query, key, value)]
    future = torch.ones(5, 5, dtype=torch.bool).triu(1)
    for options in [
        {},
        {"average_attn_weights": False, "attn_mask": torch.randn(2 * 3, 5, 5)},
        {"need_weights": False, "attn_mask": future, "key_padding_mask": padding(2, 5)},
        {"need_weights": False, "attn_mask": future, "is_causal": True},
    ]:
        counts = assert_runs_and_trains_alike(model, reference, *inputs, **options)
        assert counts[0] == (1 + options.get("need_weights", True)) * (world() > 1)
    assert_runs_and_trains_alike(model, reference, query[:3, 0], key[:, 0], value[:, 0], padding(2, 5)[1])
    if model.kdim == 12:
        assert_runs_and_trains_alike(model, reference, *inputs[:1] * 3)


@on_cpus(2)
def test_bad_arguments_raise():
    model, x = parallelize(nn.MultiheadAttention(12, 3)), torch.randn(5, 2, 12)
    with refused(ShapeError, r"attn_mask is \[1, 5\]"):
        model(x, x, x, attn_mask=torch.zeros(1, 5))
    with refused(ShapeError, "batch sizes differ"):
        model(x, x[:, :1], x[:, :1])
    with refused(RuntimeError, "needs the attn_mask"):
        model(x, x, x, is_causal=True)


@pytest.mark.filterwarnings("ignore:.*nested")
@on_cpus(1, 2, 3, batch_first=slow_except([True, False], True), norm_first=slow_except([False, True], False))
def test_transformer(batch_first, norm_first):
    """With `batch_first`, torch's plain encoder drops the padding in eval mode."""
    options = {"dropout": 0.2, "batch_first": batch_first, "norm_first": norm_first}
    model, reference = with_twin(with_random_weights(nn.Transformer(12, 2, 2, 1, 17, **options)))
    assert split_names(model).issuperset(name for name, each in model.named_parameters() if each.ndim == 2)
    source, target = (torch.randn((3, tokens, 12) if batch_first else (tokens, 3, 12)) for tokens in (19, 17))
    masks = {"tgt_mask": nn.Transformer.generate_square_subsequent_mask(17), "src_key_padding_mask": padding(3, 19)}
    blocks = 2 * 2 + 3
    for options in {}, masks, {"src_key_padding_mask": padding(3, 19).flip(1)}:
        forward, step = assert_runs_and_trains_alike(model, reference, source, target, **options)
        assert forward <= 2 * blocks and step <= 4 * blocks
