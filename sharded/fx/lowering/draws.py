"""Has a graph draw eager mode's random numbers, in its order.

A compiler's own draws depend on what else is in the graph, and that differs between ranks.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from sharded import compat
from sharded.kernels.modes import compiler
from sharded.tensor.sharded_tensor import ShardedTensor

_ALWAYS_RANDOM = re.compile(
    r"rand(n|int|perm)?(_like)?|multinomial|poisson|binomial|bernoulli_?|normal_?|gumbel_softmax"
    r"|_standard_gamma|_sample_dirichlet|(uniform|exponential|random|geometric|cauchy|log_normal)_"
)
_DROPOUT = re.compile(r"(native_|feature_)?(alpha_)?dropout(\dd)?_?")


def _functions(pattern: re.Pattern[str]) -> dict[Any, str]:
    return {
        getattr(owner, name): name for owner in (torch, Tensor, F) for name in dir(owner) if pattern.fullmatch(name)
    }


# Torch's functions that draw, with their names.
DROPOUTS = _functions(_DROPOUT)
RANDOM = _functions(_ALWAYS_RANDOM) | DROPOUTS
RANDOM |= {each: each.__name__ for each in (F.rrelu, F.scaled_dot_product_attention, F.multi_head_attention_forward)}


def in_step(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        if not compiler():
            return function(*args, **kwargs)
        with _EagerDraws():
            return function(*args, **kwargs)

    return run


class _EagerDraws(TorchDispatchMode):
    @classmethod
    def is_infra_mode(cls) -> bool:
        """So that our own code doesn't take it for a user's."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if ShardedTensor in types:
            return NotImplemented
        kwargs, tracer = kwargs or {}, compiler()
        # A fused attention's backward pass draws again from a state of its own.
        if tracer is None or torch.Tag.nondeterministic_seeded not in func.tags or "attention" in func.name():
            return func(*args, **kwargs)
        written = compat.written_arguments(func, args, kwargs)
        if not written:
            return tracer.add_call(_draw, _draw, (func, *args), kwargs)
        if len(written) > 1 or written[0] is not args[0]:
            return func(*args, **kwargs)
        return args[0].copy_(tracer.add_call(_fill, _fill, (func, *args), kwargs))


def _draw(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


def _fill(op: Any, like: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    return op(torch.empty_like(like), *args, **kwargs)
