import pytest
import torch
import transformers

from sharded.cli import main
from sharded.kernels import native
from tests.commands import ROOT, TORCHRUN, python
from tests.models.models import SMOLLM, tiny


def test_generate_streams_one_process_text_once(capfd):
    status = main(["generate", "--prompt", "Name a colour.", "--max-new-tokens", "8", "--check", "--device", "cpu"])
    printed = capfd.readouterr()
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    chat = [{"role": "user", "content": "Name a colour."}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokens = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    assert (status, printed.out) == (0, tokenizer.decode(tokens, skip_special_tokens=True) + "\n"), printed.err
    weights = "weight bytes a rank: 277,947,648; 269,100,288"
    assert printed.err.startswith("device: cpu, 2 ranks\ntransport: ") and "\nkernels: " in printed.err
    for fact in "on 2 ranks", "tokens/s", weights, "peak RSS bytes a rank", "all_reduce", "check passed":
        assert fact in printed.err


@pytest.mark.slow
@pytest.mark.parametrize("compiles", [False, True])
def test_generate_under_torchrun(tmp_path, compiles):
    tiny(vocab_size=49152, num_hidden_layers=1 if compiles else 2).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(tmp_path)
    flags = "--model", tmp_path, "--max-new-tokens", 4, "--check", *(["--compile"] if compiles else [])
    result = python(*TORCHRUN, "-m", "sharded", "generate", *flags, TORCH_LOGS="recompiles")
    assert result.returncode == 0 and result.stderr.count("check passed") == 1 and result.stdout.strip(), result.stderr
    assert result.stderr.count("compiled in") == int(compiles) and "Recompiling" not in result.stderr


@pytest.mark.slow
def test_an_unknown_model_or_no_network_is_one_line(tmp_path):
    result = python("-m", "sharded", "generate", "--model", "nobody/nothing", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("sharded: can't load the model 'nobody/nothing'")


@pytest.mark.slow
def test_a_missing_weight_is_one_line(tmp_path):
    tiny(vocab_size=49152, tie_word_embeddings=False).model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(tmp_path)
    result = python("-m", "sharded", "generate", "--model", tmp_path, "--device", "cpu")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.splitlines()[-1] == f"sharded: {tmp_path} lacks the weight lm_head.weight"
    assert "Traceback" not in result.stderr


def test_a_model_that_writes_no_text_is_one_line(tmp_path, capsys):
    transformers.ViTConfig().save_pretrained(tmp_path)
    assert main(["generate", "--model", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("is a vit model, but this command needs a causal language model")


@pytest.mark.parametrize(
    "flags",
    [["--ranks", "0"], ["--ranks", "two"], ["--max-new-tokens", "-1"], ["--dtype", "int8"], ["--device", "tpu"]],
)
def test_bad_flags(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", *flags])
    assert flags[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_info_says_why_the_kernels_are_off():
    assert "pure torch, because SHARDED_KERNELS=0" in python("-m", "sharded", "info", SHARDED_KERNELS="0").stdout


def test_info_says_what_is_active_and_why(capsys, monkeypatch):
    monkeypatch.setenv("SHARDED_TRANSPORT", "torch")
    assert main(["info"]) == 0
    report = capsys.readouterr().out
    assert "Gloo, because SHARDED_TRANSPORT=torch" in report and ("native" in report) == (native.cpu is not None)
    monkeypatch.setenv("SHARDED_TRANSPORT", "pigeon")
    assert main(["info"]) == 2 and "SHARDED_TRANSPORT is 'pigeon'" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted({path.name for path in (ROOT / "examples").glob("*.py")} - {"chat.py"}))
def test_examples_run(example):
    file = ROOT / "examples" / example
    result = python(*(TORCHRUN if "Run with: torchrun" in file.read_text() else []), file)
    assert result.returncode == 0 and "matches torch: True" in result.stdout, result.stderr


@pytest.mark.slow
def test_the_chat_example_answers_each_line():
    result = python(ROOT / "examples/chat.py", stdin="What is the capital of France?\nAnd of Italy?\n")
    assert result.returncode == 0 and "Rome" in result.stdout.partition("Paris")[2], result.stderr
