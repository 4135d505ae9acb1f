"""Makes a change to a split model's adapters happen on all ranks, or on none.

PEFT's calls nest, and a rank may fail at any depth. So all meetings of ranks are one kind of collective, and a rank
that fails reports that once, to whichever meeting the others have reached.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from sharded.comm import Group
from sharded.errors import CollectiveError

_OP = "changing adapters"
_KNOWN_TO_ALL = "_is_raised_on_all_ranks"


@contextmanager
def all_or_none(group: Group, model: nn.Module) -> Iterator[None]:
    """If the block raises on any rank, it raises on all, and each takes back what it did to the model's modules."""
    restore = _snapshot(model)
    try:
        meet(group, "start")
        yield
        meet(group, "end")
    except Exception as error:
        restore()
        if not (hasattr(error, _KNOWN_TO_ALL) or isinstance(error, CollectiveError)):
            setattr(error, _KNOWN_TO_ALL, True)
            _raise_on_all(group, error)
        raise


def meet(group: Group, step: str, **facts: Any) -> None:
    """Inside `all_or_none`, raises on every rank if one has failed, or if these facts differ."""
    try:
        group.agree_on(_OP, {"step": step, **facts})
    except Exception as error:
        setattr(error, _KNOWN_TO_ALL, True)
        raise


def _raise_on_all(group: Group, error: Exception) -> None:
    def fail() -> None:
        raise error

    group.run_on_all(_OP, fail)


def _snapshot(model: nn.Module) -> Callable[[], None]:
    """Of attributes, children, parameters and PEFT's tables. It copies no tensor's values."""
    attributes = [vars(module) for module in model.modules()]
    held = [value for each in attributes for value in each.values() if isinstance(value, dict | set | list)]
    copies: list[tuple[Any, Any]] = [(each, each.copy()) for each in (*attributes, *held)]
    trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}

    def restore() -> None:
        for container, contents in copies:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for parameter, requires_grad in trainable.items():
            parameter.requires_grad_(requires_grad)

    return restore
