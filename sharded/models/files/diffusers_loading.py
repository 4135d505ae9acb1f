"""Runs diffusers' own loader on one rank, and gets a plain model whose weights are still in their files."""

import json
import os
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from sharded import features
from sharded.features import Feature
from sharded.models.files.lazy_loading import (
    HUB_OPTIONS,
    REFUSED,
    StoredWeights,
    one_at_a_time,
    without_progress_bars,
    without_refused,
    without_reports,
)
from sharded.models.files.patch_points import PatchPoint, lazy_mode, replaced

_REFUSED = REFUSED | {
    "parallel_config": REFUSED["device_map"],
    "quantization_config": "diffusers' quantised weights can't be split",
    "ignore_mismatched_sizes": "diffusers can make new weights only in a whole model; load that, and call parallelize",
    **dict.fromkeys(["use_flashpack", "dduf_entries"], "only safetensors and .bin files can be read in slices"),
}
_SINGLE_FILES = (".safetensors", ".ckpt", ".gguf", ".dduf")

READ_FILE = PatchPoint()


def import_diffusers() -> Any:
    try:
        import accelerate  # noqa: F401 (without it, diffusers would build the whole model on each rank)
        import diffusers
    except ImportError as error:
        message = "this needs diffusers and accelerate: install torch-sharded with its diffusers extra"
        raise ImportError(message) from error
    return diffusers


def is_for_diffusers(name: str, auto_class: Any, options: dict[str, Any]) -> bool:
    """Whether it is a model or a pipeline of theirs. It imports neither library."""
    if auto_class is not None:
        return any(each.__module__.startswith("diffusers.") for each in getattr(auto_class, "__mro__", ()))
    if config := _stored_json(name, "config.json", options):
        return "_class_name" in config and "model_type" not in config
    return bool(_parts_of_pipeline(name, options))


def load_lazily(name: str, auto_class: Any, options: dict[str, Any], reports: bool) -> tuple[Any, dict, StoredWeights]:
    """Returns the model, diffusers' loading info, and the files that they come from."""
    diffusers = import_diffusers()
    features.require(Feature.LOADING_DIFFUSERS)
    options = without_refused(options, _REFUSED)
    if options.pop("low_cpu_mem_usage", True) is False:
        raise TypeError("from_pretrained doesn't take low_cpu_mem_usage=False: each rank would hold the whole model")
    dtypes = [options.pop(option, None) for option in ("dtype", "torch_dtype")]
    options["torch_dtype"] = _as_dtype(dtypes[0] or dtypes[1])  # the name that all releases know
    kind, stored = _class_for(name, auto_class, options), StoredWeights()
    with (
        one_at_a_time,
        READ_FILE.through(lambda original, file, **_: _open(stored, original, file)),
        replaced(diffusers.models.modeling_utils, "HF_ENABLE_PARALLEL_LOADING", False),  # READ_FILE is this thread's
        lazy_mode(),
        without_progress_bars(diffusers.logging),
        nullcontext() if reports else without_reports(),
    ):
        model, info = kind.from_pretrained(name, output_loading_info=True, low_cpu_mem_usage=True, **options)
    if lacking := [key for key, each in model.named_parameters() if each.is_meta]:
        raise ValueError(f"{name} lacks {len(lacking)} of the weights of {kind.__name__}, such as {lacking[0]}")
    return model, info, stored


def _open(stored: StoredWeights, read: Any, file: Any) -> dict[str, Any]:
    """The loader passes a file's tensors through its reader a second time."""
    return file if isinstance(file, dict) else stored.open(os.fspath(file), read)


def _as_dtype(given: Any) -> torch.dtype | None:
    """Diffusers would take any name for float32."""
    dtype = getattr(torch, given, given) if isinstance(given, str) else given
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise ValueError(f"dtype must be a torch.dtype, or the name of one such as 'bfloat16', not {given!r}")
    return dtype


def _class_for(name: str, auto_class: Any, options: dict[str, Any]) -> Any:
    diffusers, config = import_diffusers(), _stored_json(name, "config.json", options)
    is_chosen = auto_class not in (None, diffusers.AutoModel)
    kind: Any = auto_class if is_chosen else getattr(diffusers, str(config.get("_class_name")), None)
    is_model = isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)
    parts = [] if config and is_model else _parts_of_pipeline(name, options)
    if parts and options.get("subfolder") not in parts:
        raise ValueError(
            f"{name} is a pipeline; load one of its models with subfolder=, and give that to the pipeline's own "
            f"from_pretrained. Its models are {', '.join(map(repr, parts))}"
        )
    if config.get("quantization_config"):
        raise ValueError(f"{name} is quantised, and diffusers' quantised weights can't be split; load it in floats")
    if is_chosen and not is_model:
        raise TypeError(f"auto_class must be one of diffusers' models, not {kind.__name__}")
    if not is_model and config:
        raise ValueError(f"{name} names {config.get('_class_name')}, which is no model of diffusers'; pass auto_class")
    if not is_model:
        raise OSError(f"found no config.json for {name}; check its name, the subfolder and the network")
    return kind


def refuse_single_file(name: str) -> None:
    if name.endswith(_SINGLE_FILES) and os.path.isfile(name):
        raise ValueError(
            f"{name} is a single file, and only a folder with a config.json can be read in slices. If it is for "
            "diffusers, load it once with from_single_file, and write a folder with save_pretrained"
        )


def _parts_of_pipeline(name: str, options: dict[str, Any]) -> list[str]:
    """Those that are models."""
    index = _stored_json(name, "model_index.json", options | {"subfolder": None})
    parts = [part for part, kind in index.items() if isinstance(kind, list) and all(kind) and part[0] != "_"]
    return [part for part in parts if _stored_json(name, "config.json", options | {"subfolder": part})]


def _stored_json(name: str, file: str, options: dict[str, Any]) -> dict[str, Any]:
    """Empty if it can't be read. The library that loads the model then says why."""
    path = Path(name, options.get("subfolder") or "", file)
    with suppress(Exception):  # the hub's client raises its own errors, and those of its HTTP library
        if not os.path.exists(name):
            from huggingface_hub import hf_hub_download

            hub = {option: options[option] for option in HUB_OPTIONS if options.get(option) is not None}
            hub.pop("proxies", None)
            path = Path(hf_hub_download(name, file, **hub))
        return dict(json.loads(path.read_text(encoding="utf-8")))
    return {}
