"""Whole parameters get gradients with the same bits on all ranks, and none where the plain model gives none."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import sharded
from sharded.comm import group_of
from tests.models.models import tiny, twins, with_twin
from tests.models.test_training import CLOSE, assert_same_gradients, labelled
from tests.oracle import assert_gradient_matches, assert_matches, rank
from tests.ranks import GLOO, PURE_TORCH, on_cpus, on_ranks


class RoundsOtherwise(torch.autograd.Function):
    """As a kernel that adds in another order on one rank."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.nextafter(torch.tensor(torch.inf)) if rank() == 1 else gradient


class Linear(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, RoundsOtherwise.apply(self.weight), RoundsOtherwise.apply(self.bias))


def with_whole_ends(**options):
    """The last weight is too large to be pooled."""
    layers = nn.Sequential(Linear(3, 4), nn.Linear(4, 7), nn.Linear(7, 4), nn.LayerNorm(4), Linear(4, 17000))
    return with_twin(layers, plan={"1": "column", "2": "row", "3": "norm"}, **options)


def assert_equal_on_ranks(model, process_group=None):
    for name, parameter in model.named_parameters():
        if type(parameter) is nn.Parameter:
            stacked = group_of(process_group).stack(parameter.detach(), "test")
            assert (stacked == stacked[0]).all(), name


def optimizers_for(models):
    return [torch.optim.Adam(each.parameters(), 0.1, eps=1e-3) for each in models]


@on_ranks(2, 3, PURE_TORCH, GLOO, trained=["all", "head"])
def test_whole_parameters_stay_equal(trained):
    models = with_whole_ends()
    for each in models:
        each[:4].requires_grad_(trained == "all")
    optimizers = optimizers_for(models)
    for batches in torch.randn(3, 2, 5, 3):
        for model, optimizer in zip(models, optimizers, strict=True):
            for x in batches:
                model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_equal_on_ranks(models[0])
    for pair in zip(*(each.parameters() for each in models), strict=True):
        assert_matches(*pair, **CLOSE)


@on_cpus(3)
def test_an_optimizer_that_steps_inside_backward():
    model = with_whole_ends()[0]

    def step(parameter):
        parameter.detach().copy_(parameter.grad)
        parameter.grad = None

    for each in model[4].parameters():
        each.register_post_accumulate_grad_hook(step)
    model(torch.randn(5, 3)).square().mean().backward()
    assert_equal_on_ranks(model)


@pytest.mark.slow
@on_cpus(4)
def test_whole_parameters_stay_equal_under_data_parallelism():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = with_whole_ends(process_group=mesh.get_group("tensor"))[0]
    model[1:3].requires_grad_(False)
    wrapped = nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group("data"), init_sync=False)
    wrapped(torch.randn(2, 5, 3)[mesh.get_local_rank("data")]).square().mean().backward()
    for each in model[4].parameters():
        each.detach().copy_(each.grad)
    assert_equal_on_ranks(model)


@on_cpus(3)
def test_a_ranks_own_term_is_not_taken_for_rounding():
    model, x = with_whole_ends()[0], torch.randn(5, 3)
    model.scale = nn.Parameter(torch.ones(2))
    (model(x).square().mean() + 0.01 * rank() * model.scale.sum()).backward()
    assert_matches(model.scale.grad, torch.full([2], 0.01 * rank()))
    model.scale, model[4].weight.data = None, model[4].weight.grad
    assert_equal_on_ranks(model)


@on_cpus(3)
def test_a_backward_pass_takes_one_broadcast_even_after_an_error():
    (model, _), batch = with_twin(tiny()), labelled(2, 7)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with model.model.norm.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        model(**batch).loss.backward()
    loss = model.train()(**batch).loss + model(**batch).loss
    with sharded.trace() as traced:
        loss.backward()
    assert [event.kind for event in traced.events].count("broadcast") == 1


@on_ranks(3)
def test_the_hook_of_an_unused_weight_is_not_called():
    models, ids = with_twin(tiny()), torch.randint(2, 101, (2, 19))
    for model in models:
        early, late, used, both = (mock.Mock(return_value=None) for _ in range(4))
        first, last = model.model.layers[0].input_layernorm.weight, model.model.norm.weight
        last.register_hook(early), first.register_hook(used)
        torch.autograd.graph.register_multi_grad_hook([first, last], lambda found, both=both: both(found))
        states = model(ids, output_hidden_states=True).hidden_states
        last.register_hook(late)
        states[1].square().mean().backward()
        assert [each.call_count for each in (early, late, used, both)] == [0, 0, 1, 1]
        assert last.grad is None
    assert_gradient_matches(*(each.model.layers[0].input_layernorm.weight for each in models), **CLOSE)


@on_ranks(3)
def test_an_unused_input_of_a_reentrant_checkpoint():
    model, x = with_whole_ends()[0], torch.randn(5, 4, requires_grad=True)
    weight = nn.Parameter(sharded.shard_tensor(torch.randn(4, 2), sharded.ChunkShardingSpec(1, range(3))))
    checkpoint(lambda x, *unused: x.sin(), x, model[1:4](x), x @ weight, use_reentrant=True).sum().backward()
    assert all(each.grad is None for each in [weight, *model.parameters()])
    assert_matches(x.grad, x.detach().cos())


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(transformers, "MuseSparkConfig"), reason="this release lacks the model")
@on_ranks(2)
def test_a_norm_that_serves_all_experts():
    models = twins("muse_spark", transformers.AutoModelForImageTextToText)
    assert any("experts.post_expert_norm" in name for name, _ in models[0].named_parameters())
    assert_same_gradients(*models, labelled(2, 7))
