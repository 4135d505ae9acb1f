"""The nodes by which code that Dynamo reads leaves work to eager code of ours. `fx/lowering/` runs them."""

import ctypes
from collections.abc import Callable
from types import MethodType
from typing import Any
from weakref import WeakValueDictionary

import torch

from sharded.dynamo import constant_in_graphs, eagerly, is_exporting, one_node

# A node holds only tensors and literals, so it names any other object by a reference.
_REFERENCE = "the object at "
_objects: WeakValueDictionary[int, Any] = WeakValueDictionary()


def _reference(value: Any) -> Any:
    if value is None or isinstance(value, (torch.Tensor, int, float, str, torch.dtype, torch.SymInt)):
        return value
    if isinstance(value, (tuple, list)):
        return tuple([_reference(each) for each in value])
    parts = (value.__func__, value.__self__) if isinstance(value, MethodType) else (value,)
    return _name_of(*[id(each) for each in parts])  # asking for the id makes Dynamo guard on it


@constant_in_graphs
def _name_of(*addresses: int) -> str:
    """In torch 2.11 it can't be given the objects themselves, which Dynamo holds meanwhile."""
    for address in addresses:
        _objects[address] = ctypes.cast(address, ctypes.py_object).value
    return _REFERENCE + " ".join(map(str, addresses))


def _resolved(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_resolved, value))
    if not (isinstance(value, str) and value.startswith(_REFERENCE)):
        return value
    first, *owner = (_objects[int(each)] for each in value.removeprefix(_REFERENCE).split())
    return MethodType(first, *owner) if owner else first


@one_node
def call_marker(function: str, *args: Any) -> Any:
    return _resolved(function)(*map(_resolved, args))


@one_node
def context_marker(slot: str, *maker: Any) -> None:
    """`fx/lowering/nodes.py` acts on it."""


@one_node
def enclosing_marker(owner: str) -> None:
    """`fx/lowering/program.py` acts on it."""


MARKERS = call_marker, context_marker, enclosing_marker


def in_graph(function: Callable[..., Any], /, *args: Any) -> Any:
    """A call that Dynamo makes one node of, and doesn't read. It may depend only on arguments that never change."""
    if not torch.compiler.is_dynamo_compiling():
        return function(*args)
    if is_exporting():  # a stored program can't hold a reference
        return eagerly(function, *args)
    return call_marker(*[_reference(each) for each in (function, *args)])


def set_context(slot: str, *maker: Any) -> None:
    """Later nodes run inside `maker[0](*maker[1:])`, until the slot is set again. Without a maker, it is emptied."""
    if torch.compiler.is_dynamo_compiling():
        context_marker(slot, *[_reference(each) for each in maker])


def enclose_graph(owner: Any) -> None:
    """The whole graph runs inside `owner.round_run`, and is traced inside `owner.round_tracing`."""
    enclosing_marker(_reference(owner))


def enclosing(module: torch.fx.GraphModule) -> list[Any]:
    graphs = (each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule))
    nodes = (node for graph in graphs for node in graph.find_nodes(op="call_function", target=enclosing_marker))
    return list(dict.fromkeys(_resolved(node.args[0]) for node in nodes))
