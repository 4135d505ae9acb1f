"""What one rank computes of a linear layer, without autograd and with it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded.comm import Group
from sharded.dispatch.noting import note_plain
from sharded.errors import ShapeError
from sharded.kernels import autocast
from sharded.kernels.linear import linear, scaled_linear
from sharded.kernels.wide import for_wide_gradient, product_is_half, wide_linear
from sharded.layout import Layout, Split
from sharded.nn.blocks import Block
from sharded.nn.int8 import Int8Shard, Int8Weight, int8_linear
from sharded.nn.splits import joined_from, layout_along, own_part, with_segments
from sharded.tensor.autograd import is_local, is_recording, mark_local
from sharded.tensor.form import pending_form
from sharded.tensor.regions import Need, Results, enter, leave
from sharded.tensor.sharded_tensor import ShardedTensor, local_as, rounded, wrap
from sharded.tensor.state import form_of, local_of


@dataclass(frozen=True)
class Share:
    """This rank's features, and how it needs the parameters to lie."""

    group: Group
    features: Split
    weight: Layout
    bias: Layout
    in_features: int
    transposed: bool
    has_features: bool

    def buffer_of(self, parameter: Any, layout: Layout) -> Any:
        """The parameter may have been resharded or replaced since the layer was made."""
        if parameter is None:
            return None
        if type(parameter) is ShardedTensor and form_of(parameter).layout is layout:
            return local_of(parameter)
        _check_shape(parameter, layout)
        if type(parameter) is Int8Weight:
            return parameter.shard(layout)
        return local_as(parameter, layout, self.group, "linear")

    def check(self, input: Tensor, weight: Tensor) -> None:
        if input.shape[-1:] != (self.in_features,):
            shapes = f"input is {list(input.shape)}, weight is {list(self.weight.shape)}"
            raise ShapeError(f"linear: in_features sizes differ: {shapes}")
        if input.dtype != weight.dtype and not torch.is_autocast_enabled(input.device.type):
            raise RuntimeError(f"linear: input is {input.dtype}, but weight is {weight.dtype}")

    def owned(self, local: Tensor) -> Tensor:
        """A rank that owns no head has computed a repeated one."""
        return local if self.has_features else local[..., :0]

    def all_features(self, local: Tensor) -> Tensor:
        """The tensor of which `local` is this rank's features. It keeps any segments."""
        return with_segments(self.group, self.owned(local), local.ndim - 1, self.features, "linear")


def _check_shape(parameter: Tensor | None, layout: Layout) -> None:
    if parameter is not None and parameter.shape != layout.shape:
        raise ShapeError(f"linear: a parameter of shape {list(layout.shape)} has become {list(parameter.shape)}")


def column_linear(input: Tensor, weight: Tensor, bias: Tensor | None, share: Share, block: Block | None) -> Tensor:
    group, local = share.group, block is not None and block.local
    if not local or type(input) is not Tensor:
        share.check(input, weight)
    if not is_local(input):
        note_plain(group, "linear", "the input of a column layer", input)
    if is_recording((input, weight, bias)) or (block is not None and block.records):
        is_wide = input.requires_grad and not is_local(input) and product_is_half(input)  # its gradient is a sum
        operand = for_wide_gradient(input) if is_wide else input
        need = None if is_local(input) else Need(operand, Layout(group.grid, input.shape), group.grid.axes)
        out = _recorded_product(operand, need, weight, Need(bias, share.bias), share, is_wide)[1]
        out = mark_local(out.half() if is_wide else out)
    else:
        if not local or type(input) is not Tensor:
            input = local_as(input, Layout(group.grid, input.shape), group, "linear")
        shard = share.buffer_of(weight, share.weight)
        multiply: Any = int8_linear if type(shard) is Int8Shard else linear
        out = multiply(input, shard.T if share.transposed else shard, share.buffer_of(bias, share.bias))
    if local:
        return out
    if block is not None and block.in_wrapper:  # the block will want these very features back, so none may travel
        return with_segments(group, out, out.ndim - 1, share.features, "linear", _read_by_backward(input, weight))
    return joined_from(group, out, out.ndim - 1, share.features, "linear", _read_by_backward(input, weight))


def row_linear(input: Tensor, weight: Tensor, bias: Tensor | None, share: Share, local: bool) -> Tensor:
    group, local = share.group, local and type(input) is Tensor
    if local:
        input = share.owned(input)
    else:
        share.check(input, weight)
        note_plain(group, "linear", "the input of a row layer", input)
        if bias is not None:
            note_plain(group, "linear", "the bias", bias)
    is_wide = product_is_half(input)
    if torch.is_grad_enabled() and is_recording((input, weight, bias)):
        total = _recorded_row_linear(input, weight, bias, share, local, is_wide)
        return rounded(total, torch.float16, "linear") if is_wide else total
    if not local:
        input = own_part(group, input, input.ndim - 1, share.features, "linear")
    weight, bias = share.buffer_of(weight, share.weight), share.buffer_of(bias, share.bias)
    multiply: Any = _wide_product if is_wide else int8_linear if type(weight) is Int8Shard else linear
    partial = multiply(input, weight.T if share.transposed else weight, bias if group.rank == 0 else None)
    total = wrap(partial, pending_form(group, partial.shape))
    return rounded(total, torch.float16, "linear") if is_wide else total


@autocast.blind
def _wide_product(input: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    if type(weight) is Int8Shard:
        return scaled_linear(input.float(), weight.values, weight.scale, None if bias is None else bias.float())
    return wide_linear(input, weight, bias).contiguous()


def _recorded_row_linear(input: Tensor, weight: Tensor, bias: Any, share: Share, local: bool, is_wide: bool) -> Tensor:
    group = share.group
    need = None if local else Need(input, layout_along(group, input.shape, input.ndim - 1, share.features))
    own_bias = Need(bias, share.bias, is_zero=group.rank > 0)
    token, partial = _recorded_product(input, need, weight, own_bias, share, is_wide)
    form = pending_form(group, partial.shape)
    results = Results(
        [partial], [form.layout], lambda part: [wrap(part.contiguous(), form)], _read_by_backward(input, weight)
    )
    return leave(group, "linear", token, results)[0]


def _recorded_product(
    input: Tensor, need: Need | None, weight: Any, bias: Need, share: Share, is_wide: bool
) -> tuple[Any, Tensor]:
    """The region's token, and this rank's product. Without a `need`, the input is local already."""
    _check_shape(weight, share.weight)
    _check_shape(bias.tensor, share.bias)
    is_int8 = type(weight) is Int8Weight
    needs = [need or Need(None, share.weight), Need(None if is_int8 else weight, share.weight, is_factor=True), bias]
    token, (own_input, own_weight, own_bias) = enter(share.group, "linear", needs)
    own_input = input if need is None else own_input
    if is_int8:
        return token, (_wide_product if is_wide else int8_linear)(own_input, weight.shard(share.weight), own_bias)
    multiply: Any = _wide_product if is_wide else F.linear
    return token, multiply(own_input, own_weight.T if share.transposed else own_weight, own_bias)


def _read_by_backward(input: Tensor, weight: Tensor) -> list[Tensor]:
    if not torch.is_grad_enabled():
        return []
    return [each for each, other in ((input, weight), (weight, input)) if other.requires_grad]
