"""`DistributedDataParallel` keeps a model's split, and gives the gradients of one process that sees all batches."""

import copy
import gc
import weakref
from contextlib import nullcontext
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import sharded
from tests.models.models import FAMILIES, tiny, with_twin
from tests.oracle import assert_gradient_matches, assert_matches, rank, without_fallback, world
from tests.ranks import exhaustive_except, on_cpus, slow_except

CLOSE = {"rtol": 1e-3, "atol": 1e-4}


@cache
def mesh():
    """2 x 2 on four ranks, and otherwise one replica."""
    replicas = 2 if world() == 4 else 1
    return dist.init_device_mesh("cpu", (replicas, world() // replicas), mesh_dim_names=("data", "tensor"))


def replica():
    return mesh().get_local_rank("data")


def split_twin(reference, **options):
    return with_twin(reference, process_group=mesh().get_group("tensor"), **options)


class Branches(nn.Module):
    """Uneven shards, and in `narrow` empty ones. No parameter is whole."""

    def __init__(self):
        super().__init__()
        self.wide, self.narrow, self.spare = (
            nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 4, bias=False)) for width in (7, 1, 3)
        )

    def forward(self, x, branches=("wide", "narrow", "spare")):
        for name in branches:
            x = x + getattr(self, name)(x)
        return x.square().mean()


def branches():
    return split_twin(Branches(), plan={"*.0": "column", "*.2": "row"})


def backward_on_both(wrapped, reference, loss_of, batches):
    with without_fallback():
        loss_of(wrapped, batches[replica()]).backward()
    for batch in batches[: mesh().size(0)]:
        (loss_of(reference, batch) / mesh().size(0)).backward()


def assert_same_gradients(model, reference, **tolerances):
    for pair in zip(model.parameters(), reference.parameters(), strict=True):
        assert_gradient_matches(*pair, **CLOSE | tolerances)


def assert_trains_alike(wrapped, reference, loss_of, draw, accumulates=True):
    """Buckets are rebuilt after the first step. Gradients are dropped, zeroed and accumulated in turn."""
    optimizers = [torch.optim.SGD(each.parameters(), 0.02) for each in (wrapped, reference)]
    for step in range(4):
        if step == 2 and accumulates:
            with wrapped.no_sync():
                backward_on_both(wrapped, reference, loss_of, draw())
        backward_on_both(wrapped, reference, loss_of, draw())
        assert_same_gradients(wrapped, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 2 == 1)


def language_loss(model, ids):
    return model(ids, labels=ids).loss


def tokens():
    return torch.randint(2, 101, (2, 2, 7))


OPTIONS = {
    "default": {},
    "unused": {"find_unused_parameters": True},
    "views": {"gradient_as_bucket_view": True},
    "static": {"static_graph": True},
    "unused, views": {"find_unused_parameters": True, "gradient_as_bucket_view": True},
    "static, views": {"static_graph": True, "gradient_as_bucket_view": True},
}


@on_cpus(4, options=slow_except(list(OPTIONS), "default", "unused, views", "static"))
def test_a_model_with_only_split_parameters(options):
    model, reference = branches()
    wrapped = DistributedDataParallel(model, process_group=mesh().get_group("data"), **OPTIONS[options])
    assert_trains_alike(wrapped, reference, nn.Module.__call__, lambda: torch.randn(2, 5, 4))


@on_cpus(2, 3, 4)
def test_the_default_group_is_that_of_the_replicas():
    for options in {}, {"process_group": dist.group.WORLD}, {"device_mesh": mesh()["data"]}:
        model, reference = branches()
        wrapped = DistributedDataParallel(model, **options)
        assert dist.get_process_group_ranks(wrapped.process_group) == mesh()["data"].mesh.tolist()
        assert_trains_alike(wrapped, reference, nn.Module.__call__, lambda: torch.randn(2, 5, 4))


def language_models(family):
    if family == "experts":  # each replica has 3 tokens for 8 experts
        return split_twin(tiny("mixtral", intermediate_size=8, num_local_experts=8, num_experts_per_tok=1))
    models = split_twin(FAMILIES[family if family in FAMILIES else "llama, 9 heads"]())
    for each in models:
        if family == "frozen":
            each.model.layers[0].requires_grad_(False)
        elif family.endswith("checkpoints"):
            each.train().gradient_checkpointing_enable({"use_reentrant": family.startswith("reentrant")})
    if family == "lora":
        import peft

        config = {"target_modules": "all-linear", "modules_to_save": ["lm_head"], "init_lora_weights": False}
        return [torch.manual_seed(0) and peft.get_peft_model(each, peft.LoraConfig(**config)) for each in models]
    return models


