"""Follows values through a graph, past the nodes that only copy, reshape or cast them."""

from collections.abc import Collection, Iterator
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.fx import Graph, Node

from sharded import compat, dynamo
from sharded.fx.aliases import Aliases
from sharded.fx.nodes import argument, first, holds, is_size_query, kind_of, name_of, results, second, tensor_of
from sharded.fx.sizes import same_shape

_RETURN_THEIR_TARGET = {"copy_", "add_", "sub_", "mul_", "div_", "truediv_", "_c10d_functional::all_reduce_"}
_REDUCTIONS = {int(getattr(dist.ReduceOp, name.upper())): name for name in ("sum", "avg", "product", "min", "max")}
_HARMLESS = ("clone", "view", "to", "getitem", "copy")


def _make_functional(node: Node) -> None:
    """Replaces a `dist.all_reduce` with the functional collective and its wait, if they can stand for it.

    `make_fx` records that call with a list of tensors, and with its group and reduction as attributes of the module.
    It returns a list of tensors and a handle to wait on.
    """
    graph = node.graph
    tensors = first(node)
    attributes = [argument(node, 1), argument(node, 2)]
    result_lists = results(node, 0)
    handles = results(node, 1)
    items = [user for result_list in result_lists for user in result_list.users]
    if graph.owning_module is None or len(tensors) != 1 or any(each.op != "get_attr" for each in attributes):
        return
    group, reduction = (attrgetter(each.target)(graph.owning_module) for each in attributes)
    if reduction.op() not in _REDUCTIONS:
        return
    if any(handle.users for handle in handles) or any(kind_of(item) != "getitem" for item in items):
        return
    with graph.inserting_before(node):
        arguments = tensors[0], _REDUCTIONS[reduction.op()], dist.ProcessGroup.unbox(group).group_name
        started = graph.create_node(
            "call_function", dynamo.functional_collective("all_reduce_"), arguments, name="all_reduce"
        )
        done = graph.call_function(dynamo.functional_collective("wait_tensor"), (started,))
    started.meta["val"] = done.meta["val"] = tensor_of(tensors[0])
    for item in items:
        item.replace_all_uses_with(done)
    for old in *items, *result_lists, *handles, node, *attributes:
        if not old.users:
            graph.erase_node(old)


def _read_from_last_writers(graph: Graph) -> None:
    """Has each reader of a tensor name the last node that wrote it. Dynamo goes on using the old name."""
    creator_of: dict[Node, Node] = {}  # for each write in place, the node that first made the tensor
    last_writer_of: dict[Node, Node] = {}  # by that creator
    for node in graph.nodes:
        for source in node.all_input_nodes:
            creator = creator_of.get(source, source)
            last_writer = last_writer_of.get(creator, source)
            if last_writer is not source:
                node.replace_input_with(source, last_writer)
        waits_in_place = kind_of(node) == "wait" and first(node) in creator_of
        if (name_of(node) in _RETURN_THEIR_TARGET or waits_in_place) and tensor_of(first(node)) is not None:
            creator = creator_of.get(first(node), first(node))
            creator_of[node] = creator
            last_writer_of[creator] = node


def is_idle_dropout(node: Node) -> bool:
    if kind_of(node) != "dropout":
        return False
    return argument(node, 2, "train", "training", default=True) is False or argument(node, 1, "p") == 0


class Trail(NamedTuple):
    """The way back from a value to the node that computed it."""

    reader: Node
    between: list[Node]  # the nodes between the two, the last one first
    origin: Node

    @property
    def start(self) -> Node:
        """The node that the reader takes as its input."""
        return self.between[0] if self.between else self.origin

    def edges(self) -> Iterator[tuple[Node, Node]]:
        """Each value, and the node that reads it."""
        return zip([*self.between, self.origin], [self.reader, *self.between], strict=True)

    def casts(self) -> list[torch.dtype]:
        """The dtypes that the value is cast to, in order."""
        if not self.between:
            return []
        dtypes = [tensor_of(node).dtype for node in [self.origin, *reversed(self.between)]]
        return [new for old, new in pairwise(dtypes) if new is not old]


class Flow:
    """A graph and its aliases. Making one rewrites the ways in which tracers record a write in place into one."""

    def __init__(self, graph: Graph, transparent_ops: Collection[Any] = ()) -> None:
        self.graph = graph
        self._markers = [compat.op_packet(op) for op in transparent_ops]
        for node in list(graph.nodes):
            if name_of(node) == "c10d::allreduce_":
                _make_functional(node)
        _read_from_last_writers(graph)
        self.aliases = Aliases(graph, self.is_marker)

    def is_marker(self, node: Node) -> bool:
        """Whether it calls one of the user's `transparent_ops`."""
        return node.op == "call_function" and compat.op_packet(node.target) in self._markers

    def source(self, node: Node, exact: bool = False) -> Node | None:
        """The input whose elements `node` passes on. With `exact`, in the same shape and without rounding."""
        kind = kind_of(node)
        if self.is_marker(node) and node.all_input_nodes:
            source = node.all_input_nodes[0]
        elif kind in ("wait", "clone", "view", "to") or is_idle_dropout(node):
            source = first(node)
        elif kind == "copy":
            source = second(node)
        else:
            return None
        before = tensor_of(source)
        after = tensor_of(node)
        if before is None or after is None:
            if exact or not isinstance(source, Node):
                return None
            return source  # whoever needs the shapes will object
        if before.device != after.device or (kind == "view" and before.dtype is not after.dtype):
            return None
        if exact and not holds(after.dtype, before.dtype):
            return None
        if kind == "view" and not exact:
            return source
        return source if same_shape(before.shape, after.shape) else None

    def trail(self, value: Node, reader: Node, exact: bool = False) -> Trail:
        """Follows `value`, an input of `reader`, back for as long as `source` finds one."""
        between = []
        while (source := self.source(value, exact)) is not None:
            between.append(value)
            value = source
        return Trail(reader, between, value)

    def is_disturbed(self, trail: Trail) -> bool:
        """Whether a write changes the value on its way, or a node on the way writes what others can see."""
        return any(
            self.aliases.is_written(value, value, reader) or self.aliases.writes_visibly(value)
            for value, reader in trail.edges()
        )

    def is_idle(self, node: Node) -> bool:
        """Whether it only checks metadata, or makes something that nothing needs."""
        if kind_of(node) == "_assert_tensor_metadata":
            return True
        is_harmless = kind_of(node) in _HARMLESS or self.is_marker(node) or is_size_query(node) or is_idle_dropout(node)
        return is_harmless and not self.aliases.writes_visibly(node) and all(map(self.is_idle, node.users))

    def readers(self, node: Node) -> list[Node]:
        """The users that need the elements of `node`."""
        return [user for user in node.users if not self.is_idle(user) and not is_size_query(user)]

    def erase_if_unused(self, node: Node) -> bool:
        """Erases `node` and its users if they are all idle. The caller must know that `node` has no side effect."""
        if not all(map(self.is_idle, node.users)):
            return False
        for user in list(node.users):
            if user in node.users:  # else it went with an earlier one
                self.erase_if_unused(user)
        self.graph.erase_node(node)
        return True
