"""Which part of each operand an op needs, to compute one part of its result. Other sizes may be symbolic."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from sharded.dispatch.call import op_name
from sharded.dispatch.registry import REGISTRY
from sharded.fx.flow import is_idle_dropout
from sharded.fx.nodes import argument, first, kind_of, name_of, second, tensor_of
from sharded.fx.norms import whole_norm
from sharded.fx.sizes import fixed_size, same_size
from sharded.ops import pointwise

_ELEMENTWISE_RULES = pointwise.nonlinear, pointwise.where, pointwise.neg, pointwise.add, pointwise.mul, pointwise.div
_ELEMENTWISE = {op_name(each.name) for each in REGISTRY if each.source in _ELEMENTWISE_RULES}
NORMS = "layer_norm", "rms_norm", "sharded::rms_norm", "sharded::_offset_rms_norm"


class Part(NamedTuple):
    dim: int
    spans: tuple[int, ...]  # of all ranks, as `flat_spans` lists them

    def is_on_all_ranks(self) -> bool:
        """Many ops refuse an empty tensor."""
        return all(start < stop for start, stop in zip(self.spans[1::3], self.spans[2::3], strict=True))

    def stretched(self, dim: int, old_size: Any, new_size: Any) -> "Part | None":
        """The same share of a dim of another size, such as heads for features. None if that would cut an index."""
        old, new = fixed_size(old_size), fixed_size(new_size)
        if not old or not new or any(edge * new % old for edge in self.spans[1::3] + self.spans[2::3]):
            return None
        return Part(dim, tuple(each * new // old if at % 3 else each for at, each in enumerate(self.spans)))


# The operands that are not needed whole. None means that the op must compute its whole result.
Parts = dict[Node, Part] | None


def operand_parts(node: Node, part: Part) -> Parts:
    kind = kind_of(node)
    if name_of(node).endswith("_"):
        return None
    if kind in ("to", "clone") or is_idle_dropout(node):
        return {first(node): part}
    rule = _broadcasting if kind in _ELEMENTWISE else _RULES.get(kind)
    return rule(node, part) if rule else None


def resize(node: Node, dim: int, size: int) -> None:
    """Corrects the sizes among the arguments of a node that now computes a part."""
    if name_of(node) in ("view", "reshape", "expand"):
        sizes = list(_listed(node))
        sizes[dim] = size
        node.args = first(node), sizes
    if node.op == "call_method":  # a part may have other strides than the whole
        node.target = {"view": "reshape", "view_as": "reshape_as"}.get(name_of(node), node.target)


def _listed(node: Node) -> Sequence[Any]:
    """The sizes or dims after the tensor, whether they come one by one or in a list."""
    rest: Any = node.args[1:]
    return rest[0] if len(rest) == 1 and isinstance(rest[0], Sequence) else rest


def _lists_each_dim(node: Node) -> bool:
    items = _listed(node)
    return len(items) == tensor_of(node).ndim > 1 and not node.kwargs


def _broadcasting(node: Node, part: Part) -> Parts:
    """Dims match from the right. A size that is neither 1 nor the result's is that of grouped keys and values."""
    result, parts = tensor_of(node), {}
    for operand in node.all_input_nodes:
        if (tensor := tensor_of(operand)) is None:
            continue
        dim = part.dim - (result.ndim - tensor.ndim)
        if dim < 0 or same_size(tensor.shape[dim], 1):
            continue
        if not (stretched := part.stretched(dim, result.shape[part.dim], tensor.shape[dim])):
            return None
        parts[operand] = stretched
    return parts


def _along_other_dims(node: Node, part: Part) -> Parts:
    """For an op whose second argument has the dims that it works along, and which keeps those dims."""
    ndim, along = tensor_of(node).ndim, argument(node, 1, "dim")
    dims = along if isinstance(along, Sequence) else [along]
    if not dims or any(not isinstance(dim, int) or dim % ndim == part.dim for dim in dims):
        return None
    if any(tensor.ndim != ndim for each in node.all_input_nodes if (tensor := tensor_of(each)) is not None):
        return None
    return _broadcasting(node, part)


def _stack(node: Node, part: Part) -> Parts:
    along = argument(node, 1, "dim", default=0)
    if not isinstance(along, int) or along % tensor_of(node).ndim <= part.dim:
        return None
    return dict.fromkeys(node.all_input_nodes, part)


def _norm(node: Node, part: Part) -> Parts:
    norm: Any = whole_norm(node)
    return {norm.x: part} if 0 < norm.dims < tensor_of(node).ndim - part.dim else None


def _batched(node: Node, part: Part) -> Parts:
    """Attention and matrix products, whose last two dims stay whole."""
    if part.dim >= tensor_of(node).ndim - 2 or argument(node, 4, "dropout_p"):
        return None
    if any(tensor.ndim < 2 for each in node.all_input_nodes if (tensor := tensor_of(each)) is not None):
        return None
    return _broadcasting(node, part)


def _expand(node: Node, part: Part) -> Parts:
    return _broadcasting(node, part) if _lists_each_dim(node) else None


def _permute(node: Node, part: Part) -> Parts:
    dims, ndim = _listed(node), tensor_of(node).ndim
    if node.kwargs or not all(isinstance(dim, int) for dim in dims):
        return None
    order = [dim % ndim for dim in dims]
    if name_of(node) == "transpose":
        swapped = dict(zip(order, reversed(order), strict=True))
        order = [swapped.get(dim, dim) for dim in range(ndim)]
    return {first(node): Part(order[part.dim], part.spans)}


def _view(node: Node, part: Part) -> Parts:
    """The part follows the input's dim that has as many elements in front of it."""
    name, result, input = name_of(node), tensor_of(node), tensor_of(first(node))
    sized_like = {second(node): part} if name in ("view_as", "reshape_as") else {}
    has_sizes = name in ("view", "reshape") and _lists_each_dim(node)
    if input is None or not (sized_like or has_sizes or name in ("flatten", "unsqueeze")):
        return None
    in_front = math.prod(result.shape[: part.dim])
    for dim, size in enumerate(input.shape):
        if same_size(math.prod(input.shape[:dim]), in_front) and not same_size(size, 1):
            stretched = part.stretched(dim, result.shape[part.dim], size)
            return sized_like | {first(node): stretched} if stretched else None
    return None


def _subscript(node: Node, part: Part) -> Parts:
    """For slices, `None` and an ellipsis. The part's dim must be taken whole."""
    input, subscript = tensor_of(first(node)), second(node)
    items = list(subscript) if isinstance(subscript, tuple) else [subscript]
    if input is None or not all(isinstance(each, slice) or each is None or each is ... for each in items):
        return None
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * (input.ndim - sum(isinstance(each, slice) for each in items))
    if len(items) != tensor_of(node).ndim or items[part.dim] != slice(None):
        return None
    return {first(node): Part(part.dim - items[: part.dim].count(None), part.spans)}


_RULES: dict[str, Callable[[Node, Part], Parts]] = {
    **dict.fromkeys(["softmax", "log_softmax", "cat", "mean", "sum", "amax"], _along_other_dims),
    **dict.fromkeys(NORMS, _norm),
    **dict.fromkeys(["matmul", "bmm", "scaled_dot_product_attention"], _batched),
    **dict.fromkeys(["transpose", "permute"], _permute),
    "stack": _stack,
    "expand": _expand,
    "view": _view,
    "getitem": _subscript,
}
