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
SUMS, _WEIGHT_COUNT, _FOR_NON_FINITE = 16, 4096, 1.5
_NUMBERS = array("h", hashlib.shake_128(b"sketch").digest(2 * _WEIGHT_COUNT))
WEIGHTS = array("f", [number / 65536 + (0.5 if number > 0 else -0.5) for number in _NUMBERS])
_ROWS_AT_ONCE = 256

# As a share of a tensor's norm. The first is one step of bf16, since a wider tensor may be a copy of such a one.
_ROUNDING, _ROUNDING_16_BITS, _ROUNDING_OF_SUMS = 0.004, 0.03, 1e-12
ROUNDING_OF_NUMBERS = 1e-4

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
    return _ROUNDING if dtype.to_real().itemsize > 2 else _ROUNDING_16_BITS


def sample(tensor: Tensor, count: int) -> Tensor:
    """That many elements, of a tensor with at least twice as many. The step is odd, so that they meet many columns."""
    step = (tensor.numel() // count - 1) | 1
    if tensor.is_contiguous():
        return tensor.view(-1)[: step * count : step]
    return tensor.take(torch.arange(0, step * count, step, device=tensor.device))


def sketches(rows: Tensor) -> Tensor:
    """`SUMS` sums for each row, in each of which every `SUMS`-th element counts with a weight that looks random.

    Two sketches are about as far apart, for their length, as their rows are.
    """
    if rows.is_complex():
        rows = torch.view_as_real(rows.resolve_conj()).flatten(1)
    weights = _weights_on(rows.device)
    width = min(_WEIGHT_COUNT, rows.shape[1] + -rows.shape[1] % SUMS)
    totals = []
    for index, block in enumerate(rows.split(_ROWS_AT_ONCE * width, 1)):
        finite = block.double().nan_to_num(_FOR_NON_FINITE, _FOR_NON_FINITE, _FOR_NON_FINITE)
        lines = F.pad(finite, (0, -block.shape[1] % width)).unflatten(1, (-1, width))
        totals.append(weights[index * _ROWS_AT_ONCE % _WEIGHT_COUNT :][: lines.shape[1]] @ lines)
    return (sum(totals[1:], totals[0]) * weights[:width]).unflatten(1, (-1, SUMS)).sum(1)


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
    largest = sketches.abs().amax(-1, keepdim=True).clamp(1e-300)  # or squares could overflow
    scaled = sketches / largest
    length = scaled.norm(dim=-1, keepdim=True).clamp(1)
    return torch.cat([scaled / length, (length * largest).log()], -1).nan_to_num(0, 0, 0) / rounding


def are_apart(first: Tensor, others: Tensor) -> Tensor:
    return (others - first).norm(dim=-1) > 1
