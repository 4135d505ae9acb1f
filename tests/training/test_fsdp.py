"""Torch's `fully_shard` over the data axis keeps a model's split. The oracle is the plain model on the joined batch."""

import copy
from functools import cache, partial
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.testing import assert_close

import sharded
from sharded import ShardedTensor, ShardingError
from sharded.comm import group_of
from sharded.comm.agreement.on_device import DeviceNotes
from sharded.layout import Layout, Split
from sharded.layout.grid import Grid
from sharded.models.blocks.local import LocalBlock
from sharded.nn.weights import group_of_model
from sharded.training import fsdp_comm
from sharded.training.fsdp_mesh import TrainingMesh
from tests.models.models import CLOSE, FAMILIES, counting, tiny
from tests.ranks import device, exhaustive_except, on_cpus, on_ranks, pool_of

pytestmark = pytest.mark.filterwarnings("error::sharded.FallbackWarning")
slow = pytest.mark.slow

MODELS = FAMILIES | {
    "experts": partial(tiny, "mixtral", num_local_experts=3, intermediate_size=12),
    "1 expert": partial(tiny, "mixtral", num_local_experts=1, num_experts_per_tok=1, intermediate_size=12),
    "gpt2": partial(FAMILIES["gpt2"], attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0),
    "bert": partial(FAMILIES["bert"], hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0),
    "empty": partial(tiny, num_attention_heads=1, num_key_value_heads=1, intermediate_size=1),
}


@cache
def mesh_of(shape=(2, 2), names=("data", "tensor")):
    return init_device_mesh(device().type, shape, mesh_dim_names=names)


def layers_of(model):
    return [layer for each in model.modules() if isinstance(each, nn.ModuleList) for layer in each]


def split(reference, mesh=None):
    return sharded.parallelize(copy.deepcopy(reference), process_group=(mesh or mesh_of()).get_group("tensor"))


def shard(model, units=layers_of, **options):
    for unit in *units(model), model:
        fully_shard(unit, **{"mesh": mesh_of()["data"]} | options)
    return model


def twins(family="llama", **options):
    reference = MODELS[family]().train()
    return shard(split(reference), **options), reference


def batches(count=2):
    return torch.randint(2, 101, (count, 4, 7))


def own(ids, mesh=None):
    data = (mesh or mesh_of())["data"]
    return ids.chunk(data.size())[data.get_local_rank()]


def loss_of(model, ids):
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def step(model, optimizer, ids):
    (loss := loss_of(model, ids)).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=optimizer.defaults["foreach"])
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach(), norm


def sgd(model, **options):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1, 0.9, **options)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor


def assert_same_weights(model, reference):
    assert_close({name: whole(each) for name, each in model.state_dict().items()}, reference.state_dict(), **CLOSE)


def assert_same_gradients(model, reference, **close):
    found, expected = ({name: whole(p.grad) for name, p in each.named_parameters()} for each in (model, reference))
    assert_close(found, expected, **close or CLOSE)


def assert_trains_alike(model, reference, part=own, optimizers=None, **options):
    ours, theirs = optimizers or (sgd(model, **options), sgd(reference))
    for ids in batches():
        loss, norm = step(model, ours, part(ids))
        dist.all_reduce(loss)
        assert_close((loss / dist.get_world_size(), norm), step(reference, theirs, ids), **CLOSE)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("data_size", [1, 2, 3, 5])
@pytest.mark.parametrize(
    "held", [[[(0, 4)], [(4, 7)]], [[(0, 7)], []], [[(0, 2), (4, 6)], [(2, 4), (6, 7)]], [[(0, 5)], [(2, 7)]]]
)
def test_the_chunks_at_rest_make_up_each_ranks_buffer(held, data_size):
    in_use = Layout(Grid((2,)), (7,), [Split.from_segments((0,), held, 7)])
    grid = Grid((data_size, 2))
    at_rest = TrainingMesh(None, grid, tensor_axis=1, data_axis=0).at_rest(in_use, 0)
    for rank, spans in enumerate(held):
        chunks = [[at for span in at_rest.held(peer, 0) for at in range(*span)] for peer in grid.line(rank, (0,))]
        buffer = torch.tensor([at for span in spans for at in range(*span)])
        assert list(filter(None, chunks)) == [each.tolist() for each in buffer.chunk(data_size) if len(each)]


