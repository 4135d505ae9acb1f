"""Makes a parallelized model look like a plain one from outside."""

import copy
import dataclasses
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor, nn

from sharded import compat
from sharded.comm import Group
from sharded.models.decoding.compiling import CompiledStep
from sharded.models.decoding.greedy import spared_logits
from sharded.models.decoding.joint import generate_jointly
from sharded.models.entry import guard_entry
from sharded.models.files.saving import save_from_first_rank
from sharded.models.gathered_outputs import gathered
from sharded.models.training import split_logits
from sharded.models.trust import is_transformers_model
from sharded.models.weight_changes import guard_weights
from sharded.nn import state_owners
from sharded.nn.traced import Traceable
from sharded.nn.weights import group_of_model
from sharded.tensor.sharded_tensor import ShardedTensor


def close(model: nn.Module, group: Group) -> None:
    """Users may also call the transformers models inside `model`, such as its base model or its encoder."""
    for module in model.modules():
        if module is model or module is getattr(model, "base_model", None) or is_transformers_model(module):
            close_one(module, group)
        if is_transformers_model(module):
            for layer in module.modules():
                if isinstance(layer, Traceable):
                    layer._is_traced = True


def make_outputs_plain(module: nn.Module) -> None:
    module.register_forward_hook(_plain_outputs)


def gives_plain_outputs(module: nn.Module) -> bool:
    return any(_plain_outputs in table.values() for table in compat.forward_hook_tables(module))


def make_inputs_plain(module: nn.Module) -> None:
    module.register_forward_pre_hook(_plain_inputs, with_kwargs=True)


def close_one(model: Any, group: Group) -> None:
    make_outputs_plain(model)
    guard_weights(model, group)
    state_owners.watch(model)
    if group.size > 1 and group_of_model(model):
        guard_entry(model, group)
    wrappers: dict[str, Callable[..., Any]] = dict.fromkeys(["generate", "generate_speech"], generate_jointly)
    for name, wrapper in (wrappers | {"save_pretrained": save_from_first_rank}).items():
        if callable(method := getattr(model, name, None)) and not isinstance(method, nn.Module):
            vars(model)[name] = update_wrapper(partial(wrapper, group, model, method), method, updated=())
    if hasattr(model, "get_compiled_call"):
        vars(model)["get_compiled_call"] = CompiledStep(model, group)


def _plain_inputs(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    return _plain((args, kwargs))


def _plain_outputs(module: nn.Module, args: Any, output: Any) -> Any:
    for_loss = split_logits(module, output)
    return _plain(output, spared_logits(module, output) if for_loss is None else for_loss)


def _plain(value: Any, spared: Tensor | None = None) -> Any:
    """`value` itself, if it holds no ShardedTensor but the `spared` one."""
    if isinstance(value, Tensor):
        return gathered(value) if isinstance(value, ShardedTensor) and value is not spared else value
    leaves = compat.tree_leaves(value)
    if len(leaves) != 1 or leaves[0] is not value:
        plain = [_plain(leaf, spared) for leaf in leaves]
        if all(new is old for new, old in zip(plain, leaves, strict=True)):
            return value
        return compat.tree_map_only(object, lambda _: plain.pop(0), value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        original = value
        for field in dataclasses.fields(value):
            if (new := _plain(old := getattr(value, field.name, None), spared)) is not old:
                value = copy.copy(value) if value is original else value
                object.__setattr__(value, field.name, new)
    return value
