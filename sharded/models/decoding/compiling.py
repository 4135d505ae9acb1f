"""Makes the decode step that transformers compiles for a static cache serve caches of any length."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sharded import compat, dynamo
from sharded.models import families

_LENGTHS = r".*\.max_cache_len$,.*\.cumulative_length_int$"


def compiled_for_any_length(get_compiled_call: Callable[[Any], Any], compile_config: Any) -> Callable[..., Any]:
    """The cache grows with the longest prompt so far, and each rank would compile once more at the first growth."""
    call = get_compiled_call(compile_config)
    if getattr(compile_config, "dynamic", None) is not None:
        return call
    is_first_step = True

    def step(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_first_step
        if not is_first_step:
            return call(*args, **kwargs)
        is_first_step = False
        _mark_lengths(kwargs)
        config: Any = torch.compiler.config
        with config.patch(dynamic_sources=",".join(filter(None, [config.dynamic_sources, _LENGTHS]))):
            return call(*args, **kwargs)

    return step


def _mark_lengths(inputs: dict[str, Any]) -> None:
    for name, value in inputs.items():
        if "mask" in name:
            for mask in compat.tree_leaves(value):
                if isinstance(mask, Tensor) and mask.ndim > 1:
                    dynamo.prefer_dynamic(mask, mask.ndim - 1)
        elif name in families.CACHE_ARGUMENTS:
            _mark_cache(getattr(value, "self_attention_cache", value))
            _mark_cache(getattr(value, "cross_attention_cache", None))
        elif name == "encoder_outputs" and value:
            dynamo.prefer_dynamic(value[0], 1)


def _mark_cache(cache: Any) -> None:
    for layer in getattr(cache, "layers", ()):
        for states in getattr(layer, "keys", None), getattr(layer, "values", None):
            if isinstance(states, Tensor) and states.ndim == 4:
                dynamo.prefer_dynamic(states, 2)
