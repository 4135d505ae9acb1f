"""Where gradients lie, and the nodes that link a conversion's result to its input.

Autograd sees ShardedTensors as whole tensors, so all ranks build the same graph. On its way back a gradient may be
plain, split in any way or a pending sum, as any operand may. It is put where its tensor lies only where that shows: at
leaves, at plain tensors, and before a user's hook.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import torch
from torch import Tensor

from sharded import compat, features
from sharded.comm import Group
from sharded.comm.calls import join
from sharded.comm.reshard import reshard
from sharded.errors import ShardingError
from sharded.features import Feature
from sharded.layout import Layout
from sharded.tensor.form import Form, dense_strides, dim_order
from sharded.tensor.state import (
    StatefulTensor,
    following_form,
    form_of,
    is_shared,
    local_of,
    moved_local,
    new_tensor,
    value_form,
)

Function = TypeVar("Function", bound=Callable[..., Any])

_IS_LOCAL = "_sharded_is_local"
_IS_SOLE_OWNER = "_sharded_is_sole_owner"
_IS_LIKELY_OWNER = "_sharded_is_likely_owner"
STANDS_FOR = "sharded: stands for"  # in a copy's node: the edge whose whole gradient counts as the copy's
BACKWARD = "backward"  # the op that traces and errors name, where a gradient travels to its tensor


def is_recording(values: Iterable[Any]) -> bool:
    """Whether autograd must see an op on these tensors, or lists or tuples of tensors."""
    return torch.is_grad_enabled() and compat.any_requires_grad(*(list(v) if type(v) is tuple else v for v in values))


def is_local(value: Any) -> bool:
    """Whether it is a plain tensor inside a region, whose gradient is this rank's own."""
    return isinstance(value, Tensor) and hasattr(value, _IS_LOCAL)


def mark_local(tensor: Tensor) -> Tensor:
    vars(tensor)[_IS_LOCAL] = True
    return tensor


def mark_as_sole_owner(gradient: Tensor) -> None:
    """No other tensor has this gradient's buffer, so a leaf may take it without a copy."""
    if isinstance(gradient, StatefulTensor):
        vars(gradient)[_IS_SOLE_OWNER] = True


def mark_as_likely_owner(gradient: Tensor | None) -> None:
    """A leaf may take this gradient if by then no other tensor has its memory. Its buffer must be a new alias."""
    if isinstance(gradient, StatefulTensor):
        vars(gradient)[_IS_LIKELY_OWNER] = True


def _take_ownership(gradient: Any) -> bool:
    if vars(gradient).pop(_IS_LIKELY_OWNER, False):
        return compat.is_held_by_at_most(local_of(gradient), 1) and not is_shared(gradient)
    return vars(gradient).pop(_IS_SOLE_OWNER, False) and not is_shared(gradient)


def refuse_backward(what: str) -> NoReturn:
    raise ShardingError(f"gradients are not offered through {what}")


def check_backward() -> None:
    """Each backward of ours starts with this. None of them is differentiable."""
    features.require(Feature.GRADIENTS)
    if torch.is_grad_enabled():
        raise ShardingError("create_graph=True is not offered for a backward pass through ShardedTensors")


def note_gradient(group: Group, gradient: Tensor | None, name: str) -> None:
    """Makes the backward pass a joint call of the group, whose ranks then compare the gradient if it is plain."""
    join(group)
    if not isinstance(gradient, StatefulTensor):
        group.ledger.note(BACKWARD, {name: gradient})


def strided(gradient: Tensor) -> Tensor:
    """In torch 2.11, `to_dense` would take even a dense tensor out of a compiler's hands."""
    return gradient if gradient.layout is torch.strided else gradient.to_dense()


def local_gradient(gradient: Tensor, layout: Layout, group: Group, op: str, *, copy: bool = False) -> Tensor:
    """This rank's part of a gradient of any kind, for a tensor that lies as `layout` says."""
    note_gradient(group, gradient, f"the gradient that reaches {op}")
    layout = layout.summed()  # each term of a sum has the sum's gradient
    if isinstance(gradient, StatefulTensor):
        return moved_local(gradient, layout, op, copy=copy)
    return reshard(group, strided(gradient), layout.whole(), layout, op, copy=copy)


