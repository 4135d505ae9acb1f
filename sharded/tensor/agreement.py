"""With SHARDED_CHECK=1, ranks compare the plain tensors and numbers that meet a ShardedTensor, which count as equal."""

import ctypes
import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import wraps
from itertools import zip_longest
from numbers import Number
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from sharded.comm import Group
from sharded.comm.settings import CHECKING
from sharded.errors import CollectiveError
from sharded.kernels.native import as_bytes
from sharded.tensor.sharded_tensor import ShardedTensor, plain
from sharded.tensor.state import form_of

Function = TypeVar("Function", bound=Callable[..., Any])

# These never communicate, read no values of their other arguments, or take a device number.
_UNCHECKED = {
    *("size", "stride", "dim_order", "is_same_size", "result_type", "_has_compatible_shallow_copy_type"),
    *("__reduce_ex__", "__deepcopy__", "to", "cuda", "type", "type_as", "view_as", "reshape_as", "expand_as"),
}
# These overwrite their first argument, which may be uninitialised.
_OVERWRITE = {"copy_", "__setitem__"}
# Ops that are written in terms of others may rightly pass them different values on each rank.
_in_an_op = ContextVar("in_an_op", default=False)


def checksum(tensor: Tensor) -> str:
    data = as_bytes(plain(tensor).detach().cpu())
    return hashlib.sha256((ctypes.c_char * data.nbytes).from_address(data.data_ptr())).hexdigest()[:16]


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _leaves(f"{name}[{index}]", item)
    elif isinstance(value, Tensor | Number):
        yield name, value


def _describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return str(value)
    if value.is_nested or value.is_quantized or hasattr(value, "__tensor_flatten__"):
        return f"a {type(value).__name__}"
    values = "" if value.is_meta else f" with checksum {checksum(value.to_dense())}"
    return f"a {value.dtype} {list(value.shape)}{values}"


def _compare(op: str, args: tuple, kwargs: dict[str, Any]) -> None:
    named = [(f"argument {index + 1}", value) for index, value in enumerate(args)] + sorted(kwargs.items())
    leaves = [leaf for name, value in named for leaf in _leaves(name, value)]
    group = next((form_of(value).group for _, value in leaves if isinstance(value, ShardedTensor)), None)
    ignored = ["out", "device"]
    if op in _OVERWRITE:
        ignored.append("argument 1")
    replicated = [
        (name, value)
        for name, value in leaves
        if not isinstance(value, ShardedTensor) and name.partition("[")[0] not in ignored
    ]
    if group and replicated:
        assert_replicated(group, op.strip("_") if op.startswith("__") else op, replicated)


def assert_replicated(group: Group, op: str, replicated: Iterable[tuple[str, Any]]) -> None:
    """Raises on every rank unless these named values are the same on all."""
    with torch.no_grad():
        reports = group.all_gather_json([op, *(f"{name} as {_describe(value)}" for name, value in replicated)])
    for rank, report in enumerate(reports):
        if report[0] != reports[0][0]:
            raise CollectiveError(f"ranks disagree: rank 0 runs {reports[0][0]}, but rank {rank} runs {report[0]}")
        for first, other in zip_longest(reports[0], report, fillvalue="no such argument"):
            if first != other:
                sides = f"rank 0 has {first}, and rank {rank} has {other}"
                raise CollectiveError(f"{op}: plain operands must be equal on all ranks, but {sides}")


def checks_agreement(op: str) -> Callable[[Function], Function]:
    """Marks a function that users call as `op`. Without SHARDED_CHECK=1 it is returned as it is."""

    def decorate(function: Function) -> Function:
        @wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            if _in_an_op.get():
                return function(*args, **kwargs)
            token = _in_an_op.set(True)
            try:
                if op not in _UNCHECKED:
                    _compare(op, args, kwargs)
                return function(*args, **kwargs)
            finally:
                _in_an_op.reset(token)

        return cast(Function, run)

    return decorate if CHECKING else lambda function: function
