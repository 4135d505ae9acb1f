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
from sharded.models.decoding.cache_outline import (
    CacheOutline,
    Part,
    items_of,
    layers_of,
    stored_count,
    window_of,
    with_length,
)
from sharded.replay.calls import CannotReplay
from sharded.replay.snapshot import Contents
from sharded.tensor.form import Form
from sharded.tensor.sharded_tensor import ShardedTensor, local_as
from sharded.tensor.state import local_of

# Unused values are large, so that a step which fails to mask them can't pass its check.
_UNUSED = {"keys": 0.0, "values": 64.0}


class _Stack(NamedTuple):
    """The keys, or the values, of layers that are alike. One `unbind` makes the views of all."""

    name: str
    window: int
    offset: int  # the position of the first place. A sliding layer needs none that has left its window.
    form: Form | None
    layers: list[int]
    buffer: Tensor

    def stored(self, length: int) -> tuple[Tensor, ...]:
        count = stored_count(length, self.window)
        return self.buffer.narrow(3, length - count - self.offset, count).unbind()

    def parts_in(self, outline: CacheOutline) -> list[Tensor]:
        return [Part.of(getattr(outline.growing[index], self.name)).local for index in self.layers]


def _stacks_for(outline: CacheOutline) -> Iterator[_Stack]:
    alike = defaultdict(list)
    for index, layer in enumerate(outline.growing):
        for name in _UNUSED:
            local, form = Part.of(getattr(layer, name))
            alike[name, window_of(layer), form, local.shape, local.dtype, local.device].append(index)
    for (name, window, form, (batch, heads, _, width), dtype, device), layers in alike.items():
        offset = max(outline.room.start - window, 0) if window else 0
        buffer = torch.empty(
            len(layers), batch, heads, outline.room.capacity - offset, width, dtype=dtype, device=device
        )
        yield _Stack(name, window, offset, form, layers, buffer)


