"""Whole tensors that are loaded into a split model leave it split, and one model. The oracle is the plain model."""

import copy
import pickle
import weakref
from contextlib import contextmanager

import peft
import pytest
import torch
import torch.distributed as dist
from peft import set_peft_model_state_dict
from peft.utils.hotswap import hotswap_adapter
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from sharded import CollectiveError, ShardedTensor, parallelize, saving_shards, shard_parameter
from sharded.nn.load_notes import compare_loads, fingerprint, note
from sharded.tensor.state import form_of
from tests.models.models import CLOSE, FAMILIES, tiny, with_twin
from tests.models.test_adapters import adapted, lora, shared_folder
from tests.oracle import assert_exact, assert_matches, communicates, even, rank, refused, shard, without_fallback, world
from tests.ranks import PURE_TORCH, device, on_ranks

KINDS = {
    "tied": FAMILIES["llama"],
    "repeated heads": FAMILIES["llama, 1 KV head"],
    "fused": FAMILIES["phi3"],
    "transposed": FAMILIES["gpt2"],
    "experts": lambda: tiny("mixtral", num_local_experts=4, intermediate_size=40, num_hidden_layers=1),
    "lora": lambda: adapted(tiny(num_hidden_layers=1), lora(modules_to_save=["lm_head"])),
}


def logits(model):
    return model(input_ids=torch.tensor([[3, 100, 50]])).logits


def forms(model):
    """Tied parameters are listed once."""
    return {name: form_of(each) for name, each in model.named_parameters() if isinstance(each, ShardedTensor)}


def assert_same_model(model, reference):
    for name, expected in reference.named_parameters(remove_duplicate=False):
        found = model.get_parameter(name)
        assert found.requires_grad == expected.requires_grad
        assert_exact(found.detach(), expected.detach())
    # No shard keeps a whole tensor alive.
    shards = [each.local_tensor() for each in model.parameters() if isinstance(each, ShardedTensor)]
    buffers = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in shards}
    assert sum(buffers.values()) == sum(each.nbytes for each in shards)
    assert_matches(logits(model), logits(reference), **CLOSE)


def split_model(kind, meta, reference):
    model = KINDS[kind]()
    if meta:
        model.to("meta").tie_weights()  # the move unties them
    parallelize(model)
    for name, buffer in reference.named_buffers():  # those that no state dict has
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer)
    return model


@on_ranks(3, kind=list(KINDS), meta=[False, True])
def test_assigned_tensors_are_split(kind, meta):
    reference = KINDS[kind]().double() if kind != "experts" else KINDS[kind]()
    model = split_model(kind, meta, reference)
    before, state = forms(model), copy.deepcopy(reference.state_dict())
    with communicates():
        model.load_state_dict(state, assign=True)
    assert forms(model) == before and not any(isinstance(each, ShardedTensor) for each in state.values())
    storages = [weakref.ref(state[name].untyped_storage()) for name in before]
    del state
    assert not any(each() for each in storages)
    assert_same_model(model, reference)


@on_ranks(3)
def test_float_weights_may_be_assigned_in_place_of_int8_ones():
    model, reference = parallelize(tiny()), tiny()
    before = forms(model)
    quantize_(model, Int8WeightOnlyConfig())
    model.load_state_dict(reference.state_dict(), assign=True)
    assert forms(model) == before
    assert_same_model(model.requires_grad_(), reference)


@on_ranks(3, meta=[False, True], broadcast=[False, True])
def test_torchs_full_state_dict(meta, broadcast):
    reference = KINDS["tied"]()
    model = split_model("tied", meta, reference)
    before, state = forms(model), {} if broadcast and rank() else reference.state_dict()
    set_model_state_dict(model, state, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast))
    assert forms(model) == before
    assert_same_model(model, reference)


@on_ranks(3)
def test_a_holder_a_submodule_a_copy_and_an_untied_head():
    reference, model = KINDS["tied"](), copy.deepcopy(parallelize(KINDS["tied"]()))
    before = forms(model)
    nn.Sequential(model).load_state_dict(nn.Sequential(reference).state_dict(), assign=True)
    for name in "model.layers.0.mlp", "model.layers.1.self_attn.k_proj":
        state = {key: 2 * value for key, value in reference.get_submodule(name).state_dict().items()}
        for each in model, reference:
            each.get_submodule(name).load_state_dict(state, assign=True)
    assert forms(model) == before
    assert_same_model(model, reference)
    state = reference.state_dict() | {"lm_head.weight": torch.randn(101, 24)}
    for each in model, reference:
        each.load_state_dict(state, assign=True)
    assert forms(model).keys() - before.keys() == {"lm_head.weight"}
    assert_same_model(model, reference)
    for each in model, reference:
        each.tie_weights()
    assert forms(model) == before
    assert_same_model(model, reference)
    with refused(RuntimeError, "size mismatch for weight"):
        model.lm_head.load_state_dict({"weight": torch.ones(3, 3)}, assign=True)


