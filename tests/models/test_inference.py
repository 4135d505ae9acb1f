"""Plans that are worked out from a model's structure, or read from transformers."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

from sharded import ShardedTensor, describe, parallelize, shard_parameter
from sharded.models.blocks.local import LocalBlock
from sharded.nn import LayerNorm, RMSNorm
from sharded.nn.local import Eager
from tests.models.models import CLOSE, FAMILIES, IS_TRANSFORMERS_5_0, padded_batch, tiny, twins, with_twin
from tests.oracle import assert_matches, communicates, even, rank, without_fallback, world
from tests.ranks import on_ranks, slow_except
from tools.tiny.models import tiny_model

GREEDY = {"max_new_tokens": 3, "do_sample": False}


def assert_same_text(model, reference, **options):
    inputs = padded_batch(2, 19)
    with without_fallback():
        found, expected = (each(**inputs).logits[inputs["attention_mask"].bool()] for each in (model, reference))
        assert_matches(found, expected, **CLOSE)
        assert torch.equal(*(each.generate(**inputs, **GREEDY, **options) for each in (model, reference)))


DECODERS = ["gpt_neox", "falcon", "gpt_oss", "deepseek_v3", "glm4", "opt", "bloom", "mpt"]


@on_ranks(2, 3, 4, kind=slow_except(DECODERS, "falcon", "deepseek_v3", "bloom"))
def test_other_decoders_pass_plain_local_tensors(kind):
    model, reference = twins(kind)
    with mock.patch.object(Eager, "part", side_effect=AssertionError(f"{kind} passes ShardedTensors")):
        assert_same_text(model, reference)


@pytest.mark.slow
@on_ranks(2)
def test_blocks_beside_convolutions_are_split():
    model = parallelize(tiny_model("florence2", transformers.AutoModelForImageTextToText))
    weights = [each for name, each in model.named_parameters() if name.endswith(("ffn.fc1.weight", "ffn.fc2.weight"))]
    assert weights and all(isinstance(each, ShardedTensor) for each in weights)


CACHING = ["olmo2", "gpt_neox", "gemma3_text" if IS_TRANSFORMERS_5_0 else "gemma4_text"]


@on_ranks(2, 3, kind=slow_except(CACHING, "olmo2"))
def test_a_rank_caches_only_its_own_heads(kind):
    model, reference = twins(kind)
    for options in {"num_beams": 2}, {"cache_implementation": "static"}:
        assert_same_text(model, reference, **options)
    ours, theirs = (each(torch.tensor([[3, 4]])).past_key_values.layers[0].keys for each in (model, reference))
    own = ours.local_tensor() if isinstance(ours, ShardedTensor) else ours
    assert own.shape[1] <= -(-theirs.shape[1] // world())


def centred_across_heads(q, k, cos, sin):
    return q - q.mean(1, keepdim=True), k


@on_ranks(2, 3)
def test_the_trial_finds_code_that_mixes_heads():
    with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", centred_across_heads):
        assert_same_text(*with_twin(tiny()))
    # The rest of the model stays local.
    layer = parallelize(tiny("olmo2")).model.layers[0]
    assert isinstance(layer.mlp.forward, LocalBlock) and not isinstance(layer.self_attn.forward, LocalBlock)


@on_ranks(2)
def test_a_whole_weight_in_a_local_block_may_be_split_later():
    model, reference = twins("deepseek_v3")
    shard_parameter(model, "model.layers.0.self_attn.kv_a_proj_with_mqa.weight", even(0))
    assert_same_text(model, reference)


class OddConfig(transformers.PretrainedConfig):
    model_type = "odd"
    vocab_size, hidden_size = 101, 12


class OddAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_heads = 5
        self.asks, self.offers, self.carries = (nn.Linear(12, 20) for _ in range(3))
        self.merges = nn.Linear(20, 12)

    def forward(self, x):
        heads = [each(x).unflatten(-1, (5, 4)).transpose(1, 2) for each in (self.asks, self.offers, self.carries)]
        return self.merges(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))


class OddModel(transformers.PreTrainedModel):
    """It has no plan, and none of the usual names."""

    config_class = OddConfig

    def __init__(self, config):
        super().__init__(config)
        self.table, self.last, self.reader = nn.Embedding(101, 12), nn.LayerNorm(12), nn.Linear(12, 101)
        feed_forward = nn.Sequential(nn.Linear(12, 31), nn.GELU(), nn.Linear(31, 12))
        self.steps = nn.ModuleList([nn.Sequential(nn.LayerNorm(12), each) for each in (OddAttention(), feed_forward)])
        self.post_init()

    def forward(self, ids):
        x = self.table(ids)
        for step in self.steps:
            x = x + step(x)
        return self.reader(self.last(x))


@on_ranks(2, 3)
def test_a_new_architecture_needs_no_plan():
    model, reference = with_twin(OddModel(OddConfig()).eval())
    assert all(isinstance(each, ShardedTensor) for each in model.parameters() if each.ndim == 2)
    ids = torch.randint(101, (2, 3))
    with communicates(*["all_reduce"] * 3, "all_gather"):
        logits = model(ids)
    assert_matches(logits, reference(ids), **CLOSE)


@on_ranks(2, 3, kind=slow_except(["qwen3", "olmo2", "deepseek_v3"], "qwen3"))
def test_transformers_own_plan_is_a_valid_plan(kind):
    reference = twins(kind)[1]
    model, _ = with_twin(reference, plan=reference.config.base_model_tp_plan)
    layer = model.model.layers[0]
    splits_attention = any("o_proj" in pattern for pattern in reference.config.base_model_tp_plan)
    assert isinstance((layer.self_attn.o_proj if splits_attention else layer.mlp.down_proj).weight, ShardedTensor)
    assert type(model.lm_head) is nn.Linear
    assert_same_text(model, reference)


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.encoder, self.score = tiny(), FAMILIES["bert"]().bert, nn.Linear(24, 1)

    def forward(self, ids):
        return self.score(self.text.model(ids).last_hidden_state + self.encoder(ids).last_hidden_state)


@on_ranks(3)
def test_a_module_that_holds_transformers_models():
    (model, reference), ids = with_twin(Holder().eval()), torch.randint(2, 101, (2, 19))
    assert_matches(model(ids), reference(ids), **CLOSE)
    assert_same_text(model.text, reference.text)
    assert isinstance(model.encoder.encoder.layer[0].output.dense.weight, ShardedTensor)
    assert "whole: not a projection of an attention or MLP block" in describe(model)


@on_ranks(2)
def test_subclasses_are_split_and_norms_are_fused():
    falcon, gemma, t5 = twins("falcon")[0], twins("gemma")[0], twins("t5", transformers.AutoModelForSeq2SeqLM)[0]
    assert isinstance(falcon.transformer.h[0].self_attention.dense.weight, ShardedTensor)
    assert isinstance(gemma.model.embed_tokens.weight, ShardedTensor)
    assert type(gemma.model.norm) is type(t5.encoder.final_layer_norm) is RMSNorm
    assert type(twins("cohere")[0].model.norm) is LayerNorm


class Clamped(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(-1, 1)


@on_ranks(2)
def test_what_cannot_be_split_stays_whole_and_describe_says_why():
    reference = tiny()
    first, second = reference.model.layers
    first.mlp.down_proj.__class__ = Clamped
    second.self_attn.q_proj.register_forward_hook(lambda _, __, output: output.flip(-1))
    model, _ = with_twin(reference)
    assert_same_text(model, reference)
    lines = {line.split()[0].removeprefix("model.layers."): line for line in describe(model).splitlines()}
    assert "whole: " in lines["0.mlp.down_proj.weight"] and "Clamped" in lines["0.mlp.down_proj.weight"]
    assert "whole: its block has a layer that can't be split" in lines["0.mlp.up_proj.weight"]
    assert "forward hooks" in lines["1.self_attn.q_proj.weight"]
    assert "convolution" in describe(twins("mamba2")[0])


@on_ranks(2)
def test_weights_that_are_tied_across_styles_stay_whole():
    reference = tiny(head_dim=4)
    attention = reference.model.layers[0].self_attn
    attention.o_proj.weight = attention.q_proj.weight
    model, _ = with_twin(reference)
    assert "tied to a weight that would be split in another way" in describe(model)
    assert_same_text(model, reference)


@on_ranks(2)
def test_planning_draws_no_random_number_and_calls_no_hook():
    reference = tiny()
    reference.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: pytest.fail("the trial ran a user's hook"))
    model, state = copy.deepcopy(reference), torch.get_rng_state()
    parallelize(model)
    assert torch.equal(torch.get_rng_state(), state)


def without_head_0(module, query, key, value, *args, **kwargs):
    keep = (torch.arange(query.shape[1]) > 0)[:, None, None]
    return modeling_llama.eager_attention_forward(module, query * keep, key, value, *args, **kwargs)


class ScaledCache(transformers.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(keys, values / values.abs().amax((1, 3), keepdim=True), *args, **kwargs)


@on_ranks(2, 3)
def test_a_users_attention_function_cache_or_patch_sees_all_heads():
    (model, reference), ids = with_twin(FAMILIES["llama, 9 heads"]()), torch.randint(2, 101, (2, 5))
    with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", centred_across_heads):
        assert_same_text(model, reference)
    found, expected = (each.generate(ids, past_key_values=ScaledCache(), **GREEDY) for each in (model, reference))
    assert torch.equal(found, expected)
    assert_matches(*(each(ids, past_key_values=ScaledCache()).logits for each in (model, reference)), **CLOSE)
    transformers.AttentionInterface.register("without_head_0", without_head_0)
    for each in model, reference:
        each.set_attn_implementation("without_head_0")
        each.model.norm.variance_epsilon = 0.5
    assert_matches(model(ids).logits, reference(ids).logits, **CLOSE)


@on_ranks(2, 3)
def test_a_model_that_draws_in_eval_mode_uses_rank_0s_numbers():
    model, reference = twins("vit_mae", transformers.AutoModelForPreTraining)
    size = reference.config.image_size
    pixels = torch.randn(2, 3, size, size)
    for seed in 1, 10:
        torch.manual_seed(seed)
        expected = reference(pixels).logits
        torch.manual_seed(seed + rank())
        assert_matches(model(pixels).logits, expected, **CLOSE)


@pytest.mark.slow
@on_ranks(2)
def test_block_sparse_attention_gets_whole_tensors():
    options = {"num_key_value_heads": 6, "block_size": 2, "num_random_blocks": 1}
    reference = tiny("big_bird", transformers.AutoModelForMaskedLM, attention="eager", **options)
    ids = torch.randint(2, 101, (1, 32))
    with without_fallback():
        assert_matches(*(each(ids).logits for each in with_twin(reference)), **CLOSE)
