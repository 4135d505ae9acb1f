"""Lets torchao's `quantize_` work on a split model, or refuse it before it has changed any layer."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharded import compat
from sharded.models.adapters.patching import around
from sharded.nn.int8 import Int8Weight, layout_of_scale
from sharded.nn.weights import group_of_model
from sharded.tensor.form import Form
from sharded.tensor.sharded_tensor import ShardedTensor, local_as, wrap, wrap_result
from sharded.tensor.state import form_of, local_of


def patch_torchao(quant_api: Any) -> None:
    # Users may have imported `quantize_` itself already, so these are the first functions that it calls.
    around(quant_api, "_replace_with_custom_fn_if_matches_filter", _quantize)
    around(quant_api, "_module_param_matches_fqn_config", _refuse_config_by_names)
    around(quant_api, "_fqn_to_config_handler", _refuse_config_by_names)


def check_unquantized(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if type(parameter).__module__.startswith("torchao."):
            raise ValueError(
                f"{name} is quantised, as torchao's {type(parameter).__name__}; split the model first, "
                "and then quantise it with Int8WeightOnlyConfig"
            )


def _refuse_config_by_names(original: Any, module: nn.Module, name: str, config: Any) -> Any:
    if group_of_model(module):
        _check_config(config)
    return original(module, name, config)


def _quantize(original: Any, model: nn.Module, replacement_fn: Any, filter_fn: Any, *args: Any, **kwargs: Any) -> Any:
    is_first_call = not args  # it goes on to call itself, with each child and its name
    if not (is_first_call and kwargs.get("extra_args") and (group := group_of_model(model))):
        return original(model, replacement_fn, filter_fn, *args, **kwargs)

    def check() -> tuple[None, dict[str, Any]]:
        _check_config(kwargs["extra_args"][0])
        chosen = {name: module for name, module in model.named_modules() if filter_fn(module, name)}
        for name, module in chosen.items():
            _check_layer(name, module)
        if not chosen:
            raise ValueError("quantize_ finds no layer to quantise in this model")
        return None, {"choice of layers": list(chosen)}

    def quantize_layer(layer: Any, config: Any) -> nn.Module:
        if isinstance(layer.weight, ShardedTensor):
            layer.weight = _quantized(layer.weight, lambda stand_in: replacement_fn(stand_in, config))
            _return_free_memory()
        elif not isinstance(layer.weight, Int8Weight):  # a layer with several names comes up once for each
            layer.register_forward_pre_hook(_whole_inputs)
            return replacement_fn(layer, config)
        return layer

    group.run_and_agree("quantize_", check)
    return original(model, quantize_layer, filter_fn, **kwargs)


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
def _quantized(weight: ShardedTensor, quantize: Callable[[nn.Module], Any]) -> nn.Parameter:
    """Torchao quantises this rank's shard, with a column added so that it finds the scales of whole rows."""
    group, layout, local = form_of(weight).group, form_of(weight).layout, local_of(weight)
    padded = F.pad(local, (0, 2, 0, 1))  # the rest of the padding is for an empty shard
    if layout.splits[1] and not local.is_meta:
        largest = weight.abs().amax(1, keepdim=True)
        padded[:-1, -1:] = local_as(largest, layout_of_scale(layout), group, "quantize_")
    stand_in = nn.Linear(1, 1, bias=False, device="meta")
    stand_in.weight = nn.Parameter(padded, requires_grad=False)
    result = quantize(stand_in).weight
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