class GradientTarget(NamedTuple):
    """Where a tensor's gradient is to lie."""

    kind: Any
    form: Form | None  # None for a plain tensor

    @staticmethod
    def of(tensor: Tensor) -> GradientTarget:
        return GradientTarget(type(tensor), value_form(tensor) if isinstance(tensor, StatefulTensor) else None)

    def receive(self, gradient: Tensor, op: str, *, copy: bool = False) -> Tensor:
        form = self.form
        if form is None or not form.layout.split_dims:
            if not isinstance(gradient, StatefulTensor):
                return gradient
            check_backward()
            join(form_of(gradient).group)
            return moved_local(gradient, form_of(gradient).layout.whole(), op, copy=is_shared(gradient))
        check_backward()
        join(form.group)
        dense = Form(form.group, form.layout.summed(), dense_strides(form.shape, dim_order(form.strides)))
        if isinstance(gradient, StatefulTensor) and form_of(gradient) is dense and not copy:
            return gradient
        local = local_gradient(gradient, dense.layout, form.group, op, copy=True)
        return new_tensor(self.kind, dense.arrange(local), dense)


class _Receiver:
    """A tensor's first hook. It runs once autograd has added up all that the tensor gets, so a sum is reduced once."""

    __torch_unserializable__ = True  # or pickling the tensor would warn
    hooks: Callable[[], Any]  # a weak reference to the table that holds it, since a cycle would keep the shard alive

    def __init__(self, tensor: Tensor) -> None:
        self._target = GradientTarget.of(tensor)
        is_sharded_leaf = isinstance(tensor, StatefulTensor) and tensor.is_leaf
        self._current_form = following_form(tensor) if is_sharded_leaf else None  # which `reshard` may change
        self._tensor = weakref.ref(tensor) if getattr(tensor.grad_fn, "takes_any_gradient", False) else None

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or self._is_unseen():
            return None
        if self._current_form is None:
            return self._target.receive(gradient, BACKWARD)
        # Autograd can't see that two gradients share a buffer, and it adds to a leaf's in place.
        may_take = _take_ownership(gradient)
        return self._target._replace(form=self._current_form()).receive(gradient, BACKWARD, copy=not may_take)

    def _is_unseen(self) -> bool:
        """Whether only a node of ours gets the gradient. That may need just a part of a sum, which costs less."""
        if self._tensor is None or len(self.hooks()) > 1:
            return False
        tensor = self._tensor()
        return tensor is None or not tensor.retains_grad


def expect_gradient(tensor: Tensor) -> None:
    """Sees to it that the tensor's gradient, if it needs one, lies as the tensor does."""
    with compat.without_subclasses():
        if not tensor.requires_grad:
            return
        if is_local(tensor):
            refuse_backward("a tensor that a block has computed for this rank's heads, and then uses for all ranks")
        _ = tensor.grad_fn  # a view drops its hooks here, if its base has been written
        if any(type(hook) is _Receiver for hook in compat.tensor_hooks(tensor).values()):
            return
        Tensor.register_hook(tensor, receiver := _Receiver(tensor))
        hooks = compat.tensor_hooks(tensor)
        receiver.hooks = weakref.ref(hooks)
        for earlier in list(hooks)[:-1]:
            hooks[earlier] = hooks.pop(earlier)


class _Conversion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Tensor], backward: Any, takes_any: bool, source: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.convert, ctx.takes_any_gradient, ctx.device = backward, takes_any, source.device
        result = compute()
        return result.detach() if type(result) in compat.PLAIN_TYPES else result  # it may be a shard, or a view of one

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple:
        check_backward()
        return None, None, None, None if gradient is None else ctx.convert(gradient).to(ctx.device)


def converted(
    source: Tensor, compute: Callable[[], Any], backward: Callable[[Any], Tensor], *, takes_any_gradient: bool = True
) -> Any:
    """The result of `compute`, which runs without autograd. `backward` turns its gradient into that of `source`."""
    if not is_recording([source]):
        return compute()
    return _Conversion.apply(compute, backward, takes_any_gradient, source)


def keeps_value(function: Function) -> Function:
    """For a function whose result has the value of its first tensor argument, however each of the two lies."""
    op = function.__name__.lstrip("_")

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not is_recording(values := (*args, *kwargs.values())):
            return function(*args, **kwargs)
        source = next(each for each in values if isinstance(each, Tensor))
        return converted(source, partial(function, *args, **kwargs), partial(GradientTarget.of(source).receive, op=op))

    return cast(Function, run)
