"""Steps that change a split model's weights. The oracle is the same steps on the plain model."""

import copy
from functools import partial

import peft
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from sharded import ShardedTensor, ShardingError, from_pretrained, parallelize, trace
from sharded.models.decoding.recording import Recording
from tests.models.models import CLOSE, FAMILIES, counting, tiny, twins, with_twin
from tests.models.test_adapters import adapted, assert_alike, lora, shared_folder, split_names, token_ids
from tests.oracle import assert_matches, rank, without_fallback
from tests.ranks import device, exhaustive_except, on_cpus, on_ranks, slow_except

pytestmark = pytest.mark.filterwarnings("ignore::sharded.FallbackWarning")


def assert_same_weights(model, plain):
    found, expected = (dict(each.named_parameters()) for each in (model, plain))
    assert {name: each.requires_grad for name, each in found.items()} == {
        name: each.requires_grad for name, each in expected.items()
    }  # so the same ones are tied
    for name, value in expected.items():
        assert_matches(found[name].detach(), value.detach(), **CLOSE)


def assert_replays_alike(model, plain):
    options = {"max_new_tokens": 8, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    with counting(Recording, "finish") as replays:
        found = model.generate(input_ids=token_ids(2, 4), **options)
    expected = plain.generate(input_ids=token_ids(2, 4), **options)
    assert replays and torch.equal(found.sequences, expected.sequences)
    assert_matches(torch.stack(found.logits), torch.stack(expected.logits), **CLOSE)


def take_step(model, ids, kind=torch.optim.SGD, **options):
    model(input_ids=ids, labels=ids).loss.backward()
    kind(model.parameters(), lr=0.05, **options).step()
    model.zero_grad()


@on_ranks(3, family=slow_except(["llama, 9 heads", "phi3"], "llama, 9 heads"))
def test_generate_replays_with_the_new_weights(family):
    model, plain = with_twin(FAMILIES[family]())
    vector = parameters_to_vector(plain.parameters()).detach().flip(0) / 2

    def scale(each):
        for weight in each.parameters():
            weight.data = weight.data * 0.9

    assert_replays_alike(model, plain)
    for change in [
        partial(take_step, ids=token_ids()),
        scale,
        lambda each: vector_to_parameters(parameters_to_vector(each.parameters()) * 0.8, each.parameters()),
        lambda each: vector_to_parameters(vector if each is model else vector.clone(), each.parameters()),
        partial(take_step, ids=token_ids(), kind=torch.optim.AdamW, eps=0.01, fused=True),
    ]:
        for each in plain, model:
            change(each)
        assert_replays_alike(model, plain)


@pytest.mark.slow
@on_ranks(2, is_kept=exhaustive_except([False, True], False))
def test_a_compiled_model_follows_an_assignment(is_kept):
    model, plain = with_twin(tiny(num_hidden_layers=1))
    value = torch.randn(37, 24)
    for each in model, plain:
        each.model.layers[0].mlp.up_proj.weight.data = value if is_kept else value.clone()
    try:
        with torch.no_grad():
            assert_alike(plain, compiled := torch.compile(model, backend="eager", fullgraph=not is_kept))
            if is_kept:
                value.zero_()
                with pytest.raises(ShardingError, match="assign it again"):
                    compiled(token_ids())
    finally:
        torch.compiler.reset()


TARGETS = {"llama": ["q_proj", "k_proj", "down_proj"], "phi3": ["qkv_proj", "o_proj"], "gpt2": ["c_attn", "c_proj"]}
METHODS = {
    "boft": partial(peft.BOFTConfig, boft_block_size=2, init_weights=False),
    "hra": partial(peft.HRAConfig, r=2, init_weights=False),
    "miss": partial(peft.MissConfig, r=2, init_weights=False),
    "miss, uneven": partial(peft.MissConfig, r=5, init_weights=False),
    "road": partial(peft.RoadConfig, group_size=2, init_weights=False),
    "tokens": lambda **_: peft.TrainableTokensConfig(token_indices=[3, 40, 99], init_weights=False),
    "pissa": partial(peft.LoraConfig, r=2, init_lora_weights="pissa"),
    "fast pissa": partial(peft.LoraConfig, r=2, init_lora_weights="pissa_niter_2"),
    "olora": partial(peft.LoraConfig, r=2, init_lora_weights="olora"),
    "lora with tokens": lambda target_modules: lora(target_modules, trainable_token_indices=[3, 40, 99]),
}
CASES = [(method, family) for method in METHODS for family in ("llama", "phi3")] + [("pissa", "gpt2")]


@pytest.mark.slow
@on_ranks(3, case=exhaustive_except(CASES, *[(method, "phi3") for method in METHODS], ("road", "llama")))
def test_methods_of_peft_that_assign_data(case):
    method, family = case
    base = FAMILIES[family](**{} if family == "gpt2" else {"intermediate_size": 38})
    config, split = METHODS[method](target_modules=TARGETS[family]), parallelize(copy.deepcopy(base))
    weights = [each for each in split.parameters() if isinstance(each, ShardedTensor)]
    layouts = list(map(repr, weights))
    model, plain = adapted(split, config), adapted(base, config)
    for step in [
        partial(take_step, ids=token_ids()),
        lambda each: each.merge_adapter(),
        lambda each: each.unmerge_adapter(),
        lambda each: each.merge_and_unload(safe_merge=True),
    ]:
        for each in plain, model:
            step(each)
        assert_matches(model(token_ids()).logits, plain(token_ids()).logits, **CLOSE)
        assert_same_weights(model, plain)
    assert list(map(repr, weights)) == layouts and set(weights) <= set(split.parameters())
    assert_replays_alike(split, base)


def with_adapter():
    model, plain = with_twin(tiny())
    return adapted(model, lora(["q_proj"])), adapted(plain, lora(["q_proj"]))


RESIZED = {
    "untied": lambda: with_twin(tiny()),
    "tied": lambda: with_twin(FAMILIES["llama"]()),
    "bias": lambda: with_twin(tiny("phi")),
    "tied, bias": lambda: with_twin(FAMILIES["bert"]()),
    "untied, shared bias": lambda: with_twin(FAMILIES["bert"](tie_word_embeddings=False)),
    "scaled": lambda: with_twin(tiny("gemma3_text")),
    "adapter": with_adapter,
    "bart": partial(twins, "bart", transformers.AutoModelForSeq2SeqLM),
    "t5": partial(twins, "t5", transformers.AutoModelForSeq2SeqLM),
}
RARER = exhaustive_except(["tied", "bias", "untied, shared bias", "scaled", "t5"])


@on_ranks(3, kind=[*slow_except(["tied, bias", "untied", "adapter", "bart"], "tied, bias"), *RARER])
def test_resizing_token_embeddings(kind):
    model, plain = RESIZED[kind]()
    names, size = split_names(model), len(plain.get_input_embeddings().weight)
    decodes = type(plain).__name__.endswith(("ForCausalLM", "PeftModel"))
    for options in [
        {"new_num_tokens": size + 3},
        {"new_num_tokens": size + 5, "pad_to_multiple_of": 8, "mean_resizing": False},
        {"new_num_tokens": size - 9},
        {"new_num_tokens": None, "pad_to_multiple_of": 7},
    ]:
        for each, seed in (plain, 0), (model, rank()):
            torch.manual_seed(seed)
            with without_fallback():
                assert each.resize_token_embeddings(**options) is each.get_input_embeddings()
                each.tie_weights()
                each.init_weights()
        assert all(isinstance(model.get_parameter(name), ShardedTensor) for name in names)
        assert model.config.vocab_size == plain.config.vocab_size
        assert_same_weights(model, plain)
        ids = plain.config.vocab_size - 1 - token_ids(2, 5) % 7
        for each in plain, model:
            take_step(each, ids)
        assert_matches(model(input_ids=ids, labels=ids).logits, plain(input_ids=ids, labels=ids).logits, **CLOSE)
        if decodes and options["new_num_tokens"]:
            assert_replays_alike(model, plain)
    if kind == "adapter":
        model, plain = model.merge_and_unload(), plain.merge_and_unload()
    with shared_folder() as folder:
        model.save_pretrained(folder)
        plain.save_pretrained(folder / "plain")  # which only rank 0 writes
        dist.barrier()
        assert_same_weights(*(type(plain).from_pretrained(each) for each in (folder, folder / "plain")))


@on_ranks(3)
def test_ranks_that_resize_differently_all_raise():
    with pytest.raises(ValueError, match="differs between ranks"):
        parallelize(tiny()).resize_token_embeddings(104 + rank())


AUTO_CLASSES = {
    "CAUSAL_LM": (peft.AutoPeftModelForCausalLM, transformers.AutoModelForCausalLM),
    "SEQ_CLS": (peft.AutoPeftModelForSequenceClassification, transformers.AutoModelForSequenceClassification),
    None: (peft.AutoPeftModel, transformers.AutoModelForCausalLM),
}


def save_adapter(base, task, tokens, folder):
    base.resize_token_embeddings(tokens)
    adapted(base, lora(["q_proj", "down_proj"], task_type=task)).save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(each): each for each in range(tokens)}, "0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)


