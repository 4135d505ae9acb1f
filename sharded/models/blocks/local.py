"""Lets a block that passed its trial hand plain local tensors from its column layers to its row layer.

That saves dispatching, and lets ranks repeat a KV head. It is right only while the block is as it was in the trial, and
no other code can see those tensors. So each call looks, and otherwise passes ShardedTensors. Either way, transformers'
KV caches hold this rank's heads.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from sharded import compat, dynamo
from sharded.comm import Group
from sharded.models import families
from sharded.models.blocks import widening
from sharded.models.blocks.attention import OwnHeads, cache_of_local_tensors, cache_of_own_heads
from sharded.models.blocks.gradients import FollowsLocalTensors, follow_in_graph, stop_following_in_graph
from sharded.models.blocks.heads import by_head
from sharded.models.blocks.watch import BlockWatch, is_users_cache
from sharded.models.planning.trial import TriedBlock
from sharded.nn import local
from sharded.nn.forwards import Forward
from sharded.tensor.autograd import is_recording
from sharded.tensor.sharded_tensor import ShardedTensor


def localize(model: nn.Module, blocks: list[TriedBlock], group: Group) -> None:
    # A block notes the code of the modules inside it, so the inner ones come first.
    for tried in sorted(blocks, key=lambda each: -each.pairing.block.count(".")):
        if "forward" not in vars(model.get_submodule(tried.pairing.block)):  # a module may have several names
            LocalBlock(model, tried, group)


class LocalBlock(Forward):
    def __init__(self, model: nn.Module, tried: TriedBlock, group: Group) -> None:
        pairing, findings, split = tried.pairing, tried.findings, tried.findings.split
        module, owner = model.get_submodule(pairing.block), model.get_submodule(pairing.owner)
        self._names = list(inspect.signature(module.forward).parameters)
        super().__init__(module)
        self._findings, self._needs_plain_inputs = findings, not tried.holds_blocks
        self.is_local = False  # true only while its own code runs in a local call
        self.last_input: Tensor | None = None  # of a column layer. The ranks compare one that Q, K and V share once.
        self.boundary = local.boundary_of(group, "attention" if split.heads else "block")
        self.edges = [_Edge(self, model, name) for name in (*split.columns, pairing.row)]
        self.own_heads: Any = None
        self._cached_heads = None
        if heads := split.heads:
            self.own_heads, self._queries = OwnHeads(owner, heads, split.row.length, group.rank), by_head(heads.queries)
            self._cached_heads = findings.cached_heads and by_head(getattr(heads, findings.cached_heads))
            if owner is not module:
                _InnerAttention(owner, self)
        self._watch = BlockWatch(module, owner if heads else None, pairing, [each.layer for each in self.edges])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() and dynamo.is_in_subgraph():
            return dynamo.undoing_its_changes(self._run, args, kwargs)
        return self._run(args, kwargs)

    def _run(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        if not (self._watch.is_as_in_trial() and self._are_as_in_trial(args, kwargs)):
            return self._run_on_sharded_tensors(args, kwargs)
        if self._needs_plain_inputs and _any_is_sharded(chain(args, kwargs.values())):
            args, kwargs = tuple(map(_plain, args)), {key: _plain(arg) for key, arg in kwargs.items()}
        if local.may_be_recorded() and (
            is_dynamo_compiling() or is_recording([*compat.tree_leaves((args, kwargs)), *self.module.parameters()])
        ):
            return self._run_recorded(args, kwargs)
        return self._run_locally(args, kwargs)

    def _are_as_in_trial(self, args: tuple, kwargs: dict[str, Any]) -> bool:
        tried, untried, alibi = self._findings.tried, self._findings.untried, self._findings.alibi
        for name, value in chain(zip(self._names, args, strict=False), kwargs.items()):
            if name in untried:
                is_alibi = name == alibi and name in kwargs and getattr(value, "ndim", 0) == 3
                if value is not untried[name] and not is_alibi:
                    return False
            elif isinstance(value, Tensor):
                if value.ndim > 2 and (name not in tried or _is_mask_for_each_head(name, value)):
                    return False
            elif type(value) is tuple:
                if _any_is_sharded(value):
                    return False
            elif name in families.CACHE_ARGUMENTS and self._cached_heads and is_users_cache(value):
                return False
        return True

    def _run_on_sharded_tensors(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        try:
            return self.original(*map(self._adapted, args), **{key: self._adapted(arg) for key, arg in kwargs.items()})
        finally:
            self.end()  # on one rank, this call may have run an edge of another thread's

    def _adapted(self, argument: Any) -> Any:
        if not self._cached_heads or is_users_cache(argument):
            return argument
        return cache_of_own_heads(argument, self.boundary, self._cached_heads)

    def _run_recorded(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        config = self._watch.attention_config()
        is_flex = getattr(config, "_attn_implementation", None) == "flex_attention"
        # Attention weights that a local block returns are a copy, which its own gradient would miss.
        returns_weights = self.own_heads and (
            kwargs.get("output_attentions") or getattr(config, "output_attentions", 0)
        )
        if returns_weights or (is_flex and any(map(compat.is_compiled, self._watch.inner))):
            return self._run_on_sharded_tensors(args, kwargs)
        if self._cached_heads:
            args = tuple(map(cache_of_local_tensors, args))
            kwargs = {key: cache_of_local_tensors(arg) for key, arg in kwargs.items()}
        try:  # Dynamo breaks no graph in here, and would rather leave all of it to Python
            if not is_dynamo_compiling():
                return dynamo.eagerly(self._follow_eagerly, args, kwargs, is_flex)
            follow_in_graph(self.boundary, True)
            return self._run_locally(args, kwargs)
        finally:
            stop_following_in_graph()

    def _follow_eagerly(self, args: tuple, kwargs: dict[str, Any], needs_compiler: bool) -> Any:
        """A graph of a part of the block would hide which tensors are local."""
        stance = nullcontext() if needs_compiler else torch.compiler.set_stance("force_eager")
        with stance, FollowsLocalTensors(self.boundary, lambda: self.is_local):
            return self._run_locally(args, kwargs)

    def _run_locally(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        try:
            self.begin()
            if self.own_heads is None:
                return self.original(*args, **kwargs)
            if (alibi := self._findings.alibi) and kwargs.get(alibi) is not None:
                kwargs[alibi] = self.own_heads.own_alibi(self.boundary.shared(kwargs[alibi]))
            forward = widening.for_attention(self.original, (*args, *kwargs.values()))
            output = self.own_heads.run(forward, args, kwargs, self.boundary.shared)
            return self.with_all_heads(output, self._findings.outputs_by_head)
        finally:
            self.end()

    def begin(self) -> None:
        self.is_local, is_watched = True, self._watch.has_layer_hooks()
        for edge in self.edges:
            edge.stand_in(is_watched)

    def end(self) -> None:
        self.is_local, self.last_input = False, None
        for edge in self.edges:
            edge.step_back()

    def with_all_heads(self, output: Any, positions: Iterable[int]) -> Any:
        """Attention weights cover this rank's heads alone, and must not pass for all of them."""
        for position in positions:
            if position < len(output) and type(output[position]) is Tensor:
                weights = self.boundary.joined(output[position], 1, self._queries)
                output = *output[:position], weights, *output[position + 1 :]
        return output


