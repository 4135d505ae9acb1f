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

from sharded import compat, markers
from sharded.fx.sizes import is_known_below
from sharded.layout import Split
from sharded.models import families
from sharded.models.blocks.heads import Heads
from sharded.models.trust import own_class
from sharded.nn import local
from sharded.tensor.autograd import mark_local

_UNEVEN_GROUPS = "sharded_uneven_groups"


class OwnHeads:
    """Runs code while the module's attributes say that it has only one rank's heads."""

    def __init__(self, module: nn.Module, heads: Heads, width: int, rank: int) -> None:
        self._module = module
        self.count = heads.count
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
        return alibi.unflatten(0, (-1, self.count))[:, self._queries].flatten(0, 1)

    def run(self, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any], shared: Callable[..., Any]) -> Any:
        """A parameter with an element for each head goes through `shared`, which sees to its gradient."""
        state, parameters = self._module.__dict__, compat.parameter_table(self._module)
        settings = {name: state[name] for name in self._attributes}
        per_head = {name: parameters[name] for name in self._per_head}
        try:
            for name, own in self._attributes.items():  # torch 2.11 can't trace `update` on a module's dict
                state[name] = own
            for name, whole in per_head.items():
                parameters[name] = shared(whole)[self._queries]
            return forward(*args, **kwargs)
        finally:
            for name, setting in settings.items():
                state[name] = setting
            parameters.update(per_head)


def cache_of_own_heads(argument: Any, boundary: local.Boundary, heads: Split) -> Any:
    """Lets code that works on all heads use a cache that holds this rank's. Other arguments pass unchanged."""

    def update(cache: Any, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        cached = cache.update(boundary.part(keys, 1, heads), boundary.part(values, 1, heads), *args, **kwargs)
        is_recorded = local.may_be_recorded() and any(each.requires_grad for each in cached)
        if heads.length == 1 and not is_recorded:  # every rank holds the one head
            return cached
        return tuple(boundary.joined(each, 1, heads) for each in cached)

    return _with_update(argument, update)


def cache_of_local_tensors(argument: Any) -> Any:
    """For a local block under autograd. What a cache holds is local, even if the user has cropped or reordered it."""

    def update(cache: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        if not torch.compiler.is_dynamo_compiling():
            with _unfollowed():
                return tuple(map(mark_local, cache.update(*args, **kwargs)))
        markers.set_context("cache", _unfollowed)
        cached = cache.update(*args, **kwargs)
        markers.set_context("cache")
        return tuple([local.kept(each) for each in cached])

    return _with_update(argument, update)


def _unfollowed() -> Any:
    return compat.without_torch_functions()


def _with_update(argument: Any, update: Callable[..., Any]) -> Any:
    from transformers.cache_utils import Cache

    if not isinstance(argument, Cache):
        return argument
    if hasattr(argument, "self_attention_cache"):  # cross-attention never runs on local heads
        both = copy.copy(argument)
        both.self_attention_cache = _with_update(argument.self_attention_cache, update)
        return both
    return Overridden(argument, update=partial(update, argument))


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
        counts = Counter(keys_by_query)
        self._group, self._count = max(counts.values()), len(keys_by_query)
        # Only the first and last groups can be short, so padding them lies at the ends.
        self._before, self._after = self._group - counts[0], self._group - counts[len(counts) - 1]

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple:
        state = vars(module)
        state["config"] = config = state["config"].original
        source = sys.modules[own_class(module).__module__]
        kernel = source.ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation, source.eager_attention_forward)
        # Copying the keys is cheap beside the attention of a prompt, but not beside that of a few new tokens.
        # A kernel that reads and writes a paged cache itself needs the keys as that cache holds them.
        is_paged = any(kwargs.get(name) is not None for name in families.PAGED_CACHE_ARGUMENTS)
        if not is_paged and not is_known_below(query.shape[2], 16):
            state["num_key_value_groups"] = 1
            key, value = (self._unpadded(each.repeat_interleave(self._group, 1), 1) for each in (key, value))
            return kernel(module, query, key, value, *args, **kwargs)
        state["num_key_value_groups"] = self._group
        padded = torch.cat([query[:, :1]] * self._before + [query] + [query[:, -1:]] * self._after, 1)
        output, weights = kernel(module, padded, key, value, *args, **kwargs)
        return self._unpadded(output, 2), None if weights is None else self._unpadded(weights, 1)

    def _unpadded(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.narrow(dim, self._before, self._count)


def _attend_unevenly(module: Any, *args: Any, **kwargs: Any) -> tuple:
    return module.config.uneven_groups.attend(module, *args, **kwargs)
