"""PEFT on a split model. The oracle is the same calls on the plain model."""

import copy
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

from sharded import CollectiveError, ShardedTensor, ShardingError, parallelize, trace
from tests.models.models import CLOSE, FAMILIES, IS_TRANSFORMERS_5_0, tiny
from tests.oracle import assert_exact, assert_matches, communicates, rank, refused, without_fallback
from tests.ranks import exhaustive_except, on_ranks, slow_except
from tools.tiny.models import tiny_model

GREEDY = {"max_new_tokens": 3, "do_sample": False}


def token_ids(batch=2, tokens=20):
    return torch.arange(2, 2 + batch * tokens).view(batch, tokens)


def lora(targets="all-linear", **options):
    return peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets, init_lora_weights=False, **options)


def adapted(model, config):
    """The same adapter at each call. Its copies of modules differ from their originals."""
    torch.manual_seed(1)
    model = peft.get_peft_model(model, copy.deepcopy(config)).eval()
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            parameter.detach().mul_(1.5)
    return model


def in_both_orders(base, config):
    """The plain model, one that was split after it was adapted, and one that was split before."""
    plain = adapted(copy.deepcopy(base), config)
    return plain, parallelize(copy.deepcopy(plain)), adapted(parallelize(copy.deepcopy(base)), config)


def assert_alike(plain, *models, **options):
    expected = plain(input_ids=token_ids(), **options).logits
    for model in models:
        with without_fallback():
            found = model(input_ids=token_ids(), **options).logits
        assert type(found) is torch.Tensor
        assert_matches(found, expected, **CLOSE)


def split_names(model):
    return [name for name, each in model.named_parameters() if isinstance(each, ShardedTensor)]


@contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")
        folders = [own]
        dist.broadcast_object_list(folders)
        yield Path(folders[0])
        dist.barrier()


def lora_in_both_orders(family):
    base = FAMILIES[family]()
    kinds = nn.Linear, nn.Embedding, peft.tuners.lora.layer.Conv1D
    targets = [name for name, module in base.named_modules() if isinstance(module, kinds)]
    plain, *models = in_both_orders(base, lora(targets))
    assert split_names(models[0]) == split_names(models[1]) == [
        name for name in split_names(models[0]) if "lora" not in name
    ]  # fmt: skip
    count = len(split_names(models[0]))
    assert_alike(plain, *models)
    for model in models if family != "bert" else ():
        assert torch.equal(model.generate(token_ids(), **GREEDY), plain.generate(token_ids(), **GREEDY))
    for step in [
        lambda model: model.merge_adapter(),
        lambda model: model.unmerge_adapter(),
        lambda model: model.merge_and_unload(safe_merge=True),
    ]:
        with without_fallback():
            for model in plain, *models:
                step(model)
        assert_alike(plain, *models)
    assert all(len(split_names(model)) == count for model in models)


@on_ranks(3, family=slow_except(["llama, 2 heads", "gpt2"], "llama, 2 heads"))
def test_lora_on_every_layer_in_both_orders(family):
    lora_in_both_orders(family)


@pytest.mark.slow
@on_ranks(2, family=exhaustive_except(["llama", "phi3", "qwen3", "gemma2", "bert"], "phi3", "bert"))
def test_lora_on_other_families(family):
    lora_in_both_orders(family)


@on_ranks(2, 3)
def test_lora_adds_only_a_tiny_sum_for_each_row_layer():
    for family in "llama, 9 heads", "phi3":
        _, *models = in_both_orders(FAMILIES[family](), lora())
        for model in models:
            with torch.inference_mode():
                cache = model(token_ids(1)).past_key_values
                with communicates(*["all_reduce"] * 9, "all_gather") as traced:
                    model(token_ids(1, 1), past_key_values=cache)
            assert sum(event.op == "linear" and event.bytes < 16 for event in traced.events) == 4
            with model.disable_adapter(), communicates(*["all_reduce"] * 5, "all_gather"):
                model(token_ids(1, 1))


@pytest.mark.slow
@on_ranks(3)
def test_lora_on_latent_attention_and_on_experts():
    base = tiny_model("deepseek_v3")
    experts = [name for name, each in base.named_parameters() if each.ndim == 3]
    plain, *models = in_both_orders(base, lora(["kv_a_proj_with_mqa", "kv_b_proj"], target_parameters=experts))
    assert_alike(plain, *models)
    with trace() as traced:
        models[0](token_ids(1, 1))
    assert [event.kind for event in traced.events if event.kind != "all_reduce"] == ["all_gather"]  # of the logits
    assert_alike(plain.merge_and_unload(), *(model.merge_and_unload() for model in models))


