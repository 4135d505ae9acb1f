"""Whatever their seeds, the ranks of a model draw rank 0's random numbers, or all raise."""

import random
from unittest import mock

import numpy
import pytest
import torch
import transformers
from torch import nn

import sharded
from sharded.comm import Group
from sharded.errors import DifferentInputs
from tests.models.models import CLOSE, FAMILIES, NINE_HEADS, tiny, twins, with_twin
from tests.models.test_training import assert_same_gradients, labelled
from tests.oracle import assert_gradient_matches, assert_matches, rank
from tests.ranks import GLOO, PURE_TORCH, exhaustive_except, on_cpus

DRAWS = {"torch": lambda: torch.rand(()).item(), "numpy": lambda: numpy.random.rand(), "python": random.random}


def as_rank_0(models, call, seed=0):
    """The results of the split model with a seed for each rank, and of the plain one with rank 0's."""
    results = []
    for model, its_seed in zip(models, (seed + rank(), seed), strict=True):
        transformers.set_seed(its_seed)
        results.append(call(model))
    return results


def mlp(*middle):
    layers = nn.Sequential(nn.Dropout(0.3), nn.Linear(4, 7), nn.Sequential(*middle), nn.Linear(7, 4))
    return with_twin(layers, plan={"1": "column", "3": "row"})


def scale_at_random(module, draw):
    return module.register_forward_hook(lambda module, args, output: output * draw())


@pytest.mark.slow
@on_cpus(2)
def test_a_speech_model_that_masks_with_numpy():
    sizes = {"hidden_size": 12, "intermediate_size": 9, "num_attention_heads": 3, "num_hidden_layers": 2}
    convolutions = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2], "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(mask_time_prob=0.5, mask_time_length=2, **sizes, **convolutions)
    models, audio = with_twin(transformers.Wav2Vec2Model(config).train()), torch.randn(2, 40)
    transformers.set_seed(rank())
    with pytest.raises(DifferentInputs, match="NumPy"):
        models[0](audio)
    assert_matches(*as_rank_0(models, lambda model: numpy.random.seed(0) or model(audio).last_hidden_state), **CLOSE)


@on_cpus(3, PURE_TORCH, GLOO, source=["torch"])
@torch.no_grad()
def test_a_users_code_draws_in_eval_mode(source):
    models, x = mlp(), torch.randn(5, 4)
    for each in models:
        scale_at_random(each.eval()[1], DRAWS[source])
    for seed in 0, 10:
        assert_matches(*as_rank_0(models, lambda model: model(x), seed), **CLOSE)
    if rank():  # it has its own state back
        transformers.set_seed(rank())
        expected = DRAWS[source]()
        transformers.set_seed(rank())
    models[0](x)
    assert not rank() or DRAWS[source]() == expected


@on_cpus(3, GLOO, source=["torch"])
@torch.no_grad()
def test_a_model_that_starts_to_draw_raises_once(source):
    models, x = mlp(), torch.randn(5, 4)
    for each in models:
        each.eval()(x)
        scale_at_random(each[1], DRAWS[source])
    transformers.set_seed(rank())
    with pytest.raises(DifferentInputs, match="seed"):
        models[0](x)
    assert_matches(*as_rank_0(models, lambda model: model(x)), **CLOSE)


@on_cpus(3, PURE_TORCH, source=["numpy", "python"])
@torch.no_grad()
def test_other_generators_are_left_alone_and_raise_if_they_differ(source):
    (model, _), x = mlp(), torch.randn(5, 4)
    transformers.set_seed(rank())
    expected = [DRAWS[source]() for _ in range(2)]
    transformers.set_seed(rank())
    drawn = []
    with model[1].register_forward_hook(lambda *_: drawn.append(DRAWS[source]())):  # as a loader's thread might
        model(x)
    assert [*drawn, DRAWS[source]()] == expected
    with scale_at_random(model[1], DRAWS[source]), pytest.raises(DifferentInputs, match="NumPy and `random`"):
        model(x)