@on_ranks(4)
def test_a_rank_holds_a_quarter_and_gathers_only_over_the_data_axis():
    reference = tiny(num_key_value_heads=2, tie_word_embeddings=True).train()
    model = shard(split(reference))
    assert group_of_model(model) is group_of_model(model.model.norm) is group_of(mesh_of().get_group("tensor"))
    optimizer = torch.optim.AdamW(model.parameters())
    with sharded.trace() as trace, counting(LocalBlock, "_run_locally") as local_calls:
        loss_of(model, own(ids := batches()[0])).backward()
        optimizer.step()
    assert len(local_calls) == 4
    with sharded.trace() as without_fsdp:
        loss_of(split(reference), own(ids)).backward()
    gathered = [
        sum(each.bytes for each in events if each.kind == "all_gather" and each.op != "fully_shard")
        for events in (trace.events, without_fsdp.events)
    ]
    assert gathered[0] <= gathered[1]
    total, parameters = sum(each.nbytes for each in reference.parameters()), list(model.parameters())
    moments = [optimizer.state[each]["exp_avg"] for each in parameters]
    for tensors in parameters, [each.grad for each in parameters], moments:
        storages = (each.local_tensor().untyped_storage() for each in tensors)
        assert sum({each.data_ptr(): each.nbytes() for each in storages}.values()) <= 0.3 * total
    loss_of(reference, ids).backward()
    assert_same_gradients(model, reference)


@slow
@on_ranks(4, family=exhaustive_except(list(MODELS), "llama", "phi3", "gpt2", "experts", "empty"))
def test_training(family):
    assert_trains_alike(*twins(family), foreach=True)


UNITS = {
    "the model alone": lambda model: [],
    "blocks": lambda model: [each for layer in layers_of(model) for each in (layer.self_attn, layer.mlp)],
    "leaves": lambda model: [each for each in model.modules() if hasattr(each, "weight")],
    "lists": lambda model: [layers_of(model), [model.model.norm, model.lm_head]],
}


@slow
@on_ranks(4, units=exhaustive_except(list(UNITS), "the model alone", "blocks"))
def test_other_units(units):
    with counting(LocalBlock, "_run_locally") as local_calls:
        assert_trains_alike(*twins("qwen3", units=UNITS[units]))
    assert bool(local_calls) == (units != "leaves")


OPTIONS = {
    "kept after forward": {"reshard_after_forward": False},
    "root resharded": {"reshard_after_forward": True},
    "default mesh": {"mesh": None},
    "last dim": {"shard_placement_fn": lambda parameter: Shard(-1)},
    "offloaded": {"offload_policy": fsdp.CPUOffloadPolicy(pin_memory=False)},
}


@slow
@on_ranks(4, option=exhaustive_except(list(OPTIONS), "kept after forward", "default mesh"))
def test_options(option):
    model, reference = twins("phi3", **OPTIONS[option])
    optimizers = sgd(model), sgd(reference)
    with torch.inference_mode():  # which leaves some weights gathered
        model(own(batches()[0]))
    assert_trains_alike(model, reference, optimizers=optimizers)


MESHES = ["tensor data", "data tensor=1", "data=1 tensor", "copies data=1 tensor", "copies data tensor=1"]


