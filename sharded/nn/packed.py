"""A quantised weight, which stays packed: values, and a scale and perhaps a zero point for each block of them."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded import compat
from sharded.errors import ShardingError
from sharded.kernels.packed import Packed, unpacked
from sharded.layout import Layout
from sharded.nn import packed_cuts as cuts
from sharded.nn.packed_shard import PackedShard
from sharded.tensor.form import Form
from sharded.tensor.sharded_tensor import ShardedTensor, local_as, wrap
from sharded.tensor.state import local_of

aten = torch.ops.aten
_PARTS = ("qdata", "scale", "zeros")
_TAKES_MEMORY = (Tensor.data_ptr, Tensor.storage, Tensor.untyped_storage)
_WRITES = re.compile(
    r".*[^_]_|__(setitem|i(add|sub|mul|div|truediv|floordiv|mod|pow))__"
)  # the names of such functions


class Packing(NamedTuple):
    """All that describes a packed weight, beside its tensors."""

    code: str
    block_rows: int
    block_columns: int
    dtype: torch.dtype
    is_transposed: bool = False  # whether the weight's last two dims are the packed matrix's, swapped
    form: Form | None = None  # how the packed matrix is split, if it is
    origin: Any = None  # how a file held it


class PackedWeight(Tensor):
    """Has the shape and the float dtype that it stands for, since model code asks for those.

    Linear layers and experts read it as it is. Any other op gets it unpacked, and nothing can change its values.
    """

    qdata: Tensor
    scale: Tensor
    zeros: Tensor | None
    packing: Packing
    goes_before_sharded_tensors = True

    def __new__(cls, packed: Packed, packing: Packing) -> PackedWeight:
        *stack, rows, columns = packed.shape
        shape = (*stack, columns, rows) if packing.is_transposed else packed.shape
        weight = compat.make_wrapper(cls, shape, dtype=packing.dtype, device=packed.values.device)
        compat.forbid_data_ptr(weight)
        weight.qdata, weight.scale, weight.zeros = packed[:3]
        weight.packing = Packing(*packed[3:], *packing[3:])
        return weight

    @classmethod
    def of(cls, packed: Packed, dtype: torch.dtype, **others: Any) -> Any:
        return cls(packed, Packing(*packed[3:], dtype, **others))

    @property
    def packed(self) -> Packed:
        return Packed(self.qdata, self.scale, self.zeros, *self.packing[:3])

    def like(self, packed: Packed, **changes: Any) -> Any:
        return type(self)(packed, self.packing._replace(**changes))

    def local_tensor(self) -> Tensor:
        """This rank's packed values."""
        return self.qdata.local_tensor() if isinstance(self.qdata, ShardedTensor) else self.qdata

    def dequantize(self) -> Tensor:
        """In floats, and split as it is."""
        packing = self.packing
        whole = unpacked(cuts.mapped(self.packed, _local), packing.dtype)
        whole = wrap(whole, packing.form) if packing.form else whole
        return whole.mT if packing.is_transposed else whole

    def full_tensor(self) -> Tensor:
        """The whole weight on every rank, dequantised."""
        return _whole(self.dequantize())

    def layout_of_matrix(self, layout: Layout) -> Layout:
        """From a layout of the weight."""
        if not self.packing.is_transposed:
            return layout
        shape, splits = layout.shape, layout.splits
        return Layout(layout.grid, (*shape[:-2], shape[-1], shape[-2]), (*splits[:-2], splits[-1], splits[-2]))

    def shard(self, layout: Layout, group: Any) -> PackedShard:
        """This rank's part under `layout`."""
        packing, layout = self.packing, self.layout_of_matrix(layout)
        if packing.form and packing.form.layout is layout:
            own = cuts.mapped(self.packed, _local)
        else:
            values, *others = cuts.parts_of(self.packed)
            packed, layouts = cuts.laid_out(cuts.with_parts(self.packed, [values, *map(_whole, others)]), layout)
            pairs = zip(cuts.parts_of(packed), layouts, strict=True)
            own = cuts.with_parts(packed, [local_as(*pair, group, "linear").contiguous() for pair in pairs])
        return PackedShard(own, packing.dtype, packing.is_transposed)

    def __tensor_flatten__(self) -> tuple[list[str], Packing]:
        return list(_PARTS[: 2 if self.zeros is None else 3]), self.packing

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], packing: Packing, *_: Any) -> PackedWeight:
        return PackedWeight(Packed(inner["qdata"], inner["scale"], inner.get("zeros"), *packing[:3]), packing)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and len(args) > 1 and _is_whole_matrix(args[1]) and ShardedTensor not in types:
            return _whole_linear(*args, **kwargs)
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            return _set_data(*args)
        cls._check_call(func, args, kwargs)
        is_view = False
        try:
            if ShardedTensor not in types:
                with compat.without_subclasses():
                    return func(*args, **kwargs)
        except _NeedsValues as need:
            is_view = need.is_view
        changed = (args or [kwargs.get("tensor")])[0] if _WRITES.fullmatch(getattr(func, "__name__", "")) else None
        if isinstance(kwargs.get("out", changed), PackedWeight):
            refuse("changing its values")
        return cls._on_unpacked(func, args, kwargs, is_view)

    @classmethod
    def _check_call(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if func in _TAKES_MEMORY:
            refuse("reaching for its memory, or saving it in this way")
        is_switch = func is Tensor.requires_grad_ or func == Tensor.requires_grad.__set__  # type: ignore[attr-defined]
        if is_switch and (*args[1:], *kwargs.values(), True)[0]:
            refuse("training it")

    @classmethod
    def _on_unpacked(cls, func: Any, args: Any, kwargs: dict[str, Any], is_view: bool) -> Any:
        """A write to a view would be lost. Torch refuses one to a tensor from inference mode."""
        with torch.inference_mode() if is_view else nullcontext():
            args, kwargs = compat.tree_map_only(PackedWeight, lambda each: each.dequantize(), (args, kwargs))
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if keep := _KEEPS_PACKED.get(func):
            # Autograd takes some results for views, which are inference tensors only if their base is.
            mode = torch.inference_mode(args[0].is_inference()) if func.is_view else nullcontext()
            with mode, suppress(cuts.CannotStayPacked):
                return keep(*args, **kwargs)
        # In inference mode, ops such as `to` arrive before torch has written them in terms of those above.
        elif (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if any(isinstance(each, PackedWeight) for each in compat.written_arguments(func, args, kwargs)):
            refuse("changing its values")
        raise _NeedsValues(func)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return torch.nn.Parameter(self.clone(), False) if isinstance(self, torch.nn.Parameter) else self.clone()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        refuse("pickling it")

    def __create_write_items__(self, *_: Any) -> NoReturn:
        """Without this, torch.distributed.checkpoint would fail only after it has begun to overwrite files."""
        refuse("saving it in this way")

    def __repr__(self) -> str:  # type: ignore[override]
        code, rows, columns, dtype = self.packing[:4]
        return f"PackedWeight({list(self.shape)} as {code} in blocks of {rows}x{columns}, {dtype}, {self.device})"


class _NeedsValues(ShardingError):
    def __init__(self, op: Any) -> None:
        super().__init__(f"{op} can't read a quantised weight here; give it the weight's dequantize()")
        self.is_view = op.is_view


def refuse(what: str) -> NoReturn:
    raise ShardingError(
        f"this weight is quantised, which rules out {what}; save the model with save_pretrained, and train adapters "
        "on top of it, or else load, merge and train in floats"
    )


def stored_parts(name: str, parameter: Tensor) -> list[tuple[str, Tensor]]:
    """The tensors that take up a parameter's memory, with names for a table."""
    if not isinstance(parameter, PackedWeight):
        return [(name, parameter)]
    labels = parameter.packing.code, "scale", "zero point"
    return [(f"{name} ({label})", part) for label, part in zip(labels, cuts.parts_of(parameter.packed), strict=False)]


def _local(part: Tensor) -> Tensor:
    return local_of(part) if type(part) is ShardedTensor else part


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor


def _is_whole_matrix(weight: Any) -> bool:
    return type(weight) is PackedWeight and weight.packing.form is None and weight.qdata.ndim == 2


def _whole_linear(input: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    packing = weight.packing
    if input.dtype != packing.dtype and not torch.is_autocast_enabled(input.device.type):
        raise RuntimeError(f"linear: input is {input.dtype}, but weight is {packing.dtype}")
    return PackedShard(weight.packed, packing.dtype, packing.is_transposed).linear(input, bias)


def _set_data(weight: Tensor, new: Tensor) -> None:
    """PEFT casts weights in this way."""
    if type(weight) is not type(new) or weight.shape != new.shape:
        refuse("changing its values")
    with compat.without_subclasses():
        Tensor.data.__set__(weight, new)  # type: ignore[attr-defined]
    vars(weight).update({name: vars(new)[name] for name in (*_PARTS, "packing")})


# The ops whose results stay packed. Transformers' loader and writer use those that cut and join.


def _each_part(function: Callable[[Tensor], Tensor]) -> Callable[..., PackedWeight]:
    return lambda weight, **_: weight.like(cuts.mapped(weight.packed, function))


def _converted(weight: PackedWeight, *, dtype: Any = None, device: Any = None, **_: Any) -> PackedWeight:
    dtype, device = dtype or weight.dtype, device or weight.device
    if not dtype.is_floating_point or dtype.itemsize == 1:
        raise cuts.CannotStayPacked
    return weight.like(cuts.mapped(weight.packed, lambda part: part.to(device, copy=True)), dtype=dtype)


def _copy(target: Any, source: Any, non_blocking: bool = False) -> PackedWeight:
    """As when a model loads its own state dict, or its twin's."""
    are_packed = isinstance(target, PackedWeight) and isinstance(source, PackedWeight)
    if not are_packed or _kind(target) != _kind(source):
        raise cuts.CannotStayPacked
    for part, new in zip(cuts.parts_of(target.packed), cuts.parts_of(source.packed), strict=True):
        part.copy_(new)
    return target


def _kind(weight: PackedWeight) -> tuple:
    parts = [(each.shape, each.dtype) for each in cuts.parts_of(weight.packed)]
    return weight.packing._replace(dtype=torch.float32, form=None), parts


def _stored_dim(weight: Any, dim: int) -> int:
    """Of the packed matrix, which must be whole."""
    if not isinstance(weight, PackedWeight) or weight.packing.form:
        raise cuts.CannotStayPacked
    dim, ndim = dim % weight.ndim, weight.ndim
    return 2 * ndim - 3 - dim if weight.packing.is_transposed and dim >= ndim - 2 else dim


def _transposed(weight: PackedWeight, first: int = 0, second: int = 1) -> PackedWeight:
    if {first % weight.ndim, second % weight.ndim} != {weight.ndim - 2, weight.ndim - 1}:
        raise cuts.CannotStayPacked
    return weight.like(weight.packed, is_transposed=not weight.packing.is_transposed)


def _permuted(weight: PackedWeight, dims: Sequence[int]) -> PackedWeight:
    if list(dims) != [*range(weight.ndim - 2), weight.ndim - 1, weight.ndim - 2]:
        raise cuts.CannotStayPacked
    return _transposed(weight, -2, -1)


def _on_stack(name: str, extra_dims: int = 0) -> Callable[..., PackedWeight]:
    """For a method that takes a dim, if that is one before the matrices'."""

    def run(weight: Any, dim: int, *others: Any) -> PackedWeight:
        _stored_dim(weight, 0)
        if (dim := dim % (weight.ndim + extra_dims)) >= weight.ndim + extra_dims - 2:
            raise cuts.CannotStayPacked
        return weight.like(cuts.mapped(weight.packed, lambda part: getattr(part, name)(dim, *others)))

    return run


def _sliced(weight: PackedWeight, dim: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> PackedWeight:
    span = range(weight.shape[dim])[start:stop]
    if step != 1:
        raise cuts.CannotStayPacked
    return weight.like(cuts.narrowed(weight.packed, _stored_dim(weight, dim), span.start, span.stop))


def _split(weight: PackedWeight, sizes: Any, dim: int = 0) -> list[PackedWeight]:
    sizes = [sizes] * cuts.blocks_in(weight.shape[dim], sizes) if isinstance(sizes, int) else sizes
    return [_sliced(weight, dim, sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes))]


def _joined(weights: Sequence[Any], dim: int = 0) -> PackedWeight:
    dims = {_stored_dim(each, dim) for each in weights}
    if len({each.packing[3:] for each in weights}) > 1:
        raise cuts.CannotStayPacked
    return weights[0].like(cuts.joined([each.packed for each in weights], dims.pop()))


_select, _unsqueeze = _on_stack("select"), _on_stack("unsqueeze", 1)
_KEEPS_PACKED: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _each_part(lambda part: part),
    aten.alias.default: _each_part(lambda part: part),
    aten.clone.default: _each_part(lambda part: part.clone()),
    aten._to_copy.default: _converted,
    aten.copy_.default: _copy,
    aten.t.default: _transposed,
    aten.transpose.int: _transposed,
    aten.permute.default: _permuted,
    aten.select.int: _select,
    aten.squeeze.dim: _on_stack("squeeze"),
    aten.unsqueeze.default: _unsqueeze,
    aten.unbind.int: lambda weight, dim=0: [_select(weight, dim, index) for index in range(weight.shape[dim])],
    aten.slice.Tensor: _sliced,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.cat.default: _joined,
    aten.stack.default: lambda weights, dim=0: _joined([_unsqueeze(each, dim) for each in weights], dim),
}
