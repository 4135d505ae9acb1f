"""Plans for known architectures."""

from typing import Any, NamedTuple

# GPT-2's linear layer, whose weight is [in, out]. It is known by name, since transformers is slow to import.
CONV1D = ("transformers.pytorch_utils", "Conv1D")


class Style(NamedTuple):
    kind: str  # "column", "row", "vocab" or "norm"; or "kept" for a module that stays, with its parameters split
    parts: tuple[str, ...] = ("even",)  # what the split dim is made of: even shares, or attributes of `Heads`
    gather: bool = True  # false for a norm whose result is only added to the residual stream
    head: bool = False  # part of a language-model head, which base models lack, and whose logits are gathered


class Family(NamedTuple):
    styles: dict[str, Style]
    blocks: tuple[str, ...] = ()  # modules that mix no heads or features between their column and row layers
    attention: str = ""  # modules that fill the KV cache, and whose second result is their attention weights


COLUMN, ROW, VOCAB, NORM = Style("column"), Style("row"), Style("vocab"), Style("norm")
QUERY = Style("column", ("queries",))
KEY_OR_VALUE = Style("column", ("keys",))
ATTENTION_OUT = Style("row", ("owned",))
FUSED_QKV = Style("column", ("queries", "keys", "keys"))
FUSED_GATE_UP = Style("column", ("even", "even"))
HEAD = Style("column", head=True)

_DECODER = {"embed_tokens": VOCAB, "o_proj": ATTENTION_OUT, "down_proj": ROW, "lm_head": HEAD}
_UNFUSED = {"q_proj": QUERY, "[kv]_proj": KEY_OR_VALUE, "gate_proj": COLUMN, "up_proj": COLUMN}

_LLAMA = Family(_DECODER | _UNFUSED | {"*norm": NORM}, ("self_attn", "mlp"), "self_attn")
_PHI3 = _LLAMA._replace(styles=_DECODER | {"qkv_proj": FUSED_QKV, "gate_up_proj": FUSED_GATE_UP, "*norm": NORM})
_GEMMA2 = _LLAMA._replace(
    styles={
        **_DECODER,
        **_UNFUSED,
        "embed_tokens": Style("kept"),  # it scales its result
        **dict.fromkeys(["input_layernorm", "pre_feedforward_layernorm", "norm"], NORM),
        "post_*_layernorm": Style("norm", gather=False),
    }
)
_GPT2 = Family(
    {
        "wte": VOCAB,
        "attn.c_attn": FUSED_QKV,
        "attn.c_proj": ATTENTION_OUT,
        "mlp.c_fc": COLUMN,
        "mlp.c_proj": ROW,
        "ln_*": NORM,
        "lm_head": HEAD,
    },
    ("attn", "mlp"),
    "attn",
)
_BERT = Family(
    {
        "word_embeddings": VOCAB,
        "attention.self.query": QUERY,
        "attention.self.key": KEY_OR_VALUE,
        "attention.self.value": KEY_OR_VALUE,
        "attention.output.dense": ATTENTION_OUT,
        "intermediate.dense": COLUMN,
        "layer.*[0-9].output.dense": ROW,
        "LayerNorm": NORM,
        "predictions": Style("kept", head=True),  # it also holds the decoder's bias
        "predictions.decoder": HEAD,
    },
    ("attention", "layer.*[0-9]"),
    "attention.self",
)

FAMILIES = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], _LLAMA),
    **{"gemma2": _GEMMA2, "phi3": _PHI3, "gpt2": _GPT2, "bert": _BERT},
}


def family_for(config: Any) -> Family:
    model_type = getattr(config, "model_type", None)
    if model_type not in FAMILIES:
        known = ", ".join(FAMILIES)
        if not model_type:
            raise ValueError(f"there is no built-in plan for this model, only for {known}; pass a plan")
        raise ValueError(f"there is no built-in plan for {model_type} models, only for {known}")
    return FAMILIES[model_type]
