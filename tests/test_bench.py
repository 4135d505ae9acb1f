"""The parts of the benchmark that would give a wrong figure if they were wrong."""

import json
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

from tools.benchmarks import llama_cpp, models


def test_decoding_is_timed_without_the_prefill():
    def generate(ids, streamer, **options):
        streamer.times += [0, 100, 101, 103, 106]  # the prompt, the first token, and three steps
        return ids

    ids, seconds = models.generate(SimpleNamespace(generate=generate), batch=3, prompt_tokens=5)
    assert (ids.shape, seconds) == ((3, 5), 2)


@pytest.mark.parametrize(("contenders", "oracle"), [(["a", "wrong"], ""), (["wrong"], "a")])
def test_a_race_refuses_a_wrong_result(contenders, oracle):
    pool = SimpleNamespace(run=lambda work, contender: [work(contender)])
    with pytest.raises(AssertionError, match="not close"):
        models.race(pool, lambda name: (torch.tensor(float(name == "wrong")), 1), contenders, 1, oracle=oracle)


@pytest.mark.parametrize("batch", [1, 8])
def test_llama_cpp_is_timed_with_its_faster_attention(batch):
    def run(command, **options):
        runs = [8, 16, 80] if command[command.index("-fa") + 1] == "1" else [24, 24, 24]
        reports = [{"samples_ns": [each * 1e9 for each in runs]}] if batch == 1 else [{"t_tg": each} for each in runs]
        return subprocess.CompletedProcess(command, 0, "\n".join(["a log line", *map(json.dumps, reports)]), "")

    with mock.patch("subprocess.run", run):
        assert llama_cpp.timer("model.gguf", batch, 7)() == 2


@pytest.mark.slow
@pytest.mark.skipif(bool(llama_cpp.why_missing()), reason=llama_cpp.why_missing())
def test_llama_cpp_runs_the_file_that_we_write(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 256}
    config = transformers.LlamaConfig(num_attention_heads=2, num_key_value_heads=1, **sizes)
    llama_cpp.write(transformers.LlamaForCausalLM(config), tmp_path / "model.gguf")
    for batch in 1, 2:
        assert llama_cpp.timer(tmp_path / "model.gguf", batch, 7)() > 0
    with pytest.raises(RuntimeError, match="llama-bench failed"):
        llama_cpp.timer(tmp_path / "missing.gguf", 1, 7)
