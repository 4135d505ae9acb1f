"""Runs each reduce-scatter → add → norm → all-gather of a rewritten graph as one call of `sequence_norm`.

The graph keeps the separate ops, which later rewrites and other tools can read. Only the code made from it is fused.
"""

import operator
from typing import Any

from torch.fx import Graph, Node

from sharded import compat
from sharded.fx import ops
from sharded.fx.aliases import Aliases
from sharded.fx.nodes import first, group_name, kind_of, results, second, tensor_of
from sharded.fx.norms import whole_norm

MARK = "sequence_parallel"  # in the `meta` of the norms and gathers that the pass made, whose shapes are known to fit


def _fuse(node: Node, aliases: Aliases) -> None:
    graph, norm = node.graph, whole_norm(node)
    if norm is None:
        return
    add = node if norm.is_fused else norm.x if kind_of(norm.x) == "add" and not norm.x.kwargs else None
    operands = sorted([first(add), second(add)]) if add else [norm.x]
    scatters = [each for each in operands if each.target is ops.reduce_scatter and min(each.users) is (add or node)]
    scatters = [each for each in scatters if not add or len(each.users) == 1]
    if not scatters or len({tensor_of(each).dtype for each in operands}) > 1 or len(set(operands)) < len(operands):
        return
    scatter = scatters[-1]
    residual = next((each for each in operands if each is not scatter), None)
    if aliases.is_written(first(scatter), scatter, node) or (residual and aliases.is_written(residual, add, node)):  # type: ignore[arg-type]
        return
    if norm.gives_tuple:
        normed, totals = results(node, 0), results(node, 1)
    else:
        normed, totals = [node], [] if norm.is_fused else [add or scatter]
    if any(user < node for total in totals for user in total.users):
        return
    users = [user for each in normed for user in each.users]
    gather = len(users) == 1 and users[0].target is ops.gather_tokens
    with graph.inserting_before(node):
        parameters = norm.weight, norm.bias, norm.eps, norm.centered, norm.dims
        step = graph.call_function(
            ops.reduce_scatter_norm, (first(scatter), residual, *parameters, gather, group_name(scatter))
        )
        for index, old in enumerate([users if gather else normed, totals]):
            new = graph.call_function(operator.getitem, (step, index))
            for each in old:
                new.meta = each.meta
                each.replace_all_uses_with(new)
    for old_node in sorted({*(users if gather else []), *normed, *totals, node, add or node, scatter}, reverse=True):
        graph.erase_node(old_node)


def fused(graph: Graph) -> Graph:
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    copy.set_codegen(compat.graph_codegen(graph))
    marked = [node for node in copy.nodes if node.meta.get(MARK)]
    for node in marked:
        if node.target is ops.all_gather:
            node.target = ops.gather_tokens
    aliases = Aliases(copy)
    for node in [node for node in marked if node.target is not ops.gather_tokens]:
        _fuse(node, aliases)
    for node in list(copy.nodes):
        if kind_of(node) == "sym_size" and not node.users:
            copy.erase_node(node)
    return copy


class FusingGraph(Graph):
    def python_code(self, *args: Any, **kwargs: Any) -> Any:
        return fused(self).python_code(*args, **kwargs)

    def __deepcopy__(self, memo: Any = None) -> Graph:
        copy = super().__deepcopy__(memo)
        copy.__class__ = FusingGraph
        return copy
