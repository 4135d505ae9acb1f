"""Keeps gradients right inside a local block, where plain tensors are of two kinds.

Those that come from a column layer are this rank's own. The others, such as a norm's weight or a mask, are the same on
all ranks. Where one of those meets a local tensor, this rank computes only a term of its gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sharded import compat, markers
from sharded.dispatch.call import flatten
from sharded.nn.local import Boundary
from sharded.tensor.autograd import is_local, mark_local

# These take only a shape, a dtype or a device from their other operands.
_READ_THE_FIRST = {Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.reshape_as, Tensor.expand_as}
# These may make a copy for each of this rank's heads, so that the result's shape differs between ranks.
_REPEAT = {Tensor.expand, Tensor.expand_as, Tensor.broadcast_to, Tensor.repeat, Tensor.repeat_interleave, Tensor.tile}
_REPEAT |= {torch.broadcast_to, torch.repeat_interleave, torch.tile}


class FollowsLocalTensors(TorchFunctionMode):
    """Marks all that is computed from a local tensor as local too. An adapter is not the block's own code."""

    def __init__(self, boundary: Boundary, is_in_own_code: Callable[[], bool]) -> None:
        super().__init__()
        self._boundary, self._is_in_own_code = boundary, is_in_own_code

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = args[:1] if func in _READ_THE_FIRST else flatten((*args, *kwargs.values()))
        repeats = func in _REPEAT and self._is_in_own_code() and compat.any_requires_grad(*operands)
        if not (repeats or any(map(is_local, operands))):
            return func(*args, **kwargs)
        if any(isinstance(each, Tensor) and each.requires_grad and not is_local(each) for each in operands):
            args, kwargs = compat.tree_map_only(Tensor, self._for_own_use, (args, kwargs))
        result = func(*args, **kwargs)
        changed = args[0] if func is Tensor.__setitem__ else result
        for each in changed if isinstance(changed, tuple | list) else [changed]:
            if isinstance(each, Tensor):
                mark_local(each)
        return result

    def _for_own_use(self, tensor: Tensor) -> Tensor:
        return self._boundary.shared(tensor) if tensor.requires_grad and torch.is_grad_enabled() else tensor


def follow_in_graph(boundary: Boundary, is_own_code: bool) -> None:
    markers.set_context("local block", _following, boundary, is_own_code)


def stop_following_in_graph() -> None:
    markers.set_context("local block")


def _following(boundary: Boundary, is_own_code: bool) -> FollowsLocalTensors:
    return FollowsLocalTensors(boundary, lambda: is_own_code)
