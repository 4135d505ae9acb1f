"""Shrinks any transformers model type's default config, by rules on the names of its fields."""

import copy
import dataclasses
import inspect
import math
import re
from typing import Any

import transformers
from transformers import PreTrainedConfig

from tools.tiny.overrides import OVERRIDES

VOCABULARY, HIDDEN, INTERMEDIATE, HEADS, EXPERTS = 101, 64, 88, 4, 5
HEAD_DIM, ROTARY_DIM = HIDDEN // HEADS, 8
PATCH, PATCHES_ACROSS = 4, 4
IMAGE = PATCH * PATCHES_ACROSS
# Ids from here up are for special tokens, such as an image's placeholder. Text stays below.
FIRST_SPECIAL_TOKEN = 80

LAYER_COUNT = r"(\w+_)?(num|n)_(\w+_)?(layers?|blocks)|(\w*coder_)?layers|depth|num_layers_per_stack"
LAYER_INDICES = r"\w+_(indices|indexes|idxs|ids)|(cross_attention|moe|mlp_only|index)_layers"
# The first pattern that matches a field's whole name gives its value. No width is a multiple of 3, and each is a
# multiple of 16 bytes, which grouped_mm needs.
SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?|encoder_hash_byte_group_vocab|ngram_vocab_size_base": VOCABULARY,
    # Experts
    r"(moe_)?num_(local_)?experts|n_routed_experts": EXPERTS,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|zero_expert_num": 2,
    r"n_group|topk_group|num_expert_group": 1,
    r"first_k_dense_replace|num_dense_layers|n_shared_experts": 1,
    r"(attn|expert)_layer_period": 2,
    r"(attn|expert)_layer_offset": 1,
    r"(moe_)?shared?_(experts?_)?intermediate_size": 56,
    r"moe_intermediate_size|expert_(ffn_hidden|intermediate)_size": 40,
    # State-space layers, whose inner width is twice the hidden size, and linear attention
    r"mamba_(n|num)_heads": 8,
    r"mamba_(d_head|head_?dim)": 16,
    r"mamba_d_ssm": 2 * HIDDEN,
    r"mamba_d_state|(ssm_)?state_size|mamba_dt_rank|time_step_rank|(mamba_)?chunk_size": 8,
    r"(mamba_)?n_groups|n_mamba_heads|linear_num_key_heads": 2,
    r"linear_num_value_heads": HEADS,
    # Attention that picks its keys, of which it must leave some out
    r"indexer_kv_heads": 1,
    r"index_topk|indexer_budget|index_pool_size": 8,
    r"indexer_compress_ratio|index_(compression|kpool|block_size|topk_blocks|num_(local|sink)_tokens)": 2,
    # Attention
    r"(\w+_)?(key_value|kv)_heads|num_query_groups|o_groups": 2,
    r"(\w+_)?(n_head|heads)": HEADS,
    r"qk_rope_head_dim|rotary_dim": ROTARY_DIM,
    r"qk_head_dim": HEAD_DIM + ROTARY_DIM,
    r"(\w+_)?head_(dim|size)|d_kv|d_head|dim_head|kv_channels|query_pre_attn_scalar": HEAD_DIM,
    r"q_lora_rank": 40,
    r"(\w+_)?(low)?rank|hidden_size_per_layer_input|router_hidden_size": 32,
    r"sliding_window(_size)?|attention_(window|chunk)_size|local_attention": 8,
    r"(original_)?max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length": 256,
    # Widths
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim)(_mlp)?": INTERMEDIATE,
    r"d_ff|dff|dim_ff|[dn]_inner|feed_forward_size|share_expert_dim": INTERMEDIATE,
    r"(\w+_)?(hidden_(size|dim)|embed_dim|embedding_(size|dim))(_global)?|d_model|n_embd|emb_dim|dim": HIDDEN,
    r"lru_width|word_embed_proj_dim|(vision|projector)_(in|out)put_dim|projection_dim|output_dim": HIDDEN,
    r"adapter_(in_dim|out_dim|input_size)|(projection|pooler_output|intra_bottleneck)_size|d_latents": HIDDEN,
    r"output_proj_dims": HIDDEN,
    # Images and sound
    r"hidden_sizes|embed_dims|(output|base|conv|subsampling_conv)_channels|conv_dim|codebook_(size|dim)": 32,
    r"num_embeddings|latent_channels|downsample_channels|post_conv_\w+_channels|upsample_groups": 32,
    r"depths|block_sizes|pooling_kernel_size|num_filters|num_self_attends_per_block": 2,
    r"num_query_tokens|latent_query_num|mm_tokens_per_image": 4,
    r"num_conv_pos_embeddings|num_position_embeddings|num_patches|num_image_tokens": PATCHES_ACROSS**2,
    r"max_(source_positions|image_size|img_size)|position_embedding_size|mm_posemb_size": 64,
    r"vision_feature_layers?": -1,
}
# These fields are set even where their default is None.
ALWAYS_SET = (
    r"vocab_size|num_key_value_heads|head_dim|indexer_\w+|num_(local_)?experts|n_(routed|shared)_experts|num_experts_per_tok"
    r"|top_k_experts|moe_intermediate_size"
)


