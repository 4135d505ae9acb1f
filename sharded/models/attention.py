"""Runs one of transformers' attention modules on this rank's heads."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from sharded.comm import Group
from sharded.layout import Split
from sharded.models.heads import Heads
from sharded.nn.blocks import Block, forward_of
from sharded.nn.splits import joined_from, own_part, split_of_parts
from sharded.tensor.autograd import forward_only

_UNEVEN_GROUPS = "sharded_uneven_groups"


class LocalAttention:
    """Stands in for the module's `forward`. The KV cache holds this rank's heads, whether the block is local or not."""

    block: Block

    def __init__(self, module: Any, heads: Heads, group: Group) -> None:
        self._module, self._forward = module, forward_of(module)
        self._group = group
        self._queries, self._keys = split_of_parts([heads.queries]), split_of_parts([heads.keys])
        keys_by_query = heads.keys_by_query(group.rank)
        queries, keys = len(keys_by_query), keys_by_query[-1] + 1
        config = _Overridden(module.config, num_attention_heads=queries)
        if len(set(Counter(keys_by_query).values())) > 1:
            vars(config).update(_attn_implementation=_UNEVEN_GROUPS, uneven_groups=_UnevenGroups(keys_by_query))
        counts = {"num_key_value_heads": keys, "num_key_value_groups": queries // keys}
        counts |= {"split_size": queries * heads.size}
        self._attributes = {"config": config} | {name: count for name, count in counts.items() if hasattr(module, name)}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mask = kwargs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[1] > 1:  # it has all heads, so they must too
            self.block.local = False
        if not self.block.local:
            return self._forward(*map(self._adapted, args), **{key: self._adapted(arg) for key, arg in kwargs.items()})
        state = vars(self._module)
        original = {name: state[name] for name in self._attributes}
        state.update(self._attributes)
        try:
            output = self._forward(*args, **kwargs)
        finally:
            state.update(original)
        # The weights cover this rank's heads alone, and must not pass for all of them.
        if output[1] is None:
            return output
        return output[0], _all_heads(output[1], self._group, self._queries), *output[2:]

    def _adapted(self, argument: Any) -> Any:
        from transformers import Cache

        if not isinstance(argument, Cache):
            return argument
        cache = getattr(argument, "self_attention_cache", argument)

        def update(keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
            own = [_own_heads(each, self._group, self._keys) for each in (keys, values)]
            return tuple(_all_heads(each, self._group, self._keys) for each in cache.update(*own, *args, **kwargs))

        return _Overridden(cache, update=update)


@forward_only
def _all_heads(local: Tensor, group: Group, heads: Split) -> Tensor:
    return joined_from(group, local.detach(), 1, heads, "attention")


@forward_only
def _own_heads(tensor: Tensor, group: Group, heads: Split) -> Tensor:
    return own_part(group, tensor, 1, heads, "attention").detach()


class _Overridden:
    """An object with some of its attributes replaced."""

    def __init__(self, original: Any, **attributes: Any) -> None:
        vars(self).update(attributes, original=original)

    def __getattr__(self, name: str) -> Any:
        if name == "original" or name.startswith("__"):  # a copy is still empty when `copy` looks for its methods
            raise AttributeError(name)
        return getattr(self.original, name)


class _UnevenGroups:
    """Attention kernels need as many queries for each KV head, but a rank may hold 3 for one and 2 for the next.

    They are evened out after the cache, which so holds each KV head once.
    """

    def __init__(self, keys_by_query: list[int]) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(_UNEVEN_GROUPS, _attend_unevenly)
        counts, last = Counter(keys_by_query), len(keys_by_query) - 1
        self._group = max(counts.values())
        # Only the first and last groups can be short, so the padding lies at the ends.
        before = self._group - counts[0]
        padded = [min(max(slot - before, 0), last) for slot in range(self._group * len(counts))]
        self._unpadded = before, last + 1
        self._indices = [torch.tensor(each, device="cpu") for each in (keys_by_query, padded)]

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple:
        if self._indices[0].device != query.device:
            self._indices = [each.to(query.device) for each in self._indices]
        keys_by_query, padded = self._indices
        state = vars(module)
        state["config"] = config = state["config"].original
        source = sys.modules[type(module).__module__]
        kernel = source.ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation, source.eager_attention_forward)
        # Copying the keys is cheap beside the attention of a prompt, but not beside that of a few new tokens.
        if query.shape[2] >= 16:
            state["num_key_value_groups"] = 1
            key, value = key.index_select(1, keys_by_query), value.index_select(1, keys_by_query)
            return kernel(module, query, key, value, *args, **kwargs)
        state["num_key_value_groups"] = self._group
        output, weights = kernel(module, query.index_select(1, padded), key, value, *args, **kwargs)
        return output.narrow(2, *self._unpadded), None if weights is None else weights.narrow(1, *self._unpadded)


def _attend_unevenly(module: Any, *args: Any, **kwargs: Any) -> tuple:
    return module.config.uneven_groups.attend(module, *args, **kwargs)
