"""Keeps heads and features split in a graph, where eager mode would pass ShardedTensors.

A traced layer joins its result, and the next one takes its own part again. This moves each `own_part` back through the
ops before it, so that they compute only that part, until it meets the `join` and both go. Each choice depends on all
ranks' spans and on whole shapes, so ranks that trace the same code keep the same joins.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from sharded.comm.transports.slots import resized
from sharded.fx.aliases import Aliases
from sharded.fx.compiling.layer_ops import join, norm_of_part, own_part, spans_of_rank
from sharded.fx.compiling.rules import Part, Parts, operand_parts, resize
from sharded.fx.nodes import argument, first, follow_with, group_name, insert, kind_of, replace, tensor_of
from sharded.fx.norms import whole_norm
from sharded.fx.sizes import without_guards


def keep_parts_split(graph: Graph) -> None:
    aliases, end = Aliases(graph), graph.output_node()

    def is_rewritten(value: Node, after: Node) -> bool:
        return aliases.is_written(value, after, end)

    for taker in graph.find_nodes(op="call_function", target=own_part):
        if is_rewritten(taker, taker):  # the op gives a copy, but it is about to become a view
            aliases.join(follow_with(taker, "clone"), taker)
    for node in reversed(graph.nodes):
        takers = [user for user in node.users if user.target is own_part]
        if node.target is join:
            if not is_rewritten(node, node) and not is_rewritten(first(node), node):
                _cancel(node, takers)
        elif takers and not is_rewritten(node, node) and not aliases.writes_visibly(node):
            _compute_part(node, takers)
    for taker in graph.find_nodes(op="call_function", target=own_part):
        _as_slices(taker, must_copy=is_rewritten(first(taker), taker))


def _part_of(node: Node) -> Part:
    """What an `own_part` takes, or what a `join` is given."""
    return Part(argument(node, 1), tuple(argument(node, 2)))


def _needs_whole(user: Node, value: Node, dim: int) -> bool:
    """Whether `user` would notice if `value` were shorter in `dim`."""
    if kind_of(user) == "to":
        return first(user) is value  # `type_as` takes only a dtype from its other operand
    if kind_of(user) != "size":
        return True
    if (asked := argument(user, 1, "dim")) is not None:
        dims = [asked] if user.users else []
    else:
        picks = (each for each in user.users if each.users or each.target is not operator.getitem)
        dims = [pick.args[1] if pick.target is operator.getitem else None for pick in picks]
    return any(not isinstance(each, int) or each % tensor_of(value).ndim == dim for each in dims)


def _cancel(joined: Node, takers: list[Node]) -> None:
    """A join that nothing reads goes too, such as that of attention weights which nobody asked for."""
    part, local = _part_of(joined), first(joined)
    for taker in takers:
        if _part_of(taker) == part:
            replace(taker, local)
    if not any(_needs_whole(user, joined, part.dim) for user in joined.users):
        replace(joined, local)


def _compute_part(node: Node, takers: list[Node]) -> None:
    """Makes `node` compute only the part that all its readers take, if its op allows."""
    part, rank = _part_of(takers[0]), argument(takers[0], 3)
    others = [user for user in node.users if user not in takers]
    if any(_part_of(each) != part for each in takers) or not part.is_on_all_ranks():
        return
    if any(_needs_whole(user, node, part.dim) for user in others):
        return
    parts = operand_parts(node, part) or _split_norm(node, part)
    if parts is None:
        return
    for operand, operand_part in parts.items():
        arguments = operand, operand_part.dim, list(operand_part.spans), rank
        taker = insert(node, own_part, *arguments, value=_recorded_part(operand, operand_part, rank))
        node.replace_input_with(operand, taker)
    value = _recorded_part(node, part, rank)
    resize(node, part.dim, value.shape[part.dim])
    node.meta["val"] = node.meta["example_value"] = value
    for taker in takers:
        replace(taker, node)


def _split_norm(node: Node, part: Part) -> Parts:
    """A norm over the part's own dim exchanges statistics instead, if its input was split as in eager mode."""
    norm = whole_norm(node)
    if not norm or norm.is_fused or norm.dims != 1 or tensor_of(norm.x).dtype is not tensor_of(node).dtype:
        return None
    joined = _join_before(norm.x, part)
    if joined is None:
        return None
    settings = norm.weight, norm.bias, norm.eps, norm.centered, norm.weight_offset
    node.op, node.target = "call_function", norm_of_part
    node.args, node.kwargs = (norm.x, *settings, list(part.spans), group_name(joined)), {}
    return {norm.x: part}


def _join_before(value: Node, part: Part) -> Node | None:
    """A join that this part of `value` could be followed back to."""
    found = [(value, part)]
    for node, its_part in found:  # the list grows on the way
        if node.target is join and _part_of(node) == its_part:
            return node
        found += [each for each in (operand_parts(node, its_part) or {}).items() if each not in found]
    return None


def _recorded_part(node: Node, part: Part, rank: int) -> Any:
    whole = tensor_of(node)
    with without_guards(*whole.shape):
        length = sum(stop - start for start, stop in spans_of_rank(part.spans, rank))
        return whole.new_empty(resized(whole.shape, part.dim, length))


def _as_slices(taker: Node, must_copy: bool) -> None:
    """Torch's own ops need no copy, and a compiler can fuse them."""
    graph, whole, (dim, spans) = taker.graph, first(taker), _part_of(taker)
    rank = argument(taker, 3)
    with graph.inserting_before(taker):
        parts = [
            graph.call_method("narrow", (whole, dim, start, stop - start)) for start, stop in spans_of_rank(spans, rank)
        ]
        local = graph.call_function(torch.cat, (parts, dim)) if must_copy or len(parts) > 1 else parts[0]
    local.meta = dict(taker.meta)
    replace(taker, local)
