"""Collectives through shared memory, for CPU ranks on one host. They run in csrc/collectives.cpp."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.comm.backend import Backend
from sharded.comm.segment import Segment
from sharded.comm.slots import resized
from sharded.errors import CollectiveError
from sharded.kernels import native
from sharded.kernels.native import DTYPE_CODES, address, dense
from sharded.kernels.norm import Norm
from sharded.layout import Span

# The numbering of Collective in csrc/collectives.cpp.
_COLLECTIVES = dict(enumerate(["all_reduce", "reduce_scatter", "all_gather"]))
# Above this, reading every rank's whole tensor costs more than a second step does.
_ONE_STEP_BYTES = 64 * 1024


@lru_cache(maxsize=1024)
def _partition(shape: Sequence[int], dim: int, spans: Sequence[Span], itemsize: int, row_dims: int = 0) -> tuple:
    """As `to_partition` in csrc/cpu_module.cpp reads it. An item is an element, or a row of the last `row_dims`."""
    items, row = shape[: len(shape) - row_dims] or (1,), shape[len(shape) - row_dims :]
    return math.prod(items[:dim]), items[dim], math.prod(items[dim + 1 :]), itemsize * math.prod(row), spans


def _describe(collective: int, dtype: int, size: int) -> str:
    of_dtype = f" of {native.DTYPES[dtype]}" if 0 <= dtype < len(native.DTYPES) else ""
    return f"{_COLLECTIVES.get(collective, 'an unknown collective')} on {size} bytes{of_dtype}"


class SharedMemory:
    """Takes contiguous CPU tensors. Sums run in rank order, so all ranks get the same bits."""

    def __init__(self, backend: Backend, segment: Segment) -> None:
        self.rank, self.size = backend.rank, backend.size
        self._backend, self._segment = backend, segment
        self._lock = threading.Lock()
        self._failure = ""
        self._gone: int | None = None

    def name(self, device: torch.device) -> str:
        return "shm"

    def _still_waiting(self, peer: int, seconds: float) -> None:
        # A peer may publish and exit between our two looks, so it counts as dead only at the next call.
        if self._gone == peer:
            raise CollectiveError(f"rank {peer} has exited or left the group, while rank {self.rank} waits for it")
        if not self._segment.is_attached(peer):
            self._gone = peer
        timeout = compat.cpu_timeout_seconds(self._backend.process_group)
        if seconds > timeout:
            raise CollectiveError(f"rank {peer} did not arrive within the group's timeout of {timeout:g} s")

    def _run(self, collective: Callable[..., Any], *args: Any) -> None:
        with self._lock:
            if self._failure:
                raise CollectiveError(
                    f"this group is unusable after an earlier failure ({self._failure}); make a new one"
                )
            try:
                disagreement = collective((self._segment.address, self.rank, self.size, self._still_waiting), *args)
            except BaseException as error:
                self._failure = repr(error)  # the ranks are out of step from here on
                raise
        if disagreement:
            peer, mine, theirs = disagreement
            other = "the same with another shape or split" if mine == theirs else _describe(*theirs)
            raise CollectiveError(f"ranks disagree: rank {self.rank} runs {_describe(*mine)}, and rank {peer} {other}")

    def _empty_piece(self, whole: Tensor, dim: int, spans: Sequence[Span]) -> Tensor:
        if not spans:
            return torch.empty_like(whole)
        start, stop = spans[self.rank]
        return whole.new_empty(resized(whole.shape, dim, stop - start))

    def all_reduce(self, tensor: Tensor) -> Tensor:
        count = tensor.numel()
        if self.size > 2 and tensor.nbytes > _ONE_STEP_BYTES:
            spans = tuple((count * rank // self.size, count * (rank + 1) // self.size) for rank in range(self.size))
            return self.all_gather(self.reduce_scatter(tensor.view(-1), 0, spans), 0, spans).view(tensor.shape)
        total = torch.empty_like(tensor)
        partition = (1, count, 1, tensor.itemsize, ())
        self._run(native.cpu.reduce, partition, DTYPE_CODES[tensor.dtype], tensor.data_ptr(), total.data_ptr())
        return total

    def reduce_scatter(self, tensor: Tensor, dim: int, spans: Sequence[Span]) -> Tensor:
        piece = self._empty_piece(tensor, dim, spans)
        partition = _partition(tensor.shape, dim, spans, tensor.itemsize)
        self._run(native.cpu.reduce, partition, DTYPE_CODES[tensor.dtype], tensor.data_ptr(), piece.data_ptr())
        return piece

    def all_gather(self, piece: Tensor, dim: int, spans: Sequence[Span]) -> Tensor:
        whole = piece.new_empty(resized(piece.shape, dim, max(stop for _, stop in spans)))
        partition = _partition(whole.shape, dim, spans, piece.itemsize)
        self._run(native.cpu.all_gather, partition, piece.data_ptr(), whole.data_ptr())
        return whole

    def can_fuse(self, partial: Tensor, residual: Tensor | None, norm: Norm) -> bool:
        row_fits = math.prod(norm.shape) * partial.itemsize * self.size <= native.cpu.BOX_BYTES
        return row_fits and norm.is_native(partial, residual)

    def reduce_add_norm(
        self, partial: Tensor, dim: int, spans: Sequence[Span], residual: Tensor | None, norm: Norm, gather: bool
    ) -> tuple[Tensor, Tensor]:
        partial, residual = dense(partial), None if residual is None else dense(residual)
        total = self._empty_piece(partial, dim, spans)
        normed = torch.empty_like(partial if gather else total)
        arguments, _alive = norm.for_native()
        self._run(
            native.cpu.reduce,
            _partition(partial.shape, dim, spans, partial.itemsize, len(norm.shape)),
            DTYPE_CODES[partial.dtype],
            partial.data_ptr(),
            total.data_ptr(),
            arguments,
            address(residual),
            normed.data_ptr(),
            gather,
            torch.get_num_threads(),
        )
        return normed, total
