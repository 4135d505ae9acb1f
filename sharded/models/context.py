"""What the code inside a call of a parallel model, or of its `generate`, has to know about that call."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import nn


class Context(NamedTuple):
    call: Any = None  # the innermost model's, as in call.py
    generation: Any = None  # as in decoding/joint.py
    draws_in_step: bool = False  # an outer call has seen to the random generators
    keep_logits_split: tuple[nn.Module, ...] = ()  # the models that don't gather theirs, and last their head


_OUTSIDE = Context()
_context = ContextVar("model_call", default=_OUTSIDE)
current = _context.get  # Dynamo can't trace this


@contextmanager
def changed(**fields: Any) -> Iterator[None]:
    token = _context.set(_context.get()._replace(**fields))
    try:
        yield
    finally:
        _context.reset(token)


def forget_generation() -> None:
    """For a copy of the context, in which a thread is to run."""
    _context.set(_context.get()._replace(generation=None))
