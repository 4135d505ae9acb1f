"""Lets a known block pass plain local tensors from its column layers to its row layer, which saves dispatching.

That is right only while no other code can see them. So a block looks at each call, and passes ShardedTensors if it
finds a hook or a foreign module inside. A user's hook thus gets ShardedTensors or whole tensors, never a piece.

A wrapper around a column or row layer, such as an adapter, is the exception. It alone gets and gives ShardedTensors,
and the block converts at its edge.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from sharded import compat, dynamo
from sharded.nn import traced

_global_hooks = cache(compat.global_hook_tables)


class BlockLayer(nn.Module):
    """A column or row layer, at which a block's local tensors start or end."""

    _block: Block | None = None
    _sibling_index: int | None = None  # its place among the block's siblings
    in_features: int
    out_features: int

    def _call_wrapper(self, wrapper: nn.Module, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Takes and gives what this layer does in a local block, but runs `wrapper`, which sees no local tensor."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        # Or a copy of one layer would drag its whole block along. A copy of the block claims its layers again.
        return super().__getstate__() | {"_block": None}


class Block:
    """Stands in for a module's `forward`. `is_trusted` says which hooks may see local tensors."""

    local = False  # true only during a call, so a layer that is called by itself gives a ShardedTensor
    records = False  # the call is local, and autograd sees it
    siblings: Any = None
    in_wrapper = False  # the call is local, but a wrapper around one of the layers is running

    def __init__(self, module: nn.Module, is_trusted: Callable[[Any], bool]) -> None:
        self._is_trusted = is_trusted
        self.head_sizes: dict[nn.Module, int] = {}  # of the modules inside that see attention's heads
        self._forward = forward_of(module)
        self._modules = list(module.modules())
        self._children = [compat.child_table(each) for each in self._modules]
        self._hooks = [table for each in self._modules[1:] for table in compat.hook_tables(each)]
        self._known_code = self._code()
        self._known_children = self._last_children = [dict(table) for table in self._children]
        self._edges: list[_Edge] | None = []  # None if there is a foreign module that is no wrapper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() and traced.must_run_eagerly():
            return dynamo.eagerly(self, *args, **kwargs)
        self.local = self._is_private()
        edges = (self.local and self._edges) or ()
        try:
            for edge in edges:
                edge.stand_in()
            return self._forward(*args, **kwargs)
        finally:
            self.local = False
            if self.siblings is not None:
                self.siblings.forget()
            for edge in edges:
                edge.step_back()

    @property
    def shares_products(self) -> bool:
        """A wrapper may give its layer another input, or not call it at all."""
        return self.local and not (self._edges or self.records)

    def as_it_was(self) -> nn.Module:
        """A shallow copy of the block's modules, without the wrappers that they have got since, and without us."""
        copies: dict[Any, nn.Module] = {each: copy.copy(each) for each in self._modules}
        for twin, children in zip(copies.values(), self._known_children, strict=True):
            vars(twin).pop("forward", None)
            vars(twin)["_modules"] = {name: copies.get(each) for name, each in children.items()}
        return copies[self._modules[0]]

    def __getstate__(self) -> tuple[dict[str, Any], list[BlockLayer]]:
        return vars(self), [each for each in self._modules if isinstance(each, BlockLayer) and each._block is self]

    def __setstate__(self, state: tuple[dict[str, Any], list[BlockLayer]]) -> None:
        attributes, layers = state
        vars(self).update(attributes)
        for layer in layers:
            vars(layer)["_block"] = self

    def _code(self) -> list[tuple]:
        own, *inner = self._modules  # its own instance's `forward` is this object, or a wrapper around it
        return [(type(own), type(own).forward)] + [
            (type(each), type(each).forward, each.__dict__.get("forward")) for each in inner
        ]

    @dynamo.constant_in_graphs
    def _is_private(self) -> bool:
        """Whether its modules and their code are as they were, wrappers aside, and only trusted hooks look on."""
        if self._children != self._last_children:
            self._last_children, self._edges = [dict(table) for table in self._children], self._find_edges()
        if self._edges is None or self._code() != self._known_code:
            return False
        tables = self._hooks + _global_hooks()
        return not any(tables) or all(self._is_trusted(hook) for table in tables for hook in table.values())

    def _find_edges(self) -> list[_Edge] | None:
        edges = []
        for table, known in zip(self._children, self._known_children, strict=True):
            if table.keys() != known.keys():
                return None
            for name, layer in known.items():
                if table[name] is layer or _wraps_whole_layer(table[name], layer):
                    continue
                if not _wraps(table[name], layer):
                    return None
                if layer._block is self:  # and not a block inside this one
                    edges.append(_Edge(self, table, name, layer))
        return edges


def _wraps(module: nn.Module | None, layer: nn.Module | None) -> bool:
    """Whether `module` holds the layer, or a copy of it."""
    if module is None or not isinstance(layer, BlockLayer):
        return False
    alike = (each for each in module.modules() if isinstance(each, BlockLayer))
    return any((each.in_features, each.out_features) == (layer.in_features, layer.out_features) for each in alike)


def _wraps_whole_layer(module: nn.Module | None, layer: nn.Module | None) -> bool:
    """A linear layer that is not split gets whole tensors even in a local call, so its wrapper needs no edge."""
    if isinstance(layer, BlockLayer):  # whose split parameters an export hides
        return False
    if module is None or not isinstance(layer, nn.Linear) or layer not in module.modules():
        return False
    return all(type(each) is nn.Parameter for each in module.parameters())


class _Edge:
    """Takes a wrapper's place during a local call. Unlike a hook, it also shields the wrapper's own hooks."""

    def __init__(self, block: Block, table: dict[str, Any], name: str, layer: BlockLayer) -> None:
        self._block, self._table, self._name, self._layer, self._wrapper = block, table, name, layer, table[name]

    def stand_in(self) -> None:
        self._table[self._name] = self

    def step_back(self) -> None:
        self._table[self._name] = self._wrapper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block = self._block
        if not block.local:  # its attention has changed its mind
            return self._wrapper(*args, **kwargs)
        block.local, block.in_wrapper = False, True
        try:
            return self._layer._call_wrapper(self._wrapper, *args, **kwargs)
        finally:
            block.local, block.in_wrapper = True, False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # a copy is still empty when `copy` looks for its methods
            raise AttributeError(name)
        return getattr(self._wrapper, name)


def forward_of(module: nn.Module) -> Callable[..., Any]:
    """Unlike the bound method, this follows later changes to the class."""
    return vars(module).get("forward") or partial(_class_forward, module)


def _class_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)
