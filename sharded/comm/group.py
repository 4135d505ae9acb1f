"""A process group's collectives: each picks its transport and is traced."""

from __future__ import annotations

import atexit
import json
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sharded import features
from sharded.comm import messages, tracing
from sharded.comm.agreement.verdict import first_unequal
from sharded.comm.connection import Connection
from sharded.comm.device import rank_gpu
from sharded.comm.failing import telling_others
from sharded.comm.intent import to_broadcast, to_exchange, to_gather, to_gather_json, to_meet_on_mesh, to_reduce
from sharded.comm.transports.c10d import C10dTransport
from sharded.comm.transports.protocol import Transport
from sharded.comm.transports.slots import Slots
from sharded.errors import ShapeError, ShardingError
from sharded.kernels.modes import compiler, one_call, opaque
from sharded.kernels.native import DTYPE_CODES, dense
from sharded.kernels.norm import Norm, add_norm
from sharded.layout import Span
from sharded.layout.grid import Grid

T = TypeVar("T")


class Group:
    """The collectives of one process group, on plain tensors.

    Inputs are never changed, and results never alias them. `op` names the op that causes a collective, for `trace`
    and for errors. All ranks must give the same one.
    """

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        features.note_group()
        self._c10d = C10dTransport(process_group)
        self.rank, self.size = self._c10d.rank, self._c10d.size
        self.global_ranks = self._c10d.global_ranks
        self.name = process_group.group_name  # by which a compiled graph finds it
        self.grid = Grid((self.size,))
        self.gpus = self._c10d.gpus
        self.connection = Connection(self._c10d)
        self.ledger = self.connection.checker.ledger
        self._transport, self._run = self.connection.transport, self.connection.run
        # Tensors and cached steps may outlive the process group, and must not keep its shared memory.
        weakref.finalize(process_group, vars(self.connection).update, host=None)

    def __repr__(self) -> str:
        return f"Group({self.name!r}, rank {self.rank} of {self.size})"

    def __deepcopy__(self, memo: dict) -> Group:
        return self

    def __reduce__(self) -> NoReturn:
        raise ShardingError("a parallel layer belongs to its process group and can't be pickled; save its state_dict()")

    @property
    def process_group(self) -> dist.ProcessGroup:
        return self._c10d.process_group

    @property
    def default_device(self) -> torch.device:
        """This rank's GPU if the group has NCCL, and else the CPU."""
        return self._c10d.device

    def within(self, everyone: Group) -> Group:
        """This group as a part of a mesh. All ranks of the mesh compare their notes before its collectives."""

        def transport(op: str, on_host: bool = True) -> Transport:  # which each collective asks for first
            if threading.get_ident() in everyone.connection.open_calls or not everyone.ledger.is_empty():
                everyone.connection.settle(to_meet_on_mesh(op))
            return self._transport(op, on_host)

        part = object.__new__(Group)
        vars(part).update(vars(self), _transport=transport)
        return part

    def locate(self, device: torch.device) -> torch.device:
        """`device`, where a bare "cuda" means this rank's GPU. If that is still undecided, it becomes `device`."""
        if device.type != "cuda":
            return device
        own = rank_gpu(self.process_group, device)
        return own if device.index is None else device

    def transport_name(self, device: torch.device) -> str:
        """As `trace` gives it. Every rank must call this."""
        return self._transport("set-up", device.type == "cpu").name(device)

    def _record(self, kind: str, received: int, op: str, transport: Transport, like: Tensor) -> None:
        for trace in tracing.active.get():
            trace.events.append(tracing.Event(kind, received, op, transport.name(like.device)))

    def record_sum(self, whole: Tensor, piece: Tensor | None, op: str, transport: Transport) -> None:
        if piece is None:  # an all-reduce counts as the reduce-scatter and all-gather that it amounts to
            self._record("all_reduce", 2 * whole.nbytes * (self.size - 1) // self.size, op, transport, whole)
        else:
            self._record("reduce_scatter", piece.nbytes * (self.size - 1), op, transport, whole)

    @one_call
    def reduce(self, tensor: Tensor, op: str, dim: int = 0, spans: Sequence[Span] = ()) -> Tensor:
        """The sum over ranks: all of it, or with `spans` this rank's span of `dim`."""
        if self.size == 1:
            return tensor.clone(memory_format=torch.contiguous_format)
        tensor = dense(tensor)
        if tensor.dtype not in DTYPE_CODES:
            if tensor.is_complex():
                return torch.view_as_complex(self.reduce(torch.view_as_real(tensor), op, dim, spans))
            wide = tensor.to(torch.float32 if tensor.is_floating_point() else torch.int64)
            return self.reduce(wide, op, dim, spans).to(tensor.dtype)
        transport = self._transport(op, tensor.is_cpu)
        intent = to_reduce(op, tensor.shape, tensor.dtype, dim, spans)
        total = self._run(transport, transport.reduce_scatter if spans else transport.all_reduce, intent, tensor)
        if tracing.active.get():
            self.record_sum(tensor, total if spans else None, op, transport)
        return total

    @one_call
    def all_gather(self, piece: Tensor, dim: int, spans: Sequence[Span], op: str) -> Tensor:
        if self.size == 1:
            return piece.clone(memory_format=torch.contiguous_format)
        transport, intent = self._transport(op, piece.is_cpu), to_gather(op, piece.shape, piece.dtype, dim, spans)
        whole = self._run(transport, transport.all_gather, intent, dense(piece))
        if tracing.active.get():
            self._record("all_gather", whole.nbytes - piece.nbytes, op, transport, piece)
        return whole

    def stack(self, tensor: Tensor, op: str) -> Tensor:
        """Every rank's `tensor`, along a new first dim."""
        return self.all_gather(tensor.unsqueeze(0), 0, tuple((rank, rank + 1) for rank in range(self.size)), op)

    @one_call
    def reduce_add_norm(
        self,
        partial: Tensor,
        dim: int,
        spans: Sequence[Span],
        residual: Tensor | None,
        norm: Norm,
        gather: bool,
        op: str,
    ) -> tuple[Tensor, Tensor]:
        """`reduce`, `add_norm` and, with `spans` and `gather`, an all-gather of the normed rows."""
        transport = self._transport(op, partial.is_cpu)
        gather = gather and bool(spans)
        if transport.longest_fused_row and norm.is_native(partial, residual):
            intent = to_reduce(op, partial.shape, partial.dtype, dim, spans, len(norm.shape), gather)
            if intent.item_bytes <= transport.longest_fused_row:
                normed, total = self._run(transport, transport.reduce_add_norm, intent, partial, residual, norm, gather)
                if tracing.active.get():
                    self.record_sum(partial, total if spans else None, op, transport)
                    if gather:
                        self._record("all_gather", normed.nbytes - total.nbytes, op, transport, partial)
                return normed, total
        reduced = self.reduce(partial, op, dim, spans)
        if gather and self.size > 1 and transport.gathers_in_place and norm.keeps_dtype(reduced, residual):
            slots = Slots.empty(reduced, partial.shape, dim, spans)
            piece, total = add_norm(reduced, residual, norm, out=slots.piece(self.rank))
            normed = self._run(
                transport, transport.all_gather_slots, to_gather(op, piece.shape, piece.dtype, dim, spans), slots
            )
            self._record("all_gather", normed.nbytes - piece.nbytes, op, transport, partial)
            return normed, total
        normed, total = add_norm(reduced, residual, norm)
        if gather:
            normed = self.all_gather(normed, dim, spans, op)
        return normed, total

    @one_call
    def exchange(
        self, outgoing: Sequence[Tensor | None], incoming: Sequence[Tensor | None], like: Tensor, kind: str, op: str
    ) -> None:
        """Sends `outgoing[r]` to rank r, and fills `incoming[r]` with what r sends. `like` has their dtype."""
        sends = list(outgoing)
        shapes = [None if slot is None else slot.shape for slot in incoming]
        sends[self.rank] = shapes[self.rank] = None
        pieces: list[Tensor | None] = [None]
        if self.size > 1:
            transport, intent = self._transport(op, like.is_cpu), to_exchange(op, kind, like.dtype)
            if not transport.checks_sizes and (self.connection.checks or self._transport(op).checks_sizes):
                self.connection.send(messages.agree_on_sizes, intent, sends, shapes, like)
            pieces = self._run(transport, transport.all_to_all, intent, sends, shapes, like)
            self._record(kind, sum(piece.nbytes for piece in pieces if piece is not None), op, transport, like)
        pieces[self.rank] = outgoing[self.rank]
        for slot, piece in zip(incoming, pieces, strict=True):
            if slot is not None and piece is not None:
                slot.copy_(piece)

    @one_call
    def broadcast(self, tensor: Tensor, source: int, op: str) -> Tensor:
        if self.size == 1:
            return tensor.clone()
        transport = self._transport(op, tensor.is_cpu)
        self._record("broadcast", 0 if self.rank == source else tensor.nbytes, op, transport, tensor)
        return self._run(
            transport, transport.broadcast, to_broadcast(op, tensor.shape, tensor.dtype, source), tensor, source
        )

    def all_gather_json(self, value: Any, op: str = "share") -> list[Any]:
        """Every rank's small JSON value. This carries no tensor data, and is not traced."""
        if tracer := compiler():
            tracer.refuse(op)
        if self.size == 1:
            return [json.loads(json.dumps(value))]
        return self.connection.send(messages.all_gather_json, to_gather_json(op), value)

    @opaque(lambda *args, **kwargs: None)
    def settle(self, op: str, *, waits: bool = False) -> None:
        """Compares what the ranks have noted. Unless it `waits` for the GPU, a difference there raises later."""
        if self.size > 1:
            self.connection.settle(to_gather_json(op), waits=waits)

    @opaque(lambda *args: None)
    def agree_on(self, op: str, facts: dict[str, Any]) -> None:
        """Raises on every rank unless these facts are the same on all."""
        if found := first_unequal(self.all_gather_json(facts, op), self.global_ranks):
            self.connection.count_when_all_raised = self.connection.count
            sides = f"{found.first} on rank {self.global_ranks[0]}, {found.other} on rank {found.rank}"
            error_type = ShapeError if found.name == "shape" else ValueError
            raise error_type(f"{op}: the {found.name} differs between ranks: {sides}")

    def run_on_all(self, op: str, function: Callable[[], T]) -> T:
        """Returns `function()`. If it raises on any rank, every rank raises."""
        return self.run_and_agree(op, lambda: (function(), {}))

    def run_and_agree(self, op: str, prepare: Callable[[], tuple[T, dict[str, Any]]]) -> T:
        """Runs `prepare` on each rank, and makes all ranks succeed or raise together.

        `prepare` returns a result, which this returns, and a dict of facts that must be the same on all ranks.
        """
        if tracer := compiler():  # the whole graph then fails on all ranks or on none
            tracer.note_risk(self)
            result, facts = prepare()
            if facts:
                self.agree_on(op, facts)
            return result
        with telling_others(self.connection, is_patient=True):
            result, facts = prepare()
        self.agree_on(op, facts)
        return result


_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, Group] = weakref.WeakKeyDictionary()


