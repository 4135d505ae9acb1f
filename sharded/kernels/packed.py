"""How a quantised matrix lies in memory, and what it stands for."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from sharded import compat

_LARGEST_STACK = 1 << 26  # bytes that are unpacked at once, since the temporaries take many times as much
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# fmt: off
# The quantiles of a normal distribution, from the QLoRA paper (Dettmers et al., 2023).
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)
# fmt: on

# What each of a 4-bit code's 16 values stands for.
LEVELS = {"int4": tuple(float(each) for each in range(-8, 8)), "fp4": (*_E2M1, *(-each for each in _E2M1)), "nf4": _NF4}


class Packed(NamedTuple):
    """A matrix [rows, columns], or a stack of them. An element is `(its level - its block's zero) * its block's scale`.

    The codes "int8" and "fp8" (e4m3) have a byte for each element. Those of `LEVELS` have two neighbours in a byte, the
    first in the low half. The last block of a dim may be short, and a block may be longer than its dim.
    """

    values: Tensor  # int8 for "int8", and else uint8
    scale: Tensor  # [..., blocks down, blocks across]; a float dtype, or uint8 for `2 ** (byte - 127)`
    zeros: Tensor | None  # int8, in the shape of `scale`, and only with "int8" or "int4"
    code: str
    block_rows: int
    block_columns: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-1], self.values.shape[-1] * per_byte(self.code))

    def matrices(self, index: int | Tensor) -> "Packed":
        """Of a stack."""
        zeros = None if self.zeros is None else self.zeros[index]
        return self._replace(values=self.values[index], scale=self.scale[index], zeros=zeros)


def per_byte(code: str) -> int:
    return 2 if code in LEVELS else 1


def unpacked(weight: Packed, dtype: torch.dtype) -> Tensor:
    """In torch's own ops, on any device. It computes in fp32, and rounds once."""
    if weight.values.ndim > 2 and weight.values.numel() > _LARGEST_STACK:
        out = weight.values.new_empty(weight.shape, dtype=dtype)
        for index, matrix in enumerate(out):
            matrix.copy_(unpacked(weight.matrices(index), dtype))
        return out
    out, scale = _levels(weight), weight.scale
    if weight.zeros is not None:
        out = out - _by_element(weight.zeros, weight)
    scale = (scale.float() - 127).exp2() if scale.dtype is torch.uint8 else scale.float()
    return (out * _by_element(scale, weight)).to(dtype)


def _levels(weight: Packed) -> Tensor:
    values = weight.values
    if weight.code not in LEVELS:
        return (values.view(torch.float8_e4m3fn) if weight.code == "fp8" else values).float()
    codes = torch.stack([values & 15, values >> 4], -1).view(weight.shape)
    return _table(weight.code, values.device)[codes.int()]


@cache
def _table(code: str, device: torch.device) -> Tensor:
    """It is made once, since a CUDA graph can't copy from the host."""
    with compat.without_dispatch_modes(), torch.inference_mode(False):
        return torch.tensor(LEVELS[code], dtype=torch.float32, device=device)


def _by_element(by_block: Tensor, weight: Packed) -> Tensor:
    for dim, block in (-2, weight.block_rows), (-1, weight.block_columns):
        if block > 1 and by_block.shape[dim] > 1:
            by_block = by_block.repeat_interleave(block, dim).narrow(dim, 0, weight.shape[dim])
    return by_block
