"""Collectives over torch.distributed, kept within what both Gloo and NCCL accept.

Buffers are contiguous, all-gathers and reduce-scatters have equal counts, and data that is only moved travels as
bytes. With NCCL, nothing here waits for a GPU tensor.
"""

import math
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sharded import compat
from sharded.comm import peers
from sharded.comm.device import rank_gpu
from sharded.comm.intent import Intent, Mismatch, TensorIntent
from sharded.comm.transports.protocol import Transport
from sharded.comm.transports.slots import Slots
from sharded.errors import CollectiveError
from sharded.kernels.native import as_bytes, dense
from sharded.layout import Span

_SIGNAL_PERIOD = timedelta(milliseconds=100)
_UNUSED_TAG = 0x5AADED


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def sum_in_order(terms: Sequence[Tensor], like: Tensor) -> Tensor:
    """It has the same bits on every rank, and is rounded once."""
    total = terms[0].to(_widened(like.dtype), memory_format=torch.contiguous_format, copy=True)
    for term in terms[1:]:
        total += term
    return total.to(like.device, like.dtype)


def _wait_interruptibly(work: Any, patience: float | None) -> None:
    """Python runs signal handlers only between waits."""
    deadline = patience and time.monotonic() + patience
    while not work.is_completed():
        if deadline and time.monotonic() > deadline:
            raise TimeoutError
        with suppress(RuntimeError):  # either this wait timed out, or the last wait will raise it again
            work.wait(_SIGNAL_PERIOD)
    work.wait()


