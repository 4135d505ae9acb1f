"""Lets ranks draw the same random numbers for a while, whatever their seeds are."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import lru_cache
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from sharded.comm import Group
from sharded.errors import ShardingError
from sharded.models import families
from sharded.models.trust import names_in_code
from sharded.nn import traced
from sharded.nn.blocks import forward_of

_is_in_step = ContextVar("is_in_step", default=False)
RANDOM = {
    getattr(owner, name): name
    for owner in (torch, torch.Tensor, nn.functional)
    for name in dir(owner)
    if families.RANDOM_OPS.fullmatch(name)
}
_DRAWS = {func for func, name in RANDOM.items() if not name.endswith("_")}


@contextmanager
def first_ranks_random_numbers(group: Group, model: nn.Module) -> Iterator[None]:
    """A rank that was seeded as rank 0 stays in step with it. Any other gets its own state back afterwards."""
    gpu = _gpu_of(model)
    generators = _generators(gpu)
    own = _states(generators)
    states = zip(generators, own, group.all_gather_json(own)[0], strict=False)
    different = [(generator, mine, first) for generator, mine, first in states if mine != first]
    for generator, _, first in different:
        _set_state(generator, first)
    token = _is_in_step.set(True)
    try:
        with torch.cuda.device(gpu) if gpu else nullcontext():  # a new thread's current GPU is the first
            yield
    finally:
        _is_in_step.reset(token)
        for generator, mine, _ in different:
            _set_state(generator, mine)


def may_draw(model: nn.Module) -> bool:
    """Whether its code has a random op besides dropout. ViT-MAE's, for one, masks patches even in eval mode."""
    kinds = {type(each) for each in model.modules()}
    return any(families.RANDOM_OPS.fullmatch(name) for kind in kinds for name in names_in_code(kind))


def draws_in_train_mode(model: nn.Module) -> bool:
    """A model that was merely never put in eval mode pays for no message in inference, unless its code has dropout."""
    if _is_capturing() or not any(each.training for each in model.modules()):
        return False
    return torch.is_grad_enabled() or any(map(_has_dropout, set(map(type, model.modules()))))


@lru_cache(maxsize=1024)
def _has_dropout(kind: type) -> bool:
    """Torch's own modules name it, or RReLU, in their class's name or their constructor."""
    names = {kind.__name__, *names_in_code(kind), *inspect.signature(kind.__init__).parameters}  # type: ignore[misc]
    is_random = any(re.search("drop|rrelu", name.lower()) or families.RANDOM_OPS.fullmatch(name) for name in names)
    return is_random or issubclass(kind, nn.RNNBase)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class DrawsInStep:
    """Stands in for the `forward` of a model that may draw random numbers. Ranks that drew their own would mix them.

    Most such models draw only in training. So ranks compare their states only once a call has been seen to draw.
    """

    def __init__(self, model: nn.Module, group: Group) -> None:
        self._model, self._group, self._forward = model, group, forward_of(model)
        self.__signature__ = inspect.signature(model.forward)  # transformers reads it
        self._has_drawn = False

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads it."""
        return type(self._model).forward.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            with _FirstRanksDraws(self._group):
                return self._forward(*args, **kwargs)
        if _is_in_step.get() or _is_capturing():
            return self._forward(*args, **kwargs)
        if not self._has_drawn:
            generators = _generators(_gpu_of(self._model))
            before, token = _states(generators), _is_in_step.set(True)
            try:
                result = self._forward(*args, **kwargs)
            finally:
                _is_in_step.reset(token)
            self._has_drawn = _states(generators) != before
            if not self._has_drawn or all(each == before for each in self._group.all_gather_json(before)):
                return result
            if any(kwargs.get(name) is not None for name in families.CACHE_ARGUMENTS):  # it can't be run again
                raise ShardingError(
                    f"{type(self._model).__name__} has drawn random numbers, but the ranks' seeds differ; "
                    "call torch.manual_seed with one seed on all ranks, and start with a new cache"
                )
            for generator, state in zip(generators, before, strict=True):
                _set_state(generator, state)
        with first_ranks_random_numbers(self._group, self._model):
            return self._forward(*args, **kwargs)


class _FirstRanksDraws(TorchFunctionMode):
    """A graph can't compare the ranks' generators, so it broadcasts what rank 0 draws."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group = group

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and type(args[0]).__module__ == "numpy":  # Dynamo sends numpy's operators here as Tensor's methods
            args = (torch.as_tensor(args[0]), *args[1:])
        result = func(*args, **(kwargs or {}))
        if func in _DRAWS and (kwargs or {}).get("out") is None:
            return traced.first_ranks(result, self._group, "drawing random numbers")
        if func in RANDOM:  # in place
            return result.copy_(traced.first_ranks(result, self._group, "drawing random numbers"))
        return result


def _gpu_of(model: nn.Module) -> torch.device | None:
    return next((each.device for each in model.parameters() if each.is_cuda), None)


def _generators(gpu: torch.device | None) -> list[torch.Generator]:
    return [torch.default_generator, torch.cuda.default_generators[gpu.index]] if gpu else [torch.default_generator]


def _states(generators: list[torch.Generator]) -> list[str]:
    return [bytes(generator.get_state().tolist()).hex() for generator in generators]


def _set_state(generator: torch.Generator, state: str) -> None:
    generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
