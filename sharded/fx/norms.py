"""Finds RMSNorm and LayerNorm over the last dims, as one op or spelled out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from sharded.fx.flow import Flow
from sharded.fx.nodes import argument, first, holds, kind_of, recorded, second, tensor_of
from sharded.fx.sizes import same_shape

FUSED_KINDS = ("sharded::add_rms_norm", "sharded::add_rms_norm2")


@dataclass
class NormNodes:
    """`last` computes the norm of `x`, which `reader` reads. If `last` is a fused op, `x` is its first addend."""

    x: Node
    reader: Node
    last: Node
    centered: bool  # LayerNorm subtracts the mean, and RMSNorm doesn't
    dims: int  # how many of the last dims it covers, or 0 if that is not known
    eps: Any
    weight: Node | None = None
    bias: Node | None = None
    weight_offset: float = 0.0  # is added to the weight
    dtype: torch.dtype | None = None  # of its input, parameters and result, if it was spelled out
    inner: list[Node] = field(default_factory=list)  # the other nodes that spell it out

    @property
    def is_fused(self) -> bool:
        return kind_of(self.last) in FUSED_KINDS

    @property
    def gives_tuple(self) -> bool:
        name = getattr(self.last.target, "__name__", "").split(".")[0]
        return name in ("add_rms_norm2", "native_layer_norm", "_fused_rms_norm")


def whole_norm(node: Node) -> NormNodes | None:
    """The norm that `node` computes as a single op, if it does."""
    kind = kind_of(node)
    if kind == "sharded::rms_norm" or kind in FUSED_KINDS:
        weight_position = 2 if kind in FUSED_KINDS else 1
        weight = argument(node, weight_position, "weight")
        eps = argument(node, weight_position + 1, "eps")
        dims = 1 if weight is None else getattr(tensor_of(weight), "ndim", 0)
        return NormNodes(first(node), node, node, centered=False, dims=dims, eps=eps, weight=weight)
    if kind == "sharded::_offset_rms_norm":
        weight, eps, offset = argument(node, 1), argument(node, 2), argument(node, 3)
        return NormNodes(first(node), node, node, False, tensor_of(weight).ndim, eps, weight, weight_offset=offset)
    if kind not in ("rms_norm", "layer_norm"):
        return None
    shape = _value_of(argument(node, 1, "normalized_shape"))
    dims = len(shape) if isinstance(shape, list | tuple) else 0
    weight = argument(node, 2, "weight")
    if kind == "rms_norm":
        eps = argument(node, 3, "eps")
        return NormNodes(first(node), node, node, centered=False, dims=dims, eps=eps, weight=weight)
    bias = argument(node, 3, "bias")
    eps = argument(node, 4, "eps", default=1e-5)
    return NormNodes(first(node), node, node, centered=True, dims=dims, eps=eps, weight=weight, bias=bias)


def _value_of(operand: Any) -> Any:
    """A constant itself, or what the tracer saw a node return."""
    return recorded(operand) if isinstance(operand, Node) else operand


class _Mismatch(Exception):
    """The nodes being parsed are not a norm."""


def _require(condition: Any) -> None:
    if not condition:
        raise _Mismatch


def _is_constant(value: Any, number: float) -> bool:
    return isinstance(value, int | float) and value == number


def _is_power(node: Node, exponent: float) -> bool:
    return kind_of(node) == "pow" and _is_constant(second(node), exponent)


def _operands(node: Any, kind: str) -> tuple[Any, Any]:
    """The operands of `node`, which must be a plain `kind`: one with no `alpha` and no rounding."""
    _require(kind_of(node) == kind and _is_constant(argument(node, 2, "alpha", default=1), 1))
    _require(node.kwargs.get("rounding_mode") is None)
    return first(node), second(node)


class _Spelling:
    """Parses `x / sqrt(mean(x²) + eps)` backwards from its last node, where `x` may be centred first.

    Its methods raise `_Mismatch` where the nodes compute something else.
    """

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.nodes: list[Node] = []  # all that have been parsed so far
        self.dims = 0

    def read(self, value: Any, reader: Node) -> Node:
        """Follows `value` back past any copies and widening casts, and counts them and `reader` as part of the norm."""
        _require(tensor_of(value) is not None)
        trail = self.flow.trail(value, reader, exact=True)
        self.nodes += [reader, *trail.between]
        return trail.origin

    def parse(self, node: Node, numerator: Any, factor: Any) -> NormNodes:
        """`node` is `numerator * factor` or `numerator / factor`."""
        scaled = self.read(numerator, node)
        root = self._root(self.read(factor, node), is_divisor=kind_of(node) == "div")
        variance, eps = self._variance_and_eps(self.read(first(root), root))
        if kind_of(variance) == "mean":
            squared = self._squared(self._reduced(variance))
            uncentered = self._uncentered(scaled)
            _require(squared is scaled or (uncentered is not None and self._uncentered(squared) is uncentered))
        else:
            measured = self._variance_of(variance)
            uncentered = self._uncentered(scaled)
            _require(uncentered is measured)
        x = scaled if uncentered is None else uncentered

        inner = sorted(set(self.nodes) - {node})
        _require(tensor_of(node) is not None and same_shape(tensor_of(node).shape, tensor_of(x).shape))
        for each in inner:
            _require(tensor_of(each) is None or holds(tensor_of(each).dtype, tensor_of(x).dtype))
        _require(tensor_of(x).is_floating_point())
        reader = next(each for each in inner if x in each.all_input_nodes)
        self._require_no_writes(x, reader, inner, node)
        centered = uncentered is not None
        return NormNodes(x, reader, node, centered=centered, dims=self.dims, eps=eps, inner=inner)

    def _require_no_writes(self, x: Node, reader: Node, inner: list[Node], last: Node) -> None:
        """One op can't stand for these nodes if one writes what others see, or if a write falls between them."""
        aliases = self.flow.aliases
        for user in *inner, last:
            _require(not aliases.writes_visibly(user))
            for value in {x, *inner}.intersection(user.all_input_nodes):
                since = reader if value is x else value
                _require(not aliases.is_written(value, since, user))

    def _root(self, factor: Node, is_divisor: bool) -> Node:
        """The node that takes the square root, or its reciprocal, on the way to `factor`."""
        divisor = factor if is_divisor else self._inverted(factor)
        if divisor is None:
            _require(kind_of(factor) == "rsqrt" or _is_power(factor, -0.5))
            return factor
        _require(kind_of(divisor) == "sqrt" or _is_power(divisor, 0.5))
        return divisor

    def _variance_and_eps(self, add: Node) -> tuple[Node, Any]:
        variance, eps = _operands(add, "add")
        if tensor_of(variance) is None:
            variance, eps = eps, variance
        _require(isinstance(_value_of(eps), int | float | torch.SymFloat))
        return self.read(variance, add), eps

    def _inverted(self, node: Node) -> Node | None:
        """`x`, if `node` is `1 / x`."""
        if kind_of(node) == "mul" and _is_constant(second(node), 1):  # aten spells it `reciprocal(x) * 1`
            return self._inverted(self.read(first(node), node))
        if kind_of(node) == "div" and _is_constant(_operands(node, "div")[0], 1):
            return self.read(second(node), node)
        if kind_of(node) == "reciprocal":
            return self.read(first(node), node)
        return None

    def _squared(self, node: Node) -> Node:
        """`x`, where `node` must be `x²`."""
        base = self.read(first(node), node)
        is_product = kind_of(node) == "mul" and self.read(second(node), node) is base
        _require(is_product or kind_of(node) == "square" or _is_power(node, 2))
        return base

    def _reduced(self, node: Node, result: Node | None = None) -> Node:
        """The input of a reduction that keeps its dims, which must be the last ones.

        If the reduction returns a tuple, `result` is the item to check.
        """
        if result is None:
            result = node
        source = self.read(first(node), node)
        dims = argument(node, 1, "dim", "axis")
        if not isinstance(dims, list | tuple):
            dims = [dims]
        shape = tensor_of(source).shape
        count = len(dims)
        _require(shape and dims and all(type(dim) is int for dim in dims))
        _require(self.dims in (0, count))  # all of a norm's reductions cover the same dims
        last_dims = list(range(len(shape) - count, len(shape)))
        _require(sorted(dim % len(shape) for dim in dims) == last_dims)
        kept_shape = list(shape[:-count]) + [1] * count
        _require(same_shape(tensor_of(result).shape, kept_shape))
        self.dims = count
        return source

    def _statistic(self, node: Node, kind: str, index: int) -> tuple[Node, Node]:
        """The reduction that gives `node`, and its input. `node` must be a `kind`, or item `index` of a `var_mean`."""
        if kind_of(node) == "getitem" and second(node) == index:
            reduction = first(node)
            _require(kind_of(reduction) == "var_mean")
        else:
            reduction = node
            _require(kind_of(reduction) == kind)
        self.nodes.append(node)
        return reduction, self._reduced(reduction, node)

    def _variance_of(self, node: Node) -> Node:
        """`x`, where `node` must be its biased variance."""
        reduction, source = self._statistic(node, "var", 0)
        _require(_is_constant(argument(reduction, 2, "correction", "unbiased"), 0))
        return source

    def _uncentered(self, node: Node) -> Node | None:
        """`x`, if `node` is `x - mean(x)`."""
        parsed_before = len(self.nodes)
        try:
            x, mean = (self.read(operand, node) for operand in _operands(node, "sub"))
            _, averaged = self._statistic(mean, "mean", 1)
            _require(averaged is x)
        except _Mismatch:
            del self.nodes[parsed_before:]
            return None
        return x


