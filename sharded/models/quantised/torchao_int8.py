"""Torchao's int8 weights, with a scale for each row or group."""

from typing import Any

import torch
from torch import Tensor, nn

from sharded.kernels.packed import Packed
from sharded.models.files.lazy import LazyTensor
from sharded.models.files.patch_points import import_transformers
from sharded.models.quantised.base import (
    WHOLE,
    Format,
    Origin,
    Parts,
    Scheme,
    Stored,
    float_layers,
    linear_layers,
    quantised_on_reading,
    take,
)
from sharded.models.quantised.unread import read_now
from sharded.nn.packed import PackedWeight

_VALUES, _SCALE, _ZEROS = "_{}_qdata", "_{}_scale", "_{}_zero_point"


class TorchaoInt8(Format):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        named = settings.get("quant_type")
        name = named.get("default", {}).get("_type") if isinstance(named, dict) else named
        if name != "Int8WeightOnlyConfig":
            raise ValueError(f"of torchao's formats only Int8WeightOnlyConfig can be split, and not {name}")
        try:
            from torchao.core.config import config_from_dict
        except ImportError as error:
            raise ImportError("this needs torchao: install torch-sharded with its int8 extra") from error
        self._config = config_from_dict(settings["quant_type"]["default"])
        self._group = self._config.group_size or getattr(self._config.granularity, "group_size", WHOLE)
        self._is_by_tensor = type(self._config.granularity).__name__ == "PerTensor"

    @classmethod
    def of_config(cls, config: Any) -> "TorchaoInt8":
        from torchao.core.config import config_to_dict

        return cls({"quant_method": "torchao", "quant_type": {"default": config_to_dict(config)}})

    def read(self, stored: Stored, model: nn.Module) -> None:
        keys = [key.removesuffix("._weight_qdata") + ".weight" for key in stored if key.endswith("._weight_qdata")]
        if not keys:
            raise ValueError("this torchao checkpoint holds pickled tensors or none in int8; save it as safetensors")
        for key in keys:
            parts = take(stored, key, [_VALUES, _SCALE], [_ZEROS])
            values, scale, zeros = parts[_VALUES], parts[_SCALE], parts.get(_ZEROS)
            zeros = zeros if zeros is not None and read_now(zeros).any() else None
            blocks = [length // count for length, count in zip(values.shape[-2:], scale.shape[-2:], strict=True)]
            stored[key] = self.weight(key, Packed(values, scale, zeros, "int8", *blocks), parts)

    def quantise(self, model: nn.Module) -> None:
        if self._is_by_tensor or self.settings.get("include_input_output_embeddings"):
            raise ValueError("from_pretrained can't quantise embeddings, nor with one scale for a whole tensor")
        for name, scheme in self.schemes(model).items():
            if isinstance(source := model.get_parameter(name), LazyTensor):
                scheme = scheme._replace(block_columns=min(scheme.block_columns, source.shape[1]))
                if source.shape[1] % scheme.block_columns:
                    raise ValueError(f"{name} has {source.shape[1]} columns, which make no groups of {self._group}")
                finders = (lambda x: self.values_and_scale(x)[0]), (lambda x: self.values_and_scale(x)[1])
                packed = quantised_on_reading(source.detach(), scheme, 1, *finders)
                weight = self.made(name, packed).to(source.dtype)
                model.get_submodule(name.removesuffix(".weight")).weight = nn.Parameter(weight, False)

    def values_and_scale(self, floats: Tensor) -> tuple[Tensor, Tensor]:
        from torchao.quantization import quantize_

        layer: Any = nn.Linear(1, 1, bias=False, device="meta")
        layer.weight = nn.Parameter(floats, requires_grad=False)
        quantize_(layer, self._config)
        return layer.weight.qdata, layer.weight.scale

    def made(self, name: str, packed: Packed) -> PackedWeight:
        """A weight that no file has held yet."""
        zeros = torch.empty(packed.scale.shape, dtype=torch.int8, device="meta")
        return self.weight(name, packed, {_VALUES: packed.values, _SCALE: packed.scale, _ZEROS: zeros})

    def write(self, packed: Packed, origin: Origin) -> Parts:
        zeros = torch.zeros(packed.scale.shape, dtype=torch.int8) if packed.zeros is None else packed.zeros
        return {_VALUES: packed.values, _SCALE: packed.scale, _ZEROS: zeros}

    def metadata(self, state: Stored) -> dict[str, str]:
        from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
        from torchao.quantization import Int8Tensor

        def outline(tensor: Tensor) -> Tensor:
            empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            if not isinstance(tensor, PackedWeight):
                return empty
            origin = tensor.packing.origin
            return Int8Tensor(empty, empty, list(origin.blocks), tensor.dtype, empty if origin.holds(_ZEROS) else None)

        return flatten_tensor_state_dict({key: outline(each) for key, each in state.items()})[1]

    def settings_to_save(self, model: nn.Module) -> dict[str, Any]:
        if "modules_to_not_convert" in self.settings:
            return self.settings
        return import_transformers().TorchAoConfig(self._config, float_layers(model)).to_dict()

    def schemes(self, model: nn.Module) -> dict[str, Scheme]:
        scheme = Scheme("int8", WHOLE if self._is_by_tensor else 1, self._group, torch.float32)
        return {f"{name}.weight": scheme for name in linear_layers(model, self.settings.get("modules_to_not_convert"))}
