"""Bitsandbytes' NF4, as in QLoRA. Its blocks run on from row to row, and its scales may be quantised in turn."""

import json
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharded.kernels.packed import LEVELS, Packed
from sharded.models.files.lazy import Box, LazyTensor, lazy
from sharded.models.files.patch_points import import_transformers
from sharded.models.quantised.base import (
    Format,
    Origin,
    Parts,
    Scheme,
    Stored,
    linear_layers,
    quantised_on_reading,
    take,
)
from sharded.models.quantised.unread import each_element, read_now, reinterpreted
from sharded.nn import packed_cuts as cuts
from sharded.nn.layers import ParallelLinear
from sharded.nn.packed import PackedWeight, Packing
from sharded.nn.transposed import is_transposed
from sharded.tensor.sharded_tensor import ShardedTensor

_VALUES, _SCALE, _LEVELS, _STATE = "{}", "{}.absmax", "{}.quant_map", "{}.quant_state.bitsandbytes__nf4"
_NESTED_SCALE, _NESTED_LEVELS = "{}.nested_absmax", "{}.nested_quant_map"
_BLOCK, _NESTED_BLOCK = 64, 256  # what bitsandbytes quantises with


@dataclass(eq=False)
class _Nested:
    """A scale is `levels[its byte] * scales[its block] + offset`."""

    levels: Tensor
    scales: Tensor
    offset: float
    block: int


