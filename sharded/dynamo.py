"""What we need of torch's compilers. It looks their private names up only when they run, so tensors need none."""

import importlib
import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from types import CodeType, ModuleType
from typing import Any, NoReturn, TypeVar

import torch

from sharded import features
from sharded.features import Feature

Function = TypeVar("Function", bound=Callable[..., Any])

_constant_functions: list[Callable[..., Any]] = []
_node_functions: list[Callable[..., Any]] = []


def constant_in_graphs(function: Function) -> Function:
    """Dynamo calls it once while it traces, and keeps the result. In torch 2.11, no argument may be a module."""
    _constant_functions.append(function)
    return function


def one_node(function: Function) -> Function:
    """Dynamo puts a call of it into the graph, and doesn't read it."""
    _node_functions.append(function)
    return function


def eagerly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A call that breaks the graph, and inside which nothing is compiled."""
    return function(*args, **kwargs)


def apply_decorators() -> None:
    """Torch's decorators import Dynamo, so they wait until someone else has."""
    globals()["eagerly"] = torch.compiler.disable(eagerly)
    for function in _constant_functions:
        torch.compiler.assume_constant_result(function)
    torch.compiler.allow_in_graph(_node_functions)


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


def is_reading() -> bool:
    """Whether Dynamo or an export reads this code. That is not so for code that a node runs on fake tensors."""
    return torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()


def facts_of_graph() -> dict[str, Any]:
    """For constant functions. What they leave here lasts until the graph ends or breaks."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return vars(InstructionTranslator.current_tx().output).setdefault("sharded_facts", {})


def break_graph(error: Exception) -> NoReturn:
    """For an error in a node that Dynamo has run on fake tensors."""
    from torch._dynamo import exc

    if isinstance(error, exc.TorchDynamoException):
        raise error
    cause = error.__cause__ or error
    exc.unimplemented(
        gb_type="An op on a ShardedTensor failed",
        context="",
        explanation=f"{type(cause).__name__}: {cause}",
        hints=[],
        from_exc=cause,
    )


def placeholder_like(graph: torch.fx.Graph, original: Any, example: Any) -> torch.fx.Node:
    """It keeps what back ends learn from Dynamo's: where the input comes from, and whether its address is fixed."""
    node: Any = graph.placeholder(original.name if original else f"term_{len(graph.nodes)}")
    node._dynamo_source = original.meta["grapharg"].source if original and "grapharg" in original.meta else None
    node.meta = dict(original.meta) if original else {}
    if not original or hasattr(original.meta["example_value"], "__tensor_flatten__"):
        fake_mode: Any = torch._guards.TracingContext.get().fake_mode
        node.meta["example_value"] = fake_mode.from_tensor(example, static_shapes=True)
    return node


def without_disable(compiled: Any) -> Any:
    """Dynamo switches itself off round whatever a back end gives it, so the back end's own switch only takes time."""
    is_switch = getattr(compiled, "_torchdynamo_disable", False) and inspect.isfunction(compiled)
    return getattr(compiled, "_torchdynamo_orig_callable", compiled) if is_switch else compiled


def interpret(module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """A compiler then knows which line of the user's each op comes from, and which ops a checkpoint repeats."""
    return (
        torch.fx.Interpreter(module).run(*inputs) if torch.fx.traceback.has_preserved_node_meta() else module(*inputs)
    )


def keep_in_graphs(overload: Any) -> None:
    """A compiler may then neither drop its calls nor change their order."""
    library: Any = torch.library
    with suppress(AttributeError):  # `require_compiling` then refuses
        library._register_effectful_op(overload, library.EffectType.ORDERED)


def save_results(op_name: str, save_effectful: Callable[[Any], None], joint: torch.fx.GraphModule) -> None:
    """Wraps the step that keeps ops with side effects from running again in the backward pass."""
    for node in joint.graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
        if isinstance(op := node.args[1], torch._ops.OpOverload) and op.name() == op_name:
            for each in node, *node.users:
                each.meta.pop("recompute", None)
    save_effectful(joint)


def schedule_in_order(op_name: str, find_dependencies: Callable[[Any], None], scheduler: Any) -> None:
    """Wraps the step in which Inductor finds what each kernel must wait for. Each call of the op waits for the last."""
    from torch._inductor.virtualized import V

    ops = [(each, getattr(each, "op_overload", None)) for each in V.graph.operations]
    calls: list[Any] = [each for each, op in ops if isinstance(op, torch._ops.OpOverload) and op.name() == op_name]
    for earlier, later in pairwise(calls):
        V.graph.additional_buffer_deps[later.get_operation_name()].add(earlier.get_name())
    find_dependencies(scheduler)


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


@constant_in_graphs
def has_asked_for_dynamic_shapes() -> bool:
    """With `dynamic=True` or `mark_dynamic`. Dynamo also makes a size dynamic unasked, once it has changed."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    inputs = InstructionTranslator.current_tx().output.tracked_fakes
    sizes = [size for each in inputs for size in getattr(each.fake, "shape", ()) if isinstance(size, torch.SymInt)]
    return not torch._dynamo.config.assume_static_by_default or any(map(dynamic_marks, sizes))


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


def undoing_its_changes(function: Callable[..., Any], /, *args: Any) -> Any:
    """For a function that puts back each attribute that it sets. Dynamo would refuse those inside a checkpoint."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)


@constant_in_graphs
def is_in_subgraph() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output.current_tracer.parent is not None


@constant_in_graphs
def may_break_graph() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return not InstructionTranslator.current_tx().one_graph


def fixed(sizes: Any) -> tuple:
    """Dynamo guards on each size that is symbolic."""
    return tuple([torch.fx.experimental.symbolic_shapes.guard_scalar(each) for each in sizes])


def has_become_fixed(value: Any) -> bool:
    """Whether guards have given each symbol in a number, or in a tensor's shape, a single value."""
    numbers = value.shape if isinstance(value, torch.Tensor) else [value]
    symbolic = [each for each in numbers if isinstance(each, torch.SymInt)]
    return bool(symbolic) and all(each.node.expr.is_number for each in symbolic)


def inline(tx: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Has Dynamo read a call of `function` with these variables."""
    return torch._dynamo.variables.UserFunctionVariable(function).call_function(tx, args, kwargs)


def variable(tx: Any, literals: Any) -> Any:
    return torch._dynamo.variables.VariableTracker.build(tx, literals)


def is_in_flex_mod(output: Any) -> bool:
    """Whether Dynamo's graph is getting the nodes of a `score_mod` or a `mask_mod`."""
    return any(each.source_target is torch.ops.higher_order.flex_attention for each in getattr(output, "tracers", ()))


def hide_tensors(kinds: Collection[type]) -> None:
    """Dynamo then takes them for ordinary objects, whose attributes it can read."""
    config: Any = torch._dynamo.config
    config.nontraceable_tensor_subclasses.update(kinds)
    config._config["nontraceable_tensor_subclasses"].default.update(kinds)  # each other thread starts from this


def is_hidden(tensor: torch.Tensor) -> bool:
    return type(tensor) in torch._dynamo.config.nontraceable_tensor_subclasses


def hiding_tensors(kind: type) -> Any:
    """`hide_tensors`, for the length of a `with` block."""
    config: Any = importlib.import_module("torch._dynamo.config")
    return config.patch(nontraceable_tensor_subclasses={*config.nontraceable_tensor_subclasses, kind})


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
