"""What a call of a parallel model needs besides, under autograd."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from sharded.comm import Group
from sharded.models.drift import WholeGradients
from sharded.nn.weights import in_order_of_names
from sharded.tensor.terms import is_pooling, pooling

_head_before_loss: ContextVar[nn.Module | None] = ContextVar("head_before_loss", default=None)


@contextmanager
def recording(model: nn.Module, group: Group) -> Iterator[list[Any]]:
    """Sees to the gradients of whole parameters. The caller adds the model's output to the list."""
    outputs: list[Any] = []
    if is_pooling() or not torch.is_grad_enabled():  # the call of a model that holds this one has seen to them
        yield outputs
        return
    parameters = in_order_of_names(model.named_parameters(remove_duplicate=False))
    gradients = WholeGradients(model, parameters, group)
    with pooling(parameters, group) as slots:
        yield outputs
    gradients.follow([outputs, list(slots.values())[:1]])  # a slot serves a loss on what a hook has kept


@contextmanager
def sparing_logits(model: nn.Module, kwargs: dict[str, Any]) -> Iterator[None]:
    head = None if kwargs.get("labels") is None else _head_of(model)
    token = _head_before_loss.set(_head_before_loss.get() if head is None else head)
    try:
        yield
    finally:
        _head_before_loss.reset(token)


def _head_of(model: Any) -> nn.Module | None:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def split_logits(module: nn.Module, output: Any) -> Tensor | None:
    """The logits in a module's output, if they are to stay split. A loss needs only a few numbers of each row."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or (head := _head_before_loss.get()) is None:
        return None
    logits = output if module is head else getattr(output, "logits", None)
    return logits if isinstance(logits, Tensor) and logits.requires_grad else None
