"""Keeps results in the autograd graph, behind a node whose backward raises.

Autograd on local shards would give replicated operands a wrong gradient, and a result that left the graph would
give them none. Either is silent. So ops run without autograd, and this node links their results to their inputs.
"""

from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor

from sharded import compat
from sharded.errors import ShardingError
from sharded.tensor.state import AliasState, history_of, record_history

Function = TypeVar("Function", bound=Callable[..., Any])


def refuse_backward(op: str) -> NoReturn:
    raise ShardingError(f"{op}: gradients are not offered yet, so a backward pass can't go through a sharded op")


class NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: str, result: Callable[[], Tensor], *sources: Tensor) -> Tensor:
        ctx.op = op
        if result() is sources[0]:
            ctx.mark_dirty(sources[0])
        return result()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        refuse_backward(ctx.op)


def _link(op: str, result: Tensor, sources: list[Tensor]) -> Tensor:
    with compat.without_subclasses():  # autograd is to see the wrappers themselves
        return NoBackward.apply(op, lambda: result, *sources)


def _grad_sources(values: Iterable[Any]) -> list[Tensor]:
    tensors = [leaf for leaf in compat.tree_leaves(list(values)) if isinstance(leaf, Tensor)]
    histories = [history for history in map(history_of, tensors) if history is not None]
    return [tensor for tensor in tensors if compat.any_requires_grad(tensor)] + histories


def _attach(op: str, result: Any, inputs: Iterable[Any], sources: list[Tensor]) -> Any:
    if isinstance(result, tuple | list):
        return type(result)([_attach(op, each, inputs, sources) for each in result])
    if not isinstance(result, Tensor) or any(result is value for value in inputs):
        return result
    if type(result) is Tensor:
        result = result.detach()  # it may be a shard itself, or a view of a buffer of ours
    return _link(op, result, sources)


def needs_guard(inputs: Iterable[Any]) -> bool:
    return torch.is_grad_enabled() and (AliasState.any_history or compat.any_requires_grad(*inputs))


def guarded(op: str, inputs: Iterable[Any], compute: Callable[[], Any], written: Tensor | None = None) -> Any:
    """Runs `compute` without autograd, and links its results, or the tensor that it writes, to `inputs`."""
    sources = _grad_sources(inputs)
    if written is not None and written.requires_grad and written.is_leaf:
        raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")
    with torch.no_grad():
        result = compute()
    if not sources:
        return result
    if written is None:
        return _attach(op, result, inputs, sources)
    if result is not NotImplemented:
        _link(op, written, [written, *sources])
        record_history(written, lambda: _attach(op, torch.empty(0), (), sources))
    return result


def forward_only(function: Function) -> Function:
    """Guards a function that writes none of its arguments."""
    op = function.__name__.lstrip("_")

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and needs_guard(inputs := (*args, *kwargs.values())):
            return guarded(op, inputs, partial(function, *args, **kwargs))
        return function(*args, **kwargs)

    return cast(Function, run)
