"""Keeps a split parameter split when `load_state_dict` is given a whole tensor for it."""

from typing import Any

import torch
from torch import Tensor, nn

from sharded import compat
from sharded.nn import load_notes
from sharded.nn.packed import PackedWeight
from sharded.tensor.form import Form, contiguous_form
from sharded.tensor.sharded_tensor import ShardedTensor, local_as, wrap
from sharded.tensor.state import form_of
from sharded.tensor.traced import is_dense


def watch(module: nn.Module, name: str, tensor: Tensor | None) -> None:
    """Torch calls this whenever any module is given a parameter or a buffer, so it also sees a user's own shards."""
    if isinstance(tensor, ShardedTensor) and keep_split not in compat.load_hooks(module):
        module.register_load_state_dict_pre_hook(keep_split)


def keep_split(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict, strict: bool, missing: list[str], *_: Any
) -> None:
    """Runs before torch loads the module's own tensors. `state` is torch's copy of the user's dict.

    The list `missing` is new for each call of `load_state_dict`, and so tells one load from the next.
    """
    for name, old in (compat.parameter_table(module) | compat.buffer_table(module)).items():
        new, assigns = state.get(prefix + name), metadata.get("assign_to_params_buffers")
        form = form_of(old) if isinstance(old, ShardedTensor) else None
        if isinstance(old, PackedWeight) and assigns:
            form = old.form_of_floats()
        if not (form and isinstance(new, Tensor) and new.shape == old.shape):
            continue  # torch reports what is missing or doesn't fit
        if isinstance(new, ShardedTensor):
            load_notes.forget(module, name)
        elif is_dense(new):
            values = load_notes.fingerprint(new if assigns else new.to(old.dtype))
            load_notes.note(module, name, values)
            if not load_notes.is_compared(module):  # it is part of no parallel model
                form.group.ledger.note("load_state_dict", {f"the value of {prefix}{name}": values})
            if assigns:
                state[prefix + name] = _successor(old, new, form, missing, values)
            else:  # or torch's `copy_` would be noted too
                state[prefix + name] = own_copy(new, form)


def own_copy(whole: Tensor, like: Form) -> ShardedTensor:
    """It has the dtype and device of `whole`, but not its memory, which a view would keep alive."""
    layout = like.layout.summed()
    local = local_as(whole.detach(), layout, like.group, "load_state_dict")
    return wrap(local.clone(memory_format=torch.contiguous_format), contiguous_form(like.group, layout))


def _successor(old: Tensor, new: Tensor, form: Form, load: object, values: str) -> Tensor:
    """Tied weights stay tied if one load gives them equal values.

    Shared memory would be no guide: after a broadcast they share it on the sender alone, and the ranks would differ.
    """
    earlier_load, earlier_values, successor = vars(old).get("_successor", (None, None, None))
    if earlier_load is not load or earlier_values != values:
        successor = own_copy(new, form)
        if isinstance(old, nn.Parameter):
            successor = nn.Parameter(successor, requires_grad=False)  # torch then gives it the old one's
        vars(old)["_successor"] = load, values, successor
    return successor
