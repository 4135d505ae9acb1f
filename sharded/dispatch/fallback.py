"""Runs a call that no rule covers, on copies of its operands. That is slow, but right, and never loses a write."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.errors import FallbackWarning, ShardingError
from sharded.kernels.modes import compiler, unobserved
from sharded.kernels.native import as_bytes
from sharded.layout import Layout
from sharded.tensor.autograd import keeps_value
from sharded.tensor.form import Form
from sharded.tensor.sharded_tensor import ShardedTensor, joined_copy, wrap
from sharded.tensor.state import (
    add_base,
    as_snapshot,
    before_write,
    form_of,
    guard,
    has_segments,
    has_snapshots,
    is_shared,
    is_snapshot,
    is_view,
    local_of,
    moved_local,
    share_memory,
    take_over,
    watch_for_writes,
)

# These reach for a tensor's memory or identity, and a gathered copy has neither.
_REFUSED = {
    *("data_ptr", "const_data_ptr", "untyped_storage", "storage", "_typed_storage", "is_set_to", "share_memory_"),
    *("dlpack", "dlpack_device", "record_stream", "set_"),
}
# These address the buffer behind a view, which gathering leaves behind.
_NEED_THE_BASE = {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter"}


def run_joined(op: str, entry: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """For a rule that can't take segments: runs it on joined copies, and carries any write back."""
    originals = {id(leaf): leaf for leaf in compat.tree_leaves((args, kwargs)) if has_segments(leaf)}
    copies = {key: joined_copy(tensor, op) for key, tensor in originals.items()}
    was_written = {key: watch_for_writes(copy) for key, copy in copies.items()}
    args, kwargs = compat.tree_map_only(ShardedTensor, lambda tensor: copies.get(id(tensor), tensor), (args, kwargs))
    result = entry(*args, **kwargs)
    for key, copy in copies.items():
        if was_written[key]():
            originals[key].copy_(copy)
        if result is copy:
            result = originals[key]
        results = [each for each in compat.tree_leaves(result) if isinstance(each, ShardedTensor)]
        views = [each for each in results if share_memory(copy, each)]
        for snapshot in filter(is_snapshot, results if has_snapshots(copy) else ()):
            add_base(snapshot, originals[key])
        if views and _may_lose_segments(originals[key], copy):
            take_over(originals[key], copy)
        elif views:
            as_snapshot(copy, [originals[key]], "it is part of a weight that is fused or has repeated heads")
            for view in views:
                guard(view)
    return result


