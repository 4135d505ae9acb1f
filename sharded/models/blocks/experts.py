"""Runs a module of stacked experts on this rank's share of them.

Every rank has all tokens and their routing. It computes what its own experts add to them, and gives a pending sum.
So the tokens never travel, and the layer costs what a dense MLP costs.
"""

from __future__ import annotations

import inspect
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sharded import compat, dynamo, markers
from sharded.comm import Group
from sharded.errors import FallbackWarning
from sharded.layout import Span, Split
from sharded.layout.spans import end_to_end
from sharded.models.blocks import widening
from sharded.models.blocks.heads import shares
from sharded.models.blocks.routing import Rounding
from sharded.models.trust import is_trusted, runs_trusted_code
from sharded.nn import local
from sharded.nn.forwards import Forward
from sharded.nn.packed import PackedWeight
from sharded.nn.packed_shard import PackedShard
from sharded.nn.splits import layout_along
from sharded.nn.traced import Traced
from sharded.ops.pointwise import PLAIN_FACTORS_ARE_FINITE
from sharded.tensor.sharded_tensor import ShardedTensor

_METHODS = ("forward", "_apply_gate", "_apply_post_expert_norm")
_INDICES = re.compile(r"index|indices|idx|ids|selected")


def stacked_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Those with a part for each expert. A vector, such as a norm's weight, serves all experts."""
    return {name: each for name, each in module.named_parameters() if each.ndim > 1}


def is_routed(module: nn.Module) -> bool:
    """Whether it is called as `forward(tokens, expert_indices, expert_weights)`."""
    arguments = list(inspect.signature(type(module).forward).parameters)[1:]
    return len(arguments) == 3 and bool(_INDICES.search(arguments[1]))


def count_of(module: nn.Module) -> int:
    """It is 0 unless all stacked parameters have equal parts for the same number of experts."""
    stacked = stacked_parameters(module).values()
    counts = {len(each) for each in stacked if each.ndim == 3} or {getattr(module, "num_experts", 0)}
    count = counts.pop() if len(counts) == 1 and stacked else 0
    return count if count and not any(len(each) % count for each in stacked) else 0


def dealt(module: nn.Module, group: Group) -> list[Span]:
    """Each rank's experts."""
    return end_to_end(shares(count_of(module), group.size))


def split_dim(module: nn.Module) -> int:
    """Code that isn't routed gets ShardedTensors. If it picks experts one by one, each rank needs a part of each."""
    return 0 if is_routed(module) or "bmm" in inspect.unwrap(type(module).forward).__code__.co_names else 1


def check(module: nn.Module) -> None:
    """Raises ValueError unless the module's experts can be split."""
    name, count = type(module).__name__, count_of(module)
    stacked = stacked_parameters(module).values()
    if not count:
        raise ValueError(f"{name} doesn't stack its experts' weights along their first dim")
    if not is_routed(module):
        return
    if "forward" in vars(module) or not _has_trusted_methods(type(module)):
        raise ValueError(f"{name} has a forward of its own, which may do more than add up its experts' results")
    others = [each for each in (*module.parameters(), *module.buffers()) if all(each is not own for own in stacked)]
    if any(each.ndim and len(each) == count for each in others):
        raise ValueError(f"{name} holds a tensor that may or may not have a part for each expert")


def _has_trusted_methods(kind: type) -> bool:
    """Transformers' decorator for experts vouches for a user's `forward` too, by wrapping it in code of its own."""
    return all(is_trusted(getattr(kind, name)) for name in _METHODS if hasattr(kind, name))


