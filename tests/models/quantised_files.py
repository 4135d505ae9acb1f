"""Writes quantised checkpoints, with each library's own code where it has some."""

import json
import shutil
from functools import partial

import safetensors.torch
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM

from tests.models.models import tiny

WEIGHTS = "model.safetensors"
# The arguments of compressed-tensors for weights, and its name for how they are stored.
COMPRESSED = {
    "int4": ({"num_bits": 4, "strategy": "group", "group_size": 32}, "pack-quantized"),
    "int4 with zeros": ({"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}, "pack-quantized"),
    "int4 by row": ({"num_bits": 4, "strategy": "channel"}, "pack-quantized"),
    "int8": ({"num_bits": 8, "strategy": "channel"}, "int-quantized"),
    "int8 in words": ({"num_bits": 8, "strategy": "group", "group_size": 32, "symmetric": False}, "pack-quantized"),
    "fp8 by row": ({"num_bits": 8, "type": "float", "strategy": "channel"}, "float-quantized"),
    "fp8 by tensor": ({"num_bits": 8, "type": "float", "strategy": "tensor"}, "float-quantized"),
    "fp8 by block": (
        {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [32, 32]},
        "float-quantized",
    ),
}


def stored(folder):
    return {
        key: each for file in folder.glob("*.safetensors") for key, each in safetensors.torch.load_file(file).items()
    }


def rewrite(folder, change=None, **settings):
    """Changes the stored tensors, and values in config.json."""
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    if change:
        tensors = change(safetensors.torch.load((folder / WEIGHTS).read_bytes()))
        safetensors.torch.save_file(tensors, folder / WEIGHTS, {"format": "pt"})


def is_projection(key, tensor):
    names = "_proj.weight", "w1.weight", "w2.weight", "w3.weight", "_with_mqa.weight"
    return tensor.ndim == 2 and key.endswith(names)


def compress(folder, kind, is_chosen=is_projection):
    """Turns a float checkpoint into one of `COMPRESSED`. Returns the values that its weights stand for."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    (arguments, layout), meant = COMPRESSED[kind], {}
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**arguments), format=layout)
    compressor = BaseCompressor.get_value_from_registry(layout)

    def change(tensors):
        for key in [key for key, each in tensors.items() if is_chosen(key, each)]:
            weight = tensors.pop(key)
            blocks = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "group": (1, 32), "block": (32, 32)}
            block = blocks[arguments["strategy"]]
            low, high = (
                sign * nn.functional.max_pool2d(sign * weight[None], block, ceil_mode=True)[0] for sign in (-1, 1)
            )
            if arguments["strategy"] == "tensor":
                low, high = low[0], high[0]
            scale, zeros = calculate_qparams(low, high, scheme.weights)
            parts = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zeros}, scheme)
            meant[key] = compressor.decompress(parts, scheme)["weight"]
            tensors |= {key.removesuffix("weight") + name: each for name, each in parts.items()}
        return tensors

    rewrite(folder, change)
    ignored = ["re:.*\\.gate$"] + ([] if "lm_head.weight" in meant else ["lm_head"])
    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=layout, quantization_status="compressed", ignore=ignored
    )
    rewrite(folder, quantization_config=config.model_dump(mode="json"))
    return meant


def to_block_fp8(folder, block):
    """Returns the values that the fp8 weights stand for."""
    meant = {}

    def change(tensors):
        for name in [name for name, each in tensors.items() if is_projection(name, each)]:
            rows, columns = tensors[name].shape
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales = 0.5 + torch.rand(-(-rows // block), -(-columns // block))
            meant[name] = tensors[name].float() * scales.kron(torch.ones(block, block))[:rows, :columns]
        return tensors

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [block, block]}
    rewrite(folder, change, quantization_config=settings)
    return meant


def to_mxfp4(folder):
    """Gives a gpt-oss checkpoint random experts. Returns the values that they stand for."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    meant = {}

    def change(tensors):
        for name in [name for name, each in tensors.items() if each.ndim == 3]:
            count, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            meant[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return tensors

    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    rewrite(folder, change, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": skipped})
    return meant


def nf4(**options):
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)


def torchao_int8(**options):
    from torchao.quantization import Int8WeightOnlyConfig

    return transformers.TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False, **options))


SIZES = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16}  # heads cut through blocks
MODELS = {
    "llama": partial(tiny, attention_bias=True, **SIZES),
    "phi3": partial(tiny, "phi3", **SIZES),
    "mixtral": partial(tiny, "mixtral", num_local_experts=4, **SIZES),
    "gpt_oss": partial(tiny, "gpt_oss", attention="eager", num_local_experts=4, num_experts_per_tok=2, **SIZES),
    "gpt2": partial(tiny, "gpt2", hidden_size=48),
    "deepseek_v3": partial(
        tiny,
        "deepseek_v3",
        **{"hidden_size": 96, "intermediate_size": 96, "moe_intermediate_size": 32, "num_key_value_heads": 6},
        **{"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
        **{"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 1},
    ),
}
WRITERS = {
    **{kind: partial(compress, kind=kind) for kind in COMPRESSED},
    "fp8": partial(to_block_fp8, block=32),
    "fp8, short blocks": partial(to_block_fp8, block=24),
    "mxfp4": to_mxfp4,
}
CONFIGS = {
    "nf4": nf4,
    "nf4, nested": partial(nf4, bnb_4bit_use_double_quant=True),
    "nf4 in floats": partial(nf4, bnb_4bit_quant_storage=torch.float32),
    "torchao": torchao_int8,
}


def write(folder, family, kind, **sizes):
    """Leaves the checkpoint in `packed`, and the floats that it stands for in `plain`."""
    torch.manual_seed(0)
    MODELS[family](**sizes).save_pretrained(folder / "floats")
    shutil.copytree(folder / "floats", folder / "plain")
    if kind in WRITERS:
        meant = WRITERS[kind](shutil.copytree(folder / "floats", folder / "packed"))
    else:
        model = AutoModelForCausalLM.from_pretrained(
            folder / "floats", quantization_config=CONFIGS[kind](), device_map="cpu"
        )
        model.save_pretrained(folder / "packed")
        meant = {name: floats_of(each, family) for name, each in model.named_parameters()}
    rewrite(folder / "plain", lambda tensors: tensors | {key: each.contiguous() for key, each in meant.items()})
    return folder / "packed"


def floats_of(weight, family):
    if not hasattr(weight, "quant_state"):
        return weight.dequantize().detach()
    from bitsandbytes.functional import dequantize_4bit

    floats = dequantize_4bit(weight.data, weight.quant_state)
    return floats.T if family == "gpt2" else floats
