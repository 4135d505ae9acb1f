"""Lets torchao's `quantize_` work on a split model, or refuse it before it has changed any layer."""

import ctypes
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharded import compat
from sharded.nn.int8 import Int8Weight, layout_of_scale
from sharded.nn.weights import group_of_model, refuse_after_fully_shard
from sharded.tensor.form import Form
from sharded.tensor.sharded_tensor import ShardedTensor, local_as, wrap, wrap_result
from sharded.tensor.state import form_of, local_of


def check_unquantized(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if type(parameter).__module__.startswith("torchao."):
            raise ValueError(
                f"{name} is quantised, as torchao's {type(parameter).__name__}; split the model first, "
                "and then quantise it with Int8WeightOnlyConfig"
            )


def quantize(original: Any, /, model: nn.Module, config: Any, *args: Any, **kwargs: Any) -> Any:
    if not (group := group_of_model(model)):
        return original(model, config, *args, **kwargs)

    def check() -> tuple[tuple[list[Any], Any], dict[str, Any]]:
        _check_config(config)
        refuse_after_fully_shard(model, "quantize_")
        call = inspect.signature(original).bind(model, config, *args, **kwargs)
        is_chosen = call.arguments.get("filter_fn") or call.signature.parameters["filter_fn"].default
        modules = model.named_modules(remove_duplicate=False)  # a filter may pick a layer by any of its names
        chosen = {name: module for name, module in modules if is_chosen(module, name)}
        for name, module in chosen.items():
            _check_layer(name, module)
        if not chosen:
            raise ValueError("quantize_ finds no layer to quantise in this model")
        return (list(dict.fromkeys(chosen.values())), call.arguments.get("device")), {"choice of layers": list(chosen)}

    def quantize_plain(layer: nn.Module) -> None:
        original(layer, config, lambda module, name: module is layer)

    layers, device = group.run_and_agree("quantize_", check)
    for layer in layers:
        if device is not None:  # a layer at a time, since the device may have no room for all floats
            layer.to(device)
        if isinstance(layer.weight, ShardedTensor):
            layer.weight = _quantized(layer.weight, quantize_plain)
            _return_free_memory()
        else:
            layer.register_forward_pre_hook(_whole_inputs)
            quantize_plain(layer)
    if device is not None:
        model.to(device)
    return None


def _check_config(config: Any) -> None:
    name = type(config).__name__
    if name == "Int8WeightOnlyConfig":
        if config.granularity == type(config)().granularity and config.group_size is None:
            return
        name += f" with {config.granularity}"
    raise ValueError(f"a split model can't be quantised with {name}, only with Int8WeightOnlyConfig and a scale a row")


def _check_layer(name: str, layer: nn.Module) -> None:
    weight = getattr(layer, "weight", None)
    if not isinstance(weight, Tensor) or (group_of_model(layer) and not isinstance(layer, nn.Linear)):
        raise ValueError(f"{name} can't be quantised: it is a {type(layer).__name__}, and not an nn.Linear")
    if type(weight) not in (nn.Parameter, ShardedTensor):
        raise ValueError(f"{name} is quantised already")
    if weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"{name} can't be quantised: torchao doesn't take {weight.dtype}")


@torch.no_grad()
def _quantized(weight: ShardedTensor, quantize_plain: Callable[[nn.Module], None]) -> nn.Parameter:
    """Torchao quantises this rank's shard, with a column added so that it finds the scales of whole rows."""
    group, layout, local = form_of(weight).group, form_of(weight).layout, local_of(weight)
    padded = F.pad(local, (0, 2, 0, 1))  # the rest of the padding is for an empty shard
    if layout.splits[1] and not local.is_meta:
        largest = weight.abs().amax(1, keepdim=True)
        padded[:-1, -1:] = local_as(largest, layout_of_scale(layout), group, "quantize_")
    stand_in = nn.Linear(1, 1, bias=False, device="meta")
    stand_in.weight = nn.Parameter(padded, requires_grad=False)
    quantize_plain(stand_in)
    result: Any = stand_in.weight
    values = wrap(result.qdata[:-1, :-2].clone(memory_format=torch.contiguous_format), Form(group, layout))
    scale = wrap_result(result.scale[:-1].clone(), Form(group, layout_of_scale(layout)))
    return nn.Parameter(Int8Weight(values, scale, weight.dtype), requires_grad=False)


def _return_free_memory() -> None:
    """Glibc keeps the holes that float shards and temporaries leave between the int8 ones, unless it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _whole_inputs(layer: nn.Module, args: tuple) -> tuple:
    """For a layer that is not split. Torchao's own tensors can't meet a ShardedTensor."""
    return compat.tree_map_only(ShardedTensor, ShardedTensor.full_tensor, args)
