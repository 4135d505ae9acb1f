import itertools

import pytest
import torch

from sharded.comm import group_of
from sharded.comm.transports.shm import SharedMemoryTransport
from sharded.kernels import native
from sharded.kernels.norm import Norm, add_norm
from sharded.specs.spec import resolve
from tests.oracle import communicates, rank, specs, world
from tests.ranks import EVERY_WORLD, GLOO, on_ranks

SUMMABLE = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int16, torch.complex64]


def terms_and_sum(shape, dtype):
    """The sum is in rank order, in fp32 or wider, and rounded once."""
    terms = torch.randn(world(), *shape) * 100
    terms = (terms.round() if terms.is_cuda else terms).to(dtype)  # NCCL picks its own order; integers don't mind
    wide = terms.float() if dtype in (torch.bfloat16, torch.float16) else terms
    return terms[rank()], sum(wide[1:], wide[0]).to(dtype)


def uses_shared_memory(group):
    return isinstance(group.connection.host, SharedMemoryTransport)


def every_split(shape, dims):
    for dim in dims:
        for spec in specs(shape, dim):
            yield dim, resolve(spec, shape, torch.float32, group_of(None).grid)[0].spans(dim)


def mine(tensor, dim, spans):
    start, stop = spans[rank()]
    return tensor.narrow(dim, start, stop - start)


@on_ranks(*EVERY_WORLD, GLOO, dtype=SUMMABLE)
def test_sums_are_wide_ordered_and_the_same_everywhere(dtype):
    group = group_of(None)
    for shape in (3, 5, 7), (1, 1, 1), (2, 0, 3):
        term, total = terms_and_sum(shape, dtype)
        untouched = term.clone()
        reduced = group.reduce(term.mT, "test").mT
        # A backend's all-reduce picks its own order; shared memory promises rank order.
        exactly = {"rtol": 0, "atol": 0} if uses_shared_memory(group) else {}
        torch.testing.assert_close(reduced, total, **exactly)
        assert all(torch.equal(each, reduced) for each in group.stack(reduced, "test"))
        for dim, spans in every_split(shape, range(3)):
            piece = group.reduce(term, "test", dim, spans)
            assert torch.equal(piece, mine(total, dim, spans))
            assert torch.equal(group.all_gather(piece, dim, spans, "test"), total)
        assert torch.equal(term, untouched)


@on_ranks(2, 3, 4)
def test_large_tensors_stream():
    group, shape = group_of(None), (3, 1001, 1009)  # 12 MB
    term, total = terms_and_sum(shape, torch.float32)
    torch.testing.assert_close(group.reduce(term, "test"), total, rtol=0, atol=0 if uses_shared_memory(group) else 1e-3)
    for dim, spans in every_split(shape, [1, 2]):
        assert torch.equal(group.all_gather(group.reduce(term, "test", dim, spans), dim, spans, "test"), total)
    assert native.cpu is None or native.cpu.RANK_BYTES <= 8 << 20


@on_ranks(2, 3, 4, shape=[(2, 5, 33), (3, 301, 1001), (1, 3, 200001)], dtype=[torch.float32, torch.bfloat16])
def test_the_fused_step_equals_its_parts(shape, dtype):
    group, (term, total), residual = group_of(None), terms_and_sum(shape, dtype), torch.randn(shape).to(dtype)
    norm = Norm(True, shape[-1:], residual[0, 0], residual[0, 1], 1e-5)
    normed, added = add_norm(total, residual, norm)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for (dim, spans), gather in itertools.product(every_split(shape, [0, 1]), [False, True]):
            with communicates("reduce_scatter", *["all_gather"] * gather):
                found = group.reduce_add_norm(term, dim, spans, mine(residual, dim, spans), norm, gather, "test")
            assert torch.equal(found[0], normed if gather else mine(normed, dim, spans))
            assert torch.equal(found[1], mine(added, dim, spans))
        with communicates("all_reduce"):
            found = group.reduce_add_norm(term, 0, (), residual, norm, True, "test")
        assert torch.equal(found[0], add_norm(group.reduce(term, "test"), residual, norm)[0])
    finally:
        torch.set_num_threads(threads)


@on_ranks(2, 3, 4, GLOO)
def test_uneven_exchanges_and_broadcasts_stream():
    group, peers = group_of(None), range(world())

    def piece(sender, receiver):  # from nothing to several boxes, and strided
        count = [0, 3, 700_001][(2 * sender + receiver) % 3]
        return (torch.arange(2 * count) + 10 * sender + receiver).to(torch.int16)[::2]

    incoming = [torch.zeros_like(piece(peer, rank())) for peer in peers]
    with communicates("all_to_all"):
        group.exchange([piece(rank(), peer) for peer in peers], incoming, incoming[0], "all_to_all", "test")
    assert all(torch.equal(incoming[peer], piece(peer, rank())) for peer in peers)
    for values in torch.randn(700, 500).t(), torch.randn(0, 2), torch.tensor(True):
        assert torch.equal(group.broadcast(values if rank() == 1 else torch.zeros_like(values), 1, "test"), values)
    assert group.all_gather_json("x" * 200 * rank()) == ["x" * 200 * peer for peer in peers]


@pytest.mark.slow
@on_ranks(4)
def test_many_steps_stay_in_order():
    group = group_of(None)
    for step in range(3000):
        assert group.reduce(torch.full((1 + step % 7,), step + rank()), "test").eq(4 * step + 6).all()
