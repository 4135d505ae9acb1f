"""Tells Dynamo which of our code to leave alone. Like `compat`, it uses private names of torch."""

import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from types import CodeType, ModuleType
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def constant_in_graphs(function: Function) -> Function:
    """Dynamo calls it once while it traces, and keeps the result. Torch's own decorator would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@torch._disable_dynamo
def eagerly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A call that breaks the graph, and inside which nothing is compiled."""
    return function(*args, **kwargs)


def prefer_dynamic(tensor: torch.Tensor, dim: int) -> None:
    """Unlike `mark_dynamic`, it is no error if the code turns out to need one size."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def before_backend(rewrite: Callable[[torch.fx.GraphModule], None]) -> None:
    """Has the graph that Dynamo is tracing rewritten, once, before any back end gets it."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output = InstructionTranslator.current_tx().output
    if rewrite not in output.register_finalizer_fns:
        output.add_graph_finalizer(rewrite)


def hide_tensors(kinds: Collection[type]) -> None:
    """Dynamo then takes them for ordinary objects, whose attributes it can read."""
    from torch._dynamo.variables.builder import VariableBuilder

    torch._dynamo.config.nontraceable_tensor_subclasses.update(kinds)
    mark_static = VariableBuilder.mark_static_input

    def mark_unless_hidden(builder: Any, value: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        if type(value) not in kinds:  # for a tied parameter, Dynamo would look for a node that it doesn't have
            mark_static(builder, value, *args, **kwargs)

    VariableBuilder.mark_static_input = mark_unless_hidden  # type: ignore[method-assign, assignment]


def show_to_modes(functions: Collection[Callable[..., Any]]) -> None:
    """A torch function mode sees these in eager code, but Dynamo passes it only those on a list of its own."""
    from torch._dynamo.variables.torch import get_overridable_functions

    get_overridable_functions().update(functions)


def hide_module(name: str) -> None:
    """A call into it breaks the graph, and then runs as `eagerly` would. Eager calls pay nothing for that."""
    from torch._C._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo import trace_rules
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    module = sys.modules[name]
    trace_rules.FORCE_SKIP_FILES.add(str(module.__file__))
    for function in _functions_in(module):
        if function.__globals__ is vars(module):
            for code in _with_inner_code(function.__code__):
                set_code_exec_strategy(code, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def _functions_in(module: ModuleType) -> Iterator[Any]:
    values = list(vars(module).values())
    classes = [each for each in values if isinstance(each, type) and each.__module__ == module.__name__]
    values += [member for each in classes for member in vars(each).values()]
    for value in values:
        if isinstance(value, property | staticmethod | classmethod):
            value = value.fget if isinstance(value, property) else value.__func__
        if inspect.isfunction(value) and inspect.isfunction(function := inspect.unwrap(value)):
            yield function


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)
