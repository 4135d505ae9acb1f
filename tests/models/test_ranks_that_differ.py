"""A parallel model's float inputs, whole weights, caches and gradients are compared by default."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn

from sharded import ChunkShardingSpec, parallelize, shard_parameter
from tests.comm.test_agreement import EACH_TRANSPORT, differs, is_last, rounded
from tests.models.models import CLOSE, tiny, with_twin
from tests.models.test_adapters import shared_folder
from tests.oracle import rank, whole, world
from tests.ranks import on_cpus, on_ranks

IDS = [[5, 6, 7]]


def mlp():
    return with_twin(nn.Sequential(nn.Linear(4, 7), nn.ReLU(), nn.Linear(7, 3)), plan={"0": "column", "2": "row"})


@on_ranks(*EACH_TRANSPORT)
def test_another_float_batch_on_each_rank():
    (model, reference), batches = mlp(), torch.randn(world(), 5, 4)
    with differs("Sequential: input"):
        model(batches[rank()])
    torch.testing.assert_close(model(rounded(batches[0])), reference(batches[0]), **CLOSE)


@on_ranks(*EACH_TRANSPORT)
def test_other_targets_on_each_rank():
    (model, _), batch, targets = mlp(), torch.randn(5, 4), torch.randn(world(), 5, 3)
    with differs("the gradient of the output of Sequential"):
        nn.functional.mse_loss(model(batch), targets[rank()]).backward()


@on_ranks(*EACH_TRANSPORT)
@torch.no_grad()
def test_whole_weights_that_change_after_the_split():
    (model, reference), ids = with_twin(tiny()), torch.tensor(IDS)
    model(ids)
    weight, head = model.model.layers[1].input_layernorm.weight, model.lm_head
    torch.manual_seed(rank())
    for initialise in nn.init.normal_, lambda each: each.data.normal_():
        initialise(weight)
        for _ in range(2):
            with differs(r"the parameter model\.layers\.1\.input_layernorm\.weight"):
                model(ids)
        weight.copy_(reference.model.layers[1].input_layernorm.weight)
    torch.testing.assert_close(model(ids).logits, reference(ids).logits, **CLOSE)
    model.lm_head = nn.Linear(24, 101)
    with differs(r"the parameter lm_head\."):
        model.generate(ids, max_new_tokens=2)
    model.lm_head = head
    model.model.rotary_emb.inv_freq.mul_(1 + is_last())
    with differs(r"the buffer model\.rotary_emb\."):
        model(ids)


@on_cpus(*EACH_TRANSPORT)
@torch.no_grad()
def test_caches_of_one_length_from_different_prompts():
    (model, reference), ids = with_twin(tiny()), torch.tensor(IDS)
    caches = [transformers.DynamicCache(config=model.config) for _ in range(2)]
    for cache, prompt in zip(caches, [ids, ids + 1], strict=True):
        model(prompt, past_key_values=cache)
    with differs("past_key_values"):
        model(ids, past_key_values=copy.deepcopy(caches[is_last()]))
    found = model(ids, past_key_values=copy.deepcopy(caches[0]) if is_last() else caches[0]).logits
    torch.testing.assert_close(found, reference(ids.repeat(1, 2)).logits[:, 3:], **CLOSE)


@on_ranks(*EACH_TRANSPORT)
@torch.no_grad()
def test_a_hook_that_steers_each_rank_differently():
    model = parallelize(tiny())
    norm = model.model.layers[0].post_attention_layernorm
    norm.register_forward_hook(lambda module, args, output: output.add_(rank()))
    with differs("the input of a column layer"):
        model(torch.tensor(IDS))


@on_cpus(3)
def test_different_loads_into_a_module_that_was_split_by_hand():
    layer = nn.Linear(4, 6, bias=False)
    shard_parameter(layer, "weight", ChunkShardingSpec(0, range(3)))
    layer.load_state_dict({"weight": torch.full((6, 4), 1.0 + is_last())})
    with pytest.raises(ValueError, match="differ"):
        whole(layer(torch.ones(4)))


@on_ranks(2, 3)
def test_the_gradient_of_a_returned_hidden_state_counts_the_later_layers():
    ids, gradients = torch.randint(2, 101, (2, 19)), []
    for model in with_twin(tiny()):
        output = model(ids, labels=ids, output_hidden_states=True)
        gradients.append(torch.autograd.grad(output.loss + output.hidden_states[1].mean(), output.hidden_states))
    torch.testing.assert_close(*gradients, **CLOSE)


@pytest.mark.slow
@on_cpus(3)
@torch.no_grad()
def test_a_direct_call_of_forward_is_checked_too():
    model, ids = parallelize(tiny(num_hidden_layers=1)), torch.tensor(IDS)
    for forward in model.forward, torch.compile(model.forward, backend="eager", fullgraph=True):
        with differs("position_ids"):
            forward(ids, position_ids=torch.arange(3)[None] * (1 + is_last()), use_cache=False)
    torch.compiler.reset()


@on_ranks(3)
def test_a_state_dict_that_is_gathered_in_each_ranks_own_order():
    state = parallelize(tiny()).state_dict()
    with differs("the entry of the state dict"):
        state[f"model.layers.{int(is_last())}.mlp.up_proj.weight"].full_tensor()


@on_cpus(3)
def test_each_rank_loads_another_checkpoint():
    (model, _), batch = mlp(), torch.ones(4)
    with shared_folder() as folder:
        for name in "ab":
            dcp.save(model.state_dict(), checkpoint_id=Path(folder, name))
        dcp.load(model.state_dict(), checkpoint_id=Path(folder, "a"))
        model(batch)
        dcp.load(model.state_dict(), checkpoint_id=Path(folder, "ab"[is_last()]))
        with differs("the checkpoint"):
            model(batch)
