"""A linear layer's weight that is split, and stored as int8 values with a scale for each row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded import compat
from sharded.errors import ShardingError
from sharded.kernels import autocast
from sharded.kernels.linear import scaled_linear
from sharded.kernels.wide import wide_linear
from sharded.layout import Layout
from sharded.tensor.sharded_tensor import ShardedTensor, local_as
from sharded.tensor.state import form_of, local_of

aten = torch.ops.aten


class Int8Weight(Tensor):
    """Has the float dtype that it stands for, as torchao's own tensors do, since model code casts inputs to that.

    It serves `F.linear`, and can be copied and converted. Any other op would take the values without their scales,
    and so raises.
    """

    qdata: ShardedTensor
    scale: Tensor  # float32 [rows, 1], split as the rows are

    def __new__(cls, qdata: ShardedTensor, scale: Tensor, dtype: torch.dtype) -> Int8Weight:
        weight = compat.make_wrapper(cls, qdata.shape, dtype=dtype, device=qdata.device)
        compat.forbid_data_ptr(weight)
        weight.qdata, weight.scale = qdata, scale
        return weight

    def local_tensor(self) -> Tensor:
        """This rank's int8 values."""
        return self.qdata.local_tensor()

    def dequantize(self) -> Tensor:
        return (self.qdata * self.scale).to(self.dtype)

    def full_tensor(self) -> Tensor:
        """The whole weight on every rank, dequantised."""
        return _whole(self.dequantize())

    def shard(self, layout: Layout) -> Int8Shard:
        """This rank's part under `layout`."""
        form = form_of(self.qdata)
        if form.layout is layout:
            scale = local_of(self.scale) if type(self.scale) is ShardedTensor else self.scale
            return Int8Shard(local_of(self.qdata), scale)
        values = local_as(self.qdata, layout, form.group, "linear")
        return Int8Shard(values, local_as(self.scale, layout_of_scale(layout), form.group, "linear"))

    def _converted(self, convert: Callable[[Any], Any], dtype: torch.dtype | None = None) -> Int8Weight:
        return Int8Weight(convert(self.qdata), convert(self.scale), dtype or self.dtype)

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["qdata", "scale"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], dtype: torch.dtype, *_: Any) -> Int8Weight:
        return Int8Weight(inner["qdata"], inner["scale"], dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear:
            args, kwargs = compat.tree_map_only(Int8Weight, Int8Weight.dequantize, (args, kwargs))
            return func(*args, **kwargs or {})
        if func in (Tensor.data_ptr, Tensor.storage, Tensor.untyped_storage, Tensor.data.__set__):  # type: ignore[attr-defined]
            _refuse("saving it or reaching for its memory")
        with compat.without_subclasses():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is aten.detach.default:
            with torch.inference_mode(args[0].is_inference()):  # autograd takes the result for a view
                return args[0]._converted(lambda part: part)
        if func is aten.clone.default:
            return args[0]._converted(lambda part: part.clone())
        if func is aten._to_copy.default and (dtype := kwargs.get("dtype") or args[0].dtype).is_floating_point:
            device = kwargs.get("device") or args[0].device
            return args[0]._converted(lambda part: part.to(device, copy=True), dtype)
        # In inference mode, ops such as `to` arrive before torch has written them in terms of those above.
        result = func.decompose(*args, **kwargs or {})
        return _refuse(str(func)) if result is NotImplemented else result

    def __deepcopy__(self, memo: dict) -> Tensor:
        return torch.nn.Parameter(self.clone(), False) if isinstance(self, torch.nn.Parameter) else self.clone()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        _refuse("saving it")

    def __create_write_items__(self, *_: Any) -> NoReturn:
        """Without this, torch.distributed.checkpoint would fail only after it has begun to overwrite files."""
        _refuse("saving it")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Int8Weight({self.qdata}, for {self.dtype})"


def stored_parts(name: str, parameter: Tensor) -> list[tuple[str, Tensor]]:
    """The tensors that take up a parameter's memory, with names for a table."""
    if isinstance(parameter, Int8Weight):
        return [(f"{name} (int8)", parameter.qdata), (f"{name} (scale)", parameter.scale)]
    return [(name, parameter)]


def layout_of_scale(weight: Layout) -> Layout:
    return Layout(weight.grid, (weight.shape[0], 1), (weight.splits[0], None))


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor


def _refuse(what: str) -> NoReturn:
    raise ShardingError(
        f"this weight is split and quantised to int8, which rules out {what}; load, merge and save before quantising"
    )


class Int8Shard(NamedTuple):
    """A rank's part of such a weight."""

    values: Tensor
    scale: Tensor


@autocast.blind
def wide_product(input: Tensor, weight: Tensor | Int8Shard, bias: Tensor | None) -> Tensor:
    """As `wide_linear`, for either kind of shard."""
    if isinstance(weight, Int8Shard):
        return scaled_linear(input.float(), weight.values, weight.scale, None if bias is None else bias.float())
    return wide_linear(input, weight, bias).contiguous()
