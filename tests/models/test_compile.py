"""`torch.compile` and `torch.export` of parallel models give eager mode's results, with its collectives."""

import copy
import io
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch._inductor.utils import run_and_get_code

import sharded
from sharded.models.generation import compiled_decoding
from tests.models.models import CLOSE, FAMILIES, IS_TRANSFORMERS_5_0, NINE_HEADS, padded_batch, tiny, twins, with_twin
from tests.oracle import rank, refused, world
from tests.ranks import PURE_TORCH, exhaustive_except, on_cpus, on_gpus, on_ranks

# In transformers 5.0, Qwen2 adds its shared expert in place, where eager mode and a graph reduce at different points.
WITH_EXPERTS = "qwen3_moe" if IS_TRANSFORMERS_5_0 else "qwen2_moe"


class Recorder:
    """A back end that keeps the graphs which it gets, and runs them as they are."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = []

    def __call__(self, graph, inputs, **options):
        self.graphs.append(graph)
        return graph

    def __deepcopy__(self, memo):
        return self  # transformers copies its settings

    def ops(self):
        names = (str(node.target) for graph in self.graphs for node in graph.graph.nodes)
        return Counter(name.split(".")[1].removesuffix("_no_grad") for name in names if name.startswith("sharded."))


def logits_and_collectives(model, batch):
    with sharded.trace() as traced:
        logits = model(**batch).logits
    return logits, [(event.kind, event.bytes) for event in traced.events]


@torch.no_grad()
def assert_one_graph_as_eager(model, reference):
    """Tokens are split from 16 on, and on 3 ranks 16 leave the last one short."""
    backend = Recorder()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for tokens in 7, 16, 5, 33:
        batch = padded_batch(2, tokens)
        for each in batch.values():
            torch._dynamo.maybe_mark_dynamic(each, 1)
        logits, collectives = logits_and_collectives(compiled, batch)
        torch.testing.assert_close(logits, reference(**batch).logits, **CLOSE)
        assert collectives == logits_and_collectives(model, batch)[1]
    assert len(backend.graphs) == 1
    return backend.ops()


def compilable_twins(model_type):
    models = twins(model_type)
    for each in models if IS_TRANSFORMERS_5_0 and model_type in ("gpt_oss", WITH_EXPERTS) else ():
        each.set_experts_implementation("batched_mm")  # its default compiles only in bf16
    return models


def one_layer(family="llama", **options):
    return with_twin(tiny(family, num_hidden_layers=1, **options))


@on_ranks(1, 3, PURE_TORCH)
def test_one_graph_serves_all_lengths_and_each_norm_is_one_step():
    ops = assert_one_graph_as_eager(*with_twin(tiny(attention_bias=True, tie_word_embeddings=True, **NINE_HEADS)))
    assert ops["_linear"] == 2 * 7 + 1
    if world() > 1:
        assert (ops["_sum_and_norm"], ops["_layer_sum"], ops["_padded_scatter"]) == (5, 0, 0)


@pytest.mark.slow
@pytest.mark.exhaustive
@on_ranks(2, family=["llama, 9 heads", "gemma2", "gpt2", WITH_EXPERTS, "gpt_neox"])
def test_other_families(family):
    assert_one_graph_as_eager(*with_twin(FAMILIES[family]()) if family in FAMILIES else compilable_twins(family))


@pytest.mark.slow
@on_ranks(2)
@torch.no_grad()
def test_attention_with_a_parameter_for_each_head():
    (model, reference), batch = compilable_twins("gpt_oss"), padded_batch(2, 19)
    compiled = torch.compile(model, fullgraph=True, backend=Recorder())
    torch.testing.assert_close(compiled(**batch).logits, reference(**batch).logits, **CLOSE)


@pytest.mark.slow
@on_ranks(2)
def test_experts_compile_as_one_graph():
    model, reference = with_twin(tiny("mixtral", num_hidden_layers=1, num_local_experts=5, intermediate_size=40))
    for each in model, reference:
        each.set_experts_implementation("batched_mm")  # which a CPU compiles in fp32
    assert_one_graph_as_eager(model, reference)


def with_lora():
    return [add_lora(each, ["q_proj", "v_proj", "up_proj"]) for each in one_layer()]


def with_hooks():
    models = one_layer()
    for layer in (each.model.layers[0] for each in models):
        for module in layer.self_attn.q_proj, layer.mlp.act_fn:
            module.register_forward_hook(lambda module, args, output: output * 2)
    return models


NOT_LOCAL = {
    "cross-attention": lambda: twins("bart", transformers.AutoModelForSeq2SeqLM),
    "a norm across heads": lambda: twins("bitnet"),
    "LoRA": with_lora,
    "hooks": with_hooks,
}


@pytest.mark.slow
@on_cpus(2, block=exhaustive_except(NOT_LOCAL, "a norm across heads", "LoRA"))
@torch.no_grad()
def test_blocks_that_pass_sharded_tensors_stay_split(block):
    model, reference = NOT_LOCAL[block]()
    compiled = torch.compile(model, fullgraph=True, backend=Recorder())
    for tokens in 7, 19:
        batch = {"input_ids": torch.randint(3, 20, (2, tokens)), "use_cache": False}
        logits, collectives = logits_and_collectives(compiled, batch)
        torch.testing.assert_close(logits, reference(**batch).logits, **CLOSE)
        assert Counter(collectives) == Counter(logits_and_collectives(model, batch)[1])


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.long
@on_ranks(4)
def test_ranks_without_heads_or_features():
    assert_one_graph_as_eager(*one_layer(num_attention_heads=2, num_key_value_heads=1, intermediate_size=3))


@pytest.mark.slow
@on_ranks(3)
def test_generate_compiles_one_static_step_for_prompts_of_any_length():
    (model, reference), backend = one_layer(**NINE_HEADS), Recorder()
    options = {"max_new_tokens": 4, "do_sample": False}
    compiling = compiled_decoding(backend=backend, mode=None, fullgraph=True)
    model.generate(**padded_batch(2, 7), **options, **compiling, disable_compile=True)
    assert not backend.graphs
    for tokens in 7, 5, 40:
        batch = padded_batch(2, tokens)
        assert torch.equal(model.generate(**batch, **options, **compiling), reference.generate(**batch, **options))
    (step,) = backend.graphs

    # What a CUDA graph needs: weights and caches stay where they are, and nothing is read from or sent by the host.
    tensors = [node for node in step.graph.find_nodes(op="placeholder") if "tensor_dict" in node.meta]
    moving = [node.name for node in tensors if "_dynamo_static_input_type" not in node.meta["tensor_dict"]]
    assert len(tensors) > 12 and all(name.endswith(("_ids_", "_mask_", "_position_")) for name in moving), moving
    targets = {getattr(node.target, "__name__", node.target) for node in step.graph.nodes}
    assert targets.isdisjoint({"item", "tolist", "nonzero", "cpu", "tensor", "as_tensor"})
    assert not step.graph.find_nodes(op="get_attr")


@pytest.mark.slow
@on_ranks(2)
def test_an_encoder_decoder_that_reads_a_weights_dtype_compiles_one_step():
    (model, reference), backend = twins("t5", transformers.AutoModelForSeq2SeqLM), Recorder()
    options, compiling = {"max_new_tokens": 4}, compiled_decoding(backend=backend, mode=None, fullgraph=True)
    for tokens in 7, 20:
        ids = torch.randint(3, 20, (2, tokens))
        assert torch.equal(model.generate(ids, **options, **compiling), reference.generate(ids, **options))
    assert len(backend.graphs) == 1


@pytest.mark.slow
@on_cpus(2)
@torch.no_grad()
def test_a_model_that_may_draw_can_compute_with_numpy():
    (model, reference), ids = twins("pegasus_x", transformers.AutoModelForSeq2SeqLM), torch.randint(3, 20, (2, 7))
    compiled = torch.compile(model, fullgraph=True, backend=Recorder())
    found, expected = (each(ids, decoder_input_ids=ids, use_cache=False).logits for each in (compiled, reference))
    torch.testing.assert_close(found, expected, **CLOSE)


@on_cpus(2)
def test_a_graph_may_ask_for_the_models_dtype():
    model, _ = one_layer()
    compiled = torch.compile(lambda x: x.to(model.dtype), fullgraph=True, backend=Recorder())
    assert compiled(torch.ones(2, dtype=torch.int64)).dtype is torch.float32


@pytest.mark.slow
@on_cpus(2)
def test_inductor_keeps_the_fused_steps_and_their_order():
    torch.compiler.reset()
    model, reference = one_layer(**NINE_HEADS)
    batch, options = padded_batch(2, 7), {"max_new_tokens": 4, "do_sample": False}
    tokens, (code,) = run_and_get_code(model.generate, **batch, **options, **compiled_decoding(fullgraph=True))
    assert torch.equal(tokens, reference.generate(**batch, **options))
    assert code.count("= torch.ops.sharded._sum_and_norm") == 3 and "sharded._check_inputs" in code


@on_gpus(1, 2)
def test_a_cuda_graph_replays_the_decode_step():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    model, reference = with_twin(tiny(**NINE_HEADS))
    options = {"max_new_tokens": 8, "do_sample": False}
    for tokens in 7, 19:
        batch = padded_batch(2, tokens)
        found = model.generate(**batch, **options, cache_implementation="static")
        assert torch.equal(found, reference.generate(**batch, **options))
    counters = torch._dynamo.utils.counters
    assert counters["stats"]["unique_graphs"] == 1 and not counters["inductor"]["cudagraph_skips"]


@pytest.mark.slow
@on_ranks(3, strict=[False, True])
def test_export_with_a_dynamic_length(strict):
    model, reference = one_layer("gemma2", attention="eager", **NINE_HEADS)
    names, tokens = [name for name, _ in model.named_parameters()], {1: torch.export.Dim("tokens", min=2, max=60)}
    shapes = {"input_ids": tokens, "attention_mask": tokens, "use_cache": None}
    inputs = padded_batch(2, 7) | {"use_cache": False}
    program = torch.export.export(model, (), inputs, dynamic_shapes=shapes, strict=strict)
    assert [name for name, _ in model.named_parameters()] == names
    torch.export.save(program, file := io.BytesIO())
    for module in program.module(), torch.export.load(file).module():
        for length in 5, 19:
            batch = padded_batch(2, length)
            torch.testing.assert_close(module(**batch, use_cache=False).logits, reference(**batch).logits, **CLOSE)


@pytest.mark.slow
@on_cpus(2, strict=[False, True])
def test_an_exported_program_runs_only_on_its_own_rank(strict):
    reference, x = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 4)), torch.randn(3, 4)
    model = sharded.parallelize(copy.deepcopy(reference), {"0": "column", "2": "row"})
    torch.export.save(torch.export.export(model, (x,), strict=strict), file := io.BytesIO())
    dist.all_gather_object(files := [None, None], file)
    with refused(sharded.ShardingError, "rank 1 of 2 runs a program that rank 0 of 2 exported"):
        torch.export.load(files[0]).module()(x)
    torch.testing.assert_close(torch.export.load(file).module()(x), reference(x))


@pytest.mark.slow
@on_cpus(2, change=["add_lora", "quantize", "mix_heads"], strict=exhaustive_except([False, True], False))
def test_export_of_a_model_that_was_changed_after_the_split(change, strict):
    model, reference = map(CHANGES[change], one_layer())
    batch = padded_batch(2, 19) | {"use_cache": False}
    program = torch.export.export(model, (), batch, strict=strict)
    for each in program.module(), model:
        torch.testing.assert_close(each(**batch).logits, reference(**batch).logits, **CLOSE)


@on_cpus(2)
def test_export_refuses_ops_on_sharded_tensors():
    layer = nn.Linear(4, 6)
    sharded.shard_parameter(layer, "weight", sharded.ChunkShardingSpec(0, [0, 1]))
    with refused(sharded.ShardingError, "can't be exported"):
        torch.export.export(nn.Sequential(layer, nn.Softmax(-1)), (torch.ones(3, 4),))
    with refused(sharded.ShardingError, "input can't be exported"):
        torch.export.export(nn.ReLU(), (layer.weight.detach(),))


def add_lora(model, targets=("q_proj", "o_proj", "down_proj")):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(target_modules=list(targets), init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def quantize(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    return model


def mix_heads(model):
    model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda layer, args, out: out - out.mean(-1, True))
    return model


def vmap_in_hook(model):
    model.model.norm.register_forward_hook(lambda norm, args, out: torch.vmap(torch.sin)(out))
    return model


def break_graph(model):
    for module in model.model.layers[0].mlp.act_fn, model.model.layers[0].self_attn:
        module.register_forward_hook(lambda *args: torch._dynamo.graph_break())
    return model


CHANGES = {each.__name__: each for each in (add_lora, quantize, mix_heads, vmap_in_hook, break_graph)}


@pytest.mark.slow
@on_cpus(2, change=exhaustive_except(CHANGES, "quantize", "mix_heads", "break_graph"))
@torch.no_grad()
def test_a_model_that_was_changed_after_the_split(change):
    model, reference = map(CHANGES[change], one_layer(**NINE_HEADS))
    compiled, batch = torch.compile(model, fullgraph=change != "break_graph", backend=Recorder()), padded_batch(2, 19)
    torch.testing.assert_close(compiled(**batch).logits, reference(**batch).logits, **CLOSE)


@pytest.mark.slow
@on_cpus(2)
@torch.no_grad()
def test_a_graph_follows_its_weights_and_checks_its_inputs():
    model, reference = one_layer(intermediate_size=36)
    compiled, batch = torch.compile(model, backend=Recorder()), padded_batch(2, 7)
    compiled(**batch)
    with refused(ValueError, "input_ids differs between ranks"):
        compiled(**batch | {"input_ids": batch["input_ids"] - rank()})
    for each in model, reference:
        each.model.layers[0].mlp.up_proj.weight.mul_(2)
    torch.testing.assert_close(compiled(**batch).logits, reference(**batch).logits, **CLOSE)
    # The shards keep their shapes, so only a guard on the layout can notice.
    model.model.layers[0].mlp.up_proj.weight.reshard(sharded.ChunkShardingSpec(0, [1, 0]))
    torch.testing.assert_close(compiled(**batch).logits, reference(**batch).logits, **CLOSE)


@pytest.mark.slow
@on_cpus(2)
@torch.no_grad()
def test_unflatten_stays_in_the_graph():
    (model, reference), batch = one_layer(), padded_batch(2, 7)
    model.lm_head.register_forward_pre_hook(lambda _, args: args[0].unflatten(-1, (2, -1)).flatten(-2))
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(**batch).logits, reference(**batch).logits, **CLOSE)


@pytest.mark.slow
@on_cpus(2)
@torch.no_grad()
def test_a_graph_checks_float_inputs_and_loads():
    original, reference = one_layer()
    model, backend, embeddings = copy.deepcopy(original), Recorder(), torch.randn(1, 3, reference.config.hidden_size)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    with refused(ValueError, "inputs_embeds differs between ranks"):
        compiled(inputs_embeds=embeddings + rank())
    model.load_state_dict({name: each + rank() for name, each in reference.state_dict().items()})
    with refused(ValueError, "have loaded different values"):
        compiled(inputs_embeds=embeddings)
    with refused(ValueError, "have loaded different values"):
        torch.export.export(model, (), {"inputs_embeds": embeddings, "use_cache": False})
    model.load_state_dict(reference.state_dict())
    found, expected = (each(inputs_embeds=embeddings).logits for each in (compiled, reference))
    torch.testing.assert_close(found, expected, **CLOSE)
    assert len(backend.graphs) == 1


@pytest.mark.slow
@on_cpus(2, act=["keeps", "breaks the graph"])
@torch.no_grad()
def test_a_hook_that_leaves_ranks_different_graphs_raises_on_all(act):
    (model, _), kept, own_rank = one_layer(), [], rank()

    def hook(acting_rank, module, args, output):
        if own_rank == acting_rank:
            kept.append(output) if act == "keeps" else torch._dynamo.graph_break()

    for acting_rank, name in enumerate(["gate_proj", "up_proj"] if act == "keeps" else [""]):
        layer = model.model.layers[0]
        (layer.mlp.get_submodule(name) if name else layer).register_forward_hook(partial(hook, acting_rank))
    with refused(ValueError, "the list of collectives .* differs between ranks"):
        torch.compile(model, backend=Recorder())(**padded_batch(2, 19), use_cache=False)


@pytest.mark.slow
@on_cpus(2, how=["compile", "export"])
@torch.no_grad()
def test_a_graph_checks_the_inputs_that_a_pre_hook_gives(how):
    model, inputs = (
        with_twin(tiny(auto_class=transformers.AutoModel, num_hidden_layers=1))[0],
        (torch.ones(1, 3).long(),),
    )
    own_rank = rank()
    model.register_forward_pre_hook(lambda model, args: args[0] + own_rank)
    if how == "compile":
        run = torch.compile(model, fullgraph=True, backend=Recorder())
    else:
        run = torch.export.export(model, inputs, {"use_cache": False}).module()
    with refused(ValueError, "input_ids differs between ranks"):
        run(*inputs, use_cache=False)


@pytest.mark.slow
@on_cpus(2)
def test_a_graph_for_any_length_refuses_a_backward_pass_even_if_only_split_weights_need_gradients():
    torch.compiler.reset()
    model, reference = one_layer()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("k_proj" in name)
    batch, scale = padded_batch(2, 7), torch.ones((), requires_grad=True)
    logits = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")(**batch).logits
    torch.testing.assert_close(logits, reference(**batch).logits, **CLOSE)
    with refused(sharded.ShardingError, "gradients are not offered.*train mode"):
        (logits * scale).sum().backward()


@pytest.mark.slow
@on_cpus(2)
@torch.no_grad()
def test_ranks_with_other_seeds_draw_as_rank_0():
    sizes = {"hidden_size": 12, "intermediate_size": 10, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.ViTMAEConfig(image_size=8, patch_size=2, **sizes)
    (model, reference), image = with_twin(transformers.ViTMAEModel(config).eval()), torch.randn(1, 3, 8, 8)

    def noise(like):
        torch.rand(like.shape, out=(buffer := torch.empty_like(like)))
        return torch.randn_like(like) + torch.empty_like(like).exponential_() + buffer

    for each in model, reference:
        each.embeddings.register_forward_pre_hook(lambda module, args: (args[0] + noise(args[0]), *args[1:]))
    compiled = torch.compile(model, fullgraph=True, backend=Recorder())
    torch.manual_seed(rank())
    found = compiled(image).last_hidden_state
    torch.manual_seed(0)
    torch.testing.assert_close(found, reference(image).last_hidden_state, **CLOSE)


class Doubled(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return 2 * self.layer(x)


@pytest.mark.slow
@on_cpus(2)
@torch.no_grad()
def test_a_layer_that_is_wrapped_after_compiling_takes_effect_and_stays():
    (model, reference), batch = one_layer(), padded_batch(2, 7)
    compiled = torch.compile(model, fullgraph=True, backend=Recorder())
    for change in Doubled, Doubled, lambda wrapper: wrapper.layer.layer, copy.deepcopy:
        compiled(**batch)
        for each in model, reference:
            mlp = each.model.layers[0].mlp
            mlp.up_proj = change(mlp.up_proj)
        new = model.model.layers[0].mlp.up_proj
        torch.testing.assert_close(compiled(**batch).logits, reference(**batch).logits, **CLOSE)
        assert model.model.layers[0].mlp.up_proj is new


@pytest.mark.slow
@on_cpus(2)
def test_a_model_compiles_in_any_thread():
    """In newer releases of torch, each thread has Dynamo's settings for itself."""
    torch.compile(torch.sin, backend=Recorder())(torch.ones(1))  # 2.11 crashes if a thread that ends is the first
    with ThreadPoolExecutor() as threads:
        threads.submit(assert_one_graph_as_eager, *one_layer()).result()
