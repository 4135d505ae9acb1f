import copy
import pickle
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule
from torch.fx.passes.shape_prop import ShapeProp

from sharded import ShardingError, trace
from sharded.comm import Group
from sharded.fx import Pattern1Rewriter, Pattern2Rewriter, Pattern3Rewriter, SequenceParallelPass
from tests.fx import cases, harness
from tests.fx.cases import CASES, name_groups, norm, ops, reduced
from tests.fx.harness import EPS, HIDDEN, assert_same_results, by_make_fx, calls, collectives, inputs, naming, rewrite
from tests.oracle import rank, world
from tests.ranks import on_ranks
from tools.benchmarks import llama_block

ROUNDED = {"rtol": 0.03, "atol": 0.03}  # bf16: the kernel rounds once where the spelled-out norm rounds twice


def check(case, module, report, runnable):
    assert sorted(collectives(module).split()) == sorted(case.collectives.split()), str(module.graph)
    assert case.reason in str(report), str(report)
    tolerances = ROUNDED if case.dtype is torch.bfloat16 else {}
    ran = assert_same_results(runnable, case.function, inputs(dtype=case.dtype), **tolerances)
    assert all(ran.count(kind) == case.collectives.count(kind) for kind in ("rs", "ag")), ran


def check_traced(tracer, chosen=CASES):
    name_groups()
    for case in chosen:
        with naming(case.function.__name__):
            module = tracer(case.function, inputs(dtype=case.dtype))
            check(case, module, rewrite(module, **case.options), module)


@pytest.mark.slow
@on_ranks(2, 3)
def test_graphs_from_make_fx():
    check_traced(by_make_fx)


@pytest.mark.slow
@on_ranks(2)
def test_graphs_from_export():
    check_traced(harness.by_export)


@pytest.mark.slow
@on_ranks(2)
def test_graphs_from_dynamo():
    name_groups()
    for case in CASES:
        with naming(case.function.__name__):
            runnable, [(module, report)] = harness.compiled(case.function, inputs(dtype=case.dtype), **case.options)
            check(case, module, report, runnable)


@on_ranks(2)
def test_decomposed_graphs():
    from torch._decomp import get_decompositions

    table = get_decompositions([torch.ops.aten.native_layer_norm])
    chosen = [case for case in CASES if case.function in (cases.layer_norms, cases.in_place_all_reduce_and_add)]
    check_traced(lambda *args: by_make_fx(*args, decomposition_table=table), chosen)
    check_traced(harness.by_decomposed_export, chosen)


def three_patterns(x, y, r, w):
    total = reduced(x)
    normed, r = ops.add_rms_norm2(reduced(y * ops.rms_norm(total, w, EPS)), total, w, EPS)
    r = r + reduced((x * normed).flatten(0, 1)).view(r.shape)
    return ops.add_rms_norm(reduced(y * norm(r, w)), r, w, EPS)


@on_ranks(2, 3)
def test_each_rewriter_leaves_a_graph_that_runs():
    name_groups()
    module = by_make_fx(three_patterns, inputs())
    for rewriter, matches, expected in [
        (Pattern1Rewriter(), 1, "rs ag ar ag ar ar"),
        (Pattern2Rewriter(), 1, "rs ag rs ag ar ag ar"),
        (Pattern3Rewriter(), 2, "rs ag rs ag rs ag rs ag"),
    ]:
        assert [rewriter.apply(module.graph), rewriter.apply(module.graph)] == [matches, 0]
        module.recompile()
        assert sorted(collectives(module).split()) == sorted(expected.split())
        assert_same_results(module, three_patterns, inputs())
    assert [len(calls(module, op)) for op in (ops.rms_norm, ops.add_rms_norm2, ops.add_rms_norm)] == [1, 2, 1]
    assert calls(module, ops.add_rms_norm2)[0].args[1] is calls(module, ops.reduce_scatter)[0]
    assert not calls(module, ops._slice_tokens)


