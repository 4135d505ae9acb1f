"""SGLang's axes overlap, and its automatic hooks write no dims."""

import pytest
import torch

from tests.debug.folders import compare, info_of, report, save, statuses, values

WHOLE = values(6, 8)


def info(rank, tp, dp=1, ep=1):
    """A rank's place as SGLang reports it. Attention and the experts each regroup the ranks of tp."""
    sizes = {"tp": tp, "pp": 1, "attn_dp": dp, "attn_tp": tp // dp, "attn_cp": 1, "moe_ep": ep, "moe_tp": tp // ep}
    place = {"tp": rank, "pp": 0, "attn_cp": 0}
    place["attn_dp"], place["attn_tp"] = divmod(rank, tp // dp)
    place["moe_ep"], place["moe_tp"] = divmod(rank, tp // ep)
    return info_of(place, sizes) | {"attn_dp_enabled": dp > 1}


def save_ranks(folder, name, pieces, dims=None, **sizes):
    tp = len(pieces)
    return [save(folder, name, piece, dims, info(rank, tp, **sizes), rank=rank) for rank, piece in enumerate(pieces)]


def terms(count):
    return [WHOLE - sum(range(count)), *(torch.full_like(WHOLE, term) for term in range(1, count))]


def damaged(pieces, rank):
    return [piece + (each == rank) for each, piece in enumerate(pieces)]


HALVES = list(WHOLE.chunk(2, 1))
OVERLAPPING = [
    ("t h[attn_tp] # tp:replicated", HALVES, {}),
    ("t h[moe_tp:partial] # tp:replicated", terms(2), {}),
    ("t h[tp]", HALVES, {}),
    ("t h # tp:replicated", [WHOLE] * 2, {}),
    ("t h[attn_tp] # tp:replicated", HALVES * 2, {"dp": 2}),
    ("t h[attn_tp] # tp:replicated dp:=attn_dp", HALVES + [half[:0] for half in HALVES], {"dp": 2}),
    ("t h[moe_tp:partial] # tp:replicated", terms(2) * 2, {"ep": 2}),
    ("t h[moe_ep:partial,moe_tp:partial]", terms(4), {"ep": 2}),
]


@pytest.mark.parametrize("dims, pieces, sizes", OVERLAPPING, ids=[f"{case[0]} {case[2]}" for case in OVERLAPPING])
def test_overlapping_axes_are_joined(runs, dims, pieces, sizes):
    for name in "clean", "damaged", "short":
        save_ranks(runs[0], name, [WHOLE], dims)
    save_ranks(runs[1], "clean", pieces, dims, **sizes)
    save_ranks(runs[1], "damaged", damaged(pieces, 1), dims, **sizes)
    save_ranks(runs[1], "short", pieces, dims, **sizes)[1].unlink()
    assert statuses(*runs) == {"clean": "match", "damaged": "differs", "short": "missing"}
    assert 1 in report(*runs)[1]["worst"]["ranks"]


def test_without_dims_runs_of_one_size_are_compared_rank_by_rank(runs):
    for name, pieces in ("shards", HALVES), ("terms", terms(2)), ("uneven", [WHOLE[:1], WHOLE[1:]]):
        save_ranks(runs[0], name, pieces)
        save_ranks(runs[1], name, damaged(pieces, 1))
    assert compare(runs[0], runs[0])[1].startswith("No divergence in 3 tensors.")
    status, _, tensors = report(*runs)
    assert status == 1
    for tensor in tensors.values():
        assert (tensor["worst"]["ranks"], tensor["notes"]) == ([1], ["compared rank by rank; it fails on rank 1"])
    next(runs[1].glob("*rank=1*terms*")).unlink()
    assert report(*runs)[2]["terms"]["notes"] == ["target: there is no file from rank 1"]


@pytest.mark.parametrize("size", [1, 2])
def test_without_dims_runs_of_two_sizes_are_joined_or_added_up(runs, size):
    kinds = {"shards": lambda count: WHOLE.chunk(count, 1), "terms": terms, "replicas": lambda count: [WHOLE] * count}
    for name, pieces in kinds.items():
        for suffix, rank in ("", None), (" damaged", 1):
            save_ranks(runs[0], name + suffix, pieces(size))
            save_ranks(runs[1], name + suffix, damaged(pieces(4), rank))
    save_ranks(runs[0], "shares", [WHOLE] * size)
    save_ranks(runs[1], "shares", [WHOLE / 4] * 4)  # equal values are replicas, even if their sum would fit
    for name, pieces in ("zeroed", [WHOLE, *[0 * WHOLE] * 3]), ("integers", [each.long() for each in terms(4)]):
        save_ranks(runs[0], name, [sum(pieces)] * size)
        save_ranks(runs[1], name, pieces)
    faults = {"shards damaged": "unusable", "terms damaged": "differs", "replicas damaged": "differs"}
    assert statuses(*runs) == dict.fromkeys(kinds, "match") | faults | dict.fromkeys(
        ["shares", "zeroed", "integers"], "differs"
    )
    assert "1 of them matched only with the ranks' pieces added up" in compare(*runs, "--filter", "terms$")[1]
