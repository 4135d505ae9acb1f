"""MXFP4, as in gpt-oss: stacked experts in 4-bit floats, with a power of two for every 32 of them."""

import torch
from torch import nn

from sharded.kernels.packed import Packed
from sharded.models.quantised.base import (
    Format,
    Origin,
    Parts,
    Scheme,
    Stored,
    scale_for_kernels,
    stacked_experts,
    take,
)

_VALUES, _SCALE = "{}_blocks", "{}_scales"
_SCHEME = Scheme("fp4", 1, 32, torch.uint8)


class Mxfp4(Format):
    def read(self, stored: Stored, model: nn.Module) -> None:
        for key in [key.removesuffix("_blocks") for key in stored if key.endswith("_blocks")]:
            parts = take(stored, key, [_VALUES, _SCALE])
            if parts[_VALUES].dtype is not torch.uint8 or parts[_SCALE].itemsize != 1:
                raise ValueError(f"{key} is not in MXFP4, which has its blocks and scales in bytes")
            values = parts[_VALUES].flatten(-2)
            packed = Packed(values, scale_for_kernels(parts[_SCALE], values.ndim), None, *_SCHEME[:3])
            stored[key] = self.weight(key, packed, parts, is_transposed=True)

    def write(self, packed: Packed, origin: Origin) -> Parts:
        return {_VALUES: packed.values, _SCALE: packed.scale}

    def schemes(self, model: nn.Module) -> dict[str, Scheme]:
        return dict.fromkeys(stacked_experts(model), _SCHEME)