@on_ranks(2, 3)
def test_rewritten_graphs_run_on_the_eager_primitive():
    name_groups()
    module = by_make_fx(three_patterns, inputs())
    rewrite(module)
    for each in module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        with mock.patch.object(Group, "reduce_add_norm", autospec=True, side_effect=Group.reduce_add_norm) as step:
            assert assert_same_results(each, three_patterns, inputs()) == "rs ag rs ag rs ag rs ag"
        assert [call.args[6] for call in step.call_args_list] == [True] * 4  # the gather is part of the step
    assert_same_results(torch.fx.Interpreter(module).run, three_patterns, inputs())  # and op by op


@on_ranks(3)
def test_a_subgroup_counts_its_own_ranks():
    group = torch.distributed.new_group([1, 2])
    if rank():
        with mock.patch.dict(cases.GROUPS, world=group.group_name):
            module = by_make_fx(cases.layer_norms, inputs())
            rewrite(module)
            assert assert_same_results(module, cases.layer_norms, inputs()) == "rs ag rs ag"


def built_by_hand():
    def identity(x):
        return x

    graph = Graph()
    x, _, r, w = (graph.placeholder(name) for name in "xyrw")
    total = graph.call_function(ops.all_reduce, (x,), {"group_name": cases.GROUPS["world"]})
    graph.output(graph.call_function(ops.add_rms_norm2, (graph.call_function(identity, (total,)), r, w, EPS)))
    return GraphModule({}, graph), identity


@on_ranks(2, 3)
def test_shapes_are_needed_and_shape_prop_supplies_them():
    name_groups()
    (module, marker), (original, _) = built_by_hand(), built_by_hand()
    assert [each.reason for each in rewrite(module, transparent_ops=[marker])] == ["missing shape metadata"]
    assert assert_same_results(module, original, inputs()) == "ar"
    ShapeProp(module).propagate(*inputs())
    assert [each.fate for each in rewrite(module, transparent_ops=[marker])] == ["rewritten"]
    assert assert_same_results(module, original, inputs()) == "rs ag ag"


@on_ranks(3)
def test_one_symbolic_graph_serves_every_length():
    name_groups()
    tokens = torch.export.Dim.DYNAMIC
    exported = torch.export.export(
        harness.Wrapper(three_patterns), tuple(inputs()), dynamic_shapes=[{1: tokens}] * 3 + [None]
    )
    for module in by_make_fx(three_patterns, inputs(), tracing_mode="symbolic"), exported.module():
        rewrite(module)
        for length in 1, 2, 3, 4, 17:
            assert assert_same_results(module, three_patterns, inputs(length)) == "rs ag rs ag rs ag rs ag"


@on_ranks(3)
def test_dynamo_guards_on_min_tokens_alone():
    name_groups()
    runnable, graphs = harness.compiled(three_patterns, inputs(9), dynamic=True, min_tokens=4)
    for length in 4, 5, 6, 7, 33:
        assert assert_same_results(runnable, three_patterns, inputs(length)).count("rs") == 4
    assert len(graphs) == 1
    assert assert_same_results(runnable, three_patterns, inputs(3)) == "ar ar ar ar"
    assert len(graphs) == 2


@on_ranks(3)
def test_a_range_from_mark_dynamic_gets_one_graph():
    name_groups()
    for tokens, limits in (9, {"min": 2, "max": 64}), (2, {}):
        torch.compiler.reset()
        runnable, arguments = torch.compile(cases.plain_norm, backend=SequenceParallelPass()), inputs(tokens)
        torch._dynamo.mark_dynamic(arguments[0], 1, **limits)
        runnable(*arguments)
        with torch.compiler.set_stance("fail_on_recompile"):
            for length in 2, 7:
                assert assert_same_results(runnable, cases.plain_norm, inputs(length)) == "rs ag"


@on_ranks(2)
def test_the_back_end_is_found_by_name():
    """By its entry point, so the package must be installed."""
    name_groups()
    for options, expected in (None, "rs ag"), ({"min_tokens": 6}, "ar"):
        torch.compiler.reset()
        runnable = torch.compile(cases.plain_norm, backend="sharded_sp", options=options)
        assert assert_same_results(runnable, cases.plain_norm, inputs()) == expected


