"""Stands between Dynamo and the back end, for a graph that works on ShardedTensors.

The back end gets a graph of plain tensors with a single node. That node puts the ShardedTensors together, runs the
user's ops through our eager rules, and takes the results apart. So tracing it gives this rank's local ops and eager
mode's collectives, forward and backward. Whatever concerns the real tensors' aliases stays in eager code round it.
"""

import operator
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from sharded import compat, dynamo, features, markers
from sharded.comm import Group, joint_call
from sharded.comm.compiled import OP_NAME, Notes, Tracer
from sharded.dispatch.native_entry import wrap_quickly
from sharded.errors import FallbackWarning
from sharded.features import Feature
from sharded.fx.library import NOT_CAPTURED
from sharded.fx.lowering.edges import Outline, put_together, taken_apart
from sharded.fx.lowering.nodes import as_in_eager_code, is_ours, prepare
from sharded.fx.lowering.views import ReturnedViews, results_of, storage_of
from sharded.fx.nodes import recorded
from sharded.tensor.replicated import ReplicatedTensor
from sharded.tensor.sharded_tensor import ShardedTensor, moved_copy, plain
from sharded.tensor.state import (
    before_write,
    form_of,
    is_shared,
    local_of,
    unguarded,
    was_written,
)

_OP = "a compiled graph"


def compile_lowered(compile: Callable[..., Any], output: Any, module: GraphModule, inputs: Sequence[Any]) -> Any:
    """Wraps Dynamo's call of the back end."""
    graphs = [each.graph for each in module.modules() if isinstance(each, GraphModule)]
    if not any(is_ours(node) for graph in graphs for node in graph.nodes):
        return compile(output, module, inputs)
    features.require(Feature.COMPILING)
    features.require(Feature.SCHEDULING)
    module, held = _with_held_tensors_as_inputs(module)
    inputs = [*inputs, *held]
    program = _Program(module, inputs)
    if any(isinstance(each, Tensor) and not each.is_cpu for each in inputs):
        features.require(Feature.CUDA_GRAPHS)
        dynamo.keep_out_of_cuda_graphs([*NOT_CAPTURED, OP_NAME])
    if program.can_be_lowered(inputs):
        try:
            program.compiled = dynamo.without_disable(compile(output, *program.lowered(inputs)))
        except RuntimeError as error:
            if not (_comes_from_a_rule(cause := getattr(error, "inner_exception", error)) and dynamo.may_break_graph()):
                raise
            message = f"a graph runs eagerly, since an op on a ShardedTensor can't be traced: {cause!r:.200}"
            warnings.warn(message, FallbackWarning, stacklevel=1)
    return (lambda *given: program.run(*given, *held)) if held else program.run


def _comes_from_a_rule(error: BaseException) -> bool:
    """As when a backward pass, which Dynamo has not seen, gives one a shape that depends on values."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(each.startswith("sharded.dispatch.") for each in modules)


def _with_held_tensors_as_inputs(module: GraphModule) -> tuple[GraphModule, list[Tensor]]:
    """Dynamo makes attributes of tensors whose addresses are fixed, such as an optimizer's."""
    values = {node: operator.attrgetter(node.target)(module) for node in module.graph.find_nodes(op="get_attr")}
    held = {node: each for node, each in values.items() if isinstance(each, Tensor)}
    if not held:
        return module, []
    graph, copies = Graph(), {}
    for node in *module.graph.find_nodes(op="placeholder"), *held:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = dict(node.meta)
    graph.output(graph.graph_copy(module.graph, copies))
    return GraphModule(module, graph), list(held.values())


