"""The commonest architectures against one process, in depth."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

from sharded import ShardedTensor
from sharded.models.blocks.heads import Heads
from sharded.nn.local import Eager
from tests.models.models import CLOSE, FAMILIES, padded_batch, tiny, with_twin
from tests.oracle import assert_matches, communicates, without_fallback, world
from tests.ranks import on_ranks, slow_except

GREEDY = {"max_new_tokens": 3, "do_sample": False}


@on_ranks(family=slow_except(FAMILIES, "llama", "llama, 9 heads", "llama, 2 heads", "gpt2", "bert"))
def test_weights_logits_and_text_match_one_process(family):
    model, reference = with_twin(FAMILIES[family]())
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in reference.named_parameters()]
    assert list(model.state_dict()) == list(reference.state_dict())
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert torch.equal(ours.full_tensor() if isinstance(ours, ShardedTensor) else ours, theirs)
    assert all(isinstance(each, ShardedTensor) for each in model.parameters() if {37, 101} & set(each.shape))
    for shape in (1, 1), (1, 7), (3, 33):
        inputs = padded_batch(*shape)
        with without_fallback():
            found, expected = (each(**inputs).logits[inputs["attention_mask"].bool()] for each in (model, reference))
        assert type(found) is torch.Tensor
        assert_matches(found, expected, **CLOSE)
        if model.can_generate():
            assert torch.equal(model.generate(**inputs, **GREEDY), reference.generate(**inputs, **GREEDY))


@on_ranks(2, 4, family=slow_except(FAMILIES, "llama", "gpt2", "bert"))
def test_every_output_is_whole_and_plain(family):
    reference, options = FAMILIES[family](attention="eager"), {"output_hidden_states": True, "output_attentions": True}
    if world() == 2:
        reference(torch.tensor([[2]]), **options)  # this installs transformers' own hooks before the model is split
    model, _ = with_twin(reference)
    for ours, theirs, tokens in (model, reference, 20), (model.base_model, reference.base_model, 3):
        ids = torch.randint(2, 101, (2, tokens))
        found, expected = (
            (*out.hidden_states, *out.attentions) for out in (ours(ids, **options), theirs(ids, **options))
        )
        assert len(found) == 5
        for a, b in zip(found, expected, strict=True):
            assert type(a) is torch.Tensor
            assert_matches(a, b, **CLOSE)
    assert_matches(model(ids, labels=ids).loss, reference(ids, labels=ids).loss, **CLOSE)
    embeds = torch.randn(1, 20, model.config.hidden_size)
    assert_matches(model(inputs_embeds=embeds).logits, reference(inputs_embeds=embeds).logits, **CLOSE)


@on_ranks(2, 4)
def test_each_family_communicates_once_for_each_block():
    for family, make in FAMILIES.items():
        model, _ = with_twin(make())
        model(torch.tensor([[3]]), output_hidden_states=True)  # its hooks stay, and must not slow the blocks down
        with torch.inference_mode():
            halves = ["reduce_scatter", "all_gather"]
            embedding = ["all_reduce"] if family == "gemma2" else halves  # it is scaled before the first norm
            with communicates(*embedding, *halves * 4, "all_gather"):
                model(torch.randint(2, 101, (1, 40)))
            with communicates(*["all_reduce"] * 5, "all_gather"):
                assert model(torch.tensor([[3]])).logits.shape == (1, 1, 101), family


@on_ranks(2)
def test_each_familys_blocks_pass_plain_local_tensors():
    """Losing this path would cost speed alone, so no other test would notice."""
    for family, make in FAMILIES.items():
        model, _ = with_twin(make())
        with mock.patch.object(Eager, "part", side_effect=AssertionError(f"{family} passes ShardedTensors")):
            assert model(torch.tensor([[3, 4]])).logits.shape == (1, 2, 101)


def outputs_of_every_module(model, inputs):
    outputs = []

    def keep(module, args, output):
        first = output[0] if isinstance(output, tuple) else output
        if isinstance(first, torch.Tensor):
            outputs.append(first.full_tensor() if isinstance(first, ShardedTensor) else first)

    handles = [module.register_forward_hook(keep) for module in model.modules()]
    model(**inputs)
    for handle in handles:
        handle.remove()
    return outputs


@on_ranks(2, 4, family=FAMILIES)
def test_hooks_on_every_module_see_what_one_process_does(family):
    inputs = {"input_ids": torch.randint(2, 101, (2, 20))}
    with without_fallback():
        found, expected = (outputs_of_every_module(each, inputs) for each in with_twin(FAMILIES[family]()))
    assert len(found) > 20
    for a, b in zip(found, expected, strict=True):
        assert_matches(a, b, **CLOSE)


def mix_features(module, args, output):
    return output / output.norm(dim=-1, keepdim=True)


@on_ranks(2, 4, attention=["sdpa", "eager"])
def test_a_hook_that_mixes_features_may_come_and_go_between_tokens(attention):
    ids = torch.randint(2, 101, (2, 20))
    for family, name in ("llama, 9 heads", "model.layers.1.self_attn.k_proj"), ("gpt2", "transformer.h.0.attn.c_attn"):
        logits = []
        for model in with_twin(FAMILIES[family](attention=attention)):
            cache = model(ids).past_key_values
            with model.get_submodule(name).register_forward_hook(mix_features):
                hooked = model(ids[:, :1], past_key_values=cache).logits
            logits.append(torch.cat([hooked, model(ids[:, 1:2], past_key_values=cache).logits]))
        assert_matches(*logits, **CLOSE)


class OwnAttention(transformers.models.llama.modeling_llama.LlamaAttention):
    pass


@on_ranks(2, 4)
def test_code_of_ones_own_in_a_block_gets_sharded_tensors():
    inputs = padded_batch(1, 20)
    for change in [
        lambda layer: layer.mlp.act_fn.register_forward_hook(mix_features),
        lambda layer: layer.mlp.act_fn.register_forward_pre_hook(lambda _, args: args[0].softmax(-1)),
        lambda layer: setattr(layer.mlp, "act_fn", nn.Softmax(-1)),
        lambda layer: setattr(layer.mlp.act_fn, "forward", lambda x: x.softmax(-1)),
        lambda layer: setattr(layer.self_attn, "__class__", OwnAttention),
    ]:
        changed_after, reference = with_twin(FAMILIES["llama, 9 heads"]())
        changed_after = copy.deepcopy(changed_after)
        change(changed_after.model.layers[0]), change(reference.model.layers[0])
        for model in changed_after, with_twin(reference)[0]:
            with without_fallback():
                assert_matches(model(**inputs).logits, reference(**inputs).logits, **CLOSE)
                assert torch.equal(model.generate(**inputs, **GREEDY), reference.generate(**inputs, **GREEDY))


@on_ranks(2)
def test_global_hooks_and_direct_calls_see_no_local_features():
    (model, reference), x = with_twin(tiny("phi3")), torch.randn(1, 3, 24)
    ours, theirs = (each.model.layers[0].mlp for each in (model, reference))
    assert_matches(ours.gate_up_proj(x), theirs.gate_up_proj(x))
    widths = []
    with nn.modules.module.register_module_forward_hook(lambda _, __, output: widths.append(output.shape[-1])):
        assert_matches(ours(x), theirs(x), **CLOSE)
    assert widths == [74, 37, 24, 24] * 2


class ScaledByAnother(nn.Module):
    def __init__(self, layer, other):
        super().__init__()
        self.layer, self.other = layer, other

    def forward(self, x):
        return self.layer(x) * self.other()(x).abs().mean(-1, keepdim=True)


@on_ranks(3)
def test_a_wrapper_that_calls_another_layer_gets_no_local_features():
    ids = torch.randint(2, 101, (2, 7))
    for family, wrapped, other in [
        ("llama", "model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj"),
        ("bert", "bert.encoder.layer.0.attention.self.query", "bert.encoder.layer.0.intermediate.dense"),
    ]:
        models = with_twin(tiny(family))
        for each in models:
            find = partial(each.get_submodule, other)
            each.set_submodule(wrapped, ScaledByAnother(each.get_submodule(wrapped), find))
        assert_matches(*(each(ids).logits for each in models), **CLOSE)


@on_ranks(2)
def test_a_block_that_raises_keeps_its_layers():
    model, reference = with_twin(tiny(num_hidden_layers=1))
    modules, x = list(model.modules()), torch.randn(1, 3, 24)
    with pytest.raises(RuntimeError):
        model.model.layers[0].mlp(x[..., :5])
    assert list(model.modules()) == modules
    assert_matches(model.model.layers[0].mlp(x), reference.model.layers[0].mlp(x), **CLOSE)


@pytest.mark.slow
@on_ranks(3)
def test_other_heads_cross_attention_and_a_mask_for_each_head():
    ids, memory = torch.randint(2, 101, (2, 20)), {"encoder_hidden_states": torch.randn(2, 5, 24)}
    for reference, options in [
        (tiny("bert", transformers.AutoModelForSequenceClassification, chunk_size_feed_forward=5), {}),
        (tiny("bert", transformers.AutoModelForTokenClassification), {"token_type_ids": ids % 2}),
        (tiny("bert", is_decoder=True, add_cross_attention=True), memory),
        (tiny("gpt2", add_cross_attention=True), memory | {"token_type_ids": ids}),
        (tiny("gpt2", attention="eager", reorder_and_upcast_attn=True, scale_attn_by_inverse_layer_idx=True), {}),
        (FAMILIES["phi3"](), {"attention_mask": torch.randn(2, 9, 20, 20)}),
        (tiny("qwen3", transformers.AutoModelForSequenceClassification), {}),
    ]:
        assert_matches(*(each(ids, **options).logits for each in with_twin(reference)), **CLOSE)


def test_heads_are_dealt_evenly_and_no_rank_idles():
    def dealt(heads, groups, ranks):
        return Heads.deals(heads, groups, ranks)[0]

    assert (dealt(9, 3, 2).owned, dealt(9, 3, 2).keys) == ([(0, 5), (5, 9)], [(0, 2), (1, 3)])
    assert dealt(32, 8, 4).keys == [(0, 2), (2, 4), (4, 6), (6, 8)]
    assert dealt(8, 2, 4).keys == [(0, 1), (0, 1), (1, 2), (1, 2)]
    for count, groups in (9, 3), (15, 5), (12, 12), (14, 2), (8, 1), (28, 4):
        for ranks in range(1, 20):
            heads = dealt(count, groups, ranks)
            assert [head for span in heads.owned for head in range(*span)] == list(range(count))
            assert sum(start < stop for start, stop in heads.owned) == min(ranks, count)
            assert max(stop - start for start, stop in heads.owned) <= -(-count // ranks) + 1
