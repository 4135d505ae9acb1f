"""Assignments to `.data`. A ShardedTensor takes any value, and stays split as it was.

`plain.data = split` is refused, as it would leave the plain tensor without memory, so that its next use crashes. Torch
asks neither tensor's class there. But it does call an aten op on the two, and we can stand in front of that.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Parameter

from sharded.errors import ShardingError
from sharded.kernels.modes import unobserved
from sharded.layout import Layout, Split, chunk_sizes
from sharded.tensor import state
from sharded.tensor.form import Form, dense_strides, dim_order
from sharded.tensor.plain_watch import watching
from sharded.tensor.sharded_tensor import ShardedTensor, local_as, plain
from sharded.tensor.state import form_of, local_of
from sharded.tensor.traced import is_dense

_OP = "assigning .data"

# Only calls that have a subclass or a mode pass this key, and they do so before a composite op is taken apart.
_KEY = "PythonTLSSnapshot"


@unobserved
def assign_data(tensor: ShardedTensor, value: Tensor) -> None:
    """The two share memory if they are split alike. Otherwise the tensor gets a copy, which a later write outdates."""
    if not isinstance(value, Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
    if isinstance(value, ShardedTensor):
        state.finish_add(value, _OP)
        if state.share_memory(tensor, value) and local_of(value) is local_of(tensor):  # as `x.data += 1` assigns
            return
    elif not is_dense(value := plain(value)):
        raise ShardingError("the .data of a ShardedTensor can't be a sparse, nested or quantised tensor")
    form = _form_for(state.value_form(tensor), value.shape)
    if not isinstance(value, ShardedTensor):
        with watching(value) as watch:
            form.group.ledger.note(_OP, {"the value": value}, thorough=True)
            state.take_copy(tensor, _own_part(tensor, value, form), form, watch)
    elif form_of(value) is form and not state.is_snapshot(value):
        state.share_buffer(tensor, value)
    else:
        state.take_copy(tensor, _own_part(tensor, value, form), form, value)


def _form_for(old: Form, shape: torch.Size) -> Form:
    """A split dim whose length changes is cut into even chunks."""
    layout = old.layout.summed()
    if shape != old.shape:
        if len(shape) != len(old.shape) or layout.segmented_dim is not None:
            raise ShardingError(
                f"a ShardedTensor of shape {list(old.shape)} can't stay split as it is with .data of shape "
                f"{list(shape)}; replace the tensor or parameter instead"
            )
        layout = Layout(layout.grid, shape, map(_resized, layout.splits, shape))
    return Form(old.group, layout, dense_strides(shape, dim_order(old.strides) if not old.is_contiguous else None))


def _resized(split: Split | None, length: int) -> Split | None:
    if split is None or split.length == length:
        return split
    count = len(split.spans)
    return Split.from_sizes(split.axes, count, range(count), chunk_sizes(length, count))


def _own_part(tensor: ShardedTensor, value: Tensor, form: Form) -> Tensor:
    """In new memory, since a view would keep the whole value alive. It is as writable as the tensor was."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        return form.arrange(local_as(value, form.layout, form.group, _OP).clone())


def vector_to_parameters(original: Callable[..., None], vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """A split model's vector is split, but some of its parameters are plain. The others notice a later write to it."""
    parameters = list(parameters)
    if not (isinstance(vec, ShardedTensor) and any(isinstance(each, ShardedTensor) for each in parameters)):
        return original(vec, parameters)
    start = 0
    for parameter in parameters:
        part = vec.detach()[start : (start := start + parameter.numel())]
        is_gathered = isinstance(part, ShardedTensor) and not isinstance(parameter, ShardedTensor)
        original(cast(ShardedTensor, part).full_tensor() if is_gathered else part, [parameter])


def swap_tensors(original: Callable[..., None], t1: Tensor, t2: Tensor) -> None:
    """`Module.to` converts a split parameter with this. As a plain one does, it keeps its hooks and attributes."""
    are_parameters = all(type(each) is ShardedTensor and isinstance(each, Parameter) for each in (t1, t2))
    facts = {
        (form_of(each), each.requires_grad, each.is_meta, each.grad is None) for each in (t1, t2) if are_parameters
    }
    if len(facts) != 1 or t1.grad is not None:
        return original(t1, t2)
    t1.data, t2.data = t2.data, t1.data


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