class _Program:
    compiled: Any = None

    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        self._whole, self._placeholders = module, module.graph.find_nodes(op="placeholder")
        self._enclosing, views = markers.enclosing(module), ReturnedViews(module)
        prepare(module)
        (self._early, self._finish), self._views_can_wait = views.split(), views.can_wait
        results = list(map(recorded, results_of(self._early)))
        self._inputs, self._results = _places_of_sharded(inputs), _places_of_sharded(results)
        self._input_outlines = [Outline.of(inputs[at]) for at in self._inputs]
        self._result_outlines = [Outline.of(unguarded(results[at])) for at in self._results]
        self._counts = len(inputs), len(results)
        self._records = any(isinstance(each, Tensor) and each.requires_grad for each in results)
        self._marked = [at for at, each in enumerate(inputs) if isinstance(each, ReplicatedTensor)]
        has_terms = any(each.rows is not None for each in self._input_outlines + self._result_outlines)
        self._has_bare_edges = not (self._records or self._marked or has_terms)  # a shard is all that crosses them
        self._written = [at for at, node in enumerate(self._placeholders) if _is_written(recorded(node), inputs[at])]
        self._traced_in = [each.round_tracing(inputs) for each in self._enclosing]
        # Tracing finds these.
        self._may_fail: list[Group] = []
        self._last_notes: list[Notes] = []

    def can_be_lowered(self, inputs: Sequence[Any]) -> bool:
        """A write that changes an input's layout or its place in autograd's graph needs the real tensor."""
        for at in set(self._written) & set(self._inputs):
            after = recorded(self._placeholders[at])
            if form_of(inputs[at]).layout.pending or not after.is_leaf:
                return False
        return self._views_can_wait and not self._writes_an_alias(inputs)

    def _writes_an_alias(self, inputs: Sequence[Any]) -> bool:
        """Whether another input would have to see a write."""
        if not self._written or not any(is_shared(inputs[at]) for at in self._inputs):
            return False
        storages = [storage_of(each) if isinstance(each, Tensor) else None for each in inputs]
        return any(storages.count(storages[at]) > 1 for at in self._written)

    def lowered(self, inputs: Sequence[Any]) -> tuple[GraphModule, list[Any]]:
        """The back end's graph, and its example inputs."""
        examples, graph = self._plain_inputs(inputs), Graph()
        originals = [*self._placeholders, *[None] * (len(examples) - len(inputs))]
        nodes = [dynamo.placeholder_like(graph, *each) for each in zip(originals, examples, strict=True)]

        def on_shards(*plain_inputs: Any) -> tuple:
            return self._on_shards(plain_inputs)

        results = graph.call_function(on_shards, tuple(nodes))
        count = self._counts[1] + sum(each.rows is not None for each in self._result_outlines)
        graph.output(tuple(graph.call_function(operator.getitem, (results, at)) for at in range(count)))
        module = GraphModule(torch.nn.Module(), graph)
        module.meta.update(self._whole.meta)
        return module, examples

    def _plain_inputs(self, inputs: Sequence[Any]) -> list[Any]:
        values = list(inputs)
        for at in self._marked:
            values[at] = plain(values[at])
        records = self._records or torch.is_grad_enabled()
        carriers, terms = taken_apart([values[at] for at in self._inputs], self._input_outlines, records)
        return _with(values, self._inputs, carriers) + terms

    def _on_shards(self, values: Sequence[Any]) -> tuple:
        count, tracer = self._counts[0], Tracer()
        with ExitStack() as stack:
            stack.enter_context(compat.with_torch_functions())
            if is_traced := compat.has_fake_mode():
                stack.enter_context(tracer.tracing())
                values = [as_in_eager_code(each) if dynamo.has_become_fixed(each) else each for each in values]
            inputs = _joined(values, count, self._inputs, self._input_outlines)
            for context in self._traced_in:
                stack.enter_context(context(inputs))
            results = list(dynamo.interpret(self._early, inputs))
            fitted = [_fitted(results[at], each) for at, each in zip(self._results, self._result_outlines, strict=True)]
            carriers, terms = taken_apart(fitted, self._result_outlines, True)
            # A deferred add has borrowed its buffers, and no tensor outside would know of that.
            carriers = [
                carrier if outline.rows is None else carrier.clone()
                for carrier, outline in zip(carriers, self._result_outlines, strict=True)
            ]
            if is_traced:
                kept = {at: each for at, each in enumerate(values[:count]) if at not in self._written}
                self._may_fail, self._last_notes = tracer.may_fail, tracer.finish(kept)
        return *_with(results, self._results, carriers), *(each.clone() for each in terms)

    def run(self, *inputs: Any) -> Sequence[Any]:
        if not (self._enclosing or self._may_fail):
            return self._run(inputs)
        results: list[Any] = []
        with ExitStack() as stack:
            for each in self._enclosing:
                stack.enter_context(each.round_run(results))
            for group in self._may_fail:
                stack.enter_context(joint_call(group, _OP))
            results += self._run(inputs)
        return results

    def _run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if self.compiled is None or (self._written and self._writes_an_alias(inputs)):
            with compat.with_torch_functions():
                return self._whole(*(plain(each) if isinstance(each, ReplicatedTensor) else each for each in inputs))
        for at in self._written:
            if type(inputs[at]) is ShardedTensor:
                before_write(inputs[at], _OP)
        if self._has_bare_edges and not (torch.is_grad_enabled() and compat.any_requires_grad(*inputs)):
            values = list(inputs)
            for at in self._inputs:
                values[at] = local_of(values[at])
            results = list(self.compiled(*values))
            for at, outline in zip(self._results, self._result_outlines, strict=True):
                results[at] = wrap_quickly(results[at], outline.form)
        else:
            values = self._plain_inputs(inputs)
            results = _joined(self.compiled(*values), self._counts[1], self._results, self._result_outlines)
        for notes in self._last_notes:
            notes.add(values)
        if self._finish is None:
            return results
        with compat.with_torch_functions():
            return self._finish(*inputs, *results)


def _places_of_sharded(values: Sequence[Any]) -> list[int]:
    return [at for at, each in enumerate(values) if type(each) is ShardedTensor]


def _with(values: list[Any], places: Sequence[int], items: Sequence[Any]) -> list[Any]:
    for at, item in zip(places, items, strict=True):
        values[at] = item
    return values


def _joined(values: Sequence[Any], count: int, places: Sequence[int], outlines: Sequence[Outline]) -> list[Any]:
    """The terms of deferred adds follow the first `count` values."""
    tensors = put_together([values[at] for at in places], values[count:], outlines)
    return _with(list(values[:count]), places, tensors)


def _is_written(fake: Any, real: Any) -> bool:
    if type(fake) is not ShardedTensor:
        return isinstance(fake, Tensor) and not fake.is_inference() and compat.version(fake) > 0
    if was_written(fake):
        return True
    # That leaves a write to `local_tensor()`. A pending sum has none, and may have got a new buffer instead.
    return not form_of(real).layout.pending and _is_written(local_of(unguarded(fake)), None)


def _fitted(tensor: Any, outline: Outline) -> Any:
    """A checkpoint may finish an add here that Dynamo saw deferred, or the other way round."""
    if Outline.of(tensor) == outline:
        return tensor
    if outline.rows is None:
        return moved_copy(tensor, outline.form, _OP)
    rows = moved_copy(tensor, outline.gradient_form, _OP)
    if type(rows) is ShardedTensor:
        (rows,), _ = taken_apart([rows], [Outline.of(rows)], True)
    term = rows.new_full(outline.form.layout.local_shape(outline.form.group.rank), -0.0)  # which changes no sum
    return put_together([rows], [term], [outline])[0]
