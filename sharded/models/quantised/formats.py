"""Picks a checkpoint's format, by the settings in its config."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from sharded.models.quantised.base import Format, Stored
from sharded.models.quantised.compressed import CompressedTensors
from sharded.models.quantised.fp8 import BlockFp8
from sharded.models.quantised.mxfp4 import Mxfp4
from sharded.models.quantised.nf4 import Nf4
from sharded.models.quantised.torchao_int8 import TorchaoInt8
from sharded.nn.packed import PackedWeight
from sharded.nn.transposed import is_transposed
from sharded.nn.weights import assign

FORMATS: dict[str, type[Format]] = {
    "compressed-tensors": CompressedTensors,
    "fp8": BlockFp8,
    "mxfp4": Mxfp4,
    "torchao": TorchaoInt8,
    "bitsandbytes": Nf4,
}


def method_of(settings: Any) -> str:
    settings = settings if isinstance(settings, dict) else vars(settings)
    is_old_bitsandbytes = settings.get("load_in_8bit") or settings.get("load_in_4bit")
    method = settings.get("quant_method", "bitsandbytes" if is_old_bitsandbytes else "an unnamed method")
    return str(getattr(method, "value", method))


def as_dict(settings: Any) -> dict[str, Any]:
    if not isinstance(settings, dict) and not hasattr(settings, "to_dict"):
        raise TypeError(f"quantization_config must be one of transformers' configs, not {type(settings).__name__}")
    found = settings if isinstance(settings, dict) else settings.to_dict()
    return found | {"quant_method": method_of(found)}


def holders_of(config: Any) -> tuple[Any, Any]:
    return config, config.get_text_config(decoder=True)


def stored_settings(config: Any) -> dict[str, Any] | None:
    found = next(filter(None, (getattr(each, "quantization_config", None) for each in holders_of(config))), None)
    return as_dict(found) if found else None


def format_for(name: str, settings: dict[str, Any]) -> Format:
    if (method := method_of(settings)) not in FORMATS:
        raise ValueError(f"{name} is quantised with {method}, but only these can be split: {', '.join(FORMATS)}")
    return FORMATS[method](settings)


def packed_weights(model: nn.Module) -> list[PackedWeight]:
    return [each for each in model.parameters() if isinstance(each, PackedWeight)]


def formats_of(tensors: Iterable[Any]) -> list[Format]:
    origins = (each.packing.origin for each in tensors if isinstance(each, PackedWeight))
    return list(dict.fromkeys(each.format for each in origins if each))


def count_floats(format: Format, model: nn.Module, state: Stored) -> int:
    """How many of the weights that the settings name are not packed."""
    return sum(name in state and not isinstance(state[name], PackedWeight) for name in format.schemes(model))


def drop_settings(config: Any) -> list[tuple[Any, Any]]:
    """Returns each config that had some, with them."""
    found = [(each, vars(each).pop("quantization_config", None)) for each in holders_of(config)]
    return [each for each in found if each[1]]


def pack_as_configured(model: Any) -> None:
    """Gives a model on the meta device the packed weights that its checkpoint would, going by the config alone."""
    if settings := stored_settings(model.config):
        for name, scheme in format_for("this model", settings).schemes(model).items():
            weight, owner = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
            is_swapped = is_transposed(owner) or getattr(owner, "is_transposed", scheme.code == "fp4")
            packed = scheme.empty(weight.mT.shape if is_swapped else weight.shape)
            assign(model, name, nn.Parameter(PackedWeight.of(packed, weight.dtype, is_transposed=is_swapped), False))
        if not packed_weights(model):
            drop_settings(model.config)