@on_cpus(3, task=slow_except(list(AUTO_CLASSES), "CAUSAL_LM"), added=exhaustive_except([0, 3], 3))
def test_pefts_auto_classes(task, added):
    auto_class, base_class = AUTO_CLASSES[task]
    with shared_folder() as folder:
        tiny().save_pretrained(folder / "base")  # which only rank 0 writes
        dist.barrier()
        if rank() == 0:
            save_adapter(base_class.from_pretrained(folder / "base"), task, 101 + added, folder / "adapter")
        dist.barrier()
        options = {"adapter_name": "tuned", "is_trainable": bool(added), "dtype": torch.float64}
        torch.manual_seed(rank())  # for a head that the base lacks
        with trace() as traced:
            model = from_pretrained(folder / "adapter", auto_class=auto_class, device=device(), **options)
        torch.manual_seed(0)
        plain = auto_class.from_pretrained(folder / "adapter", **options)
        with pytest.raises(ValueError, match="adapter_config"):
            from_pretrained(folder / ("base" if rank() == 1 else "adapter"), auto_class=auto_class)
    assert type(model) is type(plain) and model.active_adapter == "tuned" and model.training == plain.training
    assert isinstance(model.get_input_embeddings().weight, ShardedTensor)
    assert added or {event.kind for event in traced.events} <= {"broadcast"}  # of buffers and the adapter
    assert_same_weights(model, plain)
    assert_alike(plain, model)
