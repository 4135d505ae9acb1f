"""Runs transformers' own loader on one rank, and gets a plain model whose weights are still in their files."""

import inspect
import json
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch

from sharded import features
from sharded.comm.agreement.fingerprints import checksum, digest
from sharded.errors import ShapeError
from sharded.features import Feature
from sharded.models.files.lazy import LazyTensor, lazy_view
from sharded.models.files.patch_points import PatchPoint, import_transformers, lazy_mode
from sharded.models.files.weight_files import read_file
from sharded.models.quantised.loading import CHOOSE_QUANTIZER, Quantisation

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_LOADERS_ARGUMENTS = itemgetter("model", "state_dict", "checkpoint_files", "load_config")
_PLACES_WEIGHTS = "the weights are split as plan says, over process_group, and go to device"
REFUSED = {
    **dict.fromkeys(["device_map", "max_memory", "offload_folder", "offload_buffers"], _PLACES_WEIGHTS),
    **dict.fromkeys(["tp_plan", "tp_size", "device_mesh", "distributed_config"], _PLACES_WEIGHTS),
    **dict.fromkeys(["use_kernels", "kernel_config"], "the hub's kernels don't know of split weights"),
    "gguf_file": "a GGUF file can't be read in slices",
    "disable_mmap": "each rank reads its slices by mapping the files",
    "state_dict": "load it into a plain model, and call parallelize",
}
_REPORTERS = ("transformers.modeling_utils", "transformers.integrations.peft", "diffusers.models.modeling_utils")
# A loader sets the process's default dtype for a while, so two of them must not run at once.
one_at_a_time = threading.RLock()

LOAD_WEIGHTS = PatchPoint()
Unpickle = Callable[[str], dict[str, Any]]  # a library's own reader of .bin files, which maps them


