"""The library's NCCL path, and the strict imitation of NCCL that it runs on here."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sharded import ChunkShardingSpec, add_rms_norm, compat, shard_tensor, trace
from sharded.comm import group_of
from sharded.comm.transports import c10d
from sharded.comm.transports.slots import Slots
from sharded.kernels.norm import Norm, add_norm
from tests import strict_nccl
from tests.comm.test_collectives import every_split, mine, terms_and_sum
from tests.oracle import communicates, pending, rank
from tests.ranks import GLOO, PURE_TORCH, on_ranks
from tests.strict_nccl import Refused, nccl


@on_ranks(PURE_TORCH)
def test_the_imitation_refuses_what_nccl_does():
    group, slots = dist.group.WORLD, torch.zeros(3, 2)
    for message, attempt in [
        ("unequal counts", lambda: nccl.all_reduce(torch.zeros(1 + rank()), group)),
        ("unequal counts", lambda: nccl.all_gather_single(torch.zeros(3 + 3 * rank()), torch.zeros(1 + rank()), group)),
        ("unequal counts", lambda: nccl.reduce_scatter_single(torch.zeros(2), torch.zeros(5), group)),
        ("unequal counts", lambda: nccl.all_to_all_single(torch.zeros(6), torch.zeros(3), group=group)),
        ("not contiguous", lambda: nccl.all_reduce(slots.t(), group)),
        ("int16", lambda: nccl.broadcast(slots.short(), group, 0)),
        ("on meta, but this rank has cpu", lambda: nccl.all_reduce(slots.to("meta"), group)),
        ("another collective or dtype", lambda: nccl.all_reduce(slots.double() if rank() else slots, group)),
        ("not in this rank's slot", lambda: nccl.all_gather_single(slots, slots[rank() - 1], group)),
    ]:
        with pytest.raises(Refused, match=message):
            attempt()


@on_ranks(PURE_TORCH)
def test_the_pure_torch_world_takes_nccls_collectives():
    for dtype, collective in (torch.float32, "reduce_scatter"), (torch.bfloat16, "all_to_all"):
        with mock.patch.object(nccl, "_admit", wraps=nccl._admit) as admit, trace() as traced:
            add_rms_norm(pending(50, 8, dtype=dtype)[0], None, None, 1e-5, gather=True)
        assert [call.args[0] for call in admit.call_args_list] == [
            "all_gather",
            collective,
            "all_gather",
        ]
        assert [(event.kind, event.transport) for event in traced.events] == [
            ("reduce_scatter", "nccl"),
            ("all_gather", "nccl"),
        ]


@on_ranks(PURE_TORCH)
def test_two_ranks_sum_half_precision_in_nccl_itself():
    pair, terms = dist.new_group([0, 2]), torch.randn(3, 5, 7).bfloat16()
    if rank() != 1:
        group, spans = group_of(pair), ((0, 3), (3, 5))
        with mock.patch.object(compat, "reduce_scatter_single", wraps=compat.reduce_scatter_single) as native:
            piece = group.reduce(terms[rank()], "test", 0, spans)
        assert native.called and torch.equal(piece, (terms[0] + terms[2])[slice(*spans[group.rank])])
        assert piece.untyped_storage().nbytes() == piece.nbytes


@on_ranks(PURE_TORCH, GLOO, shape=[(6, 9), (1, 7, 9), (2, 4, 9), (0, 4, 9)], dtype=[torch.float32, torch.bfloat16])
def test_the_fused_step_equals_its_parts(shape, dtype):
    group, (term, total), residual = group_of(None), terms_and_sum(shape, dtype), torch.randn(shape).to(dtype)
    norm = Norm(False, shape[-1:], torch.randn(9).to(dtype), None, 1e-5)
    normed, added = add_norm(total, residual, norm)
    for (dim, spans), gather in itertools.product(every_split(shape, range(len(shape) - 1)), [False, True]):
        with communicates("reduce_scatter", *["all_gather"] * gather):
            found = group.reduce_add_norm(term, dim, spans, mine(residual, dim, spans), norm, gather, "test")
        assert torch.equal(found[0], normed if gather else mine(normed, dim, spans)) and found[0].is_contiguous()
        assert torch.equal(found[1], mine(added, dim, spans))


def test_pieces_in_order_are_not_copied():
    whole = torch.randn(1, 6, 4)
    assert Slots.cut_from(whole, 1, ((0, 2), (2, 4), (4, 6))).buffer.data_ptr() == whole.data_ptr()
    for spans, shares_memory in [
        (((0, 2), (2, 4), (4, 6), (6, 6)), True),
        (((0, 4), (4, 6)), False),  # a result may keep less padding alive than this
        (((3, 6), (0, 3)), False),
    ]:
        slots = Slots.cut_from(whole, 1, spans)
        address, joined = slots.buffer.data_ptr(), slots.joined()
        assert torch.equal(joined, whole) and (joined.data_ptr() == address) == shares_memory


@pytest.mark.slow
@on_ranks(GLOO)
def test_gloo_gets_gpu_tensors_through_the_host():
    assert c10d.dist is dist and group_of(None)._c10d.wire(torch.device("cuda", 1)) == torch.device("cpu")


@on_ranks(PURE_TORCH)
def test_a_message_from_the_host_is_refused_on_meta():
    with strict_nccl.on_meta(), pytest.raises(Refused, match="on cpu, but this rank has meta"):
        shard_tensor(torch.ones(3), ChunkShardingSpec(0, range(3)))
