"""Runs a split model on the meta device, to see which tensors its cache holds."""

import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sharded import compat
from sharded.layout import Split
from sharded.models.blocks.local import LocalBlock
from sharded.models.decoding.cache_outline import items_of, layers_of, stored_count
from sharded.tensor.sharded_tensor import ShardedTensor

_OUTPUTS = ("past_key_values", "cache_params", "state")
_KEYS_AND_VALUES = {"keys", "values", "key_cache", "value_cache"}
_MOST_ZEROS = 1 << 27

Path = tuple[Any, ...]  # the attributes, keys and indices that lead from a cache to a tensor


class CachedTensor(NamedTuple):
    tensor: Tensor
    heads: Split | None  # of all ranks, if the tensor is a plain one that has only this rank's in dim 1


def cache_after(model: Any, tokens: int) -> list[CachedTensor]:
    """For one sequence. It raises ValueError if the model's code can't run without values."""
    if not model.can_generate():
        return []
    if model.main_input_name != "input_ids":
        raise ValueError(f"it depends on the model's {model.main_input_name}")
    tensors = _recurrent_cache(model, tokens) if getattr(model, "_is_stateful", False) else None
    if tensors is None:
        tensors = dict(_tensors_in(_run(model, tokens)))
    heads = _heads_by_layer(model)
    return [
        CachedTensor(tensor, None if isinstance(tensor, ShardedTensor) else heads.get(_layer_of(path)))
        for path, tensor in tensors.items()
    ]


def _run(model: Any, tokens: int) -> Any:
    ids = torch.empty(1, tokens, dtype=torch.long, device="meta")
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    try:
        with torch.no_grad(), _ReadsZeros(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            output = model(**inputs, use_cache=True, return_dict=True)
    except Exception as error:  # the model's code may raise anything
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"the model can't run without its weights ({type(error).__name__}: {reason})") from error
    caches = [output[name] for name in _OUTPUTS if name in output]
    if not caches:
        raise ValueError("the model returns none")
    return caches[0]


def _recurrent_cache(model: Any, tokens: int) -> dict[Path, Tensor] | None:
    """A scan loops over its tokens, so this runs only a few. It is None if more grows than keys and values."""
    shorter, cache = dict(_tensors_in(_run(model, 2))), _run(model, 3)
    tensors = dict(_tensors_in(cache))
    for path, tensor in tensors.items():
        if (layer := _layer_of(path)) is not None and tensor.ndim == 4 and tensor.shape[2] == 3:
            window = getattr(layers_of(cache)[layer], "sliding_window", 0) if layers_of(cache) else 0
            tensors[path] = tensor[:, :, :1].expand(-1, -1, stored_count(tokens, window or 0), -1)
        elif path not in shorter or shorter[path].shape != tensor.shape:
            return None
    return tensors


def _tensors_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(value, Tensor):
        if value.ndim > 1:  # the others count tokens
            yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, each in items_of(value):  # type: ignore[arg-type]
            yield from _tensors_in(each, (*path, key))
    elif hasattr(value, "__dict__") and not isinstance(value, type | nn.Module):
        yield from _tensors_in(vars(value), path)


def _layer_of(path: Path) -> int | None:
    """The layer whose self-attention has cached these keys or values. It is None for any other tensor."""
    if _KEYS_AND_VALUES.isdisjoint(path) or "cross_attention_cache" in path:
        return None
    return next((each for each in path if isinstance(each, int)), None)


def _heads_by_layer(model: nn.Module) -> dict[int | None, Split]:
    heads: dict[int | None, Split] = {}
    for name, module in model.named_modules():
        block = vars(module).get("forward")
        if isinstance(block, LocalBlock) and block._cached_heads:
            indices = (getattr(each, "layer_idx", None) for each in module.modules())
            layer = next((each for each in indices if each is not None), int(re.findall(r"\b\d+\b", name)[-1]))
            heads[layer] = block._cached_heads
    return heads


class _ReadsZeros(TorchFunctionMode):
    """Lets code read a meta tensor's values, as routers and rotary scaling do. No cache's size depends on them."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **kwargs or {})
        except RuntimeError:
            tensors = [each for each in compat.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
            if any(isinstance(each, ShardedTensor) or each.numel() > _MOST_ZEROS for each in tensors):
                raise
        args, kwargs = compat.tree_map_only(Tensor, _with_values, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return result if func is Tensor.cpu else compat.tree_map_only(Tensor, lambda each: each.to("meta"), result)


def _with_values(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor
