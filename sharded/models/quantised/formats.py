"""Picks a checkpoint's format, and steps into transformers' loader and writer with it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from sharded.errors import ShardingError
from sharded.models.files.one_writer import WRITE_FILE, write_weights
from sharded.models.files.patch_points import PatchPoint, replaced
from sharded.models.quantised.base import Format, Stored, key_of
from sharded.models.quantised.compressed import CompressedTensors
from sharded.models.quantised.fp8 import BlockFp8
from sharded.models.quantised.mxfp4 import Mxfp4
from sharded.models.quantised.nf4 import Nf4
from sharded.models.quantised.torchao_int8 import TorchaoInt8
from sharded.nn import packed_cuts as cuts
from sharded.nn.packed import PackedWeight
from sharded.nn.transposed import is_transposed
from sharded.nn.weights import assign

_FORMATS: dict[str, type[Format]] = {
    "compressed-tensors": CompressedTensors,
    "fp8": BlockFp8,
    "mxfp4": Mxfp4,
    "torchao": TorchaoInt8,
    "bitsandbytes": Nf4,
}

CHOOSE_QUANTIZER, DEAL_INTO_FILES = PatchPoint(), PatchPoint()


class Quantisation:
    """What one call of transformers' loader is to do about it. That gets no quantiser, and so builds a plain model.

    Raises, before a weight is read, for a format that we lack.
    """

    def __init__(self, name: str, config: Any, asked: Any) -> None:
        stored, wanted = _stored_settings(config), _as_dict(asked) if asked else None
        self._is_stored, self.format = bool(stored), _format(name, stored) if stored else None
        self._unpacks = bool(wanted) and (vars(asked) if not isinstance(asked, dict) else asked).get("dequantize")
        if wanted and stored and method_of(wanted) != method_of(stored):
            raise TypeError(f"{name} is quantised with {method_of(stored)}, so it can't be with {method_of(wanted)}")
        if wanted and not stored:
            if getattr(_FORMATS.get(method_of(wanted)), "quantise", Format.quantise) is Format.quantise:
                raise TypeError(
                    f"from_pretrained doesn't take this quantization_config: it can't quantise to {method_of(wanted)}, "
                    "only to bitsandbytes' nf4 and torchao's int8"
                )
            self.format, config.quantization_config = _format(name, wanted), wanted

    def before_loading(self, stored: Stored, model: nn.Module) -> None:
        if not self.format or not self._is_stored:
            return
        self.format.read(stored, model)
        for key, each in stored.items():
            if isinstance(each, PackedWeight):
                stored[key] = each.dequantize() if self._unpacks else each
            elif isinstance(each, Tensor) and each.ndim > 1 and _holds_codes(key, each):
                raise ValueError(f"{key} is quantised to {each.dtype}, but the checkpoint has no scales for it")

    def after_loading(self, model: nn.Module) -> None:
        if self.format and not self._is_stored:
            self.format.quantise(model)
        for name, weight in list(model.named_parameters()):
            if isinstance(weight, PackedWeight):
                owner = model.get_submodule(name.rpartition(".")[0])
                if isinstance(owner, nn.Embedding):  # a look-up would unpack the whole table each time
                    owner.weight = weight = nn.Parameter(weight.dequantize())
                vars(weight)["_is_hf_initialized"] = True  # or the loader would go on to draw it anew
        if self.format and not packed_weights(model):
            for holder in _holders(model.config):
                vars(holder).pop("quantization_config", None)


def method_of(settings: Any) -> str:
    settings = settings if isinstance(settings, dict) else vars(settings)
    is_old_bitsandbytes = settings.get("load_in_8bit") or settings.get("load_in_4bit")
    method = settings.get("quant_method", "bitsandbytes" if is_old_bitsandbytes else "an unnamed method")
    return str(getattr(method, "value", method))


def _as_dict(settings: Any) -> dict[str, Any]:
    if not isinstance(settings, dict) and not hasattr(settings, "to_dict"):
        raise TypeError(f"quantization_config must be one of transformers' configs, not {type(settings).__name__}")
    as_dict = settings if isinstance(settings, dict) else settings.to_dict()
    return as_dict | {"quant_method": method_of(as_dict)}


def _holders(config: Any) -> tuple[Any, Any]:
    return config, config.get_text_config(decoder=True)


def _stored_settings(config: Any) -> dict[str, Any] | None:
    found = next(filter(None, (getattr(each, "quantization_config", None) for each in _holders(config))), None)
    return _as_dict(found) if found else None


def _format(name: str, settings: dict[str, Any]) -> Format:
    if (method := method_of(settings)) not in _FORMATS:
        raise ValueError(f"{name} is quantised with {method}, but only these can be split: {', '.join(_FORMATS)}")
    return _FORMATS[method](settings)


def _holds_codes(key: str, tensor: Tensor) -> bool:
    """Transformers would take them for the weight, or pass over them and draw it anew."""
    if tensor.is_floating_point():
        return tensor.itemsize == 1
    return key.endswith(("weight", "_packed", "_qdata", "_proj"))


def packed_weights(model: nn.Module) -> list[PackedWeight]:
    return [each for each in model.parameters() if isinstance(each, PackedWeight)]


def formats_in(model: nn.Module) -> list[Format]:
    return list(dict.fromkeys(each.packing.origin.format for each in packed_weights(model) if each.packing.origin))


def pack_as_configured(model: Any) -> None:
    """Gives a model on the meta device the packed weights that its checkpoint would, going by the config alone."""
    if settings := _stored_settings(model.config):
        for name, scheme in _format("this model", settings).schemes(model).items():
            weight, owner = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
            is_swapped = is_transposed(owner) or getattr(owner, "is_transposed", scheme.code == "fp4")
            packed = scheme.empty(weight.mT.shape if is_swapped else weight.shape)
            assign(model, name, nn.Parameter(PackedWeight.of(packed, weight.dtype, is_transposed=is_swapped), False))
        if not packed_weights(model):
            for holder in _holders(model.config):
                vars(holder).pop("quantization_config", None)


@contextmanager
def writing_packed(model: Any) -> Iterator[None]:
    """Meanwhile, a transformers model's `save_pretrained` writes its packed weights as they were read."""
    formats = formats_in(model)
    if not formats or getattr(model, "_hf_peft_config_loaded", False):  # which saves the adapter alone
        yield
        return
    if len({type(each) for each in formats}) > 1:
        raise ShardingError("save_pretrained: this model's weights are quantised in two formats, but a file has one")
    format, metadata = formats[0], {}

    def deal(original: Callable[..., Any], state: Stored, *args: Any, **kwargs: Any) -> Any:
        if format.has_unpacked:
            raise ShardingError(
                "save_pretrained: some weights of this checkpoint, such as an embedding, can't stay packed, and so "
                "can't be written as they were read; copy the checkpoint's files instead"
            )
        metadata.update(format.metadata(state))
        for key in [key for key, each in state.items() if isinstance(each, PackedWeight)]:
            state.update(_stored_parts(key, state.pop(key)))
        state.update(format.unused)
        return original(state, *args, **kwargs)

    def write(original: Any, tensors: Stored, filename: str, **options: Any) -> None:
        write_weights(original, tensors, filename, metadata | (options.get("metadata") or {}))

    with ExitStack() as stack, DEAL_INTO_FILES.through(deal), WRITE_FILE.through(write):
        if not _stored_settings(model.config):
            stack.enter_context(replaced(model.config, "quantization_config", format.settings_to_save(model)))
        if isinstance(getattr(model.get_output_embeddings(), "weight", None), PackedWeight):
            for holder in _holders(model.config):  # or the loader would put the embedding in its place
                stack.enter_context(replaced(holder, "tie_word_embeddings", False))
        yield


def _stored_parts(key: str, weight: PackedWeight) -> Stored:
    packed, origin = weight.packed, weight.packing.origin
    if packed.shape != origin.shape:
        raise ShardingError(
            f"save_pretrained: {key} is quantised, and has another shape than its checkpoint had, "
            "so it can only be saved with save_original_format=True"
        )
    packed = cuts.with_blocks(packed, origin.blocks)
    parts = origin.as_stored(origin.format.write(key, packed, origin)) | origin.format.more_parts(key, packed)
    return {key_of(key, pattern): each for pattern, each in parts.items()}
