"""Prints the peak memory of `sharded compare` for dumps of 100 and 1,000 tensors: python -m tests.debug.memory"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from tests.debug.folders import save


def peak_megabytes(*arguments):
    code = "import sys, sharded.cli as c; assert not c.main(sys.argv[1:]); print(c.generate.peak_rss())"
    output = subprocess.check_output([sys.executable, "-c", code, *map(os.fspath, arguments)], text=True, timeout=900)
    return int(output.split()[-1]) / 2**20


if __name__ == "__main__":
    x = torch.randn(256, 1024)
    for count in 1, 100, 1000:
        with tempfile.TemporaryDirectory() as folder:
            one, three = Path(folder, "one"), Path(folder, "three")
            for index in range(count):
                save(one, index, x, index=index)
                for rank, piece in enumerate(x.chunk(3, 1)):
                    save(
                        three, index, piece.clone(), "t h[tp]", {"tp_rank": rank, "tp_size": 3}, rank=rank, index=index
                    )
            print(f"{count} tensors, {2 * count} MiB: peak {peak_megabytes('compare', one, three):.0f} MiB")
