"""Makes a parallelized model look like a plain one from outside."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from torch import nn

from sharded import compat
from sharded.comm import Group
from sharded.models import weight_changes
from sharded.models.call import ModelWrapper
from sharded.models.decoding.compiling import compiled_step
from sharded.models.decoding.joint import generate_jointly
from sharded.models.files.saving import save_from_first_rank
from sharded.models.outputs import make_outputs_plain
from sharded.models.trust import is_transformers_model
from sharded.nn import state_owners
from sharded.nn.layers import ParallelLayer
from sharded.nn.weights import group_of_model


def _hook_embeddings_once(group: Group, model: Any, add_hooks: Callable[[], None], /) -> None:
    """Turning checkpointing on calls this, as GRPO does after each rollout. A new hook would outdate each recording."""
    handles = vars(model).get("_require_grads_hooks")
    hooks = compat.forward_hook_tables(model.get_input_embeddings()) if handles else []
    if not any(handle.id in table for table in hooks for handle in handles or ()):
        add_hooks()


# Each replacement takes the group, the model and the method that it replaces, and then that method's arguments.
_METHODS: dict[str, Any] = {
    "generate": generate_jointly,
    "generate_speech": generate_jointly,
    "save_pretrained": save_from_first_rank,
    "get_compiled_call": compiled_step,
    "enable_input_require_grads": _hook_embeddings_once,
}
ON_SPLIT: list[Callable[[nn.Module], None]] = []  # `install.py` fills it


def wrap_models(model: nn.Module, group: Group) -> None:
    """Users may also call the transformers models inside `model`, such as its base model or its encoder."""
    for module in model.modules():
        if module is model or module is getattr(model, "base_model", None) or is_transformers_model(module):
            wrap_model(module, group)
        for layer in module.modules() if is_transformers_model(module) else ():
            if isinstance(layer, ParallelLayer):
                layer._is_traced = True
    for react in ON_SPLIT:
        react(model)


def wrap_model(model: nn.Module, group: Group) -> None:
    make_outputs_plain(model)
    state_owners.watch(model)
    if group.size > 1 and group_of_model(model):
        ModelWrapper(model, group)
    for name, replacement in (_METHODS | (weight_changes.METHODS if is_transformers_model(model) else {})).items():
        if callable(method := getattr(model, name, None)) and not isinstance(method, nn.Module):
            vars(model)[name] = update_wrapper(partial(replacement, group, model, method), method, updated=())
