"""Makes one of transformers' attention modules run on this rank's heads, and its KV cache hold only those."""

from __future__ import annotations

import copy
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from sharded import compat
from sharded.comm import Group
from sharded.fx.sizes import is_known_below
from sharded.layout import Split
from sharded.models import families
from sharded.models.heads import Heads
from sharded.nn import traced
from sharded.nn.local_gradients import for_own_use
from sharded.nn.splits import joined_from, own_buffer
from sharded.tensor.autograd import is_recording, mark_local
from sharded.tensor.sharded_tensor import ShardedTensor

_UNEVEN_GROUPS = "sharded_uneven_groups"


class OwnHeads:
    """Runs code while the module's attributes say that it has only one rank's heads."""

    def __init__(self, module: nn.Module, heads: Heads, width: int, rank: int) -> None:
        self._module = module
        self._count = heads.count
        self._queries = slice(*heads.queries[rank])
        keys_by_query = heads.keys_by_query(rank)
        queries, keys = len(keys_by_query), keys_by_query[-1] + 1
        counts = {"num_key_value_groups": (heads.group, queries // keys)}  # each is (of all heads, of this rank's)
        counts |= dict.fromkeys(families.HEAD_COUNTS, (heads.count, queries))
        counts |= dict.fromkeys(families.KV_HEAD_COUNTS, (heads.kv_count, keys))
        counts |= dict.fromkeys(families.WIDTHS_OF_ALL_HEADS, (width, width // heads.count * queries))
        state = vars(module)
        self._attributes = {name: own for name, (whole, own) in counts.items() if state.get(name) == whole}
        if "config" in state:
            config = Overridden(module.config, num_attention_heads=queries, num_key_value_heads=keys)
            if len(set(Counter(keys_by_query).values())) > 1:
                vars(config).update(_attn_implementation=_UNEVEN_GROUPS, uneven_groups=_UnevenGroups(keys_by_query))
            self._attributes["config"] = config  # type: ignore[assignment]
        # Such as attention sinks. They are small, and stay whole.
        self._per_head = [name for name, each in module.named_parameters(recurse=False) if each.shape == (heads.count,)]

    def own_alibi(self, alibi: Tensor) -> Tensor:
        return alibi.unflatten(0, (-1, self._count))[:, self._queries].flatten(0, 1)

    def run(self, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any], group: Group | None = None) -> Any:
        """A trial has no `group`."""
        state, parameters = self._module.__dict__, compat.parameter_table(self._module)
        settings = {name: state[name] for name in self._attributes}
        per_head = {name: parameters[name] for name in self._per_head}
        try:
            for name, own in self._attributes.items():  # torch 2.11 can't trace `update` on a module's dict
                state[name] = own
            for name, whole in per_head.items():
                parameters[name] = (for_own_use(whole, group) if group else whole)[self._queries]
            return forward(*args, **kwargs)
        finally:
            for name, setting in settings.items():
                state[name] = setting
            parameters.update(per_head)


def cache_of_own_heads(argument: Any, group: Group, heads: Split) -> Any:
    """Lets code that works on all heads use a cache that holds this rank's. Other arguments pass unchanged."""

    def update(cache: Any, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        cached = cache.update(own_heads(keys, group, heads), own_heads(values, group, heads), *args, **kwargs)
        if heads.length == 1 and (is_compiling() or not is_recording(cached)):  # every rank holds the one head
            return cached
        return tuple(all_heads(each, group, heads) for each in cached)

    return _with_update(argument, update)


def cache_of_local_tensors(argument: Any) -> Any:
    """For a local block under autograd. What a cache holds is local, even if the user has cropped or reordered it."""

    def update(cache: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        with compat.without_torch_functions():
            return tuple(map(mark_local, cache.update(*args, **kwargs)))

    return _with_update(argument, update)


def _with_update(argument: Any, update: Callable[..., Any]) -> Any:
    from transformers.cache_utils import Cache

    if not isinstance(argument, Cache):
        return argument
    if hasattr(argument, "self_attention_cache"):  # cross-attention never runs on local heads
        both = copy.copy(argument)
        both.self_attention_cache = _with_update(argument.self_attention_cache, update)
        return both
    return Overridden(argument, update=partial(update, argument))


def all_heads(local: Tensor, group: Group, heads: Split) -> Tensor:
    if is_compiling():
        return traced.joined(local, 1, heads, group, "attention")
    return joined_from(group, local, 1, heads, "attention")


def own_heads(tensor: Tensor, group: Group, heads: Split) -> Tensor:
    if is_compiling() and not isinstance(tensor, ShardedTensor):
        return traced.own_part(tensor, 1, heads, group)
    return own_buffer(group, tensor, 1, heads, "attention")


class Overridden:
    """An object with some of its attributes replaced."""

    def __init__(self, original: Any, **attributes: Any) -> None:
        self.original = original
        for name, value in attributes.items():  # torch 2.11 can't trace `update` on an object's dict
            setattr(self, name, value)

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
        self._keys_by_query, self._padded = _Heads(keys_by_query), _Heads(padded)

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple:
        state = vars(module)
        state["config"] = config = state["config"].original
        source = sys.modules[type(module).__module__]
        kernel = source.ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation, source.eager_attention_forward)
        # Copying the keys is cheap beside the attention of a prompt, but not beside that of a few new tokens.
        # A kernel that reads and writes a paged cache itself needs the keys as that cache holds them.
        is_paged = any(kwargs.get(name) is not None for name in families.PAGED_CACHE_ARGUMENTS)
        if not is_paged and not is_known_below(query.shape[2], 16):
            state["num_key_value_groups"] = 1
            key, value = self._keys_by_query.of(key), self._keys_by_query.of(value)
            return kernel(module, query, key, value, *args, **kwargs)
        state["num_key_value_groups"] = self._group
        output, weights = kernel(module, self._padded.of(query), key, value, *args, **kwargs)
        return output.narrow(2, *self._unpadded), None if weights is None else weights.narrow(1, *self._unpadded)


class _Heads:
    """Picks heads by their numbers."""

    def __init__(self, numbers: list[int]) -> None:
        self._numbers, self._index = numbers, torch.tensor(numbers, device="cpu")

    def of(self, tensor: Tensor) -> Tensor:
        if is_compiling():  # a CUDA graph can't copy the index from the host
            return torch.stack([tensor[:, number] for number in self._numbers], 1)
        if self._index.device != tensor.device:
            self._index = self._index.to(tensor.device)
        return tensor.index_select(1, self._index)


def _attend_unevenly(module: Any, *args: Any, **kwargs: Any) -> tuple:
    return module.config.uneven_groups.attend(module, *args, **kwargs)
