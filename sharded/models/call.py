"""Makes a call of a parallel model a joint one: the ranks start with the same inputs, and all return or all raise."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from sharded import compat, dynamo
from sharded.comm import Group
from sharded.kernels.modes import recorder
from sharded.models import context
from sharded.models.decoding.choices import stop_sharing_choices
from sharded.models.drift import whole_gradients
from sharded.models.input_check import InputCheck
from sharded.models.inputs import mark_caches, named_inputs
from sharded.models.randomness import Draws
from sharded.models.traced_draws import FirstRanksDraws
from sharded.models.trust import is_transformers_model, is_trusted
from sharded.nn import load_notes
from sharded.nn.forwards import Forward
from sharded.tensor.autograd import note_gradient
from sharded.tensor.traced import is_dense


@dataclass
class _Call:
    wrapper: "ModelWrapper"
    is_vouched_for: bool  # by its caller, which has compared the inputs
    has_started: bool = False  # its `forward` has been reached
    output: Any = None


class ModelWrapper(Forward):
    """It goes round the model's hooks too, since a user's hook may raise on one rank."""

    __name__ = "forward"

    def __init__(self, model: nn.Module, group: Group) -> None:
        self.__signature__ = inspect.signature(model.forward)  # transformers reads it
        super().__init__(model)
        self._group, self._inputs, self._draws = group, InputCheck(model, group), Draws(model, group)
        self._has_traced_layers = any(map(is_transformers_model, model.modules()))
        compat.set_call_with_hooks(model, partial(ModelWrapper._with_hooks, self))
        load_notes.mark_as_compared(model)

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads it."""
        return type(self.module).forward.__code__

    def _with_hooks(self, /, *args: Any, **kwargs: Any) -> Any:
        model = self.module
        if is_compiling():
            dynamo.require_compiling()
            if not self._is_in_place():
                self._inputs.compare_in_graph(args, kwargs)
            return compat.call_with_hooks(model, *args, **kwargs)
        with self._joint_call(args, kwargs, self._before_loss(kwargs)) as call, ExitStack() as hooks:
            if not self._is_in_place():  # the user's `forward` may never call this one
                start = model.register_forward_pre_hook(lambda _, *given: self._start(call, *given), with_kwargs=True)
                hooks.enter_context(start)
            call.output = compat.call_with_hooks(model, *args, **kwargs)
        return call.output

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            if (call := context.current().call) and call.wrapper is self:
                self._start(call, args, kwargs)  # after the hooks, which may change the inputs
                return self.original(*args, **kwargs)
        elif self._stays_in_one_graph():
            self._inputs.compare_in_graph(args, kwargs)
            if _are_draws_in_step():
                return self.original(*args, **kwargs)
            with FirstRanksDraws(self._group):
                return self.original(*args, **kwargs)
        # It is called directly. A compiler may break its graph round these steps, and still compiles what they enclose.
        stack, call = dynamo.eagerly(self._enter, args, kwargs)
        try:
            output = self.original(*args, **kwargs)
        except BaseException as error:
            dynamo.eagerly(stack.__exit__, type(error), error, error.__traceback__)
            raise
        return dynamo.eagerly(self._leave, stack, call, output)

    @dynamo.constant_in_graphs
    def _is_in_place(self) -> bool:
        return vars(self.module).get("forward") is self

    @dynamo.constant_in_graphs
    def _stays_in_one_graph(self) -> bool:
        """Only eager code can train."""
        may_train = any(each.training for each in self.module.modules())
        return not dynamo.may_break_graph() or (self._has_traced_layers and not may_train)

    def _enter(self, args: tuple, kwargs: dict[str, Any]) -> tuple[ExitStack, _Call]:
        with ExitStack() as stack:
            call = stack.enter_context(self._joint_call(args, kwargs))
            self._start(call, args, kwargs)
            return stack.pop_all(), call

    def _leave(self, stack: ExitStack, call: _Call, output: Any) -> Any:
        with stack:
            call.output = output
        return output

    @contextmanager
    def _joint_call(self, args: tuple, kwargs: dict[str, Any], split_logits: tuple = ()) -> Iterator[_Call]:
        """The block must set the call's output."""
        stop_sharing_choices()
        outer = context.current()
        call = _Call(self, outer.call is not None and outer.call.has_started and outer.call.wrapper._vouches_for(self))
        with (
            self._draws.joint_call(),
            context.changed(call=call, keep_logits_split=outer.keep_logits_split + split_logits),
        ):
            load_notes.compare_loads(self.module)
            with whole_gradients(self.module, self._group, lambda: call.output):
                yield call
            self._prepare_later_checks(call, [*args, *kwargs.values()])

    def _vouches_for(self, inner: "ModelWrapper") -> bool:
        """Transformers' code passes equal inputs on to the base model. A user's code might sample in between."""
        is_stock = self._is_in_place() and is_trusted(inspect.unwrap(type(self.module).forward))
        return is_stock and inner._group is self._group

    def _start(self, call: _Call, args: tuple, kwargs: dict[str, Any]) -> None:
        call.has_started = True
        if not call.is_vouched_for and not recorder():
            self._inputs.compare(args, kwargs)

    def _before_loss(self, kwargs: dict[str, Any]) -> tuple[nn.Module, ...]:
        """The modules whose logits stay split, since a loss needs only a few numbers of each row."""
        model: Any = self.module
        if not torch.is_grad_enabled() or kwargs.get("labels") is None or not hasattr(model, "get_output_embeddings"):
            return ()
        head = model.get_output_embeddings()
        return () if head is None else (model, getattr(model, "base_model", model), head)

    def _prepare_later_checks(self, call: _Call, inputs: list[Any]) -> None:
        """That of the caches at their next call, and that of the gradients which come back."""
        output = call.output
        outputs = dict(output) if isinstance(output, Mapping) else {"the output": output}
        mark_caches([*inputs, *outputs.values(), *(output if isinstance(output, tuple) else ())], self._group)
        if torch.is_grad_enabled() and not call.is_vouched_for:
            for name, tensor in named_inputs(outputs.items()).items():
                if is_dense(tensor) and tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(partial(self._note_gradient, name, tensor.output_nr))

    def _note_gradient(self, name: str, index: int, gradients: tuple) -> None:
        note_gradient(self._group, gradients[index], f"the gradient of {name} of {type(self.module).__name__}")


@dynamo.constant_in_graphs
def _are_draws_in_step() -> bool:
    """Eager code round the graph, such as `generate`, has seen to the generators."""
    return context.current().draws_in_step and not torch.compiler.is_exporting()
