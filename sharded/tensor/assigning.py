"""Refuses `plain.data = split`, which would leave the plain tensor without memory, so that its next use crashes.

Torch asks neither tensor's class there. But it does call an aten op on the two, and we can stand in front of that.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from sharded.errors import ShardingError

# Only calls that have a subclass or a mode pass this key, and they do so before a composite op is taken apart.
_KEY = "PythonTLSSnapshot"


@cache
def _library() -> torch.library.Library:
    return torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


@cache
def refuse_as_source(op: Any, kinds: tuple[type, ...]) -> None:
    """`op` precedes or makes an assignment of its second operand's memory to its first."""
    original = torch.library.get_kernel(op, _KEY)

    def kernel(keys: Any, target: Tensor, source: Tensor, *args: Any, **kwargs: Any) -> Any:
        if isinstance(source, kinds) and type(target) is not type(source):
            raise ShardingError(
                f"a {type(source).__name__} can't become the .data of a plain tensor; "
                "write it with .copy_(), or assign its .full_tensor()"
            )
        return original.call_boxed(keys, target, source, *args, **kwargs)

    _library().impl(op, kernel, _KEY, with_keyset=True)
