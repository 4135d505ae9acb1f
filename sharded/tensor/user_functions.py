"""A user's `autograd.Function` may compute a split gradient for a plain operand. This makes such a gradient whole.

We never see that function's operands. So a gradient stays split only if the node that gets it is known to take one.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

from torch.autograd.function import BackwardCFunction

from sharded import compat
from sharded.tensor.autograd import BACKWARD, GradientTarget
from sharded.tensor.sharded_tensor import ShardedTensor

_HAS_SPLIT_RESULTS = "sharded_has_split_results"
_PLAIN = GradientTarget(None, None)


def note_split_results(results: Any) -> None:
    """For what one of torch's own ops has returned. Call it without subclasses."""
    for result in results if isinstance(results, tuple | list) else (results,):
        if type(result) is ShardedTensor and (node := result.grad_fn) is not None:
            node.metadata[_HAS_SPLIT_RESULTS] = True  # type: ignore[index]  # it is a property


def _takes_split_gradient(node: Any) -> bool:
    if hasattr(node, "variable"):  # a leaf's
        return isinstance(node.variable, ShardedTensor)
    return isinstance(node, BackwardCFunction) or _HAS_SPLIT_RESULTS in node.metadata


def run_backward(backward: Callable[..., Any], node: Any, /, *args: Any) -> Any:
    """Wraps the backward of every Function."""
    found = backward(node, *args)
    gradients = list(found) if isinstance(found, tuple) else [found]
    # Ours leave a sum pending until all that a tensor gets has been added up.
    if ShardedTensor not in map(type, gradients) or compat.function_of(node).__module__.startswith("sharded."):
        return found
    receivers = (each for each, _ in node.next_functions if each is not None)
    for at, receiver in zip(compress(range(len(gradients)), node.needs_input_grad), receivers, strict=False):
        if type(gradients[at]) is ShardedTensor and not _takes_split_gradient(receiver):
            gradients[at] = _PLAIN.receive(gradients[at], BACKWARD)
    return tuple(gradients)
