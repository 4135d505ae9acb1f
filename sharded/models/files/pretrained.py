"""Loads a Hugging Face model straight into its shards."""

import os
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from sharded.comm import Group, group_of
from sharded.comm.agreement.fingerprints import digest
from sharded.launch.joining import join_if_launched
from sharded.models.adapters.auto_classes import is_auto_peft_class, load_with_adapter
from sharded.models.adapters.quantizing import return_free_memory
from sharded.models.files import diffusers_loading
from sharded.models.files.lazy import LazyTensor
from sharded.models.files.lazy_loading import StoredWeights, load_lazily
from sharded.models.files.patch_points import import_transformers
from sharded.models.parallelize import parallelize
from sharded.models.quantised.formats import formats_of
from sharded.models.quantised.unread import UnreadWeight
from sharded.models.trust import is_diffusers_model
from sharded.nn import packed_cuts
from sharded.nn.packed import PackedWeight
from sharded.nn.weights import assign
from sharded.specs.placing import usable_gpu
from sharded.tensor.sharded_tensor import ShardedTensor, wrap
from sharded.tensor.state import form_of, local_of


def from_pretrained(
    name_or_folder: str | os.PathLike,
    *,
    auto_class: Any = None,
    process_group: ProcessGroup | None = None,
    device: str | int | torch.device | None = None,
    plan: Mapping[str, str] | None = None,
    **kwargs: Any,
) -> Any:
    """Loads a Hugging Face model with its library's own loader, parallelized. Each rank reads only its slices.

    Args:
        name_or_folder: The model's name on the hub, or a folder. For a model in a diffusers pipeline, add `subfolder=`.
        auto_class: The class to load, of transformers or diffusers. It defaults to `AutoModelForCausalLM`, or for a
            checkpoint that is no causal model, to the class that its configuration names. With one of PEFT's
            `AutoPeftModel` classes, the name is an adapter's, and the result is a `PeftModel`.
        process_group: The ranks to split it over. It defaults to all of them.
        device: Defaults to this rank's GPU if the group has NCCL, and else the CPU.
        plan: As in `parallelize`.
        **kwargs: As in that library's `from_pretrained`. Those that can't be honoured, such as `device_map`, raise
            TypeError.

    Example:
        >>> model = sharded.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> model.lm_head.weight.local_tensor().shape
        torch.Size([24576, 576])
        >>> model(torch.tensor([[1, 2, 3]], device=model.device)).logits.shape
        torch.Size([1, 3, 49152])
    """
    join_if_launched()
    group, returns_info = group_of(process_group), kwargs.pop("output_loading_info", False)
    # This comes first, since the first message settles the GPU that all messages travel from.
    target = group.run_on_all("from_pretrained", lambda: _usable_device(device, group))
    load = partial(_load, group=group, target=target, plan=plan)
    if is_auto_peft_class(auto_class):
        model, info = load_with_adapter(os.fspath(name_or_folder), auto_class, kwargs, load, group)
    else:
        model, info = load(name_or_folder, auto_class, kwargs)
    return (model, info) if returns_info else model


def _load(
    name_or_folder: str | os.PathLike,
    auto_class: Any,
    kwargs: dict[str, Any],
    *,
    group: Group,
    target: torch.device,
    plan: Mapping[str, str] | None,
) -> tuple[Any, dict]:
    def prepare() -> tuple[tuple[Any, dict, StoredWeights, dict[str, Tensor]], dict[str, Any]]:
        name = os.fspath(name_or_folder)
        diffusers_loading.refuse_single_file(name)
        is_for_diffusers = diffusers_loading.is_for_diffusers(name, auto_class, kwargs)
        load = diffusers_loading.load_lazily if is_for_diffusers else load_lazily
        model, info, stored = load(name, auto_class, kwargs, reports=group.rank == 0)
        facts = {"kind of device": target.type, "configuration": digest(_settings_of(model))}
        return (model, info, stored, _take_unread(model)), facts

    model, info, stored, unread = group.run_and_agree("from_pretrained", prepare)
    # Reading a whole checkpoint to compare it is slow, so ranks that share their files don't.
    if len(set(group.all_gather_json(digest(stored.stamps), "from_pretrained"))) > 1:
        group.run_and_agree("from_pretrained", lambda: (None, {"checkpoint": stored.checksum()}))
    parallelize(model, plan, process_group=group.process_group)
    group.run_on_all("from_pretrained", lambda: _read_slices(model, unread, target, shows_progress=group.rank == 0))
    if formats := formats_of(model.parameters()):
        for each in formats:
            each.finish(model)
        # Or a loop that is meant to train all weights would train only norms and embeddings, and not say so.
        for name, parameter in model.named_parameters():
            if not any(adapter in name.split(".") for adapter in getattr(model, "peft_config", ())):
                parameter.requires_grad_(False)
        return_free_memory()
    return model, info


