"""Lets torchao's `quantize_` work on a split model, or refuse it before it has changed any layer."""

import ctypes
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharded.kernels.packed import Packed
from sharded.layout import Layout
from sharded.models.quantised.torchao_int8 import TorchaoInt8
from sharded.nn.packed import PackedWeight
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

    layers, device = group.run_and_agree("quantize_", check)
    int8 = TorchaoInt8.of_config(config)
    for layer in layers:
        if device is not None:  # a layer at a time, since the device may have no room for all floats
            layer.to(device)
        layer.weight = nn.Parameter(_quantized(layer.weight, int8), requires_grad=False)
        return_free_memory()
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
def _quantized(weight: Tensor, int8: TorchaoInt8) -> PackedWeight:
    form = form_of(weight) if isinstance(weight, ShardedTensor) else None
    values, scale = _quantized_shard(weight, form, int8) if form else int8.values_and_scale(weight.detach())
    packed = Packed(values, scale, None, "int8", 1, weight.shape[1])
    origin = int8.made("the weight", packed).packing.origin
    return PackedWeight.of(packed, weight.dtype, form=form and Form(form.group, form.layout), origin=origin)


def _quantized_shard(weight: Any, form: Form, int8: TorchaoInt8) -> tuple[Tensor, Tensor]:
    """Torchao quantises this rank's shard, with a column added so that it finds the scales of whole rows."""
    group, layout, local = form.group, form.layout, local_of(weight)
    of_scale = Layout(layout.grid, (layout.shape[0], 1), (layout.splits[0], None))
    padded = F.pad(local, (0, 2, 0, 1))  # the rest of the padding is for an empty shard
    if layout.splits[1] and not local.is_meta:
        padded[:-1, -1:] = local_as(weight.abs().amax(1, keepdim=True), of_scale, group, "quantize_")
    values, scale = int8.values_and_scale(padded)
    values = values[:-1, :-2].clone(memory_format=torch.contiguous_format)
    return wrap(values, Form(group, layout)), wrap_result(scale[:-1].clone(), Form(group, of_scale))


def return_free_memory() -> None:
    """Glibc keeps the holes that float shards and temporaries leave between packed ones, unless it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
