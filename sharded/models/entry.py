"""Makes a call of a parallel model a joint one: the ranks start with the same inputs, and all return or all raise."""

from functools import partial
from typing import Any

import torch
from torch import nn

from sharded import compat, dynamo
from sharded.comm import Group, joint_call
from sharded.models.decoding.choices import stop_sharing_choices
from sharded.models.input_check import InputCheck, callers
from sharded.models.training import as_in_training


def guard_entry(model: nn.Module, group: Group) -> None:
    check = InputCheck(model, group)
    model.register_forward_pre_hook(check, with_kwargs=True)
    compat.set_call_with_hooks(model, partial(_call_jointly, model, group, check))


def _call_jointly(model: nn.Module, group: Group, check: InputCheck, /, *args: Any, **kwargs: Any) -> Any:
    """It encloses the model's hooks too, since a user's hook may raise on one rank."""
    check.move_to_end()
    if torch.compiler.is_compiling():
        dynamo.require_compiling()
        return compat.call_with_hooks(model, *args, **kwargs)
    stop_sharing_choices()
    token = callers.set((*callers.get(), (model, group)))
    try:
        with joint_call(group, type(model).__name__):
            if torch.is_grad_enabled() or model.training:
                with as_in_training(model, group, kwargs):
                    output = compat.call_with_hooks(model, *args, **kwargs)
            else:
                output = compat.call_with_hooks(model, *args, **kwargs)
            check.after_call(args, kwargs, output)
            return output
    finally:
        callers.reset(token)
