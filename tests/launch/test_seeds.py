"""The ranks of a pool draw the same numbers."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.forked import forked_pool
from tests.oracle import shard, whole


def draw():
    values = torch.arange(40.0).view(5, 8)
    weight, layer = torch.randn(8, 3), torch.nn.Linear(8, 3)
    torch.testing.assert_close(whole(shard(values, 1) @ weight), values @ weight)
    torch.testing.assert_close(whole(layer(shard(values, 0))), layer(values))
    return torch.rand(4).tolist(), np.random.rand(), random.random()


def test_ranks_share_a_seed_that_is_new_at_each_start():
    draws = []
    for _ in range(2):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        with forked_pool(2) as pool:
            first, second = pool.run(draw)
        assert first == second
        draws.append(first)
    assert all(earlier != later for earlier, later in zip(*draws, strict=True))


SCRIPT = """
import torch

drawn = torch.rand(4).tolist()
torch.manual_seed(7)

import sharded

def main():
    return drawn, torch.rand(4).tolist()

if __name__ == "__main__":
    first, second = sharded.spawn(main, 2, device="cpu")
    assert first == second
    assert first[0] != drawn
    assert first[1] == torch.rand(4).tolist()
"""


@pytest.mark.slow
def test_the_top_level_of_a_script_draws_alike_and_keeps_its_own_seed(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
