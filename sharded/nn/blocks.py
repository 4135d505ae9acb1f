"""Lets a known block pass plain local tensors from its column layers to its row layer, which saves dispatching.

That is right only while no other code can see them. So a block looks at each call, and passes ShardedTensors if it
finds a hook or a foreign module inside. A hook on any module thus gets ShardedTensors or whole tensors, never a piece.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

_ELEMENTWISE = (nn.Dropout, nn.GELU, nn.Identity, nn.ReLU, nn.SiLU, nn.Tanh)
_TRUSTED = ("transformers.", "sharded.nn.")


class Block:
    """Stands in for a module's `forward`."""

    local = False  # true only during a call, so a layer that is called by itself gives a ShardedTensor

    def __init__(self, module: nn.Module) -> None:
        self._forward = forward_of(module)
        self._classes = [(each, type(each), type(each).forward) for each in module.modules()]
        self._inner = [each for each in module.modules() if each is not module]
        self._children = [(each._modules, dict(each._modules)) for each in module.modules() if each._modules]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.local = self._is_private()
        try:
            return self._forward(*args, **kwargs)
        finally:
            self.local = False

    def _is_private(self) -> bool:
        for module, kind, forward in self._classes:
            if type(module) is not kind or kind.forward is not forward:
                return False
        for children, known in self._children:
            if children != known:
                return False
        for module in self._inner:
            if "forward" in vars(module) and not _is_trusted(module.forward):
                return False
            # Transformers' own hooks stay for good once hidden states were asked for, and only collect them.
            if (hooks := _forward_hooks(module)) and not all(map(_is_trusted, hooks)):
                return False
        return not _has_global_forward_hooks()


def forward_of(module: nn.Module) -> Callable[..., Any]:
    """Unlike the bound method, this follows later changes to the class."""
    return vars(module).get("forward") or partial(_class_forward, module)


def _class_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _forward_hooks(module: nn.Module) -> list:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def _has_global_forward_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def _is_trusted(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith(_TRUSTED)


def is_stock(block: nn.Module) -> bool:
    """Whether all the code in a block is known, and the plan has replaced every layer that has weights."""
    return all(
        type(module) in _ELEMENTWISE
        or type(module).__module__.startswith("sharded.nn.")
        or (_is_trusted(type(module)) and _is_trusted(module.forward) and not list(module.parameters(recurse=False)))
        for module in block.modules()
    )
