"""Has a model's own code on local tensors compute in fp32, where half precision is slow on the CPU."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from sharded import compat
from sharded.kernels import tiles
from sharded.kernels.linear import linear
from sharded.kernels.packed_linear import grouped_product

# With fewer tokens, a mode costs more than it saves.
_ATTENTION_TOKENS, _EXPERT_TOKENS = 64, 4
_PRODUCTS = (F.linear, Tensor.matmul, Tensor.__matmul__)


def for_attention(forward: Callable[..., Any], arguments: Iterable[Any]) -> Callable[..., Any]:
    """Torch's attention is quick in bf16, but not in fp16. The first tensor among the arguments has the tokens."""
    if not is_compiling():
        x = next((each for each in arguments if isinstance(each, Tensor)), None)
        if x is not None and x.dtype is torch.float16 and _is_worth_it(x, _ATTENTION_TOKENS):
            return partial(_run, forward)
    return forward


def for_experts(forward: Callable[..., Any], tokens: Tensor) -> Callable[..., Any]:
    return partial(_run, forward) if not is_compiling() and _is_worth_it(tokens, _EXPERT_TOKENS) else forward


def _is_worth_it(x: Tensor, least_tokens: int) -> bool:
    """Autograd would save the copies in fp32, and a replay has kernels of its own."""
    is_slow = x.dtype in tiles.SLOW_DTYPES and x.is_cpu and x.ndim > 1 and x.shape[-2] >= least_tokens
    return is_slow and not torch.is_grad_enabled() and compat.is_unwatched() and not compat.is_autocast_on()


def _run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _Widens():
        return forward(*args, **kwargs)


class _Widens(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and _are_slow(args[:3], 3):
            dtype = args[0].dtype
            args, kwargs = compat.tree_map_only(Tensor, lambda x: x.float() if x.dtype is dtype else x, (args, kwargs))
            return func(*args, **kwargs).to(dtype)
        if func in _PRODUCTS and _are_slow(args, 2) and not kwargs and args[1].ndim == 2:
            return linear(args[0], args[1] if func is F.linear else args[1].T, None)
        if func is compat.grouped_mm and _are_slow(args, 2) and (args[0].ndim, args[1].ndim) == (2, 3):
            offsets, *others = kwargs.get("offs"), kwargs.get("bias"), kwargs.get("out_dtype")
            if offsets is not None and all(each is None for each in others):
                return grouped_product(args[0], args[1].mT, offsets)
        return func(*args, **kwargs)


def _are_slow(operands: tuple, count: int) -> bool:
    """Whether there are so many, all plain and in one slow dtype."""
    are_plain = len(operands) == count and all(type(each) in (Tensor, torch.nn.Parameter) for each in operands)
    return are_plain and operands[0].dtype in tiles.SLOW_DTYPES and len({each.dtype for each in operands}) == 1
