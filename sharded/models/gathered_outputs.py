"""Shows hooks and `retain_grad` the gradient of an output, such as a hidden state, that is a gathered copy.

The model's later layers have read the split tensor, so their share of the gradient doesn't pass through the copy.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from sharded import compat
from sharded.errors import ShardingError
from sharded.tensor.autograd import BACKWARD, STANDS_FOR, GradientTarget
from sharded.tensor.sharded_tensor import ShardedTensor


def gathered(tensor: ShardedTensor) -> Tensor:
    copy = tensor.full_tensor()
    if not torch.compiler.is_dynamo_compiling() and copy.grad_fn is not None and tensor.grad_fn is not None:
        watcher = _Watcher(copy, tensor.output_nr)
        copy.grad_fn.metadata[STANDS_FOR] = get_gradient_edge(tensor)  # type: ignore[index]
        copy.grad_fn.register_hook(watcher.after_copy)
        tensor.grad_fn.register_prehook(watcher.before_source)
    return copy


class _Watcher:
    def __init__(self, copy: Tensor, place: int) -> None:
        self._copy, self._target, self._place = weakref.ref(copy), GradientTarget.of(copy), place
        with copy.register_hook(torch.clone):  # so that the table exists, which outlives the copy
            self._hooks = compat.tensor_hooks(copy)
        self._through_copy: Tensor | None = None

    def after_copy(self, of_inputs: tuple, of_outputs: tuple) -> None:
        if any(self._users()):
            self._through_copy = of_inputs[-1]

    def _users(self) -> tuple[list[Any], list[Tensor]]:
        """The user's hooks, and the copy if it retains its gradient."""
        hooks = [each for each in self._hooks.values() if not type(each).__module__.startswith("sharded.")]
        return hooks, [copy] if (copy := self._copy()) is not None and copy.retains_grad else []

    def before_source(self, gradients: tuple) -> tuple | None:
        total, seen, self._through_copy = gradients[self._place], self._through_copy, None
        hooks, retaining = self._users()
        if total is None or total is seen or not (hooks or retaining):
            return None
        if hooks and seen is not None:
            raise ShardingError(
                "a hook on one of the model's outputs has seen only a part of its gradient, since both the loss and "
                "later layers use it; register the hook on the tensor that a forward hook on its layer gets"
            )
        rest = self._target.receive(total if seen is None else total - seen, BACKWARD)
        for hook in hooks:
            rest = rest if (changed := hook(rest)) is None else changed
        for copy in retaining:
            copy.grad = rest.clone() if copy.grad is None else copy.grad + rest
        if not hooks:
            return None
        if isinstance(total, ShardedTensor):  # the node may be torch's, and take it to lie as before
            rest = GradientTarget.of(total).receive(rest, BACKWARD)
        return *gradients[: self._place], rest, *gradients[self._place + 1 :]
