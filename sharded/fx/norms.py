"""Finds RMSNorm and LayerNorm over the last dims, as one op or spelled out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch.fx import Node

from sharded.fx.flow import Flow
from sharded.fx.nodes import argument, first, holds, kind_of, recorded, second, tensor_of
from sharded.fx.sizes import same_shape

FUSED_KINDS = ("sharded::add_rms_norm", "sharded::add_rms_norm2")

# The ways to spell each step of a norm: a kind of op, and its operands. Those are other steps, numbers, "x" or "eps".
_Spellings = dict[str, list[tuple]]
_SCALING: _Spellings = {
    "norm": [("mul", "rows", "scale"), ("mul", "scale", "rows"), ("div", "rows", "root")],
    "scale": [("rsqrt", "sum"), ("pow", "sum", -0.5), ("reciprocal", "root"), ("div", 1, "root"), ("mul", "scale", 1)],
    "root": [("sqrt", "sum"), ("pow", "sum", 0.5)],
    "sum": [("add", "variance", "eps"), ("add", "eps", "variance")],
    "squares": [("square", "rows"), ("pow", "rows", 2), ("mul", "rows", "rows")],
}
_RMS_NORM: _Spellings = {**_SCALING, "variance": [("mean", "squares")]}  # its rows are x
_LAYER_NORM: _Spellings = {
    **_SCALING,
    "rows": [("sub", "x", "mean")],
    "mean": [("mean", "x"), ("getitem", "statistics", 1)],
    "variance": [("mean", "squares"), ("var", "x"), ("getitem", "statistics", 0)],
    "statistics": [("var_mean", "x")],
}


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


def _is_constant(value: Any, number: float) -> bool:
    return isinstance(value, int | float) and value == number


def _is_plain(node: Node, kind: str) -> bool:
    """Whether `node` is of that kind, with no `alpha`, no rounding and no correction of a variance."""
    if kind_of(node) != kind or node.kwargs.get("rounding_mode") is not None:
        return False
    if kind in ("var", "var_mean"):
        return _is_constant(argument(node, 2, "correction", "unbiased"), 0)
    return kind == "mean" or _is_constant(argument(node, 2, "alpha", default=1), 1)


def _parse(flow: Flow, spellings: _Spellings, step: str, value: Any, reader: Node) -> list[tuple[str, Any]] | None:
    """If `value` spells that step: each node in it, as "inner", and what stands for each "x" and for "eps"."""
    if step == "eps":
        return [("eps", value)] if isinstance(_value_of(value), int | float | torch.SymFloat) else None
    if tensor_of(value) is None and step != "statistics":
        return None
    trail = flow.trail(value, reader, exact=True)  # past any copies and widening casts
    node, copies = trail.origin, [("inner", each) for each in trail.between]
    if step not in spellings:
        return [*copies, ("x", node)]
    for kind, *steps in spellings[step]:
        operands = list(zip(steps, (first(node), second(node)), strict=False))
        has_numbers = all(_is_constant(given, each) for each, given in operands if not isinstance(each, str))
        if _is_plain(node, kind) and has_numbers:
            parsed: list[Any] = [_parse(flow, spellings, *each, node) for each in operands if isinstance(each[0], str)]
            if None not in parsed:
                return [*copies, ("inner", node), *chain(*parsed)]
    return None


def _reduced_dims(reduction: Node, shape: torch.Size) -> int:
    """How many of the last dims of `shape` it reduces and keeps, or 0 if it does anything else."""
    dims = argument(reduction, 1, "dim", "axis")
    if not isinstance(dims, list | tuple):
        dims = [dims]
    if not shape or not all(type(dim) is int for dim in dims):
        return 0
    count, result = len(dims), reduction if kind_of(reduction) != "var_mean" else next(iter(reduction.users))
    are_last = sorted(dim % len(shape) for dim in dims) == list(range(len(shape) - count, len(shape)))
    is_kept = tensor_of(result) is not None and same_shape(tensor_of(result).shape, [*shape[:-count], *[1] * count])
    return count if are_last and is_kept else 0


def _spelled_norm(flow: Flow, last: Node, spellings: _Spellings) -> NormNodes | None:
    """The norm without a weight in which `last` divides by the root, if one op can stand for its nodes."""
    parsed = _parse(flow, spellings, "norm", last, last)
    if parsed is None:
        return None
    (x, *others), nodes = ({each for role, each in parsed if role == name} for name in ("x", "inner"))
    input, inner = tensor_of(x), sorted(nodes - {last})
    dims, *other_dims = {
        _reduced_dims(each, input.shape) for each in inner if kind_of(each) in ("mean", "var", "var_mean")
    }
    if others or other_dims or not dims or not input.is_floating_point():
        return None
    if not all(tensor_of(each) is None or holds(tensor_of(each).dtype, input.dtype) for each in inner):
        return None
    reader = next(each for each in inner if x in each.all_input_nodes)
    for user in nodes:  # none may write what others see, and no write may fall between them
        if flow.aliases.writes_visibly(user):
            return None
        for value in {x, *inner}.intersection(user.all_input_nodes):
            if flow.aliases.is_written(value, reader if value is x else value, user):
                return None
    eps = dict(parsed)["eps"]
    return NormNodes(x, reader, last, centered=spellings is _LAYER_NORM, dims=dims, eps=eps, inner=inner)


def _parameter(flow: Flow, node: Node, kind: str, value: Node, norm: NormNodes) -> Node | None:
    """What `node` multiplies `value` by or adds to it, if that is one number for each element of a row."""
    other = second(node) if first(node) is value else first(node)
    parameter, rows = tensor_of(other), tensor_of(value)
    if not _is_plain(node, kind) or parameter is None or parameter.device != rows.device:
        return None
    if not same_shape(parameter.shape, rows.shape[-norm.dims :]):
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
    if kind_of(node) not in ("mul", "div"):
        return whole_norm(node)
    core = _spelled_norm(flow, node, _LAYER_NORM) or _spelled_norm(flow, node, _RMS_NORM)
    return core and _longest_form(flow, core)
