"""Loads a Hugging Face model straight into its shards."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from sharded.comm import group_of
from sharded.nn.families import family_for
from sharded.nn.parallelize import parallelize
from sharded.tensor import ShardedTensor, wrap

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("this needs transformers: install torch-sharded with its hf extra") from error
    return transformers


def from_pretrained(
    name_or_folder: str | os.PathLike,
    *,
    auto_class: Any = None,
    process_group: ProcessGroup | None = None,
    **kwargs: Any,
) -> Any:
    """A Hugging Face model, parallelized and in eval mode. Each rank reads only its slices of the safetensors files.

    `auto_class` defaults to AutoModelForCausalLM. `kwargs` are `dtype`, `attn_implementation`, `config`, overrides
    of the configuration, and the hub's options such as `revision`.
    """
    group, name = group_of(process_group), os.fspath(name_or_folder)
    hub = {option: kwargs.pop(option) for option in _HUB_OPTIONS if option in kwargs}
    model, files = group.together(
        "from_pretrained", lambda: ((_empty_model(name, auto_class, hub, kwargs), _weight_files(name, hub)), {})
    )
    parallelize(model, process_group=process_group)
    return group.together("from_pretrained", lambda: (_load_slices(model, files, group.default_device), {})).eval()


@contextmanager
def _meta_parameters() -> Iterator[None]:
    """Buffers stay real, since those that a model computes for itself are not in its checkpoint."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def _empty_model(name: str, auto_class: Any, hub: dict[str, Any], options: dict[str, Any]) -> Any:
    transformers = import_transformers()
    dtype = options.pop("dtype", options.pop("torch_dtype", None))
    build = {key: options.pop(key) for key in ("attn_implementation",) if key in options}
    config = options.pop("config", None)
    if config is None:
        config, options = transformers.AutoConfig.from_pretrained(
            name, return_unused_kwargs=True, trust_remote_code=False, **hub, **options
        )
    if unknown := sorted(options.keys() - {"name_or_path", "trust_remote_code", *hub}):
        raise TypeError(f"from_pretrained doesn't take {', '.join(unknown)}")
    family_for(config)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{name} has quantised weights, which can't be split")
    if dtype in (None, "auto"):
        dtype = config.dtype or torch.float32
    if not isinstance(dtype := getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype, torch.dtype):
        raise ValueError(f"dtype must be a torch dtype, its name or 'auto', not {dtype!r}")

    auto_class = auto_class or transformers.AutoModelForCausalLM
    with _meta_parameters():
        model = (getattr(auto_class, "from_config", None) or auto_class._from_config)(config, dtype=dtype, **build)
    if model.can_generate():
        with suppress(OSError):  # the file is optional
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub)
    return model


def _weight_files(name: str, hub: dict[str, Any]) -> list[str]:
    from transformers.utils import cached_file

    def find(file: str) -> str | None:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)

    if single := find("model.safetensors"):
        return [single]
    if index := find("model.safetensors.index.json"):
        with open(index, encoding="utf-8") as text:
            return [cached_file(name, file, **hub) for file in sorted(set(json.load(text)["weight_map"].values()))]
    raise OSError(f"{name} has no weights in the safetensors format")


def _open(file: str) -> Any:
    from safetensors import SafetensorError, safe_open

    try:
        return safe_open(file, "pt")
    except SafetensorError as error:
        raise OSError(f"{file} is damaged: {error}") from None


def _load_slices(model: Any, files: list[str], device: torch.device) -> Any:
    prefix = f"{model.base_model_prefix}."  # a base model and a model with a head name the same weights differently
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    with ExitStack() as stack:
        handles = [stack.enter_context(_open(file)) for file in files]
        stored = {key.removeprefix(prefix): handle.get_slice(key) for handle in handles for key in handle.keys()}  # noqa: SIM118
        for parameter, aliases in names.items():
            found = [stored[key] for alias in aliases if (key := alias.removeprefix(prefix)) in stored]
            if not found:
                raise ValueError(f"the checkpoint has no {aliases[0]}")
            loaded, *copies = (_read(each, aliases[0], parameter, device) for each in found)
            if not all(torch.equal(copy, loaded) for copy in copies):
                raise ValueError(f"{' and '.join(aliases)} differ in the checkpoint; pass tie_word_embeddings=False")
            value = wrap(loaded, parameter._form) if isinstance(parameter, ShardedTensor) else loaded
            replacement = nn.Parameter(value, parameter.requires_grad)
            for alias in aliases:
                owner, _, attribute = alias.rpartition(".")
                setattr(model.get_submodule(owner), attribute, replacement)
    for buffer in model.buffers():
        buffer.data = buffer.to(device)
    return model


def _read(stored: Any, name: str, parameter: Tensor, device: torch.device) -> Tensor:
    if stored.get_shape() != list(parameter.shape):
        raise ValueError(f"{name} is {stored.get_shape()} in the checkpoint, but {list(parameter.shape)} in the model")
    if stored.get_dtype() not in ("F64", "F32", "F16", "BF16"):
        raise ValueError(f"{name} is quantised to {stored.get_dtype()} in the checkpoint, and can't be split")
    if not isinstance(parameter, ShardedTensor):
        values = stored[...]
    elif parameter._local.numel() == 0:
        values = torch.empty(parameter._local.shape)
    else:
        values = stored[tuple(slice(*span) for span in parameter._form.layout.box(parameter._form.group.rank))]
    return values.to(device, parameter.dtype, copy=True, memory_format=torch.contiguous_format)
