"""Notes each op on ShardedTensors, with its plain tensors and its numbers, for the ranks to compare."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from torch import Tensor

from sharded.comm import Group
from sharded.comm.settings import CHECKING
from sharded.compat import PLAIN_TYPES
from sharded.dispatch.call import is_operator_variant
from sharded.kernels import native
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import form_of

Function = TypeVar("Function", bound=Callable[..., Any])

# One rank alone may run these, as it does to print or to store its shard. They keep a tensor's values or only describe
# it, and never communicate. Some take a device number.
_UNNOTED = {
    *("size", "stride", "is_contiguous", "dim_order", "storage_offset", "is_same_size", "result_type", "get_device"),
    *("is_conj", "is_neg", "is_inference", "is_pinned", "is_shared", "is_floating_point", "is_complex", "is_signed"),
    *("_has_compatible_shallow_copy_type", "__reduce_ex__", "__deepcopy__", "module_load", "requires_grad_"),
    *("detach", "detach_", "clone", "contiguous", "view_as", "reshape_as", "expand_as"),
    *("to", "type", "type_as", "cpu", "cuda", "float", "double", "half", "bfloat16"),
    *("long", "int", "short", "char", "byte", "bool", "zeros_like"),
    *("empty_like", "new", "new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided", "new_tensor"),
    *("register_hook", "register_post_accumulate_grad_hook", "retain_grad"),
}
# Most plain tensors in their lists meet no shard, and some are uninitialised. `ops/foreach.py` notes the rest.
_ON_LISTS = ("_foreach_", "_fused_")


class _Thread(threading.local):
    # Ops that are written in terms of others may rightly pass them different values on each rank.
    is_in_an_op = False


_thread = _Thread()


def noting(op: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which users call as `op`."""
    if op in _UNNOTED or op.startswith(_ON_LISTS):
        return function
    noted = _always_noting(op, function)
    if op == "copy_":  # from shard to shard, it is one of those too
        return lambda *args, **kwargs: (function if _is_sharded(args[1:]) else noted)(*args, **kwargs)
    if op == "baddbmm":
        return lambda *args, **kwargs: noted(*_without_unread_term(args, kwargs.get("beta")), **kwargs)
    return noted


def _without_unread_term(args: tuple, beta: Any) -> tuple:
    """With `beta=0`, attention code passes `torch.empty` as the term, which differs between ranks."""
    if beta == 0 and args and type(args[0]) in PLAIN_TYPES and not args[0].requires_grad:
        return args[0].new_zeros(()).expand(args[0].shape), *args[1:]
    return args


def _is_sharded(args: tuple) -> bool:
    return bool(args) and type(args[0]) is ShardedTensor


def _always_noting(op: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`note_and_call` in csrc/notes.cpp is the twin of this."""
    # A plain tensor that an op writes may be uninitialised. It gets the whole result, which mixes no two ranks' values.
    writes_first = op == "__setitem__" or is_operator_variant(op, "i") or (op.endswith("_") and op[-2] != "_")
    name = op.strip("_") if op.startswith("__") else op
    if native.cpu is not None and not CHECKING:
        return native.cpu.FastEntry(function, name, writes_first)

    def run(*args: Any, **kwargs: Any) -> Any:
        if _thread.is_in_an_op:
            return function(*args, **kwargs)
        if (group := _group_among((*args, *kwargs.values()))) and group.ledger.notes is not None:
            named = {key: value for key, value in kwargs.items() if key not in ("out", "device")}
            _note(group, name, (None, *args[1:]) if writes_first and args else args, named)
        _thread.is_in_an_op = True
        try:
            return function(*args, **kwargs)
        finally:
            _thread.is_in_an_op = False

    return run


def _group_among(values: tuple | list, depth: int = 2) -> Group | None:
    for value in values:
        if type(value) is ShardedTensor:
            return form_of(value).group
        if depth > 1 and isinstance(value, tuple | list) and (group := _group_among(value, depth - 1)):
            return group
    return None


def _note(group: Group, op: str, args: tuple, kwargs: dict[str, Any]) -> None:
    group.ledger.add(op, args, kwargs)
    if CHECKING and any(type(each) is not ShardedTensor and each is not None for each in (*args, *kwargs.values())):
        group.settle(op, waits=True)


def checks_agreement(op: str) -> Callable[[Function], Function]:
    """As `noting`, for a function whose signature and docstring users see."""

    def decorate(function: Function) -> Function:
        noted = noting(op, function)
        return cast(Function, wraps(function)(lambda *args, **kwargs: noted(*args, **kwargs)))

    return decorate


def note_plain(group: Group, op: str, name: str, tensor: Tensor | None) -> None:
    """For a tensor that meets shards outside any op, as a layer's input does."""
    group.ledger.note_one(op, name, tensor)
    if CHECKING and tensor is not None and type(tensor) is not ShardedTensor:
        group.settle(op, waits=True)