def with_snapshots_read(args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """A write's own operands may be snapshots of its target, as in `x[0] = x.diagonal()`. It reads them first."""

    def read(tensor: ShardedTensor) -> ShardedTensor:
        return wrap(local_of(tensor), form_of(tensor)) if is_snapshot(tensor) else tensor

    return compat.tree_map_only(ShardedTensor, read, (args, kwargs))


def _may_lose_segments(tensor: ShardedTensor, copy: ShardedTensor) -> bool:
    """A result such as `weight * 2` may become its joined copy, so that a view of that copy is a true view of it."""
    if isinstance(tensor, torch.nn.Parameter) or is_view(tensor) or tensor.is_inference() != copy.is_inference():
        return False
    if copy.requires_grad or compiler():  # autograd knows the views as those of the copy
        return False
    return not any(form_of(tensor).group.all_gather_json(is_shared(tensor)))  # one rank alone may have handed it out


def run_gathered(op: str, func: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Runs torch's own `func` on whole copies of the sharded operands, and warns that it did."""
    if isinstance(func, compat.OpOverload) and compat.is_passed_on(func):  # an aten op, whose rule `aten.py` finds
        with compat.without_subclasses():
            return func(*args, **kwargs)
    operands = {id(leaf): leaf for leaf in compat.tree_leaves((args, kwargs)) if isinstance(leaf, ShardedTensor)}
    needs_base = op in _NEED_THE_BASE and any(is_view(tensor) for tensor in operands.values())
    writes_later = op == "irecv" or kwargs.get("async_op")  # into a copy that nothing reads any more
    if not operands or op in _REFUSED or needs_base or writes_later:
        raise ShardingError(f"{op} can't run on a ShardedTensor; call it on .full_tensor() or .local_tensor()")
    if len({form_of(tensor).group for tensor in operands.values()}) > 1:
        raise ShardingError(f"{op}: the operands belong to different process groups")
    # A rule would reduce a pending sum too, so that alone is no cause for a warning.
    size = sum(tensor.nbytes for tensor in operands.values() if not form_of(tensor).layout.summed().is_whole)
    if size:
        message = f"{op} has no sharding rule for this call, so every rank gathers its operands: {size} bytes"
        warnings.warn(message, FallbackWarning, stacklevel=_frames_in_libraries())

    copies = {key: _Copy(tensor, op) for key, tensor in operands.items()}
    args, kwargs = compat.tree_map_only(ShardedTensor, lambda tensor: copies[id(tensor)].whole, (args, kwargs))
    result = func(*args, **kwargs)
    _write_back(op, [copy for copy in copies.values() if copy.was_written(op)])

    def returned(tensor: Tensor) -> Tensor:
        for copy in copies.values():
            if tensor is copy.whole:
                return copy.original
            if tensor.layout is torch.strided and not tensor.is_nested and compat.is_alias(tensor, copy.whole):
                return _snapshot(tensor, copy.original, op)
        return tensor

    return compat.tree_map_only(Tensor, returned, result) if isinstance(result, Tensor | tuple | list) else result


def _write_back(op: str, written: list["_Copy"]) -> None:
    for done, copy in enumerate(written):
        related = any(share_memory(earlier.original, copy.original) for earlier in written[:done])
        if related and not same_bits(copy.original.full_tensor(), copy.before):
            for earlier in written[:done]:
                earlier.original.copy_(earlier.before)
            raise ShardingError(f"{op} writes to operands that overlap, which their gathered copies don't")
        form, whole = form_of(copy.original), copy.whole
        # The op may have drawn random numbers, and what several ranks hold must stay equal.
        if form.layout.has_repeats or form.layout.replica_axes:
            whole = _first_ranks_values(whole, form, op)
        copy.original.copy_(whole)


@keeps_value
def _first_ranks_values(whole: Tensor, form: Form, op: str) -> Tensor:
    return form.group.broadcast(whole, 0, op)


def same_bits(a: Tensor, b: Tensor) -> bool:
    return a.is_meta or torch.equal(as_bytes(a.detach()), as_bytes(b.detach()))


@keeps_value
def _gathered(tensor: ShardedTensor, op: str) -> Tensor:
    return form_of(tensor).arrange(moved_local(tensor, form_of(tensor).layout.whole(), op, copy=True))


class _Copy:
    """The whole value of a sharded operand, and what it takes to see whether the op wrote to it."""

    @unobserved
    def __init__(self, original: ShardedTensor, op: str) -> None:
        self.original, self.whole = original, _gathered(original, op)
        self._geometry, self._node = self._where(), self.whole.grad_fn
        # Writes are found by value: inference tensors have no version counter, and batch norm doesn't bump it.
        self.before = self.whole.detach().clone()
        self._version = compat.version(self.whole) if compiler() else None  # which is all that a fake tensor has

    def _where(self) -> tuple:
        return self.whole.shape, self.whole.stride(), None if compiler() else self.whole.data_ptr()

    def _has_same_values(self, op: str) -> bool:
        if self._version is None:
            return same_bits(self.whole, self.before)
        if ("batch_norm" in op or "instance_norm" in op) and self.whole.ndim == 1:
            return self.whole.requires_grad or isinstance(self.original, torch.nn.Parameter)  # or it is a statistic
        return compat.version(self.whole) == self._version

    @unobserved
    def was_written(self, op: str) -> bool:
        """Raises, before any write is carried back, if this one can't be."""
        if self._where() != self._geometry:
            raise ShardingError(
                f"{op} would change the shape or memory of a ShardedTensor in place, which can't be done"
            )
        if self.whole.grad_fn is self._node and self._has_same_values(op):
            return False
        before_write(self.original, op)
        return True


def _snapshot(view: Tensor, base: ShardedTensor, op: str) -> ShardedTensor:
    form = Form(form_of(base).group, Layout(form_of(base).layout.grid, view.shape), view.stride())
    return as_snapshot(_wrapped(view, form), [base], f"the {op} that made it gathered its base", is_view=True)


@keeps_value
def _wrapped(whole: Tensor, form: Form) -> ShardedTensor:
    return wrap(whole.detach(), form)


def _frames_in_libraries() -> int:
    """The `stacklevel` of the user's own code."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("sharded", "torch"):
        frame, level = frame.f_back, level + 1
    return level