@on_ranks(3)
def test_shards_in_a_stock_module():
    reference, layer = nn.Linear(4, 7), nn.Linear(4, 7)
    for each in reference, layer:
        each.register_buffer("table", torch.randn(5))
    shard_parameter(layer, "weight", even(1))
    layer.bias, layer.table = nn.Parameter(shard(layer.bias.detach(), 0)), shard(layer.table, 0)
    with saving_shards():
        before, layer = forms(layer), pickle.loads(pickle.dumps(layer))
    with torch.inference_mode():
        layer.load_state_dict(reference.state_dict(keep_vars=True), assign=True)
    assert forms(layer) == before and type(layer.table) is ShardedTensor and not list(layer.parameters())[2:]
    for name, value in reference.state_dict().items():
        assert_exact(layer.state_dict()[name], value)


@contextmanager
def swapping():
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@on_ranks(3, assign=[False, True])
def test_torch_set_to_swap_tensors(assign):
    for kind in "tied", "fused":
        model, reference = parallelize(KINDS[kind]()), KINDS[kind]()
        before, parameters = forms(model), list(map(id, model.parameters()))
        with swapping(), without_fallback(), communicates():
            for _ in range(2):
                model.load_state_dict(reference.state_dict(), assign=assign)
            model.double()
        assert forms(model) == before and list(map(id, model.parameters())) == parameters
        assert_same_model(model, reference.double())


@on_ranks(3)
def test_other_ways_to_change_weights():
    reference = KINDS["tied"]()
    model = split_model("tied", True, reference)
    before = forms(model)
    model.to_empty(device=device()).load_state_dict(reference.state_dict())
    model.model.rotary_emb = reference.model.rotary_emb
    assert forms(model) == before
    new = torch.randn(37, 24)
    assert model.resize_token_embeddings(101) is model.model.embed_tokens
    for each in model, reference:
        each.model.layers[0].mlp.up_proj.weight = nn.Parameter(new)
    assert_same_model(model, reference)


@on_ranks(3)
def test_a_whole_embedding_is_resized_with_rank_0s_rows():
    model, reference = with_twin(tiny(), plan={"up_proj": "column", "lm_head": "column"})
    for each, seed in (model, rank()), (reference, 0):
        torch.manual_seed(seed)
        each.resize_token_embeddings(104, mean_resizing=False)
    assert_same_model(model, reference)


@on_ranks(3, PURE_TORCH, assign=[False, True])
def test_ranks_that_load_different_state_dicts(assign):
    model, reference = parallelize(tiny()), tiny()
    up, norm = "model.layers.1.mlp.up_proj.weight", "model.norm.weight"
    for name, fault in [(up, "missing"), (norm, "missing"), (up, "shape"), (up, "element"), (norm, "element")]:
        state = tiny().state_dict()
        if rank() == 1 and fault == "element":
            state[name].view(-1)[-1] += 1
        elif rank() == 1:
            del state[name]
        if rank() == 1 and fault == "shape":
            with pytest.raises(RuntimeError, match="size mismatch"):
                model.load_state_dict(state | {name: torch.ones(1)}, assign=assign)
        else:
            model.load_state_dict(state, strict=False, assign=assign)
        for use in logits, lambda model: model.model(torch.tensor([[1]])), lambda model: model.save_pretrained(None):
            with refused(ValueError, "ranks 0 and 1 have loaded different values for .*" + name[6:]):
                use(model)
    model.load_state_dict(reference.state_dict(), assign=assign)
    assert_same_model(model, reference)


@on_ranks(2)
def test_what_may_differ_between_ranks_that_load():
    model, reference = parallelize(tiny()), tiny()
    model.register_buffer("requests", torch.tensor(rank()))
    model.register_buffer("sparse", torch.sparse_coo_tensor([[0], [0]], [1.0], (10**7, 10**7), check_invariants=True))
    state = {name: each.double() if rank() else each for name, each in reference.state_dict().items()}
    model.load_state_dict(state, strict=False)
    torch.testing.assert_close(logits(model), logits(reference), **CLOSE)


@on_ranks(2)
def test_a_load_in_place_mends_different_loads():
    model, reference = parallelize(tiny()), tiny()
    model.load_state_dict({name: each + rank() for name, each in reference.state_dict().items()})
    state = model.state_dict()
    for name, each in reference.state_dict().items():  # as `dcp.load` does
        state[name].copy_(each)
    model.load_state_dict(state)
    assert_same_model(model, reference)


@on_ranks(3)
def test_loading_waits_for_no_other_rank():
    model, reference = parallelize(tiny()), tiny()
    for turn in range(world()):
        if turn == rank():
            model.load_state_dict(reference.state_dict())
        dist.barrier()
    assert_same_model(model, reference)
    state = {"model.norm.weight": torch.randn(24)}
    reference.load_state_dict(state, strict=False)
    if rank() == 0:
        model.load_state_dict(state, strict=False)
    dist.broadcast(model.model.norm.weight.detach(), 0)
    assert_same_model(model, reference)