def _settings_of(model: Any) -> Any:
    if is_diffusers_model(model):  # the other entries hold its path, and names in the order of a set
        return sorted((key, value) for key, value in model.config.items() if not key.startswith("_"))
    return model.config, getattr(model, "generation_config", None)


def load_converted(model: nn.Module, folder: str, names: Collection[str]) -> set[str]:
    """Loads those of the named weights that the folder holds in another form, and returns their names."""
    kind = next(each for each in type(model).__mro__ if each.__module__.startswith("transformers"))
    stored, info, _ = load_lazily(folder, kind, {}, reports=False)
    state = stored.state_dict()
    found = (state.keys() & names) - set(info["missing_keys"])
    for name in sorted(found):
        value = state.pop(name)
        model.load_state_dict({name: value.read() if isinstance(value, LazyTensor) else value}, strict=False)
    return found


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


def _take_unread(model: nn.Module) -> dict[str, Tensor]:
    """Leaves meta parameters in their place. What is real, such as a missing weight, will get rank 0's values."""
    for buffer, names in _names_of(model.named_buffers(remove_duplicate=False)).items():
        if isinstance(buffer, LazyTensor):
            _assign(model, names, buffer.read())
    unread: dict[str, Tensor] = {}
    for parameter, names in _names_of(model.named_parameters(remove_duplicate=False)).items():
        if isinstance(parameter, LazyTensor):
            if parameter.is_real:
                values = parameter.read()
            else:
                values = _on_meta(parameter)
                unread[names[0]] = parameter
            _assign(model, names, nn.Parameter(values, parameter.requires_grad))
        elif isinstance(parameter, UnreadWeight):
            unread[names[0]] = parameter
            outline = packed_cuts.mapped(parameter.packed, _on_meta)
            _assign(model, names, nn.Parameter(PackedWeight(outline, parameter.packing), False))
    return unread


def _read_slices(model: nn.Module, unread: dict[str, Tensor], device: torch.device, shows_progress: bool) -> None:
    # All memory is taken before any is filled. Between the temporaries of reading, weights would fragment the heap.
    for parameter, names in _names_of(model.named_parameters(remove_duplicate=False)).items():
        _assign(model, names, nn.Parameter(_with_memory(parameter, device), parameter.requires_grad))
    for buffer in model.buffers():
        buffer.data = buffer.to(device)
    to_read = list(unread)
    library = diffusers_loading.import_diffusers() if is_diffusers_model(model) else import_transformers()
    for name in library.logging.tqdm(to_read, desc="Loading shards") if shows_progress else to_read:
        _fill(model.get_parameter(name).detach(), unread.pop(name))  # which drops whatever it had to compute whole


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _with_memory(tensor: Tensor, device: torch.device) -> Tensor:
    if isinstance(tensor, PackedWeight):
        return tensor.like(packed_cuts.mapped(tensor.packed, partial(_with_memory, device=device)))
    local = local_of(tensor) if isinstance(tensor, ShardedTensor) else tensor.detach()
    local = torch.empty(local.shape, dtype=local.dtype, device=device) if local.is_meta else local.to(device)
    return wrap(local, form_of(tensor)) if isinstance(tensor, ShardedTensor) else local


def _fill(held: Tensor, source: Any) -> None:
    if isinstance(held, PackedWeight):
        packed = packed_cuts.with_blocks(source.packed, packed_cuts.blocks_of(held.packed))  # a cut may shrink them
        for pair in zip(packed_cuts.parts_of(held.packed), packed_cuts.parts_of(packed), strict=True):
            _fill(*pair)
    elif isinstance(held, ShardedTensor):
        for shard in held.local_shards():
            source.read_into(shard.tensor, shard.metadata.shard_offsets)
    else:
        source.read_into(held, [0] * held.ndim)


def _names_of(named: Iterable[tuple[str, Tensor]]) -> dict[Tensor, list[str]]:
    names: dict[Tensor, list[str]] = {}
    for name, tensor in named:
        names.setdefault(tensor, []).append(name)
    return names


def _assign(model: nn.Module, names: list[str], tensor: Tensor) -> None:
    for name in names:
        assign(model, name, tensor)
