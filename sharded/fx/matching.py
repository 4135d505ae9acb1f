"""Decides, for one norm, whether the sum that it reads can be reduce-scattered. Changes nothing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from sharded.fx import ops
from sharded.fx.flow import Flow, Trail
from sharded.fx.nodes import argument, first, group_name, kind_of, recorded, results, second, tensor_of
from sharded.fx.norms import NormNodes
from sharded.fx.sizes import at_least, same_shape, same_size

NO_NORM = "no norm after it"
NO_ALL_REDUCE = "no all-reduce before it"
_NO_SHAPES = "missing shape metadata"
_WRITTEN = "an in-place write on the way to the norm can be seen elsewhere"
_MAX_NESTED_ADDS = 8


@dataclass
class Term:
    """An all-reduce, a sum of two terms, or else a residual that every rank holds whole."""

    trail: Trail
    addends: list[Term] = field(default_factory=list)
    is_reduced: bool = False

    def walk(self) -> Iterator[Term]:
        for addend in self.addends:
            yield from addend.walk()
        yield self

    def all_reduces(self) -> list[Node]:
        return [term.trail.origin for term in self.walk() if term.is_reduced]


@dataclass
class Match:
    norm: NormNodes
    root: Term
    shape: torch.Size  # of the norm's input
    dim: int
    group: str

    @property
    def pattern(self) -> int:
        return 1 if self.root.is_reduced else 2 if kind_of(self.norm.last) == "sharded::add_rms_norm2" else 3


def reduction_of(all_reduce: Node) -> Any:
    return argument(all_reduce, 1, "reduce_op") if len(all_reduce.args) + len(all_reduce.kwargs) > 2 else "sum"


def token_dim(shape: torch.Size) -> int:
    return 0 if len(shape) == 2 else 1


class Matcher:
    def __init__(self, flow: Flow, min_tokens: int | None) -> None:
        self.flow, self.min_tokens = flow, min_tokens
        self.reasons: dict[Node, str] = {}  # why each all-reduce that a norm reads was declined
        self._inputs = [node for node in flow.graph.find_nodes(op="placeholder") if tensor_of(node) is not None]
        self._sizes = {
            str(size): (node, dim)
            for node in self._inputs
            for dim, size in enumerate(tensor_of(node).shape)
            if not isinstance(size, int)
        }

    def match(self, norm: NormNodes) -> Match | str | None:
        """None if the all-reduces before it were declined, and `NO_ALL_REDUCE` if it has none."""
        self._met = False
        if norm.is_fused:
            root = self._sum(Trail(norm.last, [], norm.last), depth=0)
        else:
            root = self._term(self.flow.trail(norm.x, norm.reader), depth=0)
        if not root.all_reduces():
            return None if self._met else NO_ALL_REDUCE
        value = tensor_of(norm.x)
        if value is None or not norm.dims:
            self._decline(root, _NO_SHAPES)
            return None
        match = Match(norm, root, value.shape, token_dim(value.shape), group_name(root.all_reduces()[0]))
        if reason := self._objection(match):
            self._decline(root, reason)
            return None
        return match

    def _decline(self, term: Term, reason: str) -> Term:
        self.reasons.update(dict.fromkeys(term.all_reduces(), reason))
        return Term(term.trail)

    def _lacks_shapes(self, *nodes: Node) -> bool:
        return any(tensor_of(node) is None or self.flow.aliases.is_reshaped(node) for node in nodes)

    def _term(self, trail: Trail, depth: int) -> Term:
        origin, kind = trail.origin, kind_of(trail.origin)
        is_add = kind == "add" and isinstance(first(origin), Node) and isinstance(second(origin), Node)
        if kind == "all_reduce":
            self._met = True
            term = Term(trail, is_reduced=True)
            if reason := self._unfit(origin):
                return self._decline(term, reason)
        # A sum that has other readers is an earlier layer's residual, and a candidate of its own.
        elif is_add and (not depth or (depth < _MAX_NESTED_ADDS and self._has_one_reader(origin, *trail.steps))):
            term = self._sum(trail, depth)
        else:
            return Term(trail)
        if self._lacks_shapes(origin, *trail.steps) or self.flow.aliases.is_reshaped(first(origin)):
            return self._decline(term, _NO_SHAPES)
        return self._decline(term, _WRITTEN) if self.flow.is_disturbed(trail) else term

    def _has_one_reader(self, *nodes: Node) -> bool:
        return all(len(self.flow.readers(node)) == 1 for node in nodes)

    def _unfit(self, all_reduce: Node) -> str | None:
        reduction, name = reduction_of(all_reduce), group_name(all_reduce)
        if str(reduction).lower() != "sum":
            return f"its reduction is {reduction}, not a sum"
        if not isinstance(name, str):
            return "its group is not a constant"
        try:
            return "its group has one rank" if ops.process_group(name).size() == 1 else None
        except ValueError as error:
            return str(error)

    def _sum(self, trail: Trail, depth: int) -> Term:
        add = trail.origin
        addends = [self._term(self.flow.trail(each, add), depth + 1) for each in (first(add), second(add))]
        term = Term(trail, addends)
        if not term.all_reduces():
            return Term(trail)
        if self._lacks_shapes(first(add), second(add)):
            is_number = any(isinstance(recorded(each), torch.types.py_sym_types) for each in (first(add), second(add)))
            return self._decline(term, "the residual broadcasts" if is_number else _NO_SHAPES)
        a, b = tensor_of(first(add)), tensor_of(second(add))
        if not same_shape(a.shape, b.shape):
            return self._decline(term, "the residual broadcasts")
        total = tensor_of(add) if kind_of(add) == "add" else None
        if total is not None and total.dtype is not torch.promote_types(a.dtype, b.dtype):
            return self._decline(term, "the residual is added in place to a narrower dtype")
        return term

    def _objection(self, match: Match) -> str | None:
        norm, terms = match.norm, list(match.root.walk())
        origins = [term.trail.origin for term in terms]
        collectives = [node for node in origins if kind_of(node) in ("all_reduce", "sharded::all_gather")]
        if any(group_name(node) != match.group for node in collectives):
            return "the operands are reduced over different groups"
        partials = {self.flow.trail(first(node), node).origin for node in match.root.all_reduces()}
        if any(term.trail.origin in partials for term in terms if not term.is_reduced and not term.addends):
            return "the residual is a term of the sum, so it differs between ranks"
        if match.dim >= len(match.shape) - norm.dims:
            return "the norm leaves no token dim to split"
        if norm.gives_tuple and not norm.is_fused:
            statistics = set(norm.last.users) - set(results(norm.last, 0))
            if not all(map(self.flow.is_idle, statistics)):
                return "the norm's statistics are used"
        shapes = [match.shape, *(tensor_of(node).shape for node in origins if tensor_of(node) is not None)]
        if any(not same_shape(shape, match.shape) for shape in shapes) and None in map(self.view_sizes, shapes):
            return "a view on the way has sizes that depend on data"
        least = ops.process_group(match.group).size() if self.min_tokens is None else self.min_tokens
        if not at_least(match.shape[match.dim], least):  # last, since it may add a guard
            return f"fewer tokens than min_tokens ({least})"
        return None

    def view_sizes(self, shape: torch.Size) -> list[int | tuple[Node, int]] | None:
        """For a view to `shape`, each size as a number or as a dim of an input. One is left to be inferred."""
        sizes: list[Any] = [size if isinstance(size, int) else self._sizes.get(str(size), -1) for size in shape]
        if -1 not in sizes and sizes and not any(same_size(size, 0) for size in shape):
            sizes[min(token_dim(shape), len(sizes) - 1)] = -1  # a graph traced at one length may run at another
        return sizes if sizes.count(-1) <= 1 else None
