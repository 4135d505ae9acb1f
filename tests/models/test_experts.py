"""Models with experts against one process."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

from sharded import FallbackWarning, ShardedTensor, describe, parallelize, trace
from sharded.models.blocks import routing
from tests.models.models import CLOSE, IS_TRANSFORMERS_5_0, padded_batch, tiny, twins, unchecked_weights, with_twin
from tests.oracle import assert_matches, pending, rank, refused, without_fallback, world
from tests.ranks import on_ranks, slow_except

SIZES = {"intermediate_size": 16, "num_experts_per_tok": 2}
SHARED = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 11}
MODELS = {
    "mixtral": lambda count=5: tiny("mixtral", num_local_experts=count, **SIZES),
    "gpt_oss": lambda count=5: tiny("gpt_oss", attention="eager", num_local_experts=count, **SIZES),  # with biases
    "qwen2_moe": lambda count=5: tiny("qwen2_moe", num_experts=count, **SIZES, **SHARED),  # with a gated shared one
}


def collectives(model, tokens):
    with trace() as traced:
        model(torch.randint(2, 101, (1, tokens)))
    return [event.kind for event in traced.events]


@on_ranks(kind=slow_except(MODELS, "qwen2_moe"))
def test_any_number_of_experts_matches_one_process(kind):
    for count in 2, 5:
        model, reference = with_twin(MODELS[kind](count))
        held = model.model.layers[0].mlp.experts.down_proj.local_tensor()
        assert len(held) == count // world() + (rank() < count % world())
        for implementation in "eager", "grouped_mm", "batched_mm":
            for each in model, reference:
                each.set_experts_implementation(implementation)
            for shape in (1, 1), (2, 19):  # one token leaves most ranks without work
                ids = padded_batch(*shape)["input_ids"]
                with without_fallback():
                    found, expected = (each(ids, output_router_logits=True) for each in (model, reference))
                assert_matches(found.logits, expected.logits, **CLOSE)
                assert_matches(found.aux_loss, expected.aux_loss, **CLOSE)


@on_ranks(2, 3, kind=slow_except(MODELS, "mixtral"))
def test_an_expert_layer_costs_what_a_dense_one_does(kind):
    model, dense = parallelize(MODELS[kind]()), parallelize(tiny())
    for tokens in 1, 40:
        found, expected = collectives(model, tokens), collectives(dense, tokens)
        if IS_TRANSFORMERS_5_0 and kind == "qwen2_moe":  # it adds its shared expert in place, which reduces both sums
            assert len(found) <= len(expected) + 2 * model.config.num_hidden_layers
        else:
            assert found == expected


@on_ranks(2)
def test_a_pending_sum_times_infinity_is_still_reduced_first():
    parallelize(MODELS["qwen2_moe"]())(torch.tensor([[3]]))
    factor = torch.tensor([torch.inf, 2.0])
    x = ShardedTensor.from_partial(torch.tensor([[3.0, 1.0]]) * (1 if rank() else -0.5))
    assert (x * factor).tolist() == [[torch.inf, 1.0]]


@on_ranks(3)
def test_ranks_that_round_differently_follow_rank_0s_routing():
    with mock.patch.object(routing, "_cpu_arithmetic", return_value=[rank()]):
        model, reference = with_twin(MODELS["mixtral"]())
    if rank():  # far more than rounding could do
        for layer in model.model.layers:
            layer.mlp.gate.weight.data.neg_()
    ids = torch.randint(2, 101, (2, 19))
    with unchecked_weights():
        assert_matches(model(ids).logits, reference(ids).logits, **CLOSE)


@on_ranks(2, 3)
def test_the_style_experts_and_a_direct_call():
    reference = MODELS["mixtral"]()
    model = parallelize(copy.deepcopy(reference), {"mlp.experts": "experts"})
    assert "experts, dim 0" in describe(model)
    tokens, total = pending(4, 24)
    choice = {"top_k_index": torch.tensor([[0, 4]] * 4), "top_k_weights": torch.rand(4, 2)}
    ours, theirs = (each.model.layers[0].mlp.experts for each in (copy.deepcopy(model), reference))
    assert_matches(ours(tokens, **choice), theirs(total, **choice), **CLOSE)
    with refused(ValueError, "already"):
        parallelize(model)


class NormalisedExperts(transformers.models.mixtral.modeling_mixtral.MixtralExperts):
    def forward(self, hidden_states, top_k_index, top_k_weights):
        return nn.functional.normalize(super().forward(hidden_states, top_k_index, top_k_weights), dim=-1)


@on_ranks(2)
def test_experts_with_a_forward_of_their_own_stay_whole():
    reference, ids = MODELS["mixtral"](), torch.randint(2, 101, (2, 5))
    reference.model.layers[0].mlp.experts.__class__ = NormalisedExperts
    with refused(ValueError, "a forward of its own"):
        parallelize(reference, {"experts": "experts"})
    model, _ = with_twin(reference)
    assert "whole: NormalisedExperts has a forward of its own" in describe(model)
    assert_matches(model(ids).logits, reference(ids).logits, **CLOSE)


@pytest.mark.slow
@on_ranks(3, kind=["mixtral", "deepseek_v3", "gpt_oss", "qwen3_moe"])
def test_no_rank_holds_over_40_percent_of_a_large_model(kind):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind))
    size = sum(each.numel() for each in model.parameters())
    parameters = parallelize(model).parameters()
    held = sum((each.local_tensor() if isinstance(each, ShardedTensor) else each).numel() for each in parameters)
    assert size > 10**10 and held <= 0.4 * size


def without_expert_0(self, hidden_states, top_k_index, top_k_weights, forward=NormalisedExperts.__base__.forward):
    return forward(self, hidden_states, top_k_index, top_k_weights * (top_k_index != 0))


@on_ranks(2)
def test_code_that_is_added_to_split_experts_sees_them_all():
    (model, reference), ids = with_twin(MODELS["mixtral"]()), torch.randint(2, 101, (2, 5))
    with mock.patch.object(NormalisedExperts.__base__, "forward", without_expert_0), pytest.warns(FallbackWarning):
        assert_matches(model(ids).logits, reference(ids).logits, **CLOSE)
    for each in model, reference:
        each.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda _, __, rows: rows - rows.mean())
    with pytest.warns(FallbackWarning, match="a hook"):
        assert_matches(model(ids).logits, reference(ids).logits, **CLOSE)


@on_ranks(2, kind=["llama4_text", "jetmoe"])
def test_routers_of_other_experts_follow_rank_0_too(kind):
    with mock.patch.object(routing, "_cpu_arithmetic", return_value=[rank()]):
        model, reference = twins(kind)
    for name, parameter in model.named_parameters():
        if rank() and ".router." in name:
            parameter.data.neg_()
    ids = torch.randint(2, 101, (2, 5))
    with unchecked_weights():
        assert_matches(model(ids).logits, reference(ids).logits, **CLOSE)
