"""Loads a Hugging Face model straight into its shards."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from sharded.comm import Group, group_of
from sharded.models.parallelize import parallelize
from sharded.specs.placing import usable_gpu
from sharded.tensor.sharded_tensor import ShardedTensor, wrap
from sharded.tensor.state import form_of, local_of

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
    device: str | int | torch.device | None = None,
    **kwargs: Any,
) -> Any:
    """Loads a Hugging Face model, parallelized and in eval mode. Each rank reads only its slices of the weights.

    Args:
        name_or_folder: The model's name on the hub, or a folder. Its weights must be in the safetensors format.
        auto_class: The transformers class to build. It defaults to `AutoModelForCausalLM`.
        process_group: The ranks to split it over. It defaults to all of them.
        device: Defaults to this rank's GPU if the group has NCCL, and else the CPU.
        **kwargs: `dtype`, `attn_implementation`, `config`, overrides of the configuration, and the hub's options
            such as `revision`.

    Example:
        >>> model = sharded.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> model.lm_head.weight.local_tensor().shape
        torch.Size([24576, 576])
        >>> model(torch.tensor([[1, 2, 3]], device=model.device)).logits.shape
        torch.Size([1, 3, 49152])
    """
    group, name = group_of(process_group), os.fspath(name_or_folder)
    hub = {option: kwargs.pop(option) for option in _HUB_OPTIONS if option in kwargs}

    def prepare() -> tuple[tuple[torch.device, Any, list[str]], dict[str, Any]]:
        target = _usable_device(device, group)
        found = target, _empty_model(name, auto_class, hub, kwargs), _weight_files(name, hub)
        return found, {"kind of device": target.type}

    target, model, files = group.run_and_agree("from_pretrained", prepare)
    parallelize(model, process_group=process_group)
    return group.run_on_all("from_pretrained", lambda: _load_slices(model, files, group, target)).eval()


def _usable_device(device: Any, group: Group) -> torch.device:
    if device is None:
        return group.default_device
    try:
        named = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        named = None
    if named is None or named.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu', 'cuda' for this rank's GPU, or one such as 'cuda:1', not {device!r}")
    return usable_gpu(group, named, f"the device is {device!r}") if named.type == "cuda" else torch.device("cpu")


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
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{name} has quantised weights, which can't be split")
    if dtype in (None, "auto"):
        dtype = config.dtype or torch.float32
    if isinstance(dtype, str):
        dtype = getattr(torch, dtype, dtype)
    if not isinstance(dtype, torch.dtype):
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
        try:
            files = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise OSError(f"{index} is damaged: {error!r}") from None
        return [cached_file(name, file, **hub) for file in files]
    raise OSError(f"{name} has no weights in the safetensors format")


def _open(file: str) -> Any:
    from safetensors import SafetensorError, safe_open

    try:
        return safe_open(file, "pt")
    except SafetensorError as error:
        raise OSError(f"{file} is damaged: {error}") from None


def _load_slices(model: Any, files: list[str], group: Group, device: torch.device) -> Any:
    def canonical(name: str) -> str:
        """A base model and a model with a head name the same weights differently, and so do old BERT files."""
        name = name.removeprefix(f"{model.base_model_prefix}.")
        return re.sub(r"LayerNorm\.gamma$", "LayerNorm.weight", re.sub(r"LayerNorm\.beta$", "LayerNorm.bias", name))

    stored: dict[str, tuple[str, str]] = {}
    for file in files:
        with _open(file) as handle:
            stored |= {canonical(key): (file, key) for key in handle.keys()}  # noqa: SIM118
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    if missing := [aliases[0] for aliases in names.values() if not stored.keys() & map(canonical, aliases)]:
        more = f", and lacks {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ValueError(f"the checkpoint has no {missing[0]}{more} of the weights of a {type(model).__name__}")

    to_load = names.items()
    if group.rank == 0:
        to_load = import_transformers().logging.tqdm(to_load, desc="Loading shards")
    for parameter, aliases in to_load:
        found = [stored[key] for key in map(canonical, aliases) if key in stored]
        loaded, *copies = (_read(*each, parameter, device) for each in found)
        if not all(torch.equal(copy, loaded) for copy in copies):
            raise ValueError(f"{' and '.join(aliases)} differ in the checkpoint; pass tie_word_embeddings=False")
        replacement = nn.Parameter(_held_as(parameter, loaded), parameter.requires_grad)
        for alias in aliases:
            owner, _, attribute = alias.rpartition(".")
            setattr(model.get_submodule(owner), attribute, replacement)
    for buffer in model.buffers():
        buffer.data = buffer.to(device)
    return model


def _held_as(parameter: Tensor, local: Tensor) -> Any:
    return wrap(local, form_of(parameter)) if isinstance(parameter, ShardedTensor) else local


def _read(file: str, key: str, parameter: Tensor, device: torch.device) -> Tensor:
    """This rank's part. The file is mapped anew for each weight, or every page read would stay in this process."""
    with _open(file) as handle:
        stored, shape = handle.get_slice(key), list(parameter.shape)
        if stored.get_shape() != shape:
            raise ValueError(f"{key} is {stored.get_shape()} in the checkpoint, but {shape} in the model")
        if stored.get_dtype() not in ("F64", "F32", "F16", "BF16"):
            raise ValueError(f"{key} is quantised to {stored.get_dtype()} in the checkpoint, and can't be split")
        if not isinstance(parameter, ShardedTensor):
            return stored[...].to(device, parameter.dtype, copy=True)
        local = torch.empty(local_of(parameter).shape, dtype=parameter.dtype, device=device)
        for shard in _held_as(parameter, local).local_shards():
            if shard.tensor.numel():
                box = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
                shard.tensor.copy_(stored[tuple(slice(start, start + size) for start, size in box)])
        return local
