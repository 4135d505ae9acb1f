"""Plans for known architectures."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from sharded import compat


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
    blocks = [module for module in model.modules() if hasattr(module, "q_proj") or hasattr(module, "gate_proj")]
    inner = [module for block in blocks for module in block.modules() if module is not block]
    if all(map(_is_stock, blocks + inner)) and not any(map(compat.has_forward_hooks, inner)):
        return family
    # Code of the user's own might mix heads or features, so it gets ShardedTensors.
    return Family({pattern: style._replace(local=False) for pattern, style in family.styles.items()})


def _is_stock(module: nn.Module) -> bool:
    known = ("transformers.", "torch.nn.modules.linear", "torch.nn.modules.dropout")
    return "forward" not in vars(module) and (type(module) is nn.SiLU or type(module).__module__.startswith(known))
