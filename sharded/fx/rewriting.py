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
from sharded.fx.fusion import MARK, MOVES_TOKENS, REPLACES_TORCHS
from sharded.fx.matching import Match, Matcher, Term
from sharded.fx.nodes import (
    argument,
    first,
    group_name,
    insert,
    is_size_query,
    kind_of,
    recorded,
    replace,
    results,
    tensor_of,
)
from sharded.fx.sizes import memory_order, same_shape, same_size, without_guards

aten = torch.ops.aten


def _move(before: Node, op: Any, *args: Any, value: Any) -> Node:
    node = insert(before, op, *args, value=value)
    node.meta[MOVES_TOKENS] = True
    return node


def _like(node: Node, shape: Any = None, dtype: torch.dtype | None = None) -> Any:
    """A value to record: like that of `node`, but contiguous, and in another shape or dtype if one is given."""
    tensor = tensor_of(node)
    if shape is None:
        shape = tensor.shape
    with without_guards(*shape):
        return tensor.new_empty(shape, dtype=dtype)


def _cast(before: Node, node: Node, dtype: torch.dtype) -> Node:
    if tensor_of(node).dtype is dtype:
        return node
    return insert(before, aten._to_copy.default, node, dtype=dtype, value=_like(node, dtype=dtype))


def _pick(before: Node, node: Node, index: int, value: Any) -> Node:
    return insert(before, operator.getitem, node, index, value=value)


class _Rows(NamedTuple):
    """A value that is now split by tokens."""

    local: Node  # this rank's tokens
    whole: Node  # an earlier node with the shape of the gathered rows
    tokens: Node  # their number on all ranks together


