"""Lets a known block pass plain local tensors from its column layers to its row layer, which saves dispatching.

That is right only while no other code can see them. So a block looks at each call, and passes ShardedTensors if it
finds a hook or a foreign module inside. A user's hook thus gets ShardedTensors or whole tensors, never a piece.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from sharded import compat

_GLOBAL_HOOKS = compat.global_forward_hook_tables()


class Block:
    """Stands in for a module's `forward`. `is_trusted` says which hooks may see local tensors."""

    local = False  # true only during a call, so a layer that is called by itself gives a ShardedTensor

    def __init__(self, module: nn.Module, is_trusted: Callable[[Any], bool]) -> None:
        self._is_trusted = is_trusted
        self.head_sizes: dict[nn.Module, int] = {}  # of the modules inside that see attention's heads
        self._forward = forward_of(module)
        self._modules = list(module.modules())
        self._children = [compat.child_table(each) for each in self._modules]
        self._hooks = [table for each in self._modules[1:] for table in compat.forward_hook_tables(each)]
        self._known = [dict(table) for table in self._children], self._code()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.local = self._is_private()
        try:
            return self._forward(*args, **kwargs)
        finally:
            self.local = False

    def _code(self) -> list[tuple]:
        own, *inner = self._modules  # its own instance's `forward` is this object, or a wrapper around it
        return [(type(own), type(own).forward)] + [
            (type(each), type(each).forward, each.__dict__.get("forward")) for each in inner
        ]

    def _is_private(self) -> bool:
        """Whether the block's modules and their code are as they were, and only trusted hooks look on."""
        if (self._children, self._code()) != self._known:
            return False
        tables = self._hooks + _GLOBAL_HOOKS
        return not any(tables) or all(self._is_trusted(hook) for table in tables for hook in table.values())


def forward_of(module: nn.Module) -> Callable[..., Any]:
    """Unlike the bound method, this follows later changes to the class."""
    return vars(module).get("forward") or partial(_class_forward, module)


def _class_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)