class Mixer(nn.Module):
    """Is wrong on a rank's own features, at either end."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.softmax(-1)).softmax(-1)


@on_ranks(3)
def test_any_wrapper_and_its_hooks_see_whole_features():
    for family in "llama, 2 heads", "phi3":
        plain = FAMILIES[family]()
        model = parallelize(copy.deepcopy(plain))
        for each in plain, model:
            for name, layer in list(each.model.layers[0].named_modules()):
                if isinstance(layer, nn.Linear):
                    each.model.layers[0].set_submodule(name, wrapper := Mixer(layer))
                    wrapper.register_forward_hook(lambda _, args, output: output / args[0].norm(dim=-1, keepdim=True))
        assert_alike(plain, model, copy.deepcopy(model))
        assert_alike(plain, model, attention_mask=torch.randn(2, plain.config.num_attention_heads, 20, 20))
        model.model.layers[0].mlp.down_proj.register_forward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(token_ids())
        assert type(model.model.layers[0].mlp.down_proj) is Mixer


@pytest.mark.slow
@on_ranks(3)
def test_switching_disabling_and_mixing_adapters():
    plain, *models = in_both_orders(FAMILIES["llama, 9 heads"](), lora())
    for model in plain, *models:
        torch.manual_seed(2)
        model.add_adapter("other", lora(["k_proj", "down_proj"]))
        model.set_adapter("other")
        model.eval()
    assert_alike(plain, *models)
    assert_alike(plain, *models, adapter_names=["other", "__base__"])
    for call in models[0], models[0].generate:
        with pytest.raises(ValueError, match="adapter_names differs between ranks"):
            call(input_ids=token_ids(), adapter_names=["other", "default" if rank() else "other"])
    # Each rank's sets have an order of their own. This makes sure that they differ.
    with mock.patch.object(
        peft.tuners.lora.layer, "set", lambda names: sorted({*names}, reverse=rank() % 2), create=True
    ):
        assert_alike(plain, *models, adapter_names=["other", "default"])
    with plain.disable_adapter(), models[0].disable_adapter():
        assert_alike(plain, models[0])
    assert_alike(plain.unload(), *(model.unload() for model in models))


@on_ranks(3)
def test_saved_adapters_load_in_a_plain_process_and_in_a_split_one():
    base = FAMILIES["llama"]()
    plain, *models = in_both_orders(base, lora(["embed_tokens", "v_proj"], modules_to_save=["lm_head", "down_proj"]))
    assert split_names(models[0]) == split_names(models[1])
    assert_alike(plain, *models)
    for model in models:
        with shared_folder() as folder:
            model.save_pretrained(folder)
            plain.save_pretrained(folder / str(rank()))
            found, expected = (load_file(each / "adapter_model.safetensors") for each in (folder, folder / str(rank())))
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
            loaded = peft.PeftModel.from_pretrained(parallelize(copy.deepcopy(base)), folder)
            assert split_names(loaded) == split_names(model)
            assert_alike(plain, loaded, peft.PeftModel.from_pretrained(copy.deepcopy(base), folder))
    with shared_folder():
        merged, expected = models[0].merge_and_unload(), plain.merge_and_unload()
    assert_alike(expected, merged)
    assert not merged.config.tie_word_embeddings
    with refused(ShardingError, "data_ptr"):
        merged.lm_head.weight.data_ptr()


@on_ranks(3)
def test_transformers_own_adapter_methods():
    base = FAMILIES["phi3"]()
    plain, added, loaded = copy.deepcopy(base), parallelize(copy.deepcopy(base)), parallelize(copy.deepcopy(base))
    for model in plain, added:
        torch.manual_seed(rank() if model is added else 0)
        model.add_adapter(lora(modules_to_save=["lm_head"]))
    with shared_folder() as folder:
        added.save_pretrained(folder)
        loaded.load_adapter(folder)
        base.load_adapter(folder)
    assert split_names(loaded) == split_names(added)
    assert_alike(plain, added, loaded, base, parallelize(copy.deepcopy(plain)))
    for model in plain, loaded:
        model.disable_adapters()
    assert_alike(plain, loaded)


def spoil(folder, fault):
    weights, config = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    if fault == "no config":
        config.unlink()
    elif fault == "cut short":
        weights.write_bytes(weights.read_bytes()[:500])
    elif fault == "other alpha":
        config.write_text(config.read_text().replace('"lora_alpha": 3', '"lora_alpha": 4'))
    else:
        tensors = {name: each + (fault in name) for name, each in load_file(weights).items()}
        save_file(tensors, weights)


@pytest.mark.slow
@on_ranks(3, fault=["no config", "cut short", "other alpha", "lora_B", "lm_head"])
def test_an_adapter_that_is_wrong_on_one_rank_is_loaded_on_none(fault):
    torch.manual_seed(0)
    base, config = tiny(num_hidden_layers=1), lora(["q_proj", "o_proj"], modules_to_save=["lm_head"])
    plain, model = adapted(copy.deepcopy(base), config), parallelize(copy.deepcopy(base))

    def assert_all_raise(load, *args):
        names = list(model.state_dict())
        with pytest.raises(Exception) as caught:
            load(*args)
        assert not isinstance(caught.value, CollectiveError) and list(model.state_dict()) == names

    with tempfile.TemporaryDirectory() as own:
        good, bad = Path(own, "good"), Path(own, "bad")
        for folder in good, bad:
            plain.save_pretrained(folder, save_embedding_layers=False)
        if rank() == 1:
            spoil(bad, fault)
        if not (IS_TRANSFORMERS_5_0 and fault == "lm_head"):  # which it doesn't read
            assert_all_raise(model.load_adapter, str(bad))
        assert_all_raise(peft.PeftModel.from_pretrained, model, bad)
        assert_alike(base, model)
        model = peft.PeftModel.from_pretrained(model, good)
        assert_all_raise(model.load_adapter, bad, "second")
        if fault not in ("no config", "other alpha"):  # for a name that it has, PEFT reads only the weights
            assert_all_raise(model.load_adapter, bad, "default")
    assert list(model.peft_config) == ["default"]
    assert_alike(plain, model)


@on_ranks(3)
def test_a_random_blend_of_adapters_is_rank_0s():
    plain, _, model = in_both_orders(tiny(num_hidden_layers=1), lora())
    for each, seed in (plain, 0), (model, rank()):
        torch.manual_seed(seed)
        each.add_weighted_adapter(["default"] * 2, [0.5, 0.7], "blend", combination_type="dare_linear", density=0.5)
        each.set_adapter("blend")
    assert_alike(plain, model)


@on_ranks(3)
def test_ranks_with_different_seeds_get_rank_0s_adapter_and_tokens():
    base, config = tiny(), lora(task_type="CAUSAL_LM")
    sampling = {"input_ids": token_ids(), "do_sample": True, "max_new_tokens": 3}
    plain = adapted(copy.deepcopy(base), config)
    torch.manual_seed(0)
    expected = plain.generate(**sampling)
    for adapt in [
        lambda model: parallelize(peft.get_peft_model(model, config)),
        lambda model: peft.get_peft_model(parallelize(model), config),
    ]:
        torch.manual_seed(1 + rank())
        model = adapt(copy.deepcopy(base))
        for name, value in plain.state_dict().items():
            assert_exact(model.state_dict()[name], value)
        torch.manual_seed(rank())
        assert torch.equal(model.generate(**sampling), expected)
    with pytest.raises(ValueError, match="adapter differs between ranks"):
        model.add_adapter("other", lora(["q_proj" if rank() else "k_proj"]))
    with pytest.raises(ValueError, match="differs between ranks"):
        parallelize(peft.get_peft_model(base, peft.LoraConfig(lora_alpha=1 + rank())))


@on_ranks(3)
def test_a_refused_model_keeps_its_adapters():
    model = adapted(tiny(), lora())
    before = list(model.named_modules())
    with refused(ValueError, "matches no module"):
        parallelize(model, {"q_proj": "column", "missing": "row"})
    with refused(ValueError, "differs between ranks"):
        parallelize(model if rank() else tiny())
    assert list(model.named_modules()) == before


@pytest.mark.slow
@on_ranks(3)
def test_dora_is_right_and_prefix_tuning_is_refused():
    plain, *models = in_both_orders(FAMILIES["phi3"](), lora(use_dora=True))
    assert_alike(plain, *models)
    assert_alike(plain.merge_and_unload(), *(model.merge_and_unload() for model in models))
    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for action in lambda: parallelize(adapted(tiny(), prefix)), lambda: adapted(parallelize(tiny()), prefix):
        with pytest.raises(ValueError, match="PrefixTuningConfig"):
            action()