class FixedCache:
    """Buffers for caches with one outline. It serves one at a time, from `load` to `let_go`."""

    def __init__(self, outline: CacheOutline) -> None:
        self.room, self.length = outline.room, 0
        self._outline: Any = None
        self._handed_out: Contents | None = None
        self._swapped: list[tuple[Any, Any, Tensor, Tensor]] = []  # a holder and key, the cache's own state, and ours
        self._replaced: set[int] = set()  # the ids of the states that an eager step would not write in place
        with torch.inference_mode(False):
            self._stacks = list(_stacks_for(outline))
            self._states = [Part(torch.empty_like(local), form) for local, form in _states_in(outline)]
            self.position = torch.zeros(
                (), dtype=torch.long, device=self._stacks[0].buffer.device if self._stacks else "cpu"
            )
        self.tensors = [each.buffer for each in self._stacks] + [each.local for each in self._states]
        self.nbytes = sum(each.nbytes for each in self.tensors)

    @contextmanager
    def twin(self, outline: CacheOutline) -> Iterator[Any]:
        """A copy of that cache on these buffers, for the length of a step that is recorded."""
        memo: dict[int, Any] = {id(each): each for layer in outline.growing for each in (layer.keys, layer.values)}
        for (holder, key), state in zip(outline.states, self._states, strict=True):
            if memo.setdefault(id(holder[key]), fixed := state.tensor()) is not fixed:
                raise CannotReplay("its cache holds one tensor twice")
        twin = copy.deepcopy(outline.cache, memo)
        for layer in layers_of(twin):
            vars(layer)["is_compileable"] = True  # or transformers would leave the mask out
        layers = [memo[id(each)] for each in outline.growing]
        for stack in self._stacks:
            for index, buffer in zip(stack.layers, stack.buffer, strict=True):
                fixed = Part(buffer, with_length(stack.form, buffer.shape[2])).tensor()
                vars(layers[index]).update({stack.name: fixed}, _position=self.position, _offset=stack.offset, _added=0)
        for layer in layers:
            vars(layer).pop("cumulative_length", None)
            layer.__class__ = _fixed_class(layer.__class__)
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
                self._replaced.add(id(Part.of(fixed).local))

    def load(self, outline: CacheOutline) -> None:
        self._outline, self._handed_out, self.length = outline, None, outline.length
        for stack in self._stacks:
            stack.buffer.fill_(_UNUSED[stack.name])
            compat.copy_each(stack.stored(self.length), stack.parts_in(outline))
        for state, given in zip(self._states, _states_in(outline), strict=True):
            state.local.copy_(given.local)

    def hand_out(self) -> None:
        """After a step has been replayed, it gives the cache its new contents."""
        layers = self._outline.growing
        self.length = length = self.length + bool(layers)
        for stack in self._stacks:
            name, views = stack.name, stack.stored(length)
            if form := with_length(stack.form, stored_count(length, stack.window), stack.buffer.shape[3]):
                views = tuple(Part(each, form).tensor() for each in views)
            for index, view in zip(stack.layers, views, strict=True):
                layers[index].__dict__[name] = view
            for index in stack.layers if stack.window else ():
                layers[index].cumulative_length = length
        if self._handed_out is None:
            for (holder, key), state in zip(self._outline.states, self._states, strict=True):
                own, holder[key] = holder[key], Part(state.local.detach(), state.form).tensor()
                if id(state.local) not in self._replaced:
                    self._swapped.append((holder, key, own, holder[key]))
        self._handed_out = Contents(self._outline.containers)

    def newest(self) -> list[Tensor]:
        """What the last run has written, before it is handed out."""
        columns = [each for stack in self._stacks for each in stack.buffer[:, :, :, self.length - stack.offset]]
        return columns + [each.local for each in self._states]

    def newest_in(self, outline: CacheOutline) -> list[Tensor]:
        """The same, in a cache on which the step has run eagerly."""
        columns = [each[:, :, -1] for stack in self._stacks for each in stack.parts_in(outline)]
        return columns + [each.local for each in _states_in(outline)]

    @property
    def served(self) -> Any:
        return self._outline.cache

    def holds(self, cache: Any) -> bool:
        """Whether that cache is just as the last replay has left it, and has room for another."""
        is_intact = self._handed_out is not None and self._handed_out.are_unchanged()
        return is_intact and self.served is cache and self.room.has(self.length)

    def let_go(self, *, copies: bool) -> None:
        """Unless it `copies` them, the cache keeps its views of these buffers, which then serve no other."""
        outline, self._outline, self._handed_out = self._outline, None, None
        self._put_states_back()
        own = {compat.storage_id(each) for each in self.tensors}
        for holder in outline.containers if outline and copies else ():
            for key, each in items_of(holder):
                local = local_of(each) if type(each) is ShardedTensor else each
                if type(local) is Tensor and compat.storage_id(local) in own:
                    holder[key] = each.clone()

    def _put_states_back(self) -> None:
        """Users may hold them, or write them in place later, as `StaticCache.reset` does."""
        swapped, self._swapped = self._swapped, []
        for holder, key, own, ours in swapped:
            if dict(items_of(holder)).get(key) is ours:
                with torch.inference_mode(own.is_inference()), torch.no_grad():
                    holder[key] = own.copy_(ours)

    def holders(self) -> list[int]:
        """How many tensors share each buffer."""
        return [compat.count_of_holders(each) for each in self.tensors]


def _states_in(outline: CacheOutline) -> list[Part]:
    return [Part.of(holder[key]) for holder, key in outline.states]


class _FixedLayer:
    """Its methods replace a layer's own. The length is a tensor, so no number in a recording depends on it."""

    keys: Tensor
    values: Tensor
    _position: Tensor
    _offset: int
    _added: int

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        place = (self._position - self._offset).view(1)
        self._added += keys.shape[2]
        for (buffer, form), new in (Part.of(self.keys), keys), (Part.of(self.values), values):
            of_token = with_length(form, 1)
            own = local_as(new, of_token.layout, of_token.group, "cat") if of_token else new
            buffer.index_copy_(2, place, own.to(buffer.dtype))
        return self.keys, self.values

    def get_seq_length(self) -> Tensor:
        return self._position + self._added

    def get_mask_sizes(self, query: Any) -> tuple[int, int]:
        return self.keys.shape[2], self._offset


@cache
def _fixed_class(kind: Any) -> type:
    methods = {name: vars(_FixedLayer)[name] for name in ("update", "get_seq_length", "get_mask_sizes", "__module__")}
    # Transformers would register a subclass for its base's type of layer.
    return type(kind.__name__, (kind,), methods | {"_layer_type": None, "layer_type": None})
