import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

from sharded import ChunkShardingSpec, ShardedTensor, ShardingError, parallelize
from tests.nn.models import tiny
from tests.oracle import assert_matches, communicates, rank, refused, without_fallback
from tests.ranks import on_ranks

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
VARIANTS = {
    "llama": lambda: tiny(attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
    "one-kv-head": lambda: tiny(num_key_value_heads=1, attention="eager"),
    "mistral": lambda: tiny("mistral", sliding_window=5),
    "qwen2": lambda: tiny("qwen2", num_key_value_heads=6),
}


@on_ranks(variant=VARIANTS)
def test_logits_and_text_match_one_process(variant):
    reference = VARIANTS[variant]()
    model = copy.deepcopy(reference)
    assert parallelize(model) is model and list(model.state_dict()) == list(reference.state_dict())
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (variant == "llama")
    assert all(isinstance(each, ShardedTensor) for each in model.parameters() if each.ndim == 2)
    for shape in (1, 1), (1, 7), (3, 33):
        ids, mask = torch.randint(2, 101, shape), torch.ones(shape, dtype=torch.long)
        mask[1:, :4] = 0
        found, expected = (each(ids, attention_mask=mask).logits[mask.bool()] for each in (model, reference))
        assert type(found) is torch.Tensor
        assert_matches(found, expected, **CLOSE)
        options = {"attention_mask": mask, "max_new_tokens": 5, "do_sample": False}
        assert torch.equal(model.generate(ids, **options), reference.generate(ids, **options))


@on_ranks(2, 4)
def test_every_output_is_whole_and_plain():
    reference, ids = tiny(attention="eager"), torch.randint(101, (2, 20))
    options = {"output_hidden_states": True, "output_attentions": True}
    reference(ids, **options)  # this installs transformers' own hooks ahead of ours
    model = parallelize(copy.deepcopy(reference))
    for ours, theirs in (model, reference), (model.model, reference.model):
        found, expected = ours(ids, **options), theirs(ids, **options)
        for a, b in zip(
            found.hidden_states + found.attentions, expected.hidden_states + expected.attentions, strict=True
        ):
            assert type(a) is torch.Tensor
            assert_matches(a, b, **CLOSE)
    loss = model(ids, labels=ids).loss
    assert_matches(loss, reference(ids, labels=ids).loss)
    with pytest.raises(ShardingError, match="gradients"):
        loss.backward()
    embeds = torch.randn(1, 20, 24)
    assert_matches(model(inputs_embeds=embeds).logits, reference(inputs_embeds=embeds).logits, **CLOSE)


@on_ranks(mode=[torch.enable_grad, torch.inference_mode])
def test_each_norm_is_the_only_communication(mode):
    model, norms = parallelize(tiny()), 2 * 2 + 1
    with mode():
        with communicates(*["reduce_scatter", "all_gather"] * norms, "all_gather") as traced:
            cache = model(torch.randint(101, (1, 513))).past_key_values
        assert all(event.op == "rms_norm" for event in traced.events[:-1])
        with communicates(*["all_reduce"] * norms, "all_gather"):
            model(torch.tensor([[3]]), past_key_values=cache)


@on_ranks(2, 3)
def test_ranks_with_different_seeds_hold_one_model_and_sample_alike():
    ids, options = torch.tensor([[5, 6]]), {"max_new_tokens": 8, "do_sample": True}
    reference = tiny()
    expected = reference.generate(ids, **options)
    torch.manual_seed(rank())
    model = parallelize(tiny())
    if rank() == 0:
        torch.manual_seed(0)
        tiny()  # leaves the generator where the reference found it
    assert torch.equal(model.generate(ids, **options), expected)


@on_ranks(2)
def test_converting_and_copying_a_parallel_model():
    reference, ids = tiny(tie_word_embeddings=True), torch.randint(101, (1, 20))
    model = copy.deepcopy(parallelize(copy.deepcopy(reference))).double()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_matches(model(ids).logits, reference.double()(ids).logits, **CLOSE)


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


@on_ranks(2)
def test_a_bad_plan_changes_nothing():
    tied, block = tiny(tie_word_embeddings=True), Block()
    for model, plan, message in [
        (block, None, "no built-in plan"),
        (transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=12)), None, "no built-in plan for gpt2"),
        (block, {"up": "column", "dwon": "row"}, "'dwon' matches no module"),
        (block, {"up": "colwise"}, "one of"),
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


@on_ranks(2, 4, attention=["sdpa", "eager"])
def test_a_hook_that_mixes_features_gets_sharded_tensors(attention):
    reference, ids = tiny(attention=attention), torch.randint(2, 101, (2, 20))
    reference.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, __, out: out / out.norm(dim=-1, keepdim=True))
    model, options = parallelize(copy.deepcopy(reference)), {"max_new_tokens": 3, "do_sample": False}
    with without_fallback():
        assert_matches(model(ids).logits, reference(ids).logits, **CLOSE)
        assert torch.equal(model.generate(ids, **options), reference.generate(ids, **options))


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
    with refused(ValueError, "max_time"):
        model.generate(ids, max_time=1)
    with refused(ShardingError, "state_dict"):
        pickle.dumps(mlp)
