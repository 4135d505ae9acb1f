"""Keeps a parallelized model one model when its weights are loaded, resized, tied or initialised."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from sharded.comm import Group
from sharded.errors import ShardingError
from sharded.models.randomness import first_ranks_random_numbers
from sharded.tensor.sharded_tensor import ShardedTensor

_ORIGINAL_CLASS = "_original_class"
_IS_INITIALIZED = "_is_hf_initialized"  # transformers' mark, without which `init_weights` draws a weight anew


def note_original(twin: nn.Module, original: nn.Module) -> None:
    if twin is not original:
        vars(twin)[_ORIGINAL_CLASS] = type(original)
        keep_initialized(twin, original)


def keep_initialized(new: Any, old: Any) -> None:
    if _IS_INITIALIZED in vars(old):
        vars(new)[_IS_INITIALIZED] = vars(old)[_IS_INITIALIZED]


def _initialize(group: Group, model: Any, initialize: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with first_ranks_random_numbers(group, model):
        return initialize(*args, **kwargs)


def _initialize_module(
    group: Group, model: Any, initialize: Callable[..., Any], /, module: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    """A model's code picks the values by a layer's class, so a parallel layer passes for the one that it replaced."""
    if kind := vars(module).get(_ORIGINAL_CLASS):
        twin, module = module, object.__new__(kind)
        vars(module).update(vars(twin))
    with _TorchsInitializers():
        return initialize(module, *args, **kwargs)


class _TorchsInitializers(TorchFunctionMode):
    """Transformers swaps the functions of `nn.init` for a while, so a ShardedTensor gets one that has no rule."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "transformers.initialization" and ShardedTensor in types:
            func = sys.modules[func.__module__].TORCH_INIT_FUNCTIONS.get(func.__name__, func)
            return ShardedTensor.__torch_function__(func, types, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def _adjust_bias(group: Group, model: Any, adjust: Callable[..., Any], /, head: Any, *args: Any, **kwargs: Any) -> None:
    """Tying pads a head's bias to the length of its weight. A split one has that length, or its layer will raise."""
    if not isinstance(getattr(head, "bias", None), ShardedTensor):
        adjust(head, *args, **kwargs)


def _resize(
    group: Group,
    model: Any,
    resize: Callable[..., Any],
    /,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The new rows are random, and must be the same on every rank."""
    weight = getattr(model.get_input_embeddings(), "weight", None)
    if isinstance(weight, ShardedTensor):
        rows = len(weight)
        if new_num_tokens not in (None, rows) or rows % (pad_to_multiple_of or 1):
            raise ShardingError("a split embedding can't be resized; call resize_token_embeddings before parallelize")
    with first_ranks_random_numbers(group, model):
        return resize(new_num_tokens, pad_to_multiple_of, *args, **kwargs)


# What replaces these methods of a transformers model, as in wrapping.py.
METHODS: dict[str, Any] = {
    "resize_token_embeddings": _resize,
    "initialize_weights": _initialize,
    "_init_weights": _initialize_module,
    "_adjust_bias": _adjust_bias,
}
