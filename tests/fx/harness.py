"""Traces a function in each way that users do, rewrites it, and compares it with the function itself."""

import copy
from contextlib import contextmanager
from functools import cache

import torch
import torch.distributed as dist
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from sharded import trace
from sharded.fx import SequenceParallelPass
from tests.oracle import rank, world

HIDDEN, EPS = 8, 1e-5
SHORT = {"all_reduce": "ar", "allreduce_": "ar", "all_reduce_": "ar", "reduce_scatter": "rs", "all_gather": "ag"}


@cache
def group_names():
    """Of the world, of a second group of the same ranks, and of this rank alone."""
    alone = [dist.new_group([each]) for each in range(world())][rank()]
    return dist.group.WORLD.group_name, dist.new_group().group_name, alone.group_name


def inputs(tokens=5, dtype=torch.float32):
    """Two terms that differ between ranks, and a residual and a weight that don't."""
    torch.manual_seed(tokens)
    x, y = torch.randn(world(), 2, 2, tokens, HIDDEN)[rank()]
    return [each.to(dtype, copy=True) for each in (x, y, torch.randn(2, tokens, HIDDEN), torch.randn(HIDDEN))]


class Wrapper(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y, r, w):
        return self.function(x, y, r, w)


@contextmanager
def naming(what):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"in {what}: {error!r}") from error


def copies(arguments):
    return [each.clone() for each in arguments]


def by_make_fx(function, arguments, **options):
    return make_fx(function, **options)(*copies(arguments))


def by_export(function, arguments):
    return torch.export.export(Wrapper(function), tuple(copies(arguments))).module()


def by_decomposed_export(function, arguments):
    return torch.export.export(Wrapper(function), tuple(copies(arguments))).run_decompositions().module()


def collectives(module):
    """Those in the graph, in order."""
    names = (getattr(node.target, "__name__", "").split(".")[0] for node in module.graph.nodes)
    return " ".join(SHORT[name] for name in names if name in SHORT)


def calls(module, op):
    return [node for node in module.graph.nodes if node.target is op.default]


def assert_same_results(rewritten, function, arguments, **tolerances):
    """Compares results, their strides and what became of the inputs. Returns the collectives that `trace` saw."""
    mine, theirs = copies(arguments), copies(arguments)
    with trace() as traced:
        found = tree_leaves(rewritten(*mine))
    expected = tree_leaves(function(*theirs))
    torch.testing.assert_close([found, mine], [expected, theirs], **tolerances)
    assert [each.is_contiguous() for each in found] == [each.is_contiguous() for each in expected]
    return " ".join(SHORT[event.kind] for event in traced.events)


def rewrite(module, **options):
    """Returns the pass's report, having checked that a second run changes nothing."""
    graph_pass = SequenceParallelPass(**options)
    assert graph_pass(module) is module
    module.graph.lint()
    report, before = graph_pass.report, (str(module.graph), module.code)
    graph_pass(module)
    assert (str(module.graph), module.code) == before
    assert all(candidate.fate == "declined" for candidate in graph_pass.report)
    return report


def compiled(function, arguments, dynamic=False, **options):
    """The compiled function, and each graph that Dynamo made, with its report."""
    graphs = []

    def backend(module, example_inputs):
        graphs.append((module, rewrite(module, **options)))
        return module.forward

    torch.compiler.reset()
    runnable = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)
    runnable(*copies(arguments))
    return runnable, graphs


def duplicate(module):
    return GraphModule(module, copy.deepcopy(module.graph))