class _Edge:
    """Takes the place of a column or row layer during a local call, or that of a wrapper round one, such as an adapter.

    So the layers themselves know nothing of blocks, and neither a wrapper nor a hook ever gets a local tensor.
    """

    def __init__(self, block: LocalBlock, model: nn.Module, name: str) -> None:
        parent, _, self._name = name.rpartition(".")
        self._block, self._table = block, compat.child_table(model.get_submodule(parent))
        self.layer = self._replaced = self._table[self._name]
        self._is_direct = True

    def stand_in(self, is_watched: bool) -> None:
        if (module := self._table[self._name]) is not self:  # on one rank, another thread may be in the block
            self._replaced, self._is_direct = module, module is self.layer and not is_watched
            self._table[self._name] = self

    def step_back(self) -> None:
        if self._table[self._name] is self:
            self._table[self._name] = self._replaced

    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        block = self._block
        if self._is_direct:
            is_new, block.last_input = input is not block.last_input, input
            return self.layer._in_block(input, is_new)
        is_followed = is_dynamo_compiling() and local.may_be_recorded()
        try:
            block.end()  # the wrapper or its hooks may call the block's other layers
            if is_followed:
                follow_in_graph(block.boundary, False)
            return self.layer._in_block_through(self._replaced, input, *args, **kwargs)
        finally:
            block.begin()
            if is_followed:
                follow_in_graph(block.boundary, True)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # a copy is still empty when `copy` looks for its methods
            raise AttributeError(name)
        return getattr(self._replaced, name)


class _InnerAttention(Forward):
    """Where the attention is a module inside the block, transformers' hooks collect its weights there."""

    def __init__(self, module: nn.Module, block: LocalBlock) -> None:
        super().__init__(module)
        self._block = block

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self.original(*args, **kwargs)
        if not (self._block.is_local and isinstance(output, tuple)):
            return output
        by_head = [at for at, each in enumerate(output) if at and getattr(each, "ndim", 0) == 4]
        return self._block.with_all_heads(output, by_head)


def _is_mask_for_each_head(name: str, tensor: Tensor) -> bool:
    return name in families.MASK_ARGUMENTS and (tensor.ndim != 4 or tensor.shape[1] > 1)


def _any_is_sharded(values: Iterable[Any]) -> bool:
    for each in values:  # noqa: SIM110 (a generator is slower, and Dynamo in torch 2.11 can't use `in` here)
        if type(each) is ShardedTensor:
            return True
    return False


def _plain(argument: Any) -> Any:
    return argument.full_tensor() if type(argument) is ShardedTensor else argument
