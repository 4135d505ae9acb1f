"""What PEFT must do differently on a split model. Adapters stay whole plain tensors, so that is little."""

import sys
import threading
from collections.abc import Callable, Iterable
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from sharded import compat
from sharded.comm import Group
from sharded.comm.agreement.fingerprints import checksum, digest
from sharded.models.adapters.all_or_none import all_or_none, meet
from sharded.models.facade import wrap_model
from sharded.models.outputs import make_outputs_plain
from sharded.models.randomness import first_ranks_random_numbers
from sharded.nn import load_notes
from sharded.nn.loading import own_copy
from sharded.nn.packed import PackedWeight
from sharded.nn.weights import Weights, digest_of_tensors, group_of_model
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import form_of


def layer_classes() -> set[type]:
    peft = sys.modules["peft"]
    return _family_of(peft.tuners.tuners_utils.BaseTunerLayer) | set(peft.utils.ModulesToSaveWrapper.__mro__)


def note_swap(
    original: Callable[..., Any], /, model: nn.Module, state_dict: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    try:
        return original(model, state_dict, adapter_name, *args, **kwargs)
    finally:  # a swap that fails may have changed some layers
        for layer in model.modules():
            if _note_load in compat.load_hooks(layer) and adapter_name in getattr(layer, "scaling", ()):
                scaling = layer.scaling[adapter_name]  # type: ignore[index]
                load_notes.note(layer, f"scaling.{adapter_name}", repr(float(scaling)))


def _note_load(layer: nn.Module, *_: Any) -> None:
    """`set_peft_model_state_dict` ends in `load_state_dict`, which runs this."""
    load_notes.note(layer, "adapters")


def _family_of(base: type) -> set[type]:
    return {base}.union(*map(_family_of, base.__subclasses__()))


def _model_among(owner: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    return next((each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module)), owner)


def on_all_or_none(original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    model = _model_among(owner, args, kwargs)
    group = group_of_model(model)
    if group is None:
        return original(owner, *args, **kwargs)
    with all_or_none(group, model):
        return original(owner, *args, **kwargs)


def add_one_adapter(original: Callable[..., Any], owner: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Ranks that drew an adapter each would mix them in their sums."""
    model = _model_among(owner, args, kwargs)
    group = group_of_model(model)
    if group is None:
        return original(owner, *args, **kwargs)
    before = set(tensors_of(model).values())
    with all_or_none(group, model), first_ranks_random_numbers(group, model):
        check_methods((*args, *kwargs.values()))
        result = original(owner, *args, **kwargs)
        added = {name: tensor for name, tensor in tensors_of(owner).items() if tensor not in before}
        meet(group, "added", adapter=digest([digest_of_tensors(added.items()), numeric_settings(owner)]))
    Weights(group.process_group).take_first_ranks(added.values())  # not every method draws from torch's generators
    close_wrappers(owner, group)
    return result


def numeric_settings(model: nn.Module) -> list[dict[str, Any]]:
    """Such as `lora_alpha`, which no tensor shows. Paths, and the order of sets, may differ between ranks."""
    return [
        {name: value for name, value in vars(each).items() if isinstance(value, int | float) or name == "alpha_pattern"}
        for each in getattr(model, "peft_config", {}).values()
    ]


def check_methods(configs: Iterable[Any]) -> None:
    for config in configs:
        if getattr(config, "peft_type", None) in ("PREFIX_TUNING", "CARTRIDGE"):
            raise ValueError(
                f"{type(config).__name__} fills the KV cache for all heads, but a rank caches only its own"
            )


def load_into_shards(original: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Each rank reads the adapter's file for itself, so ranks compare what they have read."""
    group = group_of_model(model)
    if group is None:
        return original(model, *args, **kwargs)
    before, thread = set(tensors_of(model).values()), threading.get_ident()
    checksums: list[str] = []

    def own_part(module: nn.Module, name: str, new: nn.Parameter) -> Any:
        """The file may hold whole layers, such as the embedding. A loader would assign them to each rank whole."""
        old = compat.parameter_table(module).get(name)
        if not isinstance(old, ShardedTensor) or type(new) is not nn.Parameter or new.shape != old.shape:
            return None
        if threading.get_ident() == thread:
            checksums.append(_checksum({name: new}))
        part = nn.Parameter(own_copy(new, form_of(old)), new.requires_grad)
        vars(part).update(vars(new))  # transformers marks what it has loaded
        return part

    def compare_first(module: nn.Module, state: dict[str, Any], *_: Any) -> None:
        """PEFT goes on to overwrite tensors in place, which can't be taken back."""
        meet(group, "read", adapter=_checksum(state))

    with (
        all_or_none(group, model),
        register_module_parameter_registration_hook(own_part),
        model.register_load_state_dict_pre_hook(compare_first),
    ):
        result = original(model, *args, **kwargs)
        checksums.append(_checksum({name: each for name, each in tensors_of(model).items() if each not in before}))
        meet(group, "loaded", adapter=digest(sorted(checksums)))
    return result


def _checksum(tensors: dict[str, Any]) -> str:
    """Of those that each rank has whole."""
    whole = {name: each for name, each in tensors.items() if type(each) in (Tensor, nn.Parameter) and not each.is_meta}
    return digest([(name, whole[name].shape, checksum(whole[name])) for name in sorted(whole)])


def merge_and_unload(original: Callable[..., Any], tuner: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A split weight lends its id as the address by which PEFT sees whether the head is still tied."""
    load_notes.compare_loads(tuner)  # now, since its notes go with the adapters
    split = [each for each in tuner.parameters() if isinstance(each, ShardedTensor | PackedWeight)]
    for weight in split:
        vars(weight)["data_ptr"] = partial(id, weight)
    try:
        return original(tuner, *args, **kwargs)
    finally:
        for weight in split:
            del vars(weight)["data_ptr"]


def adapters_in_order(
    original: Callable[..., Any], layer: nn.Module, x: Tensor, *args: Any, adapter_names: list[str], **kwargs: Any
) -> Any:
    """Ranks that ran a batch's adapters in different orders would mix their sums."""
    names = sorted(set(adapter_names))
    if len(names) < 2 or not (isinstance(x, ShardedTensor) or group_of_model(layer)):
        return original(layer, x, *args, adapter_names=adapter_names, **kwargs)
    parts, order, offsets = [], [], kwargs.get("alora_offsets")
    for name in names:
        rows = [row for row, each in enumerate(adapter_names) if each == name]
        if offsets is not None:
            kwargs["alora_offsets"] = [offsets[row] for row in rows]
        parts.append(original(layer, x[rows], *args, adapter_names=[name] * len(rows), **kwargs))
        order += rows
    return torch.cat(parts)[sorted(range(len(order)), key=order.__getitem__)]


def close_wrappers(model: nn.Module, group: Group) -> None:
    """Does for PEFT's models what `wrap_models` has done for the model inside them."""
    peft = sys.modules["peft"]
    for module in model.modules():
        if isinstance(module, peft.PeftModel) and "save_pretrained" not in vars(module):
            wrap_model(module, group)
        is_adapted = isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer | peft.PeftModel)
        if is_adapted and _note_load not in compat.load_hooks(module):
            module.register_load_state_dict_pre_hook(_note_load)
        # A tuner calls its model's `forward` directly, which skips that model's own hook.
        if isinstance(module, peft.tuners.tuners_utils.BaseTuner) and not compat.has_forward_hooks(module):
            make_outputs_plain(module)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(sorted([*model.named_parameters(), *model.named_buffers()], key=itemgetter(0)))
