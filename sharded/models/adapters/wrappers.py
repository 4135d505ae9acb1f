"""Splits a model that has PEFT's adapters: takes their wrappers off, and puts them back round the parallel layers."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

from torch import nn

from sharded import compat, features
from sharded.comm.agreement.fingerprints import digest
from sharded.features import Feature
from sharded.models.adapters.peft_patches import check_methods, close_wrappers, numeric_settings, tensors_of
from sharded.models.adapters.quantizing import check_unquantized
from sharded.nn.weights import Weights, assign, digest_of_tensors

Function = TypeVar("Function", bound=Callable[..., Any])


def keeps_adapters(parallelize: Function) -> Function:
    """Lets `parallelize` see the bare model, so that adapters end up as if they had been added afterwards."""

    @wraps(parallelize)
    def run(model: Any, *args: Any, **kwargs: Any) -> Any:
        with _without_adapters(model, Weights(kwargs.get("process_group"))) as bare:
            parallelize(bare, *args, **kwargs)
        return model

    return cast(Function, run)


@contextmanager
def _without_adapters(model: Any, weights: Weights) -> Iterator[nn.Module]:
    peft = sys.modules.get("peft")

    def check() -> tuple[None, dict[str, Any]]:
        if not isinstance(model, nn.Module):
            raise ValueError(f"parallelize takes an nn.Module, not {type(model).__name__}")
        check_unquantized(model)
        for module in model.modules():
            if peft and isinstance(module, peft.PeftModel):
                check_methods(module.peft_config.values())
            if peft and isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer):
                features.require(Feature.ADAPTERS)
        return None, {"model or plan": digest([digest_of_tensors(tensors_of(model).items()), numeric_settings(model)])}

    weights.group.run_and_agree("parallelize", check)
    if peft is None:
        yield model
        return
    bare, tensors = _inner_model(model, peft), tensors_of(model)
    with ExitStack() as wrappers:
        _take_off(bare, wrappers, peft)
        bare_tensors, before = set(tensors_of(bare).values()), dict(bare.named_modules(remove_duplicate=False))
        yield bare
        after = dict(bare.named_modules(remove_duplicate=False))
    weights.take_first_ranks([each for each in tensors.values() if each not in bare_tensors])
    twins = {module: after[name] for name, module in before.items() if after.get(name, module) is not module}
    for table in [compat.child_table(module) for module in set(model.modules()) - set(after.values())]:
        table.update({name: twins[child] for name, child in table.items() if child in twins})
    _split_saved_copies(model, peft)
    close_wrappers(model, weights.group)


def _inner_model(model: Any, peft: Any) -> nn.Module:
    if isinstance(model, peft.PeftModel | peft.PeftMixedModel):
        model = model.base_model
    return model.model if isinstance(model, peft.tuners.tuners_utils.BaseTuner) else model


def _take_off(module: nn.Module, wrappers: ExitStack, peft: Any) -> None:
    """Closing `wrappers` puts them back."""
    table = compat.child_table(module)
    for name, child in list(table.items()):
        inner = _unwrapped(child, peft)
        if inner is not child:
            wrappers.callback(table.update, {name: child})
            table[name] = inner
        if inner is not None:
            _take_off(inner, wrappers, peft)


def _unwrapped(module: Any, peft: Any) -> Any:
    if isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer):
        return _unwrapped(module.base_layer, peft)
    if type(module).__module__.startswith("peft.") and hasattr(module, "original_module"):
        return _unwrapped(module.original_module, peft)
    return module


def _split_saved_copies(model: nn.Module, peft: Any) -> None:
    """For `modules_to_save`, an adapter has its own copy of a module. That becomes a copy of the split module."""
    split_of: dict[nn.Parameter, nn.Parameter] = {}  # so that tied copies stay tied
    for wrapper in [each for each in model.modules() if isinstance(each, peft.utils.other.ModulesToSaveWrapper)]:
        for adapter, whole in list(wrapper.modules_to_save.items()):
            split = copy.deepcopy(wrapper.original_module).train(whole.training)
            if split.state_dict().keys() != whole.state_dict().keys():
                continue
            for name, parameter in whole.named_parameters():
                own = split.get_parameter(name).detach().to(parameter.dtype).copy_(parameter.detach())
                split_of.setdefault(parameter, nn.Parameter(own, parameter.requires_grad))
                assign(split, name, split_of[parameter])
            for name, buffer in whole.named_buffers():
                split.get_buffer(name).copy_(buffer)
            wrapper.modules_to_save[adapter] = split
