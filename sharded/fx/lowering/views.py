"""Leaves the views that a graph returns to eager code, which takes them after the graph has run.

So they are true views or snapshots of their bases, as if nothing had been compiled.
"""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from sharded import compat, dynamo
from sharded.errors import ShardingError
from sharded.fx.nodes import name_of, recorded
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import is_snapshot, local_of, share_memory, unguarded

_RESHAPES_IN_PLACE = re.compile(r"(t|transpose|swapaxes|swapdims|(un)?squeeze|as_strided|resize(_as)?|set|detach)_")


class ReturnedViews:
    """It reads the graph's ops, so make it before those are wrapped."""

    def __init__(self, module: GraphModule) -> None:
        self._module, self._views = module, _views_in(module.graph)
        self._firsts: dict[int, Node] = {}  # an op such as `mul_` returns its operand
        for node in module.graph.nodes:
            if type(recorded(node)) is ShardedTensor or node in self._views:
                self._firsts.setdefault(id(recorded(node)), node)
        late = [self._first(each) for each in results_of(module) if self._first(each) in self._views]
        for node in late:  # which grow meanwhile
            late += [
                each for each in map(self._first, node.all_input_nodes) if each in self._views and each not in late
            ]
        self.can_wait = all(map(_is_the_same_later, late)) and not _may_be_changed(module.graph, late)

    def _first(self, node: Node) -> Node:
        return self._firsts.get(id(recorded(node)), node)

    def split(self) -> tuple[GraphModule, Callable[..., Sequence[Any]] | None]:
        """The module that gives their bases, and what makes the results from its inputs followed by its outputs."""
        return _split(self._module, self._views, self._first)


def _is_the_same_later(node: Node) -> bool:
    """A tensor that serves as an index may be written meanwhile, and so may the base of a snapshot."""
    try:
        for each in _tensors(recorded(node)):
            if type(each) is ShardedTensor:
                local_of(each)
    except ShardingError:
        return False
    return picks_result(node) or len(_operands(node)) == 1 or name_of(node).endswith("_as")


def picks_result(node: Node) -> bool:
    """Whether it takes one of the several results of an op."""
    return node.target is operator.getitem and isinstance(recorded(node.all_input_nodes[0]), tuple | list)


def _may_be_changed(graph: Graph, late: list[Node]) -> bool:
    """Whether an op gives one of these views, or its base, a hook or another shape."""
    values = {id(each) for node in late for each in (*_tensors(recorded(node)), *_operands(node))}
    changes = (
        node for node in graph.nodes if "hook" in str(node.target) or _RESHAPES_IN_PLACE.fullmatch(name_of(node))
    )
    return any(id(each) in values for node in changes for each in _operands(node))


def _split(module: GraphModule, views: set[Node], first: Callable[[Node], Node]) -> tuple[GraphModule, Any]:
    graph = module.graph
    late = Graph()
    bases: list[Node] = []
    inputs = graph.find_nodes(op="placeholder")
    copies = {node: late.placeholder(f"input_{at}") for at, node in enumerate(inputs)}

    def copy(node: Node) -> Node:
        node = first(node)
        if node not in copies and node in views:
            copies[node] = _copy_in_its_grad_mode(node, late, copy)
        elif node not in copies:
            copies[node] = late.placeholder(f"base_{len(bases)}")
            bases.append(node)
        return copies[node]

    results = results_of(module)
    late.output(torch.fx.map_arg(results, copy))
    if list(results) == bases:
        return module, None
    early = Graph()
    early.graph_copy(graph, kept := {})  # type: ignore[var-annotated]
    early.output(tuple(kept[each] for each in bases))
    for node in reversed(graph.nodes):
        if node in views and first(node) is node and not kept[node].users:
            early.erase_node(kept[node])
    return GraphModule(module, early), GraphModule(module, late).forward


def results_of(module: GraphModule) -> Any:
    return module.graph.output_node().args[0]


def _copy_in_its_grad_mode(node: Node, graph: Graph, copy: Callable[[Node], Node]) -> Node:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copy)
    if not any(each.requires_grad for each in _operands(node)):
        return graph.create_node(node.op, node.target, args, kwargs)
    function, records = as_function(node), any(each.requires_grad for each in _tensors(recorded(node)))

    def take_view(*args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(records):
            return function(*args, **kwargs)

    return graph.call_function(take_view, args, kwargs)


def as_function(node: Node) -> Callable[..., Any]:
    name = node.target
    if callable(name):
        return name
    return lambda first, /, *args, **kwargs: getattr(first, name)(*args, **kwargs)


def _views_in(graph: Graph) -> set[Node]:
    """Views and snapshots of ShardedTensors, shards of those, and ShardedTensors that keep a plain tensor's memory."""
    views: set[Node] = set()
    for node in graph.nodes:
        if node.op not in ("call_function", "call_method") or dynamo.is_higher_order_op(node.target):
            continue
        if picks_result(node):
            is_view = node.all_input_nodes[0] in views
        else:
            operands, follows_view = _operands(node), not views.isdisjoint(node.all_input_nodes)
            results = _tensors(recorded(node))
            is_view = any(_is_view(result, each, follows_view) for result in results for each in operands)
        if is_view:
            views.add(node)
    return views


def _is_view(result: Any, operand: Any, follows_view: bool) -> bool:
    kinds = {type(result) is ShardedTensor, type(operand) is ShardedTensor}
    if result is operand or (kinds == {False} and not follows_view):
        return False
    if kinds == {True}:
        return share_memory(result, operand) or is_snapshot(result)
    return storage_of(result) == storage_of(operand)


def storage_of(tensor: Tensor) -> int:
    buffer = local_of(unguarded(tensor)) if type(tensor) is ShardedTensor else tensor
    return compat.storage_id(buffer) if buffer.layout is torch.strided else id(buffer)


def _operands(node: Node) -> list[Tensor]:
    return _tensors([recorded(each) for each in node.all_input_nodes])


def _tensors(value: Any) -> list[Tensor]:
    return [each for each in compat.tree_leaves(value) if isinstance(each, Tensor)]
