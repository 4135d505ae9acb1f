"""Gathers the ShardedTensors that leave a model or a module, or enter one whose code needs whole tensors."""

import copy
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from sharded import compat, dynamo
from sharded.models import context
from sharded.models.gathered_outputs import gathered
from sharded.tensor.sharded_tensor import ShardedTensor


def make_outputs_plain(module: nn.Module) -> None:
    module.register_forward_hook(plain_outputs)


def make_result_whole(layer: nn.Module) -> None:
    """For a layer whose result is one pending sum."""
    layer.register_forward_hook(_whole_result)


def _whole_result(layer: nn.Module, args: Any, result: Tensor) -> Tensor:
    return result.full_tensor() if isinstance(result, ShardedTensor) else result


def gives_plain_outputs(module: nn.Module) -> bool:
    return any(plain_outputs in table.values() for table in compat.forward_hook_tables(module))


def make_inputs_plain(module: nn.Module) -> None:
    module.register_forward_pre_hook(_plain_inputs, with_kwargs=True)


def _plain_inputs(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    return _plain((args, kwargs))


def plain_outputs(module: nn.Module, args: Any, output: Any) -> Any:
    if not is_dynamo_compiling():
        spared = tuple(map(id, context.current().keep_logits_split))
    elif (spared := _spared_in_graph()) and id(module) == spared[-3]:
        _end_sparing()
    return _plain(output, partial(_gathered_unless_logits, module, output, spared))


def _gathered_unless_logits(module: nn.Module, output: Any, spared: tuple[int, ...], tensor: ShardedTensor) -> Tensor:
    if not spared or id(module) not in spared or (torch.is_grad_enabled() and not tensor.requires_grad):
        return gathered(tensor)
    logits = output if id(module) == spared[-1] else getattr(output, "logits", None)
    return tensor if tensor is logits else gathered(tensor)


def _plain(value: Any, gather: Callable[[Any], Tensor] = gathered) -> Any:
    """`value` itself, if it holds no ShardedTensor."""
    if isinstance(value, Tensor):
        return gather(value) if isinstance(value, ShardedTensor) else value
    leaves = compat.tree_leaves(value)
    if len(leaves) != 1 or leaves[0] is not value:
        plain = [_plain(leaf, gather) for leaf in leaves]
        if all(new is old for new, old in zip(plain, leaves, strict=True)):
            return value
        return compat.tree_map_only(object, lambda _: plain.pop(0), value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        original = value
        for field in dataclasses.fields(value):
            if (new := _plain(old := getattr(value, field.name, None), gather)) is not old:
                value = copy.copy(value) if value is original else value
                object.__setattr__(value, field.name, new)
    return value


@dynamo.constant_in_graphs
def spare_in_graph(*modules: int) -> bool:
    """Adds a model, its base model and its head to `keep_logits_split`, by their ids, until that model returns."""
    dynamo.facts_of_graph()["spared"] = _spared_in_graph() + modules
    return True


@dynamo.constant_in_graphs
def _end_sparing() -> bool:
    dynamo.facts_of_graph()["spared"] = _spared_in_graph()[:-3]
    return True


@dynamo.constant_in_graphs
def _spared_in_graph() -> tuple[int, ...]:
    return dynamo.facts_of_graph().get("spared", ())
