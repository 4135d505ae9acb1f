"""What we need of torch's compilers. It looks their private names up only when they run, so tensors need none."""

import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from types import CodeType, ModuleType
from typing import Any, TypeVar

import torch

from sharded import features
from sharded.features import Feature

Function = TypeVar("Function", bound=Callable[..., Any])

_constant_functions: list[Callable[..., Any]] = []


def constant_in_graphs(function: Function) -> Function:
    """Dynamo calls it once while it traces, and keeps the result. In torch 2.11, no argument may be a module."""
    _constant_functions.append(function)
    return function


def eagerly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A call that breaks the graph, and inside which nothing is compiled."""
    return function(*args, **kwargs)


def apply_decorators() -> None:
    """Torch's decorators import Dynamo, so they wait until someone else has."""
    globals()["eagerly"] = torch.compiler.disable(eagerly)
    for function in _constant_functions:
        torch.compiler.assume_constant_result(function)


@constant_in_graphs
def is_exporting() -> bool:
    """Traced by Dynamo in torch 2.11, the public function would be true under any `torch.compile`."""
    return torch.compiler.is_exporting()


@constant_in_graphs
def require_compiling() -> bool:
    """Dynamo would take an error in traced code for a reason to go on without a graph."""
    features.require(Feature.TRACING)
    features.require(Feature.COMPILING)
    return True


def keep_in_graphs(overload: Any) -> None:
    """A compiler may then neither drop its calls nor change their order."""
    library: Any = torch.library
    with suppress(AttributeError):  # `require_compiling` then refuses
        library._register_effectful_op(overload, library.EffectType.ORDERED)


def is_higher_order_op(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def functional_collective(name: str) -> Any:
    return getattr(torch.ops._c10d_functional, name).default


def graph_codegen(graph: torch.fx.Graph) -> Any:
    return graph._codegen


def checks_guards() -> bool:
    """Whether a guard on a symbolic size will be checked on each call."""
    return torch._guards.TracingContext.try_get() is not None


def dynamic_marks(size: torch.SymInt) -> list[Any]:
    """The constraints that `mark_dynamic` put on the input dims that `size` depends on."""
    symbols, marks = size.node.expr.free_symbols, []
    for tracked in size.node.shape_env.tracked_fakes or ():
        for dim, mark in enumerate(getattr(tracked.symbolic_context, "constraint_sizes", None) or ()):
            length = tracked.fake.shape[dim]
            if mark and not mark.warn_only and isinstance(length, torch.SymInt) and length.node.expr in symbols:
                marks.append(mark)
    return marks


def start_fake_tensors() -> None:
    """Without a GPU, their first use gives the process a stand-in for CUDA's device guard."""
    with torch._subclasses.FakeTensorMode():
        pass


def prefer_dynamic(tensor: torch.Tensor, dim: int) -> None:
    """Unlike `mark_dynamic`, it is no error if the code turns out to need one size."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def before_backend(rewrite: Callable[[torch.fx.GraphModule], None]) -> None:
    """Has the graph that Dynamo is tracing rewritten, once, before any back end gets it."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output = InstructionTranslator.current_tx().output
    if rewrite not in output.register_finalizer_fns:
        output.add_graph_finalizer(rewrite)


def may_break_graph() -> bool:
    """Whether the code that is being traced may be cut into several graphs. Call it from a constant function."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return not torch.compiler.is_exporting() and not InstructionTranslator.current_tx().one_graph


def hide_tensors(kinds: Collection[type]) -> None:
    """Dynamo then takes them for ordinary objects, whose attributes it can read."""
    config: Any = torch._dynamo.config
    config.nontraceable_tensor_subclasses.update(kinds)
    config._config["nontraceable_tensor_subclasses"].default.update(kinds)  # each other thread starts from this


def keep_out_of_cuda_graphs(op_names: list[str]) -> None:
    """For the graph that this thread compiles. Inductor overlooks `cudagraph_unsafe` on an op that keeps its order."""
    from torch._inductor import config

    config.custom_should_partition_ops = sorted({*config.custom_should_partition_ops, *op_names})


class GraphTrees:
    """A home for Inductor's CUDA graphs and their memory. By itself, it gives each thread one."""

    def __init__(self) -> None:
        self._containers: dict[int, Any] = {}  # by GPU
        self._locks: dict[int, Any] = defaultdict(threading.Lock)

    @contextmanager
    def in_this_thread(self) -> Iterator[None]:
        from torch._inductor import cudagraph_trees

        state = vars(cudagraph_trees.local)
        before = dict(state)
        state.update(tree_manager_containers=self._containers, tree_manager_locks=self._locks)
        try:
            yield
        finally:
            state.clear()
            state.update(before)

    def is_found_by_inductor(self) -> bool:
        from torch._inductor import cudagraph_trees

        with self.in_this_thread():
            return cudagraph_trees.get_container(0) is self._containers.get(0)

    def release(self) -> None:
        while self._containers:
            if manager := self._containers.popitem()[1].tree_manager:
                manager.shutdown()


def skip_frames(module: ModuleType) -> None:
    """Dynamo then compiles none of the module's functions, nor anything that they call."""
    from torch._C._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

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
