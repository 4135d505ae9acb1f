"""Lets a compiler trace our eager code on fake shards.

Aten ops go into its graph as they are. A collective, a note, or a kernel that torch has no op for becomes a call of one
op, `sharded::_call`, whose key names the function and its other arguments. Tracing sends no message, so one rank may
compile by itself.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from operator import itemgetter
from typing import Any, cast

import torch
from torch import Tensor

from sharded import compat, dynamo
from sharded.comm.agreement.ledger import Ledger
from sharded.comm.group import Group, known_groups
from sharded.comm.stand_ins import EXCHANGE, STAND_INS
from sharded.kernels import modes

OP_NAME = "sharded::_call"


class Template:
    """A nested value, with gaps where its tensors were."""

    def __init__(self, value: Any, tensors: list[Tensor]) -> None:
        """It appends those to `tensors`."""
        self._value = compat.tree_map_only(Tensor, lambda each: tensors.append(each) or _Gap(len(tensors) - 1), value)  # type: ignore[func-returns-value]
        self.filled = _filler(self._value)

    def __repr__(self) -> str:
        return repr(self._value)


@dataclass(frozen=True)
class _Gap:
    at: int


def _filler(value: Any) -> Callable[[Sequence[Any]], Any]:
    """It runs at each call of a graph, where torch's `tree_map` would take longer than a small collective."""
    if type(value) is _Gap:
        return itemgetter(value.at)
    if not _has_gaps(value):
        return lambda tensors: value
    if isinstance(value, dict):
        fill = _filler(list(value.values()))
        return lambda tensors: dict(zip(value, fill(tensors), strict=True))
    fillers = [(at, _filler(each)) for at, each in enumerate(value) if _has_gaps(each)]
    make = getattr(value, "_make", type(value))

    def filled(tensors: Sequence[Any]) -> Any:
        items = list(value)
        for at, fill in fillers:
            items[at] = fill(tensors)
        return make(items)

    return filled


def _has_gaps(value: Any) -> bool:
    return any(type(each) is _Gap for each in compat.tree_leaves(value))


@dataclass
class Notes:
    """Those of one group. Only their tensors are still to be described."""

    group: Group
    notes: Template
    noted: Sequence[int]  # the places of those tensors
    _last: tuple = field(default=(None, None), repr=False)  # their last descriptions, and the notes that have them

    def add(self, tensors: Sequence[Any]) -> None:
        ledger = self.group.ledger
        described = ledger.described([tensors[at] for at in self.noted])
        if described != self._last[0]:
            self._last = described, self.notes.filled(described)
        ledger.extend(self._last[1])


@dataclass
class _Call:
    function: Callable[..., Any]
    stand_in: Callable[..., Any]
    arguments: Template
    earlier_notes: list[Notes]
    result: Template | None = None


_calls: dict[str, _Call] = {}


def _run(key: str, tensors: list[Tensor]) -> list[Tensor]:
    call = _calls[key]
    for notes in call.earlier_notes:
        notes.add(tensors)
    args, kwargs = call.arguments.filled(tensors)
    result = call.function(*args, **kwargs)
    results = [
        each.contiguous() for each in (result if isinstance(result, tuple | list) else [result]) if each is not None
    ]
    # An op may return no operand, and needs a result.
    return [each.clone() if id(each) in map(id, tensors) else each for each in results] or [
        torch.empty(0, device="cpu")
    ]


def _run_on_fakes(key: str, tensors: list[Tensor]) -> list[Tensor]:
    call = _calls[key]
    args, kwargs = call.arguments.filled(tensors)
    results: list[Tensor] = []
    with modes.traced_by(modes.compiler() or Tracer()):  # Inductor asks again, and kernels must still decline
        call.result = Template(call.stand_in(*args, **kwargs), results)
    return [each.new_empty(each.shape) for each in results] or [torch.empty(0, device="cpu")]


_library = torch.library.Library("sharded", "FRAGMENT")


