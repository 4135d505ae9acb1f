"""Seeded changes to a model, between requests and between tokens. The plain model gets the same ones."""

import random
from contextlib import ExitStack
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama import modeling_llama

from sharded.models.decoding import recordings, replaying
from sharded.models.decoding.recording import Recording
from tests.models.models import CLOSE, NINE_HEADS, counting, tiny, with_twin
from tests.models.test_adapters import lora
from tests.models.test_replay import WITH_LOGITS, between_tokens, small_caches
from tests.oracle import assert_matches
from tests.ranks import EXHAUSTIVE, on_ranks


class Changes:
    """Each public method is one change. It draws from `self.random` alone, so both models get the same."""

    def __init__(self, model, seed, undoing):
        self.model, self.random, self._undoing, self._has_adapter = model, random.Random(seed), undoing, False

    def _layer(self):
        return self.random.choice(self.model.model.layers)

    def _values(self, like):
        generator = torch.Generator("cpu").manual_seed(self.random.randrange(1000))
        return (torch.randn(like.shape, generator=generator, device="cpu") / 3).to(like.device, like.dtype)

    def _patch(self, *args):
        self._undoing.enter_context(mock.patch.object(*args))

    def hook(self):
        module = self.random.choice([self._layer().mlp, self._layer().input_layernorm, self.model.lm_head])
        self._undoing.enter_context(module.register_forward_hook(lambda _, __, out: out * 0.5))

    def hook_for_all_modules(self):
        norm = self.model.model.norm
        halve = nn.modules.module.register_module_forward_hook(lambda each, _, out: out / 2 if each is norm else None)
        self._undoing.enter_context(halve)

    def method(self):
        self._patch(modeling_llama.LlamaMLP, "forward", lambda mlp, x: mlp.down_proj(mlp.up_proj(x).tanh()))

    def function_of_the_models_file(self):
        self._patch(modeling_llama, "rotate_half", torch.neg)

    def function_of_torch(self):
        self._patch(F, "silu", lambda x, inplace=False: x.tanh())

    def undo(self):
        self._undoing.close()

    undo_too = undo_once_more = undo  # or most steps would be eager

    def write_split_weight(self):
        self._layer().mlp.down_proj.weight.detach().mul_(self.random.uniform(0.5, 1.5))

    def write_whole_weight(self):
        weight = self._layer().input_layernorm.weight
        weight.data.copy_(self._values(weight) + 1)

    def replace_data(self):
        weight = self.model.model.norm.weight
        weight.data = weight.detach() * 0.8

    def replace_parameter(self):
        norm = self._layer().post_attention_layernorm
        norm.weight = nn.Parameter(self._values(norm.weight) + 1)

    def replace_split_parameter(self):
        layer = self._layer().mlp.gate_proj
        layer = getattr(layer, "base_layer", layer)
        layer.weight = nn.Parameter(layer.weight.detach() * 0.8)

    def replace_buffer(self):
        self.model.model.rotary_emb.inv_freq = self.model.model.rotary_emb.inv_freq * 0.7

    def load_weights(self):
        self.model.load_state_dict({"lm_head.weight": self._values(self.model.lm_head.weight)}, strict=False)

    def replace_module(self):
        self._layer().mlp.act_fn = self.random.choice([nn.GELU, nn.SiLU, nn.Tanh])()

    def setting(self):
        self._layer().self_attn.scaling = self.random.uniform(0.1, 0.5)
        self._layer().input_layernorm.variance_epsilon = self.random.uniform(0, 0.5)

    def attention(self):
        self.model.set_attn_implementation(self.random.choice(["eager", "sdpa"]))

    def mode(self):
        self.model.train(self.random.random() < 0.5)

    def adapter(self):
        if not self._has_adapter:
            torch.manual_seed(1)
            peft.inject_adapter_in_model(lora(["q_proj", "up_proj"]), self.model)
        is_enabled, self._has_adapter = self.random.random() < 0.7, True
        for each in self.model.modules():
            if isinstance(each, peft.tuners.lora.LoraLayer):
                each.enable_adapters(is_enabled)
                each.scaling["default"] = self.random.choice([1.0, 2.0])

    def _make_one(self):
        getattr(self, self.random.choice([name for name in vars(Changes) if name[0] != "_"]))()


def logits_under_changes(model, seed):
    tokens, logits = torch.randint(2, 101, (2, 30), generator=torch.Generator().manual_seed(seed), device="cpu"), []
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [tokens[row, len(ids)]], "max_new_tokens": 18}
    with ExitStack() as undoing:
        changes = Changes(model, seed, undoing)
        for _ in range(4):
            sometimes = between_tokens(lambda _: changes.random.random() < 0.2 and changes._make_one())
            logits += model.generate(tokens[:, :3].to(model.device), **forced, **WITH_LOGITS, **sometimes).logits
            changes._make_one()
            model.to(changes.random.choice([torch.float32, torch.float32, torch.float64]))
    return torch.stack(logits)


@on_ranks(
    1,
    2,
    3,
    seed=[0, *(pytest.param(each, marks=pytest.mark.slow if each < 5 else EXHAUSTIVE) for each in range(1, 30))],
)
def test_random_changes_take_effect_at_the_next_token(seed):
    model, plain = with_twin(tiny(**NINE_HEADS))
    expected = logits_under_changes(plain, seed)
    tireless = mock.patch.object(replaying._Patience, "_FREE_TRIES", 100)
    with (
        small_caches(),
        tireless,
        mock.patch.object(recordings.Recordings, "have_paid", return_value=True),
        counting(Recording, "finish") as replays,
    ):
        assert_matches(logits_under_changes(model, seed), expected, **CLOSE)
    assert replays
