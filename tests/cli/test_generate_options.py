"""The options of `sharded generate` give the plain model's text."""

import contextlib
import io
import json
import shutil
import sys

import peft
import pytest
import torch
import transformers

from sharded.cli import generate, main
from tests.cli.test_limits import refusal
from tests.models import quantised_files
from tests.models.models import SMOLLM, tiny
from tests.ranks import pool_of

PROMPT = "Name a colour."
REMOTE_CODE = """
import transformers

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    torch.manual_seed(0)
    tiny(vocab_size=49152).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    return folder


def plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def plain_reply(model, folder, system=None, seed=0, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": PROMPT}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    torch.manual_seed(seed)
    tokens = model.generate(**inputs, max_new_tokens=6, **options)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True) + "\n"


def captured(run, args):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        return run(args), out.getvalue(), err.getvalue()


@pytest.fixture
def reply(monkeypatch):
    """Runs the command on ranks that have started already."""

    def on_ranks(run, args, *_):
        result, out, err = pool_of(3, "cpu").run(captured, run, args)[0]
        sys.stdout.write(out)
        sys.stderr.write(err)
        return result

    monkeypatch.setattr(generate, "run_on_ranks", on_ranks)

    def run(*flags, status=0):
        found, out, err = captured(main, ["generate", "--prompt", PROMPT, "--max-new-tokens", "6", *map(str, flags)])
        assert found == status, err
        return out, err

    return run


def test_sampling_with_a_seed_and_a_system_prompt(base, reply):
    flags = "--temperature", "1.5", "--top-p", "0,9", "--top-k", 20, "--min-p", ".01", "--repetition-penalty", 1.2
    options = {"do_sample": True, "temperature": 1.5, "top_p": 0.9, "top_k": 20, "min_p": 0.01}
    expected = plain_reply(plain(base), base, "Be brief.", 7, repetition_penalty=1.2, **options)
    assert reply("--model", base, "--system", "Be brief.", "--seed", 7, *flags)[0] == expected


@pytest.mark.slow
def test_a_new_seed_is_printed_and_no_temperature_is_greedy(base, reply):
    out, err = reply("--model", base, "--top-k", "-1", "--check")
    seed = int(err.partition("--seed ")[2].split()[0])
    assert out == plain_reply(plain(base), base, seed=seed, do_sample=True, top_k=0) and "check passed" in err
    assert reply("--model", base, "--temperature", 0, "--top-p", 0.9)[0] == plain_reply(plain(base), base)


@pytest.mark.slow
@pytest.mark.parametrize("adds_tokens", [False, True])
def test_an_adapter(adds_tokens, base, reply, tmp_path):
    model, tokenizer = plain(base), transformers.AutoTokenizer.from_pretrained(base)
    if adds_tokens:
        tokenizer.add_tokens([PROMPT])
        tokenizer.save_pretrained(tmp_path)
        model.resize_token_embeddings(len(tokenizer))
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, config).eval()
    model.save_pretrained(tmp_path)
    expected = plain_reply(model, tmp_path if adds_tokens else base, seed=3, do_sample=True)
    assert expected != plain_reply(plain(base), base, seed=3, do_sample=True)
    flags = ["--model", tmp_path] if adds_tokens else ["--adapter", tmp_path, "--check"]
    assert reply(*flags, "--sample", "--seed", 3)[0] == expected


@pytest.mark.slow
@pytest.mark.parametrize("layers, cause", [(1, "missing"), (3, "unexpected")])
def test_an_adapter_for_another_model_is_refused(layers, cause, base, reply, tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM")
    peft.get_peft_model(tiny(num_hidden_layers=layers), config).save_pretrained(tmp_path)
    err = reply("--model", base, "--adapter", tmp_path, status=2)[1]
    assert "doesn't fit" in err and cause in err


@pytest.mark.slow
def test_a_generation_config_changes_only_how_one_reply_is_drawn(base, reply, tmp_path):
    folder = shutil.copytree(base, tmp_path / "own")
    settings = {"do_sample": True, "temperature": 0.0, "num_return_sequences": 2, "return_dict_in_generate": True}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    out, err = reply("--model", folder, "--sample", "--check")
    assert out == plain_reply(plain(base), base) and "--seed" not in err


@pytest.mark.slow
def test_the_check_of_a_quantised_model(base, reply, tmp_path, monkeypatch):
    folder = quantised_files.write(tmp_path, "llama", "fp8 by row", vocab_size=49152)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    out, err = reply("--model", folder, "--check")
    assert out == plain_reply(plain(tmp_path / "plain"), base) and "check passed" in err
    monkeypatch.setattr(generate, "reference_reply", lambda *args: [-1])
    assert "unpacks with transformers' own code" in reply("--model", folder, "--check", status=1)[1]


@pytest.mark.slow
def test_remote_code_runs_only_when_trusted_and_auto_keeps_the_dtype(base, reply, tmp_path, capsys):
    folder = shutil.copytree(base, tmp_path / "own")
    plain(base).bfloat16().save_pretrained(folder)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(REMOTE_CODE)
    capsys.readouterr()
    for command in ["generate", "--model"], ["fit"]:
        assert "pass --trust-remote-code" in refusal([*command, str(folder)], capsys)
    size = f"{sum(each.numel() for each in plain(base).parameters()) * 2:,}"
    assert f"whole model: {size})" in reply("--model", folder, "--trust-remote-code", "--dtype", "auto")[1]
    assert main(["fit", str(folder), "--trust-remote-code", "--ranks", "1"]) == 0
    assert f"rank 0  {size} " in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--temperature", "-1"], "--temperature: must be 0, or"),
        (["--temperature", "inf"], "--temperature: must be 0, or"),
        (["--top-p", "90"], "at most 1"),
        (["--top-k", "0.9"], "a whole number"),
        (["--min-p", "nan"], "from 0 to 1"),
        (["--repetition-penalty", "0"], "1 changes nothing"),
        (["--seed", str(2**64)], "2**64 - 1"),
        (["--revision", "v2"], "only a model on the hub"),
        (["--adapter", "."], "has no adapter_config.json"),
        (["--system", "\udce9"], "the system prompt is not UTF-8"),
    ],
    ids=ascii,
)
def test_bad_values_start_no_ranks(flags, cause, base, capsys, monkeypatch):
    monkeypatch.setattr(generate, "run_on_ranks", lambda *args: pytest.fail("it started ranks"))
    assert cause in refusal(["generate", "--model", str(base), *flags], capsys)


@pytest.mark.slow
@pytest.mark.parametrize(
    "template, cause",
    [(None, "needs a chat template"), ("{{ raise_exception('no') }}", "refuses"), ("{{ messages[-1] }}", "drops")],
)
def test_a_system_prompt_is_never_lost(template, cause, base, tmp_path, capsys):
    shutil.copy(base / "config.json", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(tmp_path)
    assert cause in refusal(["generate", "--model", str(tmp_path), "--system", "Be brief."], capsys)