@cache
def _op() -> Any:
    """Ranks have shards of different sizes, so their compilers might otherwise reorder two calls, or drop one."""
    _library.define("_call(str key, Tensor[] tensors) -> Tensor[]", tags=[torch.Tag.cudagraph_unsafe])
    _library.impl("_call", _run, "CompositeExplicitAutograd")
    _library.impl("_call", torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(OP_NAME, _run_on_fakes, lib=_library)
    dynamo.keep_in_graphs(op := torch.ops.sharded._call.default)
    return op


class _TracedLedger(Ledger):
    """Its notes hold the tensors themselves, which have no values yet."""

    def __init__(self, real: Ledger) -> None:
        vars(self).update(vars(real), notes=None if real.notes is None else [])
        vars(self).pop("note_one", None)
        self.originals: dict[int, Tensor] = {}  # by the ids of their copies in the notes

    def describe(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return super().describe(value)
        if hasattr(value, "__tensor_flatten__") or value.layout is not torch.strided:
            return None
        with compat.without_torch_functions():
            copy = value.detach().clone()  # it may be written before the next call. If not, compilers drop the copy.
        self.originals[id(copy)] = value
        return copy

    def fold(self) -> None:
        """A graph has only so many."""


class Tracer(modes.RecordsCalls):
    """Of one pass through a graph. Notes ride on the next call, since a call for each would take longer than its op."""

    def __init__(self) -> None:
        self._ledgers = {group: _TracedLedger(group.ledger) for group in known_groups()}
        self.may_fail: list[Group] = []  # those in which one rank alone may raise, for a bad value in its shard

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(modes.traced_by(self))
            for group, ledger in self._ledgers.items():
                stack.callback(setattr, group, "ledger", group.ledger)
                group.ledger = ledger
            yield

    def record_call(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if function is EXCHANGE:
            return self._exchange(*args, **kwargs)
        if stand_in := STAND_INS.get(function):
            return self.add_call(function, stand_in, args, kwargs)
        return function(*args, **kwargs)  # kernels decline fake tensors, and leave the work to torch's ops

    def _exchange(self, group: Group, outgoing: Any, incoming: Any, like: Tensor, *others: Any) -> None:
        shapes = [None if slot is None else tuple(slot.shape) for slot in incoming]
        pieces = self.add_call(_received, _slots, (group, shapes, like.new_empty(0), list(outgoing), *others), {})
        for slot, piece in zip(incoming, pieces, strict=True):
            if slot is not None:
                slot.copy_(piece)

    def refuse(self, what: str) -> None:
        raise NotImplementedError(f"{what} needs an answer from the other ranks, so it can't be part of a graph")

    def note_risk(self, group: Any) -> None:
        if group not in self.may_fail:
            self.may_fail.append(group)

    def add_call(self, function: Callable[..., Any], stand_in: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        tensors: list[Tensor] = []

        def append(tensor: Tensor) -> int:
            tensors.append(tensor)
            return len(tensors) - 1

        call = _Call(function, stand_in, Template((args, kwargs), tensors), self._take_notes(append))
        # Compilers keep their work on disk, so equal keys must mean equal calls in any process.
        digest = hashlib.sha1(repr((call.arguments, call.earlier_notes)).encode()).hexdigest()
        key = f"{function.__name__.strip('_')} {digest[:16]}"
        _calls[key] = call
        with compat.without_torch_functions():
            results = _op()(key, [each.detach() for each in tensors])
        assert call.result is not None
        return call.result.filled(results)

    def _take_notes(self, place_of: Callable[[Tensor], int]) -> list[Notes]:
        taken = []
        for group, ledger in self._ledgers.items():
            if ledger.notes:
                noted: list[Tensor] = []
                template = Template(list(ledger.notes), noted)
                taken.append(Notes(group, template, [place_of(each) for each in noted]))
                ledger.notes.clear()
        return taken

    def finish(self, inputs: dict[int, Any]) -> list[Notes]:
        """The notes that are left for the caller to add after each run. Their tensors are among these of its inputs."""
        of_inputs = {id(each): at for at, each in inputs.items()}
        places = {
            id(each): of_inputs.get(id(ledger.originals[id(each)]))
            for ledger in self._ledgers.values()
            for each in compat.tree_leaves(ledger.notes)
            if isinstance(each, Tensor)
        }
        if None in places.values():
            self.add_call(notes, notes, (), {})
        return self._take_notes(lambda each: cast(int, places[id(each)]))


def notes() -> None:
    """A call that only carries notes."""


def _slots(group: Group, shapes: Sequence[Any], like: Tensor, *_: Any) -> list[Tensor | None]:
    return [None if shape is None else like.new_empty(shape) for shape in shapes]


def _received(group: Group, shapes: Sequence[Any], like: Tensor, outgoing: Any, *others: Any) -> list[Tensor | None]:
    incoming = _slots(group, shapes, like)
    group.exchange(outgoing, incoming, like, *others)
    return incoming
