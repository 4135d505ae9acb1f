"""Torchao's `quantize_` on a split model. The oracle is the same call on the plain model."""

import copy
import ctypes
import gc
import io
import mmap
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torchao import quantization
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from sharded import ShardingError, describe, from_pretrained, parallelize, shard_parameter
from tests.models.models import CLOSE, FAMILIES, SMOLLM, reference_on_device, tiny, with_twin
from tests.models.test_adapters import GREEDY, adapted, assert_alike, lora, shared_folder, token_ids
from tests.oracle import assert_exact, assert_matches, communicates, even, rank, refused, without_fallback
from tests.ranks import on_ranks

INT8 = Int8WeightOnlyConfig(set_inductor_config=False)  # which would change settings for the tests that follow


def quantized(*models, **options):
    for model in models:
        with without_fallback():
            quantize_(model, INT8, **options)
    return models


def bytes_held(model):
    parts = [part for each in model.parameters() for part in (each, getattr(each, "scale", torch.empty(0)))]
    return sum((each.local_tensor() if hasattr(each, "local_tensor") else each).nbytes for each in parts)


@on_ranks(2, 3, family=["llama", "llama, 2 heads", "phi3"])
def test_int8_gives_the_plain_quantised_models_result(family):
    model, plain = quantized(*with_twin(FAMILIES[family]()))
    for name, layer in plain.named_modules():
        if isinstance(layer, nn.Linear):
            weight = model.get_submodule(name).weight
            assert (weight.dtype, weight.local_tensor().dtype) == (torch.float32, torch.int8)
            assert_exact(weight.qdata, layer.weight.qdata)
            assert_exact(weight.full_tensor(), layer.weight.dequantize())
    assert_alike(plain, model, copy.deepcopy(model))
    assert torch.equal(model.generate(token_ids(), **GREEDY), plain.generate(token_ids(), **GREEDY))
    with torch.inference_mode(), communicates(*["all_reduce"] * 5, "all_gather"):
        found = model(token_ids(1, 1)).logits
    assert_matches(found, plain(token_ids(1, 1)).logits, **CLOSE)


@on_ranks(2)
def test_a_filter_may_pick_a_layer_by_its_second_name():
    shared = nn.Linear(4, 4)
    models = with_twin(nn.Sequential(shared, nn.Linear(4, 4), shared), plan={"0": "column", "2": "column"})
    for each in models:
        each[2] = nn.Sequential(each[2])
    model, plain = quantized(*models, filter_fn=lambda module, name: name == "2.0")
    assert_exact(model[0].weight.qdata, plain[0].weight.qdata)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.slow
@on_ranks(3)
def test_the_system_gets_the_memory_back():
    """With -s, this prints the figures in docs/performance.md."""
    quantized(parallelize(tiny()))  # imports
    model = from_pretrained(SMOLLM, dtype=torch.float32, device="cpu")
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # so that what earlier tests freed doesn't count
    held, resident = bytes_held(model), resident_bytes()
    quantized(model)
    saved, returned = held - bytes_held(model), resident - resident_bytes()
    print(f"weights: {saved / 1e6:.0f} MB less, RSS: {returned / 1e6:.0f} MB less")
    assert returned > 0.7 * saved


@on_ranks(3)
def test_each_ranks_memory_shrinks_and_describe_says_so():
    model = parallelize(tiny(hidden_size=96, intermediate_size=256))
    before = bytes_held(model)
    quantized(model)
    assert bytes_held(model) < 0.35 * before
    with communicates():
        lines = describe(model).splitlines()
    assert lines[-2].split()[1 + rank()] == f"{bytes_held(model):,}"
    assert "int8" in next(line for line in lines if "down_proj" in line)


@pytest.mark.slow
@on_ranks(3)
def test_other_dtypes_own_plans_and_adapters():
    model, plain = with_twin(tiny().bfloat16())
    quantized(plain)
    with torch.inference_mode():
        quantized(model)
    assert_exact(model.model.layers[0].mlp.down_proj.weight.qdata, plain.model.layers[0].mlp.down_proj.weight.qdata)
    assert_alike(plain.float(), model.float())

    plain, x = nn.Sequential(*(nn.Linear(5, 5) for _ in range(4))), torch.randn(2, 5)
    model = parallelize(copy.deepcopy(plain), {"0": "column", "3": "row"})
    shard_parameter(model[2], "weight", even(1))
    model[3].weight.reshard(even(0))
    assert_matches(*(each(x) for each in quantized(model, plain)), **CLOSE)

    with shared_folder() as folder:
        model, plain = (adapted(each, lora()) for each in quantized(*with_twin(tiny())))
        model.save_pretrained(folder)
    assert_alike(plain, model)
    with refused(ShardingError, "rules out changing its values"):
        model.merge_adapter()
    model, plain = quantized(*with_twin(adapted(tiny(), lora())))
    assert_alike(plain, model)


