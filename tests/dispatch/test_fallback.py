"""Ops without a rule, and `out=`."""

import pytest
import torch
import torch.nn.functional as F

from sharded import FallbackWarning, ShardedTensor, ShardingError
from tests.oracle import (
    assert_exact,
    assert_gradients_as_in_torch,
    assert_matches,
    communicates,
    layouts,
    pending,
    refused,
    shard,
    without_fallback,
)
from tests.ranks import on_ranks


@on_ranks()
def test_it_warns_with_the_op_and_the_bytes():
    values = torch.randn(4, 4)
    tensor = shard(values, 0)
    with pytest.warns(FallbackWarning, match=r"kron .* 64 bytes") as caught, communicates("all_gather"):
        result = torch.kron(tensor, other=tensor)
    assert caught[0].filename == __file__ and type(result) is torch.Tensor
    assert_exact(result, torch.kron(values, values))
    with without_fallback(), refused(FallbackWarning):
        tensor.trace()


@on_ranks(mode=[torch.enable_grad, torch.inference_mode])
def test_writes_are_carried_back(mode):
    values, batch = torch.randn(4, 4), torch.randn(8, 4)
    with mode(), pytest.warns(FallbackWarning):
        for tensor, plain in [*((each, values.clone()) for each in layouts(values)), pending(4, 4)]:
            for x in tensor, plain:
                assert x.fill_diagonal_(3) is x
                F.batch_norm(batch, x[1], x[2].abs_(), training=True)  # its schema doesn't say that it writes
                torch.kron(batch[:2, :1], batch[:1], out=x[:2])
            assert_matches(tensor, plain)


@on_ranks(2)
def test_a_write_that_cant_be_carried_back_raises():
    values = torch.randn(4, 4)
    tensor = shard(values, 0)
    with pytest.warns(FallbackWarning):
        diagonal = tensor.diagonal()
        assert type(diagonal) is ShardedTensor
        assert_exact(diagonal * 2, values.diagonal() * 2)
        for op, message in [
            (lambda: diagonal.zero_(), "read-only"),
            (lambda: diagonal[1:].zero_(), "read-only"),
            (lambda: diagonal.put_(torch.tensor([0]), torch.ones(1)), "read-only"),
            (
                lambda: torch._foreach_addcmul_(
                    [tensor, tensor[0]], *[[values, values[0]]] * 2, torch.ones(2, device="cpu")
                ),
                "overlap",
            ),
            (lambda: tensor.t_(), "shape or memory"),
            (lambda: tensor.resize_(2), "shape or memory"),
            (lambda: torch.add(values, 1, out=tensor[:2]), "shape or memory"),
            (lambda: tensor[1:].as_strided((2,), (1,), 0), "full_tensor"),
        ]:
            with pytest.raises(ShardingError, match=message):
                op()
    assert_exact(tensor, values)


@on_ranks(2)
def test_gradients_pass_through_a_gathered_op():
    inputs = [shard(torch.randn(4, 4), 0), torch.randn(4, 4)]
    with pytest.warns(FallbackWarning):
        for op in torch.trace, torch.diagonal, lambda x: torch.ones(16).put_(torch.arange(16), x):
            assert_gradients_as_in_torch(lambda x, weight, op=op: op(x * weight), inputs)


@on_ranks(2)
def test_a_collective_that_would_write_later_is_refused():
    with refused(ShardingError, r"call it on .* \.local_tensor"):
        torch.distributed.all_reduce(shard(torch.ones(4), 0), async_op=True)


@on_ranks()
def test_out():
    a, b = torch.randn(2, 5, 4)
    for out in torch.empty(5, 4), *layouts(torch.empty(5, 4)):
        with without_fallback():
            assert torch.add(shard(a, 0), b, alpha=2, out=out) is out
            assert_exact(out, torch.add(a, b, alpha=2))
            assert_matches(torch.mul(a, b, out=out), a * b)
    tensor, outs = shard(a, 0), (shard(torch.empty(4), 0), torch.empty(4, dtype=torch.int64))
    with communicates():
        torch.neg(tensor, out=tensor)
    assert torch.max(tensor, 0, out=outs).indices is outs[1]
    for found, expected in zip(outs, (-a).max(0), strict=True):
        assert_exact(found, expected)
    with without_fallback():
        assert_matches(torch.sum(tensor, 0, out=torch.empty(0)), -a.sum(0))
    with pytest.warns(FallbackWarning):
        assert_exact(
            torch.neg(tensor, out=shard(b.clone(), 1)).double(), torch.add(a, 0, out=shard(b.double(), 1)).full_tensor()
        )


@on_ranks(2)
def test_a_pending_sum_is_only_reduced_and_so_gives_no_warning():
    (x, total), mask, rows = pending(3, 4), torch.tensor([[True], [False], [True]]), torch.randn(2, 4)
    with without_fallback(), communicates("all_reduce"):
        found = x.masked_scatter(mask, rows)
    assert_matches(found, total.masked_scatter(mask, rows))
