"""A process for a sanitizer to watch: `python -m tests.gpu.sanitized [SOUND_EMULATOR FAULTY_EMULATOR]`.

With no arguments it runs on a GPU, for compute-sanitizer.
"""

import sys

import torch

from sharded.kernels import cuda_check
from tests.gpu import emulator
from tests.gpu.checks import DTYPES, check_misaligned, check_size

FINISHED = "the sound kernels finished"


def run_small_shapes():
    torch.manual_seed(0)
    device = torch.empty(0).device
    for dtype in DTYPES:
        assert cuda_check.is_trusted(device, dtype)  # first, or its launches would count as those of a norm
        for rows, hidden in (0, 8), (3, 1), (19, 24), (5, 111), (3, 1032):
            check_size(rows, hidden, dtype)
        check_misaligned(2, 8, dtype)
    for hidden, dtype in (4097, torch.float16), (8193, torch.bfloat16), (8200, torch.bfloat16), (16388, torch.float32):
        check_size(1, hidden, dtype)
    print(FINISHED, file=sys.stderr, flush=True)


def main(sound=None, faulty=None):
    if sound is None:
        with torch.device("cuda"):
            return run_small_shapes()
    with emulator.emulating(sound) as state:
        state.shared_limit = 24 * 1024  # so that long rows reach the stash's end
        run_small_shapes()
    with emulator.emulating(faulty):
        check_size(1, 301, torch.float32)


if __name__ == "__main__":
    main(*sys.argv[1:])
