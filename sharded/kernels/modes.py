"""Keeps our own work from a user's dispatch mode, such as selective checkpointing or a counter of FLOPs.

Selective checkpointing numbers the ops of a forward pass. When it repeats the pass, it skips some of them, and hands
out their stored results. So a mode must see the same ops each time, and each must be one that it may skip. That rules
out three kinds of work:

- what is done only once, such as a rehearsal, or finishing a deferred add;
- collectives, which all ranks must run, and which fill their buffers in place;
- arithmetic that writes to its own intermediate results.

Never hide a draw of random numbers. If a mode skips the draws before it, it would draw other numbers the second time.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch.utils import _python_dispatch

Function = TypeVar("Function", bound=Callable[..., Any])

_mode_count = torch._C._len_torch_dispatch_stack


def _users_innermost_mode() -> Any:
    """A compiler's own modes lie below those of users, and must see everything."""
    mode = _python_dispatch._get_current_dispatch_mode()
    return None if mode is None or mode.is_infra_mode() else mode


def is_observed() -> bool:
    return _mode_count() > 0 and _users_innermost_mode() is not None


def has_saved_tensors_hooks() -> bool:
    """As it has inside a non-reentrant checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_passed_on(op: Any) -> bool:
    """Whether a mode's `__torch_dispatch__` is calling the op, below autograd. Ours turns the second key on again."""
    if op is torch.ops.aten.detach.default:  # autograd hands this one straight to the mode, and sets no key
        return True
    keys = torch._C.DispatchKey.PythonTLSSnapshot, torch._C.DispatchKey.ADInplaceOrView
    return all(map(torch._C._dispatch_tls_is_dispatch_key_excluded, keys))


def unobserved(function: Function) -> Function:
    """`function`, run where no dispatch mode of a user's sees its ops."""

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not _mode_count():
            return function(*args, **kwargs)
        modes = []
        try:
            while _users_innermost_mode() is not None:
                modes.append(_python_dispatch._pop_mode())
            return function(*args, **kwargs)
        finally:
            for mode in reversed(modes):
                _python_dispatch._push_mode(mode)

    return cast(Function, run)
