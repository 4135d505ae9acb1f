"""Keeps a parallelized model one model when its weights are loaded or resized."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from sharded.comm import Group
from sharded.errors import ShardingError
from sharded.models.randomness import first_ranks_random_numbers
from sharded.models.trust import is_transformers_model
from sharded.nn.load_notes import compare_loads
from sharded.tensor.sharded_tensor import ShardedTensor


def guard_weights(model: Any, group: Group) -> None:
    model.register_forward_pre_hook(compare_loads)
    if is_transformers_model(model):
        resize = model.resize_token_embeddings
        vars(model)["resize_token_embeddings"] = update_wrapper(
            partial(_resize, group, model, resize), resize, updated=()
        )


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
