"""Runs a split model on the meta device, to see which tensors its cache holds."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sharded import compat
from sharded.layout import Split
from sharded.models.blocks.local import LocalBlock
from sharded.models.decoding.cache_outline import items_of, layers_of, stored_count
from sharded.models.files.patch_points import replaced
from sharded.tensor.sharded_tensor import ShardedTensor

_OUTPUTS = ("cache", "past_key_values", "cache_params")
_KEYS_AND_VALUES = {"keys", "values", "key_cache", "value_cache"}
_STATES = re.compile("conv|recurrent|ssm|rnn|linear")  # which keep their size, unlike compressed keys
_HEADS = "_sharded_heads"
_FEW = 3  # tokens
_MOST_ZEROS = 1 << 27

Path = tuple[Any, ...]  # the attributes, keys and indices that lead from a cache to a tensor


class CachedTensor(NamedTuple):
    tensor: Tensor
    heads: Split | None  # of all ranks, if the tensor is a plain one that has only this rank's in dim 1


def cache_after(model: Any, tokens: int) -> list[CachedTensor]:
    """For one sequence. It changes the model, and raises ValueError if its code can't run without values."""
    if not model.can_generate():
        return []
    if model.main_input_name != "input_ids":
        raise ValueError(f"it depends on the model's {model.main_input_name}")
    for module in model.modules():
        if getattr(getattr(module, "config", None), "_experts_implementation", None) in ("auto", "grouped_mm"):
            module.config._experts_implementation = "batched_mm"  # on the meta device the other takes only bfloat16
    _mark_own_heads(model)
    cached = _extrapolated(model, tokens) if tokens > _FEW else None
    return [_cached(*each) for each in _tensors_in(_run(model, tokens))] if cached is None else cached


def _cached(path: Path, tensor: Tensor) -> CachedTensor:
    has_own_heads = _layer_of(path) is not None and not isinstance(tensor, ShardedTensor)
    return CachedTensor(tensor, vars(tensor).get(_HEADS) if has_own_heads else None)


def _run(model: Any, tokens: int) -> Any:
    ids = torch.empty(1, tokens, dtype=torch.long, device="meta")
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    try:
        with torch.no_grad(), _ReadsZeros(), _no_autocast_on_meta(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            output = model(**inputs, use_cache=True, return_dict=True)
    except Exception as error:  # the model's code may raise anything
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"the model can't run without its weights ({type(error).__name__}: {reason})") from error
    if "state" in output:  # as RWKV has it
        return {"recurrent_states": output["state"]}
    caches = [output[name] for name in _OUTPUTS if name in output]
    if not caches and getattr(model.config, "is_decoder", True):  # an encoder such as BERT has none
        raise ValueError("the model doesn't return its cache")
    return caches[0] if caches else ()


def _no_autocast_on_meta() -> AbstractContextManager[None]:
    """Transformers 5.0 asks whether autocast is on for a tensor's device, and for the meta device torch raises."""
    ask = torch.is_autocast_enabled
    return replaced(torch, "is_autocast_enabled", lambda *device: device != ("meta",) and ask(*device))


def _extrapolated(model: Any, tokens: int) -> list[CachedTensor] | None:
    """From a few tokens, since a scan would loop over all. It is None unless it knows how each tensor grows."""
    cache, found = _run(model, _FEW), []
    for path, tensor in _tensors_in(cache):
        cached, layer = _cached(path, tensor), _layer_of(path)
        if layer is not None and tensor.ndim == 4 and tensor.shape[2] == _FEW:
            window = getattr(layers_of(cache)[layer], "sliding_window", 0) if layers_of(cache) else 0
            cached = cached._replace(tensor=tensor[:, :, :1].expand(-1, -1, stored_count(tokens, window or 0), -1))
        elif not _STATES.search(str(path)):
            return None
        found.append(cached)
    return found


def _tensors_in(cache: Any) -> list[tuple[Path, Tensor]]:
    """Each once, since a layer's keys may be its values too."""
    return list({id(tensor): (path, tensor) for path, tensor in _walk(cache, ())}.values())


def _walk(value: Any, path: Path) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(value, Tensor):
        if value.ndim > 1:  # the others count tokens
            yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, each in items_of(value):  # type: ignore[arg-type]
            yield from _walk(each, (*path, key))
    elif hasattr(value, "__dict__") and not isinstance(value, type | nn.Module):
        yield from _walk(vars(value), path)


def _layer_of(path: Path) -> int | None:
    """The layer whose self-attention has cached these keys or values. It is None for any other tensor."""
    if _KEYS_AND_VALUES.isdisjoint(path) or "cross_attention_cache" in path:
        return None
    return next((each for each in path if isinstance(each, int)), None)


def _mark_own_heads(model: nn.Module) -> None:
    """A plain tensor doesn't say whether it has only this rank's heads. The block that made it knows."""

    def forward(block: LocalBlock, /, *args: Any, **kwargs: Any) -> Any:
        with _Marks(block._cached_heads):
            return block(*args, **kwargs)

    for module in model.modules():
        if isinstance(block := vars(module).get("forward"), LocalBlock) and block._cached_heads:
            vars(module)["forward"] = partial(forward, block)


class _Marks(TorchFunctionMode):
    def __init__(self, heads: Any) -> None:
        super().__init__()
        self._heads = heads

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if type(result) is Tensor:
            vars(result)[_HEADS] = self._heads
        return result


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
