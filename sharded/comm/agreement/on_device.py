"""Compares values that lie on a GPU, without waiting for it. The result is read once it has reached the host."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sharded import compat
from sharded.comm.agreement import fingerprints
from sharded.comm.agreement.fingerprints import POINT
from sharded.comm.transient import is_transient

# Ranks send this many points whatever they have noted, since NCCL needs equal counts. Further ones are added to them.
_SLOTS = 128
_SAMPLES = 16384
_MOST_COPIES = 256
_LONGEST_ASSERTION = 250  # torch's limit on a GPU

Names = Callable[[], list[list[str]]]  # lists what the points in each slot are of, which only an error needs


class DeviceNotes:
    """Keeps copies, and sketches those of one size together. A sketch of each by itself would take a dozen kernels."""

    def __init__(self) -> None:
        self._empty()

    def _empty(self) -> None:
        self.count = 0
        self._copies: list[tuple[int, Tensor]] = []
        self._sketches: list[Tensor] = []
        self._roundings: list[float] = []  # of each of those
        self._order: list[int] = []  # the number of the tensor in each of their rows
        self.names: list[Callable[[], Iterable[str]]] = []  # each gives those of the next tensors

    def add(self, tensor: Tensor, reads_all: bool) -> None:
        self.count += 1
        kept = tensor.detach() if tensor.requires_grad else tensor
        if tensor.numel() > _SAMPLES and not reads_all:
            kept = fingerprints.sample(kept, _SAMPLES)
        elif is_transient(tensor) or (not reads_all and type(tensor) is not torch.nn.Parameter):
            # What is read whole is compared at once. Whatever writes a parameter meanwhile writes it on all ranks.
            kept = kept.clone()
        self._copies.append((self.count, kept))
        if len(self._copies) >= _MOST_COPIES:
            self._sketch()

    def _sketch(self) -> None:
        alike: dict[tuple, list[tuple[int, Tensor]]] = {}
        for number, tensor in self._copies:
            alike.setdefault((tensor.shape, tensor.dtype, tensor.device), []).append((number, tensor))
        with compat.out_of_sight():
            for (_, dtype, _), pairs in alike.items():
                numbers, tensors = zip(*pairs, strict=True)
                rows = (torch.stack(tensors) if len(tensors) > 1 else tensors[0]).reshape(len(tensors), -1)
                self._sketches.append(fingerprints.sketches(rows))
                self._roundings.append(fingerprints.rounding_of(dtype))
                self._order += numbers
        self._copies = []

    def take_slots(self, device: torch.device) -> tuple[Tensor, Names]:
        """The sum of the points in each slot, and what they are of."""
        self._sketch()
        kept, roundings, count = self._sketches, self._roundings, self.count
        names = partial(_names_by_slot, self.names, self._order)
        self._empty()
        if not count:
            return torch.zeros(_SLOTS, POINT, dtype=torch.float64, device=device), names
        points = fingerprints.points(torch.cat([each.to(device) for each in kept]), 1.0)
        for alike, rounding in zip(points.split_with_sizes([len(each) for each in kept]), roundings, strict=True):
            alike.div_(rounding)
        points = F.pad(points, (0, 0, 0, -count % _SLOTS))
        return points.view(-1, _SLOTS, POINT).sum(0) if count > _SLOTS else points, names


def _names_by_slot(sources: list[Callable[[], Iterable[str]]], order: list[int]) -> list[list[str]]:
    """`order` has the number of the tensor in each row of the points. A capture may have left older names in front."""
    known = ["a plain tensor"] * len(order) + [name for source in sources for name in source()]
    names = [known[number - len(order) - 1] for number in order]
    return [names[slot::_SLOTS] for slot in range(min(len(names), _SLOTS))]


class Difference(NamedTuple):
    subject: str
    rank: int  # that differs from the first


class _Post(NamedTuple):
    points: Tensor  # by rank and slot, on their way to the host
    arrival: Any  # a CUDA event, or None if they are there
    names: Names


class Posts:
    """The points that the ranks have exchanged, and that this rank has not yet read. All ranks read the same."""

    def __init__(self) -> None:
        self.unread: deque[_Post] = deque()
        self.difference: Difference | None = None  # the first that was read, until it is raised

    def post(self, own: Tensor, names: Names, gather: Callable[[Tensor], Tensor]) -> None:
        points = gather(own)
        if is_capturing():  # a replay runs no Python that could read them
            subjects = "; ".join(each[0] for each in names())[: _LONGEST_ASSERTION // 2]
            message = (
                f"A plain tensor differs between ranks. Give all the same batch and seed. It is one of: {subjects}"
            )
            compat.assert_on_device(~fingerprints.are_apart(points[0], points).any(), message[:_LONGEST_ASSERTION])
        elif not points.is_meta:
            self.unread.append(_Post(*_start_copy_to_host(points), names))

    def read(self, leaving: int | None) -> Difference | None:
        """Waits for all but the last `leaving` posts. With None, it reads only those that have arrived."""
        while self.unread and not self.difference and not is_capturing():
            points, arrival, names = self.unread[0]
            if arrival and (not arrival.query() if leaving is None else len(self.unread) <= leaving):
                break
            if arrival:
                arrival.synchronize()
            self.unread.popleft()
            with compat.out_of_sight():
                for slot, rank in fingerprints.are_apart(points[0], points).T.nonzero()[:1].tolist():
                    subjects = dict.fromkeys((names()[slot:] or [["a plain tensor"]])[0])
                    self.difference = Difference(" or ".join(list(subjects)[:3]), rank)
        return self.difference

    def forget(self) -> None:
        self.unread.clear()
        self.difference = None


def _start_copy_to_host(points: Tensor) -> tuple[Tensor, Any]:
    if points.is_cpu:
        return points, None
    copy, arrival = points.to("cpu", non_blocking=True), torch.cuda.Event()
    arrival.record(torch.cuda.current_stream(points.device))
    return copy, arrival


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
