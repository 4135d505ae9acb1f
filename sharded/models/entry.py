"""Makes a call of a parallel model a joint one: the ranks start with the same inputs, and all return or all raise."""

import inspect
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import nn

from sharded import compat
from sharded.comm import Group, joint_call
from sharded.models import families
from sharded.models.decoding.choices import stop_sharing_choices
from sharded.models.inputs import check_floats, check_inputs, named_inputs
from sharded.models.trust import is_trusted

_callers: ContextVar[tuple[tuple[nn.Module, Group], ...]] = ContextVar("callers", default=())


def guard_entry(model: nn.Module, group: Group) -> None:
    hook = model.register_forward_pre_hook(InputCheck(model, group), with_kwargs=True)
    compat.set_call_with_hooks(model, partial(_call_jointly, model, group, hook.id))


def _call_jointly(model: nn.Module, group: Group, check_id: int, /, *args: Any, **kwargs: Any) -> Any:
    """It encloses the model's hooks too, since a user's hook may raise on one rank."""
    if torch.compiler.is_compiling():
        return compat.call_with_hooks(model, *args, **kwargs)
    stop_sharing_choices()
    compat.run_pre_hook_last(model, check_id)  # a user's hook may change the inputs
    token = _callers.set((*_callers.get(), (model, group)))
    try:
        with joint_call(group, type(model).__name__):
            return compat.call_with_hooks(model, *args, **kwargs)
    finally:
        _callers.reset(token)


class InputCheck:
    """A pre-hook, so that it becomes part of a compiled graph."""

    def __init__(self, model: nn.Module, group: Group) -> None:
        self._group, self._op = group, type(model).__name__
        parameters = inspect.signature(type(model).forward).parameters.values()
        self._names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][1:]
        if not self._names and hasattr(model, "main_input_name"):  # a wrapper, such as PEFT's, takes `*args`
            self._names = [str(model.main_input_name)]
        # In transformers, flags such as `output_hidden_states` decide which collectives run, and a float is never a
        # rank's own shard.
        self._is_transformers = is_trusted(type(model))

    def __call__(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and self._is_checked_by_caller():
            return
        names = self._names + [f"argument {index + 1}" for index in range(len(self._names), len(args))]
        given = dict(zip(names, args, strict=False)) | kwargs
        in_order = [name for name in names if name in given] + sorted(name for name in given if name not in names)
        inputs = named_inputs([(name, given[name]) for name in in_order], self._is_transformers)
        check_inputs(self._group, self._op, inputs)
        if self._is_transformers and not torch.compiler.is_compiling():
            prompts = {name: each for name, each in inputs.items() if name.startswith(families.FLOAT_PROMPTS)}
            check_floats(self._group, self._op, prompts, may_wait=False)

    def _is_checked_by_caller(self) -> bool:
        """Transformers' code passes equal inputs on to the base model. A user's code might sample in between."""
        callers = _callers.get()
        if len(callers) < 2:
            return False
        caller, group = callers[-2]
        return group is self._group and is_trusted(inspect.unwrap(type(caller).forward))
