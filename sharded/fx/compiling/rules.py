"""Asks the rules of `ops/` what a node does to a split dim or to a pending sum."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from sharded import compat
from sharded.dispatch.questions import ask
from sharded.dispatch.registry import RULES, Registration
from sharded.fx.nodes import first, kind_of, name_of, recorded, second, tensor_of
from sharded.fx.norms import whole_norm
from sharded.fx.sizes import fixed_size, stand_in_sizes
from sharded.layout import Layout, Split
from sharded.layout.grid import Grid
from sharded.ops import view
from sharded.ops.norm_backward import keeps_rows_whole

_TWO_RANKS = Grid((2,))
_MAX_ELEMENTS = 2**58  # torch counts even the bytes of a meta tensor in 64 bits
_SUBSCRIPT = Registration("getitem", Tensor.__getitem__, view.parts)
# A view's arguments may hold sizes of the whole. These have none, or `resize` corrects them.
_VIEWS_WITH_SIZES = "view", "reshape", "expand"
_VIEWS_LIKE = "view_as", "reshape_as"
_OTHER_VIEWS = "flatten", "unsqueeze", "getitem"


class Part(NamedTuple):
    dim: int
    spans: tuple[int, ...]  # of all ranks, as `flat_spans` lists them

    def is_on_all_ranks(self) -> bool:
        """Many ops refuse an empty tensor."""
        return all(start < stop for start, stop in zip(self.spans[1::3], self.spans[2::3], strict=True))

    @property
    def length(self) -> int:
        return max(self.spans[2::3])

    @property
    def grain(self) -> int:
        """Each span starts and stops at a multiple of this."""
        return math.gcd(*self.spans[1::3], *self.spans[2::3])

    def stretched(self, dim: int, size: Any) -> "Part | None":
        """The same share of a dim of another size, such as heads for features. None if that would cut an index."""
        old, new = self.length, fixed_size(size)
        if not new or self.grain * new % old:
            return None
        return Part(dim, tuple(each * new // old if at % 3 else each for at, each in enumerate(self.spans)))

    def layout(self, shape: Sequence[int]) -> Layout:
        """What a rule is asked about. An op that allows a cut after the first grain allows one after each."""
        split = Split.from_sizes((0,), 2, range(2), [self.grain, self.length - self.grain])
        return Layout(_TWO_RANKS, shape).with_split(self.dim, split)


# The operands that are not needed whole. None means that the op must compute its whole result.
Parts = dict[Node, Part] | None


class _Call(NamedTuple):
    """A node's call, on meta tensors of fixed sizes."""

    rule: Registration
    args: tuple
    kwargs: dict[str, Any]
    tensors: dict[Node, Tensor]


def _rule_of(node: Node) -> Registration | None:
    name = name_of(node)
    if not kind_of(node) or name.endswith("_") or tensor_of(node) is None:
        return None
    if name == "getitem":
        items = second(node) if isinstance(second(node), tuple) else [second(node)]
        return _SUBSCRIPT if all(each is None or each is ... or type(each) is slice for each in items) else None
    if name == "detach":  # as good as a copy, since these graphs have no backward
        return RULES[Tensor.clone]
    if node.op == "call_method":
        return RULES.get(getattr(Tensor, str(node.target), None))
    is_operator = node.target is getattr(operator, name, None)
    return RULES.get(getattr(Tensor, f"__{name}__", None) if is_operator else node.target)


