"""Makes a parallel layer an instance of the stock class that it replaces, which PEFT and torchao look for.

The public classes can't simply inherit from `nn.Linear`: one that replaces a layer with a transposed weight would be
taken for one, and its weight misread. So each layer's own class derives from both, and has the public one's name.
"""

import copyreg
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn


class Kin(type):
    """The type of those classes. Pickle can't find them by name, so it is told how to make them."""


def make_instance_of(stock: type, layer: nn.Module) -> None:
    if not isinstance(layer, stock):
        parallel: type = type(layer)
        layer.__class__ = kin_class(parallel, stock)


@cache
def kin_class(parallel: type, stock: type) -> type:
    members: dict[str, object] = {"__module__": parallel.__module__, "__doc__": parallel.__doc__}
    members["__repr__"] = parallel.__repr__  # the stock class may print its own name
    return Kin(parallel.__name__, (parallel, stock), members)


def _recipe(kin: type) -> tuple[Callable[..., Any], tuple[type, ...]]:
    return kin_class, kin.__bases__


copyreg.pickle(Kin, _recipe)
