"""Serves `out=` for every op: the op runs without it, and the result is copied in."""

from typing import Any

from torch import Tensor

from sharded.compat import PLAIN_TYPES
from sharded.dispatch.call import Entry, flatten
from sharded.dispatch.fallback import run_gathered
from sharded.kernels import autocast
from sharded.tensor.sharded_tensor import ShardedTensor


def run_with_out(op: str, func: Any, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
    rest = {key: value for key, value in kwargs.items() if key != "out"}
    out = kwargs["out"]
    if out is None:
        return entry(*args, **rest)
    is_sharded = any(isinstance(value, ShardedTensor) for value in flatten((*args, *rest.values())))
    result = autocast.blind(entry if is_sharded else func)(*args, **rest)  # torch never autocasts an op with `out`
    results = flatten([tuple(result) if isinstance(result, tuple) else result])
    targets = flatten([out])
    for target, value in zip(targets, results, strict=False):
        if (
            type(target) in PLAIN_TYPES
            and not target.numel()
            and isinstance(value, Tensor)
            and value.dtype is target.dtype
        ):
            target.resize_(value.shape)
    if _kinds(results) != _kinds(targets):  # torch resizes, casts or refuses, in ways that differ from op to op
        return run_gathered(op, func, args, kwargs)
    for target, value in zip(targets, results, strict=True):
        target.copy_(value)
    return type(result)(targets) if isinstance(result, tuple) else out


def _kinds(values: list[Any]) -> list[tuple]:
    return [(each.shape, each.dtype, each.device) for each in values if isinstance(each, Tensor)]