class OwnExperts(Forward):
    def __init__(self, module: Any, splits: dict[str, Split], group: Group) -> None:
        self._names = list(inspect.signature(module.forward).parameters)
        super().__init__(module)
        self._layouts = [layout_along(group, module.get_parameter(name).shape, 0, splits[name]) for name in splits]
        self._first, stop = dealt(module, group)[group.rank]
        self._count = stop - self._first
        # Parametrizing a weight changes its module's class, so the classes are noted now.
        self._classes = {name: type(each) for name, each in module.named_modules()}
        others = [name for name, _ in module.named_parameters() if name not in splits]
        self._places = [name.rpartition(".")[::2] for name in (*splits, *others)]
        self._rounding, self._boundary = Rounding(group), local.boundary_of(group, "experts")

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs:
            args = (*args, *(kwargs[name] for name in self._names[len(args) :]))
        tokens, indices, weights = map(_whole, args)
        if indices.shape != weights.shape:
            raise ValueError(f"experts: the indices are {list(indices.shape)}, but the weights {list(weights.shape)}")
        # Routers add noise in training, and other rounding could break a near tie the other way.
        if self.module.training or self._rounding.may_differ(tokens):
            indices, weights = map(self._boundary.first_ranks, (indices, weights))
        parameters = [getattr(self.module.get_submodule(owner), name) for owner, name in self._places]
        if self._is_private():
            return self._boundary.run(self._sum, True, tokens, indices, weights, *parameters)
        return dynamo.eagerly(self._run_all, tokens, indices, weights, parameters)

    def _run_all(self, tokens: Tensor, indices: Tensor, weights: Tensor, parameters: list[Tensor]) -> Tensor:
        message = "the experts have a hook or code of your own, so every rank gathers and runs them all"
        warnings.warn(message, FallbackWarning, stacklevel=2)
        return self._holding(list(map(_whole, parameters[: len(self._layouts)]))).forward(tokens, indices, weights)

    @dynamo.constant_in_graphs
    def _is_private(self) -> bool:
        """Whether no user's code would see this rank's rows, or its renumbered experts."""
        module = self.module
        if not _has_trusted_methods(self._classes[""]) or any(name in vars(module) for name in _METHODS[1:]):
            return False
        implementation = getattr(vars(module).get("config"), "_experts_implementation", None)
        if implementation not in (None, "eager"):
            registered = sys.modules["transformers.integrations.moe"].ALL_EXPERTS_FUNCTIONS.get(implementation)
            if not is_trusted(registered):
                return False
        inner = [module.get_submodule(name) for name in self._classes if name]
        return all(runs_trusted_code(each) and not compat.has_forward_hooks(each) for each in inner)

    def _sum(self, how: local.Execution, tokens: Tensor, indices: Tensor, weights: Tensor, *parameters: Any) -> Tensor:
        for name, each in ("the tokens", tokens), ("the choice of experts", indices), ("their weights", weights):
            how.compare(each, name)
        shards = [how.shard(each, layout) for each, layout in zip(parameters, self._layouts, strict=False)]
        if type(how) is Traced:  # Dynamo gives a grouped product nothing but tensors
            shards = [each.dequantize() if isinstance(each, PackedShard) else each for each in shards]
        others = [how.shared(each) for each in parameters[len(shards) :]]  # as a norm's weight, they serve all experts
        own_tokens, own_weights, *own = how.enter(how.shared(tokens), how.shared(weights), *shards, *others)
        rows = [each.flatten(0, -2) for each in (own_tokens, indices, own_weights)]
        term = self._own_term(rows[0], rows[1], rows[2], own, how.needs_fixed_shapes)
        return how.summed(term.to(tokens.dtype).reshape(tokens.shape), parameters)

    def _own_term(self, tokens: Tensor, indices: Tensor, weights: Tensor, own: list[Tensor], is_fixed: bool) -> Tensor:
        """What this rank's experts, whose weights are `own`, add to `tokens`."""
        if not self._count:
            return torch.zeros_like(tokens)
        module = self._holding(own, num_experts=self._count, _is_expert_parallel=True)
        forward = widening.for_experts(self._classes[""].forward, tokens)
        indices = indices - self._first
        is_foreign = (indices < 0) | (indices >= self._count)
        if self._skips_foreign_experts():
            return forward(
                module, tokens, indices.masked_fill(is_foreign, self._count), weights.masked_fill(is_foreign, 0)
            )
        # A graph or a recording can't count the rows, so a foreign expert's row is zeros, and its result dropped.
        if is_fixed:
            foreign = is_foreign.reshape(-1, 1)
            each_slot = tokens.repeat_interleave(indices.shape[1], 0).masked_fill(foreign, 0)
            results = forward(module, each_slot, indices.reshape(-1, 1).masked_fill(foreign, 0), weights.reshape(-1, 1))
            return results.reshape(len(foreign), -1).masked_fill(foreign, 0).view(*indices.shape, -1).sum(1)
        rows, slots = torch.where(~is_foreign)
        if not len(rows):
            return torch.zeros_like(tokens)
        results = forward(module, tokens[rows], indices[rows, slots, None], weights[rows, slots, None])
        return torch.zeros_like(tokens).index_add_(0, rows, results.reshape(len(rows), -1).to(tokens.dtype))

    def _skips_foreign_experts(self) -> bool:
        """Transformers' grouped and batched code can skip the index after the last, with no read on the host."""
        if not hasattr(self.module, "_is_expert_parallel"):
            return False
        return self.module.config._experts_implementation in ("auto", "grouped_mm", "batched_mm")

    def _holding(self, weights: list[Tensor], **attributes: Any) -> Any:
        """A shallow copy of the module, with these plain tensors as its stacked weights and then its others."""
        copies: dict[str, Any] = {}
        for (owner, name), tensor in zip(self._places, weights, strict=False):
            self._copy(owner, copies).__dict__[name] = tensor
        for name, value in attributes.items():
            copies[""].__dict__[name] = value
        return copies[""]

    def _copy(self, name: str, copies: dict[str, Any]) -> nn.Module:
        """It goes key by key, since torch 2.11 can trace nothing else on a module's dict."""
        if name not in copies:
            copies[name], module = object.__new__(self._classes[name]), self.module.get_submodule(name)
            for key in self._attributes_to_copy(name):
                copies[name].__dict__[key] = module.__dict__[key]
            if name:
                parent, _, attribute = name.rpartition(".")
                self._copy(parent, copies).__dict__[attribute] = copies[name]
        return copies[name]

    @dynamo.constant_in_graphs
    def _attributes_to_copy(self, name: str) -> tuple[str, ...]:
        return tuple(key for key in vars(self.module.get_submodule(name)) if name or key != "forward")


class GatesSharedExpert(Forward):
    """For a module that scales its shared expert's pending sum by a gate for each token.

    Gates are finite, so the product may stay pending, and be reduced along with the routed experts' sum.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if local.may_trace():  # the graph shows where the gate comes from
            return self.original(*args, **kwargs)
        try:  # Dynamo breaks no graph in here
            if not torch.compiler.is_dynamo_compiling():
                return dynamo.eagerly(self._run_eagerly, args, kwargs)
            markers.set_context("factors", _finite_factors)
            return self.original(*args, **kwargs)
        finally:
            markers.set_context("factors")

    def _run_eagerly(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        with _finite_factors():
            return self.original(*args, **kwargs)


@contextmanager
def _finite_factors() -> Iterator[None]:
    token = PLAIN_FACTORS_ARE_FINITE.set(True)
    try:
        yield
    finally:
        PLAIN_FACTORS_ARE_FINITE.reset(token)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, ShardedTensor | PackedWeight) else tensor
