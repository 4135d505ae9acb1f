"""Prepared collectives in shared memory. Each test makes a group of its own, which it may break."""

import itertools
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F

from sharded.comm import group_of
from sharded.comm.intent import Mismatch, to_reduce
from sharded.comm.transports import shared_file
from sharded.kernels import prepared
from sharded.kernels.norm import Norm
from tests.comm.groups import new_group
from tests.ranks import on_cpus

pytestmark = pytest.mark.skipif(bool(shared_file.why_unavailable()), reason=shared_file.why_unavailable())


@contextmanager
def new_transport():
    with new_group("shm") as group:
        yield group_of(group)._transport("test", True)


@on_cpus(2, 3)
def test_they_run_among_local_calls_and_pair_with_unprepared_ones():
    torch.manual_seed(0)
    with new_transport() as shm:
        for dtype, count in itertools.product([torch.float32, torch.bfloat16, torch.float64, torch.int64], [0, 37]):
            parts, total = torch.randint(50, (shm.size, count)).to(dtype), torch.empty(count, dtype=dtype)
            intent = to_reduce("test", total.shape, dtype, 0, ())
            shm.run_prepared((shm.prepare_all_reduce(intent, parts[shm.rank], total),))
            assert torch.equal(total, parts.sum(0))

        x, total = torch.ones(5), torch.empty(5)
        intent = to_reduce("test", x.shape, x.dtype, 0, ())
        calls = shm.prepare_all_reduce(intent, x, total), prepared.pointwise("neg", x, total)
        if shm.rank:
            shm.run_prepared(calls * 2)
        else:
            x = -shm.all_reduce(intent, -shm.all_reduce(intent, x))
        assert x.tolist() == [shm.size**2] * 5

        split = ((0, 2), (2, 5), (5, 5))[: shm.size]
        for spans, gather in ((), False), (split, False), (split, True):
            parts, residual, weight = torch.randn(shm.size, 5, 19), torch.randn(5, 19), torch.randn(19)
            mine, norm = slice(*spans[shm.rank]) if spans else slice(None), Norm(False, (19,), weight, None, 1e-5)
            intent = to_reduce("test", residual.shape, torch.float32, 0, spans, 1, gather)
            operands = intent, parts[shm.rank], residual[mine], norm, gather
            if shm.rank:
                normed, total = torch.empty_like(residual if gather else residual[mine]), residual[mine].clone()
                shm.run_prepared((shm.prepare_reduce_add_norm(*operands, normed, total),))
            else:
                normed, total = shm.reduce_add_norm(*operands)
            expected = parts.sum(0) + residual
            torch.testing.assert_close(total, expected[mine])
            torch.testing.assert_close(normed, F.rms_norm(expected if gather else expected[mine], [19], weight, 1e-5))


@on_cpus(3)
def test_unfit_operands_are_declined():
    with new_transport() as shm:
        (x, y, z, residual), norm = torch.randn(4, 4, 4), Norm(False, (4,), None, None, 1e-5)
        plain, fused = (to_reduce("test", x.shape, x.dtype, 0, (), row_dims) for row_dims in (0, 1))
        assert shm.prepare_all_reduce(plain, x, y) and shm.prepare_reduce_add_norm(fused, x, None, norm, False, y, z)
        for unfit in x, y.T, y[1:], y.int(), y._neg_view(), y.to("meta"):
            assert shm.prepare_all_reduce(plain, x, unfit) is None and shm.prepare_all_reduce(plain, unfit, x) is None
            assert shm.prepare_reduce_add_norm(fused, x, None, norm, False, unfit, z) is None
            assert shm.prepare_reduce_add_norm(fused, unfit, None, norm, False, z, x) is None
        assert shm.prepare_reduce_add_norm(fused, x, residual, norm, False, y, residual) is None
        assert shm.prepare_reduce_add_norm(plain, x, None, norm, False, y, z) is None

        x, y, z = torch.empty(3, 1, 100_000)
        plain, fused = (to_reduce("test", x.shape, x.dtype, 0, (), row_dims) for row_dims in (0, 1))
        assert shm.prepare_all_reduce(plain, x, y) is None
        assert shm.prepare_reduce_add_norm(fused, x, None, norm._replace(shape=(100_000,)), False, y, z) is None


@on_cpus(2)
def test_a_mismatch_or_an_error_ends_the_run():
    with new_transport() as shm, new_transport() as other:
        x, total = torch.zeros(2, 3)
        count = prepared.pointwise("add", x, x, 1)
        differing = shm.prepare_all_reduce(to_reduce(f"op {shm.rank}", x.shape, x.dtype, 0, ()), x, total)
        with pytest.raises(Mismatch):
            shm.run_prepared((count, differing, count))
        for run in prepared.run, other.run_prepared:
            with pytest.raises(ValueError, match="the transport that prepared it"):
                run((count, differing))
        assert x.tolist() == [1] * 3 and not total.any() and not shm._c10d.interrupted
        index = torch.tensor([0, 1, 3])
        with pytest.raises(IndexError):
            shm.run_prepared((prepared.index_select(total, x, 0, index),))
        assert shm._c10d.interrupted
