"""A pickle of a shard would pass for the whole tensor, so making one has to be asked for."""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from sharded.errors import ShardingError
from sharded.tensor.sharded_tensor import ShardedTensor

_is_allowed = ContextVar("is_allowed", default=False)


@contextmanager
def saving_shards() -> Iterator[None]:
    """Lets `torch.save` and `pickle` store this rank's part of each ShardedTensor. Elsewhere they raise.

    It holds for the current thread, and doesn't communicate. Give each rank a file of its own, which only the same rank
    of a group of the same ranks can load.

    Example:
        >>> import pickle
        >>> with sharded.saving_shards():
        ...     stored = pickle.dumps(sharded.ones(sharded.ChunkShardingSpec(0, [0, 1]), 4))
        >>> pickle.loads(stored).local_tensor()
        tensor([1., 1.])
    """
    token = _is_allowed.set(True)
    try:
        yield
    finally:
        _is_allowed.reset(token)


def refuse_unless_asked() -> None:
    if not _is_allowed.get():
        raise ShardingError(
            "torch.save and pickle would store only this rank's part of a ShardedTensor. To store the whole, have "
            "every rank call model.save_pretrained(folder) or torch.distributed.checkpoint.save(state, "
            "checkpoint_id=folder), or gather it first with .full_tensor() or get_model_state_dict(model, "
            "options=StateDictOptions(full_state_dict=True)). To store each rank's part in a file of its own, save "
            "inside `with sharded.saving_shards():`"
        )


class _Search(pickle.Pickler):
    """Goes where pickle would, but stops at each tensor and writes nothing."""

    def __init__(self) -> None:
        super().__init__(SimpleNamespace(write=lambda data: None), pickle.HIGHEST_PROTOCOL)
        self.found: list[Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        if is_split(value):
            self.found.append(value)
        return tuple, ()


def is_split(tensor: Tensor) -> bool:
    """Whether it is a ShardedTensor or wraps one, as a quantised weight does."""
    if isinstance(tensor, ShardedTensor):
        return True
    inner = [getattr(tensor, name) for name in getattr(tensor, "__tensor_flatten__", lambda: [()])()[0]]
    return any(isinstance(each, Tensor) and is_split(each) for each in inner)


def split_tensors_in(value: Any) -> list[Tensor]:
    search = _Search()
    try:
        search.dump(value)
    except ShardingError:  # a parallel layer refuses for itself
        raise
    except Exception:  # whoever really pickles it will raise, or has a pickler that can do more
        pass
    return search.found


def save_or_keep_file(original: Callable[..., Any], /, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.save` empties the file before it pickles, so a refusal would cost whatever was stored there."""
    if isinstance(f, str | os.PathLike):
        for tensor in split_tensors_in(obj):
            if isinstance(tensor, ShardedTensor):
                refuse_unless_asked()
            else:
                tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)  # a quantised weight has a refusal of its own
    return original(obj, f, *args, **kwargs)
