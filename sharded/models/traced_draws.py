"""Gives all ranks rank 0's random numbers in a graph, which can't set the generators as eager code does."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sharded.comm import Group
from sharded.fx.lowering.draws import DROPOUTS, RANDOM
from sharded.nn.traced import Traced

# The place, keyword and default of each argument that turns the draw off if it is 0 or False.
_SWITCHES: dict[Any, list[tuple[int, str, Any]]] = {
    func: [(1, "p", 0.5), (2, "training", "alpha" not in name) if hasattr(func, "__code__") else (2, "train", True)]
    for func, name in DROPOUTS.items()
}
_SWITCHES[F.rrelu] = [(3, "training", False)]
_SWITCHES[F.scaled_dot_product_attention] = [(4, "dropout_p", 0.0)]
_SWITCHES[F.multi_head_attention_forward] = [(10, "dropout_p", 0.0), (13, "training", True)]


class FirstRanksDraws(TorchFunctionMode):
    """Broadcasts the result of each op that draws. Such an op never runs on a rank's own heads or features."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group = group

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and type(args[0]).__module__ == "numpy":  # Dynamo sends numpy's operators here as Tensor's methods
            args = (torch.as_tensor(args[0]), *args[1:])
        if func is Tensor.unflatten:  # under a mode, Dynamo would trace into it, and fail at its `super()`
            func = torch.unflatten
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func not in RANDOM:
            return result
        for at, keyword, default in _SWITCHES.get(func, ()):
            if not (args[at] if at < len(args) else kwargs.get(keyword, default)):
                return result
        if isinstance(result, tuple):
            return tuple(None if each is None else self._first_ranks(each) for each in result)
        if kwargs.get("out") is not None or (args and result is args[0]) or RANDOM[func].endswith("_"):
            return result.copy_(self._first_ranks(result))
        return self._first_ranks(result)

    def _first_ranks(self, tensor: Tensor) -> Tensor:
        return Traced(self._group, "drawing random numbers").first_ranks(tensor)
