"""Quantised checkpoints stay packed. The oracles are each library's own unpacking and writing."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from sharded import ShardingError, debug, from_pretrained, parallelize
from sharded.models.quantised.formats import pack_as_configured, packed_weights
from sharded.nn.packed import stored_parts
from tests.models import quantised_files as files
from tests.models.models import CLOSE, IS_TRANSFORMERS_5_0, counting_reads, reference_on_device, tiny
from tests.models.quantised_files import write
from tests.models.test_adapters import adapted, assert_alike, lora, token_ids
from tests.models.test_replay import REPLAYED, assert_generates_alike, how_it_decodes
from tests.oracle import assert_matches, rank, refused, without_fallback
from tests.ranks import EXHAUSTIVE, pool_of
from tests.training.runs import rows


def cases(quick, slow):
    """CI runs the first two of the slow ones, and a sample of the others."""
    marks = [[pytest.mark.slow] if index < 2 else EXHAUSTIVE for index in range(len(slow))]
    marked = [pytest.param(*each, marks=mark) for each, mark in zip(slow, marks, strict=True)]
    return pytest.mark.parametrize(("family", "kind", "ranks"), [*quick, *marked])


def twins(folder, source="packed", **options):
    model = from_pretrained(folder / source, **options)
    return model, AutoModelForCausalLM.from_pretrained(folder / "plain").to(model.device)


def held_bytes(model):
    parts = [part for named in model.named_parameters() for _, part in stored_parts(*named)]
    return sum((each.local_tensor() if hasattr(each, "local_tensor") else each).nbytes for each in parts)


def check_weights(model, plain):
    assert packed_weights(model) and not any(each.requires_grad for each in model.parameters())
    for name, weight in model.named_parameters():
        found = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        torch.testing.assert_close(found, plain.get_parameter(name), rtol=1e-6, atol=1e-7, msg=name)


def check_round_trip(folder, source="packed", options=None):
    model, plain = twins(folder, source, **options or {})
    check_weights(model, plain)
    with torch.no_grad(), without_fallback():
        for ids in token_ids(1, 1), token_ids(3, 19):
            assert_matches(model(ids).logits, plain(ids).logits, **CLOSE)
    assert_generates_alike(model, plain)
    assert how_it_decodes(model) == REPLAYED
    model.save_pretrained(folder / "saved", max_shard_size="40KB")


def assert_same_files(found, expected):
    found_tensors, tensors = files.stored(found), files.stored(expected)
    assert found_tensors.keys() == tensors.keys()
    for key, each in tensors.items():
        assert (found_tensors[key].dtype, found_tensors[key].shape) == (each.dtype, each.shape), key
        assert torch.equal(found_tensors[key].view(-1).view(torch.uint8), each.view(-1).view(torch.uint8)), key
    settings = [json.loads((each / "config.json").read_text())["quantization_config"] for each in (found, expected)]
    assert settings[0] == settings[1]
    assert json.loads((found / "model.safetensors.index.json").read_text())["weight_map"].keys() == tensors.keys()


@cases(
    quick=[("llama", "int4 with zeros", 3), ("mixtral", "fp8, short blocks", 3), ("gpt_oss", "mxfp4", 3)],
    slow=[
        ("gpt2", "nf4, nested", 3),
        *(("deepseek_v3", kind, 3) for kind in ("int4", "fp8")),
        *(("llama", kind, 2) for kind in [*files.COMPRESSED, *files.CONFIGS]),
        *(("phi3", kind, 4) for kind in ("int4", "fp8", "nf4, nested")),
        *(("mixtral", kind, 2) for kind in ("int4 with zeros", "fp8 by tensor")),
        ("llama", "int4", 1),
    ],
)
def test_a_checkpoint_gives_its_values_and_is_saved_as_it_was_read(tmp_path, family, kind, ranks):
    write(tmp_path, family, kind)
    pool_of(ranks).run(check_round_trip, tmp_path)
    assert_same_files(tmp_path / "saved", tmp_path / "packed")


@cases(quick=[], slow=[("phi3", "nf4, nested", 3), ("llama", "torchao", 3), ("llama", "nf4", 2), ("gpt2", "nf4", 2)])
def test_quantization_config_gives_what_transformers_makes_of_floats(tmp_path, family, kind, ranks):
    write(tmp_path, family, kind)
    pool_of(ranks).run(check_round_trip, tmp_path, "floats", {"quantization_config": files.CONFIGS[kind]()})
    assert_same_files(tmp_path / "saved", tmp_path / "packed")


@torch.no_grad()
def check_empty_shards(folder):
    torch.manual_seed(rank())
    (model, plain), ids = twins(folder), torch.arange(14).view(2, 7)
    held = [model.model.layers[0].get_parameter(f"{name}_proj.weight") for name in ("mlp.down", "mlp.up")]
    assert [each.local_tensor().numel() == 0 for each in held] == [rank() == 2] * 2
    check_weights(model, plain)
    assert_matches(model(ids.to(model.device)).logits, plain(ids.to(model.device)).logits, **CLOSE)
    model.save_pretrained(folder / "saved", max_shard_size="40KB")


@cases([("llama", "int4 with zeros", 3)], [("llama", "nf4", 3), ("llama", "fp8", 3)])
def test_a_rank_may_hold_nothing_of_a_packed_weight(tmp_path, family, kind, ranks):
    write(tmp_path, family, kind, intermediate_size=64, num_attention_heads=2, num_key_value_heads=1)
    pool_of(ranks).run(check_empty_shards, tmp_path)
    assert_same_files(tmp_path / "saved", tmp_path / "packed")


def check_logits(folder, expected, options):
    model = from_pretrained(folder, **options)
    assert bool(packed_weights(model)) is hasattr(model.config, "quantization_config") is not bool(options)
    assert_matches(model(token_ids().to(model.device)).logits.cpu(), expected, **CLOSE)


UNPACKING = {
    "int4 with zeros": lambda: transformers.CompressedTensorsConfig(dequantize=True),
    "fp8": lambda: transformers.FineGrainedFP8Config(dequantize=True),
}


@pytest.mark.skipif(IS_TRANSFORMERS_5_0, reason="it can't unpack experts")
@cases([], [("llama", "int4 with zeros", 2), ("mixtral", "fp8", 2), ("llama", "nf4", 2), ("llama", "torchao", 2)])
@torch.no_grad()
def test_transformers_gives_the_same_for_the_files_that_we_read_and_write(tmp_path, family, kind, ranks):
    source = write(tmp_path, family, kind, num_key_value_heads=6)  # it misreads a short last block
    pool_of(ranks).run(check_round_trip, tmp_path)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", device_map="cpu").train()(token_ids()).logits
    pool_of(ranks).run(check_logits, source, expected, {})
    if kind in UNPACKING:
        pool_of(ranks).run(check_logits, source, expected, {"quantization_config": UNPACKING[kind]()})


def check_share(folder):
    with counting_reads() as counts:
        model = from_pretrained(folder)
    share = sum(each.nbytes for each in files.stored(folder).values()) / torch.distributed.get_world_size()
    assert held_bytes(model) < 1.1 * share and sum(counts) < 1.1 * share
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    pack_as_configured(outline)
    assert held_bytes(parallelize(outline)) == held_bytes(model)


@cases([("llama", "int4", 3)], [("mixtral", "fp8", 2), ("gpt_oss", "mxfp4", 2), ("llama", "torchao", 3)])
def test_a_rank_reads_and_holds_its_share_of_the_files_as_the_config_foretells(tmp_path, family, kind, ranks):
    pool_of(ranks).run(check_share, write(tmp_path, family, kind, intermediate_size=384, num_key_value_heads=6))


def check_lora(folder):
    models = [peft.prepare_model_for_kbit_training(each) for each in twins(folder)]
    models = [adapted(each, lora(["q_proj", "o_proj"])) for each in models]
    assert models[0].is_gradient_checkpointing is (packed_weights(models[0])[0].packing.code == "nf4")
    for each in models:
        each.train()(input_ids=token_ids(), labels=token_ids()).loss.backward()
    found, expected = ([each.grad for each in model.parameters() if each.requires_grad] for model in models)
    torch.testing.assert_close(found, expected, **CLOSE)
    if IS_TRANSFORMERS_5_0 and "gpt_oss" in models[1].config.model_type:  # for which PEFT can load no adapter there
        return
    models[0].save_pretrained(folder / "adapter")
    loaded = peft.PeftModel.from_pretrained(from_pretrained(folder / "packed"), folder / "adapter")
    assert_alike(models[1].eval(), loaded)
    if loaded.config.model_type != "gpt_oss":  # whose attention is in floats
        with refused(ShardingError, "is quantised"):
            loaded.merge_and_unload()


@cases([("llama", "int4", 2)], [("llama", "nf4, nested", 3), ("gpt_oss", "mxfp4", 2)])
def test_lora_gets_the_gradients_that_it_would_on_floats(tmp_path, family, kind, ranks):
    write(tmp_path, family, kind)
    pool_of(ranks).run(check_lora, tmp_path)


def check_trainer(folder):
    def losses(model):
        settings = {"max_steps": 2, "save_steps": 1, "logging_steps": 1, "learning_rate": 1e-2, "use_cpu": True}
        arguments = transformers.TrainingArguments(str(folder / "run"), per_device_train_batch_size=4, **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows())
        trainer.train()
        return [each["loss"] for each in trainer.state.log_history[:2]]

    model = from_pretrained(folder / "floats", quantization_config=files.nf4(), device="cpu")
    with pytest.raises(ValueError, match="add an adapter"):
        losses(model)
    floats = from_pretrained(folder / "plain", device="cpu")
    assert losses(adapted(model, lora())) == pytest.approx(losses(adapted(floats, lora())), rel=1e-3)


@pytest.mark.slow
def test_qlora_with_trainer(tmp_path):
    write(tmp_path, "llama", "nf4")
    pool_of(2).run(check_trainer, tmp_path)


@torch.no_grad()
def check_other_ways_to_run(folder):
    (model, plain), ids = twins(folder), token_ids()
    expected = plain(ids).logits

    def error(each, **options):
        with torch.autocast(each.device.type, **options or {"enabled": False}):
            return (each(ids).logits.float() - expected).abs().median()

    torch.compiler.reset()
    if IS_TRANSFORMERS_5_0:  # whose grouped product compiles only in bf16
        model.set_experts_implementation("batched_mm")
    assert_matches(torch.compile(model, fullgraph=True, backend="aot_eager")(ids).logits, expected, **CLOSE)
    for name in ("eager", "batched_mm") if "Llama" not in type(model).__name__ else ():
        model.set_experts_implementation(name)
        assert_matches(model(ids).logits, expected, **CLOSE)
    for dtype in torch.bfloat16, torch.float16:
        assert error(model, dtype=dtype) < 2 * error(plain, dtype=dtype)
        half, allowed = from_pretrained(folder / "packed", dtype=dtype), 2 * error(copy.deepcopy(plain).to(dtype))
        assert error(half) < allowed
        if dtype is torch.bfloat16:  # for which experts take another product
            assert error(torch.compile(half, fullgraph=True, backend="aot_eager")) < allowed
    twin = copy.deepcopy(model).half().float()
    twin.load_state_dict(from_pretrained(folder / "packed").state_dict())
    check_weights(twin, plain)


@cases([], [("deepseek_v3", "fp8", 2), ("gpt_oss", "mxfp4", 2), ("llama", "int4 with zeros", 3)])
def test_compiling_half_precision_copies_and_each_code_for_experts(tmp_path, family, kind, ranks):
    write(tmp_path, family, kind)
    pool_of(ranks).run(check_other_ways_to_run, tmp_path)


def check_guards(folder):
    model, plain = twins(folder)
    for name in "q_a_proj", "q_b_proj", "o_proj":  # whole, and split on each dim
        weight, floats = (each.get_parameter(f"model.layers.0.self_attn.{name}.weight") for each in (model, plain))
        split = plain.lm_head.weight[:, :1].new_ones(weight.shape) * model.lm_head.weight[:1, :1].abs().sum().sign()
        for read in lambda w: w * 2, lambda w: w.T[3:9], lambda w: w.reshape(-1), lambda w: torch.mul(split, w):  # noqa: B023
            found = read(weight)
            assert_matches(found.full_tensor() if hasattr(found, "full_tensor") else found, read(floats), **CLOSE)
        for change in [
            lambda w: w.data.zero_(),
            lambda w: w.data[:2].zero_(),
            lambda w: w.data.view(-1).zero_(),
            lambda w: w.data.T.mul_(2),
            lambda w: w[0].zero_(),
            lambda w: w[0][::2].data.add_(1),
            lambda w: w.unbind()[1].__setitem__(0, 1),
            lambda w: torch.nn.functional.relu(w[0], inplace=True),
            lambda w: torch._foreach_zero_([w[0]]),
            lambda w: w.data.__setitem__(0, 1),
            lambda w: w.data.__setitem__(slice(2), 1),
            lambda w: w.data.__iadd__(split),  # noqa: B023
            lambda w: w.data.copy_(split),  # noqa: B023
            lambda w: torch._foreach_mul_([w], 0.0),
            lambda w: torch.nn.init.normal_(w),
            lambda w: torch.mul(w, 2, out=w),
            lambda w: setattr(w, "data", torch.ones(w.shape)),
            lambda w: w.requires_grad_(),
        ]:
            for is_inference in False, True:
                with torch.inference_mode(is_inference), pytest.raises(RuntimeError, match="is quantised"):
                    change(weight)
    check_weights(model, plain)
    with refused(ShardingError, "save_original_format=True"):
        model.save_pretrained(folder / "saved", save_original_format=False)


def test_any_op_may_read_a_packed_weight_and_none_may_change_it(tmp_path):
    write(tmp_path, "deepseek_v3", "fp8")
    pool_of(2).run(check_guards, tmp_path)


def with_weights(settings, **changes):
    group = settings["config_groups"]["group_0"]
    return settings | {"config_groups": {"group_0": group | {"weights": group["weights"] | changes}}}


def test_other_formats_are_refused_by_name_before_a_weight_is_read(tmp_path):
    folder = write(tmp_path, "llama", "int4")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    (folder / files.WEIGHTS).rename(tmp_path / files.WEIGHTS)
    for message, changed in {
        "int3 weights": with_weights(settings, num_bits=3),
        "actorder": with_weights(settings, actorder="group"),
        "rotations": settings | {"transform_config": {"config_groups": {"u": {}}}},
        "sparse-24-bitmask": settings | {"sparsity_config": {"format": "sparse-24-bitmask"}},
        "not fp4": {"load_in_4bit": True},
        "not llm_int8": {"quant_method": "bitsandbytes", "load_in_8bit": True},
        "not Int4WeightOnly": {"quant_method": "torchao", "quant_type": {"default": {"_type": "Int4WeightOnly"}}},
    }.items():
        files.rewrite(folder, quantization_config=changed)
        with pytest.raises(ValueError, match=message):
            pool_of(2).run(from_pretrained, folder)


@pytest.mark.parametrize(("kind", "lost"), [("int4", "_scale"), ("int4", "_shape"), ("fp8", "_scale_inv")])
def test_a_checkpoint_that_lacks_a_part_is_refused(tmp_path, kind, lost):
    folder, key = write(tmp_path, "llama", kind), "model.layers.1.mlp.up_proj.weight"
    files.rewrite(folder, lambda tensors: {name: each for name, each in tensors.items() if name != key + lost})
    with pytest.raises(ValueError, match=key):
        pool_of(2).run(from_pretrained, folder)


def test_quantised_files_that_would_load_as_other_values_are_refused(tmp_path):
    folder = write(tmp_path, "gpt_oss", "fp8")
    stack = "model.layers.0.mlp.experts.down_proj"
    files.rewrite(folder, lambda old: {key.replace(stack, f"{stack[:-9]}each.down_proj"): old[key] for key in old})
    with pytest.raises(ValueError, match=r"has .*experts\.each\.down_proj.* in place of"):
        pool_of(2).run(from_pretrained, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if "quant" not in key}))
    with pytest.raises(ValueError, match="weight_scale_inv shows that this checkpoint is quantised"):
        pool_of(2).run(from_pretrained, folder)


@torch.no_grad()
def check_surgery(folder):
    (model, plain), ids = twins(folder), token_ids()
    with debug.record(model, folder / "dump"):
        model(ids.to(model.device))
    for each in model, plain:
        del each.model.layers[0]
        each.model.layers[0].self_attn.layer_idx, each.config.num_hidden_layers = 0, 1
    model.save_pretrained(folder / "pruned")
    check_weights(from_pretrained(folder / "pruned"), plain)
    floats, name = plain.state_dict(), "model.layers.0.mlp.up_proj.weight"
    model.load_state_dict({name: floats[name]}, strict=False, assign=True)
    with refused(ShardingError, "floats have taken the place"):
        model.save_pretrained(folder / "mixed")
    model.save_pretrained(folder / "unpacked", state_dict=floats)
    assert_alike(plain, reference_on_device(folder / "unpacked"))


@cases([], [("llama", "nf4, nested", 2), ("llama", "int4", 3)])
def test_a_model_that_was_changed_is_saved_rightly_or_not_at_all(tmp_path, family, kind, ranks):
    write(tmp_path, family, kind)
    pool_of(ranks).run(check_surgery, tmp_path)


@pytest.mark.slow
def test_llama4_has_layers_for_each_expert_once_it_is_quantised(tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 64, "intermediate_size_mlp": 64, "num_local_experts": 3}
    tiny("llama4_text", head_dim=16, **sizes).save_pretrained(tmp_path / "plain")
    packed, stacks = shutil.copytree(tmp_path / "plain", tmp_path / "packed"), {}

    def one_by_one(tensors):
        for key in [key for key, each in tensors.items() if each.ndim == 3]:
            owner, _, name = key.rpartition(".")
            layers = ["down_proj"] if name == "down_proj" else ["gate_proj", "up_proj"]
            stacks[key] = [[f"{owner}.{index}.{layer}.weight" for layer in layers] for index in range(3)]
            for names, matrix in zip(stacks[key], tensors.pop(key), strict=True):
                tensors |= dict(zip(names, matrix.T.contiguous().chunk(len(layers)), strict=True))
        return {key: each.clone() for key, each in tensors.items()}

    files.rewrite(packed, one_by_one)
    meant = files.compress(packed, "int4")
    for key, experts in stacks.items():
        meant[key] = torch.stack([torch.cat([meant.pop(name) for name in names]).T for names in experts])
    files.rewrite(tmp_path / "plain", lambda tensors: tensors | meant)
    pool_of(2).run(check_round_trip, tmp_path)
    assert_same_files(tmp_path / "saved", packed)
