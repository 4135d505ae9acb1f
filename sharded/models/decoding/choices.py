"""Gives every rank rank 0's choice of a token, in decoding loops that have no hook for it.

Each such loop calls its logits processors and then chooses, with `argmax` or `multinomial`. So a torch function mode
watches from the end of the processors until the choice is made. It is off while the model runs.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sharded import compat
from sharded.comm import Group, tracing

_CHOICES = {torch.argmax, Tensor.argmax, torch.multinomial, Tensor.multinomial}
_DRAWS = {torch.rand_like}  # by which assisted sampling accepts a draft, before it chooses


class _SharesNextChoice(TorchFunctionMode):
    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group, self._has_chosen = group, False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._has_chosen or (func not in _CHOICES and func not in _DRAWS):
            return result
        self._has_chosen = func in _CHOICES
        with tracing.paused():
            return self._group.broadcast(result, 0, "choosing a token")


_mode: ContextVar[_SharesNextChoice | None] = ContextVar("mode", default=None)


def share_next_choice(group: Group) -> None:
    stop_sharing_choices()
    _mode.set(_SharesNextChoice(group).__enter__())


def stop_sharing_choices() -> None:
    if mode := _mode.get():
        _mode.set(None)
        compat.remove_function_mode(mode)
