"""Keeps a parallelized model one model when its weights are loaded, resized, tied or initialised."""

import sys
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from sharded import compat
from sharded.comm import Group
from sharded.comm.failing import telling_others
from sharded.models.outputs import gives_plain_outputs
from sharded.models.randomness import first_ranks_random_numbers
from sharded.models.styles import Column, GatheredColumn, OwnHead, Row, Style
from sharded.nn import load_notes
from sharded.nn.layers import ParallelLinear, RowParallelLinear
from sharded.nn.packed import PackedWeight, refuse
from sharded.nn.weights import Weights, assign, digest_of_tensors, refuse_after_fully_shard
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


def _resize(group: Group, model: Any, resize: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Transformers assigns an embedding's `.data`, so that stays split. But it makes a whole head anew."""
    refuse_after_fully_shard(model, "resize_token_embeddings")
    if isinstance(getattr(model.get_output_embeddings(), "weight", None), PackedWeight):
        refuse("resizing it")
    layers = {name: each for name, each in model.named_modules() if _is_split_linear(each)}
    with telling_others(group.connection, is_patient=True), first_ranks_random_numbers(group, model):
        result = resize(*args, **kwargs)
        group.agree_on("resize_token_embeddings", {"the new size": digest_of_tensors(_by_name(model))})
    weights, parameters = Weights(group.process_group), _by_name(model)
    for name, old in layers.items():
        new = model.get_submodule(name)
        if not _is_split_linear(new):
            model.set_submodule(name, _split_like(old, new, weights))
        elif isinstance(new, ParallelLinear):
            new._follow_resized_weight()  # as that of a head which is tied to the embedding
    # Another module may share a parameter with the head, as BERT's does the bias.
    successors = {old: new for name, old in parameters if (new := model.get_parameter(name)) is not old}
    for old, new in successors.items():
        keep_initialized(new, old)
    for name, old in parameters:
        if old in successors:
            assign(model, name, successors[old])
    return result


def _by_name(model: nn.Module) -> list[tuple[str, nn.Parameter]]:
    return sorted(model.named_parameters(remove_duplicate=False), key=itemgetter(0))


def _is_split_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and isinstance(compat.parameter_table(module).get("weight"), ShardedTensor)


def _split_like(old: nn.Module, new: nn.Module, weights: Weights) -> nn.Module:
    if new is old:  # a head with its own code, which has got a whole weight
        return Style.apply(OwnHead(), new, weights)
    style = Row() if isinstance(old, RowParallelLinear) else GatheredColumn() if gives_plain_outputs(old) else Column()
    twin: Any = style.apply(new, weights)
    twin._is_traced = True
    note_original(twin, new)
    if load_notes.is_compared(old):
        load_notes.mark_as_compared(twin)
    return twin


# What replaces these methods of a transformers model, as in facade.py.
METHODS: dict[str, Any] = {
    "resize_token_embeddings": _resize,
    "initialize_weights": _initialize,
    "_init_weights": _initialize_module,
}