MODELS = ["llama", "phi3", "llama, 2 heads", "experts", "frozen", "lora", "checkpoints", "reentrant checkpoints"]


@pytest.mark.slow
@on_cpus(4, family=MODELS, options=exhaustive_except(["default", "unused, views", "static"], "unused, views"))
def test_language_models(family, options):
    model, reference = language_models(family)
    settings = dict(OPTIONS[options], bucket_cap_mb=0.005)
    if family.startswith("reentrant"):  # torch can't search such a graph
        settings.pop("find_unused_parameters", None)
    draw = (lambda: tokens()[:, :1, :3]) if family == "experts" else tokens
    assert_trains_alike(DistributedDataParallel(model, **settings), reference, language_loss, draw)


@on_cpus(4, views=slow_except([False, True], False))
def test_parameters_that_some_replicas_leave_unused(views):
    model, reference = branches()
    wrapped = DistributedDataParallel(model, find_unused_parameters=True, gradient_as_bucket_view=views)
    turns = [(["wide"], ["wide", "narrow"]), (["spare"], ["narrow"]), (["narrow"], ["wide"]), (["wide"], ["wide"])]
    for step, used in enumerate(turns):
        batches = list(zip(torch.randn(2, 5, 4), used, strict=True))
        with wrapped.no_sync() if step == 1 else nullcontext():
            backward_on_both(wrapped, reference, lambda each, batch: each(*batch), batches)
        if step != 1:
            assert_same_gradients(model, reference)
            model.zero_grad(), reference.zero_grad()


@on_cpus(4)
def test_gradients_are_dropped_between_the_passes_and_the_model_is_moved():
    (model, reference), x = branches(), torch.randn(2, 5, 4)
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    wrapped(x[replica()]).backward()
    loss = wrapped.to("cpu").forward(x[replica()], ["wide", "narrow"][: 1 + replica()])
    model.zero_grad()
    loss.backward()
    ((reference(x[0], ["wide"]) + reference(x[1], ["wide", "narrow"])) / 2).backward()
    assert_same_gradients(model, reference)


@on_cpus(4, options=slow_except(["default", "unused"], "unused"))
def test_buckets_hold_shards_and_leave_during_the_backward_pass(options):
    model, reference = split_twin(FAMILIES["llama, 9 heads"]())
    wrapped, events = DistributedDataParallel(model, bucket_cap_mb=0.002, **OPTIONS[options]), []

    def hook(group, bucket):
        events.append(bucket.buffer().numel())
        return default_hooks.allreduce_hook(group, bucket)

    wrapped.register_comm_hook(wrapped.process_group, hook)
    model.model.layers[0].mlp.down_proj.weight.register_hook(lambda _: events.append(0))
    for _ in range(2):
        events.clear()
        backward_on_both(wrapped, reference, language_loss, tokens())
    assert_same_gradients(model, reference)
    held = [each.local_tensor() if isinstance(each, sharded.ShardedTensor) else each for each in model.parameters()]
    assert sum(events) == sum(each.numel() for each in held)
    assert events.index(0) >= 2, events


@pytest.mark.slow
@on_cpus(4)
def test_copies_of_a_head_get_the_same_bits():
    """A sum over three or more replicas rounds by an element's place in its bucket. The hook stands in for that."""
    model, reference = split_twin(FAMILIES["llama, 9 heads"]())
    wrapped, error = DistributedDataParallel(model), 1 + 1e-6 * mesh().get_local_rank("tensor")

    def hook(group, bucket):
        return default_hooks.allreduce_hook(group, bucket).then(lambda done: done.value().mul_(error))

    wrapped.register_comm_hook(wrapped.process_group, hook)
    backward_on_both(wrapped, reference, language_loss, tokens())
    assert_same_gradients(model, reference)
    for gradient in (each.grad for each in model.parameters() if isinstance(each, sharded.ShardedTensor)):
        assert_matches(gradient, gradient.full_tensor(), rtol=0, atol=0)


