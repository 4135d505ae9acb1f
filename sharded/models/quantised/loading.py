"""Steps into transformers' loader. That gets no quantiser, and so builds a plain model for packed weights."""

from typing import Any

from torch import Tensor, nn

from sharded.models.files.patch_points import PatchPoint, import_transformers
from sharded.models.quantised.base import Format, Stored
from sharded.models.quantised.formats import (
    FORMATS,
    as_dict,
    count_floats,
    drop_settings,
    format_for,
    method_of,
    packed_weights,
    stored_settings,
)
from sharded.nn.packed import PackedWeight

CHOOSE_QUANTIZER = PatchPoint()

_SIGNS_OF_QUANTISING = (".weight_scale", ".weight_scale_inv", ".weight_packed", ".qweight", "_qdata", ".absmax", ".SCB")


class Quantisation:
    """What one call of the loader is to do about it. It raises, before a weight is read, for a format that we lack."""

    def __init__(self, name: str, config: Any, asked: Any) -> None:
        stored, wanted = stored_settings(config), as_dict(asked) if asked else None
        self._is_stored, self._format = bool(stored), format_for(name, stored) if stored else None
        self._unpacks = bool(asked) and (asked if isinstance(asked, dict) else vars(asked)).get("dequantize")
        kind = FORMATS.get(method_of(wanted), Format) if wanted else Format
        self._quantises = kind.quantise is not Format.quantise
        if wanted and stored and method_of(wanted) != method_of(stored):
            raise TypeError(f"{name} is quantised with {method_of(stored)}, so it can't be with {method_of(wanted)}")
        if wanted and not stored:
            if not self._quantises:
                raise TypeError(
                    f"from_pretrained doesn't take this quantization_config: it can't quantise to {method_of(wanted)}, "
                    "only to bitsandbytes' nf4 and torchao's int8"
                )
            self._format, config.quantization_config = format_for(name, wanted), wanted

    def before_loading(self, stored: Stored, model: nn.Module, conversions: list[Any]) -> None:
        if not self._format or not self._is_stored:
            _refuse_unannounced(stored, model)
            return
        self._format.read(stored, model)
        for key, each in stored.items():
            if isinstance(each, PackedWeight):
                stored[key], self._quantises = each.dequantize() if self._unpacks else each, False
            elif isinstance(each, Tensor) and each.ndim > 1 and _holds_codes(key, each):
                raise ValueError(f"{key} is quantised to {each.dtype}, but the checkpoint has no scales for it")
        if not self._unpacks:
            conversions[:] = filter(None, map(_without_aligning, conversions))
        is_llama4 = any(type(each).__name__ == "Llama4TextExperts" for each in model.modules())
        if is_llama4 and any(".experts.0." in key for key in stored):
            conversions += _stacking_llama4s_experts()

    def after_loading(self, model: Any, info: Any) -> None:
        if not self._format:
            return
        if self._is_stored:
            _refuse_displaced(info)
        if self._quantises:
            self._format.quantise(model)
        for name, weight in list(model.named_parameters()):
            if isinstance(weight, PackedWeight):
                owner = model.get_submodule(name.rpartition(".")[0])
                if isinstance(owner, nn.Embedding):  # a look-up would unpack the whole table each time
                    owner.weight = weight = nn.Parameter(weight.dequantize())
                vars(weight)["_is_hf_initialized"] = True  # or the loader would go on to draw it anew
        if packed_weights(model):
            self._format.floats_at_first = count_floats(self._format, model, dict(model.named_parameters()))
        else:
            drop_settings(model.config)


def _holds_codes(key: str, tensor: Tensor) -> bool:
    """Transformers would take them for the weight, or pass over them and draw it anew."""
    if tensor.is_floating_point():
        return tensor.itemsize == 1
    return key.endswith(("weight", "_packed", "_qdata", "_proj"))


def _refuse_unannounced(stored: Stored, model: nn.Module) -> None:
    """Some tools keep their settings in another place."""
    if keys := [key for key in stored if key.endswith(_SIGNS_OF_QUANTISING)]:
        expected = {name.rpartition(".")[2] for name in model.state_dict()}
        if key := next((key for key in keys if key.rpartition(".")[2] not in expected), None):
            raise ValueError(
                f"{key} shows that this checkpoint is quantised, but its config.json has no quantization_config"
            )


def _refuse_displaced(info: Any) -> None:
    """Quantising tools may give each expert layers of its own. Transformers would then draw the stacked ones anew."""
    owners = {key.rpartition(".")[0]: key for key in info.missing_keys}
    for key in sorted(info.unexpected_keys):
        if owner := next((each for each in owners if key.startswith(f"{each}.")), None):
            raise ValueError(f"this quantised checkpoint has {key} in place of {owners[owner]}, which we can't read")


def _without_aligning(conversion: Any) -> Any:
    """Transformers 5.0 asks experts for their address. Ours get memory of their own later."""
    if not (operations := getattr(conversion, "operations", None)):
        return conversion
    operations[:] = [each for each in operations if type(each).__name__ != "Force16BytesAlignment"]
    return operations and conversion


def _stacking_llama4s_experts() -> list[Any]:
    """Its quantised checkpoints have layers for each expert, for which transformers' quantiser swaps the module."""
    ops = import_transformers().core_model_loading
    sources = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
    return [
        ops.WeightConverter(
            source_patterns=[f"feed_forward.experts.*.{layer}.weight" for layer in layers],
            target_patterns=f"feed_forward.experts.{stack}",
            operations=[ops.MergeModulelist(0), *[ops.Concatenate(1)][: len(layers) - 1], ops.Transpose(1, 2)],
        )
        for stack, layers in sources.items()
    ]
