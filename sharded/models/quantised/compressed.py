"""Compressed-tensors, as llm-compressor writes it: integers of 4 or 8 bits, and fp8."""

from typing import Any

import torch
from torch import Tensor, nn

from sharded.kernels.packed import Packed
from sharded.models.quantised.base import (
    WHOLE,
    Format,
    Origin,
    Parts,
    Scheme,
    Stored,
    scale_for_kernels,
    stacked_experts,
    take,
)
from sharded.models.quantised.unread import each_element, read_now, reinterpreted
from sharded.nn.packed_cuts import blocks_in

_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_VALUES, _WORDS, _SCALE, _ZEROS, _SHAPE = "{}", "{}_packed", "{}_scale", "{}_zero_point", "{}_shape"


class CompressedTensors(Format):
    _UNUSED = tuple(f".{of}_{what}" for of in ("input", "output", "q", "k", "v") for what in ("scale", "zero_point"))

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        try:
            from compressed_tensors.quantization import QuantizationConfig
        except ImportError as error:
            raise ImportError(
                "this needs compressed-tensors: install torch-sharded with its quantised extra"
            ) from error
        if settings.get("transform_config"):
            raise _refusal("transforms, such as rotations")
        if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise _refusal(f"the sparse format {sparsity}")
        groups = (settings.get("config_groups") or {}).values()
        if any(
            isinstance(each, dict) and (each.get("weights") or {}).get("actorder") in ("group", True) for each in groups
        ):
            raise _refusal("groups in the order of activations (actorder='group')")
        known = {name: value for name, value in settings.items() if name in QuantizationConfig.model_fields}
        self._config = QuantizationConfig.model_validate({"config_groups": {}} | known)
        self._groups = [each for each in self._config.config_groups.values() if each.weights]
        for group in self._groups:
            if (layout := _text(group.format or self._config.format)) not in _LAYOUTS:
                raise _refusal(f"the format {layout}")
            _scheme(group.weights, torch.float32)

    def read(self, stored: Stored, model: nn.Module) -> None:
        self.set_aside_unused(stored)
        if reordered := next((key for key in stored if key.endswith("_g_idx")), None):
            raise _refusal(f"groups in the order of activations, as in {reordered}")
        for key in [key.removesuffix("_scale") for key in stored if key.endswith(".weight_scale")]:
            required = (_WORDS, _SHAPE, _SCALE) if f"{key}_packed" in stored else (_VALUES, _SCALE)
            parts = take(stored, key, required, [_ZEROS])
            stored[key] = self.weight(key, self._packed(key, parts), parts)

    def _packed(self, key: str, parts: Parts) -> Packed:
        if _WORDS in parts:
            shape, words = read_now(parts[_SHAPE]).tolist(), parts[_WORDS]
            code = "int4" if words.shape[-1] == blocks_in(shape[-1], 8) else "int8"
            if code == "int4" and shape[-1] % 2:
                raise _refusal(f"4-bit rows of odd length, as in {key}")
            values = reinterpreted(words, torch.uint8)[..., : shape[-1] // (2 if code == "int4" else 1)]
            values = values if code == "int4" else each_element(values, _flipped(torch.int8), torch.int8)
        else:
            values, shape = parts[_VALUES], parts[_VALUES].shape
            if not (code := {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}.get(values.dtype, "")):
                raise _refusal(f"weights of {values.dtype} beside their scales, as in {key}")
            values = values if code == "int8" else reinterpreted(values, torch.uint8)
        scale = scale_for_kernels(parts[_SCALE], len(shape))
        zeros = parts.get(_ZEROS) if code != "fp8" else None  # a float's is always 0
        if zeros is not None:
            is_in_words = zeros.dtype is torch.int32
            zeros = _from_words(zeros, code)[: len(scale)] if is_in_words else zeros.reshape(scale.shape).to(torch.int8)
        return Packed(values, scale, zeros, code, *self._blocks(key, shape, scale))

    def _blocks(self, key: str, shape: Any, scale: Tensor) -> tuple[int, int]:
        """The shapes tell which group of the settings a weight is in. Its name might not, as models rename layers."""
        schemes = [_scheme(each.weights, scale.dtype) for each in self._groups]
        fitting = [each for each in schemes if each.blocks_in(shape) == scale.shape]
        blocks = {(min(each.block_rows, shape[-2]), min(each.block_columns, shape[-1])) for each in fitting}
        if len(blocks) != 1:
            raise ValueError(
                f"{key} has shape {list(shape)} and {list(scale.shape)} scales, "
                f"which fit {len(blocks)} of the ways in which config.json says that it is quantised"
            )
        return blocks.pop()

    def write(self, packed: Packed, origin: Origin) -> Parts:
        values, parts = packed.values, {_SCALE: packed.scale, _SHAPE: torch.tensor(packed.shape)}
        if origin.holds(_WORDS):
            values = values if packed.code == "int4" else each_element(values, _flipped(torch.uint8), torch.uint8)
            if spare := -values.shape[-1] % 4:
                values = torch.cat([values, torch.zeros(*values.shape[:-1], spare, dtype=torch.uint8)], -1)
        for pattern, shape, dtype in origin.parts:
            if pattern == _ZEROS and packed.zeros is None:
                parts[_ZEROS] = torch.zeros(shape, dtype=dtype)
            elif pattern == _ZEROS and packed.zeros is not None:
                parts[_ZEROS] = _to_words(packed.zeros, packed.code) if dtype is torch.int32 else packed.zeros.to(dtype)
            elif pattern == _SHAPE:
                parts[_SHAPE] = parts[_SHAPE].to(dtype)
        return parts | {_VALUES: values, _WORDS: values}

    def schemes(self, model: Any) -> dict[str, Scheme]:
        from compressed_tensors.utils.match import is_match

        linear = nn.Linear(1, 1, device="meta")  # a checkpoint has such a layer for each expert
        layers = {f"{name}.weight": (name, each) for name, each in model.named_modules() if isinstance(each, nn.Linear)}
        layers |= {name: (f"{name.rpartition('.')[0]}.0.down_proj", linear) for name in stacked_experts(model)}
        return {
            name: _scheme(group.weights, model.dtype)
            for group in reversed(self._groups)
            for name, layer in layers.items()
            if is_match(*layer, group.targets, self._config.ignore or ())
        }


def _text(value: Any) -> str:
    return str(getattr(value, "value", value))


def _refusal(what: str) -> ValueError:
    return ValueError(f"this compressed-tensors checkpoint has {what}, which we can't read")


def _scheme(weights: Any, scale_dtype: torch.dtype) -> Scheme:
    kind, strategy = f"{_text(weights.type)}{weights.num_bits}", _text(weights.strategy)
    blocks = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "group": (1, weights.group_size)}
    block = weights.block_structure if strategy == "block" else blocks.get(strategy)
    if kind not in ("int4", "int8", "float8") or not block:
        raise _refusal(f"{kind} weights with a scale for each {strategy}")
    return Scheme(kind.replace("float", "fp"), block[0], block[1], scale_dtype, not weights.symmetric)


def _flipped(dtype: torch.dtype) -> Any:
    """Words hold each integer plus 128."""
    return lambda values: (values.view(torch.uint8) ^ 128).view(dtype)


def _shifts(code: str) -> tuple[Tensor, int]:
    bits = 4 if code == "int4" else 8
    return torch.arange(0, 32, bits, dtype=torch.int32)[:, None], 1 << bits - 1


def _from_words(words: Tensor, code: str) -> Tensor:
    """A word holds the zero points of several rows."""
    shifts, offset = _shifts(code)
    codes = torch.bitwise_and(torch.bitwise_right_shift(words[:, None], shifts), 2 * offset - 1)
    return (codes - offset).to(torch.int8).flatten(0, 1)


def _to_words(zeros: Tensor, code: str) -> Tensor:
    shifts, offset = _shifts(code)
    codes = torch.cat([zeros.int() + offset, torch.zeros(-len(zeros) % len(shifts), zeros.shape[1], dtype=torch.int32)])
    return torch.bitwise_left_shift(codes.unflatten(0, (-1, len(shifts))), shifts).sum(1).int()
