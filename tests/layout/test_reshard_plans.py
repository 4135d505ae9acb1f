"""Plans need no processes. A simulation runs each on every rank's piece, and counts what moves."""

import itertools
import math

import pytest
import torch

from sharded import ChunkShardingSpec, Mesh, MeshShardingSpec, one_step_layouts, plan_reshard
from sharded.cli import main
from sharded.comm.reshard import region
from sharded.layout.moves import transfer
from tests.layout.layouts import every_spec

SHAPE, MESH = (64, 32, 16), Mesh((4, 4), ("dp", "tp"))


def spec(text, mesh=MESH, **options):
    return MeshShardingSpec(mesh, text, **options)


def boxes(each, shape):
    shards = each.build_metadata(shape, None).shards_metadata
    return [tuple(slice(a, a + n) for a, n in zip(s.shard_offsets, s.shard_sizes, strict=True)) for s in shards]


def lower_bound(shape, source, target):
    def lacks(held, wanted):
        missing = torch.ones(shape, dtype=torch.bool)
        missing[held] = False
        return int(missing[wanted].sum())

    return max(map(lacks, boxes(source, shape), boxes(target, shape)))


def simulate(plan, shape, source, target):
    """Ranks may take data only from their peers along a step's axes. Returns the most that any receives."""
    mesh, whole = source.mesh._grid, torch.arange(1, 1 + math.prod(shape)).view(shape)
    weights = [1 + position for position in mesh.positions(source.pending)]
    pieces = [whole[box] * weight for box, weight in zip(boxes(source, shape), weights, strict=True)]
    received = [0] * mesh.size
    for step in plan.steps:
        before, after, results = step._move.source, step._move.target, []
        for rank in range(mesh.size):
            peers = [rank] if step.kind == "slice" else mesh.line(rank, step.axes)
            result = torch.zeros(after.local_shape(rank), dtype=torch.int64)
            if "reduce" in step.kind:
                result += sum(region(pieces[peer], before.box(peer), after.box(rank)) for peer in peers)
                others = result.numel() * (len(peers) - 1)
                received[rank] += others if step.kind == "reduce_scatter" else 2 * others // len(peers)
            for peer in () if "reduce" in step.kind else peers:
                if box := transfer(before, after, peer, rank):
                    part = region(pieces[peer], before.box(peer), box)
                    region(result, after.box(rank), box).add_(part)
                    received[rank] += part.numel() * (peer != rank)
            results.append(result)
        pieces = results
    for piece, box in zip(pieces, boxes(target, shape), strict=True):
        assert torch.equal(piece, whole[box] * sum(set(weights))), plan
    return max(received)


def test_every_default_plan_on_4x4_moves_the_lower_bound():
    pairs = list(itertools.permutations(every_spec(MESH, 3), 2))
    assert len(pairs) == 19 * 18  # with both orders of two axes on one dim
    for source, target in pairs:
        plan = plan_reshard(SHAPE, source, target)
        assert plan.received == lower_bound(SHAPE, source, target) and len(plan.steps) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "shape"), [((4, 4), (9, 17)), ((2, 3), (7, 2)), ((3, 1), (4, 5)), ((2, 3, 2), (11,)), ((5,), (3, 0, 7))]
)
def test_plans_deliver_the_values_and_count_them(mesh, shape):
    mesh, slow_outer = Mesh(mesh), {"bandwidth": {0: 1e3}, "latency": 0}
    owed = [each for axes in {(0,), mesh._grid.axes} for each in every_spec(mesh, len(shape), axes)]
    for source, target in itertools.product(every_spec(mesh, len(shape)) + owed, every_spec(mesh, len(shape))):
        for options in {}, {"direct": False}, slow_outer:
            plan = plan_reshard(shape, source, target, **options)
            assert simulate(plan, shape, source, target) == plan.received
            assert options or source.pending or plan.received == lower_bound(shape, source, target)
            assert "direct" not in options or all(len(step.axes) == 1 for step in plan.steps)


def test_the_known_route():
    source, target = spec("R,S01,R"), spec("S01,R,R")
    assert plan_reshard(SHAPE, source, target).received == 1920
    plan = plan_reshard(SHAPE, source, target, direct=False)
    assert plan.received <= 12288 and str(plan.steps[-1].result) == "[S01, R, R]"
    assert plan_reshard(SHAPE, source, target, direct=False, latency=0).received == 3 * 1536
    assert plan is plan_reshard(list(SHAPE), source, spec({0: ("dp", "tp")}), direct=False)


def test_no_route_of_single_steps_is_cheaper():
    options, shape = {"latency": (3e-6, 1e-7), "bandwidth": (1e8, 1e10)}, (64, 32)

    def routes(start, steps):
        yield start, 0.0
        for step in one_step_layouts(shape, start) if steps else ():
            price = plan_reshard(shape, start, step.result, **options).cost
            yield from ((end, price + rest) for end, rest in routes(step.result, steps - 1))

    for source in every_spec(MESH, 2):
        for target, cost in routes(source, 2):
            assert plan_reshard(shape, source, target, **options).cost <= cost + 1e-12


