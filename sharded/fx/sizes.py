"""Questions about sizes that may be symbolic. Only `at_least` adds a guard, so one graph still serves every length."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from sharded import dynamo


def _symbolic_shapes() -> Any:
    from torch.fx.experimental import symbolic_shapes  # it imports sympy, which is slow

    return symbolic_shapes


def same_size(a: Any, b: Any) -> bool:
    """Whether they are equal for every input."""
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return _symbolic_shapes().statically_known_true(a == b)


def fixed_size(size: Any) -> int | None:
    """Its value, if that is the same for every input."""
    return size if isinstance(size, int) else size.node.maybe_as_int()


def stand_in_sizes(sizes: Sequence[Any]) -> Callable[[Any], int]:
    """Makes the function that gives each size a fixed value, for code that takes no symbols.

    Each symbolic factor gets a prime of its own that divides none of the fixed `sizes`. So two products of sizes come
    out equal only if they are equal for every input.
    """
    import sympy

    fixed = list(filter(None, map(fixed_size, sizes)))
    primes = (prime for prime in sympy.primerange(1000, 10_000) if all(size % prime for size in fixed))
    prime_of: dict[Any, int] = defaultdict(lambda: next(primes))

    def stand_in(size: Any) -> int:
        if isinstance(size, int):
            return size
        factors = size.node.expr.factor().as_powers_dict()
        return int(math.prod((base if base.is_number else prime_of[base]) ** power for base, power in factors.items()))

    return stand_in


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def is_known_below(size: Any, bound: int) -> bool:
    """Whether `size < bound` for every input. Dynamo can trace it."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(size < bound)


def without_guards(*sizes: Any) -> AbstractContextManager:
    """A context in which computing with these sizes adds no guard."""
    for size in sizes:
        if isinstance(size, torch.SymInt):
            return size.node.shape_env.suppress_guards()
    return nullcontext()


def at_least(size: Any, bound: int) -> bool:
    """Whether `size >= bound` for the traced input. A size that depends on data passes.

    Under Dynamo this adds a guard, so that it compiles again when the answer changes.
    """
    if isinstance(size, int):
        return size >= bound
    shapes = _symbolic_shapes()
    if not dynamo.checks_guards():
        with without_guards(size):
            return shapes.guard_or_true(size >= bound)
    # `mark_dynamic` forbids a guard that narrows the range it was given, or that leaves one length: sizes start at 2.
    for mark in dynamo.dynamic_marks(size):
        if bound == 3 or isinstance(mark, shapes.StrictMinMaxConstraint):
            return not shapes.statically_known_true(size < bound)
    return shapes.guard_or_true(size >= bound)


def _typical(size: Any) -> int:
    """The value of `size` if every symbol is 64. That is enough to order strides, and adds no guard."""
    if isinstance(size, int):
        return size
    expression = size.node.expr
    return int(expression.xreplace(dict.fromkeys(expression.free_symbols, 64)))


def memory_order(tensor: Tensor) -> list[int] | None:
    """Its dims from the outermost in memory to the innermost, or None if that is their own order."""
    strides = [_typical(stride) for stride in tensor.stride()]
    order = sorted(range(tensor.ndim), key=lambda dim: -strides[dim])
    long_dims = [dim for dim in order if _typical(tensor.shape[dim]) > 1]
    return None if long_dims == sorted(long_dims) else order
