"""Makes a call of a parallel model a joint one: the ranks start with the same inputs, and all return or all raise."""

import gc
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from sharded import compat, dynamo, markers
from sharded.comm import Group
from sharded.kernels.modes import compiler, recorder
from sharded.layout import Layout
from sharded.models import context
from sharded.models.decoding.choices import stop_sharing_choices
from sharded.models.drift import whole_gradients
from sharded.models.input_check import InputCheck
from sharded.models.inputs import mark_caches, named_inputs
from sharded.models.outputs import spare_in_graph
from sharded.models.randomness import Draws
from sharded.models.traced_draws import FirstRanksDraws
from sharded.models.trust import is_transformers_model, is_trusted
from sharded.nn import load_notes, local
from sharded.nn.forwards import Forward
from sharded.nn.weights import in_order_of_names
from sharded.tensor.autograd import note_gradient
from sharded.tensor.terms import pooling, to_pool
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
        if is_compiling() and dynamo.is_reading():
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
        if not (is_compiling() and dynamo.is_reading()):
            if (call := context.current().call) and call.wrapper is self:
                self._start(call, args, kwargs)  # after the hooks, which may change the inputs
                return self.original(*args, **kwargs)
        elif self._is_traced(args, kwargs):
            self._inputs.compare_in_graph(args, kwargs)
            if _are_draws_in_step():
                return self.original(*args, **kwargs)
            with FirstRanksDraws(self._group):
                return self.original(*args, **kwargs)
        return self._call_jointly(args, kwargs)

    def _is_traced(self, args: tuple, kwargs: dict[str, Any]) -> bool:
        """With gradients, a graph gives up its backward pass only for a user who asks for any length, and infers."""
        if self._has_traced_layers and torch.is_grad_enabled() and not dynamo.is_exporting():
            tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
            is_fixed = all(
                torch.fx.experimental.symbolic_shapes.has_static_value(size) for each in tensors for size in each.shape
            )
            may_train = self.module.training or kwargs.get("labels") is not None
            may_train = may_train or any(each.requires_grad for each in tensors)
            is_asked = not is_fixed and dynamo.has_asked_for_dynamic_shapes()
            local.choose_any_length(is_asked and not (may_train or self._has_optimizer()))
        return local.may_trace(self._has_traced_layers)

    @dynamo.constant_in_graphs
    def _has_optimizer(self) -> bool:
        optimizers = (each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer))
        groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
        held = {id(each) for group in groups for each in group["params"]}
        return any(id(each) in held for each in self.module.parameters())

    def _call_jointly(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        """If the model's code fits into one graph, that whole graph becomes the joint call.

        Otherwise Dynamo leaves this function to Python, and still compiles what it calls.
        """
        stack = None
        try:
            if is_dynamo_compiling():
                markers.enclose_graph(self)
                if spared := self._before_loss(kwargs):
                    spare_in_graph(*[id(each) for each in spared])
                self._inputs.compare_in_graph(args, kwargs)
                return self.original(*args, **kwargs)
            stack, call = dynamo.eagerly(self._enter, args, kwargs)
            output = self.original(*args, **kwargs)
        except BaseException as error:
            if stack is not None:
                dynamo.eagerly(stack.__exit__, type(error), error, error.__traceback__)
            raise
        return dynamo.eagerly(self._leave, stack, call, output)

    @contextmanager
    def round_run(self, results: list[Any]) -> Iterator[None]:
        """For a graph that holds a call of the model. It compares its inputs and gradients itself."""
        with self._joint_call((), {}) as call:
            yield
            call.output, call.is_vouched_for = results, True

    def round_tracing(self, inputs: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
        """Given a graph's real inputs. The context that this makes takes those that the graph has at the time."""
        places = {id(each): at for at, each in enumerate(inputs)}
        parameters = in_order_of_names(self.module.named_parameters(remove_duplicate=False))
        pooled = [(places[id(each)], layout) for each, layout in to_pool(parameters, self._group) if id(each) in places]
        return partial(_as_in_call, self._group, pooled)

    @dynamo.constant_in_graphs
    def _is_in_place(self) -> bool:
        return vars(self.module).get("forward") is self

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


@contextmanager
def _as_in_call(group: Group, pooled: list[tuple[int, Layout]], inputs: Sequence[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        if compiler() and get_ident() not in (open_calls := group.connection.open_calls):
            open_calls.add(get_ident())
            stack.callback(open_calls.discard, get_ident())
        if pooled and torch.is_grad_enabled():
            stack.enter_context(pooling([(inputs[at], layout) for at, layout in pooled], group))
        yield


@dynamo.constant_in_graphs
def _are_draws_in_step() -> bool:
    """Eager code round the graph, such as `generate`, has seen to the generators."""
    return context.current().draws_in_step and not torch.compiler.is_exporting()