def test_a_slow_axis_is_crossed_once_for_all_replicas():
    source, target = spec("S0,R,R"), spec("R,R,R")
    plan = plan_reshard(SHAPE, source, target, bandwidth={"dp": 1e6})
    assert [(step.kind, step.axes) for step in plan.steps][-1] == ("all_gather", (1,))
    assert plan.cost < 0.3 * plan_reshard(SHAPE, source, target, bandwidth=1e6).cost


def test_one_step_layouts():
    def results(text, kind):
        return {str(step.result) for step in one_step_layouts(SHAPE, spec(text)) if step.kind == kind}

    assert results("S0,S1,R", "all_gather") == {"[R, S1, R]", "[S0, R, R]"}
    assert results("S0,S1,R", "all_to_all") == {"[S01, R, R]", "[R, S1, S0]", "[S0, R, S1]", "[R, S10, R]"}
    assert results("S0,R,R", "slice") == {"[S01, R, R]", "[S0, S1, R]", "[S0, R, S1]"}


def test_a_thousand_ranks():
    mesh = Mesh((32, 32))
    plan = plan_reshard((4096, 2048), spec("R,S01", mesh), spec("S10,R", mesh))
    assert plan.received == 4 * 2048 - 4 * 2


def test_spans_and_chunk_specs():
    mesh = Mesh((2, 2))
    nested = spec("S01,R", mesh, spans={0: [(1, 5), (0, 1), (5, 5), (5, 9)]})
    tangled = spec("S01,R", mesh, spans={0: [(0, 1), (2, 3), (1, 2), (3, 9)]})
    for source, target in itertools.permutations([nested, spec("S1,S0", mesh), spec("S01,R", mesh)], 2):
        for direct in True, False:
            plan = plan_reshard((9, 4), source, target, direct=direct)
            assert simulate(plan, (9, 4), source, target) == plan.received
    assert simulate(plan_reshard((9, 4), tangled, nested), (9, 4), tangled, nested) == 16
    with pytest.raises(ValueError, match="direct=True"):
        plan_reshard((9, 4), tangled, spec("R,R", mesh), direct=False)
    assert plan_reshard((6, 6), ChunkShardingSpec(0, range(3)), ChunkShardingSpec(1, [2, 0, 1])).received == 8


@pytest.mark.parametrize("text", ["R,S01,R", "[R, S01, R]", " r , s01 ,r ", "(R,S 01,R)", "R,S01,R\r\n"])
def test_layout_text_may_vary(text):
    assert spec(text) == spec({1: ("dp", "tp")}) == spec({1: [0, -1], 2: ()}) and str(spec(text)) == "[R, S01, R]"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: spec("R,X1,R"), "'X1' \\(dim 1\\).*\n  R,X1,R\n    \\^\\^$"),
        (lambda: spec("R,,R"), "dim 1"),
        (lambda: spec("S2"), "no axis 2"),
        (lambda: spec("S0,S10"), "axis 0 is used twice"),
        (lambda: spec({0: "dp"}, pending="dp"), "'dp' is used twice"),
        (lambda: spec({0: "pp"}), "no axis 'pp'"),
        (lambda: spec(["S0"]), "splits must be"),
        (lambda: MeshShardingSpec((4, 4), "R"), "sharded.Mesh"),
        (lambda: Mesh((2, 0)), "size 1 or more"),
        (lambda: Mesh(4), "must be a list"),
        (lambda: Mesh((2, 2), ("a", "a")), "different name"),
        (lambda: plan_reshard(SHAPE, spec("R,S0"), spec("R,R,R")), "has 2 dims"),
        (lambda: plan_reshard(SHAPE, spec({3: 0}), spec({})), "out of range"),
        (lambda: plan_reshard(SHAPE, spec({2: 0, -1: 1}), spec({})), "dim twice"),
        (lambda: plan_reshard((4,), spec("S0", spans={0: [(0, 1)] * 4}), spec("R")), "tile"),
        (lambda: plan_reshard((4,), spec("S0"), spec("S0", Mesh((2, 8)))), "one mesh"),
        (lambda: plan_reshard((4,), spec("S0"), spec("S0", pending=1)), "not made"),
        (lambda: plan_reshard((-4,), spec("S0"), spec("R")), "negative"),
        (lambda: plan_reshard((4,), "S0", spec("R")), "expected a MeshShardingSpec"),
        (lambda: plan_reshard((4,), spec("S0"), spec("R"), bandwidth=0), "more than 0"),
        (lambda: plan_reshard((4,), spec("S0"), spec("R"), latency=[1]), "for each axis"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_plan_command(capsys):
    command = ["plan", "--shape", "64,32,16", "--mesh", "4x4", "--from", "R,S01,R", "--to"]
    assert main([*command, "S01,R,R"]) == 0
    steps, before, after = capsys.readouterr().out.split("\n\n")
    assert "all_to_all on axes 0, 1" in steps and "1,920 elements (7,680 bytes)" in steps
    assert "15 [:, 30:32, :]" in before and "15 [60:64, :, :]" in after
    assert main([*command, "R,S1,R", "--no-direct", "--dtype", "bfloat16", "--bandwidth", "1e9,1e11"]) == 0
    assert "axes" not in capsys.readouterr().out
    assert main([*command, "S01,Q,R"]) == 2
    assert capsys.readouterr().err.endswith("  S01,Q,R\n      ^\n")
