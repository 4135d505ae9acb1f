"""Lets the blocks that passed their trial hand plain local tensors from their column layers to their row layer."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import lru_cache, partial
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sharded import compat, dynamo
from sharded.comm import Group
from sharded.models import families
from sharded.models.attention import OwnHeads, all_heads, cache_of_local_tensors, cache_of_own_heads
from sharded.models.heads import by_head
from sharded.models.planning.structure import Pairing
from sharded.models.planning.trial import Shown, draws_nothing
from sharded.models.trust import Helpers, is_trusted
from sharded.nn.blocks import Block, forward_of
from sharded.nn.layers import ParallelLayer
from sharded.nn.local_gradients import FollowsLocalTensors, for_own_use
from sharded.nn.siblings import Siblings
from sharded.tensor.autograd import is_recording
from sharded.tensor.sharded_tensor import ShardedTensor

_mode_of = attrgetter("training")


class LocalBlock(NamedTuple):
    pairing: Pairing
    shown: Shown
    holds_blocks: bool


def localize(model: nn.Module, blocks: list[LocalBlock], group: Group) -> None:
    helpers: dict[frozenset[type], Helpers] = {}
    # A block notes the code of the modules inside it, so the inner ones come first.
    for local in sorted(blocks, key=lambda each: -each.pairing.block.count(".")):
        module = model.get_submodule(local.pairing.block)
        if "forward" in vars(module):  # a module may have several names
            continue
        owner = model.get_submodule(local.pairing.owner)
        kinds = frozenset([type(module), type(owner)])
        if kinds not in helpers:
            helpers[kinds] = Helpers(kinds)
        vars(module)["forward"] = call = _AsInTrial(module, owner, local, group, helpers[kinds])
        if local.shown.way.heads and owner is not module:
            vars(owner)["forward"] = partial(call.run_inner_attention, forward_of(owner))
        vars(module)["forward"] = call.block = Block(module, is_trusted)
        for name in (*local.shown.way.columns, local.pairing.row):
            vars(model.get_submodule(name))["_block"] = call.block
        if local.shown.siblings:
            call.block.siblings = Siblings([module.get_submodule(name) for name in local.shown.siblings])
        if heads := local.shown.way.heads:
            call.block.head_sizes |= dict.fromkeys(owner.children(), local.shown.way.row.length // heads.count)


def pack_siblings(model: nn.Module) -> None:
    """For a model whose weights have just been made."""
    for module in model.modules():
        block = vars(module).get("forward")
        if isinstance(block, Block) and block.siblings:
            block.siblings.pack()


class _AsInTrial:
    """Stands in for a block's `forward`. A call unlike those of the trial passes ShardedTensors.

    Either way transformers' KV caches hold this rank's heads.
    """

    block: Block

    def __init__(self, module: nn.Module, owner: nn.Module, local: LocalBlock, group: Group, helpers: Helpers) -> None:
        self._module, self._forward, self._group = module, forward_of(module), group
        self._names = list(inspect.signature(module.forward).parameters)
        self._shown, self._needs_plain_inputs = local.shown, not local.holds_blocks
        self._own_heads: Any = None
        self._cached_heads = None
        self._attention: Any = owner if local.shown.way.heads else None
        self._helpers, self._pairing, self._modules = helpers, local.pairing, list(module.modules())
        self._tried_settings: list[tuple[str, Any]] = []  # the modes, probabilities and flags of the last trial
        self._draws_nothing = False
        if heads := local.shown.way.heads:
            self._own_heads = OwnHeads(owner, heads, local.shown.way.row.length, group.rank)
            self._queries = by_head(heads.queries)
            self._cached_heads = local.shown.cached_heads and by_head(getattr(heads, local.shown.cached_heads))
        others = (each for each in module.modules() if not isinstance(each, ParallelLayer))
        self._whole_parameters = [table for table in map(compat.parameter_table, others) if table]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (self.block.local and self._is_as_in_trial(args, kwargs)):
            return self._run_on_sharded_tensors(args, kwargs)
        if self._needs_plain_inputs and _any_is_sharded(chain(args, kwargs.values())):
            args, kwargs = tuple(map(_plain, args)), {key: _plain(arg) for key, arg in kwargs.items()}
        if not torch.is_grad_enabled() or torch.compiler.is_compiling() or not self._needs_gradients(args, kwargs):
            return self._run_locally(args, kwargs)
        return dynamo.eagerly(self._run_recorded, args, kwargs)

    def _run_on_sharded_tensors(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        self.block.local = False
        return self._forward(*map(self._adapted, args), **{key: self._adapted(arg) for key, arg in kwargs.items()})

    def _run_recorded(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Compiled code would hide which tensors are local, so it runs eagerly. Only flex attention needs it."""
        needs_compiler = self._implementation() == "flex_attention"
        if self._returns_weights(kwargs) or (needs_compiler and any(map(compat.is_compiled, self._modules[1:]))):
            return self._run_on_sharded_tensors(args, kwargs)
        if self._cached_heads:
            args, kwargs = (
                tuple(map(cache_of_local_tensors, args)),
                {key: cache_of_local_tensors(arg) for key, arg in kwargs.items()},
            )
        try:
            self.block.records = True
            stance = nullcontext() if needs_compiler else torch.compiler.set_stance("force_eager")
            with stance, FollowsLocalTensors(self._group):
                return self._run_locally(args, kwargs)
        finally:
            self.block.records = False

    def _returns_weights(self, kwargs: dict[str, Any]) -> bool:
        """Attention weights that a local block returns are a copy, which its own gradient would miss."""
        if self._attention is None:
            return False
        config = vars(self._attention).get("config")
        return bool(kwargs.get("output_attentions") or getattr(config, "output_attentions", False))

    def _needs_gradients(self, args: tuple, kwargs: dict[str, Any]) -> bool:
        return is_recording([*compat.tree_leaves((args, kwargs)), *self._module.parameters()])

    def _run_locally(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        if (name := self._shown.alibi) and kwargs.get(name) is not None:
            kwargs[name] = self._own_heads.own_alibi(for_own_use(kwargs[name], self._group))
        if self._own_heads is None:
            return self._forward(*args, **kwargs)
        output = self._own_heads.run(self._forward, args, kwargs, self._group)
        return self._with_all_heads(output, self._shown.outputs_by_head)

    def run_inner_attention(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Where the attention is a module inside the block, trusted hooks collect its weights there."""
        output = forward(*args, **kwargs)
        if not (self.block.local and isinstance(output, tuple)):
            return output
        return self._with_all_heads(
            output, [at for at, each in enumerate(output) if at and getattr(each, "ndim", 0) == 4]
        )

    def _with_all_heads(self, output: Any, positions: Iterable[int]) -> Any:
        """Attention weights cover this rank's heads alone, and must not pass for all of them."""
        for position in positions:
            if position < len(output) and type(output[position]) is Tensor:
                weights = all_heads(output[position], self._group, self._queries)
                output = *output[:position], weights, *output[position + 1 :]
        return output

    def _is_as_in_trial(self, args: tuple, kwargs: dict[str, Any]) -> bool:
        if not (self._has_known_code() and self._trains_as_in_trial()):
            return False
        tried, untried = self._shown.tried, self._shown.untried
        for name, value in chain(zip(self._names, args, strict=False), kwargs.items()):
            if name in untried:
                is_alibi = name == self._shown.alibi and name in kwargs and getattr(value, "ndim", 0) == 3
                if value is not untried[name] and not is_alibi:
                    return False
            elif isinstance(value, Tensor):
                if value.ndim > 2 and (name not in tried or _is_mask_for_each_head(name, value)):
                    return False
            elif type(value) is tuple:
                if _any_is_sharded(value):
                    return False
            elif name in families.CACHE_ARGUMENTS and self._cached_heads and _is_users_cache(value):
                return False
        return True

    @dynamo.constant_in_graphs
    def _has_known_code(self) -> bool:
        if not self._helpers.are_unchanged() or (self._attention is not None and not self._attends_privately()):
            return False
        tables = self._whole_parameters
        return not (tables and any(_any_is_sharded(table.values()) for table in tables))

    @dynamo.constant_in_graphs
    def _trains_as_in_trial(self) -> bool:
        """Dropout on local tensors would give each rank's heads the same mask. An adapter's gets no local tensor."""
        if not any(map(_mode_of, self._modules)):
            return True
        # A checkpoint inside the block would repeat its work later, when the block is no longer local.
        if any(each.training and vars(each).get("gradient_checkpointing") for each in self._modules):
            return False
        owners = [*self._modules, *(vars(each)["config"] for each in self._modules if "config" in vars(each))]
        settings = [item for each in owners for item in vars(each).items() if isinstance(item[1], bool | float)]
        if settings != self._tried_settings:
            self._draws_nothing = draws_nothing(self.block.as_it_was(), self._pairing)
            self._tried_settings = settings
        return self._draws_nothing

    def _implementation(self) -> str:
        config = None if self._attention is None else vars(self._attention).get("config")
        return getattr(config, "_attn_implementation", None) or "eager"

    def _attends_privately(self) -> bool:
        registered = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS.get(self._implementation())
        return registered is None or not _is_users_function(registered)

    def _adapted(self, argument: Any) -> Any:
        if not self._cached_heads or _is_users_cache(argument):
            return argument
        return cache_of_own_heads(argument, self._group, self._cached_heads)


def _is_users_cache(argument: Any) -> bool:
    """Its code may mix the heads, so it always holds ShardedTensors."""
    cache = getattr(argument, "self_attention_cache", argument)
    kinds: set[Any] = {
        type(cache),
        getattr(cache, "layer_class_to_replicate", None),
        *map(type, getattr(cache, "layers", ())),
    }
    return any(map(_has_users_update, kinds))


@dynamo.constant_in_graphs
def _has_users_update(kind: Any) -> bool:
    return hasattr(kind, "update") and _is_users_function(kind.update)


@lru_cache(maxsize=64)
def _is_users_function(function: Any) -> bool:
    return not is_trusted(inspect.unwrap(getattr(function, "func", function)))


def _is_mask_for_each_head(name: str, tensor: Tensor) -> bool:
    return name in families.MASK_ARGUMENTS and (tensor.ndim != 4 or tensor.shape[1] > 1)


def _any_is_sharded(values: Iterable[Any]) -> bool:
    for each in values:  # noqa: SIM110 (a generator would slow decoding, and Dynamo in torch 2.11 can't use `in` here)
        if type(each) is ShardedTensor:
            return True
    return False


def _plain(argument: Any) -> Any:
    return argument.full_tensor() if type(argument) is ShardedTensor else argument
