"""The GPU scripts, as far as they go without a GPU."""

import os
import subprocess
import sys

import pytest
import torch

from tests.gpu.toolkit import ROOT, run


def gpu_check(**environment):
    script = ROOT / "tools/gpu_check.sh"
    return subprocess.run([script], env=os.environ | environment, capture_output=True, text=True, timeout=120)


def program(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_check_fails_without_a_gpu():
    result = gpu_check(PYTHON=sys.executable)
    assert result.returncode == 1 and "torch sees a GPU: FAILED" in result.stdout and "== build" not in result.stdout


def test_the_check_goes_on_after_a_failure_and_keeps_its_deadline(tmp_path):
    program(tmp_path / "compute-sanitizer", "exit 0")
    python = program(tmp_path / "python", 'case "$*" in *test_kernels*) exit 1;; *gpu_bench*) exec sleep 60;; esac')
    result = gpu_check(PYTHON=python, PATH=f"{tmp_path}:{os.environ['PATH']}", GPU_CHECK_SECONDS="4")
    assert result.returncode == 1
    for line in "kernel tests: FAILED", "racecheck: passed", "multi-rank tests: passed", "bandwidth: RAN OUT OF TIME":
        assert line in result.stdout


def test_the_benchmark_prints_its_table():
    table = run(sys.executable, ROOT / "tools/gpu_bench.py", "--device=cpu", "--no-compile", "--sizes", "4x64")
    assert (
        "torch.compile" in table and [line.split()[0] for line in table.splitlines() if "eager" in line] == ["4x64"] * 2
    )
