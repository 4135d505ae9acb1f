"""What loading and saving share: the points at which they step into transformers, and the modes that they run in.

A patch does nothing but for one thread, and for the length of one call.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("this needs transformers: install torch-sharded with its hf extra") from error
    return transformers


class PatchPoint:
    """A patch that does nothing but for one thread, and for the length of one block."""

    def __init__(self) -> None:
        self._replacement: ContextVar[Callable[..., Any] | None] = ContextVar("replacement", default=None)

    def __call__(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        replacement = self._replacement.get()
        return replacement(original, *args, **kwargs) if replacement else original(*args, **kwargs)

    @contextmanager
    def through(self, replacement: Callable[..., Any] | None) -> Iterator[None]:
        token = self._replacement.set(replacement)
        try:
            yield
        finally:
            self._replacement.reset(token)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """For the length of the block, this one object has that attribute."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


@contextmanager
def lazy_mode() -> Iterator[None]:
    """What lazy tensors need. Under another default device, transformers would move the whole model there.
    Weights that were made in inference mode could never be trained."""
    with torch.device("cpu"), torch.inference_mode(False):
        yield
