"""Linear layers whose weight is [in, out], as GPT-2's is.

PEFT and torchao go by a layer's class. Our public classes inherit from `nn.Linear`, so the twin of such a layer can't
have one of those, or its weight would be misread. It gets a variant with the same code, which counts as a subclass.
"""

import copyreg
from abc import ABCMeta
from collections.abc import Callable
from functools import cache
from typing import Any, cast

from torch import nn

# Other libraries' classes, by module and name. `sharded.install` fills it.
TRANSPOSED_LINEARS: set[tuple[str, str]] = set()


def is_transposed(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) in TRANSPOSED_LINEARS


class _Variant(ABCMeta):
    """The type of those classes. Pickle can't find them by name, so it is told how to make them."""

    recipe: tuple[ABCMeta, type]


@cache
def transposed_variant(public: ABCMeta, stock: type) -> type:
    """`public`, with `stock` as a base in place of `nn.Linear`."""
    bases = tuple(stock if base is nn.Linear else base for base in public.__bases__)
    members = {name: member for name, member in vars(public).items() if name != "_abc_impl"}
    members["__repr__"] = nn.Module.__repr__  # the stock class may print its own name
    variant = _Variant(public.__name__, bases, members)
    variant.recipe = public, stock
    public.register(cast(type, variant))
    return variant


def _recipe(variant: _Variant) -> tuple[Callable[..., Any], tuple[type, ...]]:
    return transposed_variant, variant.recipe


copyreg.pickle(_Variant, _recipe)
