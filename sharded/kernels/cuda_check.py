"""Before a CUDA kernel's first use on a device, compares it there with the reference."""

import itertools
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from sharded.kernels import cuda, reference
from sharded.kernels.modes import unobserved
from sharded.kernels.reference import Norm

# (rows, hidden). With and without 16-byte accesses: rows that share a warp, that span warps, that take several
# accesses a thread, and that are too long for registers. That reaches every compiled kernel.
_SHAPES = [(19, 24), (19, 23), (3, 1032), (3, 301), (2, 8200), (2, 32776), (2, 8193)]

_verdicts: dict[tuple[torch.device, torch.dtype], bool] = {}
_failed_devices: set[torch.device] = set()


def is_trusted(device: torch.device, dtype: torch.dtype) -> bool:
    """The check waits for the device, which a graph capture forbids. Until it can run, the answer is no."""
    verdict = _verdicts.get((device, dtype))
    if verdict is not None:
        return verdict
    if device in _failed_devices or is_capturing(device):
        return False
    failure = first_failure(device, dtype)
    _verdicts[device, dtype] = not failure
    if failure:
        _failed_devices.add(device)
        message = f"sharded: using torch's norms on {device} in place of the fused CUDA kernels, because {failure}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return not failure


def is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@unobserved
def first_failure(device: torch.device, dtype: torch.dtype) -> str:
    """What is wrong with the kernels here, or "". It draws no random number from torch's own generators."""
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-4)
    try:
        with torch.no_grad():
            for (rows, hidden), centered in itertools.product(_SHAPES, [False, True]):
                for found, expected in _results(device, dtype, rows, hidden, centered):
                    if not torch.allclose(found.float(), expected.float(), tolerance, tolerance):
                        return f"their result differs from torch's on {rows} rows of {hidden} in {dtype}"
    except RuntimeError as error:  # the driver is too old, or the build has no code for this GPU
        return str(error)
    return ""


def _results(
    device: torch.device, dtype: torch.dtype, rows: int, hidden: int, centered: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(hidden)
    values = torch.randn(2, rows + 1, hidden, generator=generator, dtype=torch.float32, device="cpu").add_(0.5)
    values = values.to(device, dtype)
    (x, residual), (weight, bias) = values[:, 1:], values[:, 0]
    norm = Norm(centered, (hidden,), weight, bias if centered else None, 1e-5, weight_offset=1.0)
    for addend in None, residual:
        yield from zip(cuda.add_norm(x, addend, norm), reference.add_norm(x, addend, norm), strict=True)
    parts, counts = torch.stack([reference.row_statistics(each, norm) for each in (x, residual)]), [hidden, 7]
    yield cuda.row_statistics(x, norm), parts[0]
    yield cuda.apply_statistics(x, parts, counts, norm), reference.apply_statistics(x, parts, counts, norm)
    operands = residual, x, x, norm, (True, True)
    yield from zip(cuda.norm_gradients(*operands), reference.norm_gradients(*operands), strict=True)
