"""What every transport does, and the few things that only some can."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from sharded.comm.intent import Intent, TensorIntent
from sharded.comm.transports.slots import Slots
from sharded.kernels.norm import Norm

# Every message starts with this many bytes from each rank, so ranks with different intents still make the same call.
SLOT_BYTES = 256


class Transport(ABC):
    """Moves plain tensors between the ranks of one group.

    Every rank calls the same method with the same intent. No method changes its inputs or returns a view of them.
    A transport raises CollectiveError when a peer is gone or late, and Mismatch when it sees another intent, or
    another `C10dTransport.rider`. Only `C10dTransport` itself compares less: it does so in `gather_bytes` alone.
    """

    rank: int
    size: int
    global_ranks: list[int]  # errors name ranks by these

    # What a transport can do beyond the abstract methods. `Group` decides when to use it.
    checks_sizes = False  # `all_to_all` itself checks that each rank sends what the others expect
    gathers_in_place = False  # it has `all_gather_slots`
    meets_quickly = False  # `meet` costs little beside the launch of a collective on a GPU
    longest_fused_row = 0  # it has `reduce_add_norm`, for rows of up to this many bytes

    @abstractmethod
    def name(self, device: torch.device) -> str:
        """What `trace` calls the route that a tensor on `device` takes."""

    @abstractmethod
    def leave(self) -> None:
        """Called after a failure, so that the ranks that wait for this one raise too."""

    @abstractmethod
    def all_reduce(self, intent: TensorIntent, tensor: Tensor) -> Tensor:
        """The sum of every rank's contiguous `tensor`, with the same bits on all ranks."""

    @abstractmethod
    def reduce_scatter(self, intent: TensorIntent, tensor: Tensor) -> Tensor:
        """This rank's span of the sum. The intent has the dim and the spans."""

    @abstractmethod
    def all_gather(self, intent: TensorIntent, piece: Tensor) -> Tensor:
        """The whole tensor, from each rank's contiguous span of it. The intent has the dim and the spans."""

    @abstractmethod
    def all_to_all(
        self, intent: Intent, outgoing: Sequence[Tensor | None], incoming: Sequence[Sequence[int] | None], like: Tensor
    ) -> list[Tensor | None]:
        """Sends `outgoing[r]` to rank r, and returns a tensor of shape `incoming[r]` from it."""

    @abstractmethod
    def broadcast(self, intent: Intent, tensor: Tensor, source: int) -> Tensor:
        """A copy of the values that `tensor` has on rank `source`."""

    @abstractmethod
    def gather_bytes(self, intent: Intent, data: bytes) -> bytearray:
        """Every rank's `data`, all of one length, joined in rank order."""

    def meet(self, intent: Intent) -> None:
        """Only compares intents."""
        self.gather_bytes(intent, bytes(SLOT_BYTES))

    def all_gather_slots(self, intent: Intent, slots: Slots) -> Tensor:
        """The whole tensor, once each rank has written its piece straight into its own slot."""
        raise NotImplementedError

    def reduce_add_norm(
        self, intent: TensorIntent, partial: Tensor, residual: Tensor | None, norm: Norm, gather: bool
    ) -> tuple[Tensor, Tensor]:
        """Sums, adds the residual, normalises and perhaps gathers in one pass. Returns the normed rows and the sum."""
        raise NotImplementedError
