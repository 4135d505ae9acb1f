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
    centered: bool
    dims: int
    eps: Any
    weight: Node | None = None
    bias: Node | None = None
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
    kind = kind_of(node)
    if kind == "sharded::rms_norm" or kind in FUSED_KINDS:
        at = 2 if kind in FUSED_KINDS else 1
        weight, eps = argument(node, at, "weight"), argument(node, at + 1, "eps")
        dims = 1 if weight is None else getattr(tensor_of(weight), "ndim", 0)  # 0 for unknown
        return NormNodes(first(node), node, node, False, dims, eps, weight)
    if kind not in ("rms_norm", "layer_norm"):
        return None
    shape, weight = argument(node, 1, "normalized_shape"), argument(node, 2, "weight")
    shape = recorded(shape) if isinstance(shape, Node) else shape
    dims = len(shape) if isinstance(shape, list | tuple) else 0
    if kind == "rms_norm":
        return NormNodes(first(node), node, node, False, dims, argument(node, 3, "eps"), weight)
    bias, eps = argument(node, 3, "bias"), argument(node, 4, "eps", default=1e-5)
    return NormNodes(first(node), node, node, True, dims, eps, weight, bias)


class _Mismatch(Exception):
    pass


def _require(condition: Any) -> None:
    if not condition:
        raise _Mismatch


def _is(value: Any, number: float) -> bool:
    return isinstance(value, int | float) and value == number


def _operands(node: Any, kind: str) -> tuple[Any, Any]:
    _require(kind_of(node) == kind and _is(argument(node, 2, "alpha", default=1), 1))
    _require(node.kwargs.get("rounding_mode") is None)
    return first(node), second(node)


