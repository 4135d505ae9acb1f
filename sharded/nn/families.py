"""Plans for known architectures."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn


class Style(NamedTuple):
    kind: str  # "column", "row", "vocab" or "norm"
    unit: int = 1
    local: bool = False  # see the linear layers
    head: bool = False  # a language-model head, which base models lack, and whose logits are gathered


class Family(NamedTuple):
    styles: dict[str, Style]
    attention: str = ""  # modules whose second result, if any, is attention weights for this rank's heads
    heads_per_unit: int = 1


def _llama(config: Any) -> Family:
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    group = config.num_attention_heads // config.num_key_value_heads
    styles = {
        "embed_tokens": Style("vocab"),
        "self_attn.q_proj": Style("column", head * group, local=True),
        "self_attn.[kv]_proj": Style("column", head, local=True),
        "self_attn.o_proj": Style("row", head * group, local=True),
        "mlp.gate_proj": Style("column", local=True),
        "mlp.up_proj": Style("column", local=True),
        "mlp.down_proj": Style("row", local=True),
        "*norm": Style("norm"),
        "lm_head": Style("column", head=True),
    }
    return Family(styles, "self_attn", group)


FAMILIES: dict[str, Callable[[Any], Family]] = {"llama": _llama, "mistral": _llama, "qwen2": _llama}


def family_for(config: Any) -> Family:
    model_type = getattr(config, "model_type", None)
    if model_type not in FAMILIES:
        raise ValueError(f"there is no built-in plan for {model_type or 'this'} models, only for {', '.join(FAMILIES)}")
    return FAMILIES[model_type](config)


def family_of(model: nn.Module) -> Family:
    family = family_for(getattr(model, "config", None))
    # Local tensors are safe only in code that is known not to mix heads or features.
    for name, module in model.named_modules():
        is_block = any(hasattr(module, layer) for layer in ("q_proj", "gate_proj"))
        if is_block and not type(module).forward.__module__.startswith("transformers."):
            raise ValueError(
                f"the built-in plan is for transformers' own layers, but {name} is a {type(module).__name__}"
            )
    return family
