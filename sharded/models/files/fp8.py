"""Block-scaled fp8, the one quantised format that we load. Transformers dequantises it."""

import math
from collections.abc import Container, Iterable
from typing import Any

from torch import Tensor


def is_fp8(name: str, config: Any, asked: Any) -> bool:
    """Raises if the checkpoint is in another quantised format, or if `asked` would make transformers quantise it."""
    holders = config, config.get_text_config(decoder=True)
    stored = next((each.quantization_config for each in holders if getattr(each, "quantization_config", None)), None)
    if stored and _method_of(stored) != "fp8":
        raise ValueError(f"{name} has weights that are quantised with {_method_of(stored)}, which can't be split")
    if asked and not (stored and _method_of(asked) == "fp8"):
        raise TypeError(f"from_pretrained doesn't take a quantization_config: it can't quantise to {_method_of(asked)}")
    return bool(stored)


def _method_of(quantisation: Any) -> str:
    settings = quantisation if isinstance(quantisation, dict) else vars(quantisation)
    is_old_bitsandbytes = settings.get("load_in_8bit") or settings.get("load_in_4bit")
    method = settings.get("quant_method", "bitsandbytes" if is_old_bitsandbytes else "an unnamed method")
    return str(getattr(method, "value", method))


def check_scales(stored: Iterable[str], expected: Container[str]) -> None:
    """Transformers would pass over these scales as unexpected, and take the fp8 values for the weights."""
    for key in stored:
        if key.endswith("weight_scale") and key not in expected:
            raise ValueError(
                f"{key} is a scale of per-tensor or per-channel fp8, but only block-scaled fp8 can be split"
            )


def scales_of_equal_blocks(stored: dict[str, Tensor], quantisation: Any) -> dict[str, Tensor]:
    """Finer scales for the weights that end in a short block, as DeepSeek-V3's 576 rows in blocks of 128 do.

    Transformers takes a weight's blocks to be equal, so it would refuse these weights or scale them wrongly.
    """
    finer = {}
    for key, scales in stored.items():
        weight = stored.get(key.removesuffix("_scale_inv"))
        if weight is None or weight is scales or scales.ndim < 2:
            continue
        for dim, block in zip((-2, -1), quantisation.weight_block_size or (), strict=False):
            length = weight.shape[dim]
            if length % block and scales.shape[dim] == math.ceil(length / block) > 1:
                small = math.gcd(length, block)
                finer[key] = scales = scales.repeat_interleave(block // small, dim).narrow(dim, 0, length // small)
    return finer
