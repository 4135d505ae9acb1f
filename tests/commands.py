"""Runs Python as a user would, from the project's root."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests/fixtures"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def python(*arguments, stdin=None, **environment):
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | environment
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=170, env=environment, cwd=ROOT)
