"""Launches the CUDA norm kernels.

Nothing here waits for the device, and all memory comes from torch, so a CUDA graph can capture these functions.
Their meaning is that of their namesakes in `norm`.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from sharded import compat
from sharded.kernels import native
from sharded.kernels.native import address, checked_address, dense
from sharded.kernels.norm_backward import run_kernel
from sharded.kernels.reference import Norm

# The numbering of Stage in csrc/cuda/norm.h.
_WHOLE, _MEASURE, _APPLY = range(3)


def is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def accepts(x: Tensor, residual: Tensor | None, norm: Norm) -> bool:
    usable = native.cuda is not None and is_on_gpu(x) and x.dtype in native.KERNEL_DTYPES and 0 not in norm.shape
    return usable and norm.keeps_dtype(x, residual)


def _as_rows(tensor: Tensor, hidden: int) -> tuple[Tensor, int]:
    """A tensor that starts at the first row, and the distance between rows. It is a copy only if it has to be."""
    if not tensor.is_contiguous() and not tensor.is_neg():
        tensor = tensor.reshape(-1, hidden)
        if tensor.stride(1) == 1:
            return tensor, tensor.stride(0)
    return dense(tensor), hidden


def _launch(
    stage: int,
    x: Tensor,
    norm: Norm,
    *,
    residual: Tensor | None = None,
    total: Tensor | None = None,
    out: Tensor | None = None,
    statistics: Tensor | None = None,
    shares: tuple[float, ...] = (),
) -> None:
    # Copies made here may be freed before the kernel runs: torch reuses memory only later on the same stream.
    arguments, _alive = norm.for_native()
    hidden, index = arguments[1], x.get_device()
    rows, like_x = x.numel() // hidden, (x.numel(), x.dtype, x.device)
    numbers_per_row = 2 if norm.centered else 1
    statistics_count = max(len(shares), 1) * numbers_per_row * rows
    x, x_stride = _as_rows(x, hidden)
    residual, residual_stride = (None, 0) if residual is None else _as_rows(residual, hidden)
    with torch.cuda.device(index):
        native.cuda.launch(
            compat.current_cuda_stream(index),
            stage,
            native.DTYPE_CODES[x.dtype],
            arguments,
            rows,
            x.data_ptr(),
            x_stride,
            address(residual),
            residual_stride,
            0 if total is None else checked_address(total, *like_x),
            0 if out is None else checked_address(out, *like_x),
            0 if statistics is None else checked_address(statistics, statistics_count, torch.float32, x.device),
            shares,
        )


def _new_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def add_norm(
    x: Tensor, residual: Tensor | None, norm: Norm, out: Tensor | None = None, total: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if out is None:
        out = _new_like(x)
    if total is None and residual is not None:
        total = _new_like(x)
    _launch(_WHOLE, x, norm, residual=residual, total=total, out=out)
    return out, x if total is None else total


def row_statistics(x: Tensor, norm: Norm) -> Tensor:
    statistics = x.new_empty(norm.statistics_shape(x), dtype=torch.float32)
    _launch(_MEASURE, x, norm, statistics=statistics)
    return statistics


def apply_statistics(x: Tensor, statistics: Tensor, counts: Sequence[int], norm: Norm) -> Tensor:
    out, hidden = _new_like(x), sum(counts)
    # The shares travel as kernel arguments, since a tensor of them would be a copy from the host.
    _launch(_APPLY, x, norm, out=out, statistics=dense(statistics), shares=tuple(count / hidden for count in counts))
    return out


def norm_gradients(
    gradient: Tensor, of_total: Tensor | None, total: Tensor, norm: Norm, wanted: Sequence[bool]
) -> tuple:
    index = total.get_device()
    with torch.cuda.device(index):
        kernel = partial(native.cuda.norm_backward, compat.current_cuda_stream(index))
        return run_kernel(kernel, 1024, gradient, of_total, total, norm, wanted)  # a block for each run
