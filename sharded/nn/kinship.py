"""Makes a parallel layer that replaces one with a transposed weight an instance of that one's class.

PEFT and torchao go by a layer's class. The public classes inherit from `nn.Linear`, so such a layer can't have one of
those, or its weight would be misread. It gets a sibling class with the same code, which counts as a subclass.
"""

import copyreg
from abc import ABCMeta
from collections.abc import Callable
from functools import cache
from typing import Any, cast

from torch import nn


class Sibling(ABCMeta):
    """The type of those classes. Pickle can't find them by name, so it is told how to make them."""

    recipe: tuple[ABCMeta, type]


@cache
def sibling_of(public: ABCMeta, stock: type) -> type:
    """`public`, with `stock` as a base in place of `nn.Linear`."""
    bases = tuple(stock if base is nn.Linear else base for base in public.__bases__)
    members = {name: member for name, member in vars(public).items() if name != "_abc_impl"}
    members["__repr__"] = nn.Module.__repr__  # the stock class may print its own name
    sibling = Sibling(public.__name__, bases, members)
    sibling.recipe = public, stock
    public.register(cast(type, sibling))
    return sibling


def _recipe(sibling: Sibling) -> tuple[Callable[..., Any], tuple[type, ...]]:
    return sibling_of, sibling.recipe


copyreg.pickle(Sibling, _recipe)
