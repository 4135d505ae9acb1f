"""`from_pretrained` gives what transformers' loader gives."""

import logging.handlers
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from transformers import AutoModelForCausalLM

from sharded import ShardedTensor, from_pretrained, parallelize
from sharded.cli.generate import peak_rss
from sharded.models.files import lazy_loading, pretrained, weight_files
from tests.models.models import CLOSE, IS_TRANSFORMERS_5_0, counting_reads, tiny
from tests.models.quantised_files import WEIGHTS, rewrite
from tests.oracle import assert_matches, rank, whole, world
from tests.ranks import pool_of


def tensors_of(model):
    return {name: whole(each.detach()).cpu() for name, each in (*model.named_parameters(), *model.named_buffers())}


def held_bytes(model):
    return sum((each.local_tensor() if isinstance(each, ShardedTensor) else each).nbytes for each in model.parameters())


def assert_as_transformers(folder, plain_class=AutoModelForCausalLM, ours=None, **options):
    torch.manual_seed(rank())
    model, info = from_pretrained(folder, output_loading_info=True, **options, **ours or {})
    torch.manual_seed(0)
    with torch.device("cpu"):
        reference, expected_info = plain_class.from_pretrained(folder, output_loading_info=True, **options)
    assert type(model) is type(reference) and not model.training and info == expected_info
    assert model.config.to_dict() == reference.config.to_dict()
    assert getattr(model, "generation_config", None) == getattr(reference, "generation_config", None)
    torch.testing.assert_close(tensors_of(model), tensors_of(reference), rtol=0, atol=0)
    assert any(isinstance(each, ShardedTensor) for each in model.parameters())
    return model, reference.to(model.device)


def assert_same_logits(folder, **options):
    model, reference = assert_as_transformers(folder, **options)
    ids = torch.tensor([[3, 100, 50]], device=model.device)
    assert_matches(model(ids).logits, reference(ids).logits, **CLOSE)


def on_three(function, *args, **options):
    pool_of(3).run(_call, function, args, options)


def _call(function, args, options):
    function(*args, **options)


def test_the_dtype_and_generation_settings_of_an_old_checkpoint(tmp_path):
    tiny().bfloat16().save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    rewrite(tmp_path, dtype=None, repetition_penalty=1.3)
    on_three(assert_as_transformers, tmp_path, trust_remote_code=False)


def check_report(folder):
    handler, logger = logging.handlers.BufferingHandler(100), logging.getLogger("transformers")
    with mock.patch.object(logger, "handlers", [handler]), mock.patch.object(logger, "level", logging.WARNING):
        logger.setLevel(logging.WARNING)
        from_pretrained(folder)
    reports = [each.getMessage() for each in handler.buffer if "LOAD REPORT" in each.getMessage()]
    assert len(reports) == (rank() == 0) and all("q_proj.bias" in each and "MISSING" in each for each in reports)


def test_unexpected_missing_and_mismatched_weights(tmp_path):
    tiny(attention_bias=True).save_pretrained(tmp_path)
    rewrite(tmp_path, attention_bias=False, num_hidden_layers=3)
    on_three(check_report, tmp_path)
    on_three(assert_same_logits, tmp_path, vocab_size=103, ignore_mismatched_sizes=True)


@pytest.mark.parametrize("head", ["equal", "different", "alone"])
def test_a_tied_head_that_is_stored(tmp_path, head):
    def store_head(tensors):
        embedding = (tensors.pop if head == "alone" else tensors.get)("model.embed_tokens.weight")
        return tensors | {"lm_head.weight": embedding + (head == "different")}

    tiny(tie_word_embeddings=True).save_pretrained(tmp_path)
    rewrite(tmp_path, store_head)
    on_three(assert_same_logits, tmp_path)


def test_a_variant_with_other_names_and_a_plan(tmp_path):
    tiny().save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: {name.replace("mlp", "ffn"): each for name, each in tensors.items()})
    (tmp_path / WEIGHTS).rename(tmp_path / "model.old.safetensors")
    options = {"variant": "old", "key_mapping": {"ffn": "mlp"}, "config": str(tmp_path)}
    on_three(assert_same_logits, tmp_path, ours={"plan": {"up_proj": "column"}}, **options)


def test_a_bin_file(tmp_path):
    model = tiny("gpt2")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict() | {"step": 5}, tmp_path / "pytorch_model.bin")
    on_three(assert_same_logits, tmp_path, config=str(tmp_path / "config.json"))


def test_an_adapters_folder(tmp_path):
    tiny().save_pretrained(tmp_path / "base")
    settings = peft.LoraConfig(
        init_lora_weights=False, target_modules=["q_proj", "o_proj"], modules_to_save=["lm_head"]
    )
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), settings)
    adapted.save_pretrained(tmp_path / "adapter")
    on_three(assert_same_logits, tmp_path / "adapter")
    if not IS_TRANSFORMERS_5_0:  # which looks in no subfolder of a local folder
        on_three(assert_same_logits, tmp_path, adapter_kwargs={"subfolder": "adapter"})


def load_while_replaced(folder):
    def replace_and_split(*args, **options):
        if rank() == 0:
            (folder / "newer" / WEIGHTS).replace(folder / WEIGHTS)
        return parallelize(*args, **options)

    with mock.patch.object(pretrained, "parallelize", replace_and_split), pytest.raises(OSError, match="changed while"):
        from_pretrained(folder)


