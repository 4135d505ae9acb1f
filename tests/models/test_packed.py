"""Quantised checkpoints stay packed. The oracles are each library's own unpacking and writing."""

import json
import shutil
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from sharded import from_pretrained
from sharded.models.quantised.formats import packed_weights
from sharded.nn.packed import stored_parts
from tests.models import quantised_files as files
from tests.models.models import CLOSE, tiny
from tests.models.test_adapters import GREEDY, token_ids
from tests.oracle import assert_matches, without_fallback
from tests.ranks import pool_of

SIZES = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16}  # heads cut through blocks
MODELS = {
    "llama": partial(tiny, attention_bias=True, **SIZES),
    "phi3": partial(tiny, "phi3", **SIZES),
    "mixtral": partial(tiny, "mixtral", num_local_experts=4, **SIZES),
    "gpt_oss": partial(tiny, "gpt_oss", attention="eager", num_local_experts=4, num_experts_per_tok=2, **SIZES),
    "gpt2": partial(tiny, "gpt2", hidden_size=48),
    "deepseek_v3": lambda: tiny(
        "deepseek_v3",
        **{"hidden_size": 96, "intermediate_size": 96, "moe_intermediate_size": 32, "num_key_value_heads": 6},
        **{"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
        **{"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 1},
    ),
}
WRITERS = {
    **{kind: partial(files.compress, kind=kind) for kind in files.COMPRESSED},
    "fp8": partial(files.to_block_fp8, block=32),
    "fp8, short blocks": partial(files.to_block_fp8, block=24),
    "mxfp4": files.to_mxfp4,
}
CONFIGS = {
    "nf4": files.nf4,
    "nf4, nested": partial(files.nf4, bnb_4bit_use_double_quant=True),
    "nf4 in floats": partial(files.nf4, bnb_4bit_quant_storage=torch.float32),
    "torchao": files.torchao_int8,
}


def cases(quick, slow):
    return pytest.mark.parametrize(
        ("family", "kind", "ranks"), [*quick, *(pytest.param(*each, marks=pytest.mark.slow) for each in slow)]
    )


def write(folder, family, kind):
    """Leaves the checkpoint in `packed`, and the floats that it stands for in `plain`."""
    torch.manual_seed(0)
    MODELS[family]().save_pretrained(folder / "floats")
    shutil.copytree(folder / "floats", folder / "plain")
    if kind in WRITERS:
        meant = WRITERS[kind](shutil.copytree(folder / "floats", folder / "packed"))
    else:
        model = AutoModelForCausalLM.from_pretrained(
            folder / "floats", quantization_config=CONFIGS[kind](), device_map="cpu"
        )
        model.save_pretrained(folder / "packed")
        meant = {name: floats_of(each, family) for name, each in model.named_parameters()}
    files.rewrite(folder / "plain", lambda tensors: tensors | {key: each.contiguous() for key, each in meant.items()})
    return folder / "packed"


def floats_of(weight, family):
    if not hasattr(weight, "quant_state"):
        return weight.dequantize().detach()
    from bitsandbytes.functional import dequantize_4bit

    floats = dequantize_4bit(weight.data, weight.quant_state)
    return floats.T if family == "gpt2" else floats


def twins(folder, source="packed", **options):
    model = from_pretrained(folder / source, **options)
    return model, AutoModelForCausalLM.from_pretrained(folder / "plain").to(model.device)


def held_bytes(model):
    parts = [part for named in model.named_parameters() for _, part in stored_parts(*named)]
    return sum((each.local_tensor() if hasattr(each, "local_tensor") else each).nbytes for each in parts)


def check_weights(model, plain):
    assert packed_weights(model) and not any(each.requires_grad for each in packed_weights(model))
    for name, weight in model.named_parameters():
        found = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        torch.testing.assert_close(found, plain.get_parameter(name), rtol=1e-6, atol=1e-7, msg=name)


def check_round_trip(folder, source="packed", options=None):
    model, plain = twins(folder, source, **options or {})
    check_weights(model, plain)
    with torch.no_grad(), without_fallback():
        for ids in token_ids(1, 1), token_ids(3, 19):
            assert_matches(model(ids).logits, plain(ids).logits, **CLOSE)
    ids = token_ids()
    assert torch.equal(model.generate(ids, **GREEDY), plain.generate(ids, **GREEDY))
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
        *(("llama", kind, 2) for kind in [*files.COMPRESSED, *CONFIGS]),
        *(("phi3", kind, 4) for kind in ("int4", "fp8", "nf4, nested")),
        *(("mixtral", kind, 2) for kind in ("int4 with zeros", "fp8 by tensor")),
        *(("deepseek_v3", kind, 3) for kind in ("fp8", "int4")),
        ("gpt2", "nf4, nested", 3),
        ("llama", "int4", 1),
    ],
)
def test_a_checkpoint_gives_its_values_and_is_saved_as_it_was_read(tmp_path, family, kind, ranks):
    write(tmp_path, family, kind)
    pool_of(ranks).run(check_round_trip, tmp_path)
    assert_same_files(tmp_path / "saved", tmp_path / "packed")


@cases(quick=[], slow=[("llama", "nf4", 2), ("phi3", "nf4, nested", 3), ("gpt2", "nf4", 2), ("llama", "torchao", 3)])
def test_quantization_config_gives_what_transformers_makes_of_floats(tmp_path, family, kind, ranks):
    write(tmp_path, family, kind)
    pool_of(ranks).run(check_round_trip, tmp_path, "floats", {"quantization_config": CONFIGS[kind]()})
    assert_same_files(tmp_path / "saved", tmp_path / "packed")