@on_cpus(3)
@torch.no_grad()
def test_a_call_that_draws_nothing_shares_nothing():
    (model, reference), ids = with_twin(tiny()), torch.randint(2, 101, (1, 3))
    transformers.set_seed(rank())
    model(ids)
    if rank() == 1:  # as a logger may
        model.register_forward_hook(lambda *_: [draw() for draw in DRAWS.values()] and None)
    with mock.patch.object(Group, "all_gather_json", autospec=True, side_effect=Group.all_gather_json) as messages:
        assert_matches(model(ids).logits, reference(ids).logits, **CLOSE)
    assert not [each for each in messages.call_args_list if "random" in each.args[-1]]


@on_cpus(3, grad=[False, True])
def test_dropout_through_forward(grad):
    models, x = mlp(nn.Dropout(0.5)), torch.randn(5, 4)
    with torch.set_grad_enabled(grad):
        assert_matches(*as_rank_0(models, lambda model: model.forward(x)), **CLOSE)


@pytest.mark.slow
@on_cpus(2)
def test_a_heads_dropout_through_forward():
    models, ids = with_twin(tiny("bert", transformers.AutoModelForTokenClassification)), torch.randint(2, 101, (2, 5))
    assert_matches(*as_rank_0(models, lambda model: model.train().forward(ids).logits), **CLOSE)


@pytest.mark.slow
@on_cpus(2, grad=[False, True])
def test_only_the_dropouts_are_in_train_mode(grad):
    models, batch = twins("t5", transformers.AutoModelForSeq2SeqLM), labelled(2, 7)
    with torch.set_grad_enabled(grad):
        for model in models:
            model.eval()
            for each in model.modules():
                if isinstance(each, nn.Dropout):
                    each.train().p = 0.3
        assert_matches(*as_rank_0(models, lambda model: model(**batch).loss), **CLOSE)


@on_cpus(3)
def test_a_block_is_local_just_while_it_draws_nothing():
    models, batch, counts = with_twin(tiny(num_hidden_layers=1, num_key_value_heads=2)), labelled(2, 7), []
    for chance in 0.0, 0.3, 0.0:
        for each in models:
            each.model.layers[0].self_attn.attention_dropout = chance
        with sharded.trace() as traced:
            assert_same_gradients(*models, batch)
        counts.append(len(traced.events))
    assert counts[0] == counts[2] < counts[1]


@pytest.mark.slow
@on_cpus(2, family=exhaustive_except(["gpt2", "llama"], "gpt2"))
@torch.no_grad()
def test_dropout_in_one_graph(family):
    torch.compiler.reset()
    reference = FAMILIES["gpt2"](num_hidden_layers=1) if family == "gpt2" else tiny(attention_dropout=0.3, **NINE_HEADS)
    (model, reference), ids = with_twin(reference.train()), torch.randint(2, 101, (2, 7))
    models = torch.compile(model, backend="eager", fullgraph=True), reference
    assert_matches(*as_rank_0(models, lambda model: model(ids, use_cache=False).logits), **CLOSE)


@pytest.mark.slow
@on_cpus(2, kind=["transformers", "own"])
def test_a_compiled_model_trains_with_dropout(kind):
    torch.compiler.reset()
    if kind == "own":
        (model, reference), x = mlp(nn.Dropout(0.5)), torch.randn(5, 4)
        scale_at_random(model[1], DRAWS["torch"]), scale_at_random(reference[1], DRAWS["torch"])
    else:
        (model, reference), x = with_twin(FAMILIES["gpt2"](num_hidden_layers=1).train()), torch.randint(2, 101, (2, 7))
    losses = as_rank_0((torch.compile(model, backend="eager"), reference), lambda each: each(x)[0].square().mean())
    assert_matches(*losses, **CLOSE)
    torch.autograd.backward(losses)
    for pair in zip(model.parameters(), reference.parameters(), strict=True):
        assert_gradient_matches(*pair, rtol=1e-3, atol=1e-4)
