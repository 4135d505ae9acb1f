"""Has the ranks compare a model's arguments. Ranks that differ in them would add up parts of different results."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from sharded.comm import Group

Inputs = dict[str, Any]  # tensors and numbers, by the name that the user would write

# A cache holds each rank's own heads, so ranks compare which call has last filled it.
FILLED_AT = "_sharded_filled_at"


def named_inputs(arguments: Iterable[tuple[str, Any]], with_numbers: bool = False, with_caches: bool = True) -> Inputs:
    """The tensors in these arguments, also in lists and dicts, and what tells one cache from another."""
    found: Inputs = {}
    for name, value in arguments:
        if isinstance(value, Tensor) or (with_numbers and isinstance(value, int) and value):
            found[name] = value
        elif name == "adapter_names" and value:  # PEFT's choice of weights for each row
            found[name] = ", ".join(value)
        elif isinstance(value, Mapping):
            found |= named_inputs([(f"{name}[{key!r}]", each) for key, each in value.items()], False, with_caches)
        elif isinstance(value, tuple | list):
            found |= named_inputs([(f"{name}[{index}]", each) for index, each in enumerate(value)], False, with_caches)
        elif with_caches and is_cache(value):
            found |= _facts_of_cache(name, value)
    return found


def is_cache(value: Any) -> bool:
    return hasattr(type(value), "get_seq_length")


def _facts_of_cache(name: str, cache: Any) -> Iterator[tuple[str, Any]]:
    with suppress(ValueError):  # a cache of recurrent states alone has no length
        length = cache.get_seq_length()
        if not isinstance(length, Tensor) and not length:
            return
        yield f"the length of {name}", length
    yield f"the number of the call that filled {name}", getattr(cache, FILLED_AT, None)


def mark_caches(values: Iterable[Any], group: Group) -> None:
    """After a call that has taken or given these."""
    for cache in filter(is_cache, values):
        setattr(cache, FILLED_AT, group.connection.count)


def check_inputs(group: Group, op: str, inputs: Inputs, *, waits: bool = False) -> None:
    """Unless it `waits` for the GPU, a difference in values that lie there raises a little later."""
    group.ledger.note(op, inputs, thorough=True)
    group.settle(f"the start of {op}", waits=waits)
