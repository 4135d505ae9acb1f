"""`sharded fit` says from a config what real ranks hold."""

import json
import shutil
from functools import partial

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves

import sharded
from sharded.cli import main, options
from sharded.models.generation import read_config
from sharded.models.sizing import Sizer
from sharded.nn.packed import stored_parts
from tests.cli.test_limits import refusal
from tests.models import quantised_files
from tests.models.models import FAMILIES, IS_TRANSFORMERS_5_0, tiny
from tests.ranks import pool_of
from tools.tiny.models import tiny_model

BATCH, CONTEXT = 2, 11
MODELS = {
    "tied": FAMILIES["llama"],
    "a repeated KV head": FAMILIES["llama, 1 KV head"],
    "a cut group, and a window": partial(tiny, "mistral", sliding_window=5, num_key_value_heads=2),
    "a norm across heads": partial(tiny, "olmo2", num_key_value_heads=2),
    "experts": partial(tiny, "mixtral", num_local_experts=4, intermediate_size=40),
    "MLA": partial(tiny_model, "deepseek_v3"),
    "recurrent layers": partial(tiny_model, "qwen3_next"),
    "fused": FAMILIES["gpt2"],
}


def local_bytes(tensors):
    return sum((each.local_tensor() if isinstance(each, sharded.ShardedTensor) else each).nbytes for each in tensors)


def weights_of(model):
    return local_bytes(part for named in model.named_parameters() for _, part in stored_parts(*named))


def really_held(folder, trains=True):
    model = sharded.from_pretrained(folder)
    ids = torch.arange(2, 2 + BATCH * CONTEXT, device=model.device).view(BATCH, CONTEXT)
    with torch.no_grad():
        cache = model(ids, use_cache=True).past_key_values
    held = [vars(each) for each in getattr(cache, "layers", [cache])]  # transformers 5.0's hybrid caches have none
    weights, cache = (
        weights_of(model),
        local_bytes({each for each in tree_leaves(held) if getattr(each, "ndim", 0) > 1}),
    )
    learned = []
    if trains:
        optimizer = torch.optim.AdamW(model.parameters())
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        learned = [each for key, state in optimizer.state.items() for each in (key.grad, *state.values()) if each.ndim]
    return [weights, cache, weights + cache, weights + local_bytes(learned)]


def printed(folder, capsys, *flags, status=0):
    capsys.readouterr()
    assert main(["fit", str(folder), "--context", str(CONTEXT), "--batch", str(BATCH), *map(str, flags)]) == status
    return capsys.readouterr().out


def rows_in(text):
    rows = []
    for _, ranks, *cells in (line.split() for line in text.splitlines() if line.startswith("rank")):
        first, _, last = ranks.partition("-")
        rows += [[int(each.replace(",", "")) for each in cells]] * (int(last or first) - int(first) + 1)
    return rows


def config_of(folder):
    (alone := folder / "config alone").mkdir()
    shutil.copy(folder / "config.json", alone)
    return alone


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_it_says_what_a_real_load_holds(name, tmp_path, capsys):
    model = MODELS[name]()
    (model.bfloat16() if name == "tied" else model).save_pretrained(tmp_path)
    assert rows_in(printed(config_of(tmp_path), capsys, "--ranks", 3)) == pool_of(3).run(really_held, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(IS_TRANSFORMERS_5_0, reason="it lacks the model")
def test_compressed_keys_grow_at_their_own_rate(tmp_path, capsys):
    tiny_model("deepseek_v4").save_pretrained(tmp_path)
    said, held = rows_in(printed(tmp_path, capsys, "--ranks", 3)), pool_of(3).run(really_held, tmp_path)
    assert [row[:3] for row in said] == [row[:3] for row in held]
    assert all(ours[3] > real[3] for ours, real in zip(said, held, strict=True))  # its indexer gets no gradient


@pytest.mark.slow
@pytest.mark.parametrize("write", [partial(quantised_files.to_block_fp8, block=32), quantised_files.to_mxfp4])
def test_packed_weights_stay_packed(write, tmp_path, capsys):
    sizes = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16}
    if write is quantised_files.to_mxfp4:
        sizes |= {"model_type": "gpt_oss", "attention": "eager", "num_local_experts": 4, "num_experts_per_tok": 2}
    tiny(**sizes).bfloat16().save_pretrained(tmp_path)
    write(tmp_path)
    text = printed(config_of(tmp_path), capsys, "--ranks", 3)
    assert rows_in(text) == pool_of(3).run(really_held, tmp_path, False) and "only adapters train" in text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a cut group, and a window", "experts"])
