"""A split model compiles as one graph with its backward pass, and has eager mode's collectives."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import sharded
from tests.models.models import NINE_HEADS, tiny, with_twin
from tests.models.test_compile import add_lora, break_graph, quantize
from tests.oracle import rank, whole
from tests.ranks import exhaustive_except, on_cpus, on_ranks


def step(run, model, loss_of, seed=0):
    """The loss with the gradients, and the collectives."""
    torch.manual_seed(seed)
    model.zero_grad()
    with sharded.trace() as traced:
        (loss := loss_of(run)).backward()
    gradients = {name: whole(each.grad) for name, each in model.named_parameters() if each.grad is not None}
    return {"loss": loss, **gradients}, Counter((event.kind, event.bytes) for event in traced.events)


def assert_trains_as_plain(model, reference, loss_of, *, is_one_graph=True, has_eager_collectives=True):
    """The ranks' seeds differ, so dropout must take rank 0's."""
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=is_one_graph, backend="aot_eager")
    found, collectives = step(compiled, model, loss_of, rank())
    torch.testing.assert_close(found, step(reference, reference, loss_of)[0], rtol=1e-4, atol=1e-4)
    if has_eager_collectives:
        assert collectives == step(model, model, loss_of)[1]


def sines_for(x):
    return lambda model: model(x).sin().sum()


def own_model():
    layers = nn.Embedding(11, 4), nn.LayerNorm(4), nn.Linear(4, 2), nn.GELU(), nn.Dropout(), nn.Linear(2, 4)
    reference = nn.Sequential(*layers, nn.Dropout(), nn.LayerNorm(4))
    plan = {"0": "vocab", "1": "norm", "2": "column", "5": "row", "7": "norm"}
    return sharded.parallelize(copy.deepcopy(reference), plan), reference


@on_ranks(1, 3)
def test_a_model_under_a_users_plan():
    """On 3 ranks, one has no inner feature."""
    ids = torch.randint(11, (2, 20))
    assert_trains_as_plain(*own_model(), sines_for(ids))


@pytest.mark.slow
@on_cpus(2)
def test_each_length_gets_a_graph_and_other_inputs_raise_on_all_ranks():
    torch.compiler.reset()
    model, reference = own_model()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for length in 20, 7, 33:
        ids = torch.randint(11, (2, length), generator=torch.Generator().manual_seed(length))
        found, expected = step(compiled, model, sines_for(ids))[0], step(reference, reference, sines_for(ids))[0]
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="differs between ranks"):
        compiled((ids + rank()) % 11)


@pytest.mark.slow
@on_cpus(2, case=exhaustive_except(["the defaults", "an optimizer", "labels", "a soft prompt"], "the defaults"))
def test_a_model_in_eval_mode_trains_on_two_lengths(case):
    torch.compiler.reset()
    models = model, reference = [each.eval() for each in one_layer()]
    optimizers = [torch.optim.SGD(each.parameters()) for each in models if case == "an optimizer"]
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=case != "the defaults" or None)
    batches = torch.randint(101, (2, 5)), torch.randint(101, (2, 8))

    def loss_of(run):
        if case == "labels":
            return sum(run(ids, labels=ids, use_cache=False).loss for ids in batches)
        if case == "a soft prompt":
            prompts = (torch.ones(*ids.shape, model.config.hidden_size, requires_grad=True) for ids in batches)
            return sum(run(inputs_embeds=each, use_cache=False).logits.sin().mean() for each in prompts)
        return sum(run(ids, use_cache=False).logits.sin().mean() for ids in batches)

    found, expected = step(compiled, model, loss_of)[0], step(reference, reference, loss_of)[0]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    del optimizers


def one_layer(family="llama", **options):
    models = with_twin(tiny(family, num_hidden_layers=1, **options))
    for each in models:
        each.loss_type = "ForCausalLM"  # GPT-2 would log that it has none, which breaks any graph
    return models


def with_experts():
    models = one_layer("qwen2_moe")
    for each in models:
        each.set_experts_implementation("batched_mm")  # which a CPU compiles in fp32
    return models


def checkpointed():
    models = one_layer("qwen3")
    for each in models:
        each.gradient_checkpointing_enable({"use_reentrant": False})
    return models


MODELS = {
    "repeated heads": lambda: one_layer(attention_bias=True, tie_word_embeddings=True, **NINE_HEADS),
    "a norm of each head": lambda: one_layer("qwen3"),
    "dropout and fused weights": lambda: one_layer("gpt2"),
    "experts": with_experts,
    "LoRA on packed weights": lambda: [add_lora(quantize(each)) for each in one_layer()],
    "checkpoints": checkpointed,
    "graph breaks": lambda: [break_graph(each) for each in one_layer("qwen3")],
}


@pytest.mark.slow
@on_cpus(2, kind=exhaustive_except(MODELS, "repeated heads", "checkpoints"))
def test_a_transformers_model(kind):
    ids, (model, reference) = torch.randint(3, 20, (2, 19)), MODELS[kind]()
    assert_trains_as_plain(
        model.train(),
        reference.train(),
        lambda model: model(ids, labels=ids, use_cache=False).loss,
        is_one_graph=kind != "graph breaks",
        has_eager_collectives=kind not in ("checkpoints", "graph breaks"),
    )


@pytest.mark.slow
@on_cpus(2)
def test_blocks_that_are_compiled_one_by_one_share_a_graph():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 6), nn.Linear(6, 4)

        def forward(self, x):
            return x + self.down(self.up(self.norm(x)).relu())

    torch.compiler.reset()
    reference, x = nn.Sequential(*(Block() for _ in range(5))), torch.randn(2, 20, 4)
    model = sharded.parallelize(copy.deepcopy(reference), {"norm": "norm", "up": "column", "down": "row"})
    counter = CompileCounterWithBackend("aot_eager")
    for block in model:
        block.compile(fullgraph=True, backend=counter)
    found, expected = (step(each, each, sines_for(x))[0] for each in (model, reference))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert counter.frame_count == 2  # the first block's input is plain
