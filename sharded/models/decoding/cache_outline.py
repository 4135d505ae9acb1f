"""Finds what a cache is made of: layers whose keys and values grow by a token, and tensors that keep their shape."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from sharded.layout import Layout
from sharded.models.inputs import FILLED_AT
from sharded.replay.calls import CannotReplay
from sharded.replay.snapshot import ATOMS
from sharded.tensor.form import Form, dense_strides
from sharded.tensor.sharded_tensor import ShardedTensor, wrap
from sharded.tensor.state import form_of, local_of

_FIRST_CAPACITY, _LAST_DOUBLING = 256, 4096
_MOST_FIRST_PLACES = 2048  # over all rows of a batch
_OF_GROWING_LAYERS = ("keys", "values", "cumulative_length")


class Room(NamedTuple):
    """The lengths of a cache that one recording serves, before its step adds a token."""

    start: int
    capacity: int

    @staticmethod
    def around(length: int, rows: int, windows: list[int]) -> "Room":
        """A sliding window starts a new one, so that a step is checked once it has keys to leave out."""
        start, capacity = 0, _FIRST_CAPACITY
        while capacity * rows > _MOST_FIRST_PLACES and capacity > 16:
            capacity //= 2
        while length + 1 >= capacity:  # a spare place keeps the capacity from passing for the length
            start, capacity = capacity - 1, capacity + (capacity if capacity < _LAST_DOUBLING else capacity // 4)
        start = max([start, *(each for each in windows if each <= length)])
        return Room(start, min([capacity, *(each + 1 for each in windows if each > length)]))

    def has(self, length: int) -> bool:
        return self.start <= length < self.capacity - 1


class Part(NamedTuple):
    """What this rank holds of a tensor, and where that lies in the whole, if it is split."""

    local: Tensor
    form: Form | None

    @staticmethod
    def of(tensor: Any) -> "Part":
        if type(tensor) is Tensor:
            return Part(tensor, None)
        if type(tensor) is not ShardedTensor or form_of(tensor).layout.pending:
            raise CannotReplay(f"a step returns or caches a pending sum, or a {type(tensor).__name__}")
        return Part(local_of(tensor), form_of(tensor))

    def tensor(self) -> Tensor:
        return self.local if self.form is None else wrap(self.local, self.form)


def with_length(form: Form | None, length: int, capacity: int | None = None) -> Form | None:
    """Of keys or values for that many tokens, in a buffer that may have room for more."""
    if form is None:
        return None
    (batch, heads, _, width), layout = form.shape, form.layout
    strides = dense_strides((batch, heads, capacity or length, width))
    return Form(
        form.group, Layout(layout.grid, (batch, heads, length, width), layout.splits, owner=layout.owner), strides
    )


class CacheOutline:
    """Two caches with equal `facts` fit one recording."""

    def __init__(self, cache: Any) -> None:
        self.cache, self.growing = cache, [each for each in layers_of(cache) if _is_growing(each)]
        self.length = self.growing[0].get_seq_length() if self.growing else 0
        if any(each.get_seq_length() != self.length for each in self.growing):
            raise CannotReplay("the layers of its cache hold different numbers of tokens")
        rows = len(self.growing[0].keys) if self.growing else 1
        self.room = Room.around(self.length, rows, [window for each in self.growing if (window := window_of(each))])
        self.containers: list[Any] = []
        self.states: list[tuple[Any, Any]] = []  # the holder and key of each tensor that keeps its shape
        self.facts = (*map(self._facts_of_layer, self.growing), *self._facts_of(cache))

    def _facts_of_layer(self, layer: Any) -> tuple:
        parts, stored = [Part.of(layer.keys), Part.of(layer.values)], stored_count(self.length, window_of(layer))
        for local, form in parts:
            if local.ndim != 4 or local.shape[2] != stored or (form and 2 in form.layout.split_dims):
                raise CannotReplay("its cache holds other keys and values than those of the tokens that it attends to")
        return tuple(
            (*each.shape[:2], each.shape[3], each.dtype, each.device, with_length(form, 1)) for each, form in parts
        )

    def _facts_of(self, value: Any) -> Iterator[Any]:
        yield type(value)
        holder = value if isinstance(value, dict | list) else vars(value)
        self.containers.append(holder)
        skipped = (FILLED_AT, *(_OF_GROWING_LAYERS if any(value is each for each in self.growing) else ()))
        for key, each in items_of(holder):
            if key in skipped:
                continue
            yield key
            if isinstance(each, Tensor):
                self.states.append((holder, key))
                yield each.shape, each.dtype, each.device, Part.of(each).form
            elif isinstance(each, (*ATOMS, type)) or (type(each) is tuple and all(isinstance(x, ATOMS) for x in each)):
                yield each
            elif isinstance(each, dict | list) or hasattr(each, "__dict__"):
                yield from self._facts_of(each)
            else:
                raise CannotReplay(f"its cache holds a {type(each).__name__}")


def items_of(holder: dict | list) -> list[tuple[Any, Any]]:
    return list(holder.items() if isinstance(holder, dict) else enumerate(holder))


def layers_of(cache: Any) -> Any:
    return getattr(getattr(cache, "self_attention_cache", cache), "layers", ())


def window_of(layer: Any) -> int:
    """It is 0 for a layer that keeps all tokens."""
    return layer.sliding_window if type(layer).update is _growing_updates()[1] else 0


def stored_count(length: int, window: int) -> int:
    return min(length, window - 1) if window else length


@cache
def _growing_updates() -> tuple:
    from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

    return DynamicLayer.update, DynamicSlidingWindowLayer.update


def _is_growing(layer: Any) -> bool:
    return getattr(type(layer), "update", None) in _growing_updates() and bool(layer.get_seq_length())
