"""What transformers' models call things. The names guide the choice of a split, and never decide a result."""

import re

from torch import nn

# GPT-2's linear layer, whose weight is [in, out]. It is known by name, since transformers is slow to import.
CONV1D = ("transformers.pytorch_utils", "Conv1D")

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d)

# Attributes of an attention module.
HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "num_attn_heads", "attention_heads", "heads")
KV_HEAD_COUNTS = ("num_key_value_heads", "num_kv_heads", "kv_heads")
ROTARY_SIZES = ("qk_rope_head_dim", "rotary_ndims", "rotary_dim", "head_dim", "head_size")
WIDTHS_OF_ALL_HEADS = ("split_size", "all_head_size", "inner_dim", "embed_dim", "hidden_size", "dim")

# The whole name of a row layer, in lower case, for code whose data can't be followed.
OUTPUT = re.compile(r"(?!.*gate)(.*_)?(w?o|out|output|dense|projection|post|down)(_.*)?|proj|c_proj|(w|fc|linear)_?2")

# Names of classes.
ATTENTION = re.compile(r"Attention|Attn")
ROUTER = re.compile(r"Router|TopKGating")
# Their code mixes the heads, so ranks that cached only their own would gather the cache at each step.
ATTENTION_ON_WHOLE_TENSORS = re.compile(r"Lightning|Deformable|Rwkv|DiffLlama|Doge")

# Attention that uses one of these has to get whole tensors. `bmm` needs the heads folded into the batch.
OPS_ON_WHOLE_TENSORS = frozenset(["bmm", "as_strided", "unfold", "grid_sample", "view_as_complex", "unsqueeze_"])

# Names of modules.
CROSS_ATTENTION = re.compile(r"cross_?att|encoder_attn|EncDecAttention")

# Parameters of a block's `forward`.
CACHE_ARGUMENTS = ("cache", "past_key_values", "past_key_value", "layer_past")
MASK_ARGUMENTS = ("attention_mask", "mask")
ALIBI_ARGUMENTS = ("alibi", "position_bias")  # [heads, 1, keys], or that for each sequence end to end
RESIDUAL_ARGUMENTS = ("residual", "input_tensor")

# Keywords of an attention function.
PAGED_CACHE_ARGUMENTS = ("cache", "block_table")

# A state-space layer has this parameter.
DECAY_RATES = "A_log"

# In a layer that has this norm, the result of each norm named "post_..." is only added to the residual stream.
SANDWICH_NORM = "pre_feedforward_layernorm"


def first_count(owner: object, names: tuple[str, ...]) -> int | None:
    """The first of these attributes that is a positive integer."""
    values = (getattr(owner, name, None) for name in names)
    return next((value for value in values if type(value) is int and value > 0), None)
