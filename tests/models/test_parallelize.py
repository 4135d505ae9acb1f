import copy
import dataclasses
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from sharded import ChunkShardingSpec, ShardedTensor, ShardingError, describe, parallelize, shard_parameter
from tests.models.models import CLOSE, FAMILIES, tiny, with_twin
from tests.oracle import assert_gradient_matches, assert_matches, communicates, even, rank, refused, specs, world
from tests.ranks import on_ranks


@on_ranks(mode=[torch.enable_grad, torch.inference_mode])
def test_each_norm_is_the_only_communication(mode):
    model, norms = parallelize(tiny()), 2 * 2 + 1
    with mode():
        with communicates(*["reduce_scatter", "all_gather"] * norms, "all_gather") as traced:
            cache = model(torch.randint(101, (1, 513))).past_key_values
        assert all(event.op == "rms_norm" for event in traced.events[:-1])
        with communicates(*["all_reduce"] * norms, "all_gather"):
            model(torch.tensor([[3]]), past_key_values=cache)


@on_ranks(2)
def test_converting_and_copying_a_parallel_model():
    ids = torch.randint(101, (1, 20))
    for family in "llama", "phi3":
        original, reference = with_twin(FAMILIES[family]())
        model = copy.deepcopy(original).double()
        for parameter in original.parameters():
            parameter.data.zero_()
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "llama")
        assert_matches(model(ids).logits, reference.double()(ids).logits, **CLOSE)
        for each in model, reference:
            each(ids, labels=ids).loss.backward()
        for pair in zip(model.parameters(), reference.parameters(), strict=True):
            assert_gradient_matches(*pair, **CLOSE)


@pytest.mark.slow
@on_ranks(4)
def test_each_subgroup_runs_its_own_batch():
    group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank() % 2]
    model, reference = with_twin(FAMILIES["phi3"](), process_group=group)
    ids = torch.randint(2, 101, (2, 1, 20))[rank() % 2, :, : 20 - 15 * (rank() % 2)]
    assert_matches(model(ids).logits, reference(ids).logits, **CLOSE)
    assert torch.equal(*(each.generate(ids, max_new_tokens=3 + rank() % 2) for each in (model, reference)))
    dist.destroy_process_group(group)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.middle, self.down, self.norm = nn.Linear(6, 11), nn.LayerNorm(11), nn.Linear(11, 6), nn.RMSNorm(6)

    def forward(self, x):
        return x + self.down(self.middle(self.up(self.norm(x))).softmax(-1))


@on_ranks()
def test_a_model_of_ones_own_with_a_plan():
    reference = nn.Sequential(Block(), Block())
    model = parallelize(copy.deepcopy(reference), {"*.up": "column", "down": "row", "norm": "norm"})
    for x in torch.randn(2, 6), torch.randn(2, 40, 6):
        assert type(model(x)) is torch.Tensor
        assert_matches(model(x), reference(x))


@dataclasses.dataclass(frozen=True)
class Result:
    features: list
    count: int


class Attention(nn.Module):
    """3 heads from a fused layer, with a norm across all of them."""

    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.norm = nn.Embedding(7, 6), nn.Linear(6, 18), nn.RMSNorm(6)
        self.out, self.head = nn.Linear(6, 6), nn.Linear(6, 7)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        q, k, v = self.qkv(self.embed(ids)).chunk(3, -1)
        heads = [each.unflatten(-1, (3, 2)).transpose(1, 2) for each in (self.norm(q), k, v)]
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return {"result": Result([self.head(self.out(mixed))], 1)}


@on_ranks()
def test_heads_that_dont_divide_shared_modules_and_nested_results():
    plan = {"embed": "vocab", "qkv": "column", "norm": "norm", "out": "row", "head": "column"}
    ids = torch.randint(7, (2, 20))
    found, expected = (each(ids)["result"].features[0] for each in with_twin(Attention(), plan=plan))
    assert type(found) is torch.Tensor
    assert_matches(found, expected, **CLOSE)
    block, x = Block(), torch.randn(2, 6)
    model, reference = with_twin(nn.Sequential(block, block), plan={"up": "column", "down": "row"})
    assert_matches(model(x), reference(x))


@on_ranks(1, 3)
def test_shard_parameter_needs_no_other_change():
    reference, ids = Attention(), torch.randint(7, (2, 5))
    expected = reference(ids)["result"].features[0]
    for name, parameter in reference.named_parameters():
        for spec in (spec for dim in range(parameter.ndim) for spec in list(specs(parameter.shape, dim))[::2]):
            model = copy.deepcopy(reference)
            if rank() < world() - 1:
                nn.init.zeros_(model.get_parameter(name))
            shard_parameter(model, name, spec, src_rank=world() - 1)
            assert isinstance(model.get_parameter(name), ShardedTensor) and model.head.weight is model.embed.weight
            assert_matches(model(ids)["result"].features[0], expected, **CLOSE)
    for module, name, spec, message in [
        (reference.out, "wieght", even(0), "no parameter 'wieght'; it has weight, bias"),
        (reference.out, "bias", even(1), "out of range"),
        (model, "head.bias", even(0), "sharded already"),
        (reference.out.weight, "weight", even(0), "takes an nn.Module"),
    ]:
        with refused(ValueError, message):
            shard_parameter(module, name, spec)
    assert not any(isinstance(each, ShardedTensor) for each in reference.parameters())