def _parameter(flow: Flow, node: Node, kind: str, value: Node, norm: NormNodes) -> Node | None:
    """What `node` multiplies `value` by or adds to it, if that is one number for each element of a row."""
    try:
        left, right = _operands(node, kind)
        other = right if left is value else left
        _require(tensor_of(other) is not None and tensor_of(other).device == tensor_of(value).device)
        _require(same_shape(tensor_of(other).shape, tensor_of(value).shape[-norm.dims :]))
    except _Mismatch:
        return None
    trail = flow.trail(other, node, exact=True)
    if trail.between:
        # The parameter from before its casts and copies will do, unless a write may have made them differ.
        first_copy = trail.between[-1]
        if any(flow.aliases.is_written(each, first_copy, node) for each, _ in trail.edges()):
            return other
    return trail.origin


def _extended(flow: Flow, norm: NormNodes, node: Node) -> NormNodes | None:
    """`norm` followed by `node`, if that is a cast or a copy of its result, or applies its weight or its bias."""
    value = norm.last
    longer = replace(norm, last=node, inner=[*norm.inner, value])
    if flow.source(node) is value and same_shape(tensor_of(node).shape, tensor_of(value).shape):
        return longer
    if norm.weight is None and norm.bias is None:
        weight = _parameter(flow, node, "mul", value, norm)
        if weight is not None:
            return replace(longer, weight=weight)
    if norm.centered and norm.bias is None:
        bias = _parameter(flow, node, "add", value, norm)
        if bias is not None:
            return replace(longer, bias=bias)
    return None