class Rewrite:
    """Builds the split form of one match beside the old nodes, and then erases those."""

    def __init__(self, matcher: Matcher, match: Match) -> None:
        self.matcher = matcher
        self.flow = matcher.flow
        self.match = match
        self.norm = match.norm
        self.local_shape = ops.piece_shape(match.shape, match.dim, match.group_name)
        self.rows_by_node: dict[Node, _Rows] = {}  # for each old all-reduce and add

    def run(self) -> None:
        norm = self.norm
        rows = self._rows(self.match.root)
        normed = self._normalize(rows.local)
        result, *totals = self._results()
        self.rows_by_node.pop(norm.last, None)  # a fused op, whose sum is known by another node
        for total in totals:
            self.rows_by_node[total] = rows
        old = {norm.last, result, *totals, *norm.inner}
        for term in self.match.root.walk():
            if term.is_reduced or term.addends:
                old.update([term.trail.origin, *term.trail.between])

        readers = self.flow.readers(result)
        if len(readers) == 1 and self._narrows(readers[0], result):  # casting first, fewer bytes travel
            result = readers[0]
            old.add(result)
            local_result = _cast(result, normed, tensor_of(result).dtype)
        else:
            local_result = normed
        self._gather(result, rows._replace(local=local_result), before=result)
        for node in sorted(old, reverse=True):
            self._retire(node, rows)
        self._merge_add(normed, keep_sum=bool(totals))

    def _view(self, before: Node, node: Node, shape: torch.Size, like: Node | None = None) -> Node:
        """`node` in the given shape. If `like` is given, its recorded value stands for that of `node`."""
        if like is None:
            like = node
        if same_shape(tensor_of(like).shape, shape):
            return node
        sizes = [
            source if isinstance(source, int) else insert(before, aten.sym_size.int, *source, value=length)
            for source, length in zip(self.matcher.view_sizes(shape) or (), shape, strict=True)
        ]
        return insert(before, aten.reshape.default, node, sizes, value=_like(like, shape))

    def _rows(self, term: Term) -> _Rows:
        """This rank's tokens of a term that holds an all-reduce."""
        origin = term.trail.origin
        if origin not in self.rows_by_node:
            self.rows_by_node[origin] = self._scatter(origin) if term.is_reduced else self._add(origin, term.addends)
        rows = self.rows_by_node[origin]
        for dtype in term.trail.casts():
            rows = rows._replace(local=_cast(term.trail.reader, rows.local, dtype))
        return rows

    def _scatter(self, all_reduce: Node) -> _Rows:
        """Emits the reduce-scatter that replaces an all-reduce."""
        match = self.match
        # A view after a sum is the sum of the views, so any view on the way moves in front.
        whole = self._view(all_reduce, first(all_reduce), match.shape, like=all_reduce)
        tokens = insert(all_reduce, aten.sym_size.int, whole, match.dim, value=match.shape[match.dim])
        value = _like(all_reduce, self.local_shape)
        local = _move(all_reduce, ops.reduce_scatter, whole, match.dim, match.group_name, value=value)
        return _Rows(local, whole, tokens)

    def _add(self, add: Node, addends: list[Term]) -> _Rows:
        """Emits `add` on this rank's tokens. At least one addend holds an all-reduce, and any other is sliced."""
        addend_rows = [self._rows(term) if term.all_reduces() else None for term in addends]
        reduced_rows = next(rows for rows in addend_rows if rows is not None)
        left, right = (
            rows.local if rows else self._slice(add, term, reduced_rows.tokens)
            for term, rows in zip(addends, addend_rows, strict=True)
        )
        alpha = argument(add, 2, "alpha", default=1) if kind_of(add) == "add" else 1
        options = {} if alpha == 1 else {"alpha": alpha}
        value = _like(left, dtype=torch.promote_types(tensor_of(left).dtype, tensor_of(right).dtype))
        return reduced_rows._replace(local=insert(add, aten.add.Tensor, left, right, value=value, **options))

    def _slice(self, add: Node, residual: Term, tokens: Node) -> Node:
        """Emits this rank's tokens of a residual that every rank holds whole."""
        whole = self._view(add, residual.trail.start, self.match.shape)
        arguments = whole, self.match.dim, tokens, self.match.group_name
        return _move(add, ops.slice_tokens, *arguments, value=_like(whole, self.local_shape))

    def _norm_dtype(self, local: Node) -> torch.dtype | None:
        """The dtype to which the norm's operands must be cast, or None if they can stay as they are."""
        norm = self.norm
        if norm.dtype is not None:
            return norm.dtype
        if norm.is_fused:
            return None
        # Under autocast, even a norm that is one op may give a wider dtype than it gets.
        normed = results(norm.last, 0) if norm.gives_tuple else [norm.last]
        result = tensor_of(normed[0]) if normed else None
        if result is None or result.dtype is tensor_of(local).dtype:
            return None
        return result.dtype

    def _normalized_shape(self, local: Node) -> list[int | Node]:
        """The sizes of the dims that the norm covers, as torch's norms take them."""
        return [
            size if isinstance(size, int) else insert(self.norm.last, aten.sym_size.int, local, dim, value=size)
            for dim, size in list(enumerate(self.local_shape))[-self.norm.dims :]
        ]

    def _normalize(self, local: Node) -> Node:
        """Emits the norm of this rank's tokens, as a single op."""
        norm = self.norm
        operands: list[Any] = [local, norm.weight, norm.bias]
        if dtype := self._norm_dtype(local):
            operands = [each and _cast(norm.last, each, dtype) for each in operands]
        local, weight, bias = operands
        arguments: tuple
        if norm.centered:
            op = aten.layer_norm.default
            arguments = self._normalized_shape(local), weight, bias, norm.eps
        elif norm.weight_offset:
            op = ops.offset_rms_norm
            arguments = weight, norm.eps, norm.weight_offset
        elif weight is None and norm.dims != 1:  # without a weight, our op covers only the last dim
            op = aten.rms_norm.default
            arguments = self._normalized_shape(local), weight, norm.eps
        else:
            op = ops.rms_norm
            arguments = weight, norm.eps
        normed = insert(norm.last, op, local, *arguments, value=_like(local))
        normed.meta[MARK] = True
        normed.meta[REPLACES_TORCHS] = kind_of(norm.last) in ("layer_norm", "rms_norm")
        return normed

    def _results(self) -> list[Node]:
        """One node for the old norm's normed value, and one for the sum if it returns that too."""
        node = self.norm.last
        if not self.norm.gives_tuple:
            return [node]
        values = recorded(node)
        if not isinstance(values, tuple | list):
            values = None, None
        users = list(node.users)
        following = node.next
        picks = []
        for index in range(2 if self.norm.is_fused else 1):
            old_picks = results(node, index)
            value = tensor_of(old_picks[0]) if old_picks else values[index]
            pick = _pick(following, node, index, value)
            self.flow.aliases.join(pick, node)
            for old_pick in old_picks:
                old_pick.replace_all_uses_with(pick)
            picks.append(pick)

        def unpacked(operand: Node) -> Any:
            return tuple(picks) if operand is node and self.norm.is_fused else operand

        for user in users:
            if kind_of(user) != "getitem" or user.users:  # it takes the whole tuple
                user.args, user.kwargs = map_arg((user.args, user.kwargs), unpacked)
        return picks

    def _narrows(self, cast: Node, source: Node) -> bool:
        """Whether `cast` only casts `source` to a smaller dtype, and so may as well come before the gather."""
        before = tensor_of(source)
        after = tensor_of(cast)
        if kind_of(cast) != "to" or before is None or after is None or self.flow.source(cast) is not source:
            return False
        if self.flow.aliases.is_written(source, source, cast) or self.flow.aliases.is_reshaped(cast):
            return False
        return after.itemsize < before.itemsize

    def _gather(self, old: Node, rows: _Rows, before: Node) -> None:
        """Gives the users of `old` the gathered rows, in its shape and with its strides."""
        match = self.match
        old_value = tensor_of(old)
        arguments = rows.local, match.dim, rows.tokens, match.group_name
        new = _move(before, ops.all_gather, *arguments, value=_like(rows.local, match.shape))
        new.meta[MARK] = True
        if old_value is not None:
            new = self._view(before, new, old_value.shape)
            if order := memory_order(old_value):
                new = insert(before, ops.restride, new, order, value=old_value)
        self.flow.aliases.join(new, old)
        old.replace_all_uses_with(new)

    def _retire(self, node: Node, rows: _Rows) -> None:
        """Erases a node of the old computation if it can. Other readers of an all-reduce or an add get a gather."""
        value = tensor_of(node)
        if value is not None and same_shape(value.shape, self.match.shape):
            for user in list(node.users):
                if is_size_query(user) and rows.whole < user:  # a size is no reason to gather
                    user.replace_input_with(node, rows.whole)
        if kind_of(node) == "wait":
            node.replace_all_uses_with(first(node))
        is_erased = self.flow.erase_if_unused(node)
        if not is_erased and node in self.rows_by_node:
            self._gather(node, self.rows_by_node[node], before=min(node.users))
            self.flow.graph.erase_node(node)

    def _merge_add(self, normed: Node, keep_sum: bool) -> None:
        """Turns a new add and the new `rms_norm` after it into `add_rms_norm` or `add_rms_norm2`."""
        add = first(normed)
        if normed.target is not ops.rms_norm or kind_of(add) != "add" or add.kwargs or min(add.users) is not normed:
            return
        x, residual = add.args
        if x.target is not ops.reduce_scatter and residual.target is ops.reduce_scatter:
            x, residual = residual, x
        _, weight, eps = normed.args
        value = tensor_of(normed)
        if len(add.users) == 1 and not keep_sum:
            fused = insert(normed, ops.add_rms_norm, x, residual, weight, eps, value=value)
            result = fused
        else:
            fused = insert(normed, ops.add_rms_norm2, x, residual, weight, eps, value=(value, tensor_of(add)))
            result = _pick(normed, fused, 0, value)
            add.replace_all_uses_with(_pick(normed, fused, 1, tensor_of(add)))
        fused.meta[MARK] = True
        fused.meta[REPLACES_TORCHS] = normed.meta[REPLACES_TORCHS]
        replace(normed, result)
        self.flow.graph.erase_node(add)