def _call_of(node: Node) -> _Call | None:
    rule = _rule_of(node)
    shapes = {each: tensor.shape for each in node.all_input_nodes if (tensor := tensor_of(each)) is not None}
    others = compat.tree_leaves([recorded(each) for each in node.all_input_nodes if each not in shapes])
    if rule is None or any(isinstance(each, Tensor | None) for each in others):
        return None
    fixed = stand_in_sizes([size for shape in shapes.values() for size in shape])
    if any(math.prod(map(fixed, shape)) > _MAX_ELEMENTS for shape in shapes.values()):
        return None
    tensors = {
        each: torch.empty(list(map(fixed, shape)), dtype=tensor_of(each).dtype, device="meta")
        for each, shape in shapes.items()
    }

    def stand_in(value: Any) -> Any:
        if isinstance(value, Node):
            return tensors[value] if value in tensors else stand_in(recorded(value))
        if isinstance(value, torch.types.py_sym_types):
            return fixed(value) if isinstance(value, torch.SymInt) else math.nan  # which no rule takes for modest
        if isinstance(value, slice):
            return slice(*map(stand_in, (value.start, value.stop, value.step)))
        return tuple(map(stand_in, value)) if isinstance(value, list | tuple) else value

    return _Call(rule, stand_in(node.args), {name: stand_in(each) for name, each in node.kwargs.items()}, tensors)


def keeps_pending(node: Node, sums: list[Node]) -> bool:
    """Whether the node may as well run on the terms of these operands, and its result be summed."""
    call = _call_of(node)
    if call is None or not all(each in call.tensors for each in sums):
        return False
    gates = [tensor for each, tensor in call.tensors.items() if kind_of(node) == "mul" and kind_of(each) == "sigmoid"]
    args = tuple(1.0 if any(each is gate for gate in gates) else each for each in call.args)  # a gate is at most 1
    terms = {call.tensors[each]: Layout(_TWO_RANKS, call.tensors[each].shape, pending=(0,)) for each in sums}
    answer = ask(call.rule, args, call.kwargs, terms)
    return answer is not None and bool(answer[0].pending)


def operand_parts(node: Node, part: Part) -> Parts:
    """What the node needs of its operands to compute this part of its result.

    A rule goes the other way, from operands to results. So this tries each dim of each operand.
    """
    if norm := whole_norm(node):
        keeps_rows = norm.dims and keeps_rows_whole(part.layout([part.length] * tensor_of(node).ndim), norm.dims)
        return {norm.x: part} if keeps_rows and not norm.is_fused else None
    call = _call_of(node)
    if call is None or (call.rule.source in (view.reshape, view.parts) and not _can_resize(node)):
        return None
    for operand, tensor in call.tensors.items():
        for dim, size in enumerate(tensor_of(operand).shape):
            tried = part.stretched(dim, size)
            if tried is None or (call.rule is _SUBSCRIPT and tried.spans != part.spans):  # a slice counts in the whole
                continue
            answer = ask(call.rule, call.args, call.kwargs, {tensor: tried.layout(tensor.shape)})
            if answer and answer[0] is part.layout(answer[0].shape):
                return _parts_as_in(answer[1], node, call, part)
    return None


def _parts_as_in(needed: list[tuple[Tensor, Layout]], node: Node, call: _Call, part: Part) -> Parts:
    layouts = dict(needed)
    if any(layouts[tensor] is not layout for tensor, layout in needed):  # one operand is needed in two ways
        return None
    parts: dict[Node, Any] = {second(node): part} if name_of(node) in _VIEWS_LIKE else {}
    for operand, tensor in call.tensors.items():
        for dim in layouts[tensor].split_dims:
            parts[operand] = part.stretched(dim, tensor.shape[dim])
    return parts


def _sizes(node: Node) -> Sequence[Any]:
    """Those after the tensor, whether they come one by one or in a list."""
    rest: Any = node.args[1:]
    return rest[0] if len(rest) == 1 and isinstance(rest[0], Sequence) else rest


def _can_resize(node: Node) -> bool:
    if name_of(node) in _VIEWS_WITH_SIZES:
        return len(_sizes(node)) == tensor_of(node).ndim > 1 and not node.kwargs
    return name_of(node) in _VIEWS_LIKE + _OTHER_VIEWS


def resize(node: Node, dim: int, size: int) -> None:
    """Corrects the sizes among the arguments of a node that now computes a part."""
    if name_of(node) in _VIEWS_WITH_SIZES:
        sizes = list(_sizes(node))
        sizes[dim] = size
        node.args = first(node), sizes
    if node.op == "call_method":  # a part may have other strides than the whole
        node.target = {"view": "reshape", "view_as": "reshape_as"}.get(name_of(node), node.target)
