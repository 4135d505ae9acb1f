"""Collectives over torch.distributed, kept within what both Gloo and NCCL accept.

Buffers are contiguous, all-gathers have equal counts, and data that is only moved travels as bytes.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sharded import compat
from sharded.errors import CollectiveError
from sharded.kernels.native import as_bytes, dense
from sharded.layout import Span, box_shape


def resized(shape: Sequence[int], dim: int, length: int) -> tuple[int, ...]:
    sizes = list(shape)
    sizes[dim] = length
    return tuple(sizes)


def _widened(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype


class Backend:
    def __init__(self, process_group: dist.ProcessGroup) -> None:
        # Weak, so that destroying the group frees its threads and sockets even while tensors live.
        self._process_group = weakref.ref(process_group)
        self.rank, self.size = dist.get_rank(process_group), dist.get_world_size(process_group)
        self.names = dict(entry.split(":") for entry in dist.get_backend_config(process_group).split(","))

    @property
    def process_group(self) -> dist.ProcessGroup:
        process_group = self._process_group()
        if process_group is None:
            raise CollectiveError("the process group of this tensor has been destroyed")
        return process_group

    def wire(self, device: torch.device) -> torch.device:
        """Where data from `device` must lie to travel."""
        if device.type in self.names:
            return device
        return torch.device("cpu") if "cpu" in self.names else torch.device("cuda", torch.cuda.current_device())

    def name(self, device: torch.device) -> str:
        return self.names[self.wire(device).type]

    def _run(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        process_group = self.process_group
        try:
            collective(*args, group=process_group, **kwargs)
        except RuntimeError as error:
            raise CollectiveError(f"{collective.__name__} failed on rank {self.rank}: {error}") from error

    def all_reduce(self, tensor: Tensor) -> Tensor:
        total = tensor.to(self.wire(tensor.device), _widened(tensor), copy=True)
        self._run(dist.all_reduce, total)
        return total.to(tensor.device, tensor.dtype)

    def reduce_scatter(self, tensor: Tensor, dim: int, spans: Sequence[Span]) -> Tensor:
        # Gloo's own reduce-scatter is a whole all-reduce, and sums half precision in half precision.
        pieces = [tensor.narrow(dim, start, stop - start) for start, stop in spans]
        mine = pieces[self.rank]
        others = [rank != self.rank for rank in range(self.size)]
        received = self.all_to_all(
            [piece if other else None for piece, other in zip(pieces, others, strict=True)],
            [mine.shape if other else None for other in others],
            tensor,
        )
        first, *rest = (mine if piece is None else piece for piece in received)
        total = first.to(_widened(tensor), memory_format=torch.contiguous_format, copy=True)
        for piece in rest:
            total += piece
        return total.to(tensor.dtype)

    def all_gather(self, piece: Tensor, dim: int, spans: Sequence[Span]) -> Tensor:
        lengths = box_shape(tuple(spans))
        padded_shape = resized(piece.shape, dim, max(lengths))
        padded = piece.to(self.wire(piece.device))
        if piece.shape != padded_shape:
            padded = padded.new_empty(padded_shape)
            padded.narrow(dim, 0, piece.shape[dim]).copy_(piece)
        slots = padded.new_empty((self.size, *padded_shape))
        if slots.numel():
            self._run(compat.all_gather_single, as_bytes(slots), as_bytes(padded))
        order = sorted(range(self.size), key=spans.__getitem__)
        whole = torch.cat([slots[rank].narrow(dim, 0, lengths[rank]) for rank in order], dim)
        return whole.contiguous().to(piece.device)

    def all_to_all(
        self, outgoing: Sequence[Tensor | None], incoming: Sequence[Sequence[int] | None], like: Tensor
    ) -> list[Tensor | None]:
        """Sends `outgoing[r]` to rank r, and returns a tensor of shape `incoming[r]` from it."""
        send_counts = [0 if piece is None else piece.numel() for piece in outgoing]
        receive_counts = [0 if shape is None else math.prod(shape) for shape in incoming]
        send = like.new_empty(sum(send_counts), device=self.wire(like.device))
        receive = send.new_empty(sum(receive_counts))
        for piece, slot in zip(outgoing, send.split(send_counts), strict=True):
            if piece is not None:
                slot.view(piece.shape).copy_(piece)
        self._run(
            dist.all_to_all_single,
            as_bytes(receive),
            as_bytes(send),
            [count * like.itemsize for count in receive_counts],
            [count * like.itemsize for count in send_counts],
        )
        slots = receive.to(like.device).split(receive_counts)
        return [None if shape is None else slot.view(tuple(shape)) for shape, slot in zip(incoming, slots, strict=True)]

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        copy = dense(tensor).to(self.wire(tensor.device), copy=True)
        self._run(dist.broadcast, as_bytes(copy), group_src=source)
        return copy.to(tensor.device)