class Nf4(Format):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self._config = import_transformers().BitsAndBytesConfig.from_dict(dict(settings))
        if (method := self._config.quantization_method()) != "nf4":
            raise ValueError(
                f"of bitsandbytes' formats only nf4 can be split, and not {method}; "
                "to quantise floats, pass load_in_4bit=True and bnb_4bit_quant_type='nf4'"
            )
        self._has_quantised = False

    def read(self, stored: Stored, model: Any) -> None:
        # A Conv1D's matrix is stored as a Linear's would be.
        transposed = tuple(
            ".".join(name.split(".")[-2:]) for name, each in model.named_modules() if is_transposed(each)
        )
        ending = _STATE.format("")
        for key in [key.removesuffix(ending) for key in stored if key.endswith(ending)]:
            parts = take(stored, key, [_VALUES, _SCALE, _LEVELS, _STATE], [_NESTED_SCALE, _NESTED_LEVELS])
            state = json.loads(read_now(parts[_STATE]).numpy().tobytes())
            (rows, columns), run, scale, nested = state["shape"], state["blocksize"], parts[_SCALE], None
            _check_even(key, columns)
            if _NESTED_SCALE in parts:
                tables = read_now(parts[_NESTED_LEVELS]), read_now(parts[_NESTED_SCALE])
                nested = _Nested(*tables, state["nested_offset"], state["nested_blocksize"])
                scale = _decoded(scale, nested)
            values = reinterpreted(parts[_VALUES].view(-1), torch.uint8)[: rows * columns // 2].view(rows, -1)
            values, scale = each_element(values, _swapped, torch.uint8), _by_row(scale, run, rows, columns)
            packed = Packed(values, scale, None, "nf4", 1, math.gcd(run, columns))
            is_swapped = key.removesuffix(".weight").endswith(transposed)
            weight = self.weight(key, packed, {_VALUES: parts[_VALUES]}, is_swapped, run)
            stored[key] = weight.like(weight.packed, tables=nested)

    def quantise(self, model: Any) -> None:
        try:
            from bitsandbytes.functional import quantize_4bit
        except ImportError as error:
            raise ImportError("this needs bitsandbytes: install torch-sharded with its quantised extra") from error

        def values_of(floats: Tensor) -> Tensor:
            return _swapped(quantize_4bit(floats, blocksize=_BLOCK, quant_type="nf4")[0])

        self._has_quantised = True
        for name, scheme in self.schemes(model).items():
            layer = model.get_submodule(name.removesuffix(".weight"))
            if isinstance(layer.weight, LazyTensor):
                source = layer.weight.detach().T if is_transposed(layer) else layer.weight.detach()
                _check_even(name, source.shape[1])
                packed = quantised_on_reading(source, scheme, _BLOCK // scheme.block_columns, values_of, _scales_of)
                storage = self._config.bnb_4bit_quant_storage
                stored = torch.empty(source.numel() // 2 // storage.itemsize, 1, dtype=storage, device="meta")
                weight = self.weight(name, packed, {_VALUES: stored}, is_transposed(layer), _BLOCK)
                layer.weight = nn.Parameter(weight.to(source.dtype), False)

    def finish(self, model: nn.Module) -> None:
        """Quantising the scales takes all of a weight's, so it can't be done slice by slice."""
        vars(model)["is_loaded_in_4bit"] = True  # by which PEFT and TRL know that they are to train as QLoRA does
        if not self._has_quantised or not self._config.bnb_4bit_use_double_quant:
            return
        from bitsandbytes.functional import quantize_blockwise

        for weight in model.parameters():
            if isinstance(weight, PackedWeight):
                own, block = weight.scale, weight.packing.block_columns
                whole = (own.full_tensor() if isinstance(own, ShardedTensor) else own).cpu()
                scales = whole.flatten()[:: _BLOCK // block].contiguous()
                offset = scales.mean()
                codes, state = quantize_blockwise(scales - offset, blocksize=_NESTED_BLOCK)
                nested = _Nested(state.code, state.absmax, offset.item(), _NESTED_BLOCK)
                weight.packing = weight.packing._replace(tables=nested)
                scales = read_now(_decoded(codes, nested)).repeat_interleave(_BLOCK // block)[: whole.numel()]
                own.copy_(scales.view(whole.shape).to(own.device))

    def write(self, packed: Packed, origin: Origin) -> Parts:
        return {_VALUES: each_element(packed.values, _swapped, torch.uint8).view(-1)}

    def more_parts(self, packed: Packed, packing: Packing) -> Parts:
        block = packing.origin.run
        scale = packed.scale.reshape(-1)[:: block // packed.block_columns].contiguous()
        dtype = str(packing.dtype).removeprefix("torch.")
        state = {"quant_type": "nf4", "blocksize": block, "dtype": dtype, "shape": packed.shape}
        parts = {_SCALE: scale, _LEVELS: torch.tensor(LEVELS["nf4"], dtype=torch.float32)}
        if nested := packing.tables:
            state |= {"nested_blocksize": nested.block, "nested_dtype": "float32", "nested_offset": nested.offset}
            tables = {_NESTED_SCALE: nested.scales.clone(), _NESTED_LEVELS: nested.levels.clone()}
            parts |= tables | {_SCALE: _encoded(scale, nested)}
        return parts | {_STATE: torch.frombuffer(bytearray(json.dumps(state).encode()), dtype=torch.uint8)}

    def schemes(self, model: nn.Module) -> dict[str, Scheme]:
        kinds, schemes = (nn.Linear, import_transformers().pytorch_utils.Conv1D), {}
        for name in linear_layers(model, self._config.llm_int8_skip_modules, kinds):
            layer: Any = model.get_submodule(name)
            if is_transposed(layer) or type(layer) is nn.Linear or isinstance(layer, ParallelLinear):
                columns = layer.weight.shape[0 if is_transposed(layer) else 1]
                schemes[f"{name}.weight"] = Scheme("nf4", 1, math.gcd(_BLOCK, columns), torch.float32)
        return schemes


def _check_even(name: str, columns: int) -> None:
    if columns % 2:
        raise ValueError(f"{name} has rows of odd length, which we can't hold in 4 bits")


def _swapped(values: Tensor) -> Tensor:
    """Bitsandbytes has the first of two neighbours in the high half of their byte."""
    return values << 4 | values >> 4


def _scales_of(floats: Tensor) -> Tensor:
    """Each block's largest magnitude. Bitsandbytes would take as long for that as for the values."""
    blocks = F.pad(floats.flatten().abs(), (0, -floats.numel() % _BLOCK)).view(-1, _BLOCK)
    return _by_row(blocks.amax(1).float(), _BLOCK, *floats.shape)


def _by_row(scales: Tensor, block: int, rows: int, columns: int) -> Tensor:
    """With blocks small enough that none runs on into the next row."""
    small = math.gcd(block, columns)
    return cuts.repeated(scales, block // small, 0)[: rows * columns // small].reshape(rows, -1)


def _decoded(codes: Any, nested: _Nested) -> Tensor:
    def read(box: Box) -> Tensor:
        blocks = torch.arange(box[0].start, box[0].stop, device="cpu") // nested.block
        return nested.levels[read_now(codes[box]).int()] * nested.scales[blocks] + nested.offset

    return lazy(codes.shape, torch.float32, read)


def _encoded(scales: Any, nested: _Nested) -> Tensor:
    def read(box: Box) -> Tensor:
        blocks = torch.arange(box[0].start, box[0].stop, device="cpu") // nested.block
        levels = (read_now(scales[box]) - nested.offset) / nested.scales[blocks]
        return torch.bucketize(levels, (nested.levels[1:] + nested.levels[:-1]) / 2).to(torch.uint8)

    return lazy(scales.shape, torch.uint8, read)
