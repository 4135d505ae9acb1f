"""Layouts, the solver and the planner are pure functions, so these need no ranks and can use N-D meshes."""

import itertools
import math

import pytest
import torch

from sharded.layout import Layout, Split, chunk_sizes
from sharded.layout.grid import Grid
from sharded.layout.moves import is_local, transfer
from sharded.layout.planner import find_moves
from sharded.layout.signatures import OpSignature, solve
from sharded.layout.views import reshaped

LINE, GRID = Grid((3,)), Grid((2, 3))
BMM = OpSignature({"input": "batch m k", "mat2": "batch k n"}, ["batch m n"], summed="k")


def layout(mesh, shape, *axes, pending=()):
    def split(length, over):
        count = math.prod(mesh.shape[axis] for axis in over)
        return Split.from_sizes(over, count, range(count), chunk_sizes(length, count)) if over else None

    return Layout(mesh, shape, map(split, shape, axes), pending)


def piece(tensor, box):
    return tensor[tuple(slice(*span) for span in box)]


def test_layouts_are_interned():
    assert layout(LINE, (4, 5), (0,), ()) is layout(LINE, [4, 5], (0,), ())
    assert layout(LINE, (4, 5), (0,), ()) is not layout(LINE, (4, 5), (), (0,))


def test_the_first_axis_on_a_dim_is_major():
    assert [start for start, _ in layout(GRID, (6,), (0, 1)).spans(0)] == [0, 1, 2, 3, 4, 5]
    assert [start for start, _ in layout(GRID, (6,), (1, 0)).spans(0)] == [0, 2, 4, 1, 3, 5]


def test_transfers_deliver_each_element_once_and_nothing_that_a_rank_has():
    choices = [((), ()), ((0,), ()), ((), (1,)), ((0,), (1,)), ((1,), (0,)), ((0, 1), ()), ((), (1, 0))]
    for source, target in itertools.product([layout(GRID, (5, 7), *axes) for axes in choices], repeat=2):
        for receiver in range(GRID.size):
            counts, held = torch.zeros(5, 7), torch.zeros(5, 7, dtype=torch.bool)
            piece(held, source.box(receiver)).fill_(True)
            for sender in range(GRID.size):
                if box := transfer(source, target, sender, receiver):
                    piece(counts, box).add_(1)
                    assert sender == receiver or not piece(held, box).any()
            assert piece(counts, target.box(receiver)).eq(1).all()
            assert counts.sum() == math.prod(target.local_shape(receiver))


def test_the_cheapest_collective_is_chosen():
    rows, columns = layout(LINE, (6, 6), (0,), ()), layout(LINE, (6, 6), (), (0,))
    owed = layout(LINE, (6, 6), pending=(0,))
    for source, target, kinds in [
        (rows, rows, []),
        (rows.whole(), rows, ["slice"]),
        (rows, rows.whole(), ["all_gather"]),
        (rows, columns, ["all_to_all"]),
        (owed, columns, ["reduce_scatter"]),
        (owed, owed.whole(), ["all_reduce"]),
    ]:
        assert [move.kind for move in find_moves(source, target)] == kinds


def test_a_rule_holds_on_each_axis_of_a_mesh():
    operands = {"input": layout(GRID, (4, 5, 6), (0,), (), (1,)), "mat2": layout(GRID, (4, 6, 7))}
    plan = solve("bmm", BMM, operands)
    assert plan.inputs == {"input": operands["input"], "mat2": layout(GRID, (4, 6, 7), (0,), (1,), ())}
    assert plan.outputs == [layout(GRID, (4, 5, 7), (0,), (), (), pending=(1,))]


def test_the_smaller_operand_moves():
    small, large = layout(LINE, (2, 3, 4), (), (0,), ()), layout(LINE, (2, 4, 90), (), (), (0,))
    assert solve("bmm", BMM, {"input": small, "mat2": large}).inputs == {"input": small.whole(), "mat2": large}


def test_labels_that_vanish_or_are_named_whole_are_not_split():
    rows = layout(LINE, (4, 5), (0,), ())
    for signature in OpSignature({"x": "a b"}, ["b"]), OpSignature({"x": "a b"}, ["a b"], whole="a"):
        assert solve("op", signature, {"x": rows}).inputs["x"].is_whole


def test_errors_show_the_operands():
    operands = {"input": layout(LINE, (15, 4, 5), (0,), (), ()), "mat2": layout(LINE, (14, 5, 6))}
    with pytest.raises(ValueError) as raised:
        solve("bmm", BMM, operands)
    assert str(raised.value) == "bmm: batch sizes differ: input is [15, 4, 5] split on dim 0, mat2 is [14, 5, 6]"
    assert isinstance(raised.value, RuntimeError)


@pytest.mark.parametrize("mesh", [Grid((1,)), Grid((2,)), LINE, Grid((5,)), GRID], ids=str)
def test_every_reshape_leaves_each_rank_the_right_elements(mesh):
    sizes = (1, 2, 3, 4, 6, 8, 12, 24)
    shapes = [shape for ndim in (1, 2, 3) for shape in itertools.product(sizes, repeat=ndim) if math.prod(shape) == 24]
    values = torch.arange(24)
    for old, new in itertools.product(shapes, repeat=2):
        for dims in itertools.permutations(range(len(old)), len(mesh.shape)):
            before = layout(mesh, old, *[(dims.index(dim),) if dim in dims else () for dim in range(len(old))])
            source, target = reshaped(before, new)
            assert old != new or is_local(before, source)
            for rank in range(mesh.size):
                held, wanted = piece(values.view(old), source.box(rank)), piece(values.view(new), target.box(rank))
                assert held.flatten().tolist() == wanted.flatten().tolist(), (before, new)
