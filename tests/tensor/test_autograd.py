"""Gradients through conversions, views and writes are torch's, and lie as their tensors do."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import sharded
from sharded import Mesh, MeshShardingSpec, ShardedTensor, ShardingError, _shard_tensor, add_layer_norm, add_rms_norm
from sharded.tensor.state import local_of
from tests.oracle import (
    assert_gradient_matches,
    assert_gradients_as_in_torch,
    assert_matches,
    assert_same_layout,
    communicates,
    even,
    layouts,
    leaf,
    pending,
    rank,
    refused,
    shard,
    without_fallback,
)
from tests.ranks import PURE_TORCH, on_ranks


def written_through_a_view(x, w):
    base = x * 2
    base[1:4].mul_(w[0])
    return base


def written_under_earlier_views(x, w):
    """Neither the base nor its views need a gradient until the write."""
    base = x.detach().clone()
    rows, flat = base[1:], base.t()[:, :3].unsqueeze(0)
    rows[::2].mul_(w[0]).add_(x[0])
    return flat.square().sum() + base


def assigned(x, w):
    base = torch.zeros_like(x)
    base[:, 1] = x[:, 0] * w[0, 0]
    base[torch.tensor([3, 0])] = w[:2]
    return base


def moved(function):
    return lambda x, w: function(x * w[0]) if isinstance(x, ShardedTensor) else x * w[0]


ROUTES = {
    "pointwise": lambda x, w: (x * w[0]).tanh(),
    "matmul": lambda x, w: x @ w,
    "linear": lambda x, w: F.linear(x, w, w[1]).relu(),
    "einsum": lambda x, w: torch.einsum("ti,ij,tj->t", x, w, x),
    "views": lambda x, w: (x @ w).t().reshape(2, 10)[1:].chunk(2, 1)[1],
    "softmax": lambda x, w: (x @ w).softmax(0) + x.log_softmax(1),
    "cross_entropy": lambda x, w: F.cross_entropy(x * w[0], torch.tensor([3, 0, -100, 1, 3]), label_smoothing=0.1),
    "redistribute": moved(lambda y: y.redistribute(even(1))),
    "reshard": moved(lambda y: y.reshard(even(1))),
    "dtensor": moved(lambda y: ShardedTensor.from_dtensor(y.to_dtensor())),
    "shards": moved(lambda y: ShardedTensor.from_local(y.local_tensor(), y.sharding_spec())),
    "_shard_tensor": lambda x, w: (_shard_tensor(w, even(0)) if isinstance(x, ShardedTensor) else w) * x[0],
    "in place on a sharded tensor": lambda x, w: x.clone().mul_(w[0]).exp_(),
    "in place on a plain tensor": lambda x, w: (w * 2).mul_(x[:4]),
    "write through a view": written_through_a_view,
    "write under earlier views": written_under_earlier_views,
    "assignment": assigned,
    "layer_norm": lambda x, w: F.layer_norm(x, (4,), w[0], w[1]),
    "rms_norm": lambda x, w: F.rms_norm(x, (4,), x[0] * w[0]),
    "add_rms_norm": lambda x, w: torch.mul(*add_rms_norm(x @ w, x, w[0], 1e-5, gather=True)),
    "add_layer_norm": lambda x, w: torch.mul(*add_layer_norm(x, w[0].expand(5, 4), w[1], w[2], 1e-5)),
    "checkpoint": lambda x, w: checkpoint(lambda y: F.rms_norm(y + y @ w, (4,), w[0]) @ w, x, use_reentrant=False),
}


@on_ranks(1, 3, PURE_TORCH, route=list(ROUTES))
def test_gradients_through_every_route(route):
    x, w = torch.randn(5, 4, dtype=torch.float64), torch.randn(4, 4, dtype=torch.float64)
    for each in layouts(x):
        with without_fallback():
            assert_gradients_as_in_torch(ROUTES[route], [each, w])


@on_ranks(4, route=["pointwise", "linear", "softmax", "write through a view", "layer_norm", "add_rms_norm", "shards"])
def test_gradients_on_a_mesh(route):
    x, w, mesh = torch.randn(5, 4, dtype=torch.float64), torch.randn(4, 4, dtype=torch.float64), Mesh((2, 2))
    for splits in {0: 0, 1: 1}, {0: (1, 0)}, {0: 1}, {1: 0}:
        assert_gradients_as_in_torch(ROUTES[route], [shard(x, MeshShardingSpec(mesh, splits)), w])


@on_ranks(3)
def test_known_gradients():
    bias = leaf(torch.zeros(4))
    (F.linear(shard(torch.ones(2, 6), 1), shard(torch.randn(4, 6), 1)) + bias).sum().backward()
    assert bias.grad.tolist() == [2] * 4

    gain = leaf(torch.ones(2))
    F.rms_norm(shard(torch.tensor([[1.0, -1.0]] * 5), 0), (2,), gain, 0.0).sum().backward()
    assert gain.grad.tolist() == [5, -5]

    values = leaf(torch.ones(1, 1, 2, 1))
    queries, keys = shard(torch.zeros(1, 6, 2, 1), 1), torch.zeros(1, 1, 2, 1)
    F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True).sum().backward()
    assert values.grad.flatten().tolist() == [9, 3]

    logits = leaf(shard(torch.zeros(1, 4), 1))
    (logits.log_softmax(1) * torch.tensor([4.0, 0, 0, 0])).sum().backward()
    assert_matches(logits.grad, torch.tensor([[3.0, -1, -1, -1]]))
    logits.grad = None
    F.cross_entropy(logits, torch.tensor([3]), label_smoothing=0.2).backward()
    assert_matches(logits.grad, torch.tensor([[0.2, 0.2, 0.2, -0.6]]))

    x = leaf(shard(torch.tensor([1.0, 2.0, 3.0]), 0))
    ShardedTensor.from_partial(x.local_tensor().sum()).square().backward()
    assert x.grad.tolist() == [12] * 3

    weight = leaf(torch.ones(1, dtype=torch.bfloat16))
    (shard(torch.tensor([[256.0], [1], [-256]]).bfloat16(), 0) * weight).sum().backward()
    assert weight.grad.item() == 1


@on_ranks(3, op=["softmax", "log_softmax", "layer_norm", "rms_norm", "cross_entropy"])
def test_only_statistics_travel_back_over_the_split_dim(op):
    rows, x = 4, leaf(shard(torch.randn(4, 600), 1))
    argument = {"cross_entropy": torch.arange(rows) * 150, "layer_norm": [600], "rms_norm": [600]}.get(op, 1)
    result = getattr(F, op)(x, argument)
    loss = (result * result).sum()
    with sharded.trace() as traced, without_fallback():
        loss.backward()
    assert 0 < len(traced.events) <= 4 and all(event.bytes <= 2 * rows * 4 for event in traced.events), str(traced)


@on_ranks(3)
def test_a_gated_mlp_and_its_norm_take_as_many_collectives_back_as_forth():
    def block(x, gain, gate, up, down):
        normed = add_rms_norm(x, None, gain, 1e-5, gather=True)[0]
        return F.rms_norm(x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down), [8])

    weights = [shard(torch.randn(7, 8), 0), shard(torch.randn(7, 8), 0), shard(torch.randn(8, 7), 1)]
    inputs = [shard(torch.randn(2, 20, 8), 1), torch.randn(8), *weights]
    assert_gradients_as_in_torch(block, inputs, rtol=1e-3, atol=1e-3)
    with communicates("all_gather", "reduce_scatter"):
        result = block(*map(leaf, inputs))
    with communicates("all_gather", "reduce_scatter", "all_reduce"):  # the last is the gain's
        result.backward(torch.ones_like(result))


@on_ranks(3)
def test_hooks_and_captures_see_gradients_that_lie_as_their_tensors():
    x, w, seen = leaf(shard(torch.randn(20, 4), 0)), shard(torch.randn(5, 4), 0), []
    split = x * 2
    plain = split.full_tensor()
    loss = F.linear(plain, w).sum()
    expected = w.full_tensor().sum(0).expand(20, 4)
    found = torch.autograd.grad(loss, [split, plain, leaf(w)], retain_graph=True, materialize_grads=True)
    assert_same_layout(found[0], split)
    assert type(found[1]) is torch.Tensor and not found[2].any()
    for each in split, plain:
        each.register_hook(seen.append)
        each.retain_grad()
    x.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad / 2))
    loss.backward(retain_graph=True)
    assert [type(each) for each in seen] == [torch.Tensor, ShardedTensor, ShardedTensor]
    for each in *found[:2], *seen, split.grad, plain.grad:
        assert_matches(each, expected)
    loss.backward(inputs=[x])
    assert_matches(x.grad, 4 * expected)
    with refused(RuntimeError, "a second time"):
        loss.backward()


@on_ranks(3)
def test_leaves_keep_gradients_of_their_own_wherever_they_move():
    layer = nn.Linear(4, 6)
    sharded.shard_parameter(layer, "weight", even(0))
    other = copy.deepcopy(layer.weight)
    for change in lambda: None, lambda: layer.weight.reshard(even(1)), layer.double:
        change()
        (layer.weight.view(6, 4) + other.view(6, 4)).sum().backward()
        assert_same_layout(layer.weight.grad, layer.weight)
    seen = []
    layer.weight.register_hook(seen.append)
    layer.weight.sum().backward()
    assert len(seen) == 1 and layer.weight.grad.eq(4).all() and other.grad.eq(3).all()


WRITES = {
    "itself": lambda x: (x, x),
    "a view": lambda x: (x, x[0]),
    "its base": lambda x: (x.t().t(), x),
    "another view": lambda x: (x[:], x.view(3, 1, 4)[2]),
    "a detached copy": lambda x: (x, x.detach()),
    "what it was detached from": lambda x: (x[:].detach(), x),
}


@on_ranks(3, PURE_TORCH, written=list(WRITES), mode=["enable_grad", "no_grad"])
def test_a_write_to_a_saved_tensor_raises_on_every_rank(written, mode):
    for use in torch.mul, F.linear:
        with getattr(torch, mode)():
            saved, target = WRITES[written](shard(torch.randn(3, 4), 0))
        loss = use(saved, leaf(torch.randn(3, 4))).sum()
        with getattr(torch, mode)():
            target.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@on_ranks(2)
def test_what_torch_allows_and_refuses():
    weight, x = nn.Parameter(shard(torch.randn(4, 4), 0)), leaf(shard(torch.randn(4, 4), 0))
    for target in weight, weight[0]:
        with refused(RuntimeError, "leaf"):
            target.add_(1)
    assert not weight.detach().requires_grad and not weight.long().requires_grad
    assert not torch.ones(1).double().type_as(weight).requires_grad
    hidden = x * 1
    hidden += F.linear(hidden, weight.detach().full_tensor())  # a frozen weight needs no saved input
    loss = (hidden * weight).sum()
    weight.data.mul_(1)
    loss.backward(retain_graph=True)
    with pytest.raises(ShardingError, match="create_graph=True is not offered"):
        torch.autograd.grad(loss, x, create_graph=True)
    gathered = x.gather(dst=0, out=torch.empty(4, 4))
    if rank() == 0:
        with pytest.raises(ShardingError, match="not offered through gather"):
            gathered.sum().backward()


@on_ranks(3)
def test_shard_tensor_gives_every_rank_a_graph_if_the_source_has_one():
    source = torch.ones(5, requires_grad=rank() == 0)
    _shard_tensor(source, even(0)).square().sum().backward()
    assert rank() or source.grad.tolist() == [2] * 5


@on_ranks(2)
def test_a_graph_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        result = F.rms_norm((leaf(shard(torch.randn(4, 4), 0)) * 2).t().exp().softmax(0), [4]).sigmoid()
        shard_of_result = weakref.ref(result._local)
        del result
        assert shard_of_result() is None
    finally:
        gc.enable()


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


@on_ranks(2)
def test_leaves_that_get_one_products_gradient_do_not_share_it():
    values, x = torch.randn(3, 4, 6), torch.randn(5, 6)
    leaves = [[leaf(shard(each, 0)) for each in values], [leaf(each.clone()) for each in values]]
    for a, b, c in leaves:
        for _ in range(2):
            # In plain torch, a view's leaf would share its gradient with another leaf.
            F.linear(x, a + b + (c.view(4, 6) if isinstance(c, ShardedTensor) else c)).square().sum().backward()
            a.grad.mul_(3)
    for pair in zip(*leaves, strict=True):
        assert_gradient_matches(*pair)


@on_ranks(2)
def test_forward_mode_raises():
    x = shard(torch.randn(4), 0)
    with forward_ad.dual_level(), pytest.raises(ShardingError, match="forward-mode"):
        (x * forward_ad.make_dual(torch.ones(4), torch.ones(4))).sum().item()


@on_ranks(2)
def test_foreach_ops_on_tuples():
    def twice(*tensors):
        return sum(torch._foreach_mul(torch._foreach_exp(tensors), 2))

    assert_gradients_as_in_torch(twice, [shard(each, 0) for each in torch.randn(2, 4)])


@on_ranks(2)
def test_memory_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        weight = leaf(shard(torch.randn(4, 4), 0))
        product = F.linear(torch.randn(3, 4), weight)
        product.softmax(1).square().sum().backward()
        buffers = [weakref.ref(local_of(each).untyped_storage()) for each in (weight, weight.grad, product)]
        del weight, product
        assert [each() for each in buffers] == [None] * 3
    finally:
        gc.enable()
