"""The GPU scripts, as far as they go without a GPU."""

import os
import re
import subprocess
import sys

import pytest
import torch.distributed as dist

from tests.forked import preloaded_pool
from tests.gpu import smoke
from tests.gpu.toolkit import ROOT, run


def gpu_check(*parts, **environment):
    command = [ROOT / "tools/gpu_check.sh", *parts]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_the_check_fails_without_a_gpu():
    result = gpu_check(PYTHON=sys.executable, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1 and "a GPU is usable: FAILED" in result.stdout and "== build" not in result.stdout


@pytest.mark.slow
def test_the_smoke_part_passes_its_rehearsal():
    result = gpu_check("--rehearse", "smoke", PYTHON=sys.executable)
    verdicts = re.findall(r"^(\w+) \(\d+ s\): (.*)", result.stdout, re.MULTILINE)
    assert verdicts == [(name, "passed") for name in smoke.CHECKS] and result.returncode == 0, result.stderr


def act(name, folder):
    if dist.get_rank() == 0 and name == "exits":
        os._exit(1)
    assert name != "fails", "a wrong result"


@pytest.mark.slow
def test_the_smoke_part_goes_on_after_a_failure(capsys, monkeypatch):
    monkeypatch.setattr("sharded.Pool", lambda size, **options: preloaded_pool(size))
    assert smoke.run_all(["fails", "passes", "exits", "passes"], rehearses=True, run=act) == 2
    verdicts = [line.split(": ")[1:3] for line in capsys.readouterr().out.splitlines()]
    assert verdicts == [["FAILED", "AssertionError"], ["passed"], ["FAILED", "CollectiveError"], ["passed"]]


def test_an_unknown_part_is_refused():
    for part in "finish", "kernels hosts", "":
        result = gpu_check("ranks2", part, PYTHON=sys.executable)
        assert (result.returncode, result.stdout) == (2, "") and "the parts are: smoke kernels" in result.stderr


@pytest.mark.slow
def test_the_model_benchmark_prints_its_table():
    table = run(
        sys.executable, "-m", "tools.benchmarks.gpu_model_bench", "--device=cpu", "--layers=1", "--ranks=8", cwd=ROOT
    )
    rows = [line.split() for line in table.splitlines() if line.endswith("x")]
    assert [row[:2] for row in rows] == [["8", "decode"], ["8", "prefill"]] and all(len(row) == 7 for row in rows)


@pytest.mark.slow
def test_the_benchmark_prints_its_table():
    table = run(
        sys.executable, "-m", "tools.benchmarks.gpu_bench", "--device=cpu", "--no-compile", "--sizes", "4x64", cwd=ROOT
    )
    assert (
        "torch.compile" in table and [line.split()[0] for line in table.splitlines() if "eager" in line] == ["4x64"] * 2
    )
