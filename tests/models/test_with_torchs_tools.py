"""Checkpointing, offloading, dispatch modes, compiled submodules, tying and initialising, on a split model."""

import copy
import warnings
from functools import partial

import pytest
import torch
import transformers
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import sharded
from tests.models.models import FAMILIES, NINE_HEADS, tiny, twins, with_twin
from tests.models.test_training import CLOSE, assert_same_gradients, assert_trains_alike, labelled
from tests.oracle import assert_gradient_matches, assert_matches, rank, without_fallback
from tests.ranks import exhaustive_except, on_cpus, on_ranks, pool_of
from tools.tiny.models import tiny_model

aten = torch.ops.aten


def checkpointed(models, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # transformers has renamed it
        for each in models:
            each.gradient_checkpointing_enable({"use_reentrant": False} | options)
    return models


@on_ranks(3, use_reentrant=[False, True])
def test_checkpointing_a_layer_that_is_a_block(use_reentrant):
    models = with_twin(FAMILIES["bert"](hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0))
    assert_same_gradients(*checkpointed(models, use_reentrant=use_reentrant), labelled(2, 19))


@pytest.mark.slow
@on_ranks(2)
def test_checkpointing_a_whole_model():
    batch = labelled(2, 19)
    models = with_twin(FAMILIES["gpt2"]().train())
    assert_trains_alike(models, lambda model: checkpoint(model, use_reentrant=False, use_cache=False, **batch).loss)


POLICIES = {
    "products": [aten.mm.default, aten.addmm.default, aten._scaled_dot_product_flash_attention_for_cpu.default],
    "pointwise": [aten.mul.Tensor, aten.add.Tensor, aten.silu.default, aten.rsqrt.default],
    "nothing": lambda *args, **kwargs: CheckpointPolicy.PREFER_RECOMPUTE,
}


def assert_selective_checkpointing_works(models, saved):
    checkpointed(models, context_fn=partial(create_selective_checkpoint_contexts, POLICIES[saved]))
    for tokens in 7, 19:
        assert_same_gradients(*models, labelled(2, tokens))


@on_ranks(3)
def test_selective_checkpointing():
    assert_selective_checkpointing_works(with_twin(tiny(num_key_value_heads=2)), "products")


@pytest.mark.slow
@on_ranks(2, family=exhaustive_except(["qwen3", "gpt2", "bert", "mixtral"], "qwen3", "mixtral"), saved=list(POLICIES))
def test_selective_checkpointing_of_other_families(family, saved):
    assert_selective_checkpointing_works(with_twin(FAMILIES[family]()) if family in FAMILIES else twins(family), saved)


def as_new_tensor(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


@on_ranks(3, hooks=["save_on_cpu", "own"])
def test_offloading(hooks):
    models = with_twin(tiny())
    for tokens, is_checkpointed in (19, False), (19, True), (7, True):
        with (
            save_on_cpu(pin_memory=True) if hooks == "save_on_cpu" else saved_tensors_hooks(as_new_tensor, torch.clone)
        ):
            assert_same_gradients(*checkpointed(models) if is_checkpointed else models, labelled(2, tokens))


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


@on_cpus(3)
def test_a_dispatch_mode_sees_no_trial():
    reference, batch = tiny(intermediate_size=41).train(), labelled(2, 5)
    with Ops() as splitting:
        model = sharded.parallelize(reference)
    assert not {aten.randn.generator, aten.bmm.default, aten.rsqrt.default} & set(splitting.seen)
    calls = [Ops(), Ops()]
    for mode in calls:
        with mode, torch.autocast("cpu"):
            model(**batch)
    assert calls[0].seen == calls[1].seen


SUBMODULES = ["0.self_attn.q_norm", "0.self_attn.q_proj", "0.mlp", "0.input_layernorm", "0"]


@pytest.mark.slow
@on_cpus(2, name=exhaustive_except(SUBMODULES, "0.self_attn.q_norm", "0.mlp", "0"))
def test_a_compiled_submodule(name):
    torch.compiler.reset()
    models = with_twin(tiny("qwen3", num_hidden_layers=1, **NINE_HEADS))
    models[0].model.layers.get_submodule(name).compile(backend="aot_eager", fullgraph=name.endswith("q_norm"))
    assert_same_gradients(*models, labelled(2, 19))
    assert_same_gradients(*checkpointed(models), labelled(2, 19))


@on_ranks(2, 3, tokens=[7, 19])
def test_the_gradients_of_hidden_states_and_attention_weights(tokens):
    models, batch, seen = with_twin(tiny(attention="eager", **NINE_HEADS)), labelled(2, tokens), []
    for model in models:
        output = model(**batch, output_hidden_states=True, output_attentions=True)
        watched = [*output.hidden_states, *output.attentions]
        for each in watched:
            each.retain_grad()
        watched[1].register_hook(lambda gradient: 2 * gradient)
        (output.loss + watched[0].square().mean()).backward()
        seen.append([each.grad for each in watched])
    torch.testing.assert_close(*seen, **CLOSE)
    assert_gradient_matches(*(each.get_input_embeddings().weight for each in models), **CLOSE)


@on_ranks(3)
def test_a_hook_that_has_seen_a_part_of_a_gradient_raises():
    model, batch, seen = with_twin(tiny())[0], labelled(2, 19), []
    logits = model(batch["input_ids"]).logits
    logits.register_hook(seen.append)
    logits.sum().backward()
    assert len(seen) == 1
    output = model(**batch, output_hidden_states=True)
    output.hidden_states[1].register_hook(seen.append)
    with pytest.raises(sharded.ShardingError, match="only a part of its gradient"):
        (output.loss + output.hidden_states[1].sum()).backward()


@pytest.mark.slow
@on_cpus(2, strict=[False, True])
@torch.no_grad()
def test_exporting_a_model_that_was_left_in_train_mode(strict):
    (model, reference), ids = with_twin(tiny(num_hidden_layers=1).train()), torch.randint(2, 101, (2, 5))
    program = torch.export.export(model, (ids,), {"use_cache": False}, strict=strict)
    assert not any("randn" in str(node.target) for node in program.graph.nodes)
    assert_matches(program.module()(ids, use_cache=False).logits, reference(ids).logits, **CLOSE)


@pytest.mark.slow
@on_cpus(2)
@torch.no_grad()
def test_compiling_forward():
    torch.compiler.reset()
    (model, reference), ids = with_twin(tiny(num_hidden_layers=1)), torch.randint(2, 101, (2, 5))
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    assert_matches(model(ids, use_cache=False).logits, reference(ids).logits, **CLOSE)


@on_ranks(3)
def test_tying_and_initialising_change_no_weight_that_is_there():
    (model, reference), ids = with_twin(FAMILIES["bert"]()), torch.randint(2, 101, (2, 5))
    for each in model, reference:
        with without_fallback():
            each.tie_weights()
            each.init_weights()
    weight = model.get_output_embeddings().weight
    assert isinstance(weight, sharded.ShardedTensor)
    assert weight is model.get_input_embeddings().weight
    assert_matches(model(ids).logits, reference(ids).logits, **CLOSE)


def load_and_initialise(folder):
    model, reference = sharded.from_pretrained(folder), transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.init_weights()
    for name, expected in reference.named_parameters():
        assert_matches(model.get_parameter(name), expected)


@pytest.mark.slow
def test_initialising_keeps_loaded_weights(tmp_path):
    tiny().save_pretrained(tmp_path)
    pool_of(2, "cpu").run(load_and_initialise, tmp_path)


@pytest.mark.slow
@on_cpus(2)
def test_tying_after_the_split():
    models, ids = with_twin(FAMILIES["bert"](tie_word_embeddings=False)), torch.randint(2, 101, (2, 5))
    for each in models:
        each.config.tie_word_embeddings = True
        each.tie_weights()
    assert_same_gradients(*models, {"input_ids": ids, "labels": ids})


@pytest.mark.slow
@on_cpus(2, kind=["bert", "gpt2", "gemma2", "t5", "mixtral"])
def test_initialising_a_model_that_was_split_on_the_meta_device(kind):
    auto_class = {"bert": transformers.AutoModelForMaskedLM, "t5": transformers.AutoModelForSeq2SeqLM}
    config = tiny_model(kind, auto_class := auto_class.get(kind, transformers.AutoModelForCausalLM)).config
    with torch.device("meta"):
        reference = auto_class.from_config(config)
    models = sharded.parallelize(copy.deepcopy(reference)), reference
    for each, seed in zip(models, (rank(), 0), strict=True):
        for parameter in each.to_empty(device="cpu").parameters():
            parameter.detach().fill_(7)
        each.tie_weights()  # `to_empty` unties only plain parameters
        torch.manual_seed(seed)
        with without_fallback():
            each.init_weights()
    assert any(isinstance(each, sharded.ShardedTensor) for each in models[0].parameters())
    for name, expected in reference.named_parameters():
        assert_matches(models[0].get_parameter(name), expected)
