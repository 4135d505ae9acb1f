"""Fp8 with a scale for each block, as in DeepSeek-V3 and Qwen3, or for each tensor. Experts may be in fp4."""

from typing import Any

import torch
from torch import Tensor, nn

from sharded.kernels.packed import Packed, per_byte
from sharded.models.quantised.base import (
    WHOLE,
    Format,
    Origin,
    Parts,
    Scheme,
    Stored,
    key_of,
    linear_layers,
    scale_for_kernels,
    stacked_experts,
    take,
)
from sharded.models.quantised.unread import reinterpreted

_SCALES = ("{}_scale_inv", "{}_scale", "scale", "qscale_weight")  # each multiplies, whatever its name says
_CODES = {torch.float8_e4m3fn: "fp8", torch.int8: "fp4"}


class BlockFp8(Format):
    _UNUSED = ("activation_scale", ".qscale_act", ".input_scale", ".k_scale", ".v_scale", ".kv_scale")

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        rows, columns = settings.get("weight_block_size", (128, 128)) or (WHOLE, WHOLE)
        self._scheme = Scheme("fp8", rows, columns, torch.float32)

    def read(self, stored: Stored, model: nn.Module) -> None:
        self.set_aside_unused(stored)
        for key in [key for key, each in stored.items() if getattr(each, "dtype", None) in _CODES and each.ndim > 1]:
            if pattern := next((each for each in _SCALES if key_of(key, each) in stored), None):
                parts = take(stored, key, ["{}", pattern])
                values, code = reinterpreted(parts["{}"], torch.uint8), _CODES[parts["{}"].dtype]
                scale = scale_for_kernels(parts[pattern], values.ndim)
                blocks = self._blocks([*values.shape[:-1], values.shape[-1] * per_byte(code)], scale)
                stored[key] = self.weight(key, Packed(values, scale, None, code, *blocks), parts)

    def _blocks(self, shape: list[int], scale: Tensor) -> tuple[int, ...]:
        """A weight may have other blocks than the settings name, if they are all of one size."""
        counts = list(zip(shape[-2:], scale.shape[-2:], strict=True))
        if self._scheme.blocks_in(shape) == scale.shape or any(length % count for length, count in counts):
            return self._scheme.block_rows, self._scheme.block_columns
        return tuple(length // count for length, count in counts)

    def write(self, packed: Packed, origin: Origin) -> Parts:
        return {"{}": packed.values} | dict.fromkeys(_SCALES, packed.scale)

    def schemes(self, model: nn.Module) -> dict[str, Scheme]:
        layers = linear_layers(model, self.settings.get("modules_to_not_convert"))
        return dict.fromkeys([*(f"{name}.weight" for name in layers), *stacked_experts(model)], self._scheme)
