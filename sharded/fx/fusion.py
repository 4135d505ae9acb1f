"""Runs each reduce-scatter → add → norm → all-gather of a rewritten graph as one call of `sequence_norm`.

The graph keeps the separate ops, which later rewrites and other tools can read. Only the code made from it is fused.
"""

import operator
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from sharded import compat
from sharded.fx import ops
from sharded.fx.aliases import Aliases
from sharded.fx.nodes import first, group_name, kind_of, results, second, tensor_of
from sharded.fx.norms import NormNodes, whole_norm

MARK = "sequence_parallel"  # in the `meta` of the norms and gathers that the pass made, whose shapes are known to fit
REPLACES_TORCHS = "replaces_torchs"  # in the `meta` of such a norm: whether torch's own op stood there


def in_torchs_dtype(normed: Tensor, centered: bool) -> Tensor:
    """Our ops keep their input's dtype, where autocast may widen the result of torch's norm."""
    if not compat.is_autocast_on():
        return normed
    return normed.to((F.layer_norm if centered else F.rms_norm)(normed.new_ones(1), [1]).dtype)


def _settle_dtype(result: Node, norm: NormNodes, is_ours: bool, replaces_torchs: bool) -> None:
    """Under any autocast, gives a norm's result the dtype that the norm which it replaces would have."""
    users, graph = list(result.users), result.graph
    with graph.inserting_after(result):
        if is_ours and replaces_torchs:
            cast = graph.call_function(in_torchs_dtype, (result, norm.centered))
        elif not is_ours and not replaces_torchs:
            cast = graph.call_method("to", (result, tensor_of(result).dtype))
        else:
            return
    cast.meta = {"val": tensor_of(result)}
    for user in users:
        user.replace_input_with(result, cast)


def _operands(norm: NormNodes) -> tuple[Node, Node, Node | None] | None:
    """The node that has the sum, the reduce-scatter that only it needs, and the residual, if they fit one step."""
    if not norm.is_fused and norm.x.target is ops.reduce_scatter:
        return norm.x, norm.x, None
    if not norm.is_fused and (kind_of(norm.x) != "add" or norm.x.kwargs):
        return None
    add = norm.last if norm.is_fused else norm.x
    early, late = sorted([first(add), second(add)])
    if early is not late and tensor_of(early).dtype is tensor_of(late).dtype:
        for scatter, residual in (late, early), (early, late):
            if scatter.target is ops.reduce_scatter and len(scatter.users) == 1:
                return add, scatter, residual
    return None


def _fuse(node: Node, norm: NormNodes, aliases: Aliases) -> Node | None:
    """The new node that has the normed rows, if the norm and its neighbours fit one step."""
    graph = node.graph
    if (operands := _operands(norm)) is None:
        return None
    add, scatter, residual = operands
    if aliases.is_written(first(scatter), scatter, node) or (residual and aliases.is_written(residual, add, node)):
        return None
    if norm.gives_tuple:
        normed, totals = results(node, 0), results(node, 1)
    else:
        normed, totals = [node], [] if norm.is_fused else [add]
    if any(user < node for total in totals for user in total.users):
        return None
    users = [user for each in normed for user in each.users]
    gather = len(users) == 1 and users[0].target is ops.gather_tokens
    with graph.inserting_before(node):
        parameters = norm.weight, norm.bias, norm.eps, norm.centered, norm.dims
        step = graph.call_function(
            ops.reduce_scatter_norm, (first(scatter), residual, *parameters, gather, group_name(scatter))
        )
        picks = [graph.call_function(operator.getitem, (step, index)) for index in range(2)]
        for new, old in zip(picks, [users if gather else normed, totals], strict=True):
            for each in old:
                new.meta = each.meta
                each.replace_all_uses_with(new)
    for old_node in sorted({*(users if gather else []), *normed, *totals, node, add, scatter}, reverse=True):
        graph.erase_node(old_node)
    return picks[0]


def fused(graph: Graph) -> Graph:
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    copy.set_codegen(compat.graph_codegen(graph))
    marked = [node for node in copy.nodes if node.meta.get(MARK)]
    for node in marked:
        if node.target is ops.all_gather:
            node.target = ops.gather_tokens  # which skips the exchange that checks `size`
    aliases = Aliases(copy)
    for node in [node for node in marked if node.target is not ops.gather_tokens]:
        if (norm := whole_norm(node)) is None:
            continue
        is_ours, replaces_torchs = str(kind_of(node)).startswith("sharded::"), node.meta.get(REPLACES_TORCHS, False)
        if result := _fuse(node, norm, aliases):
            _settle_dtype(result, norm, True, replaces_torchs)
        else:
            for result in results(node, 0) if norm.gives_tuple else [node]:
                _settle_dtype(result, norm, is_ours, replaces_torchs)
    for node in list(copy.nodes):
        if kind_of(node) == "sym_size" and not node.users:
            copy.erase_node(node)
    return copy


class FusingGraph(Graph):
    """What a rewritten graph becomes, so that it stays fused through `recompile` and `deepcopy`."""

    def python_code(self, *args: Any, **kwargs: Any) -> Any:
        return fused(self).python_code(*args, **kwargs)

    def __deepcopy__(self, memo: Any = None) -> Graph:
        copy = super().__deepcopy__(memo)
        copy.__class__ = FusingGraph
        return copy