@slow
@on_ranks(4, axes=exhaustive_except(MESHES, "data tensor=1", "copies data=1 tensor"))
def test_other_meshes(axes):
    sizes = {name: int(size or 0) for name, _, size in (each.partition("=") for each in axes.split())}
    free = 2 if list(sizes.values()).count(0) == 2 else 4  # the size of an axis that names none
    mesh = mesh_of(tuple(size or free for size in sizes.values()), tuple(sizes))
    data = mesh[tuple(name for name in sizes if name != "tensor")]
    reference = MODELS["phi3"]().train()
    index = data.mesh.flatten().tolist().index(dist.get_rank())
    model = shard(split(reference, mesh), mesh=data)
    assert_trains_alike(model, reference, lambda ids: ids.chunk(data.size())[index])


@slow
@on_cpus(4)
def test_a_data_axis_without_shared_memory():
    with mock.patch.object(fsdp_comm, "_with_shared_memory", return_value=None), sharded.trace() as trace:
        assert_trains_alike(*twins())
    assert "fully_shard" not in {each.op for each in trace.events}


@slow
@on_ranks(4, syncs=[True, False])
def test_accumulation(syncs):
    model, reference = twins("llama, 9 heads")
    for at, ids in enumerate(batches(3)):
        model.set_requires_gradient_sync(syncs or at == 2)
        model.set_reshard_after_backward(syncs or at == 2)
        loss_of(model, own(ids)).backward()
        loss_of(reference, ids).backward()
    assert_same_gradients(model, reference)


@slow
@on_ranks(4, reentrant=[False, True])
def test_activation_checkpointing(reentrant):
    model, reference = twins("llama, 9 heads")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(model, reference)


@slow
@on_ranks(4, family=["llama, 9 heads", "gpt2"])
def test_mixed_precision(family):
    model, reference = twins(family, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    for at, ids in enumerate(batches()):
        model.set_requires_gradient_sync(at == 1)
        loss_of(model, own(ids)).backward()
        loss_of(reference, ids).backward()
    found, expected = (torch.cat([whole(p.grad).flatten() for p in each.parameters()]) for each in (model, reference))
    assert found.dtype == torch.float32
    assert 1e-4 < (found - expected).norm() / expected.norm() < 0.1


@slow
@on_ranks(4, in_backward=[False, True])
def test_copies_stay_equal_whatever_the_rounding(in_backward):
    model, _ = twins("llama, 1 KV head")
    for each in *layers_of(model), model:
        each.set_all_reduce_hook(lambda gradients: gradients.mul_(1 + 1e-6 * dist.get_rank()))
    copied, seen = [each for name, each in model.named_parameters() if "norm" in name or "k_proj" in name], []
    for each in copied if in_backward else ():
        each.register_post_accumulate_grad_hook(lambda parameter: seen.append(parameter.grad.local_tensor().clone()))
    loss_of(model, own(batches()[0])).backward()
    assert len(seen) == in_backward * len(copied)
    gradients = torch.cat([each.flatten() for each in seen or [each.grad.local_tensor() for each in copied]])
    assert torch.equal(*group_of_model(model).stack(gradients, "test"))


@on_cpus(4)
def test_a_note_for_the_gpu_outlasts_a_gathered_parameter():
    model = sharded.parallelize(
        nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 2)),
        {"0": "column", "1": "row"},
        process_group=mesh_of().get_group("tensor"),
    )
    fully_shard(model, mesh=mesh_of()["data"]).unshard()
    late, early = DeviceNotes(), DeviceNotes()
    for notes in late, early:
        notes.add(model[1].bias, reads_all=False)
    expected = early.take_slots(device())[0]
    model[1].bias.data.zero_()
    model.reshard()
    assert torch.equal(late.take_slots(device())[0], expected)


