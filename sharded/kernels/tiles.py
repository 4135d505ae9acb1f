"""Products on the CPU for many tokens. A weight is widened a tile at a time, and BLAS does the rest."""

import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded.compat import dispatch_mode_count
from sharded.kernels import native
from sharded.kernels.modes import one_call, opaque, unobserved
from sharded.kernels.packed import Packed, unpacked

_TILE_ELEMENTS = 1 << 20
_LEAST_TILE_ROWS = 512  # BLAS copies all of x for each tile
_INSTRUCTIONS = {torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"), torch.float16: ("amx_fp16",)}
_CAPABILITIES: Any = getattr(torch.cpu, "get_capabilities", dict)() if torch.backends.mkldnn.is_available() else {}

# For these, torch's own product takes several times as long as in fp32.
SLOW_DTYPES = frozenset(dtype for dtype, names in _INSTRUCTIONS.items() if not any(map(_CAPABILITIES.get, names)))

_of_thread = threading.local()


@one_call
@opaque(lambda x, weight, bias, dtype: x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype))
def tiled_linear(x: Tensor, weight: Tensor | Packed, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`F.linear`, with a contiguous result in `dtype`. Autograd must not record it."""
    working, height = torch.float32 if dtype in SLOW_DTYPES else dtype, weight.shape[0]
    x, out = x.to(working), None
    bias = None if bias is None else bias.to(working).expand(height)
    for rows, tile in _tiles(weight, working):
        part = F.linear(x, tile, None if bias is None else bias[rows])
        if len(tile) == height:
            return part.to(dtype).contiguous()
        out = part.new_empty((*x.shape[:-1], height), dtype=dtype) if out is None else out
        out[..., rows] = part
    assert out is not None
    return out


@opaque(lambda x, weight: x.new_empty((*x.shape[:-1], weight.shape[1]), dtype=torch.float32))
def tiled_product(x: Tensor, weight: Tensor | Packed) -> Tensor:
    """`x @ weight`, in fp32. Autograd must not record it."""
    terms = (x[..., rows].float() @ tile for rows, tile in _tiles(weight, torch.float32))
    total = next(terms)
    for term in terms:
        total += term
    return total


def _tiles(weight: Tensor | Packed, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Each overwrites the one before. A dispatch mode may keep what it sees, so it gets one tile of its own."""
    height, width = weight.shape
    if not dispatch_mode_count() and height * width:
        step = min(height, max(_TILE_ELEMENTS // width, _LEAST_TILE_ROWS))
        buffer = _buffer(step * width).view(dtype)[: step * width].view(step, width)
        if _unpack(weight, 0, buffer):
            yield slice(0, step), buffer
            for first in range(step, height, step):
                tile = buffer[: height - first]
                _unpack(weight, first, tile)
                yield slice(first, first + step), tile
            return
    yield slice(None), _whole(weight, dtype) if isinstance(weight, Packed) else weight.to(dtype)


@unobserved
def _whole(weight: Packed, dtype: torch.dtype) -> Tensor:
    out = weight.values.new_empty(weight.shape, dtype=dtype)
    return out if not dispatch_mode_count() and _unpack(weight, 0, out) else unpacked(weight, dtype)


def _unpack(weight: Tensor | Packed, first: int, out: Tensor) -> bool:
    return native.cpu is not None and native.cpu.unpack(weight, first, out, torch.get_num_threads())


def _buffer(count: int) -> Tensor:
    """It is kept, since new memory costs more than filling it."""
    buffer = getattr(_of_thread, "buffer", None)
    if buffer is None or len(buffer) < count:
        with torch.inference_mode(False):
            buffer = _of_thread.buffer = torch.empty(count, dtype=torch.float32, device="cpu")
    return buffer