class _Spelling:
    """Parses `x / sqrt(mean(x²) + eps)` backwards from its last node, where `x` may be centred first."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.nodes: list[Node] = []
        self.dims = 0

    def read(self, value: Any, reader: Node) -> Node:
        """`value` before any copies and widening casts."""
        _require(tensor_of(value) is not None)
        trail = self.flow.trail(value, reader, exact=True)
        self.nodes += [reader, *trail.steps]
        return trail.origin

    def parse(self, node: Node, numerator: Any, factor: Any) -> NormNodes:
        scaled, factor = self.read(numerator, node), self.read(factor, node)
        root = factor if kind_of(node) == "div" else self._inverted(factor)
        if root is None:
            _require(kind_of(factor) == "rsqrt" or (kind_of(factor) == "pow" and _is(second(factor), -0.5)))
            root = factor
        else:
            _require(kind_of(root) == "sqrt" or (kind_of(root) == "pow" and _is(second(root), 0.5)))
        shifted = self.read(first(root), root)
        variance, eps = _operands(shifted, "add")
        if tensor_of(variance) is None:
            variance, eps = eps, variance
        _require(isinstance(recorded(eps) if isinstance(eps, Node) else eps, int | float | torch.SymFloat))
        variance = self.read(variance, shifted)
        if kind_of(variance) == "mean":
            squared = self._squared(self._reduced(variance))
            x = self._uncentered(scaled)
            _require(squared is scaled or (x is not None and self._uncentered(squared) is x))
        else:
            measured = self._variance_of(variance)
            x = self._uncentered(scaled)
            _require(x is measured)
        source = x or scaled
        inner = sorted(set(self.nodes) - {node})
        _require(tensor_of(node) is not None and same_shape(tensor_of(node).shape, tensor_of(source).shape))
        _require(
            all(holds(tensor_of(each).dtype, tensor_of(source).dtype) for each in inner if tensor_of(each) is not None)
        )
        _require(tensor_of(source).is_floating_point())
        reader = next(each for each in inner if source in each.all_input_nodes)
        aliases = self.flow.aliases
        for user in *inner, node:
            _require(not aliases.writes_visibly(user))
            for each in {source, *inner}.intersection(user.all_input_nodes):
                _require(not aliases.is_written(each, reader if each is source else each, user))
        return NormNodes(source, reader, node, x is not None, self.dims, eps, inner=inner)

    def _inverted(self, node: Node) -> Node | None:
        if kind_of(node) == "mul" and _is(second(node), 1):  # how aten spells `1 / x`
            return self._inverted(self.read(first(node), node))
        if kind_of(node) == "div" and _is(_operands(node, "div")[0], 1):
            return self.read(second(node), node)
        return self.read(first(node), node) if kind_of(node) == "reciprocal" else None

    def _squared(self, node: Node) -> Node:
        kind, base = kind_of(node), self.read(first(node), node)
        is_product = kind == "mul" and self.read(second(node), node) is base
        _require(is_product or kind == "square" or (kind == "pow" and _is(second(node), 2)))
        return base

    def _reduced(self, node: Node, result: Node | None = None) -> Node:
        """The input of a reduction that keeps its dims, which must be the last ones."""
        source, dims = self.read(first(node), node), argument(node, 1, "dim", "axis")
        dims = dims if isinstance(dims, list | tuple) else [dims]
        shape, count = tensor_of(source).shape, len(dims)
        _require(shape and dims and all(type(dim) is int for dim in dims) and self.dims in (0, count))
        _require(sorted(dim % len(shape) for dim in dims) == list(range(len(shape) - count, len(shape))))
        _require(same_shape(tensor_of(result or node).shape, [*shape[:-count], *[1] * count]))
        self.dims = count
        return source

    def _statistic(self, node: Node, kind: str, index: int) -> tuple[Node, Node]:
        """The `kind` node, or the `var_mean` whose result `node` is, and its input."""
        reduction = first(node) if kind_of(node) == "getitem" and second(node) == index else node
        _require(kind_of(reduction) == (kind if reduction is node else "var_mean"))
        self.nodes.append(node)
        return reduction, self._reduced(reduction, node)

    def _variance_of(self, node: Node) -> Node:
        reduction, source = self._statistic(node, "var", 0)
        _require(_is(argument(reduction, 2, "correction", "unbiased"), 0))
        return source

    def _uncentered(self, node: Node) -> Node | None:
        """`x`, if `node` is `x - mean(x)`."""
        count = len(self.nodes)
        try:
            x, mean = (self.read(each, node) for each in _operands(node, "sub"))
            _require(self._statistic(mean, "mean", 1)[1] is x)
        except _Mismatch:
            del self.nodes[count:]
            return None
        return x


def _parameter(flow: Flow, node: Node, kind: str, value: Node, norm: NormNodes) -> Node | None:
    """What `node` multiplies `value` by or adds to it, if that is one number for each element of a row."""
    try:
        a, b = _operands(node, kind)
        other = b if a is value else a
        _require(tensor_of(other) is not None and tensor_of(other).device == tensor_of(value).device)
        _require(same_shape(tensor_of(other).shape, tensor_of(value).shape[-norm.dims :]))
    except _Mismatch:
        return None
    trail = flow.trail(other, node, exact=True)
    is_stale = trail.steps and any(flow.aliases.is_written(each, trail.steps[-1], node) for each, _ in trail.edges())
    return other if is_stale else trail.origin


def _longer_forms(flow: Flow, norm: NormNodes) -> Iterator[NormNodes]:
    """`norm`, and then `norm` with each further cast, weight or bias that alone reads its result."""
    while not flow.aliases.writes_visibly(norm.last):
        yield norm
        value, readers = norm.last, flow.readers(norm.last)
        if len(readers) != 1 or tensor_of(node := readers[0]) is None:
            return
        norm = replace(norm, last=node, inner=[*norm.inner, value])
        if flow.source(node) is value and same_shape(tensor_of(node).shape, tensor_of(value).shape):
            pass
        elif not (norm.weight or norm.bias) and (weight := _parameter(flow, node, "mul", value, norm)):
            norm.weight = weight
        elif norm.centered and not norm.bias and (bias := _parameter(flow, node, "add", value, norm)):
            norm.bias = bias
        else:
            return
        if any(each and flow.aliases.is_written(each, norm.reader, node) for each in (value, norm.weight, norm.bias)):
            return


def _longest_form(flow: Flow, core: NormNodes) -> NormNodes | None:
    """The kernel has one dtype: the input's own if the result comes back to it, else that of the arithmetic."""
    forms = list(_longer_forms(flow, core))
    best = None
    for dtype in tensor_of(core.last).dtype, tensor_of(core.x).dtype:
        for form in forms:
            parameters = [tensor_of(each).dtype for each in (form.weight, form.bias) if each]
            result = tensor_of(form.last).dtype
            if not holds(result, dtype) or not all(holds(dtype, each) for each in parameters):
                break
            if result is dtype and (best is None or form.last >= best.last):
                best = replace(form, dtype=dtype)
    return best


def norm_at(flow: Flow, node: Node) -> NormNodes | None:
    """The norm that `node` is, or whose division by the root it is."""
    kind = kind_of(node)
    if kind not in ("mul", "div"):
        return whole_norm(node)
    a, b = first(node), second(node)
    for numerator, factor in [(a, b), (b, a)] if kind == "mul" else [(a, b)]:
        try:
            _operands(node, kind)
            return _longest_form(flow, _Spelling(flow).parse(node, numerator, factor))
        except _Mismatch:
            continue
    return None