def tiny_config(model_type: str, **overrides: Any) -> PreTrainedConfig:
    return _shrunk(transformers.AutoConfig.for_model(model_type), {}, overrides)


def _shrunk(config: PreTrainedConfig, token_ids: dict[str, int], overrides: dict[str, Any]) -> PreTrainedConfig:
    """`token_ids` holds the special tokens so far, on which a config and its sub-configs must agree."""
    overrides = OVERRIDES.get(config.model_type, {}) | overrides
    stored_as = {name: config.attribute_map.get(name, name) for name in _field_names(config)}
    old = {name: vars(config)[stored] for name, stored in stored_as.items() if stored in vars(config)}
    if old.get("vision_config", "") is None:
        old["vision_config"] = config.sub_configs["vision_config"]()
    new = _sizes(old)
    for name, value in old.items():
        if isinstance(value, PreTrainedConfig):
            new[name] = _shrunk(value, token_ids, overrides.pop(name, {}))
        elif re.search(r"_token_(id|index)$", name):
            new[name] = _token_id(name, value, token_ids)
    layer_fields, kept_layers = _fewer_layers(old)
    new |= layer_fields
    if differences := config.to_dict().get("per_layer_config"):
        differences = {int(layer): fields for layer, fields in differences.items()}
        new["per_layer_config"] = {at: _sizes(differences.get(layer, {})) for at, layer in enumerate(kept_layers)}
    for name, value in overrides.items():
        new[name] = new[name] | value if isinstance(new.get(name), dict) else value
    return type(config)(**copy.deepcopy(new))


def _field_names(config: PreTrainedConfig) -> list[str]:
    if dataclasses.is_dataclass(config):
        return [field.name for field in dataclasses.fields(config)]
    return list(inspect.signature(type(config)).parameters)  # as in transformers 5.0


def _sizes(fields: dict[str, Any]) -> dict[str, Any]:
    sizes = {name: _size(name, value) for name, value in fields.items()}
    if "kv_lora_rank" in sizes:  # latent attention has no groups of heads, and its keys have two parts
        sizes["num_key_value_heads"] = HEADS
        if (fields.get("head_dim") or 0) > fields.get("qk_nope_head_dim", math.inf):
            sizes["head_dim"] = HEAD_DIM + ROTARY_DIM
    if "depths" in sizes and type(sizes.get("embed_dim")) is int:  # each stage doubles the width
        sizes["embed_dim"] = 16
    elif type(fields.get("patch_size")) is int and fields["patch_size"] > PATCH:
        sizes["patch_size"] = PATCH
        if "image_size" in fields:
            sizes["image_size"] = [IMAGE, IMAGE] if isinstance(fields["image_size"], list) else IMAGE
    if "image_grid_pinpoints" in fields:
        sizes["image_grid_pinpoints"] = [[IMAGE, IMAGE]]
    return sizes


def _size(name: str, value: Any) -> Any:
    size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
    if size is None:
        return value
    if isinstance(value, list | tuple):
        return [_size(name, each) for each in value]
    is_a_size = type(value) is int and value > 0
    return size if is_a_size or (value is None and re.fullmatch(ALWAYS_SET, name)) else value


def _token_id(name: str, value: Any, token_ids: dict[str, int]) -> int | None:
    token = name.rpartition("_token_")[0]
    if token in (usual := {"pad": 0, "bos": 1, "decoder_start": 1, "eos": 2, "forced_eos": None}):
        return usual[token]
    return token_ids.setdefault(token, FIRST_SPECIAL_TOKEN + len(token_ids))


def _fewer_layers(fields: dict[str, Any]) -> tuple[dict[str, Any], list[int]]:
    """Picks a few layers among which each kind still occurs. Returns the fields that this changes, and the layers."""
    counts = {name: value for name, value in fields.items() if re.fullmatch(LAYER_COUNT, name) and type(value) is int}
    counts = {name: count for name, count in counts.items() if not re.search("dense|shared|mtp|nextn", name)}
    lists = {name: value for name, value in fields.items() if isinstance(value, list | tuple)}
    changes: dict[str, Any] = {name: min(count, 2) for name, count in counts.items()}
    if not counts:
        return changes, []
    main = max(counts, key=lambda name: (name == "num_hidden_layers", counts[name]))
    layers = range(counts[main])
    indices = {
        name: value for name, value in lists.items() if re.fullmatch(LAYER_INDICES, name) and "token" not in name
    }
    per_layer = {name: value for name, value in lists.items() if len(value) == len(layers) and name not in indices}
    traits = [*per_layer.values(), *([layer in chosen for layer in layers] for chosen in indices.values())]
    kept = {trait.index(value) for trait in traits for value in trait}
    kept = sorted(kept if len(kept) > 1 else layers[:2])
    changes[main] = len(kept)
    changes |= {name: [_size(name, value[layer]) for layer in kept] for name, value in per_layer.items()}
    changes |= {name: [at for at, layer in enumerate(kept) if layer in chosen] for name, chosen in indices.items()}
    return changes, kept
