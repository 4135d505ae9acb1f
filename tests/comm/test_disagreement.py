"""Ranks that run different things: caught in shared memory and over Gloo, and with SHARDED_CHECK=1 at once on NCCL."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from sharded import ChunkShardingSpec, CollectiveError, Pool, ShardedTensor, add_rms_norm, shard_tensor, trace
from sharded.comm import group_of, settings
from sharded.nn import ColumnParallelLinear
from tests.comm.groups import TRANSPORTS, connect, new_group, sum_ones
from tests.oracle import assert_matches, pending, rank, shard
from tests.ranks import PURE_TORCH, on_ranks


def check_every_disagreement(process_group):
    group, ones = group_of(process_group), torch.ones(6, 6)

    def split(dim=0, sizes=None):
        return shard_tensor(ones, ChunkShardingSpec(dim, range(3), sizes), None, process_group)

    def total(tensor):
        return ShardedTensor.from_partial(tensor, process_group)

    def exchange(sent):
        group.exchange([torch.ones(sent)] * 3, list(torch.empty(3, 2)), ones, "all_to_all", "move")

    x, other_dim = split(), ChunkShardingSpec(1, range(3))
    # What ranks 0 and 2 run, what rank 1 runs, and what all their errors must show.
    for usual, odd, *words in [
        (x.sum, x.max, "sum (all_reduce", "max (all_gather"),
        (x.sum, lambda: x.sum(0), "[1, 1]", "[1, 6]"),
        (x.sum, lambda: (x * 100).sum(), "ran sum", "ran mul"),
        (x.sum, lambda: x.exp().sum(), "ran sum", "ran exp"),
        (x.amax, x.amin, "amax (", "amin ("),
        (x.sum, x.mean, "sum (", "mean ("),
        (total(ones).full_tensor, total(ones[1:]).full_tensor, "[6, 6]", "[5, 6]"),
        (total(ones).full_tensor, total(ones.view(4, 9)).full_tensor, "[6, 6]", "[4, 9]"),
        (total(ones).full_tensor, total(torch.ones(600, 600)).full_tensor, "[6, 6]", "[600, 600]"),
        (total(ones.half()).full_tensor, total(ones.bfloat16()).full_tensor, "torch.float16", "torch.bfloat16"),
        (x.full_tensor, x.int().full_tensor, "float32", "int32"),
        (x.full_tensor, split(sizes=[1, 2, 3]).full_tensor, "0:2, 2:4, 4:6", "0:1, 1:3, 3:6"),
        (x.full_tensor, lambda: x.redistribute(other_dim), "full_tensor (all_gather", "redistribute ("),
        (x.sum, lambda: x + split(1), "sum (all_reduce", "add (all_to_all"),
        (x.sum, x[5, 0].item, "sum (all_reduce", "(broadcast from rank 2"),
        (x[0, 0].item, x[5, 0].item, "broadcast from rank 0", "broadcast from rank 2"),
        (x.sum, lambda: add_rms_norm(total(ones), None, None, 1e-5), "sum (", "add_rms_norm (reduce_scatter"),
        (lambda: exchange(2), lambda: exchange(3), "rank 1 sends 12 bytes to rank 0, which expects 8"),
    ]:
        with pytest.raises(CollectiveError, match="ranks disagree") as raised:
            odd() if rank() == 1 else usual()
        assert all(word in str(raised.value) for word in words) and "rank 1" in str(raised.value), raised.value
        assert x.sum() == 36  # all raised in the same step, so the group goes on


@on_ranks(3, transport=TRANSPORTS)
def test_all_ranks_raise_and_show_both_sides(transport):
    for checks in [False, True]:
        with new_group(transport, checks=checks) as group, torch.device("cpu"):
            check_every_disagreement(group)


@on_ranks(PURE_TORCH)
def test_the_nccl_path_is_checked_too():
    with new_group() as group, mock.patch.object(settings, "CHECKING", True):
        check_every_disagreement(group)


@on_ranks(3)
def test_ranks_of_a_subgroup_keep_their_global_numbers():
    pair = dist.new_group([1, 2], backend="gloo")
    if rank():
        connect(pair, TRANSPORTS[0])
        with pytest.raises(CollectiveError, match=f"rank {rank()} runs .* but rank {3 - rank()} runs"):
            sum_ones(pair, size=rank())


@on_ranks(3)
def test_the_check_must_be_on_everywhere():
    with (
        new_group() as group,
        mock.patch.object(settings, "CHECKING", rank() == 1),
        pytest.raises(CollectiveError, match=r"ranks disagree.*SHARDED_CHECK=1"),
    ):
        sum_ones(group)


def check_plain_operands():
    from sharded import parallelize
    from tests.models.models import tiny  # here, so that the other tests' ranks need not import transformers

    torch.manual_seed(0)
    with torch.device(group_of(None).default_device):
        values, same = torch.randn(5, 4), torch.randn(4)
        x, own, ids = shard(values, 0), same + rank() * 1e-6, torch.tensor([rank()])
        column = ColumnParallelLinear.from_module(torch.nn.Linear(4, 6))
        name = dist.group.WORLD.group_name
        for op, attempt in [
            ("add", lambda: x + own),
            ("mul", lambda: torch.mul(own, other=x)),
            ("mul", lambda: x * rank()),
            ("cat", lambda: torch.cat([x, own[None]])),
            ("getitem", lambda: x[rank() :]),
            ("embedding", lambda: F.embedding(ids, x)),
            ("layer_norm", lambda: F.layer_norm(x, (4,), same, bias=own)),
            ("add_rms_norm", lambda: add_rms_norm(pending(5, 4)[0], values + rank(), same, 1e-5)),
            ("linear", lambda: column(own)),
            ("kron", lambda: torch.kron(x, own)),  # it has no rule
            # What the graph pass makes of a residual, and of a norm.
            ("add", lambda: torch.ops.sharded._slice_tokens(own, 0, 4, name)),
            (
                "rms_norm",
                lambda: torch.ops.sharded._reduce_scatter_norm(values, None, own, None, 1e-5, False, 1, True, name),
            ),
        ]:
            with pytest.raises(CollectiveError, match=f"^{op}: .* differs between ranks: rank 0 has .* rank 1 has"):
                attempt()

        model = tiny("gpt2", num_hidden_layers=1).to(x.device)  # its QKV weight is fused
        expected = model(torch.tensor([[1, 2]])).logits
        torch.testing.assert_close(parallelize(model)(torch.tensor([[1, 2]])).logits, expected, rtol=1e-4, atol=1e-4)

        with trace() as traced:
            found = x * same + torch.nan
        assert_matches(found, values * torch.nan)
        assert not traced.events
        assert_matches(torch.add(x, same, out=torch.full((5, 4), float(rank()))), values + same)
        assert_matches(torch.full((5, 4), float(rank())).copy_(x), values)
        if rank() == 0:
            assert x.size(1) == 4 and "ShardedTensor" in repr(x)  # metadata never communicates
        torch.manual_seed(rank())
        assert x.uniform_().min() >= 0
    return dist.get_rank()


@pytest.mark.slow
def test_plain_operands_that_differ_are_named():
    with mock.patch.dict(os.environ, SHARDED_CHECK="1"), Pool(2, device="cpu") as pool:
        assert pool.run(check_plain_operands) == [0, 1]
