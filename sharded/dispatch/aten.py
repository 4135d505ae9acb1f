"""ShardedTensor's `__torch_dispatch__`. It serves the aten ops that autograd runs, forward and backward.

Most have a namesake among torch's functions, and go to its rule. One without any rule gathers, which is slow but right.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.dispatch.call import Entry
from sharded.dispatch.fallback import run_gathered
from sharded.dispatch.registry import HANDLERS
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import forget_origin

# For ops that have no such namesake, by name. Each makes the entry for one overload. `ops/aten.py` fills it.
ENTRY_MAKERS: dict[str, Callable[[Any], Entry]] = {}
ANY_POINTWISE_OP = ""  # the key for all others that torch tags as pointwise


def torch_dispatch(cls: type, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
    with compat.as_in_eager_code(), torch.no_grad():
        result = _entry_of(func)(*args, **kwargs or {})
        if isinstance(result, tuple | list):
            return [_for_autograd(each, args) for each in result]
        return _for_autograd(result, args)


def _for_autograd(result: Any, args: tuple) -> Any:
    """Autograd itself makes the result a view, if the op is one."""
    if not isinstance(result, Tensor) or (args and result is args[0]):
        return result
    if isinstance(result, ShardedTensor):
        forget_origin(result)
    return result if isinstance(result, ShardedTensor) else result.detach()


@cache
def _entry_of(op: Any) -> Entry:
    schema = compat.op_schema(op)
    namespace, _, name = schema.name.partition("::")
    if op in HANDLERS:  # a user's
        return HANDLERS[op]
    if namespace == "aten" and not any(each.is_out for each in schema.arguments):
        if name in ENTRY_MAKERS:
            return ENTRY_MAKERS[name](op)
        for func in compat.built_in_functions(name):
            if func in HANDLERS:
                return HANDLERS[func]
        if torch.Tag.pointwise in op.tags:
            return ENTRY_MAKERS[ANY_POINTWISE_OP](op)
    return partial(gathering, op)


def gathering(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return run_gathered(op.overloadpacket.__name__, op, args, kwargs)