def _longer_forms(flow: Flow, norm: NormNodes) -> Iterator[NormNodes]:
    """`norm`, and then `norm` with each further cast, weight or bias that alone reads its result."""
    while not flow.aliases.writes_visibly(norm.last):
        yield norm
        readers = flow.readers(norm.last)
        if len(readers) != 1 or tensor_of(readers[0]) is None:
            return
        longer = _extended(flow, norm, readers[0])
        if longer is None:
            return
        for value in norm.last, longer.weight, longer.bias:
            if value is not None and flow.aliases.is_written(value, longer.reader, longer.last):
                return
        norm = longer


def _longest_form(flow: Flow, core: NormNodes) -> NormNodes | None:
    """The longest form of `core` that the kernel can compute.

    The kernel has one dtype: the input's own if the result comes back to it, else that of the arithmetic.
    """
    forms = list(_longer_forms(flow, core))
    best = None
    for dtype in tensor_of(core.last).dtype, tensor_of(core.x).dtype:
        for form in forms:
            parameter_dtypes = [tensor_of(each).dtype for each in (form.weight, form.bias) if each is not None]
            result_dtype = tensor_of(form.last).dtype
            if not holds(result_dtype, dtype) or not all(holds(dtype, each) for each in parameter_dtypes):
                break
            if result_dtype is dtype and (best is None or form.last >= best.last):
                best = replace(form, dtype=dtype)
    return best


def norm_at(flow: Flow, node: Node) -> NormNodes | None:
    """The norm that `node` computes as one op, or the spelled-out norm in which `node` divides by the root."""
    kind = kind_of(node)
    if kind not in ("mul", "div"):
        return whole_norm(node)
    orders = [(first(node), second(node))]
    if kind == "mul":
        orders.append((second(node), first(node)))
    for numerator, factor in orders:
        try:
            _operands(node, kind)  # refuses a division that rounds
            return _longest_form(flow, _Spelling(flow).parse(node, numerator, factor))
        except _Mismatch:
            continue
    return None
