"""Optimizers keep their state split, and take the steps that they take in one process."""

import copy
import gc
import io
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import sharded
from sharded.errors import DifferentInputs
from sharded.tensor.state import form_of, local_of
from tests.models.models import FAMILIES
from tests.oracle import assert_exact, assert_matches, communicates, even, rank, whole, without_fallback
from tests.ranks import exhaustive_except, on_cpus, slow_except
from tests.training.test_ddp import Branches, backward_on_both, branches, mesh, split_twin

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
ADAMW = partial(torch.optim.AdamW, lr=0.01)


def step(optimizer, seed):
    """With made-up gradients, which are the same for a model and its twin."""
    generator = torch.Generator().manual_seed(seed)
    for each in (each for group in optimizer.param_groups for each in group["params"]):
        each.grad = torch.zeros_like(each).copy_(torch.randn(each.shape, generator=generator))
    optimizer.step()
    optimizer.zero_grad()


def assert_same_weights(model, reference, **tolerances):
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_matches(found.detach(), expected.detach(), **tolerances)


def assert_state_is_split(optimizer):
    for parameter, state in optimizer.state.items():
        for moment in state["exp_avg"], state["exp_avg_sq"]:
            if isinstance(parameter, sharded.ShardedTensor):
                assert form_of(moment) is form_of(parameter)
                assert local_of(moment).untyped_storage().nbytes() == local_of(parameter).nbytes
            else:
                assert type(moment) is torch.Tensor


def after_a_step(make, family="phi3"):
    """A split model, its plain twin, and the twin's optimizer."""
    reference = FAMILIES[family]()
    step(theirs := make(reference.parameters()), 0)
    return *split_twin(reference), theirs


WAYS = ["load_state_dict", "by name", "full_state_dict", "broadcast_from_rank0"]


@on_cpus(2, 3, 4, way=WAYS, family=exhaustive_except(["phi3", "llama, 2 heads"], "phi3"))
def test_whole_state_is_split_as_it_is_loaded(way, family):
    model, reference, theirs = after_a_step(ADAMW, family)
    ours = ADAMW(model.parameters(), fused=True)
    if way == "load_state_dict":
        state = copy.deepcopy(theirs.state_dict())
        with communicates():
            ours.load_state_dict(state)
    else:
        state = copy.deepcopy(dcp_state.get_optimizer_state_dict(reference, theirs))
        is_sent = way == "broadcast_from_rank0"
        options = dcp_state.StateDictOptions(full_state_dict=way != "by name", broadcast_from_rank0=is_sent)
        if way != "by name":  # torch has moved it to the device by then
            ours.register_load_state_dict_pre_hook(partial(assert_arrives_split, model))
        dcp_state.set_optimizer_state_dict(model, ours, {} if is_sent and rank() else state, options=options)
    given = [weakref.ref(each.untyped_storage()) for values in state["state"].values() for each in values.values()]
    del state
    gc.collect()  # torch flattens the dict with closures that refer to themselves
    assert not any(each() is not None for each in given)
    assert_state_is_split(ours)
    step(ours, 1), step(theirs, 1)
    assert_same_weights(model, reference, **CLOSE)


def assert_arrives_split(model, optimizer, state):
    for name, each in model.named_parameters():
        assert isinstance(state["state"][name]["exp_avg"], sharded.ShardedTensor) == hasattr(each, "local_tensor")


@on_cpus(4)
def test_state_of_a_parameter_on_a_mesh():
    reference, grid = nn.Linear(5, 3), sharded.Mesh((2, 2), ("a", "b"))
    step(theirs := ADAMW(reference.parameters()), 0)
    model = copy.deepcopy(reference)
    sharded.shard_parameter(model, "weight", sharded.MeshShardingSpec(grid, {0: "b", 1: "a"}))
    sharded.shard_parameter(model, "bias", sharded.MeshShardingSpec(grid, {0: "a"}))
    (ours := ADAMW(model.parameters())).load_state_dict(theirs.state_dict())
    assert_state_is_split(ours)
    step(ours, 1), step(theirs, 1)
    assert_same_weights(model, reference, **CLOSE)


@on_cpus(3)
def test_split_state_stays_as_it_is():
    step(optimizer := ADAMW(branches()[0].parameters()), 0)
    before = [local_of(each["exp_avg"]).data_ptr() for each in optimizer.state.values()]
    with communicates():
        optimizer.load_state_dict(optimizer.state_dict())
    assert [local_of(each["exp_avg"]).data_ptr() for each in optimizer.state.values()] == before


@on_cpus(3)
def test_state_of_other_shapes():
    step(theirs := torch.optim.Adafactor((reference := Branches()).parameters()), 0)
    model = split_twin(reference, plan={"*.0": "column", "*.2": "row"})[0]
    (ours := torch.optim.Adafactor(model.parameters())).load_state_dict(theirs.state_dict())
    step(ours, 1), step(theirs, 1)
    assert_same_weights(model, reference, **CLOSE)


@on_cpus(3)
def test_ranks_that_load_different_states_raise():
    model, reference = branches()
    step(theirs := ADAMW(reference.parameters()), rank())
    ADAMW(model.parameters()).load_state_dict(theirs.state_dict())
    with pytest.raises(DifferentInputs, match="the state of a parameter"):
        model(torch.ones(2, 4))


