"""What the general rules for tiny configs can't know about single model types."""

from typing import Any

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
INDEXED = "indexed_attention"


def _layers(*kinds: str, field: str = "layer_types") -> dict[str, Any]:
    return {"num_hidden_layers": len(kinds), field: list(kinds)}


# Given to the tiny config, also where it is part of another. A dict for a sub-config holds that one's overrides.
OVERRIDES: dict[str, dict[str, Any]] = {
    # Hybrids whose default config has layers of one kind only, or gives their order in a way of its own.
    "bamba": {"attn_layer_indices": [1]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "granitemoehybrid": _layers(LINEAR, FULL),
    "lfm2": _layers("conv", FULL) | {"full_attn_idxs": [1]},
    "lfm2_moe": _layers("conv", FULL),
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    # Layers that share weights or a cache with earlier ones.
    "dory": _layers(SLIDING, FULL, SLIDING) | {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1},
    "gemma3n_text": _layers(SLIDING, FULL, SLIDING, FULL)
    | {"num_kv_shared_layers": 2, "intermediate_size": 88, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "hrm_text": {"num_hidden_layers": 1, "num_layers_per_stack": None, "L_cycles": 1},
    "kolibri1_1": _layers(SLIDING, INDEXED, INDEXED)
    | {"index_layers": [1], "kv_source_layers": [0, 1, 1], "mlp_only_layers": [0], "index_num_heads": 2},
    "zamba": _layers("hybrid", LINEAR, "hybrid", field="layers_block_type")
    | {"attention_hidden_size": None, "attention_head_dim": None},
    "zamba2": _layers("hybrid", LINEAR, "hybrid", field="layers_block_type"),
    # Sizes that are bound to others.
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
    },
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "zaya": {"num_experts_per_tok": 1},
    # Defaults that the model can't run with.
    "cohere_compass_text": {
        "rope_parameters": {FULL: {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "reformer": {"axial_pos_embds_dim": [24, 40], "axial_pos_shape": [16, 16], "hash_seed": 0},
    "xmod": {"default_language": "en_XX"},
    "youtu": {"pad_token_id": None},  # loading zeroes that token's embedding
}
