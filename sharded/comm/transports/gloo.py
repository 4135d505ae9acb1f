"""Collectives of CPU tensors over Gloo, which aborts the process if a message is longer than its receiver expects.

So every collective starts with the same exchange, in which each rank sends each other its intent. Data that fits goes
along with that, and more data goes through Gloo's own collective afterwards.
"""

import math
import struct
import sys
from collections.abc import Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from sharded.comm.intent import Intent, Mismatch, TensorIntent
from sharded.comm.messages import agree_on_sizes
from sharded.comm.transports.c10d import C10dTransport, sum_in_order
from sharded.comm.transports.protocol import Transport
from sharded.kernels.native import as_bytes

# The intent's digest, the sender's term of a checksum of all sizes, and whether its data follows.
_HEADER = struct.Struct("<QQ?15x")
_ALIGNMENT = 16
# Gloo's TCP transport takes a message that is shorter than expected. The one of other systems doesn't.
_MOST_FOR_A_PEER, _MOST_IN_ALL = (1 << 20, 16 << 20) if sys.platform == "linux" else (0, 0)
# Gloo's all-reduce takes several rounds. Up to this many further bytes, it is quicker to send all terms in one.
_ONE_ROUND_BYTES = 128 * 1024


def _view(box: Tensor, start: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return box[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


class GlooTransport(Transport):
    checks_sizes = True

    def __init__(self, c10d: C10dTransport) -> None:
        self.rank, self.size, self.global_ranks, self._c10d = c10d.rank, c10d.size, c10d.global_ranks, c10d
        self._peers = [peer for peer in range(self.size) if peer != self.rank]
        self._room = min(_MOST_FOR_A_PEER, _MOST_IN_ALL // len(self._peers)) // _ALIGNMENT * _ALIGNMENT
        slot = _HEADER.size + self._room
        self._slots = [0 if peer == self.rank else slot for peer in range(self.size)]
        self._starts = {peer: index * slot for index, peer in enumerate(self._peers)}
        self._outbox, self._inbox = bytearray(sum(self._slots)), bytearray(sum(self._slots))
        with torch.inference_mode(False):
            sent, self._received = (torch.frombuffer(box, dtype=torch.uint8) for box in (self._outbox, self._inbox))
        self._in_outbox, self._in_inbox = (lru_cache(256)(partial(_view, box)) for box in (sent, self._received))

    def name(self, device: torch.device) -> str:
        return "gloo"

    def leave(self) -> None:
        self._c10d.leave()

    def _start(self, intent: Intent, outgoing: Sequence[Tensor | bytes | None] | None, sizes_term: int = 0) -> bool:
        """Returns whether `outgoing[r]` has reached rank r, on all ranks. Otherwise only the intents have travelled."""
        lengths = [
            0 if each is None else len(each) if isinstance(each, bytes) else each.nbytes for each in outgoing or ()
        ]
        fits = outgoing is not None and max(lengths[peer] for peer in self._peers) <= self._room
        digest, sizes, end = intent.digest ^ self._c10d.rider, [0] * self.size, 0
        for peer in self._peers:
            _HEADER.pack_into(self._outbox, end, digest, sizes_term, fits)
            start, length = end + _HEADER.size, lengths[peer] if fits else 0
            if length and isinstance(piece := outgoing[peer], Tensor):  # type: ignore[index]
                self._in_outbox(start, piece.shape, piece.dtype).copy_(piece)
            elif length:
                self._outbox[start : start + length] = piece  # type: ignore[assignment]
            sizes[peer] = _HEADER.size + length + -length % _ALIGNMENT
            end += sizes[peer]
        self._c10d.swap_bytes(self._received, self._in_outbox(0, (end,), torch.uint8), self._slots, sizes)
        for start in self._starts.values():
            theirs, their_term, theirs_fits = _HEADER.unpack_from(self._inbox, start)
            if theirs != digest:
                raise Mismatch
            sizes_term, fits = sizes_term ^ their_term, fits and theirs_fits
        if sizes_term:
            raise _UnequalSizes
        return fits

    def _from(self, peer: int, shape: Sequence[int], like: Tensor) -> Tensor:
        """What that rank has sent, which the next collective overwrites."""
        return self._in_inbox(self._starts[peer] + _HEADER.size, tuple(shape), like.dtype)

    def _terms(self, own: Tensor) -> list[Tensor]:
        return [own if peer == self.rank else self._from(peer, own.shape, own) for peer in range(self.size)]

    def all_reduce(self, intent: TensorIntent, tensor: Tensor) -> Tensor:
        if self._start(intent, [tensor] * self.size if tensor.nbytes * (self.size - 2) <= _ONE_ROUND_BYTES else None):
            return sum_in_order(self._terms(tensor), tensor)
        return self._c10d.all_reduce(intent, tensor)

    def reduce_scatter(self, intent: TensorIntent, tensor: Tensor) -> Tensor:
        pieces = [tensor.narrow(intent.dim, start, stop - start) for start, stop in intent.spans]
        if self._start(intent, pieces):
            return sum_in_order(self._terms(pieces[self.rank]), tensor)
        return self._c10d.reduce_scatter(intent, tensor)

    def all_gather(self, intent: TensorIntent, piece: Tensor) -> Tensor:
        fits = max(intent.piece_counts) * piece.itemsize <= self._room
        if not self._start(intent, [piece] * self.size if fits else None):
            return self._c10d.all_gather(intent, piece)
        whole = piece.new_empty(intent.shape)
        for peer, (start, stop) in enumerate(intent.spans):
            theirs = piece if peer == self.rank else self._from(peer, intent.piece_shapes[peer], piece)
            whole.narrow(intent.dim, start, stop - start).copy_(theirs)
        return whole

    def all_to_all(
        self, intent: Intent, outgoing: Sequence[Tensor | None], incoming: Sequence[Sequence[int] | None], like: Tensor
    ) -> list[Tensor | None]:
        term = 0  # each size counts once at its sender and once at its receiver, so the terms of all ranks cancel
        for peer in self._peers:
            piece, shape = outgoing[peer], incoming[peer]
            term ^= hash((self.rank, peer, 0 if piece is None else piece.numel()))
            term ^= hash((peer, self.rank, 0 if shape is None else math.prod(shape)))
        pieces = [None if each is None else each.to(like.dtype) for each in outgoing]
        try:
            if self._start(intent, pieces, term % (1 << 64)):
                shapes = enumerate(incoming)
                return [None if shape is None else self._from(peer, shape, like).clone() for peer, shape in shapes]
        except _UnequalSizes:
            agree_on_sizes(self, intent, outgoing, incoming, like)  # which says how they differ
        return self._c10d.all_to_all(intent, outgoing, incoming, like)

    def broadcast(self, intent: Intent, tensor: Tensor, source: int) -> Tensor:
        sent = as_bytes(tensor) if self.rank == source else None
        if not self._start(intent, [sent] * self.size if tensor.nbytes * len(self._peers) <= self._room else None):
            return self._c10d.broadcast(intent, tensor, source)
        values = tensor if self.rank == source else self._from(source, tensor.shape, tensor)
        return tensor.new_empty(tensor.shape).copy_(values)

    def gather_bytes(self, intent: Intent, data: bytes) -> bytearray:
        if not self._start(intent, [data] * self.size):
            return self._c10d.gather_bytes(intent, data)
        starts = {peer: start + _HEADER.size for peer, start in self._starts.items()}
        return bytearray().join(
            self._inbox[starts[peer] : starts[peer] + len(data)] if peer in starts else data
            for peer in range(self.size)
        )


class _UnequalSizes(Exception):
    pass