@on_cpus(2, 3)
def test_muon_gathers_each_update_once():
    model, reference = split_twin(FAMILIES["phi3"]())
    ours, theirs = (
        torch.optim.Muon([each for each in one.parameters() if each.ndim == 2], 0.02) for one in (model, reference)
    )
    for seed in range(2):
        with sharded.trace() as traced, without_fallback():
            step(ours, seed)
        step(theirs, seed)
        assert len(traced.events) == len(ours.param_groups[0]["params"])
    assert_same_weights(model, reference)


@on_cpus(3)
def test_muon_in_bf16_changes_its_momentum_as_torch_does():
    """Rows are whole vectors, since torch's bf16 kernels round the rest of a row differently."""
    model = copy.deepcopy(reference := nn.Linear(64, 7, bias=False, dtype=torch.bfloat16))
    sharded.shard_parameter(model, "weight", even(0))
    for each in model, reference:
        optimizer = torch.optim.Muon(each.parameters(), 0.02, nesterov=False)
        step(optimizer, 0), step(optimizer, 1)
    assert_same_weights(model, reference, rtol=0, atol=0)


@on_cpus(2, 3, 4, is_named=slow_except([False, True], False))
def test_zero_gives_the_plain_curve(is_named):
    model, reference = branches()
    wrapped, options = DistributedDataParallel(model), {"process_group": mesh().get_group("data")} if is_named else {}
    ours = ZeroRedundancyOptimizer(model.wide.parameters(), torch.optim.AdamW, lr=0.01, **options)
    ours.add_param_group({"params": nn.ModuleList([model.narrow, model.spare]).parameters()})
    theirs = ADAMW(reference.parameters())
    for _ in range(3):
        backward_on_both(wrapped, reference, nn.Module.__call__, torch.randn(2, 5, 4))
        with communicates():
            ours.step()
        theirs.step(), ours.zero_grad(), theirs.zero_grad()
    assert_same_weights(model, reference, **CLOSE)
    assert_state_is_split(ours.optim)
    dist.all_reduce(count := torch.tensor(len(ours.optim.state)), group=mesh().get_group("data"))
    assert count == len(theirs.state)


@on_cpus(3, 4)
def test_zero_resumes_exactly_from_one_ranks_file():
    model, reference = split_twin(FAMILIES["phi3"]())
    first = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    step(first, 0), step(theirs := ADAMW(reference.parameters()), 0)
    first.consolidate_state_dict(to=2)
    files = [io.BytesIO()]
    if rank() == 2:
        torch.save(first.state_dict(), files[0])
        torch.testing.assert_close(first.state_dict()["state"], theirs.state_dict()["state"], **CLOSE)
    dist.broadcast_object_list(files, 2)
    resumed = copy.deepcopy(model)
    second = ZeroRedundancyOptimizer(resumed.parameters(), torch.optim.AdamW, lr=0.5)
    second.load_state_dict(torch.load(io.BytesIO(files[0].getvalue())))
    assert_state_is_split(second.optim)
    step(first, 1), step(second, 1)
    for found, expected in zip(resumed.parameters(), model.parameters(), strict=True):
        assert_exact(found.detach(), whole(expected.detach()))


@on_cpus(4)
def test_what_zero_cannot_do_is_refused():
    model, reference = branches()
    for name in "parameters_as_bucket_view", "overlap_with_ddp":
        with pytest.raises(sharded.ShardingError, match=f"{name}=True is not offered"):
            ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **{name: True})
    with pytest.raises(sharded.ShardingError, match="must hold the same parts"):
        ZeroRedundancyOptimizer([{"params": list(model.parameters())}], torch.optim.AdamW, mesh().get_group("tensor"))
    plain = ZeroRedundancyOptimizer(reference.parameters(), torch.optim.AdamW)
    assert plain.process_group is dist.group.WORLD
    with pytest.raises(sharded.ShardingError, match="made for whole parameters"):
        plain.add_param_group({"params": model.parameters()})


@on_cpus(3, how=["parallelize", "shard_parameter", "closure"])
def test_an_optimizer_from_before_the_split_raises(how):
    model, x = Branches(), torch.randn(5, 4)
    optimizer = ADAMW(model.parameters())
    model(x).backward()  # an old gradient is no sign of training
    if how == "shard_parameter":
        sharded.shard_parameter(model, "wide.0.weight", even(0))
    else:
        sharded.parallelize(model, {"*.0": "column", "*.2": "row"})
    model(x).backward()
    with pytest.raises(sharded.ShardingError, match=r"wide\.0\.weight was before the model was split"):
        optimizer.step(*[lambda: model(x).backward()] * (how == "closure"))
    ADAMW(model.parameters()).step()


@on_cpus(3)
def test_an_older_optimizer_goes_on_if_it_skips_nothing():
    model, plain, x = Branches(), Branches(), torch.randn(5, 4)
    plain.wide[0].weight = model.wide[0].weight
    model.narrow.requires_grad_(False)
    of_plain = ADAMW(plain.parameters())
    of_the_rest = ADAMW([*model.narrow.parameters(), *model.spare.parameters()])
    sharded.parallelize(model, {"wide.0": "column", "wide.2": "row", "narrow.0": "column", "narrow.2": "row"})
    for each, optimizer, trained in (plain, of_plain, plain.wide[0].weight), (model, of_the_rest, model.spare[0].bias):
        before = trained.detach().clone()
        each(x).backward()
        optimizer.step()
        assert not trained.equal(before)