@on_ranks(3)
def test_adapters_that_are_set_or_swapped_differently():
    base, config = tiny(num_hidden_layers=1), lora(["q_proj", "o_proj"])
    plain, model = adapted(copy.deepcopy(base), config), adapted(parallelize(base), config)
    state = {name: 2 * each for name, each in peft.get_peft_model_state_dict(plain).items()}
    set_peft_model_state_dict(model, {name: each + rank() for name, each in state.items()})
    for use in logits, lambda model: model.merge_and_unload():
        with refused(ValueError, "different values for .*lora_A"):
            use(model)
    for each in model, plain:
        set_peft_model_state_dict(each, state)
    assert_same_model(model, plain)
    with shared_folder() as shared:
        for alpha in 4 + rank(), 9:
            plain.peft_config["default"].lora_alpha = alpha
            plain.save_pretrained(folder := shared / str(rank()), save_embedding_layers=False)
            for each in model, plain:
                hotswap_adapter(each, str(folder), "default")
            if alpha != 9:
                with refused(ValueError, "different values for .*scaling"):
                    logits(model)
    assert_same_model(model, plain)


@on_ranks(3)
def test_adapters_that_are_set_whole_or_swapped_by_transformers():
    base, config = tiny(num_hidden_layers=1), lora(modules_to_save=["lm_head"])
    plain, model = adapted(copy.deepcopy(base), config), adapted(parallelize(copy.deepcopy(base)), config)
    before = forms(model)
    for assigns in False, True:
        state = {name: 1.1 * each for name, each in peft.get_peft_model_state_dict(plain).items()}
        for each in model, plain:
            set_peft_model_state_dict(each, copy.deepcopy(state), low_cpu_mem_usage=assigns)
        assert forms(model) == before
        assert_same_model(model, plain)
    model, plain = with_twin(base)
    with shared_folder() as shared:
        for name in ("old", "new") if rank() == 0 else ():
            peft.get_peft_model(copy.deepcopy(base), lora(["q_proj", "o_proj"])).save_pretrained(shared / name)
        dist.barrier()
        for each in model, plain:
            each.load_adapter(str(shared / "old"), "default")
            each.load_adapter(str(shared / "new"), "default", hotswap=True)
        with pytest.raises(ValueError, match="adapter differs between ranks"):
            model.load_adapter(str(shared / ("new" if rank() else "old")), "default", hotswap=True)
    assert_same_model(model, plain)


def test_a_fingerprint_sees_every_element_but_not_the_strides():
    for dtype in torch.bfloat16, torch.float32, torch.float64:
        values = torch.randn(8 * 127 + 1, dtype=dtype)[1:].view(8, 127)
        assert fingerprint(values) == fingerprint(values.T.contiguous().T)
        others = [values, -values, values.flip(0), values[:0], values[0, 0], values.index_fill(1, torch.tensor(5), 0)]
        assert len(set(map(fingerprint, others))) == len(others)


@on_ranks(3, PURE_TORCH, cpu_offload=[False, True])
def test_torch_gathers_a_full_state_dict(cpu_offload):
    for kind in "fused", "tied":
        model, reference = with_twin(KINDS[kind]())
        with without_fallback():
            state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=cpu_offload))
        expected = (reference.cpu() if cpu_offload else reference).state_dict()
        assert all(type(each) is torch.Tensor for each in state.values())
        torch.testing.assert_close(state, {} if cpu_offload and rank() else expected, rtol=0, atol=0)
    with communicates():
        assert type(get_model_state_dict(model)["lm_head.weight"]) is ShardedTensor
        empty = get_model_state_dict(model.to("meta"), options=StateDictOptions(full_state_dict=True))
    assert type(empty["lm_head.weight"]) is torch.Tensor and empty["lm_head.weight"].shape == (101, 24)


@on_ranks(3)
def test_a_load_on_rank_0_alone():
    model, reference = parallelize(tiny(num_hidden_layers=1)), tiny(num_hidden_layers=1)
    if rank() == 0:
        model.load_state_dict(reference.state_dict())
    with pytest.raises(CollectiveError, match="every rank has loaded the same state dict"):
        logits(model)
    model.load_state_dict(reference.state_dict())
    assert_same_model(model, reference)


class Rescaling(nn.Module):
    def forward(self, x):
        self.register_buffer("scale", x.sum(), persistent=False)  # as dynamic rotary embeddings do
        return x * self.scale


def test_the_hooks_compile_to_nothing():
    model, x, graphs = Rescaling(), torch.randn(3), []
    model.register_forward_pre_hook(compare_loads)
    model(x)
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(2):
        assert_exact(compiled(x), x * x.sum())
        note(model, "scale")
    assert len(graphs) == 1
