"""Finds what differs in the ranks' reports, and words the error. All ranks have the same reports, so all raise."""

import builtins
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from operator import ne
from typing import Any, NamedTuple

import torch

from sharded import compat, errors
from sharded.comm.agreement.fingerprints import are_apart
from sharded.comm.agreement.ledger import Leaf, Note, leaves, points_of
from sharded.comm.agreement.on_device import Difference
from sharded.errors import CollectiveError, DifferentInputs

_CURES = (
    "What is not a ShardedTensor must be equal on all ranks, so give all the same prompt, batch or weights. Before "
    "they draw random numbers, as for a new layer or a sampled token, call torch.manual_seed with one seed on all "
    "ranks, and seed NumPy and `random` alike if they are used, "
    "or broadcast rank 0's values afterwards. For data of each rank's own, use ShardedTensor.from_local, or "
    "give each rank its own process_group."
)
_SAME_OPS = (
    "Every rank must run the same ops on ShardedTensors, in the same order. To work on one rank alone, take "
    ".local_tensor() there, or .full_tensor() on all ranks."
)


class Unequal(NamedTuple):
    """A fact that differs between the first rank and another."""

    name: str
    first: Any
    other: Any
    rank: int


def first_unequal(
    facts: Sequence[Mapping[str, Any]], ranks: Sequence[int], differ: Callable[[Any, Any], bool] = ne
) -> Unequal | None:
    """`facts` has a mapping for each of the `ranks`. A fact that one lacks counts as None."""
    for rank, others in zip(ranks[1:], facts[1:], strict=True):
        for name in {**facts[0], **others}:
            if differ(first := facts[0].get(name), other := others.get(name)):
                return Unequal(name, first, other, rank)
    return None


class Report(NamedTuple):
    """What a rank says of itself, once the ranks' digests have differed."""

    intent: str
    error: list | None  # the name of its type, its text, and whether the others are to raise that type too
    difference: Difference | None  # that it has read from its GPU
    enqueued: int  # a digest of the collectives that it has begun on its GPU without a check
    notes: list[Note]


def to_json(value: Any) -> Any:
    if type(value) is bytes:
        return {"bytes": value.hex()}
    if type(value) is dict:
        return {"dict": {name: to_json(each) for name, each in value.items()}}
    if isinstance(value, tuple):
        return {"tuple": list(map(to_json, value))}
    return list(map(to_json, value)) if type(value) is list else value


def from_json(value: Any) -> Any:
    if type(value) is not dict:
        return list(map(from_json, value)) if type(value) is list else value
    ((kind, content),) = value.items()
    if kind == "dict":
        return {name: from_json(each) for name, each in content.items()}
    return bytes.fromhex(content) if kind == "bytes" else tuple(map(from_json, content))


def judge(reports: Sequence[Report], ranks: Sequence[int], own: int) -> Exception | None:
    """None if the ranks differ only by rounding. `own` is this rank's place among the reports."""
    mine = f"rank {ranks[own]} runs {reports[own].intent}"
    for rank, report in zip(ranks, reports, strict=True):
        if report.error:
            kind, text, is_repeated = report.error
            if is_repeated:
                return _error_type(kind)(f"{text} (on rank {rank})")
            return CollectiveError(f"ranks disagree: rank {rank} {report.intent}, while {mine}")
    for rank, report in zip(ranks, reports, strict=True):
        if report.intent != reports[own].intent:
            return CollectiveError(f"ranks disagree: {mine}, but rank {rank} runs {report.intent}")
    for report in reports:
        if report.difference:
            return error_for(Difference(*report.difference), ranks)
    if any(report.enqueued != reports[0].enqueued for report in reports):
        return CollectiveError(f"ranks disagree: before {reports[own].intent}, they ran different collectives on GPUs")
    return _compare_notes([report.notes for report in reports], ranks)


def error_for(difference: Difference, ranks: Sequence[int]) -> DifferentInputs:
    subject, rank = difference
    return DifferentInputs(f"{subject} differs between ranks {ranks[0]} and {ranks[rank]}. {_CURES}")


def _compare_notes(ledgers: Sequence[list[Note]], ranks: Sequence[int]) -> Exception | None:
    for notes in zip_longest(*ledgers, fillvalue=("no further op", (), None)):
        if all(note == notes[0] for note in notes):
            continue
        if found := first_unequal([{"op": op} for op, *_ in notes], ranks):
            sides = f"rank {ranks[0]} ran {found.first} where rank {found.rank} ran {found.other}"
            return CollectiveError(f"ranks disagree: {sides}. {_SAME_OPS}")
        arguments = [{leaf.name: leaf for leaf in leaves(*note[1:])} for note in notes]
        if found := first_unequal(arguments, ranks, _differ_beyond_rounding):
            first, other = (each.shown if each else "none" for each in (found.first, found.other))
            return DifferentInputs(
                f"{notes[0][0]}: {found.name} differs between ranks: rank {ranks[0]} has {first}, "
                f"and rank {found.rank} has {other}. {_CURES}"
            )
    return None


def _differ_beyond_rounding(first: Leaf | None, other: Leaf | None) -> bool:
    if first is None or other is None or first.exact != other.exact:
        return True
    if not type(first.sketch) is type(other.sketch) is bytes or first.sketch == other.sketch:
        return False
    with compat.out_of_sight():
        return bool(are_apart(*points_of(first.kind, first.sketch + other.sketch)))


def _error_type(name: str) -> type[Exception]:
    if name == torch.linalg.LinAlgError.__name__:
        return torch.linalg.LinAlgError
    kind = getattr(errors, name, None) or getattr(builtins, name, None)
    # A UnicodeError can't be made from a message alone.
    if isinstance(kind, type) and issubclass(kind, Exception) and not issubclass(kind, UnicodeError):
        return kind
    return RuntimeError
