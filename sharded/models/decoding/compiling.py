"""Makes the decode step that transformers compiles for a static cache serve any length, rank and thread."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from sharded import compat, dynamo
from sharded.comm import Group
from sharded.comm.graphs import graphs_of
from sharded.models import families
from sharded.models.decoding.addresses import CacheAddresses

_LENGTHS = r".*\.max_cache_len$,.*\.cumulative_length_int$"


def compiled_step(group: Group, model: Any, get_compiled_call: Any, /, compile_config: Any) -> Callable[..., Any]:
    call, has_nccl = get_compiled_call(compile_config), group.connection.c10d.has_nccl
    addresses = vars(model).setdefault("_cache_addresses", CacheAddresses(group))
    is_first_step = True

    def step(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_first_step
        with ExitStack() as stack:
            if has_nccl or model.device.type == "cuda":
                stack.enter_context(graphs_of(group))
            if is_first_step and has_nccl:
                addresses.align(_cache_layers(kwargs))
            if is_first_step and getattr(compile_config, "dynamic", None) is None:
                stack.enter_context(_for_any_length(kwargs))
            is_first_step = False
            return call(*args, **kwargs)

    return step


def _for_any_length(inputs: dict[str, Any]) -> AbstractContextManager:
    """The cache grows with the longest prompt so far, and each rank would compile once more at the first growth."""
    _mark_lengths(inputs)
    config: Any = torch.compiler.config
    return config.patch(dynamic_sources=",".join(filter(None, [config.dynamic_sources, _LENGTHS])))


def _mark_lengths(inputs: dict[str, Any]) -> None:
    for name, value in inputs.items():
        if "mask" in name:
            for mask in compat.tree_leaves(value):
                if isinstance(mask, Tensor) and mask.ndim > 1:
                    dynamo.prefer_dynamic(mask, mask.ndim - 1)
        elif name == "encoder_outputs" and value:
            dynamo.prefer_dynamic(value[0], 1)
    for layer in _cache_layers(inputs):
        for states in getattr(layer, "keys", None), getattr(layer, "values", None):
            if isinstance(states, Tensor) and states.ndim == 4:
                dynamo.prefer_dynamic(states, 2)


def _cache_layers(inputs: dict[str, Any]) -> list[Any]:
    caches = [inputs[name] for name in families.CACHE_ARGUMENTS if name in inputs]
    parts = [getattr(each, "self_attention_cache", each) for each in caches]
    parts += [getattr(each, "cross_attention_cache", None) for each in caches]
    return [layer for part in parts for layer in getattr(part, "layers", ())]