@pytest.mark.slow
@on_cpus(4)
def test_replicas_start_with_the_first_ones_parameters_and_buffers():
    torch.manual_seed(replica())
    model = split_twin(FAMILIES["phi3"]())[0]
    model.model.layers[0].requires_grad_(False)
    spec, group = sharded.ChunkShardingSpec(0, [0, 1]), mesh().get_group("tensor")
    model.register_buffer("counts", sharded.full(spec, [3], 1.0 + replica(), process_group=group))
    torch.manual_seed(0)
    reference = FAMILIES["phi3"]()
    with sharded.trace() as traced, without_fallback():
        wrapped = DistributedDataParallel(model)
    assert not traced.events
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_matches(found.detach(), expected.detach(), rtol=0, atol=0)
    model.counts += replica()
    with without_fallback():
        language_loss(wrapped, tokens()[0])
    assert model.counts.tolist() == [1, 1, 1]


@pytest.mark.slow
@on_cpus(4)
def test_lora_over_int8_weights_that_differ_between_replicas():
    import peft
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    models = []
    for seed in replica(), 0:
        torch.manual_seed(seed)
        quantize_(model := split_twin(tiny())[0], Int8WeightOnlyConfig())
        models.append(peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)))
    with without_fallback():
        wrapped = DistributedDataParallel(models[0], find_unused_parameters=True)
    backward_on_both(wrapped, models[1], language_loss, tokens())
    for found, expected in zip(*(each.parameters() for each in models), strict=True):
        assert_gradient_matches(found, expected, **CLOSE)


@pytest.mark.skipif(not hasattr(DistributedDataParallel, "finalize_backward"), reason="this torch lacks the option")
@on_cpus(4)
def test_manual_finalization_is_refused():
    wrapped = DistributedDataParallel(branches()[0])
    wrapped.require_manual_backward_finalization = True
    with pytest.raises(sharded.ShardingError, match="manual finalization is not offered"):
        wrapped(torch.randn(5, 4))


@pytest.mark.slow
@on_cpus(4)
def test_a_replica_that_has_fewer_batches_joins():
    (model, reference), x = branches(), torch.randn(2, 5, 4)
    wrapped = DistributedDataParallel(model)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference)]
    with Join([wrapped]), without_fallback():
        for _ in range(1 + replica()):
            wrapped(x[replica()]).backward()
            optimizers[0].step(), optimizers[0].zero_grad()
    for batches in x, x[1:]:
        (sum(map(reference, batches)) / 2).backward()
        optimizers[1].step(), optimizers[1].zero_grad()
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_matches(found.detach(), expected.detach(), **CLOSE)


@on_cpus(4)
def test_nothing_outlives_its_use():
    model = branches()[0]
    wrapped = DistributedDataParallel(model)
    wrapped(torch.randn(5, 4)).backward()
    gradient = weakref.ref(model.wide[0].weight.grad.local_tensor().untyped_storage())
    model.zero_grad()
    assert gradient() is None
    gc.disable()
    try:
        wrapped = weakref.ref(wrapped._post_forward.__self__)
        assert wrapped() is None
    finally:
        gc.enable()
    if replica() == 0:  # which no longer waits for the other
        model(torch.randn(5, 4)).backward()


@on_cpus(4)
def test_what_cannot_work_is_refused():
    model, reference = branches()
    with pytest.raises(sharded.ShardingError, match="must hold the same parts"):
        DistributedDataParallel(model, process_group=mesh().get_group("tensor"))
    other = copy.deepcopy(reference)
    spec = sharded.ChunkShardingSpec(0, [0, 1], sizes=[3 + replica(), 4 - replica()])
    sharded.shard_parameter(other, "wide.0.weight", spec, process_group=mesh().get_group("tensor"))
    with pytest.raises(sharded.ShardingError, match="split all replicas alike"):
        DistributedDataParallel(other)
    delayed = {"delay_all_reduce_named_params": list(model.named_parameters())[:1]}
    with pytest.raises(sharded.ShardingError, match="delay_all_reduce_named_params is not offered"):
        DistributedDataParallel(model, **delayed, param_to_hook_all_reduce=model.wide[0].bias)


@on_cpus(3)
def test_a_plain_model_is_averaged_over_all_ranks():
    wrapped = DistributedDataParallel(nn.Linear(1, 1))
    wrapped(torch.full([1], float(rank()))).backward()
    assert wrapped.process_group is dist.group.WORLD and "_post_forward" not in vars(wrapped)
    assert_matches(wrapped.module.weight.grad, torch.ones(1, 1))
