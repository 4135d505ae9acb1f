"""Runs each reduce-scatter → add → norm → all-gather of a rewritten graph as one call of `sequence_norm`.

The graph keeps the separate ops, which later rewrites and other tools can read. Only the code made from it is fused.
"""

import operator
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from sharded import compat, dynamo
from sharded.fx import ops
from sharded.fx.aliases import Aliases
from sharded.fx.nodes import first, follow_with, group_name, kind_of, results, second, tensor_of
from sharded.fx.norms import NormNodes, whole_norm

MARK = "sequence_parallel"  # in the `meta` of the norms and gathers that the pass made, whose shapes are known to fit
MOVES_TOKENS = "moves_tokens"  # in the `meta` of the collectives and slices that the pass made
REPLACES_TORCHS = "replaces_torchs"  # in the `meta` of such a norm: whether torch's own op stood there


def in_torchs_dtype(normed: Tensor, centered: bool) -> Tensor:
    """Our ops keep their input's dtype, where autocast may widen the result of torch's norm."""
    if not compat.is_autocast_on():
        return normed
    torchs_norm = F.layer_norm if centered else F.rms_norm
    return normed.to(torchs_norm(normed.new_ones(1), [1]).dtype)


def _settle_dtype(result: Node, norm: NormNodes, is_ours: bool, replaces_torchs: bool) -> None:
    """Under any autocast, gives a norm's result the dtype that the norm which it replaces would have."""
    if is_ours and replaces_torchs:
        follow_with(result, in_torchs_dtype, norm.centered)
    elif not is_ours and not replaces_torchs:
        follow_with(result, "to", tensor_of(result).dtype)


def _operands(norm: NormNodes) -> tuple[Node, Node, Node | None] | None:
    """The nodes of the norm's input, of the reduce-scatter and of the residual, if one call can do their work."""
    if norm.is_fused:
        add = norm.last
    elif norm.x.target is ops.reduce_scatter:
        return norm.x, norm.x, None
    elif kind_of(norm.x) == "add" and not norm.x.kwargs:
        add = norm.x
    else:
        return None
    early, late = sorted([first(add), second(add)])
    if early is not late and tensor_of(early).dtype is tensor_of(late).dtype:
        for scatter, residual in (late, early), (early, late):
            if scatter.target is ops.reduce_scatter and len(scatter.users) == 1:
                return add, scatter, residual
    return None


def _normed_results(node: Node, norm: NormNodes) -> list[Node]:
    return results(node, 0) if norm.gives_tuple else [node]


def _replace_nodes(old_nodes: list[Node], new: Node) -> None:
    for old in old_nodes:
        new.meta = old.meta | {MOVES_TOKENS: False}
        old.replace_all_uses_with(new)


def _fuse(node: Node, norm: NormNodes, aliases: Aliases) -> Node | None:
    """Replaces a norm and its neighbours with one call, if they fit. Returns the new node that has the normed rows."""
    operands = _operands(norm)
    if operands is None:
        return None
    add, scatter, residual = operands
    # The call stands where the norm did, so it reads its operands later than the separate ops.
    if aliases.is_written(first(scatter), scatter, node):
        return None
    if residual is not None and aliases.is_written(residual, add, node):
        return None
    if norm.gives_tuple:
        totals = results(node, 1)
    elif norm.is_fused:
        totals = []
    else:
        totals = [add]
    if any(user < node for total in totals for user in total.users):  # they would need the sum before it exists
        return None

    normed = _normed_results(node, norm)
    users = [user for result in normed for user in result.users]
    gather = len(users) == 1 and users[0].target is ops.gather_tokens
    outputs = users if gather else normed
    graph = node.graph
    with graph.inserting_before(node):
        parameters = norm.weight, norm.bias, norm.eps, norm.centered, norm.dims, gather, group_name(scatter)
        call = graph.call_function(ops.reduce_scatter_norm, (first(scatter), residual, *parameters, norm.weight_offset))
        call.meta[MOVES_TOKENS] = True
        new_output = graph.call_function(operator.getitem, (call, 0))
        new_total = graph.call_function(operator.getitem, (call, 1))
    _replace_nodes(outputs, new_output)
    _replace_nodes(totals, new_total)
    for old in sorted({*outputs, *normed, *totals, node, add, scatter}, reverse=True):
        graph.erase_node(old)
    return new_output


def fused(graph: Graph) -> Graph:
    """A copy of a rewritten graph, with each norm that the pass made fused with its neighbours where possible."""
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    copy.set_codegen(dynamo.graph_codegen(graph))
    marked = [node for node in copy.nodes if node.meta.get(MARK)]
    for node in marked:
        if node.target is ops.all_gather:
            node.target = ops.gather_tokens  # which skips the exchange that checks `size`
    aliases = Aliases(copy)
    marked_norms = [node for node in marked if node.target is not ops.gather_tokens]
    for node in marked_norms:
        norm = whole_norm(node)
        if norm is None:
            continue
        is_ours = kind_of(node).startswith("sharded::")
        replaces_torchs = node.meta.get(REPLACES_TORCHS, False)
        if result := _fuse(node, norm, aliases):
            _settle_dtype(result, norm, is_ours=True, replaces_torchs=replaces_torchs)
        else:
            for result in _normed_results(node, norm):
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
