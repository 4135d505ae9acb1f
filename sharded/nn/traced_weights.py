"""Lets a compiler trace a module whose own code reads its split weights, such as an embedding that scales its rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharded import compat
from sharded.nn import local, traced
from sharded.nn.forwards import Forward
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.traced import shard_and_form


class ReadsSplitWeights(Forward):
    _only_in_exports = False  # as in models that were pickled without it

    def __init__(self, module: nn.Module, only_in_exports: bool = False) -> None:
        super().__init__(module)
        self._only_in_exports = only_in_exports
        self._places = [name.rpartition(".")[::2] for name, _ in module.named_parameters()]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not local.may_trace(not self._only_in_exports):
            return self.original(*args, **kwargs)
        split = []
        for owner, name in self._places:
            module = self.module.get_submodule(owner)
            parameters = compat.parameter_table(module)
            table = parameters if name in parameters else module.__dict__  # where an export has moved it
            if isinstance(table.get(name), ShardedTensor):
                split.append((table, name, table[name]))
        try:
            for table, name, weight in split:
                table[name] = _Weight(weight)
            return self.original(*args, **kwargs)
        finally:
            for table, name, weight in split:
                table[name] = weight


class _Weight:
    """A look-up and a product use this rank's part. Any other use gets the whole weight."""

    def __init__(self, weight: ShardedTensor) -> None:
        own, form = shard_and_form(weight)
        self.tensor, self.dtype, self.device, self.shape = weight, own.dtype, own.device, form.layout.shape

    def __getattr__(self, name: str) -> Any:
        return getattr(traced.whole(self.tensor), name)

    def __getitem__(self, index: Any) -> Tensor:
        return traced.whole(self.tensor)[index]

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(args) > 1 and isinstance(args[0], Tensor) and isinstance(args[1], _Weight):
            input, weight, *others = args
            if func is F.embedding and kwargs.get("max_norm", others[1] if len(others) > 1 else None) is None:
                return traced.embedding(input, weight.tensor)
            dims = shard_and_form(weight.tensor)[1].layout.split_dims
            if (func in (F.linear, torch.bmm) and dims == (0,)) or (func is F.linear and dims == (1,)):
                return _product(func, input, weight.tensor, *others, **kwargs)
        return func(*map(_whole, args), **{name: _whole(each) for name, each in kwargs.items()})


def _on_whole(name: str) -> Callable[..., Tensor]:
    return lambda weight, *others: getattr(_whole(weight), name)(*map(_whole, others))


# Python looks an operator up on the class, and never asks `__getattr__`.
for _name in "add radd sub rsub mul rmul truediv rtruediv matmul rmatmul pow neg abs lt le gt ge".split():  # noqa: SIM905
    setattr(_Weight, f"__{_name}__", _on_whole(f"__{_name}__"))


def _product(func: Callable[..., Any], input: Tensor, weight: ShardedTensor, bias: Any = None) -> Tensor:
    own, form = shard_and_form(weight)
    split: Any = form.layout.splits[0] or form.layout.splits[1]
    how = traced.Traced(form.group, "linear", [weight])
    if func is torch.bmm:
        return how.joined(torch.bmm(how.part(input, 0, split), own), 0, split)
    if form.layout.splits[0]:
        product = how.joined(how.linear(input, own, None), -1, split)
    else:
        is_half = how.is_half(input)  # a term could overflow in fp16, so only the sum is rounded
        multiply = how.wide_linear if is_half else how.linear
        product = how.summed(multiply(how.part(input, -1, split), own, None), to_half=is_half)
    return product if bias is None else product + _whole(bias).to(product.dtype)


def _whole(value: Any) -> Any:
    return traced.whole(value.tensor) if isinstance(value, _Weight) else value