@on_ranks(2)
def test_describe_shows_the_splits_and_the_true_bytes():
    model = parallelize(tiny("phi3", num_attention_heads=9, hidden_size=18, num_hidden_layers=3))
    with communicates():
        lines = [" ".join(line.split()) for line in describe(model).splitlines()]
    qkv = "model.layers.*.self_attn.qkv_proj.weight (3) [120, 18] column, dim 0: 40+16+16/32+16+16 with repeats"
    assert f"{qkv} 15,552 13,824" in lines
    assert "model.embed_tokens.weight [101, 18] vocab, dim 0: 51/50 3,672 3,600" in lines
    held = sum((each.local_tensor() if isinstance(each, ShardedTensor) else each).nbytes for each in model.parameters())
    assert lines[-2].split()[1 + rank()] == f"{held:,}"
    block = Block()
    assert "100.0%" in describe(block)
    shard_parameter(block.up, "weight", even(1))
    assert "dim 1: 3/3" in describe(block)


@on_ranks(2)
def test_a_bad_plan_changes_nothing():
    tied, block, narrow, packed = tiny(tie_word_embeddings=True), Block(), tiny(), tiny()
    narrow.model.layers[1].mlp.down_proj.to(torch.float8_e4m3fn)
    packed.config.quantization_config = {"quant_method": "awq"}
    for model, plan, message in [
        (narrow, None, "down_proj can't be made 'row': its weight is quantised"),
        (packed, None, "quantised.*'awq'"),
        (block, {"up": "column", "dwon": "row"}, "'dwon' matches no module"),
        (block, {"up": "columns"}, "one of"),
        (block, {"layers.*.up": "colwise"}, "splits no module"),
        (block, {"up": "experts"}, "doesn't stack its experts"),
        (block, {"up": "column", "u*": "row"}, "both"),
        (block, {"up": "column", "middle": "row"}, "middle can't be made 'row'"),
        (block, {"up": "column" if rank() else "row"}, "differs between ranks"),
        (block, ["up"], "a plan maps"),
        (tied, {"lm_head": "column"}, "tied"),
    ]:
        with refused(ValueError, message):
            parallelize(model, plan)
        assert not any(isinstance(each, ShardedTensor) for each in model.parameters())
    parallelize(tied)
    with refused(ValueError, "already"):
        parallelize(tied)


@on_ranks(3)
def test_weights_may_be_resharded_or_replaced():
    reference, ids = tiny(mlp_bias=True), torch.randint(101, (1, 5))
    model = parallelize(copy.deepcopy(reference))
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight.reshard(ChunkShardingSpec(0, [1, 0, 2]))
    mlp.down_proj.weight.reshard(ChunkShardingSpec(0, [0, 1, 2]))
    assert_matches(model(ids).logits, reference(ids).logits, **CLOSE)
    model.load_state_dict(reference.state_dict(), assign=True)
    assert_matches(model(ids).logits, reference(ids).logits, **CLOSE)
    with refused(ShardingError, "state_dict"):
        pickle.dumps(mlp)


class InAnyOrder(nn.Module):
    """As if it went through a set, as Gemma 3's rotary embedding does in transformers 5.0."""

    def __init__(self, names):
        super().__init__()
        self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 4)
        values = dict(zip("ab", torch.randn(2, 2, 6), strict=True))
        for name in names:
            self.register_buffer(f"shift_{name}", values[name][0].clone())
            self.register_module(f"norm_{name}", nn.LayerNorm(4))
            self.register_parameter(f"scale_{name}", nn.Parameter(values[name][1, :4].clone()))

    def forward(self, x):
        x = self.norm_a(self.down(self.up(x) * self.shift_a + self.shift_b) * self.scale_a + self.scale_b)
        return self.norm_b(self.down(self.up(x).sin()))


@on_ranks(2)
def test_ranks_may_have_registered_their_tensors_in_different_orders():
    plan, x = {"up": "column", "down": "row", "norm_a": "norm", "norm_b": "norm"}, torch.randn(20, 4)
    model, reference = with_twin(InAnyOrder("ba" if rank() else "ab"), plan=plan)
    found, expected = (each(x) for each in (model, reference))
    assert_matches(found, expected, **CLOSE)
    for each in found, expected:
        (each * x).sum().backward()
    for name, parameter in reference.named_parameters():
        assert_gradient_matches(model.get_parameter(name), parameter, **CLOSE)
