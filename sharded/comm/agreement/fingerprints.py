"""Short stand-ins for values: exact ones, and sketches, which tell rounding from a real difference."""

import ctypes
import hashlib
from array import array
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded.kernels.native import as_bytes

# As in csrc/sketch.h.
_LANES, _WEIGHT_COUNT, _FOR_NON_FINITE, _CLAMP = 16, 4096, 1.5, 8.0
SUMS, POINT = 2 * _LANES, 2 * _LANES + 2  # the numbers in a sketch, and in its point
_NUMBERS = array("h", hashlib.shake_128(b"sketch").digest(2 * _WEIGHT_COUNT))
WEIGHTS = array("f", [number / 65536 + (0.5 if number > 0 else -0.5) for number in _NUMBERS])
_ROWS_AT_ONCE = 256

# As a share of a tensor's norm. The first is half a step of bf16, since a wider tensor may be a copy of such a one.
_ROUNDING, _ROUNDING_OF_SUMS = 0.004, 1e-12
_ROUNDING_8_BITS, ROUNDING_OF_NUMBERS = 0.1, 1e-4

_WORDS = 127  # odd, so that flipping every sign changes a sum of that many words
_MOST_HASHED_BYTES = 1 << 20

_weights = torch.frombuffer(WEIGHTS, dtype=torch.float32)


def digest(facts: Any) -> str:
    """For facts that would make a long message."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def checksum(tensor: Tensor) -> str:
    """Of every bit. A large tensor has short sums hashed in place of its bytes, so that little leaves a GPU."""
    if tensor.is_meta:
        return "none"
    data = as_bytes(tensor.detach().as_subclass(Tensor))
    if len(data) > _MOST_HASHED_BYTES:
        data = data.clone() if data.storage_offset() % 4 else data
        end = len(data) - len(data) % (4 * _WORDS)
        sums = data[:end].view(torch.int32).view(-1, _WORDS).sum(1, dtype=torch.int32)
        data = torch.cat([as_bytes(sums), data[end:]])
    return hashlib.sha256(bytes_of(data)).hexdigest()[:16]


def bytes_of(tensor: Tensor) -> bytes:
    data = as_bytes(tensor.cpu())
    return ctypes.string_at(data.data_ptr(), len(data))


def rounding_of(dtype: torch.dtype) -> float:
    if not (dtype.is_floating_point or dtype.is_complex):
        return _ROUNDING_OF_SUMS
    return max(_ROUNDING, 2 * torch.finfo(dtype).eps) if dtype.itemsize > 1 else _ROUNDING_8_BITS


def sample(tensor: Tensor, count: int) -> Tensor:
    """That many elements, evenly spread from the first to the last."""
    if tensor.is_floating_point() and tensor.itemsize == 1:  # which `take` lacks
        return sample(tensor.view(torch.uint8), count).view(tensor.dtype)
    last = tensor.numel() - 1
    return tensor.take(torch.arange(0, count * last, last, device=tensor.device) // (count - 1))


def sketches(rows: Tensor) -> Tensor:
    """For each row, sums in each of which every 16th element counts with a weight that looks random.

    Two sketches are about as far apart, for their length, as their rows are. The second half sums the elements after
    clamping them, so that a few large ones, such as a mask's, can't hide a difference in the others.
    """
    if rows.is_complex():
        rows = torch.view_as_real(rows.resolve_conj()).flatten(1)
    weights = _weights_on(rows.device)
    width = min(_WEIGHT_COUNT, rows.shape[1] + -rows.shape[1] % _LANES)
    totals = []
    for index, block in enumerate(rows.split(_ROWS_AT_ONCE * width, 1)):
        finite = block.double().nan_to_num(_FOR_NON_FINITE, _FOR_NON_FINITE, _FOR_NON_FINITE)
        lines = F.pad(finite, (0, -block.shape[1] % width)).unflatten(1, (-1, width))
        both = torch.stack([lines, lines.clamp(-_CLAMP, _CLAMP)], 1)
        totals.append(weights[index * _ROWS_AT_ONCE % _WEIGHT_COUNT :][: lines.shape[1]] @ both)
    return (sum(totals[1:], totals[0]) * weights[:width]).unflatten(2, (-1, _LANES)).sum(2).flatten(1)


def _weights_on(device: torch.device) -> Tensor:
    """A copy that is kept on a GPU could lie in a CUDA graph's pool, which reuses its memory."""
    global _weights
    if device.type == "cuda" and not _weights.is_pinned():
        _weights = _weights.pin_memory()
    return _weights.to(device, non_blocking=True).double()


def points(sketches: Tensor, rounding: float) -> Tensor:
    """Each sketch's direction and the logarithm of its length, scaled so that rounding moves a point by less than 1.

    So points of any tensors can be added up, and a real difference in one of them still shows in the sum.
    """
    halves = sketches.unflatten(-1, (2, _LANES))
    largest = halves.abs().amax(-1, keepdim=True).clamp(1e-300)  # or squares could overflow
    scaled = halves / largest
    length = torch.linalg.vector_norm(scaled, dim=-1, keepdim=True).clamp(1)
    return torch.cat([scaled / length, (length * largest).log()], -1).flatten(-2).nan_to_num(0, 0, 0) / (
        rounding * 2**0.5
    )


def are_apart(first: Tensor, others: Tensor) -> Tensor:
    return torch.linalg.vector_norm(others - first, dim=-1) > 1