@slow
@on_ranks(4)
def test_eval_and_generate_follow_the_weights():
    reference, prompt = MODELS["llama, 9 heads"](), own(batches()[0])
    model = split(reference)
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False}
    model.generate(prompt, max_new_tokens=8, **options)  # which leaves a recording
    fsdp.register_fsdp_forward_method(shard(model), "generate")
    optimizers = sgd(model), sgd(reference)
    options["max_new_tokens"] = 6 + 2 * mesh_of().get_local_rank("data")  # one replica ends sooner
    for _ in range(2):
        assert torch.equal(model.eval().generate(prompt, **options), reference.eval().generate(prompt, **options))
        with torch.no_grad():
            assert_close(model(prompt).logits, reference(prompt).logits, **CLOSE)
        assert_trains_alike(model.train(), reference.train(), optimizers=optimizers)


@slow
@on_ranks(4, family=exhaustive_except(["llama", "phi3", "gpt2"], "llama"))
def test_loading_and_casting(family):
    model, _ = twins(family)
    for assign in False, True:
        with torch.no_grad():
            model(own(batches()[0]))  # which leaves the root's weights gathered
        reference = MODELS[family]().train()
        model.load_state_dict(copy.deepcopy(reference.state_dict()), assign=assign)
        assert_trains_alike(model, reference)
    model, reference = twins(family)
    assert_trains_alike(model.double(), reference.double())


def resume_and_save(folder, family):
    torch.manual_seed(0)
    with device():
        model, reference = twins(family)
        optimizers = sgd(model), sgd(reference)
        assert_trains_alike(model, reference, optimizers=optimizers)
        model.save_pretrained(folder / "whole")
        assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(folder / "whole").to(device()), reference)
        gathered = get_state_dict(model, optimizers[0], options=StateDictOptions(full_state_dict=True))
        expected = get_state_dict(reference, optimizers[1])
        assert_close((gathered[0], gathered[1]["state"]), (expected[0], expected[1]["state"]), **CLOSE)
        dcp.save(dict(enumerate(get_state_dict(model, optimizers[0]))), checkpoint_id=folder / "parts")

        for broadcasts in False, True:
            resumed, state = twins(family)[0], ({}, {}) if broadcasts and dist.get_rank() else copy.deepcopy(gathered)
            options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcasts)
            set_model_state_dict(resumed, state[0], options=options)
            set_optimizer_state_dict(resumed, optimizer := sgd(resumed), state[1], options=options)
            twin, twins_optimizer = copy.deepcopy((reference, optimizers[1]))
            assert_trains_alike(resumed, twin, own, (optimizer, twins_optimizer))

        other = mesh_of((2, 2), ("tensor", "data"))
        on_other = shard(split(MODELS[family]().train(), other), mesh=other["data"])
        for resumed, part in (on_other, partial(own, mesh=other)), (sharded.parallelize(MODELS[family]()), torch.clone):
            state = dict(enumerate(get_state_dict(resumed, optimizer := sgd(resumed))))
            dcp.load(state, checkpoint_id=folder / "parts")
            set_state_dict(resumed, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
            twin, twins_optimizer = copy.deepcopy((reference, optimizers[1]))
            assert_trains_alike(resumed, twin, part, (optimizer, twins_optimizer))


@slow
@pytest.mark.parametrize("family", exhaustive_except(["llama", "phi3", "gpt2", "experts", "empty"], "phi3"))
def test_saving_and_resuming_on_other_layouts(tmp_path, family):
    pool_of(4).run(resume_and_save, tmp_path, family)


def train_and_save_adapter(folder, has_own_units):
    torch.manual_seed(0)
    with device():
        base = MODELS["phi3"]()
        config = partial(peft.LoraConfig, target_modules="all-linear", r=3, init_lora_weights=False)
        model, reference = (
            peft.get_peft_model(split(base), config()),
            peft.get_peft_model(copy.deepcopy(base), config()),
        )
        model.load_state_dict(reference.state_dict())
        matrices = [each for name, each in model.named_modules() if name.endswith("lora_A.default") and has_own_units]
        assert_trains_alike(shard(model, lambda model: matrices + layers_of(model)).train(), reference.train())
        model.save_pretrained(folder)
        assert_same_weights(peft.PeftModel.from_pretrained(base, folder), reference)
        assert_same_weights(model.merge_and_unload(), reference.merge_and_unload())


@slow
@pytest.mark.parametrize("has_own_units", [False, True])
def test_adapters(tmp_path, has_own_units):
    pool_of(4).run(train_and_save_adapter, tmp_path, has_own_units)


def save_partly_sharded(folder):
    torch.manual_seed(0)
    model = split(reference := tiny())
    fully_shard(model.model.layers[0], mesh=mesh_of()["data"])
    model.save_pretrained(folder)
    assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(folder), reference)


