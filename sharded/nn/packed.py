"""A quantised weight, which stays packed: values, and a scale and perhaps a zero point for each block of them."""

from __future__ import annotations

import re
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
from sharded.nn.packed_views import KEEPS_PACKED
from sharded.tensor.form import Form, contiguous_form
from sharded.tensor.sharded_tensor import ShardedTensor, local_as, wrap
from sharded.tensor.state import as_snapshot, local_of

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
    tables: Any = None  # what its format needs to write this very matrix again, and no piece or join of it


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
        weight.packing = packing._replace(
            code=packed.code, block_rows=packed.block_rows, block_columns=packed.block_columns
        )
        return weight

    @classmethod
    def of(cls, packed: Packed, dtype: torch.dtype, **others: Any) -> Any:
        return cls(packed, Packing(packed.code, packed.block_rows, packed.block_columns, dtype, **others))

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

    def form_of_floats(self) -> Form | None:
        """That of `dequantize()`, if it is split."""
        form = self.packing.form
        return form and contiguous_form(form.group, self.layout_of_matrix(form.layout))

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
        _refuse_writes(func, args, kwargs)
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
        args, kwargs = compat.tree_map_only(PackedWeight, lambda each: each.dequantize(), (args, kwargs))
        result = func(*args, **kwargs)
        return compat.tree_map_only(Tensor, _read_only, result) if is_view else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if keep := KEEPS_PACKED.get(func):
            # Autograd takes some results for views, which are inference tensors only if their base is.
            mode = torch.inference_mode(args[0].is_inference()) if func.is_view else nullcontext()
            with mode, suppress(cuts.CannotStayPacked):
                return keep(*args, **kwargs)
        # In inference mode, ops such as `to` arrive before torch has written them in terms of those above.
        elif (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if any(
            isinstance(each, PackedWeight) for each in compat.tree_leaves(compat.written_arguments(func, args, kwargs))
        ):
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


class UnpackedView(Tensor):
    """A view of a weight that had to be unpacked for it. It refuses writes, which would never reach the weight."""

    goes_before_sharded_tensors = True

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _refuse_writes(func, args, kwargs or {})
        views = [each for each in compat.tree_leaves((args, kwargs)) if isinstance(each, cls)]
        with compat.without_subclasses():
            args, kwargs = compat.tree_map_only(cls, lambda each: each.as_subclass(Tensor), (args, kwargs or {}))
        result = func(*args, **kwargs)

        def guarded(tensor: Tensor) -> Tensor:
            with compat.without_subclasses():
                is_view = type(tensor) is Tensor and any(compat.is_alias(tensor, each) for each in views)
            return _read_only(tensor) if is_view else tensor

        return compat.tree_map_only(Tensor, guarded, result)


def _read_only(view: Tensor) -> Tensor:
    if isinstance(view, ShardedTensor):
        return as_snapshot(view, [], "it is a view of a weight that is quantised", is_view=True)
    return view.as_subclass(UnpackedView)


def _refuse_writes(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    writes_first = kwargs.get("inplace") or _WRITES.fullmatch(getattr(func, "__name__", ""))
    written = kwargs.get("out", (args or [kwargs.get("tensor")])[0] if writes_first else None)
    if any(isinstance(each, PackedWeight | UnpackedView) for each in compat.tree_leaves(written)):
        refuse("changing its values")


class _NeedsValues(ShardingError):
    def __init__(self, op: Any) -> None:
        super().__init__(f"{op} can't read a quantised weight here; give it the weight's dequantize()")
        self.is_view = op.is_view


def refuse(what: str) -> NoReturn:
    raise ShardingError(
        f"this weight is quantised, which rules out {what}; train adapters on top of it and save with save_pretrained, "
        "or load the model in floats, as with dequantize=True in its quantization_config"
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
