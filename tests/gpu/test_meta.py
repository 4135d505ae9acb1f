"""Ops on meta tensors, which stand in for a GPU's: the CPU is then the wrong device, and no value can be read.

So a tensor made on the default device, an `.item()`, a copy to the host or a message between hosts fails here.
"""

import itertools
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sharded import ShardedTensor, add_layer_norm, add_rms_norm, parallelize
from tests import strict_nccl
from tests.models.models import tiny
from tests.oracle import even, shard, whole
from tests.ranks import PURE_TORCH, on_ranks

SHAPE = (2, 17, 4)  # on three ranks, dims 0 and 2 leave an empty shard


class OneDevice(TorchDispatchMode):
    """Stricter than CUDA, which lets `copy_` and indices cross devices at the cost of a wait."""

    @classmethod
    def is_infra_mode(cls):
        return True  # so that it sees the work that we keep from users' modes

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = {tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu}
        assert len(devices) <= 1, f"{func} mixes {devices}"
        result = func(*args, **kwargs or {})
        moved = {leaf.device for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)} - devices
        assert not (moved and func is torch.ops.aten._to_copy.default and devices), f"{func} moves data to {moved}"
        return result


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def ids(*shape):
    return meta(*shape, dtype=torch.int64)


OPS = {
    "pointwise": lambda x: (F.gelu(x) * 2 - meta(4)).masked_fill(meta(17, 1, dtype=torch.bool), 0) / x,
    "in place": lambda x: x.clone().add_(meta(*SHAPE)).mul_(x),
    "casts": lambda x: x.float().transpose(0, 1).contiguous().to(torch.int16),
    "views": lambda x: x.permute(2, 0, 1).reshape(8, 17).unsqueeze(0).chunk(2, 1)[1].flatten(),
    "matmul": lambda x: torch.bmm(x, x.mT) @ meta(17, 3),
    "linear": lambda x: F.linear(x, meta(5, 4), meta(5)),
    "softmax": lambda x: x.softmax(0).log_softmax(1).softmax(2),
    "layer_norm": lambda x: F.layer_norm(x, (17, 4), meta(17, 4), meta(17, 4)),
    "rms_norm": lambda x: F.rms_norm(meta(*SHAPE) + x.clone(), (4,), meta(4)),
    "add_rms_norm": lambda x: add_rms_norm(x, meta(*SHAPE), meta(4), 1e-5, gather=True)[0],
    "add_layer_norm": lambda x: add_layer_norm(x, None, None, meta(4), 1e-5)[0],
    "reductions": lambda x: x.sum(0) + x.mean() + x.amax(0) + x.var(0) + x.norm(dim=0) + x.logsumexp(0),
    "candidates": lambda x: x.argmax() + x.max(1).indices + x.topk(1, 1).indices.squeeze(1),
    "along a dim": lambda x: x.cumsum(1).sort(2).values.tril(),
    "joins": lambda x: torch.stack([torch.cat([x, meta(*SHAPE)], 1)] * 2)[1, :, 3:],
    "reading by index": lambda x: x.gather(1, ids(*SHAPE)).index_select(0, ids(3))[:, ids(5)],
    "writing by index": lambda x: x.scatter(1, ids(*SHAPE), 1).index_copy_(0, ids(2), meta(*SHAPE)),
    "attention": lambda x: F.scaled_dot_product_attention(x, x[:1], x[:1], enable_gqa=True),
    "losses": lambda x: F.cross_entropy(x, ids(2, 4)) + F.mse_loss(x, meta(*SHAPE)),
    "new tensors": lambda x: F.dropout(torch.rand_like(x)) + torch.zeros_like(x) + x.new_ones(4),
    "reshard": lambda x: x.redistribute(even(1)) if isinstance(x, ShardedTensor) else x,
}


def assert_alike(found, expected):
    found = whole(found)
    assert (found.shape, found.dtype, found.device) == (expected.shape, expected.dtype, expected.device)


def test_the_mode_catches_a_second_device():
    for mistake in (
        lambda: meta(2).copy_(torch.ones(2)),
        lambda: meta(2)[torch.tensor([0])],
        lambda: torch.ones(2).to("meta"),
    ):
        with OneDevice(), pytest.raises(AssertionError, match=r"mixes|moves"):
            mistake()


@on_ranks(PURE_TORCH, name=OPS)
def test_ops_stay_on_their_operands_device(name):
    expected = OPS[name](meta(*SHAPE))
    with strict_nccl.on_meta(), OneDevice():
        for x in *(shard(meta(*SHAPE), dim) for dim in range(3)), ShardedTensor.from_partial(meta(*SHAPE)):
            assert_alike(OPS[name](x), expected)


@on_ranks(PURE_TORCH)
def test_an_embedding_never_reads_its_ids_on_the_host():
    table = meta(4, 6)
    with strict_nccl.on_meta(), OneDevice():
        for each_ids, dim in itertools.product([ids(2, 17), shard(ids(2, 17), 1)], [0, 1]):
            assert_alike(F.embedding(each_ids, shard(table, dim)), meta(2, 17, 6))


@on_ranks(PURE_TORCH, tokens=[1, 17])
def test_a_models_layers_never_wait_for_the_device(tokens):
    with torch.device("meta"):
        model = parallelize(tiny())
        mask, ids = torch.zeros(1, 1, tokens, tokens), torch.zeros(1, tokens, dtype=torch.int64)
        block = parallelize(
            nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 4), nn.LayerNorm(4)), {"0": "column", "1": "row", "2": "norm"}
        )
    # Transformers 5.0 asks about autocast on the meta device, which torch refuses.
    no_autocast = mock.patch(f"{type(model).__module__}.maybe_autocast", lambda **_: nullcontext(), create=True)
    with strict_nccl.on_meta(), OneDevice(), no_autocast:
        assert_alike(model(ids, attention_mask=mask).logits, meta(1, tokens, 101, dtype=torch.float32))
        with torch.no_grad():  # it is in train mode, where a call that records gradients shares rank 0's seed
            assert_alike(block(meta(tokens, 4).float()), meta(tokens, 4).float())
