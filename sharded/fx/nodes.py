"""Reads a node the same way whether it calls an aten op, a torch function, a method or an operator."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from sharded import compat

_OPERATORS = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OPERATORS_IN_PLACE = {f"i{name}": f"{name}_" for name in (*_OPERATORS, "lshift", "rshift")}
_SYNONYMS = {
    "all_reduce": "",  # somebody's method, not one of the ops below
    "wait": "",
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "_fused_rms_norm": "rms_norm",
    "native_layer_norm": "layer_norm",
    "_c10d_functional::all_reduce": "all_reduce",
    "_c10d_functional::wait_tensor": "wait",
    "sharded::all_reduce": "all_reduce",
    "prims::convert_element_type": "to",
    **dict.fromkeys(["_to_copy", "type", "type_as", "float", "double", "half", "bfloat16"], "to"),
    **dict.fromkeys(["contiguous", "detach", "alias", "sharded::_restride"], "clone"),
    **dict.fromkeys(["reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"], "view"),
    **dict.fromkeys(["view_as", "reshape_as"], "view"),
}


def _is_builtin(module: str) -> bool:
    """Not the functions of torch.distributed, which write their arguments without a sign of it in their names."""
    return module.split(".")[0] in ("torch", "_operator", "builtins", "math") and "distributed" not in module


def name_of(node: Node) -> str:
    """As aten spells it, or "namespace::name" for other ops. Empty for what is not torch's or Python's own."""
    target = compat.op_packet(node.target)
    if node.op == "call_method":
        name = target
    elif node.op != "call_function" or isinstance(target, compat.HigherOrderOperator):
        return ""
    elif isinstance(target, compat.OpOverloadPacket):
        name = compat.op_name(target).removeprefix("aten::")
    elif _is_builtin(getattr(target, "__module__", None) or ""):
        name = getattr(target, "__name__", "")
    else:
        return ""
    name = name[2:-2] if name.startswith("__") and name.endswith("__") else name
    return _OPERATORS_IN_PLACE.get(name, name)


def kind_of(node: Any) -> str:
    """One name for all the ways to compute a value, in place or not."""
    if not isinstance(node, Node) or node.kwargs.get("out") is not None:
        return ""
    name = name_of(node).removesuffix("_")
    return _SYNONYMS.get(name, name)


def argument(node: Node, index: int, *names: str, default: Any = None) -> Any:
    if index < len(node.args):
        return node.args[index]
    return next((node.kwargs[name] for name in names if name in node.kwargs), default)


def first(node: Node) -> Any:
    return argument(node, 0, "input", "self", "x", "tensor")


def second(node: Node) -> Any:
    return argument(node, 1, "other", "residual", "src", "exponent")


def group_name(collective: Node) -> Any:
    """It is the last argument of every collective."""
    return collective.kwargs.get("group_name") or collective.args[-1]


def results(node: Node, index: int) -> list[Node]:
    return [user for user in node.users if kind_of(user) == "getitem" and user.args[1] == index]


def recorded(node: Node) -> Any:
    """What the tracer, or `ShapeProp`, saw the node return."""
    for key in "val", "example_value":
        if node.meta.get(key) is not None:
            return node.meta[key]
    facts = node.meta.get("tensor_meta")
    if facts is not None and hasattr(facts, "stride"):
        return torch.empty_strided(facts.shape, facts.stride, dtype=facts.dtype, device="meta")
    return None


def tensor_of(node: Any) -> Any:
    """A tensor with the node's shape and dtype, or None. A subclass such as DTensor has collectives of its own."""
    value = recorded(node) if isinstance(node, Node) else None
    if value is None and kind_of(node) in ("wait", "clone"):
        return tensor_of(first(node))
    is_plain = isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested
    return value if is_plain and not hasattr(value, "__tensor_flatten__") else None


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether a cast from `narrow` to `wide` keeps every value."""
    return wide is narrow or (wide.is_floating_point and narrow.is_floating_point and wide.itemsize > narrow.itemsize)


def is_size_query(node: Node) -> bool:
    kind = kind_of(node)
    return kind in ("size", "sym_size", "numel", "sym_numel") or (kind == "getattr" and node.args[1] == "shape")
