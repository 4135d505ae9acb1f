import re

import pytest
import torch

from sharded.debug import AxisInfo, ParallelAxis, compute_unshard_plan, execute_unshard_plan, parse_dims
from tests.debug.folders import LAYOUTS, cut, values

TP, CP, EP, SP = ParallelAxis.TP, ParallelAxis.CP, ParallelAxis.EP, ParallelAxis.SP


def infos_of(ranks, sizes):
    return [{ParallelAxis(axis): AxisInfo(rank, sizes[axis]) for axis, rank in place.items()} for place, _ in ranks]


def along_tp(*ranks, size=2):
    return [{TP: AxisInfo(axis_rank=rank, axis_size=size)} for rank in ranks]


def unshard(text, infos, tensors):
    for plan in compute_unshard_plan(parse_dims(text), infos):
        tensors = execute_unshard_plan(plan, tensors)
    (whole,) = tensors
    return whole


def test_dims_name_their_axes():
    dims = parse_dims("b e(ep) t[cp:zigzag,sp] (n*d)[tp] 1 1 # dp:replicated")
    assert [spec.name for spec in dims] == ["b", "e", "t", "(n*d)", "1", "1"]
    assert [spec.axes for spec in dims] == [(), (EP,), (CP, SP), (TP,), (), ()]
    assert (dims[2].kinds, dims.replicated) == (("zigzag", "sharded"), (ParallelAxis.DP,))


@pytest.mark.parametrize(
    "text",
    [
        "s(cp,zigzag) h(tp,partial) #dp:replicated",
        "s(zigzag, cp) h(tp:partial)# DP : Replicated ",
        "  S [ CP : ZigZag ]\tH ( TP , PARTIAL )\n# dp:replicated",
    ],
)
def test_other_spellings(text):
    dims, expected = parse_dims(text), parse_dims("s[cp:zigzag] h[tp:partial] # dp:replicated")
    assert (dims, dims.replicated) == (expected, expected.replicated)


@pytest.mark.parametrize(
    "text, cause",
    [
        ("", "empty"),
        (None, "None"),
        ("h[xp]", "unknown word 'xp'"),
        ("h(tp,mean)", "unknown word 'mean'"),
        ("h[]", "unknown word ''"),
        ("h[tp", "can't read '[tp'"),
        ("h[tp)", "can't read"),
        ("b, h", "can't read ', h'"),
        ("h[partial]", "must follow an axis"),
        ("h[tp:partial+zigzag]", "unsupported"),
        ("h[tp,tp]", "tp is named twice"),
        ("s[tp] h[tp]", "tp is named twice"),
        ("h[tp] # tp:replicated", "tp is named twice"),
        ("h h", "h is named twice"),
        ("h # tp:copied", "unknown word 'tp:copied'"),
    ],
)
def test_bad_dims(text, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        parse_dims(text)


@pytest.mark.parametrize("text, shape, cuts, sizes", LAYOUTS, ids=[layout[0] for layout in LAYOUTS])
def test_pieces_make_the_whole(text, shape, cuts, sizes):
    whole = values(*shape)
    ranks = cut(whole, cuts, sizes)
    assert torch.equal(unshard(text, infos_of(ranks, sizes), [piece for _, piece in ranks]), whole)
    assert all(torch.equal(a, b) for (_, a), (_, b) in zip(ranks, cut(whole, cuts, sizes), strict=True))


def test_each_plan_joins_one_axis():
    text, shape, cuts, sizes = LAYOUTS[0]
    ranks = cut(values(*shape), cuts, sizes)
    first, second = compute_unshard_plan(parse_dims(text), infos_of(ranks, sizes))
    columns = execute_unshard_plan(first, [piece for _, piece in ranks])
    assert (first.axis, second.axis) == (CP, TP)
    assert [column.tolist() for column in columns] == [column.tolist() for column in values(*shape).chunk(4, 1)]
    assert len(execute_unshard_plan(second, columns)) == 1


def test_zigzag_as_torch_chunk_cuts_it():
    a, b, c, d = torch.arange(9).split([3, 3, 3, 0])
    assert unshard("s[tp:zigzag]", along_tp(0, 1), [torch.cat([a, d]), torch.cat([b, c])]).tolist() == list(range(9))


def test_half_precision_sums_round_once():
    terms = [torch.tensor([value], dtype=torch.bfloat16) for value in (256, 1, 1)]
    assert unshard("h[tp:partial]", along_tp(0, 1, 2, size=3), terms).tolist() == [258]


@pytest.mark.parametrize(
    "text, infos, cause",
    [
        ("h[tp]", [], "must not be empty"),
        ("h[tp]", along_tp(0, 2, size=3), "tp rank 1 is missing"),
        ("h[tp]", along_tp(0, size=10**12), "tp rank 1 is missing"),
        ("h[tp]", along_tp(0, 1, 1), "tp rank 1 is given twice"),
        ("h[tp]", along_tp(0, 2), "rank 2 is out of range"),
        ("h[tp]", along_tp(0) + along_tp(1, size=4), "inconsistent sizes for the axis tp: 2 and 4"),
        ("h[tp]", [*along_tp(0), {}], "tp is missing from parallel_infos[1]"),
        ("h[tp]", [{}, {}], "given twice"),
        ("h[tp]", [{"tp": (0, 1)}], "must map ParallelAxis to AxisInfo"),
        ("h", along_tp(0, 1), "the axis tp is active"),
        ("s[cp] h[tp]", [{CP: AxisInfo(r, 2), TP: AxisInfo(r, 2)} for r in (0, 1)], "cp rank 0, tp rank 1 is missing"),
    ],
)
def test_bad_ranks(text, infos, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        compute_unshard_plan(parse_dims(text), infos)


@pytest.mark.parametrize(
    "text, tensors, cause",
    [
        ("h[tp]", [torch.ones(2)], "list of 2 tensors"),
        ("h[tp]", [torch.ones(2, 2)] * 2, "name 1 dims"),
        ("h[tp]", [torch.ones(2), torch.ones(2).half()], "inconsistent dtypes"),
        ("b h[tp]", [torch.ones(2, 2), torch.ones(3, 2)], "inconsistent sizes"),
        ("h[tp:partial]", [torch.ones(2), torch.ones(1)], "inconsistent sizes"),
        ("s[tp:zigzag]", [torch.ones(7), torch.ones(1)], "no zigzag"),
        ("h # tp:replicated", [torch.ones(2), torch.tensor([1, 1.01])], "ranks 0 and 1 differ: element [1]"),
        ("h # tp:replicated", [torch.ones(1), torch.tensor([torch.nan])], "ranks 0 and 1 differ"),
    ],
)
def test_bad_tensors(text, tensors, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        unshard(text, along_tp(0, 1), tensors)


def test_unsupported_plans():
    plans = compute_unshard_plan(parse_dims("h[tp]"), along_tp(0, 1))
    for plan in plans, object(), plans[0]._replace(kind="mean"):
        with pytest.raises(ValueError, match="unsupported kind of plan"):
            execute_unshard_plan(plan, [torch.ones(1)] * 2)
