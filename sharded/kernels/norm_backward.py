"""The buffers of the kernels for a norm's backward, which are the same for the CPU and for CUDA."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sharded.kernels.native import DTYPE_CODES, address, checked_address, dense
from sharded.kernels.reference import Norm


def run_kernel(
    kernel: Callable[[int, tuple], None],
    most_runs: int,
    gradient: Tensor,
    of_total: Tensor | None,
    total: Tensor,
    norm: Norm,
    wanted: Sequence[bool],
) -> tuple:
    """The kernel adds up each run of rows by itself. Only the number of rows decides the order of the sums."""
    arguments, _alive = norm.for_native()
    count, device = total.numel(), total.device
    rows = count // arguments[1]
    rows_in_run = max(4, -(-rows // most_runs))
    inputs = [None if each is None else dense(each) for each in (total, gradient, of_total)]
    of_input = torch.empty_like(total, memory_format=torch.contiguous_format)
    shape = -(-rows // rows_in_run), *norm.shape
    terms = [total.new_empty(shape, dtype=torch.float32) if is_wanted else None for is_wanted in wanted]
    buffers = (0 if each is None else checked_address(each, count, total.dtype, device) for each in (*inputs, of_input))
    kernel(DTYPE_CODES[total.dtype], (arguments, rows, rows_in_run, *buffers, *map(address, terms)))
    return of_input, *(None if each is None else each.sum(0) for each in terms)