def test_a_file_that_is_replaced_during_loading(tmp_path):
    for folder in tmp_path, tmp_path / "newer":
        tiny().save_pretrained(folder)
    on_three(load_while_replaced, tmp_path)


CUSTOM_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def check_custom_code(folder):
    with pytest.raises(ValueError, match="trust_remote_code"):
        from_pretrained(folder)
    with mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / f"modules{rank()}")):
        assert_same_logits(folder, trust_remote_code=True)


@pytest.mark.slow
def test_a_model_with_code_of_its_own(tmp_path):
    tiny().save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(CUSTOM_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    rewrite(tmp_path, model_type="own", auto_map=classes)
    on_three(check_custom_code, tmp_path)


def test_a_model_that_is_not_causal_with_modules_kept_in_fp32(tmp_path):
    config = transformers.T5Config(vocab_size=101, d_model=24, d_kv=8, d_ff=37, num_layers=1, num_heads=3)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    on_three(assert_as_transformers, tmp_path, transformers.T5ForConditionalGeneration, dtype=torch.float16)


@pytest.mark.parametrize(
    ("model_type", "stored", "expected"),
    [
        ("llama", "LlamaModel", "AutoModelForCausalLM"),
        ("bert", "BertForMaskedLM", "AutoModelForCausalLM"),
        ("vit", "ViTForImageClassification", "ViTForImageClassification"),
        ("whisper", "WhisperForConditionalGeneration", "WhisperForConditionalGeneration"),
        ("mllama", "MllamaForConditionalGeneration", "MllamaForConditionalGeneration"),
    ],
)
def test_the_default_class(model_type, stored, expected):
    config = transformers.AutoConfig.for_model(model_type, architectures=[stored])
    assert lazy_loading.default_class(config).__name__ == expected


def check_reads(folder):
    with counting_reads() as counts:
        model = from_pretrained(folder)
    assert sum(counts) == held_bytes(model) < 0.45 * sum(each.nbytes for each in model.parameters())
    assert_same_logits(folder)


def test_a_rank_reads_only_its_own_experts(tmp_path):
    tiny("mixtral", num_local_experts=6, intermediate_size=40).save_pretrained(tmp_path)
    assert "model.layers.0.block_sparse_moe.experts.5.w3.weight" in weight_files.read_file(tmp_path / WEIGHTS)
    on_three(check_reads, tmp_path)


def load_in_threads(folder):
    """Two on groups of their own, and one with transformers alone while the first of those is inside its loader."""
    groups, inside, loaded = [dist.new_group(), dist.new_group()], threading.Event(), threading.Event()
    shows_progress = transformers.logging.is_progress_bar_enabled()

    def read_file(file):
        inside.set()
        assert loaded.wait(60)
        return weight_files.read_file(file)

    with mock.patch.object(lazy_loading, "read_file", read_file), ThreadPoolExecutor() as threads:
        loads = [threads.submit(from_pretrained, folder, process_group=group, device="cpu") for group in groups]
        assert inside.wait(60)
        reference = AutoModelForCausalLM.from_pretrained(folder)
        loaded.set()
    assert all(type(each) is torch.nn.Parameter for each in reference.parameters())
    for load, group in zip(loads, groups, strict=True):
        torch.testing.assert_close(tensors_of(load.result()), tensors_of(reference), rtol=0, atol=0)
        dist.destroy_process_group(group)
    with pytest.raises(RuntimeError), torch.inference_mode():
        from_pretrained(folder, intermediate_size=40)
    assert transformers.logging.is_progress_bar_enabled() == shows_progress
    assert all(type(each) is torch.nn.Parameter for each in AutoModelForCausalLM.from_pretrained(folder).parameters())


def test_threads_and_errors_leave_transformers_as_it_was(tmp_path):
    tiny().save_pretrained(tmp_path)
    pool_of(3).run(load_in_threads, tmp_path)


def growth_of_peak(function):
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak from what is held now
    before = peak_rss()
    return function(), peak_rss() - before


def memory_of_loading_and_saving(folder):
    from_pretrained(folder / "small").save_pretrained(folder / "warm")  # imports, and the transport's buffers
    model, loading = growth_of_peak(lambda: from_pretrained(folder / "large"))
    _, saving = growth_of_peak(lambda: model.save_pretrained(folder / "saved"))
    sizes = [each.nbytes for each in model.parameters()]
    assert held_bytes(model) < 1.1 * sum(sizes) / world()
    assert loading < held_bytes(model) + 2 * max(sizes) and saving < 2 * max(sizes)
    return {"whole": sum(sizes), "largest": max(sizes), "share": held_bytes(model), "load": loading, "save": saving}


@pytest.mark.slow
def test_peak_memory_with_experts(tmp_path):
    """With -s, this prints the figures in docs/performance.md."""
    tiny("mixtral").save_pretrained(tmp_path / "small")
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_local_experts": 12, "num_hidden_layers": 8}
    tiny("mixtral", **sizes).save_pretrained(tmp_path / "large")
    for figures in pool_of(3).run(memory_of_loading_and_saving, tmp_path):
        print({name: f"{size / 1e6:.0f} MB" for name, size in figures.items()})
    saved, original = (safetensors.torch.load_file(tmp_path / name / WEIGHTS) for name in ("saved", "large"))
    assert saved.keys() == original.keys() and all(saved[name].equal(original[name]) for name in saved)
    for name in "saved", "large":
        (tmp_path / name / WEIGHTS).unlink()
