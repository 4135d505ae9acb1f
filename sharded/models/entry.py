"""Makes a call of a parallel model a joint one: the ranks start with the same inputs, and all return or all raise."""

import inspect
from contextlib import ExitStack
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import nn

from sharded import compat, dynamo
from sharded.comm import Group
from sharded.models.decoding.choices import stop_sharing_choices
from sharded.models.input_check import InputCheck, callers
from sharded.models.randomness import Draws, is_in_step
from sharded.models.traced_draws import FirstRanksDraws
from sharded.models.training import recording, sparing_logits
from sharded.models.trust import is_transformers_model
from sharded.nn.blocks import forward_of
from sharded.nn.load_notes import compare_loads


def guard_entry(model: nn.Module, group: Group) -> None:
    check, draws = InputCheck(model, group), Draws(model, group)
    model.register_forward_pre_hook(check, with_kwargs=True)
    compat.set_call_with_hooks(model, partial(_call_jointly, model, group, check, draws))
    vars(model)["forward"] = _Forward(model, group, check, draws)


def _call_jointly(model: nn.Module, group: Group, check: InputCheck, draws: Draws, /, *args: Any, **kwargs: Any) -> Any:
    """It encloses the model's hooks too, since a user's hook may raise on one rank."""
    check.move_to_end()
    if torch.compiler.is_compiling():
        dynamo.require_compiling()
        return compat.call_with_hooks(model, *args, **kwargs)
    stop_sharing_choices()
    token = callers.set((*callers.get(), (model, group)))
    try:
        with draws.joint_call():
            if torch.is_grad_enabled():
                with recording(model, group) as outputs, sparing_logits(model, kwargs):
                    outputs.append(output := compat.call_with_hooks(model, *args, **kwargs))
            else:
                output = compat.call_with_hooks(model, *args, **kwargs)
            check.after_call(args, kwargs, output)
            return output
    finally:
        callers.reset(token)


class _Forward:
    """Stands in for the model's `forward`, for those who call that directly, and for compilers."""

    __name__ = "forward"

    def __init__(self, model: nn.Module, group: Group, check: InputCheck, draws: Draws) -> None:
        self._check = check
        self._model, self._group, self._draws, self._forward = model, group, draws, forward_of(model)
        self.__signature__ = inspect.signature(model.forward)  # transformers reads it
        self._has_traced_layers = any(map(is_transformers_model, model.modules()))

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads it."""
        return type(self._model).forward.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            if (outer := callers.get()) and outer[-1][0] is self._model:
                return self._forward(*args, **kwargs)
        elif self._stays_in_one_graph():
            return self._in_graph(args, kwargs)
        return self._from_eager_code(args, kwargs)

    @dynamo.constant_in_graphs
    def _stays_in_one_graph(self) -> bool:
        """Only eager code can train."""
        may_train = any(each.training for each in self._model.modules())
        return not dynamo.may_break_graph() or (self._has_traced_layers and not may_train)

    def _in_graph(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        is_checked = self._check.was_just_traced()
        if _is_called_in_step():
            return self._forward(*args, **kwargs)
        if not is_checked:
            self._check(self._model, args, kwargs)
            self._check.was_just_traced()
        with FirstRanksDraws(self._group):
            return self._forward(*args, **kwargs)

    def _from_eager_code(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        """A compiler still compiles what the model's own `forward` runs."""
        stack, outputs = dynamo.eagerly(self._enter, args, kwargs)
        try:
            output = self._forward(*args, **kwargs)
        except BaseException as error:
            dynamo.eagerly(stack.__exit__, type(error), error, error.__traceback__)
            raise
        return dynamo.eagerly(self._leave, stack, outputs, args, kwargs, output)

    def _enter(self, args: tuple, kwargs: dict[str, Any]) -> tuple[ExitStack, list[Any]]:
        with ExitStack() as stack:
            stack.enter_context(self._draws.joint_call())
            compare_loads(self._model)
            self._check(self._model, args, kwargs)
            outputs = stack.enter_context(recording(self._model, self._group))
            return stack.pop_all(), outputs

    def _leave(self, stack: ExitStack, outputs: list[Any], args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
        with stack:
            outputs.append(output)
            self._check.after_call(args, kwargs, output)
            return output


@dynamo.constant_in_graphs
def _is_called_in_step() -> bool:
    """Eager code round the graph, such as `generate`, has seen to the generators."""
    return is_in_step() and not torch.compiler.is_exporting()