class C10dTransport(Transport):
    gathers_in_place = True

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        # Weak, so that destroying the group frees its threads and sockets even while tensors live.
        self.reference = weakref.ref(process_group)
        self.rank, self.size = dist.get_rank(process_group), dist.get_world_size(process_group)
        self.global_ranks = dist.get_process_group_ranks(process_group)
        self.names = dict(entry.split(":") for entry in dist.get_backend_config(process_group).split(","))
        # Gloo copies GPU tensors through the host, and not for every collective, so `wire` does that instead.
        if self.names.get("cuda") == "gloo":
            del self.names["cuda"]
            self.names.setdefault("cpu", "gloo")
        self._wires: dict[torch.device, torch.device] = {}
        self.has_nccl = "nccl" in self.names.values()
        self.has_host = self.names.get("cpu", "nccl") != "nccl"  # whether messages can travel without a GPU
        self.patience: float | None = None  # seconds, while they replace the group's timeout on the host
        self.rider = 0  # what any transport adds to the digest of an intent
        # Each rank's GPU, as far as specs have named it: metadata shows it, and must not communicate.
        self.gpus: dict[int, torch.device] = {}
        self.identities: list[tuple[str, int] | None] = []  # known once the group is set up
        self.interrupted = False  # whether a wait on any transport was ended by an exception
        self.reason_to_stop = ""  # why another thread has called `leave`

    @property
    def process_group(self) -> dist.ProcessGroup:
        process_group = self.reference()
        if process_group is None:
            raise CollectiveError("the process group of this tensor has been destroyed")
        return process_group

    def wire(self, device: torch.device) -> torch.device:
        """Where data from `device` must lie to travel."""
        return self._wires.get(device) or self._wires.setdefault(device, self._find_wire(device))

    def _find_wire(self, device: torch.device) -> torch.device:
        if device.type == "cuda" and "cuda" in self.names:
            # From a second GPU, NCCL would connect anew, and wait for peers that see no reason to.
            return rank_gpu(self.process_group, device)
        if device.type in self.names:
            return device
        return torch.device("cpu") if "cpu" in self.names else rank_gpu(self.process_group)

    @property
    def device(self) -> torch.device:
        """This rank's GPU if the group has NCCL, and else the CPU."""
        return self.wire(torch.device("cuda" if self.names.get("cuda") == "nccl" else "cpu"))

    def name(self, device: torch.device) -> str:
        return self.names[self.wire(device).type]

    def _run(self, collective: Callable[..., Any], buffer: Tensor, *args: Any, **kwargs: Any) -> None:
        process_group = self.process_group
        waits = buffer.is_cpu and self.names.get("cpu") == "gloo"  # NCCL only enqueues
        try:
            if waits:
                _wait_interruptibly(
                    collective(buffer, *args, group=process_group, async_op=True, **kwargs), self.patience
                )
            else:
                collective(buffer, *args, group=process_group, **kwargs)
        except TimeoutError:
            raise CollectiveError("the other ranks did not come") from None
        except RuntimeError as error:
            self.leave()  # first, since explaining takes a moment
            raise CollectiveError(self._explain(error)) from error
        except BaseException:
            if waits:
                self.interrupted = True
            raise

    def _explain(self, error: RuntimeError) -> str:
        if self.reason_to_stop:
            return self.reason_to_stop
        if "Duplicate GPU" in str(error) or "using the same GPU" in str(error):  # newer NCCLs say the second
            return (
                f"another rank uses {rank_gpu(self.process_group)} too, but NCCL needs a GPU for each; start no more "
                "ranks than there are GPUs, and call torch.cuda.set_device(local_rank) before anything uses 'cuda'"
            )
        if "Timed out" in str(error) and self.names.get("cpu") == "gloo":
            timeout = compat.cpu_timeout_seconds(self.process_group)
            return f"a rank did not arrive, or can't be reached, within the group's timeout of {timeout:g} s"
        if gone := peers.exited(self.identities):
            return f"{peers.named(gone, self.global_ranks)} exited"
        if "by peer" in str(error):
            return "another rank exited or left the group, and closed its connection"
        return str(error)

    def leave(self) -> None:
        """Closes Gloo's connections, so that ranks which wait for this one raise too, and no Gloo thread waits on.

        Gloo has no call for that, but does it when a receive times out.
        """
        process_group = self.reference()
        if process_group is None or self.names.get("cpu") != "gloo":
            return
        for peer in set(range(self.size)) - {self.rank}:
            with suppress(RuntimeError):
                process_group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def abort_nccl(self) -> None:
        """Ends this rank's kernels that wait for a peer. Their results are garbage."""
        if self.has_nccl and (process_group := self.reference()):
            process_group.abort()

    def all_reduce(self, intent: Intent, tensor: Tensor) -> Tensor:
        device = tensor.device
        total = tensor.to(self.wire(device), _widened(tensor.dtype), False, True)  # positional arguments are quicker
        self._run(dist.all_reduce, total)
        return total.to(device, tensor.dtype)

    def reduce_scatter(self, intent: TensorIntent, tensor: Tensor) -> Tensor:
        dim, spans = intent.dim, intent.spans
        if self.name(tensor.device) == "nccl":
            return self._reduce_scatter_slots(tensor, dim, spans)
        # Gloo's own reduce-scatter is a whole all-reduce, and sums half precision in half precision.
        pieces = [tensor.narrow(dim, start, stop - start) for start, stop in spans]
        mine = pieces[self.rank]
        outgoing = [None if rank == self.rank else piece for rank, piece in enumerate(pieces)]
        incoming = [None if rank == self.rank else mine.shape for rank in range(self.size)]
        received = self.all_to_all(intent, outgoing, incoming, tensor)
        return sum_in_order([mine if piece is None else piece for piece in received], tensor)

    def _reduce_scatter_slots(self, tensor: Tensor, dim: int, spans: Sequence[Span]) -> Tensor:
        slots, device = Slots.cut_from(tensor, dim, spans), tensor.device
        terms, (shape, count) = slots.buffer.to(self.wire(device)), slots.cut.pieces[self.rank]
        if not slots.cut.room:
            return tensor.new_empty(shape)
        if self.size == 2 or terms.dtype is _widened(terms.dtype):
            total = terms.new_empty(slots.cut.room)
            self._run(compat.reduce_scatter_single, total, terms.view(-1))
        else:
            # NCCL would round to half precision at every hop. This moves the same bytes, and rounds once.
            received = torch.empty_like(terms)
            self._run(dist.all_to_all_single, as_bytes(received), as_bytes(terms))
            total = received.sum(0, dtype=received.dtype)  # torch adds in fp32
        if count < slots.cut.room:
            total = total[:count].clone()  # a shard must not keep its padding alive
        return total.resize_(shape).to(device)

    def all_gather(self, intent: TensorIntent, piece: Tensor) -> Tensor:
        slots = Slots.empty(piece, intent.shape, intent.dim, intent.spans)
        slots.piece(self.rank).copy_(piece)
        return self.all_gather_slots(intent, slots)

    def all_gather_slots(self, intent: Intent, slots: Slots) -> Tensor:
        device = slots.buffer.device
        buffer = slots.buffer.to(self.wire(device))
        if slots.cut.room:
            rows = buffer.view(torch.uint8)
            self._run(compat.all_gather_single, rows.view(-1), rows[self.rank])
        return Slots(buffer.to(device), slots.cut).joined()

    def stack(self, intent: Intent, tensor: Tensor) -> Tensor:
        """Every rank's `tensor`, which is contiguous and ready to travel, along a new first dim."""
        stacked = tensor.new_empty(self.size, *tensor.shape)
        self._run(compat.all_gather_single, stacked.view(-1), tensor.view(-1))
        return stacked

    def gather_bytes(self, intent: Intent, data: bytes) -> bytearray:
        digest = (intent.digest ^ self.rider).to_bytes(8, "little")
        piece = torch.frombuffer(bytearray(digest + data), dtype=torch.uint8)
        whole = bytearray(len(piece) * self.size)
        torch.frombuffer(whole, dtype=torch.uint8).copy_(self.stack(intent, piece.to(self.wire(piece.device))).view(-1))
        starts = range(0, len(whole), len(piece))
        if not all(whole.startswith(digest, start) for start in starts):
            raise Mismatch
        return bytearray().join(whole[start + len(digest) : start + len(piece)] for start in starts)

    def swap_bytes(self, received: Tensor, sent: Tensor, room: list[int], sizes: list[int]) -> None:
        self._run(dist.all_to_all_single, received, sent, room, sizes)

    def all_to_all(
        self, intent: Intent, outgoing: Sequence[Tensor | None], incoming: Sequence[Sequence[int] | None], like: Tensor
    ) -> list[Tensor | None]:
        send_counts = [0 if piece is None else piece.numel() for piece in outgoing]
        receive_counts = [0 if shape is None else math.prod(shape) for shape in incoming]
        send = like.new_empty(sum(send_counts), device=self.wire(like.device))
        receive = send.new_empty(sum(receive_counts))
        for piece, slot in zip(outgoing, send.split(send_counts), strict=True):
            if piece is not None:
                slot.view(piece.shape).copy_(piece)
        self.swap_bytes(
            as_bytes(receive),
            as_bytes(send),
            [count * like.itemsize for count in receive_counts],
            [count * like.itemsize for count in send_counts],
        )
        slots = receive.to(like.device).split(receive_counts)
        return [None if shape is None else slot.view(tuple(shape)) for shape, slot in zip(incoming, slots, strict=True)]

    def broadcast(self, intent: Intent, tensor: Tensor, source: int) -> Tensor:
        copy = dense(tensor).to(self.wire(tensor.device), copy=True)
        self._run(dist.broadcast, as_bytes(copy), group_src=source)
        return copy.to(tensor.device)
