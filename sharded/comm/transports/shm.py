"""Collectives through shared memory, for CPU ranks on one host. They run in csrc/collectives.cpp."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sharded import compat
from sharded.comm.intent import Intent, Mismatch, TensorIntent, partition
from sharded.comm.messages import agree_on_sizes
from sharded.comm.peers import named
from sharded.comm.transports.c10d import C10dTransport
from sharded.comm.transports.protocol import Transport
from sharded.comm.transports.shared_file import SharedFile
from sharded.errors import CollectiveError
from sharded.kernels import native
from sharded.kernels.native import CPU, checked_address, dense
from sharded.kernels.norm import Norm
from sharded.kernels.prepared import Call, fits_norm

# Above this, reading every rank's whole tensor costs more than a second step does.
_ONE_STEP_BYTES = 64 * 1024


class _Watchdog:
    """Called while this rank sleeps. Raises to end the wait."""

    def __init__(self, c10d: C10dTransport, shared_file: SharedFile) -> None:
        self._c10d, self._shared_file = c10d, shared_file
        self._gone: set[int] = set()
        self.reason_to_stop = ""  # another thread may set it

    def __call__(self, late: list[int], seconds: float) -> None:
        if late and self.reason_to_stop:
            raise CollectiveError(self.reason_to_stop)
        # A peer may publish and exit between our two looks, so it counts as dead only at the next call.
        if gone := sorted(self._gone.intersection(late)):
            raise CollectiveError(f"{named(gone, self._c10d.global_ranks)} exited or left the group")
        self._gone.update(peer for peer in late if not self._shared_file.is_attached(peer))
        timeout = self._c10d.patience or compat.cpu_timeout_seconds(self._c10d.process_group)
        if late and seconds > timeout:
            who = named(late, self._c10d.global_ranks)
            raise CollectiveError(f"{who} did not arrive within the group's timeout of {timeout:g} s")


def _whole_address(intent: TensorIntent, whole: Tensor) -> int:
    return checked_address(whole, intent.count, intent.dtype, CPU)


def _buffers(pieces: Sequence[Tensor | None], dtype: torch.dtype) -> list[tuple[int, int]]:
    return [
        (0, 0) if each is None else (checked_address(each, each.numel(), dtype, CPU), each.nbytes) for each in pieces
    ]


class SharedMemoryTransport(Transport):
    """Takes contiguous CPU tensors. Sums run in rank order, so all ranks get the same bits."""

    checks_sizes = meets_quickly = True

    def __init__(self, c10d: C10dTransport, shared_file: SharedFile) -> None:
        self.rank, self.size, self.global_ranks = c10d.rank, c10d.size, c10d.global_ranks
        self._c10d, self.shared_file, self.watchdog = c10d, shared_file, _Watchdog(c10d, shared_file)
        self._endpoint = shared_file.address, self.rank, self.size, self.watchdog
        self.longest_fused_row = native.cpu.BOX_BYTES // self.size
        self._one_each = tuple((rank, rank + 1) for rank in range(self.size))
        self._nothing = partition(1, 0, 1, 1, [(0, 0)] * self.size)

    def name(self, device: torch.device) -> str:
        return "shm"

    def leave(self) -> None:
        self.shared_file.detach()

    def _run(self, collective: Callable[..., Any], intent: Intent, *args: Any) -> bool:
        """False means that the collective has declined its operands, and has not begun."""
        try:
            disagrees = collective(self._endpoint, intent.digest ^ self._c10d.rider, *args)
        except BaseException:
            self._c10d.interrupted = True
            raise
        if disagrees:
            raise Mismatch
        return disagrees is None

    def _piece_address(self, intent: TensorIntent, piece: Tensor) -> int:
        """Of this rank's part of the intent's tensor."""
        count = intent.piece_counts[self.rank] if intent.spans else intent.count
        return checked_address(piece, count, intent.dtype, CPU)

    def _takes_one_step(self, tensor: Tensor) -> bool:
        return self.size == 2 or tensor.nbytes <= _ONE_STEP_BYTES

    def all_reduce(self, intent: TensorIntent, tensor: Tensor) -> Tensor:
        total, dtype = torch.empty_like(tensor), intent.dtype_code
        total_address = _whole_address(intent, total)
        if self._takes_one_step(tensor):
            self._run(native.cpu.reduce, intent, intent.partition, dtype, tensor.data_ptr(), total_address)
            return total
        count = tensor.numel()
        spans = tuple((count * rank // self.size, count * (rank + 1) // self.size) for rank in range(self.size))
        parts = partition(1, count, 1, tensor.itemsize, spans)
        start, stop = spans[self.rank]
        piece = tensor.new_empty(stop - start)
        piece_address = checked_address(piece, stop - start, intent.dtype, CPU)
        self._run(native.cpu.reduce, intent, parts, dtype, tensor.data_ptr(), piece_address)
        self._run(native.cpu.all_gather, intent, parts, piece_address, total_address)
        return total

    def reduce_scatter(self, intent: TensorIntent, tensor: Tensor) -> Tensor:
        piece, dtype = tensor.new_empty(intent.piece_shapes[self.rank]), intent.dtype_code
        self._run(
            native.cpu.reduce, intent, intent.partition, dtype, tensor.data_ptr(), self._piece_address(intent, piece)
        )
        return piece

    def all_gather(self, intent: TensorIntent, piece: Tensor) -> Tensor:
        whole = piece.new_empty(intent.shape)
        self._run(native.cpu.all_gather, intent, intent.partition, piece.data_ptr(), _whole_address(intent, whole))
        return whole

    def gather_bytes(self, intent: Intent, data: bytes) -> bytearray:
        piece, whole = bytearray(data), bytearray(len(data) * self.size)
        addresses = [ctypes.addressof(ctypes.c_char.from_buffer(each)) for each in (piece, whole)]
        self._run(native.cpu.all_gather, intent, partition(1, self.size, len(data), 1, self._one_each), *addresses)
        return whole

    def meet(self, intent: Intent) -> None:
        self._run(native.cpu.all_gather, intent, self._nothing, 0, 0)

    def all_to_all(
        self, intent: Intent, outgoing: Sequence[Tensor | None], incoming: Sequence[Sequence[int] | None], like: Tensor
    ) -> list[Tensor | None]:
        sent = [None if piece is None else dense(piece.to(like.device, like.dtype)) for piece in outgoing]
        received = [None if shape is None else like.new_empty(shape) for shape in incoming]
        longest = agree_on_sizes(self, intent, outgoing, incoming, like)
        self._run(native.cpu.all_to_all, intent, _buffers(sent, like.dtype), _buffers(received, like.dtype), longest)
        return received

    def broadcast(self, intent: Intent, tensor: Tensor, source: int) -> Tensor:
        """An all-gather in which one rank has all the data."""
        tensor = dense(tensor)
        copy, spans = torch.empty_like(tensor), tuple((0, int(rank == source)) for rank in range(self.size))
        parts = partition(1, 1, tensor.nbytes, 1, spans)
        copy_address = checked_address(copy, tensor.numel(), tensor.dtype, CPU)
        self._run(native.cpu.all_gather, intent, parts, tensor.data_ptr(), copy_address)
        return copy

    def reduce_add_norm(
        self, intent: TensorIntent, partial: Tensor, residual: Tensor | None, norm: Norm, gather: bool
    ) -> tuple[Tensor, Tensor]:
        total = partial.new_empty(intent.piece_shapes[self.rank] if intent.spans else intent.shape)
        normed = partial.new_empty(intent.shape) if gather else torch.empty_like(total)
        operands = partial, residual, norm.weight, norm.bias
        others = total, normed, norm.centered, norm.eps, norm.weight_offset, gather, torch.get_num_threads()
        if not self._run(native.cpu.reduce_norm, intent, intent.partition, *operands, *others):
            copies = [None if each is None else dense(each) for each in operands]
            if not self._run(native.cpu.reduce_norm, intent, intent.partition, *copies, *others):
                raise RuntimeError(f"{intent.text}: a kernel needs plain tensors of these sizes and of one dtype")
        return normed, total

    def prepare_all_reduce(self, intent: TensorIntent, tensor: Tensor, total: Tensor) -> Call | None:
        """`all_reduce` into `total`, as in kernels/prepared.py. A peer may run either form."""
        if intent.spans or intent.dtype_code is None or not tensor.dtype is total.dtype is intent.dtype:
            return None
        arguments = intent.digest, intent.partition, intent.dtype_code, tensor, total
        call = native.cpu.prepare_all_reduce(self._endpoint, *arguments)
        return call if call and self._takes_one_step(tensor) else None

    def prepare_reduce_add_norm(
        self,
        intent: TensorIntent,
        partial: Tensor,
        residual: Tensor | None,
        norm: Norm,
        gather: bool,
        normed: Tensor,
        total: Tensor,
    ) -> Call | None:
        """`reduce_add_norm` into `normed` and `total`, as in kernels/prepared.py. A peer may run either form."""
        row_bytes = math.prod(norm.shape) * partial.itemsize
        if partial.dtype is not intent.dtype or row_bytes != intent.item_bytes or row_bytes > self.longest_fused_row:
            return None
        if len(intent.spans) not in (0, self.size) or not fits_norm(partial, norm):
            return None
        operands = partial, residual, norm.weight, norm.bias, total, normed
        others = norm.centered, norm.eps, norm.weight_offset, gather, torch.get_num_threads()
        call = native.cpu.prepare_reduce_norm(self._endpoint, intent.digest, intent.partition, *operands, *others)
        return call or None

    def run_prepared(self, calls: tuple[Call, ...]) -> None:
        """Runs local calls and this transport's collectives in turn. Their digests carry no rider."""
        try:
            disagrees = native.cpu.run(calls, self._endpoint)
        except BaseException:
            self._c10d.interrupted = True
            raise
        if disagrees:
            raise Mismatch
