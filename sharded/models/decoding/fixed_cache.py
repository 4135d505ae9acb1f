"""Keeps a KV cache in buffers that never move, as a recording needs, while it stays the cache that the user knows.

Between tokens the user's layers hold views of the buffers. So any code may read the cache, change it or run an eager
step on it, and the next replay copies in whatever is no longer ours.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded import compat
from sharded.models.inputs import FILLED_AT
from sharded.replay.calls import CannotReplay
from sharded.replay.snapshot import ATOMS, Contents

_FIRST_CAPACITY, _LAST_DOUBLING = 256, 4096
# Unused values are large, so that a step which fails to mask them can't pass its check.
_UNUSED_VALUE = 64.0
_OF_GROWING_LAYERS = ("keys", "values", "cumulative_length")


class Room(NamedTuple):
    """The lengths of a cache that one recording serves, before its step adds a token."""

    start: int
    capacity: int

    @staticmethod
    def around(length: int, windows: list[int]) -> "Room":
        """A sliding window starts a new one, so that a step is checked once it has keys to leave out."""
        start, capacity = 0, _FIRST_CAPACITY
        while length + 1 >= capacity:  # a spare place keeps the capacity from passing for the length
            start, capacity = capacity - 1, capacity + (capacity if capacity < _LAST_DOUBLING else capacity // 4)
        start = max([start, *(each for each in windows if each <= length)])
        return Room(start, min([capacity, *(each + 1 for each in windows if each > length)]))

    def has(self, length: int) -> bool:
        return self.start <= length < self.capacity - 1


class CacheOutline:
    """What a cache is made of. Two caches with equal `facts` fit one recording."""

    def __init__(self, cache: Any) -> None:
        self.cache, self.growing = cache, [each for each in _layers_of(cache) if _is_growing(each)]
        self.length = self.growing[0].get_seq_length() if self.growing else 0
        if any(each.get_seq_length() != self.length for each in self.growing):
            raise CannotReplay("the layers of its cache hold different numbers of tokens")
        self.room = Room.around(self.length, [window for each in self.growing if (window := _window(each))])
        self.containers: list[Any] = []
        self.states: list[tuple[Any, Any]] = []  # the holder and key of each tensor that keeps its shape
        self.facts = (self.room, *map(self._facts_of_layer, self.growing), *self._facts_of(cache))

    def _facts_of_layer(self, layer: Any) -> tuple:
        stored = min(self.length, _window(layer) - 1) if _window(layer) else self.length
        states = layer.keys, layer.values
        if any(type(each) is not Tensor or each.ndim != 4 or each.shape[2] != stored for each in states):
            raise CannotReplay("its cache holds split tensors, or more than the keys and values that it attends to")
        return tuple((*each.shape[:2], each.shape[3], each.dtype, each.device) for each in states)

    def _facts_of(self, value: Any) -> Iterator[Any]:
        yield type(value)
        holder = value if isinstance(value, dict | list) else vars(value)
        self.containers.append(holder)
        skipped = (FILLED_AT, *(_OF_GROWING_LAYERS if any(value is each for each in self.growing) else ()))
        for key, each in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if key in skipped:
                continue
            yield key
            if type(each) is Tensor:
                self.states.append((holder, key))
                yield each.shape, each.dtype, each.device
            elif isinstance(each, (*ATOMS, type)) or (type(each) is tuple and all(isinstance(x, ATOMS) for x in each)):
                yield each
            elif isinstance(each, dict | list) or (hasattr(each, "__dict__") and not isinstance(each, Tensor)):
                yield from self._facts_of(each)
            else:
                raise CannotReplay(f"its cache holds a {type(each).__name__}")


class FixedCache:
    """Buffers for caches with one outline. It serves one at a time, from `load` to `let_go`."""

    def __init__(self, outline: CacheOutline) -> None:
        self.room, self.length = outline.room, 0
        self._outline: CacheOutline | None = None
        self._handed_out: Contents | None = None
        # Alike layers share a stack, since one `unbind` makes all their views.
        self._places: dict[tuple, list[tuple[int, str]]] = defaultdict(list)
        for index, layer in enumerate(outline.growing):
            for name in "keys", "values":
                like = getattr(layer, name)
                shape = (*like.shape[:2], self.room.capacity - self._offset(_window(layer)), like.shape[3])
                self._places[name, _window(layer), shape, like.dtype, like.device].append((index, name))
        with torch.inference_mode(False):
            self._stacks = {
                key: torch.empty(len(places), *key[2], dtype=key[3], device=key[4])
                for key, places in self._places.items()
            }
            self._states = [torch.empty_like(holder[key]) for holder, key in outline.states]
            device = outline.growing[0].keys.device if outline.growing else "cpu"
            self.position = torch.zeros((), dtype=torch.long, device=device)
        self.tensors = [*self._stacks.values(), *self._states]
        self.nbytes = sum(each.nbytes for each in self.tensors)

    def _offset(self, window: int) -> int:
        """The position of a layer's first place. A sliding layer needs none that has left its window."""
        return max(self.room.start - window, 0) if window else 0

    def _stored(self, stack: Tensor, window: int) -> Tensor:
        count = min(self.length, window - 1) if window else self.length
        return stack.narrow(3, self.length - count - self._offset(window), count)

    @contextmanager
    def twin(self, outline: CacheOutline) -> Iterator[Any]:
        """A copy of that cache on these buffers, for the length of a step that is recorded."""
        known = {id(holder[key]): state for (holder, key), state in zip(outline.states, self._states, strict=True)}
        if len(known) < len(self._states):
            raise CannotReplay("its cache holds one tensor twice")
        memo: dict[int, Any] = known | {id(x): x for layer in outline.growing for x in (layer.keys, layer.values)}
        twin = copy.deepcopy(outline.cache, memo)
        for layer in _layers_of(twin):
            vars(layer)["is_compileable"] = True  # or transformers would leave the mask out
        for key, places in self._places.items():
            for (index, name), buffer in zip(places, self._stacks[key], strict=True):
                layer = memo[id(outline.growing[index])]
                vars(layer).update({name: buffer}, _position=self.position, _offset=self._offset(key[1]), _added=0)
        layers = [memo[id(each)] for each in outline.growing]
        for layer in layers:
            vars(layer).pop("cumulative_length", None)
            layer.__class__ = _fixed_class(type(layer))
        before = CacheOutline(twin)
        tensors = [holder[key] for holder, key in before.states]
        yield twin
        if any(each._added != 1 for each in layers):
            raise CannotReplay("a step doesn't add one token to each layer of its cache")
        for layer in layers:
            layer._added = 0
        if (after := CacheOutline(twin)).facts != before.facts:
            raise CannotReplay("a step changes Python state in its cache")
        for (holder, key), fixed in zip(after.states, tensors, strict=True):
            if holder[key] is not fixed:  # a replay can only overwrite it
                fixed.copy_(holder[key])

    def load(self, outline: CacheOutline) -> None:
        self._outline, self._handed_out, self.length = outline, None, outline.length
        for key, stack in self._stacks.items():
            stack.fill_(_UNUSED_VALUE if key[0] == "values" else 0)
            sources = [getattr(outline.growing[index], name) for index, name in self._places[key]]
            compat.copy_each(self._stored(stack, key[1]).unbind(), sources)
        for (holder, key), state in zip(outline.states, self._states, strict=True):
            state.copy_(holder[key])

    def hand_out(self) -> None:
        """After a step has been replayed, it gives the cache its new contents."""
        outline: Any = self._outline
        self.length += bool(outline.growing)
        for key, stack in self._stacks.items():
            for (index, name), view in zip(self._places[key], self._stored(stack, key[1]).unbind(), strict=True):
                vars(outline.growing[index])[name] = view
            for index, _ in self._places[key] if key[1] else ():
                outline.growing[index].cumulative_length = self.length
        if self._handed_out is None:
            for (holder, key), state in zip(outline.states, self._states, strict=True):
                holder[key] = state
        self._handed_out = Contents(outline.containers)

    def newest(self, outline: CacheOutline | None = None) -> list[Tensor]:
        """What the last step has written: here, or in the cache of that outline."""
        if outline:
            layers = (getattr(outline.growing[index], name) for each in self._places.values() for index, name in each)
            return [each[:, :, -1] for each in layers] + [holder[key] for holder, key in outline.states]
        stacks = (stack[:, :, :, self.length - self._offset(key[1])] for key, stack in self._stacks.items())
        return [each for stack in stacks for each in stack] + self._states

    def holds(self, cache: Any) -> bool:
        """Whether that cache is just as the last replay has left it, and has room for another."""
        is_ours = self._outline is not None and self._outline.cache is cache and self._handed_out is not None
        return is_ours and self._handed_out.are_unchanged() and self.room.has(self.length)  # type: ignore[union-attr]

    def let_go(self, *, copies: bool) -> None:
        """Unless it `copies` them, the cache keeps its views of these buffers, which then serve no other."""
        outline, self._outline, self._handed_out = self._outline, None, None
        own = {compat.storage_id(each) for each in self.tensors}
        for holder in outline.containers if outline and copies else ():
            for key, each in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
                if type(each) is Tensor and compat.storage_id(each) in own:
                    holder[key] = each.clone(memory_format=torch.contiguous_format)

    def holders(self) -> list[int]:
        """How many tensors share each buffer."""
        return [compat.count_of_holders(each) for each in self.tensors]


class _FixedLayer:
    """Goes in front of a layer's class. Its length is a tensor, so no number in a recording depends on it."""

    keys: Tensor
    values: Tensor
    _position: Tensor
    _offset: int
    _added: int

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        place = (self._position - self._offset).view(1)
        self._added += keys.shape[2]
        return self.keys.index_copy_(2, place, keys), self.values.index_copy_(2, place, values)

    def get_seq_length(self) -> Tensor:
        return self._position + self._added

    def get_mask_sizes(self, query: Any) -> tuple[int, int]:
        return self.keys.shape[2], self._offset


@cache
def _fixed_class(kind: type) -> type:
    return type(kind.__name__, (_FixedLayer, kind), {"_layer_type": None, "layer_type": None, "__module__": __name__})


@cache
def _growing_updates() -> tuple:
    from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

    return DynamicLayer.update, DynamicSlidingWindowLayer.update


def _is_growing(layer: Any) -> bool:
    return getattr(type(layer), "update", None) in _growing_updates() and bool(layer.get_seq_length())


def _window(layer: Any) -> int:
    return layer.sliding_window if type(layer).update is _growing_updates()[1] else 0


def _layers_of(cache: Any) -> Any:
    return getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