def _rows_of_gather(node: Node, gather: Node) -> Node | None:
    """The input of `gather` in the shape of the slice `node`, if it holds the same elements."""
    local = first(gather)
    local_shape = tensor_of(node).shape
    gathered_shape = tensor_of(gather).shape
    gathered_dim = argument(gather, 1, "dim")
    sliced_shape = tensor_of(first(node)).shape
    sliced_dim = argument(node, 1)
    if group_name(gather) != group_name(node) or not same_size(gathered_shape[gathered_dim], sliced_shape[sliced_dim]):
        return None
    if not same_size(math.prod(gathered_shape[:gathered_dim]), math.prod(sliced_shape[:sliced_dim])):
        return None
    if same_shape(gathered_shape, sliced_shape):
        return local
    # A view lies between them, as from [1, tokens, hidden] to [tokens, hidden].
    sizes = [-1 if dim == sliced_dim else size for dim, size in enumerate(local_shape)]
    if not all(isinstance(size, int) and size != 0 for size in sizes):  # the -1 could not be inferred
        return None
    return insert(node, aten.reshape.default, local, sizes, value=_like(local, local_shape))


def keep_residuals_split(flow: Flow) -> None:
    """Replaces each slice of a gathered tensor with the rows that were gathered."""
    for node in flow.graph.find_nodes(op="call_function", target=ops.slice_tokens):
        trail = flow.trail(first(node), node)
        gather = trail.origin
        if kind_of(gather) != "sharded::all_gather" or flow.is_disturbed(trail):
            continue
        on_the_way = [first(gather), gather, *trail.between]
        if any(tensor_of(each) is None or flow.aliases.is_reshaped(each) for each in on_the_way):
            continue
        last_reader = max(node.users, default=node)
        if flow.aliases.is_written(first(gather), gather, last_reader):
            continue
        local = _rows_of_gather(node, gather)
        if local is None:
            continue
        for dtype in trail.casts():
            local = _cast(node, local, dtype)
        replace(node, local)
        flow.erase_if_unused(gather)


def remove_dead_all_reduces(flow: Flow) -> list[Node]:
    """Erases the all-reduces that nothing reads, and returns them."""
    dead = []
    # From the last, since erasing one may leave an earlier one unread.
    all_reduces = [node for node in reversed(flow.graph.nodes) if kind_of(node) == "all_reduce"]
    for node in all_reduces:
        waits = [user for user in node.users if kind_of(user) == "wait"]
        readers = [user for each in (node, *waits) for user in each.users if user not in waits]
        if all(map(flow.is_idle, readers)) and not flow.aliases.writes_visibly(node):
            for each in *waits, node:
                flow.erase_if_unused(each)
            dead.append(node)
    return dead
