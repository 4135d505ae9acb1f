"""What the general rules for tiny configs can't know about single model types."""

from typing import Any

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
INDEXED = "indexed_attention"


def _layers(*kinds: str, field: str = "layer_types") -> dict[str, Any]:
    return {"num_hidden_layers": len(kinds), field: list(kinds)}


def _rope_sections(*sections: int) -> dict[str, Any]:
    """How a head's rotary frequencies are shared among time, height and width."""
    return {"rope_parameters": {"mrope_section": list(sections)}}


# Given to the tiny config, also where it is part of another. A dict is merged into the field or the sub-config.
OVERRIDES: dict[str, dict[str, Any]] = {
    # The default config lacks a kind of layer, or gives the layers' order in a way of its own.
    "bamba": {"attn_layer_indices": [1]},
    "gemma4_text": {"enable_moe_block": True},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "granitemoehybrid": _layers(LINEAR, FULL),
    "lfm2": _layers("conv", FULL) | {"full_attn_idxs": [1]},
    "lfm2_moe": _layers("conv", FULL),
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    # Transformers 5.0 forgets this field.
    "jetmoe": {"pad_token_id": 0},
    # Layers share weights or a cache with earlier ones.
    "dory": _layers(SLIDING, FULL, SLIDING)
    | {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1}
    | {"initializer_range": 1.0},  # it divides its learned scales by this
    "gemma3n_text": _layers(SLIDING, FULL, SLIDING, FULL)
    | {"num_kv_shared_layers": 2, "intermediate_size": 88, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "hrm_text": {"num_hidden_layers": 1, "num_layers_per_stack": None, "L_cycles": 1},
    "kolibri1_1": _layers(SLIDING, INDEXED, INDEXED)
    | {"index_layers": [1], "kv_source_layers": [0, 1, 1], "mlp_only_layers": [0], "index_num_heads": 2},
    "zamba": _layers("hybrid", LINEAR, "hybrid", field="layers_block_type")
    | {"attention_hidden_size": None, "attention_head_dim": None},
    "zamba2": _layers("hybrid", LINEAR, "hybrid", field="layers_block_type"),
    # A size is bound to others.
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "bit": {"num_groups": 2},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
    },
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320, "image_size": 64},
    "esmc": {"num_key_value_heads": 4},
    "levit": {"patch_size": 16, "image_size": 224},
    "llama4_vision_model": {"intermediate_size": 256},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mistral4": {"rope_parameters": {"partial_rotary_factor": 1 / 3}},
    "mllama_vision_model": {"vision_output_dim": 128},
    "moonshine": {"encoder_num_key_value_heads": 4, "decoder_num_key_value_heads": 4},
    "muse_glimmer": {"out_hidden_size": 256},
    "muse_spark": {"out_hidden_size": 256},
    "textnet": {"stem_out_channels": 32, "image_size": [64, 64]},
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "zaya": {"num_experts_per_tok": 1},
    # The default sections fit only a full-size head.
    "cosmos3_edge_text": _rope_sections(2, 3, 3),
    "ernie4_5_vl_moe_text": _rope_sections(3, 3, 2),
    "glm4v_moe_text": _rope_sections(2, 1, 1),
    "glm4v_text": _rope_sections(2, 3, 3),
    "glm_ocr_text": _rope_sections(2, 3, 3),
    "hunyuan_vl_text": _rope_sections(2, 2, 2, 2),
    "hy_v4_vl_text": _rope_sections(2, 1, 1),
    "paddleocr_vl_text": _rope_sections(2, 3, 3),
    "qwen2_5_omni_text": _rope_sections(2, 3, 3),
    "qwen2_5_vl_text": _rope_sections(2, 3, 3),
    "qwen2_vl_text": _rope_sections(2, 3, 3),
    # The model can't run with its defaults.
    "cohere_compass_text": {
        "rope_parameters": {FULL: {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 99},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 99},
    "reformer": {"axial_pos_embds_dim": [24, 40], "axial_pos_shape": [16, 16], "hash_seed": 0},
    "step3p5": {"sliding_window": 8},
    "t5": {"decoder_start_token_id": 1},
    "xmod": {"default_language": "en_XX"},
    # Loading zeroes the padding token's embedding.
    "funnel": {"pad_token_id": None},
    "youtu": {"pad_token_id": None},
}
