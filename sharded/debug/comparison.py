"""Compares two dumps tensor by tensor, and keeps only the verdicts."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch

from sharded.debug import checksums, reading, unplaced
from sharded.debug.closeness import Tolerance, difference, lost_box
from sharded.debug.files import DumpFile
from sharded.debug.losses import Box
from sharded.debug.pieces import Conflict, Index, Piece, Whole, ranks_text
from sharded.debug.reading import Dump, Key, Loaded
from sharded.debug.unshard import MissingRank


class Element(NamedTuple):
    """One element of a tensor, as each run has it."""

    at: Index
    baseline: complex
    target: complex
    ranks: list[int]  # of the target: those that hold a wrong value, or a term of the sum
    is_sum: bool


@dataclass(slots=True)
class Verdict:
    """What the comparison found for one tensor."""

    key: Key
    status: str = "match"  # or "differs", "missing", "unusable" or "skipped"
    notes: list[str] = field(default_factory=list)
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None
    absolute: float | None = None
    relative: float | None = None
    tolerance: Tolerance | None = None
    failing: int = 0
    worst: Element | None = None
    lost: Box | None = None  # the token, feature or head round the worst element, if it is lost as a whole
    weights: dict[str, list[int]] = field(default_factory=dict)  # the module's that differ, and on which ranks
    stage: int = 0  # of the baseline's pipeline
    matches_as_sum: bool = False  # which nothing in the dump has said that it is

    @property
    def label(self) -> str:
        notes = [f"{tag}={value}" for tag, value in self.key.tags if value != "disabled"]
        if self.key.call > 0:
            notes.append(f"call {self.key.call + 1}")
        if not notes:
            return self.key.name
        return f"{self.key.name} ({', '.join(notes)})"


class Comparison(NamedTuple):
    verdicts: list[Verdict]  # in execution order
    misnamed: dict[Path, str]
    ignored: list[Path]

    @property
    def first_divergence(self) -> Verdict | None:
        """The first tensor that differs, or if none does, the first that is missing or unusable."""
        for statuses in ["differs"], ["missing", "unusable"]:
            for verdict in self.verdicts:
                if verdict.status in statuses:
                    return verdict
        return None

    @property
    def exit_status(self) -> int:
        if all(verdict.status in ("unusable", "skipped") for verdict in self.verdicts):
            return 2
        return 1 if self.first_divergence or self.misnamed else 0


def compare(
    baseline: Path,
    target: Path,
    tolerance: Tolerance,
    pattern: re.Pattern[str] | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Comparison:
    """Compares two folders of dumps. With a `pattern`, only the tensors whose labels contain a match."""
    baseline_dump = Dump(baseline)
    target_dump = Dump(target)
    expected = baseline_dump.tensors(target_dump)
    found = target_dump.tensors(baseline_dump)
    keys = _execution_order(expected, found)
    if pattern:
        keys = [key for key in keys if pattern.search(Verdict(key).label)]
        if not keys:
            raise ValueError(f"the filter '{pattern.pattern}' matches no tensor's name")
    verdicts: list[Verdict] = []
    weights: dict[str | None, dict[str, list[int]]] = {}
    for key in keys:
        progress(len(verdicts), len(keys))
        verdict = _judge(key, expected.get(key), found.get(key), tolerance, weights)
        if key not in expected and verdicts:
            verdict.stage = verdicts[-1].stage  # so that it stays after its predecessor
        verdicts.append(verdict)
    progress(len(keys), len(keys))
    verdicts.sort(key=lambda verdict: (verdict.key.step, verdict.stage))  # each stage counts its dumps from 1
    misnamed = baseline_dump.misnamed | target_dump.misnamed
    return Comparison(verdicts, misnamed, baseline_dump.ignored + target_dump.ignored)


def _execution_order(expected: dict[Key, list[DumpFile]], found: dict[Key, list[DumpFile]]) -> list[Key]:
    """The baseline's order. A tensor that only the target has follows its predecessor there."""

    def in_order(tensors: dict[Key, list[DumpFile]]) -> list[Key]:
        return sorted(tensors, key=lambda key: (key.step, tensors[key][0].dump_index))

    # A place is a position in the baseline, and how far after that tensor it comes.
    places = {key: (place, 0) for place, key in enumerate(in_order(expected))}
    previous = (-1, 0)
    for key in in_order(found):
        if key not in places:
            places[key] = previous[0], previous[1] + 1
        previous = places[key]
    return sorted(places, key=lambda key: (key.step, places[key]))


def _judge(
    key: Key,
    expected: list[DumpFile] | None,
    found: list[DumpFile] | None,
    tolerance: Tolerance,
    weights: dict[str | None, dict[str, list[int]]],
) -> Verdict:
    """Loads and compares one tensor.

    `weights` remembers which weights differ for each module, as only its first output has their checksums.
    """
    verdict = Verdict(key)
    sides = []
    for run, files in ("baseline", expected), ("target", found):
        with _noting_failure(verdict, f"{run}: "):
            if not files:
                raise MissingRank("there is no such tensor")
            sides.append(reading.load(files))
            if run == "baseline":
                verdict.stage = sides[0].stage
    if len(sides) < 2:
        return verdict
    baseline, target = sides
    if not (baseline.pieces and target.pieces):
        verdict.status = "unusable" if baseline.pieces or target.pieces else "skipped"
        for files, loaded in (expected, baseline), (found, target):
            if files and not loaded.pieces:
                verdict.notes.append(f"{files[0].path} holds no tensor")
        return verdict
    with _noting_failure(verdict):
        if target.checksums:
            weights[target.module] = checksums.differing(baseline.checksums, target.checksums)
        if unplaced.are_split_alike(baseline, target):
            verdict = _judge_each_rank(verdict, baseline, target, tolerance)
        elif baseline.is_placed and target.is_placed:
            _judge_whole(verdict, baseline.pieces, target.pieces, tolerance)
        else:
            verdict = _judge_unplaced(verdict, baseline, target, tolerance)
    if verdict.status == "differs":
        verdict.weights = weights.get(target.module, {})
    return verdict