class StoredWeights:
    """The files that a rank loads from, for the ranks to compare."""

    def __init__(self) -> None:
        self.stamps: list[Any] = []  # ranks with equal ones read the very same files
        self._files: list[tuple[str, Unpickle]] = []

    def open(self, file: str, unpickle: Unpickle) -> dict[str, Any]:
        path, status = Path(file).resolve(), Path(file).stat()
        is_named_by_hash = path.parent.name == "blobs" and len(path.name) == 64  # as in the hub's cache
        identity = path.name if is_named_by_hash else (status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
        self.stamps.append((status.st_size, identity))
        self._files.append((file, unpickle))
        return _stored_tensors(file, unpickle)

    def checksum(self) -> str:
        """Of every element, however the tensors are spread over files."""
        tensors = {key: each for file in self._files for key, each in _stored_tensors(*file).items()}
        # A .bin file may also hold such things as a step count.
        stored = sorted((key, each) for key, each in tensors.items() if isinstance(each, LazyTensor))
        return digest([(key, [checksum(values) for _, values in tensor.pieces()]) for key, tensor in stored])


def load_lazily(name: str, auto_class: Any, options: dict[str, Any], reports: bool) -> tuple[Any, dict, StoredWeights]:
    """Returns the model, transformers' loading info, and the files that they come from."""
    transformers = import_transformers()
    features.require(Feature.LOADING)
    options = without_refused(options, REFUSED)
    options["trust_remote_code"] = bool(options.get("trust_remote_code"))  # with None, each rank would ask on stdin
    _check_dtype(options.get("dtype") or options.get("torch_dtype"))
    _refuse_distributed_checkpoint(Path(name, options.get("subfolder") or ""))
    stored = StoredWeights()
    pending: list[Quantisation] = []  # a model may load others as its parts

    def choose_quantizer(original: Any, config: Any, asked: Any, device_map: Any, *_: Any, **__: Any) -> Any:
        pending.append(Quantisation(name, config, asked))
        return None, config, device_map

    def load_weights(original: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        model, state_dict, checkpoint_files, load_config = _LOADERS_ARGUMENTS(call.arguments)
        quantisation = pending.pop() if pending else None  # an adapter has none
        if state_dict is None and checkpoint_files:
            state_dict = {}
            unpickle = partial(transformers.modeling_utils.load_state_dict, weights_only=load_config.weights_only)
            for file in checkpoint_files:
                state_dict |= stored.open(str(file), unpickle)
            if quantisation:
                quantisation.before_loading(state_dict, model, load_config.weight_mapping)
        call.arguments["state_dict"] = state_dict
        with without_progress_bars(transformers.logging):  # they would show no real work
            result = original(*call.args, **call.kwargs)
        info = result[0] if isinstance(result, tuple) else result  # 5.0 gives it alone
        if not load_config.ignore_mismatched_sizes:
            _check_shapes(name, info)
        if quantisation:
            quantisation.after_loading(model, info)
        return result

    with (
        one_at_a_time,
        LOAD_WEIGHTS.through(load_weights),
        CHOOSE_QUANTIZER.through(choose_quantizer),
        lazy_mode(),
        nullcontext() if reports else without_reports(),
    ):
        kind = auto_class or default_class(_stored_config(name, options))
        model, info = kind.from_pretrained(name, output_loading_info=True, **options)
    return model, info, stored


def without_refused(options: dict[str, Any], reasons: dict[str, str]) -> dict[str, Any]:
    for option, reason in reasons.items():
        if options.get(option) is not None and options[option] is not False:
            raise TypeError(f"from_pretrained doesn't take {option}: {reason}")
    return {option: value for option, value in options.items() if option not in reasons}


def _check_dtype(dtype: Any) -> None:
    if isinstance(dtype, str) and dtype != "auto" and not isinstance(getattr(torch, dtype, None), torch.dtype):
        raise ValueError(f"dtype must be a torch.dtype, the name of one such as 'bfloat16', or 'auto', not {dtype!r}")


def _check_shapes(name: str, info: Any) -> None:
    """Transformers' own error names no weight. It points to a report, which only rank 0 prints."""
    if info.mismatched_keys:
        key, stored, expected = min(info.mismatched_keys)
        raise ShapeError(
            f"{key} has shape {list(stored)} in {name}, but the model needs {list(expected)}; "
            "pass ignore_mismatched_sizes=True to initialise such weights anew"
        )


def _refuse_distributed_checkpoint(folder: Path) -> None:
    """Transformers would load it whole on each rank, with collectives over the world and not over our group."""
    if any(folder.glob("shard-*-model-*-of-*.safetensors")):
        raise ValueError(f"{folder} is a distributed checkpoint; load it with torch.distributed.checkpoint")


@contextmanager
def without_progress_bars(switches: Any) -> Iterator[None]:
    """Transformers' switches also set those of the hub."""
    from huggingface_hub import utils as hub

    was_on, hubs_were_off = switches.is_progress_bar_enabled(), hub.are_progress_bars_disabled()
    if was_on:
        switches.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            switches.enable_progress_bar()
        if was_on and hubs_were_off:
            hub.disable_progress_bars()


@contextmanager
def without_reports() -> Iterator[None]:
    thread = threading.get_ident()

    def is_another_threads(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    for name in _REPORTERS:
        logging.getLogger(name).addFilter(is_another_threads)
    try:
        yield
    finally:
        for name in _REPORTERS:
            logging.getLogger(name).removeFilter(is_another_threads)


def _stored_tensors(file: str, unpickle: Unpickle) -> dict[str, Any]:
    if file.endswith(".safetensors"):
        return read_file(file)
    mapped = unpickle(file)
    return {key: lazy_view(value) if isinstance(value, torch.Tensor) else value for key, value in mapped.items()}


def _stored_config(name: str, options: dict[str, Any]) -> Any:
    """Only to choose the class. Transformers reads the model's own configuration."""
    transformers = import_transformers()
    config = options.get("config")
    if isinstance(config, transformers.PreTrainedConfig):
        return config
    hub = {option: options[option] for option in HUB_OPTIONS if option in options}
    source = config or name
    has_config = config or transformers.utils.cached_file(
        source, "config.json", _raise_exceptions_for_missing_entries=False, **hub
    )
    adapter_options = hub | (options.get("adapter_kwargs") or {})
    if not has_config and (adapter := transformers.utils.find_adapter_config_file(source, **adapter_options)):
        with open(adapter, encoding="utf-8") as stream:
            source = json.load(stream)["base_model_name_or_path"]
    code = {option: options[option] for option in ("trust_remote_code", "code_revision") if option in options}
    return transformers.AutoConfig.from_pretrained(source, **hub, **code)


def default_class(config: Any) -> Any:
    """The causal model, unless there is none or it is only a piece of the checkpoint."""
    transformers = import_transformers()
    remote = {
        code.rpartition(".")[2]: auto for auto, code in getattr(config, "auto_map", {}).items() if isinstance(code, str)
    }
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    is_whole = causal and causal.config_class is type(config) and not getattr(config, "is_encoder_decoder", False)
    if is_whole or "AutoModelForCausalLM" in remote.values():
        return transformers.AutoModelForCausalLM
    for architecture in config.architectures or ():
        if named := getattr(transformers, remote.get(architecture, architecture), None):
            return named
    if causal:
        return transformers.AutoModelForCausalLM
    raise ValueError(f"this {config.model_type} checkpoint names no model class that transformers has; pass auto_class")
