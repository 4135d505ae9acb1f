"""A packed weight whose parts are lazy tensors, as transformers' loader and writer get it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sharded.kernels.packed import per_byte, unpacked
from sharded.models.files.lazy import Box, LazyTensor, box_shape, lazy
from sharded.nn import packed_cuts as cuts
from sharded.nn.packed import PackedWeight


class UnreadWeight(PackedWeight):
    def dequantize(self) -> Tensor:
        """It stays lazy."""
        packed, dtype = self.packed, self.dtype
        self.packing.origin.format.has_unpacked = True

        def read(box: Box) -> Tensor:
            piece, step = packed, per_byte(packed.code)
            cover = (*box[:-1], slice(box[-1].start // step * step, cuts.blocks_in(box[-1].stop, step) * step))
            for dim, span in enumerate(cover):
                piece = cuts.narrowed(piece, dim, span.start, span.stop)
            values = unpacked(cuts.mapped(piece, read_now), dtype)
            return values.narrow(-1, box[-1].start - cover[-1].start, box_shape(box)[-1])

        whole = lazy(packed.shape, dtype, read)
        return whole.mT if self.packing.is_transposed else whole

    def untyped_storage(self) -> Any:
        """Transformers finds tied weights by this."""
        return self.qdata.untyped_storage()

    @classmethod
    def _check_call(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """The loader makes every float weight trainable."""
        if func is Tensor.data_ptr:
            super()._check_call(func, args, kwargs)

    @classmethod
    def _on_unpacked(cls, func: Any, args: Any, kwargs: dict[str, Any], is_view: bool) -> Any:
        return super()._on_unpacked(func, args, kwargs, False)


def read_now(tensor: Tensor) -> Tensor:
    return tensor.read() if isinstance(tensor, LazyTensor) else tensor


def each_element(tensor: Any, function: Callable[[Tensor], Tensor], dtype: torch.dtype) -> LazyTensor:
    """For a function that works element by element."""
    return lazy(tensor.shape, dtype, lambda box: function(tensor.box(box)))


def reinterpreted(tensor: Any, dtype: torch.dtype) -> Tensor:
    """As `tensor.view(dtype)`."""
    if tensor.dtype is dtype:
        return tensor
    if not tensor.ndim:
        return reinterpreted(tensor[None], dtype)
    old, new = tensor.itemsize, dtype.itemsize

    def read(box: Box) -> Tensor:
        start, stop = box[-1].start * new, box[-1].stop * new  # in bytes
        cover = tensor.box((*box[:-1], slice(start // old, cuts.blocks_in(stop, old))))
        as_bytes = cover.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
        return as_bytes.view(*cover.shape[:-1], -1).narrow(-1, start % old, stop - start).view(dtype)

    return lazy((*tensor.shape[:-1], tensor.shape[-1] * old // new), dtype, read)
