"""What a call of a parallel model needs besides, under autograd or in train mode."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from sharded.comm import Group
from sharded.models.randomness import draws_in_train_mode, first_ranks_random_numbers
from sharded.nn.weights import in_order_of_names
from sharded.tensor.terms import pooling

_is_inside = ContextVar("is_inside", default=False)
_head_before_loss: ContextVar[nn.Module | None] = ContextVar("head_before_loss", default=None)


@contextmanager
def as_in_training(model: nn.Module, group: Group, kwargs: dict[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        if not _is_inside.get():  # the call of a model that holds this one has seen to these
            stack.callback(_is_inside.reset, _is_inside.set(True))
            stack.enter_context(
                pooling(lambda: in_order_of_names(model.named_parameters(remove_duplicate=False)), group)
            )
            if draws_in_train_mode(model):
                stack.enter_context(first_ranks_random_numbers(group, model))
        if kwargs.get("labels") is not None and (head := _head_of(model)) is not None:
            stack.callback(_head_before_loss.reset, _head_before_loss.set(head))
        yield


def _head_of(model: Any) -> nn.Module | None:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def split_logits(module: nn.Module, output: Any) -> Tensor | None:
    """The logits in a module's output, if they are to stay split. A loss needs only a few numbers of each row."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or (head := _head_before_loss.get()) is None:
        return None
    logits = output if module is head else getattr(output, "logits", None)
    return logits if isinstance(logits, Tensor) and logits.requires_grad else None
