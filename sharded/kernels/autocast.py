"""Keeps autocast out of our own arithmetic, while results still get the dtypes that torch gives under it.

Autocast does nothing but cast an op's operands. So where a rule replaces torch's op with arithmetic of its own, that
runs with autocast off, on operands that are cast as torch's would be.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from sharded import compat

Function = TypeVar("Function", bound=Callable[..., Any])


def state() -> tuple:
    """For the key of any cache whose entries know a result's dtype."""
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda"))


def blind(function: Function) -> Function:
    """`function`, run with autocast off."""

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not compat.is_autocast_on():
            return function(*args, **kwargs)
        with compat.without_autocast():
            return function(*args, **kwargs)

    return cast(Function, run)


def in_place_of(rehearse: Callable[[], Any], own: Callable[..., Any]) -> Callable[..., Any]:
    """`own`, made fit to replace torch's op under the autocast that is now on. `rehearse` runs that op on stand-ins."""
    dtypes = _dtypes(rehearse())
    try:
        is_cast = _dtypes(blind(rehearse)()) != dtypes
    except RuntimeError:  # the operands' dtypes fit together only once they are cast
        is_cast = True
    if not is_cast:
        return blind(own)

    def as_result(operand: Tensor) -> Tensor:
        is_eligible = operand.is_floating_point() and operand.dtype is not torch.float64
        return operand.to(dtypes[0]) if is_eligible else operand

    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = compat.tree_map_only(Tensor, as_result, (args, kwargs))
        return own(*args, **kwargs)

    return blind(run)


def _dtypes(result: Any) -> list[torch.dtype]:
    return [leaf.dtype for leaf in compat.tree_leaves(result) if isinstance(leaf, Tensor)]
