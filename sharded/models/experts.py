"""Runs a module of stacked experts on this rank's share of them.

Every rank has all tokens and their routing. It computes what its own experts add to them, and gives a pending sum.
So the tokens never travel, and the layer costs what a dense MLP costs.
"""

from __future__ import annotations

import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn

from sharded.comm import Group
from sharded.kernels import native
from sharded.layout import Split
from sharded.models.trust import is_trusted
from sharded.nn.splits import own_part
from sharded.tensor.agreement import checks_agreement
from sharded.tensor.autograd import forward_only
from sharded.tensor.form import pending_form
from sharded.tensor.sharded_tensor import ShardedTensor, wrap

_INDICES = re.compile(r"index|indices|idx|ids|selected")


def stacked_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Those with a part for each expert. A vector, such as a norm's weight, serves all experts."""
    return {name: each for name, each in module.named_parameters() if each.ndim > 1}


def is_routed(module: nn.Module) -> bool:
    """Whether it is called as `forward(tokens, expert_indices, expert_weights)`."""
    arguments = list(inspect.signature(type(module).forward).parameters)[1:]
    return len(arguments) == 3 and bool(_INDICES.search(arguments[1]))


def check(module: nn.Module) -> None:
    """Raises ValueError unless the module can be split by expert."""
    name, forward = type(module).__name__, type(module).forward
    stacked = stacked_parameters(module).values()
    counts = {len(each) for each in stacked}
    if len(counts) != 1 or not any(each.ndim == 3 for each in stacked):
        raise ValueError(f"{name} doesn't stack its experts' weights along their first dim")
    if not is_routed(module):
        # Batched products keep the split of their weights, so such code needs no help from us.
        if "bmm" not in inspect.unwrap(forward).__code__.co_names:
            raise ValueError(f"{name} isn't called with tokens, expert indices and expert weights")
        return
    # Transformers' decorator for experts vouches for a user's class too: it wraps `forward` in code of its own.
    if "forward" in vars(module) or not is_trusted(inspect.getmodule(forward.__code__)):
        raise ValueError(f"{name} has a forward of its own, which may do more than add up its experts' results")
    others = [each for each in (*module.parameters(), *module.buffers()) if all(each is not own for own in stacked)]
    if any(each.ndim and len(each) in counts for each in others):
        raise ValueError(f"{name} holds a tensor that may or may not have a part for each expert")


class OwnExperts:
    """Stands in for the module's `forward`."""

    def __init__(self, module: Any, split: Split, group: Group) -> None:
        self._module, self._group, self._split = module, group, split
        self._signature = inspect.signature(module.forward)
        self._first, stop = split.spans[group.rank]
        self._count = stop - self._first
        # Parametrizing a weight changes its module's class, so the classes are noted now.
        self._classes = {name: type(each) for name, each in module.named_modules()}
        self._stacked = [name.rpartition(".")[::2] for name in stacked_parameters(module)]
        arithmetic = group.all_gather_json(_arithmetic(module))
        self._ranks_round_alike = all(each == arithmetic[0] for each in arithmetic)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs:
            args = self._signature.bind(*args, **kwargs).args
        tokens, indices, weights = (each.full_tensor() if type(each) is ShardedTensor else each for each in args)
        if indices.shape != weights.shape:
            raise ValueError(f"experts: the indices are {list(indices.shape)}, but the weights {list(weights.shape)}")
        # Routers add noise in training, and other rounding could break a near tie the other way.
        if self._module.training or not self._ranks_round_alike:
            indices, weights = (self._group.broadcast(each.detach(), 0, "experts") for each in (indices, weights))
        parameters = [getattr(self._module.get_submodule(owner), name) for owner, name in self._stacked]
        return _experts(tokens, indices, weights, parameters, self)

    def partial_sum(self, tokens: Tensor, indices: Tensor, weights: Tensor, parameters: list[Tensor]) -> Tensor:
        """What this rank's experts add to `tokens`, which is [tokens, features]."""
        own = [own_part(self._group, each, 0, self._split, "experts") for each in parameters]
        if not self._count:
            return torch.zeros_like(tokens)
        module = self._holding(own)
        indices = indices - self._first
        is_foreign = (indices < 0) | (indices >= self._count)
        if self._skips_foreign_experts():
            return module.forward(
                tokens, indices.masked_fill(is_foreign, self._count), weights.masked_fill(is_foreign, 0)
            )
        rows, slots = torch.where(~is_foreign)
        if not len(rows):
            return torch.zeros_like(tokens)
        results = module.forward(tokens[rows], indices[rows, slots, None], weights[rows, slots, None])
        return torch.zeros_like(tokens).index_add_(0, rows, results.reshape(len(rows), -1).to(tokens.dtype))

    def _skips_foreign_experts(self) -> bool:
        """Transformers' grouped and batched code can skip the index after the last, with no read on the host."""
        if not hasattr(self._module, "_is_expert_parallel"):
            return False
        return self._module.config._experts_implementation in ("auto", "grouped_mm", "batched_mm")

    def _holding(self, own: list[Tensor]) -> Any:
        """A shallow copy of the module that has only this rank's experts."""
        copies: dict[str, Any] = {}
        for (owner, name), tensor in zip(self._stacked, own, strict=True):
            vars(self._copy(owner, copies))[name] = tensor
        state = vars(copies[""])
        state.update(num_experts=self._count, _is_expert_parallel=True)
        del state["forward"]
        return copies[""]

    def _copy(self, name: str, copies: dict[str, Any]) -> nn.Module:
        if name not in copies:
            copies[name] = object.__new__(self._classes[name])
            vars(copies[name]).update(vars(self._module.get_submodule(name)))
            if name:
                parent, _, attribute = name.rpartition(".")
                vars(self._copy(parent, copies))[attribute] = copies[name]
        return copies[name]


@checks_agreement("experts")
@forward_only
def _experts(tokens: Tensor, indices: Tensor, weights: Tensor, parameters: list[Tensor], own: OwnExperts) -> Tensor:
    flat = [each.flatten(0, -2) for each in (tokens, indices, weights)]
    partial = own.partial_sum(flat[0], flat[1], flat[2], parameters).to(tokens.dtype).reshape(tokens.shape)
    return wrap(partial.contiguous(), pending_form(own._group, partial.shape))


def _arithmetic(module: nn.Module) -> list[Any]:
    """What decides the last bits of a router's scores on this rank."""
    device = next(module.parameters()).device
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    cpu = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    return [torch.__version__, gpu, *cpu, native.cpu is not None]
