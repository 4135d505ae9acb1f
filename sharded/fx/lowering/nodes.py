"""Runs one node of a graph as eager code would run its op, on real tensors or on fake ones."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from sharded import compat, dynamo, markers
from sharded.comm.compiled import Tracer
from sharded.errors import ShardingError
from sharded.fx.lowering.draws import RANDOM, in_step
from sharded.fx.lowering.views import as_function, picks_result
from sharded.fx.nodes import recorded
from sharded.kernels.modes import compiler
from sharded.tensor.sharded_tensor import ShardedTensor

Contexts = dict[str, tuple]  # by slot: a reference to what makes a context manager, and to its arguments

_CONTEXTS = "sharded_contexts"
_open_contexts: WeakKeyDictionary[Graph, Contexts] = WeakKeyDictionary()
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def is_ours(node: Node) -> bool:
    return node.target in markers.MARKERS or _holds_sharded(recorded(node))


def _holds_sharded(value: Any) -> bool:
    return type(value) is ShardedTensor or (isinstance(value, tuple | list) and any(map(_holds_sharded, value)))


def run_on_fakes(run: Callable[..., Any], tracer: Any, node: Node, args: Any, kwargs: Any, module: Any) -> Any:
    """Wraps Dynamo's run of each new node, from which it learns the results' shapes and types."""
    contexts = _open_contexts.get(node.graph, {})
    if node.target is markers.context_marker:
        slot, *maker = args
        _open_contexts[node.graph] = {key: each for key, each in (contexts | {slot: maker}).items() if each}
        return None
    if contexts:
        node.meta[_CONTEXTS] = list(contexts.values())
    if node.target is not markers.call_marker and not _holds_sharded([*args, *kwargs.values()]):
        return run(tracer, node, args, kwargs, module)
    if dynamo.is_in_flex_mod(tracer):  # flex attention gathers what its mods capture
        args, kwargs = compat.tree_map_only(ShardedTensor, _like_whole, (args, kwargs))
        return run(tracer, node, args, kwargs, module)
    args, kwargs = as_in_eager_code((args, kwargs))
    try:
        with Tracer().tracing(), compat.with_torch_functions(), _entered(contexts.values()):
            return run(tracer, node, args, kwargs, module)
    except (RuntimeError, IndexError) as error:
        # Eager code then raises the error itself, with its own type, or runs what only fake tensors can't.
        dynamo.break_graph(error)


def apply_on_fakes(apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps the op for a user's autograd Function, which Dynamo runs on fake tensors by itself."""
    if compiler() or not (compat.has_fake_mode() and _holds_sharded(args)):
        return apply(*args, **kwargs)
    with Tracer().tracing(), compat.with_torch_functions():
        return apply(*args, **kwargs)


def _like_whole(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device, requires_grad=tensor.requires_grad)


def as_in_eager_code(value: Any) -> Any:
    """With ordinary lists, and plain numbers for layouts. Reading a symbolic one makes the compiler guard on it."""
    if isinstance(value, Tensor):
        if not _is_symbolic(value):
            return value
        shape, _ = ([int(each) for each in numbers] for numbers in (value.shape, value.stride()))
        return value.expand(shape) if any(isinstance(each, torch.SymInt) for each in value.shape) else value
    if isinstance(value, _SYMBOLIC):
        return dynamo.fixed([value])[0]
    if isinstance(value, slice):
        return slice(*map(as_in_eager_code, (value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return {key: as_in_eager_code(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(as_in_eager_code, value))
    return tuple(map(as_in_eager_code, value)) if type(value) in (tuple, torch.Size) else value


def _is_symbolic(value: Any) -> bool:
    if isinstance(value, Tensor) and type(value) is not ShardedTensor and value.layout is torch.strided:
        return any(isinstance(each, torch.SymInt) for each in (*value.shape, *value.stride()))
    return isinstance(value, _SYMBOLIC)


def _entered(contexts: Any) -> ExitStack:
    with ExitStack() as stack:
        for each in contexts:
            stack.enter_context(markers.call_marker(*each))
        return stack.pop_all()


def prepare(module: GraphModule) -> None:
    """Lets each node, also of a subgraph, enter its contexts by itself, since a checkpoint may repeat any."""
    for each in module.modules():
        if not isinstance(each, GraphModule):
            continue
        if _open_contexts.get(each.graph):
            raise ShardingError("a graph ends inside a block that works on this rank's own heads or features")
        for node in list(each.graph.nodes):
            if node.target is markers.context_marker:
                each.graph.erase_node(node)
            elif node.op in ("call_function", "call_method"):
                _prepare_node(node)
        each.recompile()


def _prepare_node(node: Node) -> None:
    contexts, name = node.meta.get(_CONTEXTS, ()), node.target if node.op == "call_method" else None
    if picks_result(node):
        return
    draws = (getattr(Tensor, name, None) if isinstance(name, str) else node.target) in RANDOM
    is_split = node.target is markers.call_marker or any(map(is_ours, node.all_input_nodes))
    if contexts or draws or (is_split and not dynamo.is_higher_order_op(node.target)):
        target = as_function(node)
        node.op, node.target = "call_function", _running(in_step(target) if draws else target, contexts, is_split)


def _running(function: Callable[..., Any], contexts: Sequence[tuple], is_split: bool) -> Callable[..., Any]:
    def run_node(*args: Any, **kwargs: Any) -> Any:
        if is_split:
            args, kwargs = as_in_eager_code((args, kwargs))
        with _entered(contexts):
            return function(*map(_as_written, args), **{key: _as_written(each) for key, each in kwargs.items()})

    return run_node


def _as_written(argument: Any) -> Any:
    """A graph has a kind of list of its own, in which a context would not look for tensors."""
    return list(argument) if isinstance(argument, list) else argument
