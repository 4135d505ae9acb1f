"""The native transport under GCC's sanitizers, which must pass it, and then catch a fault that we plant."""

import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="this needs g++ on Linux")

CSRC = Path(__file__).parents[2] / "sharded/csrc"
UNORDERED = ("channel.cpp", "published.store(steps_)", "published.store(steps_, std::memory_order_relaxed)")
SMALL_BOXES = ("channel.h", "kBoxBytes = 1 << 20", "kBoxBytes = 1 << 12")  # so that small tensors stream
OVERRUN = ("collectives.cpp", "incoming[peer].bytes - first, lane_bytes", "incoming[peer].bytes + 4, lane_bytes")


def stress(program, *arguments):
    # Older sanitizers can't lay out their memory under the wide address randomisation of newer kernels.
    fixed = ["setarch", platform.machine(), "-R"]
    usable = shutil.which("setarch") and subprocess.run([*fixed, "true"], capture_output=True).returncode == 0
    command = [*(fixed if usable else []), program, *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=120, env={**os.environ, "TSAN_OPTIONS": "halt_on_error=1"}
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sanitizers", "fault", "report"),
    [
        ("address,undefined", OVERRUN, "AddressSanitizer: heap-buffer-overflow"),
        ("thread", UNORDERED, "ThreadSanitizer: data race"),
    ],
    ids=["address-and-undefined", "thread"],
)
def test_the_transport_is_clean_and_a_planted_fault_is_caught(tmp_path, sanitizers, fault, report):
    def compile_to(name, *inputs):
        flags = ["-std=c++17", "-pthread", "-Wno-psabi", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
        subprocess.run(["g++", *flags, *inputs, "-o", tmp_path / name], check=True, timeout=170)
        return tmp_path / name

    def edit(name, old, new, into):
        assert old in (CSRC / name).read_text()
        (tmp_path / into).write_text((CSRC / name).read_text().replace(old, new))

    shutil.copytree(CSRC, tmp_path, dirs_exist_ok=True)
    shutil.copy(Path(__file__).with_name("stress.cpp"), tmp_path)
    edit(*SMALL_BOXES, into="channel.h")
    edit(*fault, into="planted.cpp")
    sources = [tmp_path / f"{name}.cpp" for name in ("stress", "rows_portable", "planted", "channel", "collectives")]
    with ThreadPoolExecutor(2) as threads:
        objects = dict(threads.map(lambda path: (path.name, compile_to(f"{path.stem}.o", "-c", path)), sources))

    program = compile_to("sound", *(path for source, path in objects.items() if source != "planted.cpp"))
    for arguments in ["400"], ["56", "garbage"]:
        result = stress(program, *arguments)
        assert (result.returncode, result.stdout, result.stderr) == (0, "finished\n", "")
    result = stress(compile_to("faulty", *(path for source, path in objects.items() if source != fault[0])), "10")
    assert result.returncode != 0 and report in result.stderr, result.stderr