@on_ranks(3)
def test_an_adapter_on_int8_weights_gets_its_gradients():
    models = [adapted(each, lora()) for each in quantized(*with_twin(tiny()))]
    for each in models:
        each(input_ids=token_ids(), labels=token_ids()).loss.backward()
    found, expected = ([each.grad for each in model.parameters() if each.requires_grad] for model in models)
    torch.testing.assert_close(found, expected, **CLOSE)


@on_ranks(3)
def test_what_int8_rules_out_is_refused():
    (model, plain), weights = quantized(*with_twin(tiny())), tiny().state_dict()
    with shared_folder() as folder:
        for error, message, action in [
            (ShardingError, "is quantised", lambda: torch.save(model.lm_head.state_dict(), io.BytesIO())),
            (ShardingError, "is quantised", lambda: torch.save(model.lm_head.state_dict(), Path(folder, "x.pt"))),
            (dcp.CheckpointException, "is quantised", lambda: dcp.save(model.state_dict(), checkpoint_id=folder)),
            (ShardingError, "is quantised", lambda: model.lm_head.weight.mul_(2)),
            (
                RuntimeError,
                "is quantised",
                lambda: model.lm_head.load_state_dict({"weight": weights["lm_head.weight"]}),
            ),
            (ValueError, "quantised already", lambda: quantize_(model, INT8)),
            (ValueError, "Int8Tensor", lambda: parallelize(plain)),
        ]:
            with pytest.raises(error, match=message):
                action()
        assert not list(folder.glob("*.safetensors"))
    assert_alike(plain, model)


@pytest.mark.slow
@on_ranks(3, is_tied=[False, True])
def test_transformers_and_we_load_a_saved_int8_model(is_tied):
    model, plain = quantized(*with_twin(tiny(tie_word_embeddings=is_tied)), filter_fn=all_but_up)
    with shared_folder() as folder:
        model.save_pretrained(folder)
        assert_alike(plain, from_pretrained(folder), reference_on_device(folder))
    assert model.config.tie_word_embeddings is is_tied and not hasattr(model.config, "quantization_config")


def all_but_up(module, name):
    return isinstance(module, nn.Linear) and "0.mlp.up" not in name


@on_ranks(3)
def test_other_configs_are_refused_by_name_before_any_change():
    model = parallelize(
        nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.Embedding(4, 4)), {"1": "row", "2": "vocab"}
    )
    before = list(model.parameters())
    for config, options, message in [
        (quantization.Int4WeightOnlyConfig(), {}, "Int4WeightOnlyConfig"),
        (quantization.Float8WeightOnlyConfig(), {}, "Float8WeightOnlyConfig"),
        (quantization.Int8DynamicActivationInt8WeightConfig(), {}, "Int8DynamicActivationInt8WeightConfig"),
        (Int8WeightOnlyConfig(granularity=quantization.PerGroup(16)), {}, "PerGroup"),
        (quantization.FqnToConfig({"0": INT8}), {"filter_fn": None}, "FqnToConfig"),
        (INT8, {"filter_fn": lambda _, name: bool(name)}, "2 can't be quantised"),
        (INT8, {"filter_fn": lambda _, name: name == str(rank() % 2)}, "differs between ranks"),
    ]:
        with refused(ValueError, message):
            quantize_(model, config, **options)
        assert all(new is old for new, old in zip(model.parameters(), before, strict=True))


@pytest.mark.slow
def test_neither_library_is_imported_by_us_and_the_order_of_imports_is_free():
    patched = "assert hasattr(torchao.quantization.quantize_, '__wrapped__')"
    for code in [
        f"import sys, sharded; assert not {{'peft', 'torchao'}} & set(sys.modules); import torchao; {patched}",
        f"import torchao, sharded; {patched}",
    ]:
        subprocess.run([sys.executable, "-c", code], check=True)
