"""A tensor whose elements lie elsewhere, and are fetched one box at a time.

Transformers renames, stacks, cuts and casts weights as it loads and saves them. Given these tensors, it does all of
that without touching an element, and we then fetch just the boxes that we need of its results.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sharded import compat

aten = torch.ops.aten
Box = tuple[slice, ...]
Reader = Callable[[Box], Tensor]  # gives a box's elements on the CPU, which the caller must not change

_PIECE_ELEMENTS = 2**20  # bounds the temporaries of a cast or a dequantisation, and the pages of a file that are mapped
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}


@dataclass(eq=False)
class _Storage:
    """The contiguous elements that a lazy tensor and its views share. A write makes them real."""

    shape: torch.Size
    itemsize: int
    read: Reader
    values: Tensor | None = None

    # Transformers and safetensors find tied weights by these two.
    def data_ptr(self) -> int:
        return id(self)

    def nbytes(self) -> int:
        return self.shape.numel() * self.itemsize


class LazyTensor(Tensor):
    """Acts as a CPU tensor. A box of a view, a join or a pointwise result reads only the box that it comes from."""

    _shared: _Storage

    @staticmethod
    def __new__(cls, like: Tensor, storage: _Storage) -> LazyTensor:
        geometry = {"strides": like.stride(), "storage_offset": like.storage_offset()}
        tensor = compat.make_wrapper(cls, like.shape, dtype=like.dtype, device="cpu", **geometry)
        tensor._shared = storage
        return tensor

    @property
    def is_real(self) -> bool:
        return self._shared.values is not None

    def pieces(self, box: Box | None = None) -> Iterator[tuple[Box, Tensor]]:
        """Small boxes that make up `box`, in row-major order, each with its elements."""
        read = self._reader()
        for piece in _cut(whole_box(self.shape) if box is None else box):
            yield piece, read(piece)

    def box(self, box: Box) -> Tensor:
        """Its elements, which the caller must not change."""
        return self._reader()(box)

    @torch.no_grad()
    def read_into(self, out: Tensor, start: Sequence[int]) -> Tensor:
        """Fills `out` with the box of its shape that begins at `start`."""
        box = tuple(slice(first, first + size) for first, size in zip(start, out.shape, strict=True))
        for piece, values in self.pieces(box):
            out[tuple(_shifted(span, -first) for span, first in zip(piece, start, strict=True))] = values
        return out

    def read(self) -> Tensor:
        return self.read_into(torch.empty(self.shape, dtype=self.dtype, device="cpu"), [0] * self.ndim)

    def _reader(self) -> Reader:
        """Later writes don't change what it reads, unless the tensor is real already."""
        storage = self._shared
        read = storage.read if storage.values is None else storage.values.__getitem__
        return functools.partial(_read_view, read, storage.shape, self.stride(), int(self.storage_offset()))

    def _make_real(self) -> Tensor:
        storage = self._shared
        if storage.values is None:
            storage.values = lazy(storage.shape, self.dtype, storage.read).read()
        return storage.values.as_strided(self.shape, self.stride(), self.storage_offset())

    def untyped_storage(self) -> Any:
        return self._shared

    def data_ptr(self) -> int:
        return self._make_real().data_ptr()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        source = value if isinstance(value, LazyTensor) else lazy_view(value)
        Tensor.data.__set__(self, source)  # type: ignore[attr-defined]
        self._shared = source._shared
        if source is not value:
            self._make_real()

    def __deepcopy__(self, memo: dict) -> Tensor:
        clone = self.detach().clone()
        return torch.nn.Parameter(clone, self.requires_grad) if isinstance(self, torch.nn.Parameter) else clone

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _run(op, args, kwargs or {})


def lazy(shape: Sequence[int], dtype: torch.dtype, read: Reader) -> LazyTensor:
    like = torch.empty(shape, dtype=dtype, device="meta")
    return LazyTensor(like, _Storage(like.shape, like.itemsize, read))


def lazy_view(tensor: Tensor) -> LazyTensor:
    """Reads from a real tensor, on any device."""
    values = tensor.detach()
    return lazy(values.shape, values.dtype, lambda box: values[box].cpu())


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, length) for length in shape)


def box_shape(box: Box) -> list[int]:
    return [span.stop - span.start for span in box]


