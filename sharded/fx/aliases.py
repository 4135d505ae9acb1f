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
    """The overloads of the op that `name_of` calls `name`, or none if there is no such op."""
    namespace, _, short_name = name.rpartition("::")
    if not namespace:
        namespace = "aten"
    packet: Any = getattr(getattr(torch.ops, namespace), short_name, None)
    if not isinstance(packet, compat.OpOverloadPacket):
        return []
    return [getattr(packet, overload) for overload in packet.overloads()]


@cache
def _may_return_view(name: str) -> bool:
    alias_infos = [parameter.alias_info for op in _overloads(name) for parameter in compat.op_schema(op).arguments]
    if not alias_infos:  # there is no schema to tell
        return True
    return any(info and not info.is_write for info in alias_infos)


@cache
def _changes_shape(name: str) -> bool:
    return name != "detach_" and any(torch.Tag.inplace_view in op.tags for op in _overloads(name))


@cache
def _written_parameters(op: Any) -> list[tuple[int, str]]:
    """The position and the name of each parameter that the op's schemas mark as written."""
    overloads = [op] if isinstance(op, compat.OpOverload) else _overloads(compat.op_name(op))
    written = []
    for overload in overloads:
        for position, parameter in enumerate(compat.op_schema(overload).arguments):
            if parameter.is_write:
                written.append((position, parameter.name))
    return written


def _has_inplace_flag(node: Node) -> bool:
    if getattr(node.target, "__module__", None) != "torch.nn.functional" or not inspect.isfunction(node.target):
        return bool(node.kwargs.get("inplace"))
    return bool(inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments.get("inplace"))


def _writes_first_argument(node: Node, name: str) -> bool:
    """For a function or a method, which has no schema to say so."""
    if name in ("setitem", "setattr"):
        return True
    if name.endswith("_") and node.target not in (operator.and_, operator.or_):
        return True
    return _has_inplace_flag(node)


def _written_by(node: Node, name: str) -> list[Node]:
    """The inputs that `node` may write."""
    if not name or name.startswith("c10d::"):  # c10d's schemas don't mark what they write
        return node.all_input_nodes
    if isinstance(node.target, compat.OpOverload) or "::" in name:
        written = [argument(node, *parameter) for parameter in _written_parameters(node.target)]
    elif _writes_first_argument(node, name):
        written = [first(node), node.kwargs.get("out")]
    else:
        written = [node.kwargs.get("out")]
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
    before = tensor_of(first(cast))
    after = tensor_of(cast)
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
    storages = _storages(node)  # composite ops don't always mark their views
    return [source for source in node.all_input_nodes if storages & _storages(source)]


class Aliases:
    """Sorts nodes into sets that may share memory, in one walk. Nodes compare by their place in the graph."""

    def __init__(self, graph: Graph, is_marker: Callable[[Node], bool] = lambda node: False) -> None:
        # A union-find forest. Each set goes by its root, which is a node or `_OUTSIDE`.
        self._parent: dict[Any, Any] = {}
        self._last_use: dict[Any, Node] = {_OUTSIDE: list(graph.nodes)[-1]}
        self._visible_writers: set[Node] = set()
        writes = []
        for node in graph.nodes:
            for target in self._add(node, is_marker(node)):
                writes.append((target, node))
        # Only now are the sets complete.
        self._writers: dict[Any, list[Node]] = defaultdict(list)
        self._reshaped = set()
        for target, node in writes:
            self._writers[self._set_of(target)].append(node)
            if _changes_shape(name_of(node)):
                self._reshaped.add(self._set_of(target))

    def _add(self, node: Node, is_marker: bool) -> list[Any]:
        """Joins `node` with whatever may share its memory, and returns what it may write."""
        self._last_use[node] = max(node.users, default=node)
        if node.op == "output":
            return []
        name = name_of(node)
        written: list[Any] = []
        shared: list[Any]
        if node.op in ("placeholder", "get_attr"):
            shared = [_OUTSIDE]
        elif is_marker:
            shared = list(node.all_input_nodes)
        else:
            written = [target for target in _written_by(node, name) if not _holds_no_tensor(target)]
            if not name:  # unknown code may write any parameter or buffer
                written.append(_OUTSIDE)
            shared = written if written else _shared_with(node, name)
        if written:
            if name and all(self._last_use[self._set_of(target)] <= node for target in written):
                return written  # nothing looks at the old names again, so the result is as good as a new tensor
            self._visible_writers.add(node)
        if not _holds_no_tensor(node):
            for source in shared:
                if source is _OUTSIDE or not _holds_no_tensor(source):
                    self.join(node, source)
        return written

    def _set_of(self, node: Any) -> Any:
        root = node
        while root in self._parent:
            root = self._parent[root]
        while node is not root:  # shortens the path for the next search
            parent = self._parent[node]
            self._parent[node] = root
            node = parent
        return root

    def join(self, node: Node, other: Any) -> None:
        """Notes that the two may share memory."""
        root = self._set_of(node)
        other_root = self._set_of(other)
        if root is not other_root:
            self._parent[root] = other_root
            self._last_use[other_root] = max(self._last_use[other_root], self._last_use.get(root, node))

    def is_written(self, value: Node, after: Node, before: Node) -> bool:
        """Whether a node that lies strictly between `after` and `before` may write the memory of `value`."""
        writers = self._writers.get(self._set_of(value), [])
        index = bisect_right(writers, after)
        return index < len(writers) and writers[index] < before

    def writes_visibly(self, node: Node) -> bool:
        """Whether anything but its own result can show what it writes."""
        return node in self._visible_writers

    def is_reshaped(self, value: Node) -> bool:
        """Whether an op such as `t_` may have changed the shape that was recorded for it."""
        return self._set_of(value) in self._reshaped