@contextmanager
def _noting_failure(verdict: Verdict, prefix: str = "") -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, TypeError) as error:  # torch raises the last two for exotic dtypes
        is_missing = isinstance(error, MissingRank) and verdict.status != "unusable"
        verdict.status = "missing" if is_missing else "unusable"
        verdict.notes.append(f"{prefix}{error}")


def _judge_whole(verdict: Verdict, baseline: list[Piece], target: list[Piece], tolerance: Tolerance) -> None:
    wholes = []
    for run, pieces in ("baseline", baseline), ("target", target):
        with _noting_failure(verdict, f"{run}: "):
            wholes.append(Whole(pieces, tolerance))
    if len(wholes) == 2:
        _compare_values(verdict, wholes[0], wholes[1], tolerance)


def _judge_each_rank(blank: Verdict, baseline: Loaded, target: Loaded, tolerance: Tolerance) -> Verdict:
    """The verdict on the rank that is furthest from the same rank of the baseline."""
    verdicts = {}
    for expected, found in unplaced.pairs_by_rank(baseline, target):
        verdicts[found.rank] = replace(blank, notes=[])
        _judge_whole(verdicts[found.rank], [expected], [found], tolerance)
    failing = {rank: verdict for rank, verdict in verdicts.items() if verdict.status != "match"}
    worst = max((failing or verdicts).values(), key=lambda each: math.inf if each.absolute is None else each.absolute)
    worst.notes.append("compared rank by rank" + (f"; it fails on {ranks_text(failing)}" if failing else ""))
    return worst


def _judge_unplaced(blank: Verdict, baseline: Loaded, target: Loaded, tolerance: Tolerance) -> Verdict:
    """For runs that are split differently, if one has no dims. Its pieces may be shards, replicas or terms of a sum."""
    verdict = replace(blank, notes=[])
    if joined := unplaced.end_to_end(baseline, target):
        dim, baseline_pieces, target_pieces = joined
        _judge_whole(verdict, baseline_pieces, target_pieces, tolerance)
        verdict.notes.append(f"without dims, the ranks' pieces are joined along dim {dim}")
        if verdict.status == "differs":
            verdict.status = "unusable"
            verdict.notes.append("that differs, but so would the right output of a fused layer")
        return verdict
    _judge_whole(verdict, baseline.pieces, target.pieces, tolerance)
    if verdict.status == "match" or not any(len(run.pieces) > 1 and not run.is_placed for run in (baseline, target)):
        return verdict
    verdict.notes.append("without dims, the ranks count as replicas")
    as_sum = replace(blank, notes=["without dims, the ranks' pieces are added up"], matches_as_sum=True)
    _judge_whole(as_sum, unplaced.as_terms(baseline), unplaced.as_terms(target), tolerance)
    return as_sum if as_sum.status == "match" else verdict


def _compare_values(verdict: Verdict, baseline: Whole, target: Whole, tolerance: Tolerance) -> None:
    expected, found = baseline.value, target.value
    verdict.shape = tuple(found.shape)
    verdict.dtype = found.dtype
    for run, whole in ("baseline", baseline), ("target", target):
        if whole.conflict:
            verdict.status = "differs"
            verdict.notes.append(f"{run}: {_conflict_text(whole.conflict)}")
    if expected.shape != found.shape:
        verdict.status = "differs"
        verdict.notes.append(f"the shape is {list(found.shape)}, but the baseline's is {list(expected.shape)}")
        return
    if expected.dtype != found.dtype:
        verdict.notes.append(f"the baseline is {expected.dtype}")
    errors = difference(expected, found, tolerance)
    verdict.absolute = errors.absolute
    verdict.relative = errors.relative
    verdict.failing = errors.count
    verdict.tolerance = Tolerance(errors.rtol, errors.atol)
    index = errors.worst
    if target.conflict and target.conflict.error > errors.absolute:
        verdict.absolute = target.conflict.error
        index = target.conflict.element
    if index is not None:
        verdict.status = "differs"
        verdict.worst = _element(index, baseline, target, verdict.tolerance)
        verdict.lost = lost_box(expected, found, index)


def _element(index: Index, baseline: Whole, target: Whole, tolerance: Tolerance) -> Element:
    """The element at `index`, with the target's ranks that are to blame for it."""
    expected = baseline.value[index]
    held = {}
    for piece in target.pieces:
        value = piece.element(index)
        if value is not None:
            held[piece.rank] = value
    if any(piece.is_sum for piece in target.pieces):
        return Element(index, expected.item(), target.value[index].item(), sorted(held), is_sum=True)
    errors = {rank: difference(expected, value, tolerance) for rank, value in held.items()}
    furthest = max(errors, key=lambda rank: errors[rank].absolute)
    wrong = sorted(rank for rank in errors if errors[rank].count)
    if not wrong:  # the replicas conflict, or the element fails only as a part of a lost token, feature or head
        wrong = sorted(rank for rank in errors if errors[rank].absolute == errors[furthest].absolute)
    return Element(index, expected.item(), held[furthest].item(), wrong, is_sum=False)


def _conflict_text(conflict: Conflict) -> str:
    first, second = conflict.ranks
    values = " and ".join(map(number_text, conflict.values))
    return f"the replicas on ranks {first} and {second} differ: element {list(conflict.element)} is {values}"


def number_text(value: complex) -> str:
    return str(value) if isinstance(value, int) else f"{value:.8g}"
