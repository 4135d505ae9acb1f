import pytest
import safetensors.torch
import torch
import transformers

from sharded import from_pretrained, trace
from tests.nn.models import SMOLLM, logits_and_text, reference_on_device, smollm_prompts, tiny
from tests.oracle import assert_exact, assert_matches, world
from tests.ranks import PURE_TORCH, pool_of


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
    model = loaded(SMOLLM, dtype=torch.float32)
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


@pytest.mark.timeout(600)
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_smollm_matches_one_process(one_process, ranks):
    pool_of(ranks).run(check_smollm, one_process)


def check_folder(folder):
    for options in {}, {"dtype": "float64", "attn_implementation": "eager"}:
        model = loaded(folder, **options)
        reference, ids = reference_on_device(folder, **options), torch.tensor([[3, 100, 50]], device=model.device)
        assert not model.training and model.generation_config.top_k == 7
        for name, value in reference.state_dict().items():
            assert_exact(model.state_dict()[name], value)
        assert_matches(model(ids).logits, reference(ids).logits, rtol=1e-4, atol=1e-4)
    base = from_pretrained(folder, auto_class=transformers.AutoModel, dtype=torch.float64)
    assert_matches(base(ids).last_hidden_state, reference.model(ids).last_hidden_state, rtol=1e-4, atol=1e-4)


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

    assert_refused(ValueError, "in the checkpoint, but", intermediate_size=40)
    assert_refused(ValueError, "has no model.layers.2", num_hidden_layers=3)
    assert_refused(ValueError, "differ in the checkpoint", tie_word_embeddings=True)
    assert_refused(ValueError, "dtype must be", dtype="half-ish")
    assert_refused(TypeError, "device_map", device_map="auto")
    file = tmp_path / "model.safetensors"
    safetensors.torch.save_file({name: each.char() for name, each in tiny().state_dict().items()}, file)
    assert_refused(ValueError, "quantised")
    file.write_bytes(file.read_bytes()[:1000])
    assert_refused(OSError, "model.safetensors")
    file.unlink()
    assert_refused(OSError, "safetensors format")
