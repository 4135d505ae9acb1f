"""Steps into transformers' loading and saving, for one thread and for the length of one call."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

# Transformers' loader also sets the process's default dtype for a while, so two of them must not run at once.
_one_at_a_time = threading.RLock()


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("this needs transformers: install torch-sharded with its hf extra") from error
    return transformers


@contextmanager
def intercepted(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """This thread's calls of a module's function, or of a static method, go to `replacement(original, ...)`."""
    thread = threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if threading.get_ident() == thread else original(*args, **kwargs)

    with _one_at_a_time:
        original = getattr(owner, name)
        with mock.patch.object(owner, name, staticmethod(call)):
            yield


@contextmanager
def lazy_mode() -> Iterator[None]:
    """What lazy tensors need. Under another default device, transformers would move the whole model there.
    In inference mode, torch would hand them composite ops such as `reshape`, which may or may not be views."""
    with torch.device("cpu"), torch.inference_mode(False):
        yield