@slow
def test_saving_a_model_with_one_sharded_layer(tmp_path):
    pool_of(4, "cpu").run(save_partly_sharded, tmp_path)


@on_ranks(4)
def test_a_refusal_changes_nothing():
    reference, mesh = MODELS["llama"]().train(), mesh_of()
    model = split(reference)
    before = set(vars(model)), list(map(id, model.parameters()))
    for options, message in [
        ({"mesh": mesh}, "one rank of each such group"),
        ({"mesh": mesh["tensor"]}, "one rank of each such group"),
        ({"mesh": mesh["data"], "reshard_after_forward": 3}, "True or False"),
        ({"mesh": mesh["data"], "shard_placement_fn": lambda _: Shard(2)}, "shard_placement_fn"),
    ]:
        with pytest.raises(ShardingError, match=message):
            fully_shard(model, **options)
    with pytest.raises(ShardingError, match=r"use torch\.distributed\.fsdp\.fully_shard"):
        fsdp.FullyShardedDataParallel(model, process_group=mesh.get_group("data"))
    assert (set(vars(model)), list(map(id, model.parameters()))) == before
    assert_same_weights(shard(model), reference)


@slow
@on_ranks(4)
def test_more_refusals():
    data = mesh_of()["data"]
    with pytest.raises(ShardingError, match="leaves none for a data axis"):
        fully_shard(sharded.parallelize(tiny()))
    model = split(MODELS["llama"]())
    fully_shard(model.model, mesh=data)
    with pytest.raises(ShardingError, match=r"lm_head\.weight is tied"):
        fully_shard(model, mesh=data)
    with pytest.raises(ShardingError, match="call it before fully_shard"):
        model.resize_token_embeddings(110)
    with pytest.raises(ShardingError, match="inner modules first"):
        fully_shard(model.model.layers[0], mesh=data)
    with pytest.raises(ShardingError, match="sharded as a plain module"):
        fully_shard(nn.Sequential(split(tiny()), fully_shard(nn.Linear(2, 2), mesh=data)), mesh=data)


@slow
@on_ranks(4)
def test_a_weight_that_was_replaced_is_not_silently_put_back():
    model, _ = twins("qwen2")
    loss_of(model, ids := own(batches()[0])).backward()
    model.model.norm.weight = nn.Parameter(torch.ones(24))
    with pytest.raises(ShardingError, match="has been replaced"):
        model(ids)


@slow
@on_ranks(4)
def test_int8_weights_are_refused():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model := split(tiny()), Int8WeightOnlyConfig())
    with pytest.raises(ShardingError, match="is quantised"):
        fully_shard(model, mesh=mesh_of()["data"])
    with pytest.raises(ShardingError, match="call it before fully_shard"):
        quantize_(twins()[0], Int8WeightOnlyConfig())


@on_ranks(4)
def test_a_plain_model_gets_torchs_own_sharding():
    layer = fully_shard(nn.Linear(2, 4), mesh=mesh_of()["data"])
    for _ in range(2):
        layer(torch.ones(2)).sum().backward()
    assert type(layer.weight) is DTensor
    assert torch.equal(layer.weight.grad.full_tensor(), torch.full((4, 2), 2.0))
