import contextlib
import copy
import io
from pathlib import Path

import pytest
import torch
import transformers

from sharded import ShardedTensor, from_pretrained, trace
from sharded.cli.generate import peak_rss
from tests.models.models import (
    CLOSE,
    FAMILIES,
    SMOLLM,
    logits_and_text,
    reference_on_device,
    smollm_prompts,
    tiny,
    with_twin,
)
from tests.oracle import assert_matches, rank, whole, world
from tests.ranks import LONG, PURE_TORCH, pool_of


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    """A file with SmolLM2's logits and greedy tokens for each prompt."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    file = tmp_path_factory.mktemp("smollm") / "expected.pt"
    torch.save([(ids, *logits_and_text(model, ids)) for ids in smollm_prompts()], file)
    yield file
    file.unlink()


def loaded(name, **options):
    with trace() as traced:
        model = from_pretrained(name, **options)
    # Each rank reads its own weights; only buffers, which no checkpoint holds, come from rank 0.
    assert sum(event.bytes for event in traced.events) <= sum(buffer.nbytes for buffer in model.buffers())
    return model


def check_smollm(expected):
    tiny()  # a fresh rank takes 110 MB to import the model's code
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak from what is held now
    before = peak_rss()
    model = loaded(SMOLLM, dtype=torch.float32)
    size = sum(each.nbytes for each in model.parameters())
    held = sum((each.local_tensor() if isinstance(each, ShardedTensor) else each).nbytes for each in model.parameters())
    assert held <= 1.1 * size / world() and peak_rss() - before < held + 0.25 * size
    assert model.lm_head.weight is model.model.embed_tokens.weight
    cases = torch.load(expected)
    assert [ids.shape[1] for ids, _, _ in cases] == [1, 7, 513]
    for ids, logits, tokens in cases:
        with trace() as traced:
            found_logits, found_tokens = logits_and_text(model, ids)
        assert found_tokens == tokens
        assert (found_logits - logits).abs().max() < 1e-3
        if world() > 1:
            prefill = ["reduce_scatter", "all_gather"] if ids.shape[1] == 513 else ["all_reduce"]
            expected_kinds = [*prefill * 61, "all_gather", *["all_reduce"] * 61, "all_gather"]
            assert [event.kind for event in traced.events[: len(expected_kinds)]] == expected_kinds


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("ranks", [*(pytest.param(each, marks=LONG) for each in (1, 2)), 3])
def test_smollm_matches_one_process(one_process, ranks):
    pool_of(ranks).run(check_smollm, one_process)


REAL = {"distilbert/distilgpt2": "AutoModelForCausalLM", "google-bert/bert-base-uncased": "AutoModelForMaskedLM"}


def real_logits(name, inputs):
    model = loaded(name, auto_class=getattr(transformers, REAL[name]))
    with torch.inference_mode():
        inputs = inputs.to(model.device)
        tokens = model.generate(**inputs, max_new_tokens=6).tolist() if model.can_generate() else None
        return model(**inputs).logits[:, -3:].cpu().clone(), tokens


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", REAL)
def test_gpt2_and_bert_match_one_process(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = [
        "The capital of France is [MASK].",
        "Splitting a model over several processes ought to change nothing that it",
    ]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    model = getattr(transformers, REAL[name]).from_pretrained(name)
    with torch.inference_mode():
        logits = model(**inputs).logits[:, -3:]
        tokens = model.generate(**inputs, max_new_tokens=6).tolist() if model.can_generate() else None
    for found_logits, found_tokens in pool_of(2).run(real_logits, name, inputs):
        assert found_tokens == tokens and (found_logits - logits).abs().max() < 1e-3


def assert_same_weights(model, reference):
    torch.testing.assert_close(
        {name: whole(value) for name, value in model.state_dict().items()}, dict(reference.state_dict()), rtol=0, atol=0
    )


def save_and_load_each_family(folder):
    torch.manual_seed(0)
    for family, make in FAMILIES.items():
        model, reference = with_twin(make())
        model.save_pretrained(folder / family, max_shard_size="20KB")
        assert_same_weights(type(reference).from_pretrained(folder / family), reference)
        transformers.logging.enable_progress_bar()
        with contextlib.redirect_stderr(io.StringIO()) as shown:
            model = loaded(folder / family, auto_class=type(reference), attn_implementation="eager")
        assert ("Loading shards: 100%" in shown.getvalue()) == (rank() == 0)
        assert_same_weights(model.cpu(), reference)
        reference.set_attn_implementation("eager")
        ids = torch.randint(2, 101, (1, 5))
        assert_matches(model(ids).logits, reference(ids).logits, **CLOSE)
    with pytest.raises(OSError):  # on every rank, though only rank 0 writes
        model.save_pretrained(folder / family / "config.json" / "model")


@pytest.mark.slow
def test_each_family_is_saved_whole_and_loaded_in_slices(tmp_path):
    pool_of(2).run(save_and_load_each_family, tmp_path)


def check_folder(folder):
    for options in {}, {"dtype": "float64", "attn_implementation": "eager"}:
        model = loaded(folder, **options)
        reference, ids = reference_on_device(folder, **options), torch.tensor([[3, 100, 50]], device=model.device)
        assert not model.training and model.generation_config.top_k == 7
        assert_same_weights(model, reference)
        assert_matches(model(ids).logits, reference(ids).logits, rtol=1e-4, atol=1e-4)
    base = from_pretrained(folder, auto_class=transformers.AutoModel, dtype=torch.float64)
    assert_matches(base(ids).last_hidden_state, reference.model(ids).last_hidden_state, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 4, PURE_TORCH])
@pytest.mark.parametrize(("tied", "file_size"), [(True, "1GB"), (False, "10KB")])
def test_a_folder_with_one_file_or_several(tmp_path, ranks, tied, file_size):
    model = tiny(tie_word_embeddings=tied, attention_bias=True)
    model.generation_config.update(do_sample=True, top_k=7)
    model.save_pretrained(tmp_path, max_shard_size=file_size)
    pool_of(ranks).run(check_folder, tmp_path)


def load(folder, options):
    from_pretrained(folder, **options)


def test_checkpoints_that_dont_fit(tmp_path):
    tiny().save_pretrained(tmp_path)

    def assert_refused(error, message, **options):
        with pytest.raises(error, match=message):
            pool_of(2).run(load, tmp_path, options)

    for error in ValueError, RuntimeError:
        assert_refused(error, "layers.0.mlp.down_proj.weight has shape.*ignore_mismatched_sizes", intermediate_size=40)
    assert_refused(ValueError, "dtype must be .* not 'bf16'", dtype="bf16")
    assert_refused(TypeError, "no_such_option", no_such_option=1)
    assert_refused(TypeError, "quantization_config.*fp8", quantization_config=transformers.FineGrainedFP8Config())
    for option in "device_map", "tp_plan", "distributed_config", "gguf_file", "state_dict":
        assert_refused(TypeError, f"doesn't take {option}", **{option: "auto"})
    assert_refused(TypeError, "doesn't take device_map", device_map=0)
    for method in "awq", "gptq", "unheard-of":
        config = tiny().config
        config.quantization_config = {"quant_method": method}
        assert_refused(ValueError, f"quantised with {method}", config=config)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:1000])
    assert_refused(OSError, "model.safetensors is damaged")
    file.unlink()
    assert_refused(OSError, "model.safetensors")
    (tmp_path / "shard-00001-model-00001-of-00001.safetensors").touch()
    assert_refused(ValueError, "distributed checkpoint")


def load_own(folders):
    from_pretrained(folders[rank()])


def load_from_own_disk(hosts):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(hosts / f"host {rank()}")
        from_pretrained("model")


def test_ranks_that_are_given_different_checkpoints(tmp_path):
    model = copy.deepcopy(first := tiny())
    for name in "first", "copy":
        model.save_pretrained(tmp_path / name)
    pool_of(2).run(load_own, [tmp_path / "first", tmp_path / "copy"])
    model.config.rms_norm_eps = 0.1
    model.save_pretrained(tmp_path / "configuration")
    model.config.rms_norm_eps = first.config.rms_norm_eps
    model.model.embed_tokens.weight.data[-1, -1] += 1
    model.save_pretrained(tmp_path / "checkpoint")
    for other in "configuration", "checkpoint":
        with pytest.raises(ValueError, match=f"the {other} differs between ranks"):
            pool_of(2).run(load_own, [tmp_path / "first", tmp_path / other])
    first.save_pretrained(tmp_path / "host 0" / "model")
    model.save_pretrained(tmp_path / "host 1" / "model")
    with pytest.raises(ValueError, match="the checkpoint differs between ranks"):
        pool_of(2).run(load_from_own_disk, tmp_path)
    (tmp_path / "copy" / "model.safetensors").unlink()
    with pytest.raises(OSError, match=r"model\.safetensors"):
        pool_of(2).run(load_own, [tmp_path / "first", tmp_path / "copy"])


def load_on(folder, devices):
    return from_pretrained(folder, device=devices[rank()]).device


def test_the_device_is_checked_on_every_rank(tmp_path):
    tiny().save_pretrained(tmp_path)
    assert pool_of(2).run(load_on, tmp_path, ["cpu", torch.device("cpu")]) == [torch.device("cpu")] * 2
    for bad, message in ("gpu", "must be"), ("meta", "must be"), (1.5, "must be"), ("cuda:99", "CUDA is not|but sees"):
        with pytest.raises(ValueError, match=message):
            pool_of(2).run(load_on, tmp_path, ["cpu", bad])