def _shifted(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def _cut(box: Box) -> Iterator[Box]:
    sizes = box_shape(box)
    if math.prod(sizes) > _PIECE_ELEMENTS:
        dim = next(dim for dim, size in enumerate(sizes) if size > 1)
        step = max(1, _PIECE_ELEMENTS // math.prod(sizes[dim + 1 :]))
        for start in range(box[dim].start, box[dim].stop, step):
            yield from _cut((*box[:dim], slice(start, min(start + step, box[dim].stop)), *box[dim + 1 :]))
    elif all(sizes):
        yield box


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def call(convert: Callable[[Any], Any], kind: type = LazyTensor) -> Any:
        new_args, new_kwargs = compat.tree_map_only(kind, convert, (args, kwargs))
        return op(*new_args, **new_kwargs)

    if decomposition := compat.decomposition(op):  # such as `reshape`, which may or may not be a view
        return decomposition(*args, **kwargs)
    schema = compat.op_schema(op)
    if torch.Tag.inplace_view in op.tags:
        raise NotImplementedError(f"{op} can't change the shape of a weight while it is loaded or saved")
    if schema.is_mutable:
        return call(LazyTensor._make_real)
    if op.is_view or op is aten._unsafe_view.default:
        views = call(_meta)
        if all(view.dtype == args[0].dtype for view in compat.tree_leaves(views)):
            return compat.tree_map_only(Tensor, lambda view: LazyTensor(view, args[0]._shared), views)

    operands = [each for each in compat.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    if (
        [str(each.type) for each in schema.returns] != ["Tensor"]
        or _NEEDS_VALUES.intersection(op.tags)
        or any(isinstance(each, LazyTensor) and each.is_real for each in operands)
        or (kwargs.get("device") or torch.device("cpu")).type != "cpu"
    ):
        return call(LazyTensor.read)
    if op is aten.stack.default:
        dim = args[1] if len(args) > 1 else 0
        return torch.cat([each.unsqueeze(dim) for each in args[0]], dim)

    meta_args, meta_kwargs = compat.tree_map_only(Tensor, _meta, (args, kwargs))
    result = op(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    args, kwargs = compat.tree_map_only(Tensor, _Operand.of, (args, kwargs))
    if op is aten.cat.default:
        dim = args[1] % result.ndim if len(args) > 1 else 0
        return lazy(result.shape, result.dtype, functools.partial(_read_joined, args[0], dim, result.dtype))
    if torch.Tag.pointwise in op.tags or op is aten._to_copy.default:
        return lazy(result.shape, result.dtype, lambda box: call(lambda each: each.broadcast(box), _Operand))
    whole = functools.cache(lambda: call(_Operand.whole, _Operand))
    return lazy(result.shape, result.dtype, lambda box: whole()[box])


def _meta(tensor: Tensor) -> Tensor:
    length = tensor.untyped_storage().nbytes() // tensor.itemsize
    elements = torch.empty(length, dtype=tensor.dtype, device="meta")
    return elements.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@dataclass
class _Operand:
    """A tensor as it was when an op took it."""

    shape: torch.Size
    dtype: torch.dtype
    read: Reader

    @staticmethod
    def of(tensor: Tensor) -> _Operand:
        source = tensor if isinstance(tensor, LazyTensor) else lazy_view(tensor.clone())
        return _Operand(source.shape, source.dtype, source._reader())

    def whole(self) -> Tensor:
        return lazy(self.shape, self.dtype, self.read).read()

    def broadcast(self, box: Box) -> Tensor:
        """What this operand gives to that box of a pointwise result."""
        spans = zip(box[len(box) - len(self.shape) :], self.shape, strict=True)
        return self.read(tuple(slice(0, 1) if length == 1 else span for span, length in spans))


def _read_joined(parts: list[_Operand], dim: int, dtype: torch.dtype, box: Box) -> Tensor:
    out, wanted, offset = None, box[dim], 0
    for part in parts:
        length = part.shape[dim] if part.shape.numel() else 0
        start, stop = max(wanted.start, offset), min(wanted.stop, offset + length)
        if start < stop:
            values = part.read((*box[:dim], slice(start - offset, stop - offset), *box[dim + 1 :]))
            if slice(start, stop) == wanted:
                return values.to(dtype)
            out = torch.empty(box_shape(box), dtype=dtype, device="cpu") if out is None else out
            out.narrow(dim, start - wanted.start, stop - start).copy_(values)
        offset += length
    assert out is not None  # no box is empty
    return out


def _read_view(read: Reader, shape: Sequence[int], strides: Sequence[int], offset: int, box: Box) -> Tensor:
    """A box of a strided view of a contiguous tensor, which has `shape`. It reads the smallest box that covers it."""
    sizes = box_shape(box)
    first = _index_of(offset + sum(span.start * stride for span, stride in zip(box, strides, strict=True)), shape)
    steps = [_index_of(stride, shape) for stride in strides]
    cover, carry = list(whole_box(shape)), 0
    for dim in reversed(range(len(shape))):
        last = first[dim] + carry + sum((size - 1) * step[dim] for size, step in zip(sizes, steps, strict=True))
        carry = last // shape[dim]
        if not carry:  # else the view runs on into the next row, and needs all of this dim
            cover[dim] = slice(first[dim], last + 1)
    buffer = read(tuple(cover)).contiguous()

    def position(index: Sequence[int]) -> int:
        return sum(each * math.prod(buffer.shape[dim + 1 :]) for dim, each in enumerate(index))

    start = position(first) - position([span.start for span in cover])
    return buffer.as_strided(sizes, [position(step) for step in steps], buffer.storage_offset() + start)


def _index_of(position: int, shape: Sequence[int]) -> list[int]:
    return [position // math.prod(shape[dim + 1 :]) % length for dim, length in enumerate(shape)]
