"""Lets column layers that read one input, such as those of Q, K and V, share one product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.kernels.linear import linear_of_all
from sharded.nn import traced
from sharded.tensor.autograd import is_recording
from sharded.tensor.sharded_tensor import ShardedTensor
from sharded.tensor.state import local_of
from sharded.tensor.traced import shard_and_form


class Siblings:
    """The first of them to be called computes all results. Only a local block may use this, since no hook sees it."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = list(layers)
        self._sizes = [each._share.features.sizes[each._share.group.rank] for each in layers]
        self._input: Tensor | None = None
        self._results: Sequence[Tensor] = ()
        for index, layer in enumerate(layers):
            layer._sibling_index = index

    def pack(self) -> None:
        """Moves the weights into one buffer. Nothing else may hold their memory yet."""
        shards = [local_of(each.weight) for each in self._layers if type(each.weight) is ShardedTensor]
        if len({(each.dtype, each.device) for each in shards}) == 1 and not shards[0].is_meta:
            for shard, part in zip(shards, torch.cat(shards).split([len(each) for each in shards]), strict=True):
                shard.set_(part)

    def result(self, index: int, input: Tensor) -> Tensor | None:
        """None means that the layer must compute its own."""
        if input is not self._input:
            self._results = self._compute(input) if index == 0 else ()
            self._input = input
        return self._results[index] if self._results else None

    def forget(self) -> None:
        self._input, self._results = None, ()

    def _compute(self, input: Tensor) -> Sequence[Tensor]:
        parameters: list[Any] = []
        weights, biases = [], []
        for layer in self._layers:
            weight, bias = compat.weight_and_bias(layer)
            parameters += weight, bias
            shard = _shard(weight, layer._share.weight)
            own_bias = None if bias is None else _shard(bias, layer._share.bias)
            if shard is None or (own_bias is None and bias is not None):
                return ()
            weights.append(shard)
            if own_bias is not None:
                biases.append(own_bias)
        if biases and len(biases) != len(weights):
            return ()
        bias = torch.cat(biases) if biases else None
        if torch.compiler.is_compiling():
            product = traced.linear(traced.depending_on(input, parameters), weights, bias)
            return [product.narrow(-1, sum(self._sizes[:at]), size) for at, size in enumerate(self._sizes)]
        if torch.is_grad_enabled() and is_recording([input, *parameters]):
            return ()
        self._layers[0]._share.group.ledger.note_one("linear", "the input of a column layer", input)
        return linear_of_all(input, weights, bias).split_with_sizes(self._sizes, -1)


def _shard(parameter: Any, layout: Any) -> Any:
    """None unless the parameter lies as `layout` says."""
    if type(parameter) is not ShardedTensor:
        return None
    local, form = shard_and_form(parameter)
    return local if form.layout is layout else None
