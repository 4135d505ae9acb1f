"""RMSNorm and LayerNorm: over whole rows, with the residual add fused in, and in two halves for split rows.

Each function picks a kernel or the reference by itself. Shapes and dtypes are the same either way, so ranks that
choose differently still run the same collectives.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sharded.kernels import cuda, cuda_check, native, reference
from sharded.kernels.modes import compiler, one_call
from sharded.kernels.native import address, checked_address, dense
from sharded.kernels.norm_backward import run_kernel
from sharded.kernels.reference import Norm, statistics_dtype

__all__ = ["Norm", "add_norm", "apply_statistics", "norm_gradients", "row_statistics", "statistics_dtype"]


def _runs_on_cuda(x: Tensor, residual: Tensor | None, norm: Norm) -> bool:
    return cuda.accepts(x, residual, norm) and not compiler() and cuda_check.is_trusted(x.device, x.dtype)


@one_call
def add_norm(
    x: Tensor, residual: Tensor | None, norm: Norm, out: Tensor | None = None, total: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns (norm(x + residual), x + residual). Without a residual, the sum is `x` itself.

    `out` receives the first, and `total` the sum with a residual. Each is contiguous, like `x` in shape, dtype and
    device, and overlaps no input.
    """
    if residual is not None and residual.shape != x.shape:
        raise RuntimeError(f"a norm of {list(x.shape)} got a residual of {list(residual.shape)}")
    if norm.is_native(x, residual):
        return _add_norm_on_cpu(x, residual, norm, out, total)
    if _runs_on_cuda(x, residual, norm):
        return cuda.add_norm(x, residual, norm, out, total)
    normed, summed = reference.add_norm(x, residual, norm)
    return _into(out, normed), _into(total, summed)


def _into(buffer: Tensor | None, result: Tensor) -> Tensor:
    if buffer is None:
        return result
    checked_address(buffer, result.numel(), result.dtype, result.device)  # refuses what the kernels do
    return buffer.copy_(result)


def _add_norm_on_cpu(
    x: Tensor, residual: Tensor | None, norm: Norm, out: Tensor | None, total: Any
) -> tuple[Tensor, Tensor]:
    rows = dense(x)
    if out is None:
        out = torch.empty_like(rows)
    if residual is not None:
        residual, total = dense(residual), torch.empty_like(rows) if total is None else total
    arguments, _alive = norm.for_native()
    count, dtype = x.numel(), x.dtype
    native.cpu.add_norm(
        native.DTYPE_CODES[dtype],
        arguments,
        count // arguments[1],
        rows.data_ptr(),
        address(residual),
        0 if residual is None else checked_address(total, count, dtype, native.CPU),
        checked_address(out, count, dtype, native.CPU),
        torch.get_num_threads(),
    )
    return out, x if residual is None else total


def norm_gradients(
    gradient: Tensor, of_total: Tensor | None, total: Tensor, norm: Norm, wanted: Sequence[bool]
) -> tuple:
    """The gradients of the sum, the weight and the bias, from those of the normed rows and of the sum itself.

    `wanted` says which of the last two to compute. They are in fp32 or wider.
    """
    operands = gradient, of_total, total, norm, wanted
    if of_total is None or of_total.dtype is total.dtype:
        if norm.is_native(total, gradient):
            return run_kernel(lambda *job: native.cpu.norm_backward(*job, torch.get_num_threads()), 64, *operands)
        if _runs_on_cuda(total, gradient, norm):
            return cuda.norm_gradients(*operands)
    return reference.norm_gradients(*operands)


@one_call
def row_statistics(x: Tensor, norm: Norm) -> Tensor:
    """Of this rank's part of each row: its mean and variance stacked, or its mean square alone."""
    return (cuda if _runs_on_cuda(x, None, norm) else reference).row_statistics(x, norm)


@one_call
def apply_statistics(x: Tensor, statistics: Tensor, counts: Sequence[int], norm: Norm) -> Tensor:
    """Normalises this rank's part of each row, given every part's `row_statistics` and element count."""
    use_kernel = _runs_on_cuda(x, None, norm) and len(counts) <= native.cuda.MAX_PARTS
    return (cuda if use_kernel else reference).apply_statistics(x, statistics, counts, norm)
