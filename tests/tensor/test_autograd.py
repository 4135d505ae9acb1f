import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sharded import ShardedTensor, ShardingError, _shard_tensor, add_rms_norm
from tests.oracle import assert_matches, even, pending, rank, refused, shard, whole
from tests.ranks import on_ranks


def gathered(tensor):
    out = torch.empty(tensor.shape)
    tensor.gather(dst=0, out=out)
    return out if rank() == 0 else tensor.local_tensor()


def written_through_a_view(x, w):
    base = x.clone()
    base.view(4, 4, 1).add_(w.unsqueeze(-1))
    return base


ROUTES = {
    "pointwise": lambda x, w: x * w,
    "matmul": lambda x, w: x @ w,
    "local_tensor": lambda x, w: (x * w).local_tensor(),
    "view": lambda x, w: (x * w).chunk(2)[1],
    "redistribute": lambda x, w: (x * w).redistribute(even(1)),
    "reshard": lambda x, w: (x * w).reshard(even(1)),
    "gather": lambda x, w: gathered(x * w),
    "in place on a sharded tensor": lambda x, w: x.clone().mul_(w),
    "in place on a plain tensor from a sharded one": lambda x, w: (w * 2).add_(x),
    "in place on a plain tensor from a result": lambda x, w: torch.ones(4, 4).add_(x * w),
    "write through a view": written_through_a_view,
    "linear": lambda x, w: F.linear(x.t(), w).relu(),
    "layer_norm": lambda x, w: F.layer_norm(x, (4,), w[0]),
    "rms_norm over the split dim": lambda x, w: F.rms_norm(x.t(), (4,), weight=w[0]),
    "add_rms_norm of a pending sum": lambda x, w: add_rms_norm(pending(4, 4)[0], None, w[0], 1e-5, gather=True)[0],
    "add_rms_norm of a plain tensor": lambda x, w: add_rms_norm(w, None, None, 1e-5)[0],
    "add_rms_norm with a residual": lambda x, w: add_rms_norm(x, w, None, 1e-5)[1],
    "deferred add": lambda x, w: pending(4, 4, owned=True)[0] + w,
    "_shard_tensor": lambda x, w: _shard_tensor(w, even(0)),
    "from_local": lambda x, w: ShardedTensor.from_local(w, even(0)),
    "from_partial": lambda x, w: ShardedTensor.from_partial(w),
}


@on_ranks(1, 3, route=list(ROUTES))
def test_backward_raises_through_every_route(route):
    weight = torch.randn(4, 4, requires_grad=True)
    result = whole(ROUTES[route](shard(torch.randn(4, 4), 0), weight))
    # The second term keeps the graph alive, so a result that had dropped out would go unnoticed.
    loss = result.sum() + weight.sum()
    with pytest.raises(ShardingError, match="gradients are not offered"):
        torch.autograd.grad(loss, weight)


@on_ranks(2)
def test_backward_on_a_sharded_tensor_raises():
    weight = nn.Parameter(shard(torch.randn(4, 4), 0))
    with refused(ShardingError, "gradients are not offered"):
        (weight * 2).backward(torch.ones(4, 4))
    with pytest.raises(ShardingError, match="gradients are not offered"):
        (weight * 2).full_tensor().sum().backward()
    with refused(RuntimeError, "leaf"):
        weight.add_(1)
    assert not weight.detach().requires_grad and not weight.long().requires_grad
    assert not torch.ones(1).double().type_as(weight).requires_grad


@on_ranks(2, mode=["enable_grad", "no_grad", "inference_mode"])
def test_forward_works_in_every_mode(mode):
    x, w, g = torch.randn(20, 4), torch.randn(4, 4), torch.randn(4)
    expected = F.rms_norm(x + F.linear(x, w), (4,), g).softmax(0).add_(g)
    weight, gain = nn.Parameter(shard(w, 1)), nn.Parameter(g)
    with getattr(torch, mode)():
        found = F.rms_norm(x + F.linear(x, weight), (4,), gain).softmax(0).add_(gain)
        assert found.requires_grad == (mode == "enable_grad")
        assert_matches(found, expected)


@on_ranks(2)
def test_reading_under_inference_mode_leaves_a_tensor_writable():
    for read in torch.relu, lambda total: F.rms_norm(total, (4,)):
        tensor, value = pending(20, 4, owned=True)
        total = tensor + value
        with torch.inference_mode():
            read(total)
        assert_matches(total.add_(1), 2 * value + 1)
