"""Rewrites a match. Each local node goes where its original stood, so no read moves past a write.

Whatever else reads a value that is now split gets one all-gather of it, so the graph is right after every rewrite.
`keep_residuals_split` then drops the gathers that are only sliced again.
"""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from sharded.fx import ops
from sharded.fx.flow import Flow
from sharded.fx.fusion import MARK, REPLACES_TORCHS
from sharded.fx.matching import Match, Matcher, Term
from sharded.fx.nodes import argument, first, group_name, is_size_query, kind_of, recorded, results, tensor_of
from sharded.fx.sizes import memory_order, same_shape, same_size, without_guards

aten = torch.ops.aten


def _emit(before: Node, op: Any, *args: Any, value: Any, **kwargs: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    node.meta["val"] = value
    return node


def _like(node: Node, shape: Any = None, dtype: torch.dtype | None = None) -> Any:
    tensor = tensor_of(node)
    shape = tensor.shape if shape is None else shape
    with without_guards(*shape):
        return tensor.new_empty(shape, dtype=dtype)


def _cast(before: Node, node: Node, dtype: torch.dtype) -> Node:
    if tensor_of(node).dtype is dtype:
        return node
    return _emit(before, aten._to_copy.default, node, dtype=dtype, value=_like(node, dtype=dtype))


def _pick(before: Node, node: Node, index: int, value: Any) -> Node:
    return _emit(before, operator.getitem, node, index, value=value)


class _Rows(NamedTuple):
    local: Node
    whole: Node  # an earlier node with the shape of the gathered rows
    tokens: Node


class Rewrite:
    def __init__(self, matcher: Matcher, match: Match) -> None:
        self.matcher, self.flow, self.match, self.norm = matcher, matcher.flow, match, match.norm
        self.piece = ops.piece_shape(match.shape, match.dim, match.group)
        self.split: dict[Node, _Rows] = {}  # for each all-reduce and add

    def run(self) -> None:
        norm = self.norm
        rows = self._rows(self.match.root)
        normed = self._normalize(rows.local)
        result, *totals = self._results()
        self.split.pop(norm.last, None)  # a fused op, whose sum is known by another node
        self.split.update(dict.fromkeys(totals, rows))
        old = {norm.last, result, *totals, *norm.inner}
        for term in self.match.root.walk():
            if term.is_reduced or term.addends:
                old.update(term.trail.steps, [term.trail.origin])
        readers = self.flow.readers(result)
        if len(readers) == 1 and self._narrows(readers[0], result):  # then fewer bytes travel
            result = readers[0]
            old.add(result)
            self._gather(result, rows._replace(local=_cast(result, normed, tensor_of(result).dtype)), result)
        else:
            self._gather(result, rows._replace(local=normed), result)
        for node in sorted(old, reverse=True):
            self._retire(node, rows)
        self._merge_add(normed, keep_sum=bool(totals))

    def _view(self, before: Node, node: Node, shape: torch.Size, like: Node | None = None) -> Node:
        if same_shape(tensor_of(like or node).shape, shape):
            return node
        sizes = [
            size if isinstance(size, int) else _emit(before, aten.sym_size.int, *size, value=length)
            for size, length in zip(self.matcher.view_sizes(shape) or (), shape, strict=True)
        ]
        return _emit(before, aten.reshape.default, node, sizes, value=_like(like or node, shape))

    def _rows(self, term: Term) -> _Rows:
        """This rank's tokens of a term that holds an all-reduce."""
        origin = term.trail.origin
        if origin not in self.split:
            self.split[origin] = self._scatter(origin) if term.is_reduced else self._add(origin, term.addends)
        rows = self.split[origin]
        for dtype in term.trail.casts():
            rows = rows._replace(local=_cast(term.trail.reader, rows.local, dtype))
        return rows

    def _scatter(self, all_reduce: Node) -> _Rows:
        """A view after a sum is the sum of the views, so any view on the way moves in front."""
        shape, dim = self.match.shape, self.match.dim
        whole = self._view(all_reduce, first(all_reduce), shape, like=all_reduce)
        tokens = _emit(all_reduce, aten.sym_size.int, whole, dim, value=shape[dim])
        local = _emit(all_reduce, ops.reduce_scatter, whole, dim, self.match.group, value=_like(all_reduce, self.piece))
        return _Rows(local, whole, tokens)

    def _add(self, add: Node, addends: list[Term]) -> _Rows:
        reduced = [self._rows(term) if term.all_reduces() else None for term in addends]
        some = next(rows for rows in reduced if rows)
        a, b = (
            rows.local if rows else self._slice(add, term, some) for rows, term in zip(reduced, addends, strict=True)
        )
        alpha = argument(add, 2, "alpha", default=1) if kind_of(add) == "add" else 1
        value = _like(a, dtype=torch.promote_types(tensor_of(a).dtype, tensor_of(b).dtype))
        options = {} if alpha == 1 else {"alpha": alpha}
        return some._replace(local=_emit(add, aten.add.Tensor, a, b, value=value, **options))

    def _slice(self, add: Node, residual: Term, rows: _Rows) -> Node:
        whole = self._view(add, residual.trail.start, self.match.shape)
        arguments = whole, self.match.dim, rows.tokens, self.match.group
        return _emit(add, ops.slice_tokens, *arguments, value=_like(whole, self.piece))

    def _normalize(self, local: Node) -> Node:
        norm, at = self.norm, self.norm.last
        weight, bias = norm.weight, norm.bias
        result = None if norm.is_fused else tensor_of(next(iter(results(at, 0)), None) if norm.gives_tuple else at)
        # Under autocast, even a norm that is one op may give a wider dtype than it gets.
        if norm.dtype or (result is not None and result.dtype is not tensor_of(local).dtype):
            dtype = norm.dtype or result.dtype  # type: ignore[union-attr]
            local = _cast(at, local, dtype)
            weight, bias = (each and _cast(at, each, dtype) for each in (weight, bias))
        if not norm.centered and (weight or norm.dims == 1):
            normed = _emit(at, ops.rms_norm, local, weight, norm.eps, value=_like(local))
        else:
            row = [
                size if isinstance(size, int) else _emit(at, aten.sym_size.int, local, dim, value=size)
                for dim, size in list(enumerate(self.piece))[-norm.dims :]
            ]
            op, parameters = (aten.layer_norm, (weight, bias)) if norm.centered else (aten.rms_norm, (weight,))
            normed = _emit(at, op.default, local, row, *parameters, norm.eps, value=_like(local))
        normed.meta.update({MARK: True, REPLACES_TORCHS: kind_of(at) in ("layer_norm", "rms_norm")})
        return normed

    def _results(self) -> list[Node]:
        """One node for the normed value, and one for the sum if the norm returns it."""
        node = self.norm.last
        if not self.norm.gives_tuple:
            return [node]
        values = recorded(node) if isinstance(recorded(node), tuple | list) else (None, None)
        users, after, picks = list(node.users), node.next, []
        for index in range(2 if self.norm.is_fused else 1):
            old = results(node, index)
            picks.append(_pick(after, node, index, next((tensor_of(each) for each in old), values[index])))
            self.flow.aliases.join(picks[-1], node)
            for each in old:
                each.replace_all_uses_with(picks[-1])
        for user in users:
            if kind_of(user) != "getitem" or user.users:  # it takes the whole tuple
                user.args, user.kwargs = map_arg(
                    (user.args, user.kwargs), lambda each: tuple(picks) if each is node and self.norm.is_fused else each
                )
        return picks

    def _narrows(self, cast: Node, source: Node) -> bool:
        before, after = tensor_of(source), tensor_of(cast)
        is_cast = (
            kind_of(cast) == "to" and before is not None and after is not None and self.flow.source(cast) is source
        )
        is_steady = not self.flow.aliases.is_written(source, source, cast)
        return is_cast and is_steady and after.itemsize < before.itemsize and not self.flow.aliases.is_reshaped(cast)

    def _gather(self, old: Node, rows: _Rows, before: Node) -> None:
        """Gives the users of `old` the gathered rows, in its shape and with its strides."""
        match, was = self.match, tensor_of(old)
        arguments = rows.local, match.dim, rows.tokens, match.group
        new = _emit(before, ops.all_gather, *arguments, value=_like(rows.local, match.shape))
        new.meta[MARK] = True
        if was is not None:
            new = self._view(before, new, was.shape)
            if order := memory_order(was):
                new = _emit(before, ops.restride, new, order, value=was)
        self.flow.aliases.join(new, old)
        old.replace_all_uses_with(new)

    def _retire(self, node: Node, rows: _Rows) -> None:
        """Erases a node of the old computation, unless something else reads it."""
        value = tensor_of(node)
        if value is not None and same_shape(value.shape, self.match.shape):
            for user in [user for user in node.users if is_size_query(user) and rows.whole < user]:
                user.replace_input_with(node, rows.whole)
        if kind_of(node) == "wait":
            node.replace_all_uses_with(first(node))
        if not self.flow.erase_if_unused(node) and node in self.split:
            self._gather(node, self.split[node], min(node.users))
            self.flow.graph.erase_node(node)

    def _merge_add(self, normed: Node, keep_sum: bool) -> None:
        add = first(normed)
        if normed.target is not ops.rms_norm or kind_of(add) != "add" or add.kwargs or min(add.users) is not normed:
            return
        x, residual = sorted(add.args, key=lambda operand: operand.target is not ops.reduce_scatter)
        arguments, value = (x, residual, *normed.args[1:]), tensor_of(normed)
        if len(add.users) == 1 and not keep_sum:
            fused = result = _emit(normed, ops.add_rms_norm, *arguments, value=value)
        else:
            fused = _emit(normed, ops.add_rms_norm2, *arguments, value=(value, tensor_of(add)))
            result = _pick(normed, fused, 0, value)
            add.replace_all_uses_with(_pick(normed, fused, 1, tensor_of(add)))
        fused.meta.update({MARK: True, REPLACES_TORCHS: normed.meta[REPLACES_TORCHS]})
        normed.replace_all_uses_with(result)
        self.flow.graph.erase_node(normed)
        self.flow.graph.erase_node(add)


def _rows_of_gather(node: Node, gather: Node) -> Node | None:
    """The input of `gather` in the shape of the slice `node`, if it holds the same elements."""
    local, dim, piece = first(gather), argument(gather, 1, "dim"), tensor_of(node).shape
    before, after, at = tensor_of(gather).shape, tensor_of(first(node)).shape, node.args[1]
    if group_name(gather) != group_name(node) or not same_size(before[dim], after[at]):
        return None
    if not same_size(math.prod(before[:dim]), math.prod(after[:at])):
        return None
    if same_shape(before, after):
        return local
    sizes = [
        -1 if index == at else size for index, size in enumerate(piece)
    ]  # [1, tokens, hidden] and [tokens, hidden]
    is_static = all(isinstance(size, int) and size for size in sizes)
    return _emit(node, aten.reshape.default, local, sizes, value=_like(local, piece)) if is_static else None


def keep_residuals_split(flow: Flow) -> None:
    """Replaces each slice of a gathered tensor with the rows that were gathered."""
    for node in flow.graph.find_nodes(op="call_function", target=ops.slice_tokens):
        trail = flow.trail(first(node), node)
        gather = trail.origin
        if kind_of(gather) != "sharded::all_gather" or flow.is_disturbed(trail):
            continue
        if any(
            tensor_of(each) is None or flow.aliases.is_reshaped(each) for each in [first(gather), gather, *trail.steps]
        ):
            continue
        if flow.aliases.is_written(first(gather), gather, max(node.users, default=node)):
            continue
        if (local := _rows_of_gather(node, gather)) is None:
            continue
        for dtype in trail.casts():
            local = _cast(node, local, dtype)
        node.replace_all_uses_with(local)
        flow.graph.erase_node(node)
        flow.erase_if_unused(gather)


def remove_dead_all_reduces(flow: Flow) -> list[Node]:
    """Erases the all-reduces that nothing reads, and returns them."""
    dead = []
    for node in [node for node in reversed(flow.graph.nodes) if kind_of(node) == "all_reduce"]:
        waits = [user for user in node.users if kind_of(user) == "wait"]
        readers = [user for each in (node, *waits) for user in each.users if user not in waits]
        if all(map(flow.is_idle, readers)) and not flow.aliases.writes_visibly(node):
            for each in *waits, node:
                flow.erase_if_unused(each)
            dead.append(node)
    return dead
