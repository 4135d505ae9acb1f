"""The kernels in the emulator under GCC's sanitizers, which must pass them, and then catch a fault that we plant."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

from tests.gpu import emulator
from tests.gpu.sanitized import FINISHED, run_small_shapes
from tests.gpu.toolkit import ROOT, run, tool

OVERRUN = ("if (at < end_) visit(i, at);", "if (at <= end_) visit(i, at);")
NO_BARRIER = ("__syncthreads();", "")


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("sanitizers", "library", "fault", "report"),
    [
        ("address,undefined", "libasan.so", OVERRUN, "AddressSanitizer: heap-buffer-overflow"),
        ("thread", "libtsan.so", NO_BARRIER, "ThreadSanitizer: data race"),
    ],
    ids=["address-and-undefined", "thread"],
)
def test_the_kernels_are_clean_and_a_planted_fault_is_caught(tmp_path, sanitizers, library, fault, report):
    flags = ["-O0", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    builds = emulator.build(tmp_path / "sound", flags), emulator.build(tmp_path / "faulty", flags, fault)
    environment = {
        # The sanitizer must be loaded first, and finds C++'s exception functions only if they are there by then.
        "LD_PRELOAD": " ".join(
            run(tool("g++"), f"-print-file-name={name}").strip() for name in (library, "libstdc++.so")
        ),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "TSAN_OPTIONS": "halt_on_error=1",
        "OMP_NUM_THREADS": "1",
    }
    command = ["env", *map("=".join, environment.items()), sys.executable, "-m", "tests.gpu.sanitized", *builds]
    # Older sanitizers can't lay out their memory under the wide address randomisation of newer kernels.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    if shutil.which("setarch") and subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode == 0:
        command = fixed_addresses + command
    result = subprocess.run(command, cwd=ROOT, env=os.environ, capture_output=True, text=True, timeout=400)
    sound, finished, faulty = result.stderr.partition(FINISHED)
    assert finished and "Sanitizer" not in sound and "runtime error" not in sound, result.stderr
    assert result.returncode != 0 and report in faulty and "norm_kernel" in faulty, faulty


@pytest.mark.slow
def test_the_watched_program_runs_in_a_process_that_has_not_checked_the_kernels(emulator_path):
    """That is how compute-sanitizer starts it."""
    with emulator.emulating(emulator_path, trusted=False):
        run_small_shapes()