def test_the_search_finds_what_trying_every_count_does(name, tmp_path):
    MODELS[name]().save_pretrained(tmp_path)
    sizer = Sizer(read_config(str(tmp_path)), torch.float32, 500, 8, False)
    for trains in False, True:
        needed = {ranks: max(sizer.sizes_on(ranks).needed(trains).by_rank) for ranks in range(1, 9)}
        for memory in (each - less for each in needed.values() for less in (0, 1)):
            fitting = (ranks for ranks, each in needed.items() if each <= memory)
            assert sizer.fewest_ranks(memory, trains, most=8) == next(fitting, None)


@pytest.mark.slow
def test_scales_that_a_cut_repeats_dont_rule_out_one_rank(tmp_path, capsys):
    folder = quantised_files.write(tmp_path, "llama", "int4")
    (row,) = rows_in(printed(folder, capsys, "--ranks", 1))
    assert "Generating fits on 1 rank" in printed(folder, capsys, "--memory", f"{row[2]} B")


def test_the_model_may_follow_a_flag_and_name_attention_that_is_not_installed(tmp_path, capsys):
    config = tiny(num_hidden_layers=1).config.to_dict()
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = printed(tmp_path, capsys)
    (tmp_path / "config.json").write_text(json.dumps(config | {"attn_implementation": "flash_attention_2"}))
    assert printed(f"--model={tmp_path}", capsys) == expected


@pytest.mark.parametrize(
    "file, cause", [("adapter_config.json", "give the base model"), ("config.json", 'add one to "architectures"')]
)
def test_a_folder_that_names_no_model(file, cause, tmp_path, capsys):
    (tmp_path / file).write_text('{"model_type": "vit"}')
    assert cause in refusal(["fit", str(tmp_path)], capsys)


def test_memory_gives_the_fewest_ranks_or_none(tmp_path, capsys):
    tiny(num_hidden_layers=1).save_pretrained(tmp_path)
    memory = f"{max(row[2] for row in rows_in(printed(tmp_path, capsys)))} B"
    assert "Generating fits on 2 ranks" in printed(tmp_path, capsys, "--memory", memory)
    assert "Training doesn't fit" in printed(tmp_path, capsys, "--memory", memory, "--ranks", 2, "--train", status=1)
    assert "no number of ranks" in printed(tmp_path, capsys, "--memory", "1kB", status=1)


@pytest.mark.parametrize(
    "texts, size",
    [
        (
            ["24GB", "24 GB", " 24gb", "24Gb", "24,000 MB", "24000000000", "0.024TB", "24\N{NO-BREAK SPACE}GB"],
            24 * 10**9,
        ),
        (["24GiB", "24g", "24 G", "24Gi", "24576MiB", "24,576 MiB"], 24 << 30),
        (["1.5GB", "1,5 GB", "1,500MB"], 15 * 10**8),
    ],
)
def test_memory_is_read_as_it_is_typed(texts, size):
    assert {options.memory(text) for text in texts} == {size}


def test_a_context_is_read_as_it_is_typed():
    assert {options.tokens(text) for text in ("8192", "8,192", "8k", "8 K")} == {8192}


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--memory", "24"], "with its unit"),
        (["--memory", "0GB"], "more than 0"),
        (["--memory", "2x24GB"], "such as 24GB"),
        (["--context", "long"], "such as 8192"),
        (["--context", "17m"], "the limit is 16,777,216"),
        (["--ranks", "257"], "the limit is 256"),
        (["--revision", "v2"], "only a model on the hub"),
        ([], "quantised with gptq"),
    ],
    ids=str,
)
def test_refusals(flags, cause, tmp_path, capsys):
    settings = {"quantization_config": {"quant_method": "gptq"}}
    transformers.LlamaConfig(num_hidden_layers=1, **settings).save_pretrained(tmp_path)
    assert cause in refusal(["fit", str(tmp_path), *flags], capsys)
