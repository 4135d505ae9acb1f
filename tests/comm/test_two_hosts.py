import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sharded.comm.transports import shared_file
from tools.tables import scaling_table

ROOT = Path(__file__).parents[2]


def can_make_hosts():
    if shared_file.why_unavailable() or not (shutil.which("ip") and shutil.which("unshare")):
        return False
    return subprocess.run(["unshare", "--net", "--mount", "--pid", "true"], capture_output=True).returncode == 0


@pytest.mark.slow
@pytest.mark.skipif(not can_make_hosts(), reason="this needs root, iproute2 and shared memory")
@pytest.mark.timeout(600)
def test_a_mesh_spans_two_hosts_until_the_link_is_cut():
    command = [sys.executable, ROOT / "tools/checks/two_hosts.py", "--mesh-only"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=590)
    assert result.returncode == 0, result.stderr
    assert "core axis used shm" in result.stdout and "host axis used gloo" in result.stdout
    for rank in range(4):
        assert f"failed on rank {rank}: a rank did not arrive, or can't be reached" in result.stdout


def test_the_modelled_table_is_current():
    assert scaling_table.table() in (ROOT / "docs/performance.md").read_text()
