"""Makes a change to a split model's adapters happen on all ranks, or on none.

PEFT's calls nest, and a rank may fail at any depth. It tells the others once, at whichever meeting they have reached.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from sharded.comm import Group
from sharded.comm.failing import telling_others


@contextmanager
def all_or_none(group: Group, model: nn.Module) -> Iterator[None]:
    """If the block raises on any rank, it raises on all, and each takes back what it did to the model's modules."""
    restore = _snapshot(model)
    try:
        with telling_others(group.connection, is_patient=True):
            meet(group, "start")
            yield
            meet(group, "end")
    except Exception:
        restore()
        raise


def meet(group: Group, step: str, **facts: Any) -> None:
    """Inside `all_or_none`, raises on every rank if one has failed, or if these facts differ."""
    group.agree_on("changing adapters", {"step": step, **facts})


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
