"""Which nodes of a graph may share memory, and when that memory may be written. In doubt, they do and it is."""

import inspect
import operator
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from sharded import compat
from sharded.fx.nodes import argument, first, kind_of, name_of, recorded, tensor_of

# Stands for the graph's inputs, parameters and buffers. The caller sees them, and any of them may be another.
_OUTSIDE = object()


@cache
def _overloads(name: str) -> list[Any]:
    namespace, _, short = name.rpartition("::")
    packet: Any = getattr(getattr(torch.ops, namespace or "aten"), short, None)
    return [getattr(packet, each) for each in packet.overloads()] if isinstance(packet, compat.OpOverloadPacket) else []


@cache
def _may_return_view(name: str) -> bool:
    marks = [each.alias_info for op in _overloads(name) for each in compat.op_schema(op).arguments]
    return not marks or any(mark and not mark.is_write for mark in marks)


@cache
def _changes_shape(name: str) -> bool:
    return name != "detach_" and any(torch.Tag.inplace_view in op.tags for op in _overloads(name))


@cache
def _written_parameters(op: Any) -> list[tuple[int, str]]:
    overloads = [op] if isinstance(op, compat.OpOverload) else _overloads(compat.op_name(op))
    return [(at, p.name) for each in overloads for at, p in enumerate(compat.op_schema(each).arguments) if p.is_write]


def _has_inplace_flag(node: Node) -> bool:
    if getattr(node.target, "__module__", None) != "torch.nn.functional" or not inspect.isfunction(node.target):
        return bool(node.kwargs.get("inplace"))
    return bool(inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments.get("inplace"))


def _written_by(node: Node, name: str) -> list[Node]:
    if not name or name.startswith("c10d::"):  # c10d's schemas don't mark what they write
        return node.all_input_nodes
    if isinstance(node.target, compat.OpOverload) or "::" in name:
        written = [argument(node, *parameter) for parameter in _written_parameters(node.target)]
    else:
        by_name = name in ("setitem", "setattr") or (
            name.endswith("_") and node.target not in (operator.and_, operator.or_)
        )
        written = [first(node) if by_name or _has_inplace_flag(node) else None, node.kwargs.get("out")]
    found: list[Node] = []
    torch.fx.map_arg(written, found.append)
    return found


def _storages(node: Node) -> set[int]:
    tensors = [leaf for leaf in compat.tree_leaves(recorded(node)) if isinstance(leaf, Tensor)]
    return {compat.storage_id(tensor) for tensor in tensors if tensor.layout is torch.strided}


def _holds_no_tensor(node: Node) -> bool:
    value = recorded(node)
    return value is not None and not any(isinstance(leaf, Tensor) for leaf in compat.tree_leaves(value))


def _changes_dtype(cast: Node) -> bool:
    before, after = tensor_of(first(cast)), tensor_of(cast)
    return before is not None and after is not None and before.dtype is not after.dtype


def _shared_with(node: Node, name: str) -> list[Node]:
    """The inputs whose memory the result may use."""
    kind = kind_of(node)
    if kind == "div" or (kind == "to" and _changes_dtype(node)):
        return []
    if kind in ("view", "to", "wait", "dropout") or (kind == "clone" and name != "clone"):
        return [first(node)]  # these return their input at some strides or dtypes
    if not name or _may_return_view(name):
        return node.all_input_nodes
    mine = _storages(node)  # composite ops don't always mark their views
    return [source for source in node.all_input_nodes if mine & _storages(source)]


class Aliases:
    """Sorts nodes into sets that may share memory, in one walk. Nodes compare by their place in the graph."""

    def __init__(self, graph: Graph, is_marker: Callable[[Node], bool] = lambda node: False) -> None:
        self._parent: dict[Any, Any] = {}
        self._last_use: dict[Any, Node] = {_OUTSIDE: list(graph.nodes)[-1]}
        self._visible: set[Node] = set()
        writes = [(target, node) for node in graph.nodes for target in self._add(node, is_marker(node))]
        self._writes: dict[Any, list[Node]] = defaultdict(list)
        for target, node in writes:
            self._writes[self._set_of(target)].append(node)
        self._reshaped = {self._set_of(target) for target, node in writes if _changes_shape(name_of(node))}

    def _add(self, node: Node, is_marker: bool) -> list[Any]:
        self._last_use[node] = max(node.users, default=node)
        if node.op == "output":
            return []
        name = name_of(node)
        written: list[Any]
        shared: list[Any]
        if node.op in ("placeholder", "get_attr"):
            written, shared = [], [_OUTSIDE]
        elif is_marker:
            written, shared = [], list(node.all_input_nodes)
        else:
            written = [*_written_by(node, name), *([] if name else [_OUTSIDE])]
            written = [each for each in written if each is _OUTSIDE or not _holds_no_tensor(each)]
            shared = written or _shared_with(node, name)
        if written:
            if name and all(self._last_use[self._set_of(target)] <= node for target in written):
                return written  # nothing looks at the old names again, so the result is as good as a new tensor
            self._visible.add(node)
        if not _holds_no_tensor(node):
            for source in shared:
                if source is _OUTSIDE or not _holds_no_tensor(source):
                    self.join(node, source)
        return written

    def _set_of(self, node: Any) -> Any:
        root = node
        while root in self._parent:
            root = self._parent[root]
        while node is not root:
            self._parent[node], node = root, self._parent[node]
        return root

    def join(self, node: Node, other: Any) -> None:
        mine, theirs = self._set_of(node), self._set_of(other)
        if mine is not theirs:
            self._parent[mine] = theirs
            self._last_use[theirs] = max(self._last_use[theirs], self._last_use.get(mine, node))

    def is_written(self, value: Node, after: Node, before: Node) -> bool:
        writes = self._writes.get(self._set_of(value), [])
        index = bisect_right(writes, after)
        return index < len(writes) and writes[index] < before

    def writes_visibly(self, node: Node) -> bool:
        """Whether anything but its own result can show what it writes."""
        return node in self._visible

    def is_reshaped(self, value: Node) -> bool:
        """Whether an op such as `t_` may have changed the shape that was recorded for it."""
        return self._set_of(value) in self._reshaped
