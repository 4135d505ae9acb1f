"""Reads a node the same way whether it calls an aten op, a torch function, a method or an operator."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from sharded import compat, dynamo
from sharded.dispatch.registry import RULES
from sharded.ops import casts, pointwise, view

_OPERATORS = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OPERATORS_IN_PLACE = {f"i{name}": f"{name}_" for name in (*_OPERATORS, "lshift", "rshift")}
# The ops that share a rule in eager mode are of one kind.
_KINDS = {casts.cast: "to", casts.clone: "clone", view.reshape: "view", pointwise.mul: "mul", pointwise.div: "div"}
_SYNONYMS = {
    **{each.name: _KINDS[each.source] for each in RULES.values() if each.source in _KINDS},
    **dict.fromkeys(["all_reduce", "wait"], ""),  # somebody's methods, not the ops below
    **dict.fromkeys(["_c10d_functional::all_reduce", "sharded::all_reduce", "sharded::_layer_sum"], "all_reduce"),
    **dict.fromkeys(["_to_copy", "prims::convert_element_type"], "to"),
    **dict.fromkeys(["detach", "alias", "sharded::_restride"], "clone"),
    **dict.fromkeys(["_unsafe_view", "squeeze", "unsqueeze"], "view"),
    "_c10d_functional::wait_tensor": "wait",
    "truediv": "div",
    "subtract": "sub",
    "_fused_rms_norm": "rms_norm",
    "native_layer_norm": "layer_norm",
}


def _is_builtin(function: Any) -> bool:
    """Whether it is torch's or Python's own.

    Those of torch.distributed don't count, since they write their arguments without a sign of it in their names.
    """
    module = getattr(function, "__module__", None)
    if not module or "distributed" in module:
        return False
    return module.split(".")[0] in ("torch", "_operator", "builtins", "math")


def name_of(node: Node) -> str:
    """The name of what `node` calls: as aten spells it, "namespace::name" for other ops, and "" for unknown code."""
    target = compat.op_packet(node.target)
    if node.op == "call_method":
        name = target
    elif node.op != "call_function" or dynamo.is_higher_order_op(target):
        return ""
    elif isinstance(target, compat.OpOverloadPacket):
        name = compat.op_name(target).removeprefix("aten::")
    elif _is_builtin(target):
        name = getattr(target, "__name__", "")
    else:
        return ""
    if name.startswith("__") and name.endswith("__"):
        name = name[2:-2]
    return _OPERATORS_IN_PLACE.get(name, name)


def kind_of(node: Any) -> str:
    """One name for all the ways to compute a value, in place or not."""
    if not isinstance(node, Node) or node.kwargs.get("out") is not None:
        return ""
    name = name_of(node).removesuffix("_")
    return _SYNONYMS.get(name, name)


def argument(node: Node, index: int, *names: str, default: Any = None) -> Any:
    """An argument of the call, whether it was given by position or under one of `names`."""
    if index < len(node.args):
        return node.args[index]
    for name in names:
        if name in node.kwargs:
            return node.kwargs[name]
    return default


def first(node: Node) -> Any:
    return argument(node, 0, "input", "self", "x", "tensor")


def second(node: Node) -> Any:
    return argument(node, 1, "other", "residual", "src", "exponent")


def group_name(collective: Node) -> Any:
    """The name of a collective's process group, which is always its last argument."""
    if name := collective.kwargs.get("group_name"):
        return name
    return collective.args[-1]


def results(node: Node, index: int) -> list[Node]:
    """The nodes that take item `index` of the tuple that `node` returns."""
    return [user for user in node.users if kind_of(user) == "getitem" and user.args[1] == index]


def recorded(node: Node) -> Any:
    """What the tracer, or `ShapeProp`, saw the node return."""
    for key in "val", "example_value":
        if node.meta.get(key) is not None:
            return node.meta[key]
    metadata = node.meta.get("tensor_meta")
    if metadata is not None and hasattr(metadata, "stride"):
        return torch.empty_strided(metadata.shape, metadata.stride, dtype=metadata.dtype, device="meta")
    return None


def tensor_of(node: Any) -> Any:
    """A tensor with the node's shape and dtype, or None if it is not known to give a plain tensor."""
    value = recorded(node) if isinstance(node, Node) else None
    if value is None and kind_of(node) in ("wait", "clone"):
        return tensor_of(first(node))
    if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_nested:
        return None
    if hasattr(value, "__tensor_flatten__"):  # a subclass such as DTensor has collectives of its own
        return None
    return value


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether a cast from `narrow` to `wide` keeps every value."""
    if wide is narrow:
        return True
    return wide.is_floating_point and narrow.is_floating_point and wide.itemsize > narrow.itemsize


def is_size_query(node: Node) -> bool:
    kind = kind_of(node)
    return kind in ("size", "sym_size", "numel", "sym_numel") or (kind == "getattr" and node.args[1] == "shape")


def insert(before: Node, op: Any, *args: Any, value: Any, **kwargs: Any) -> Node:
    """Inserts a call in front of `before`, with `value` as its recorded result. A string is the name of a method."""
    with before.graph.inserting_before(before):
        node = before.graph.create_node("call_method" if isinstance(op, str) else "call_function", op, args, kwargs)
    node.meta["val"] = value
    return node


def follow_with(node: Node, op: Any, *args: Any) -> Node:
    """Gives the users of `node` the result of `op(node, *args)`, which is like its own."""
    later = insert(node.next, op, node, *args, value=tensor_of(node))
    node.replace_all_uses_with(later, lambda user: user is not later)
    return later


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
