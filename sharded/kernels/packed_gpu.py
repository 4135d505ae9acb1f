"""Products of a few tokens with packed weights on a GPU, in torch's own kernels.

Its scaled fp8 product is not among them, since that needs the activations rounded to fp8 too.
"""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from sharded import compat
from sharded.kernels.cuda_check import is_capturing
from sharded.kernels.packed import Packed, per_byte, unpacked

MOST_TOKENS = 16  # with more, unpacking the layer costs little beside its product

Kernel = Callable[[Tensor, Packed], Tensor]
_verdicts: dict[tuple[Kernel, torch.device, torch.dtype], bool] = {}


def few_tokens_linear(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor | None:
    """None unless torch has a kernel for these operands."""
    kernel = kernel_for(x, weight)
    if kernel is None or not is_trusted(kernel, x.device, x.dtype):
        return None
    out = kernel(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], -1)
    return out if bias is None else out + bias


def kernel_for(x: Tensor, weight: Packed) -> Kernel | None:
    rows, columns = weight.shape
    if not rows or not 0 < x.numel() <= MOST_TOKENS * columns or weight.block_rows != 1:
        return None
    if weight.code == "int8" and weight.zeros is None and weight.block_columns >= columns:
        return _int8_linear if x.dtype is not torch.float64 and columns % 32 == 0 else None
    is_in_tiles = (
        weight.block_columns in (32, 64, 128, 256) and rows % 8 == columns % max(128, weight.block_columns) == 0
    )
    return _int4_linear if weight.code == "int4" and x.dtype is torch.bfloat16 and is_in_tiles else None


def _int8_linear(x: Tensor, weight: Packed) -> Tensor:
    return compat.int8_product(x.float().contiguous(), weight.values, weight.scale.float().flatten()).to(x.dtype)


def _int4_linear(x: Tensor, weight: Packed) -> Tensor:
    """The kernel wants an order of its own. Keeping a copy in that order would double the weight's memory."""
    scale = weight.scale.float()
    offset = torch.zeros_like(scale) if weight.zeros is None else -weight.zeros.float() * scale
    table = torch.stack([scale.T, offset.T], -1).to(x.dtype).contiguous()
    swapped = x.unflatten(1, (-1, 2)).flip(-1).flatten(1).contiguous()  # it reads a byte's high half first
    return compat.int4_product(swapped, compat.int4_tiles(weight.values, 8), weight.block_columns, table)


def few_rows_grouped(x: Tensor, weights: Packed, offsets: Tensor) -> Tensor:
    """Unpacks a matrix for each row. The host reads no offset, so a CUDA graph can hold this."""
    matrices = (torch.arange(len(x), device=x.device)[:, None] >= offsets).sum(1)
    picked = unpacked(weights.matrices(matrices.clamp(max=len(offsets) - 1)), x.dtype)
    return torch.bmm(picked, x[:, :, None])[:, :, 0].masked_fill((matrices == len(offsets))[:, None], 0)


def is_trusted(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> bool:
    """Torch's kernels are private, and need a recent GPU. So each is first compared with unpacking."""
    if (key := (kernel, device, dtype)) not in _verdicts:
        if device.type == "cuda" and is_capturing(device):
            return False
        with compat.without_dispatch_modes():
            failure = _failure(kernel, device, dtype)
        _verdicts[key] = not failure
        if failure:
            warnings.warn(f"sharded: unpacking weights on {device}, because {failure}", RuntimeWarning, stacklevel=2)
    return _verdicts[key]


def _failure(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> str:
    generator = torch.Generator().manual_seed(0)

    def draw(low: int, high: int, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, device="cpu").to(device, dtype)

    if kernel is _int8_linear:
        weight = Packed(
            draw(-128, 128, 16, 256, dtype=torch.int8), draw(1, 4, 16, 1, dtype=dtype), None, "int8", 1, 256
        )
    else:
        values, scale = draw(0, 256, 16, 256 // per_byte("int4"), dtype=torch.uint8), draw(1, 4, 16, 4, dtype=dtype)
        weight = Packed(values, scale, draw(-8, 8, 16, 4, dtype=torch.int8), "int4", 1, 64)
    x = draw(-2, 3, 3, 256, dtype=dtype)
    try:
        found, expected = kernel(x, weight).double(), x.double() @ unpacked(weight, torch.float64).T
    except (RuntimeError, AttributeError) as error:
        return f"torch's {weight.code} product fails: {error}"
    return "" if torch.allclose(found, expected, rtol=0.01) else f"torch's {weight.code} product gives another result"