@pytest.mark.slow
@on_ranks(2, 3)
def test_llama_block():
    x = torch.randn(2, 7, 48, generator=torch.Generator("cpu").manual_seed(1), device="cpu").to(inputs()[0].device)
    expected = llama_block.LlamaBlock(None)(x)
    ours, functional, in_place = map(
        llama_block.LlamaBlock,
        [llama_block.our_all_reduce, llama_block.functional_all_reduce, llama_block.in_place_all_reduce],
    )
    module = by_make_fx(ours, [x]) if world() == 3 else torch.export.export(functional, (x,)).module()
    graphs = [(module, rewrite(module), module)]
    if world() == 2:
        runnable, [graph] = harness.compiled(in_place, [x])
        graphs.append((*graph, runnable))
    for module, report, runnable in graphs:
        assert collectives(module) == " ".join(["rs ag"] * 8)
        assert [each.fate for each in report] == ["declined"] + ["rewritten"] * 8  # the first norm reads the input
        assert len(calls(module, ops._slice_tokens)) == 1
        with trace() as traced:
            found = runnable(x)
        assert [event.kind for event in traced.events] == ["reduce_scatter", "all_gather"] * 8
        torch.testing.assert_close(found, expected)
        with pytest.raises(ShardingError, match="gradients are not offered"):
            found.sum().backward()


@on_ranks(2)
def test_the_benchmark_compares_equal_results():
    before, after, x = llama_block.before_and_after(5, hidden=48, device=inputs()[0].device)
    assert (collectives(before).count("ar"), collectives(after).count("ar")) == (8, 0)
    torch.testing.assert_close(after(x), before(x))


def chain(layers):
    """Built by hand, which is much faster than tracing."""
    graph, value = Graph(), torch.empty(6, HIDDEN, device="meta")

    def call(op, *args):
        node = graph.call_function(op, args)
        node.meta["val"] = torch.empty_like(value)
        return node

    normed, cache, w = (graph.placeholder(name) for name in ("x", "cache", "w"))
    normed.meta["val"], cache.meta["val"], w.meta["val"] = value, value, value[0]
    total = normed
    for _ in range(layers):
        call(torch.ops.aten.copy_.default, cache, normed)
        total = call(torch.add, total, call(ops.all_reduce, call(torch.sin, normed), cases.GROUPS["world"]))
        normed = call(F.rms_norm, total, (HIDDEN,), w)
    graph.output(normed)
    return GraphModule({}, graph)


@on_ranks(2)
def test_work_is_linear_in_the_graph():
    """Counts calls, which unlike time don't depend on the machine's load."""

    def work(layers):
        module, count = chain(layers), 0

        def tick(*_):
            nonlocal count
            count += 1

        sys.setprofile(tick)
        try:
            SequenceParallelPass()(module)
        finally:
            sys.setprofile(None)
        assert collectives(module) == " ".join(["rs ag"] * layers)
        return count

    name_groups()
    work(1)  # fills caches
    assert work(100) < 10.5 * work(10)


def test_a_function_that_is_only_called_all_reduce_is_kept():
    graph = Graph()
    x = graph.placeholder("x")
    graph.call_function(torch.distributed.all_reduce, (x,))
    graph.call_method("all_reduce", (x,))
    graph.output(x)
    assert len(SequenceParallelPass()(GraphModule({}, graph)).graph.nodes) == 4


def test_bad_arguments():
    for options in {"min_tokens": -1}, {"min_tokens": 2.5}, {"min_tokens": "4"}, {"transparent_ops": ["marker"]}:
        with pytest.raises(ValueError, match=next(iter(options))):
            SequenceParallelPass(**options)
    with pytest.raises(TypeError, match="make_fx"):
        SequenceParallelPass()(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"module\.graph"):
        Pattern1Rewriter().apply(torch.fx.symbolic_trace(torch.nn.ReLU()))
