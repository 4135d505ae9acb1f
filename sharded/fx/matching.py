"""Decides, for one norm, whether the sum that it reads can be reduce-scattered. Changes nothing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from sharded.fx import ops
from sharded.fx.flow import Flow, Trail
from sharded.fx.nodes import argument, first, group_name, kind_of, recorded, results, second, tensor_of
from sharded.fx.norms import NormNodes
from sharded.fx.sizes import at_least, same_shape, same_size

NO_NORM = "no norm after it"
NO_ALL_REDUCE = "no all-reduce before it"
_NO_SHAPES = "missing shape metadata"
_BROADCASTS = "the residual broadcasts"
_WRITTEN = "an in-place write on the way to the norm can be seen elsewhere"
_MAX_NESTED_ADDS = 8


@dataclass
class Term:
    """An all-reduce, a sum of two terms, or else a residual that every rank holds whole."""

    trail: Trail
    addends: list[Term] = field(default_factory=list)
    is_reduced: bool = False

    def walk(self) -> Iterator[Term]:
        """Yields every term of this sum, each after its addends."""
        for addend in self.addends:
            yield from addend.walk()
        yield self

    def all_reduces(self) -> list[Node]:
        return [term.trail.origin for term in self.walk() if term.is_reduced]


@dataclass
class Match:
    """A norm whose input can be reduce-scattered."""

    norm: NormNodes
    root: Term  # the norm's input
    shape: torch.Size  # of that input
    dim: int  # its token dim
    group_name: str

    @property
    def pattern(self) -> int:
        """The number of the rewriter that takes it."""
        if self.root.is_reduced:
            return 1
        if kind_of(self.norm.last) == "sharded::add_rms_norm2":
            return 2
        return 3


def reduction_of(all_reduce: Node) -> Any:
    if len(all_reduce.args) + len(all_reduce.kwargs) > 2:
        return argument(all_reduce, 1, "reduce_op")
    return "sum"  # our own op takes only a tensor and a group


def token_dim(shape: torch.Size) -> int:
    return 0 if len(shape) == 2 else 1


def _symbolic_input_sizes(graph: Graph) -> dict[str, tuple[Node, int]]:
    """Maps the text of each symbolic size to an input and a dim that have it."""
    sizes = {}
    for node in graph.find_nodes(op="placeholder"):
        tensor = tensor_of(node)
        if tensor is None:
            continue
        for dim, size in enumerate(tensor.shape):
            if not isinstance(size, int):
                sizes[str(size)] = node, dim
    return sizes


class Matcher:
    def __init__(self, flow: Flow, min_tokens: int | None, only: Any = None) -> None:
        self.flow = flow
        self._only = only  # the one op whose all-reduces may be rewritten, if not all may
        self.min_tokens = min_tokens
        self.reasons: dict[Node, str] = {}  # why each all-reduce that a norm reads was declined
        self._input_sizes = _symbolic_input_sizes(flow.graph)
        self._met_all_reduce = False  # in the current call of `match`

    def match(self, norm: NormNodes) -> Match | str | None:
        """Returns a Match, None if the all-reduces before the norm were declined, or `NO_ALL_REDUCE` if it has none."""
        self._met_all_reduce = False
        if norm.is_fused:
            root = self._sum(Trail(norm.last, [], norm.last), depth=0)
        else:
            root = self._term(self.flow.trail(norm.x, norm.reader), depth=0)
        if not root.all_reduces():
            return None if self._met_all_reduce else NO_ALL_REDUCE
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
        """Notes why the all-reduces in `term` stay as they are, and returns it as a whole residual."""
        for all_reduce in term.all_reduces():
            self.reasons[all_reduce] = reason
        return Term(term.trail)

    def _lacks_shapes(self, *nodes: Node) -> bool:
        return any(tensor_of(node) is None or self.flow.aliases.is_reshaped(node) for node in nodes)

    def _term(self, trail: Trail, depth: int) -> Term:
        """Parses the value at the end of `trail`, which lies `depth` adds away from the norm."""
        origin = trail.origin
        if kind_of(origin) == "all_reduce":
            self._met_all_reduce = True
            term = Term(trail, is_reduced=True)
            if reason := self._why_unfit(origin):
                return self._decline(term, reason)
        elif self._is_own_add(trail, depth):
            term = self._sum(trail, depth)
        else:
            return Term(trail)
        if self._lacks_shapes(origin, *trail.between) or self.flow.aliases.is_reshaped(first(origin)):
            return self._decline(term, _NO_SHAPES)
        if self.flow.is_disturbed(trail):
            return self._decline(term, _WRITTEN)
        return term

    def _is_own_add(self, trail: Trail, depth: int) -> bool:
        """Whether `trail` ends at an add that belongs to this norm."""
        add = trail.origin
        if kind_of(add) != "add" or not isinstance(first(add), Node) or not isinstance(second(add), Node):
            return False
        if depth == 0:
            return True
        # A sum that has other readers is an earlier layer's residual, and a candidate of its own.
        return depth < _MAX_NESTED_ADDS and all(len(self.flow.readers(node)) == 1 for node in (add, *trail.between))

    def _why_unfit(self, all_reduce: Node) -> str | None:
        reduction = reduction_of(all_reduce)
        name = group_name(all_reduce)
        if self._only not in (None, all_reduce.target):
            return "it is not a parallel layer's"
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
        operands = first(add), second(add)
        addends = [self._term(self.flow.trail(operand, add), depth + 1) for operand in operands]
        term = Term(trail, addends)
        if not term.all_reduces():
            return Term(trail)
        if self._lacks_shapes(*operands):
            is_number = any(isinstance(recorded(operand), torch.types.py_sym_types) for operand in operands)
            return self._decline(term, _BROADCASTS if is_number else _NO_SHAPES)
        left, right = map(tensor_of, operands)
        if not same_shape(left.shape, right.shape):
            return self._decline(term, _BROADCASTS)
        total = tensor_of(add) if kind_of(add) == "add" else None
        if total is not None and total.dtype is not torch.promote_types(left.dtype, right.dtype):
            return self._decline(term, "the residual is added in place to a narrower dtype")
        return term

    def _objection(self, match: Match) -> str | None:
        """Why the match as a whole can't be rewritten, or None if it can."""
        norm = match.norm
        terms = list(match.root.walk())
        origins = [term.trail.origin for term in terms]
        collectives = [node for node in origins if kind_of(node) in ("all_reduce", "sharded::all_gather")]
        if any(group_name(node) != match.group_name for node in collectives):
            return "the operands are reduced over different groups"
        partials = {self.flow.trail(first(node), node).origin for node in match.root.all_reduces()}
        residuals = {term.trail.origin for term in terms if not term.is_reduced and not term.addends}
        if residuals & partials:
            return "the residual is a term of the sum, so it differs between ranks"
        if match.dim >= len(match.shape) - norm.dims:
            return "the norm leaves no token dim to split"
        if norm.gives_tuple and not norm.is_fused:
            statistics = set(norm.last.users) - set(results(norm.last, 0))
            if not all(map(self.flow.is_idle, statistics)):
                return "the norm's statistics are used"
        shapes = [match.shape, *(tensor_of(node).shape for node in origins if tensor_of(node) is not None)]
        needs_view = any(not same_shape(shape, match.shape) for shape in shapes)
        if needs_view and any(self.view_sizes(shape) is None for shape in shapes):
            return "a view on the way has sizes that depend on data"
        least = ops.process_group(match.group_name).size() if self.min_tokens is None else self.min_tokens
        if not at_least(match.shape[match.dim], least):  # last, since it may add a guard
            return f"fewer tokens than min_tokens ({least})"
        return None

    def view_sizes(self, shape: torch.Size) -> list[int | tuple[Node, int]] | None:
        """For a view to `shape`, each size as a number or as a dim of an input. One is -1, to be inferred.

        Returns None if several sizes are neither.
        """
        sizes: list[Any] = [size if isinstance(size, int) else self._input_sizes.get(str(size), -1) for size in shape]
        if -1 not in sizes and sizes and not any(same_size(size, 0) for size in shape):
            sizes[min(token_dim(shape), len(sizes) - 1)] = -1  # a graph traced at one length may run at another
        return sizes if sizes.count(-1) <= 1 else None
