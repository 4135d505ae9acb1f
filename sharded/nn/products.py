"""The work of a column or row layer, apart from its parameters.

Layers that are split alike share one `Product`, so a graph that has been compiled for one serves the others too.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from sharded.comm import Group
from sharded.errors import ShapeError
from sharded.layout import Layout, Split
from sharded.nn import local
from sharded.nn.local import Execution, Recorded, boundary_of
from sharded.nn.packed_shard import PackedShard
from sharded.nn.splits import layout_along
from sharded.tensor.autograd import is_local


class Product:
    """`shape` is that of the whole weight. Each public method is work for `boundary`."""

    def __init__(
        self, group: Group, shape: tuple[int, int], features: Split, splits_input: bool, is_transposed: bool
    ) -> None:
        self.boundary, self.features = boundary_of(group, "linear"), features
        self.in_features, self.out_features = shape if is_transposed else shape[::-1]
        self.weight_layout = layout_along(group, shape, int(splits_input != is_transposed), features)
        bias_shape = (self.out_features,)
        self._bias_layout = (
            Layout(group.grid, bias_shape) if splits_input else layout_along(group, bias_shape, 0, features)
        )
        self._splits_input, self._is_transposed = splits_input, is_transposed

    def __deepcopy__(self, memo: dict) -> Product:
        return self

    # Of a column layer.

    def joined(self, how: Execution, input: Tensor, weight: Any, bias: Any, keeps_segments: bool = False) -> Tensor:
        self._check_input(input, weight)
        own = self.of_new_input(how, input, weight, bias)
        return how.joined(own, -1, self.features, _read_by_backward(input, weight), keeps_segments)

    def in_segments(self, how: Execution, input: Tensor, weight: Any, bias: Any) -> Tensor:
        return self.joined(how, input, weight, bias, True)

    def of_new_input(self, how: Execution, input: Tensor, weight: Any, bias: Any) -> Tensor:
        how.compare(input, "the input of a column layer")
        return self.own_features(how, input, weight, bias)

    def own_features(self, how: Execution, input: Tensor, weight: Any, bias: Any) -> Tensor:
        # The input's gradient is a sum over ranks, whose terms could overflow in fp16.
        is_wide = type(how) is Recorded and input.requires_grad and not is_local(input) and how.is_half(input)
        own = self._own(how, how.shared(input.float() if is_wide else input), weight, bias, is_wide)
        return own.half() if is_wide else own

    # Of a row layer.

    def sum_for_whole(self, how: Execution, input: Tensor, weight: Any, bias: Any) -> Tensor:
        self._check_input(input, weight)
        how.compare(input, "the input of a row layer")
        if bias is not None:
            how.compare(bias, "the bias")
        return self.sum(how, input, weight, bias, how.part(input, -1, self.features))

    def sum(self, how: Execution, input: Tensor, weight: Any, bias: Any, part: Any = None) -> Tensor:
        is_wide = how.is_half(input)  # a term could overflow in fp16, so only the sum is rounded
        term = self._own(how, input if part is None else part, weight, bias, is_wide)
        return how.summed(term, _read_by_backward(input, weight), is_wide)

    def _check_input(self, input: Tensor, weight: Tensor) -> None:
        if input.shape[-1:] != (self.in_features,):
            shapes = f"input is {list(input.shape)}, weight is {list(self.weight_layout.shape)}"
            raise ShapeError(f"linear: in_features sizes differ: {shapes}")
        if input.dtype != weight.dtype and not torch.is_autocast_enabled(input.device.type):
            raise RuntimeError(f"linear: input is {input.dtype}, but weight is {weight.dtype}")

    def _own(self, how: Execution, input: Any, weight: Any, bias: Any, is_wide: bool) -> Tensor:
        """This rank's product. If it `is_wide`, its result is in fp32."""
        input, weight, bias = how.enter(
            input,
            how.shard(weight, self.weight_layout, is_factor=True),
            None if bias is None else how.shard(bias, self._bias_layout, is_added_once=self._splits_input),
        )
        if self._is_transposed:
            weight = weight.T
        if type(weight) is PackedShard:
            return weight.linear(input, bias, is_wide)
        return how.wide_linear(input, weight, bias) if is_wide else how.linear(input, weight, bias)


product_of = lru_cache(maxsize=256)(Product)


def _read_by_backward(input: Tensor, weight: Tensor) -> list[Tensor]:
    if not local.may_be_recorded():
        return []
    return [each for each, other in ((input, weight), (weight, input)) if other.requires_grad]
