"""Gives the copies of a whole parameter's gradient, or of a repeated head's, the same bits under `fully_shard`.

It comes after FSDP's sums. Those add in an order that depends on the place in a buffer, which differs between copies.
"""

from typing import Any
from weakref import WeakValueDictionary

from sharded import compat
from sharded.comm import Group, group_of
from sharded.models.drift import take_first_ranks
from sharded.tensor.state import local_of
from sharded.tensor.terms import align_repeats

# Only its backward pass holds each, so one that has raised leaves none behind.
_queued: "WeakValueDictionary[Group, _Batch]" = WeakValueDictionary()


def align(gradients: dict[Any, Any], group: Group) -> None:
    """In place. `gradients` has the gradient at rest, or None, for each `SplitParameter`."""
    found = [(parameter.layout.is_whole, each) for parameter, each in gradients.items() if each is not None]
    take_first_ranks([local_of(each) for is_whole, each in found if is_whole], group)
    # Two copies of a head may lie at different places along the data axis too.
    align_repeats([each for is_whole, each in found if not is_whole], group_of(None))


def align_later(parameter: Any) -> None:
    """At the end of the backward pass, together with the others."""
    if (batch := _queued.get(parameter.group)) is None:
        batch = _queued[parameter.group] = _Batch(parameter.group)
        compat.after_backward(batch.run)
    batch.parameters.append(parameter)


class _Batch:
    def __init__(self, group: Group) -> None:
        self._group = group
        self.parameters: list[Any] = []

    def run(self) -> None:
        _queued.pop(self._group, None)
        align({each: each.finished_gradient() for each in self.parameters}, self._group)