def known_groups() -> list[Group]:
    return list(_groups.values())


def _leave_groups_to_parent() -> None:
    """A fork, such as a data loader's worker, would write into its parent's shared memory and sockets."""
    for group in known_groups():
        if group.size > 1:
            group.connection.failure = "this process is a fork of the rank, and can't communicate in its place"


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_groups_to_parent)


@atexit.register
def raise_unread_differences() -> None:
    """Waits for what the ranks have compared on their GPUs. For when a program or a pool's call ends."""
    for group in known_groups():
        if group.connection.is_usable():
            group.connection.checker.raise_unread()


def forget_notes() -> None:
    """For when some ranks have given up in the middle of a program, and all start another."""
    for group in known_groups():
        group.connection.checker.forget()


def group_of(process_group: dist.ProcessGroup | None) -> Group:
    """Never communicates."""
    if process_group is None:
        process_group = dist.group.WORLD
    if process_group is None:
        raise ValueError(
            "there is no process group: call torch.distributed.init_process_group first, "
            "or start the ranks with sharded.spawn or sharded.Pool"
        )
    if not isinstance(process_group, dist.ProcessGroup):
        raise ValueError(f"process_group must be a process group that this rank is a member of, not {process_group!r}")
    group = _groups.get(process_group)
    return group or _groups.setdefault(process_group, Group(process_group))
