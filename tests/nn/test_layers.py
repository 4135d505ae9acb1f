import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from sharded import ShardedTensor, ShardingError, saving_shards
from sharded.nn import ColumnParallelLinear, LayerNorm, RMSNorm, RowParallelLinear, VocabParallelEmbedding
from tests.oracle import assert_exact, assert_matches, communicates, layouts, pending, rank, refused, world
from tests.ranks import on_ranks


def randomized(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


@on_ranks()
def test_each_layer_computes_what_its_original_does():
    for kind, module in [
        (ColumnParallelLinear, nn.Linear(6, 5)),
        (ColumnParallelLinear, nn.Linear(6, 1, bias=False)),
        (RowParallelLinear, nn.Linear(6, 5)),
        (RowParallelLinear, nn.Linear(6, 5, bias=False)),
        (LayerNorm, nn.LayerNorm(6)),
        (LayerNorm, nn.LayerNorm((17, 6), elementwise_affine=False)),
        (RMSNorm, nn.RMSNorm(6)),
        (RMSNorm, LlamaRMSNorm(6, eps=1e-2)),
        (RMSNorm, Gemma2RMSNorm(6)),
        (ColumnParallelLinear, Conv1D(5, 6)),
        (RowParallelLinear, Conv1D(5, 6)),
        (RowParallelLinear, FalconLinear(6, 5)),
    ]:
        layer, values = kind.from_module(randomized(module)), torch.randn(2, 17, 6)
        assert list(layer.state_dict()) == list(module.state_dict())
        for name, value in module.state_dict().items():
            assert_exact(layer.state_dict()[name], value)
        for x, value in [(values, values), pending(2, 17, 6), *((each, values) for each in layouts(values))]:
            result = layer(x)
            assert type(result) is (torch.Tensor if kind in (LayerNorm, RMSNorm) else ShardedTensor)
            assert_matches(result, module(value))


@on_ranks()
def test_a_block_communicates_only_in_its_norm():
    modules = [nn.Embedding(11, 6), nn.RMSNorm(6), nn.Linear(6, 7), nn.Linear(7, 6), nn.LayerNorm(6)]
    kinds = [VocabParallelEmbedding, RMSNorm, ColumnParallelLinear, RowParallelLinear, LayerNorm]
    layers = [kind.from_module(randomized(module)) for kind, module in zip(kinds, modules, strict=True)]

    def block(ids, embed, first_norm, up, down, last_norm):
        stream = embed(ids)
        return last_norm(stream + down(up(first_norm(stream)).relu()))

    for tokens, collectives in (40, ["reduce_scatter", "all_gather"]), (1, ["all_reduce"]):
        ids = torch.randint(11, (2, tokens))
        with communicates(*collectives * 2):
            result = block(ids, *layers)
        assert_matches(result, block(ids, *modules))


@on_ranks()
def test_rank_0s_weights_are_used_and_the_original_is_unchanged():
    versions = [nn.Linear(4, 3) for _ in range(world())]
    before, x = copy.deepcopy(versions[rank()]), torch.randn(2, 4)
    for kind in ColumnParallelLinear, RowParallelLinear:
        assert_matches(kind.from_module(versions[rank()])(x), before(x) if rank() == 0 else versions[0](x))
    assert torch.equal(versions[rank()].bias, before.bias)


@on_ranks(2)
def test_modules_that_compute_something_else_are_refused():
    hooked = nn.Linear(2, 2)
    hooked.register_forward_hook(lambda *_: None)
    for kind, module, message in [
        (RMSNorm, nn.LayerNorm(4, bias=False), "doesn't compute"),
        (RMSNorm, nn.Linear(4, 4), "doesn't compute"),
        (LayerNorm, nn.RMSNorm(4), "stock nn.LayerNorm"),
        (ColumnParallelLinear, nn.Bilinear(2, 2, 2), "stock nn.Linear"),
        (RowParallelLinear, hooked, "hooks"),
        (RowParallelLinear, nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), "would drop"),
        (VocabParallelEmbedding, nn.Embedding(4, 2, max_norm=1), "max_norm"),
    ]:
        with refused(ValueError, message):
            kind.from_module(module)
    for kind in ColumnParallelLinear, RowParallelLinear:
        layer = kind.from_module(nn.Linear(4, 3))
        with refused(RuntimeError, "in_features sizes differ"):
            layer(torch.ones(2, 5))


@on_ranks(2)
def test_a_layer_is_an_instance_of_the_stock_class_and_so_are_its_copies():
    stocks = nn.Linear, Conv1D, nn.Embedding
    for kind, module, x in [
        (ColumnParallelLinear, nn.Linear(6, 5), torch.randn(2, 6)),
        (RowParallelLinear, Conv1D(5, 6), torch.randn(2, 6)),
        (VocabParallelEmbedding, nn.Embedding(5, 6), torch.tensor([4, 0])),
    ]:
        layer = kind.from_module(module)
        can_be_pickled = kind is VocabParallelEmbedding
        with saving_shards(), nullcontext() if can_be_pickled else refused(ShardingError, "can't be pickled"):
            assert type(pickle.loads(pickle.dumps(layer))) is type(layer)
        for each in layer, copy.deepcopy(layer):
            assert isinstance(each, kind) and repr(each).startswith(kind.__name__)
            assert [stock for stock in stocks if isinstance(each, stock)] == [type(module)]
            assert_matches(each(x), module(x))


def test_a_subclass_of_linear_is_taken_only_if_it_computes_the_same():
    def subclass(forward):
        return type("Own", (nn.Linear,), {"forward": forward})(4096, 4096, device="meta")

    plain, state = nn.Linear.forward, torch.get_rng_state()
    with torch.device("meta"):
        ColumnParallelLinear._check(FalconLinear(4096, 4096))
    for forward in [
        lambda self, x: plain(self, x).clamp(-6e4, 6e4),
        lambda self, x: plain(self, x.clamp(max=50)),
        lambda self, x: plain(self, x) * 1.0001,
        lambda self, x: (plain(self, x), plain(self, x).argmax(-1)),
        lambda self, x: F.linear(x.float(), self.weight.float(), self.bias.float()),
        lambda self, x: F.dropout(plain(self, x), 0.1, self.training),
        lambda self, x, scale=1: plain(self, x) * scale,
    ]:
        with pytest.raises(ValueError, match=r"stock nn\.Linear"):
            RowParallelLinear._check(subclass(forward).eval())
    assert torch.equal(state, torch.get_rng_state())


def test_a_norm_that_clamps_is_refused():
    plain = LlamaRMSNorm.forward
    for forward in lambda self, x: plain(self, x.clamp(-50, 50)), lambda self, x: plain(self, x).clamp(-50, 50):
        with pytest.raises(ValueError, match="doesn't compute"):
            RMSNorm._check(type("Clamped", (LlamaRMSNorm,), {"forward": forward})(8))
