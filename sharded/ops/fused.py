"""Lets the parts of a fused layer's features be put together where they lie, as its gradient or a row layer's input.

Ops give no segments of their own accord, since few rules take them. They do where a layer has said that it wants
exactly those, and then only for a model, since no spec describes them.
"""

from collections.abc import Sequence
from itertools import accumulate
from weakref import WeakKeyDictionary

from sharded.comm import Group
from sharded.dispatch.cache import may_be_in_model, step_cache
from sharded.layout import Layout, Split
from sharded.layout.views import narrowed

_wanted: WeakKeyDictionary[Group, dict[Split, None]] = WeakKeyDictionary()


def want_segments(group: Group, split: Split) -> None:
    """Every rank of the group must call this, so that all choose the same steps."""
    if split.segments and split not in _wanted.setdefault(group, {}):
        _wanted[group][split] = None
        step_cache.clear()


def wanted_splits(group: Group, length: int) -> list[Split]:
    """For a dim of this length, whose indices may each stand for several features, as heads do."""
    found = []
    for split in _wanted.get(group, ()):
        size = split.length // max(length, 1)
        if size * length == split.length and all(
            edge % size == 0 for spans in split.segments for span in spans for edge in span
        ):
            held = [[(start // size, stop // size) for start, stop in spans] for spans in split.segments]
            found.append(Split.from_segments(split.axes, held, length))
    return found if found and may_be_in_model() else []


def split_round(group: Group, part: Layout, dim: int, start: int, length: int) -> list[Split]:
    """The wanted splits of a dim of that length, in which a part that begins at `start` would lie as it does."""
    if part.split_dims != (dim,) or part.grid != group.grid:
        return []
    whole = Layout(part.grid, (*part.shape[:dim], length, *part.shape[dim + 1 :]))
    splits = wanted_splits(group, length)
    return [each for each in splits if narrowed(whole.with_split(dim, each), dim, start, part.shape[dim]) is part]


def joined_in_place(group: Group, parts: Sequence[Layout], dim: int) -> Split | None:
    *starts, length = accumulate((each.shape[dim] for each in parts), initial=0)
    first, *others = (split_round(group, part, dim, at, length) for part, at in zip(parts, starts, strict=True))
    return next((split for split in first if all(split in each for each in others)), None)
