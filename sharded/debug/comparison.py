"""Compares two dumps tensor by tensor, and keeps only the verdicts."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from sharded.debug import checksums, reading
from sharded.debug.closeness import Tolerance, difference
from sharded.debug.files import DumpFile
from sharded.debug.pieces import Conflict, Index, Whole
from sharded.debug.reading import Dump, Key, Loaded
from sharded.debug.unshard import MissingRank


class Element(NamedTuple):
    at: Index
    baseline: complex
    target: complex
    ranks: list[int]  # of the target: those that hold a wrong value, or a term of the sum
    is_sum: bool


@dataclass(slots=True)
class Verdict:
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
    weights: dict[str, list[int]] = field(default_factory=dict)  # the module's that differ, and on which ranks
    stage: int = 0

    @property
    def label(self) -> str:
        notes = [f"{tag}={value}" for tag, value in self.key.tags if value != "disabled"]
        notes += [f"call {self.key.call + 1}"] * (self.key.call > 0)
        return self.key.name + (f" ({', '.join(notes)})" if notes else "")


class Comparison(NamedTuple):
    verdicts: list[Verdict]  # in execution order
    misnamed: dict[Path, str]
    ignored: list[Path]

    @property
    def first_divergence(self) -> Verdict | None:
        """A tensor that is missing or unusable leads only if none differs."""
        failed = [verdict for verdict in self.verdicts if verdict.status not in ("match", "skipped")]
        return min(failed, key=lambda verdict: verdict.status != "differs", default=None)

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
    dumps = Dump(baseline), Dump(target)
    expected, found = dumps[0].tensors(dumps[1]), dumps[1].tensors(dumps[0])
    keys = [key for key in _execution_order(expected, found) if not pattern or pattern.search(Verdict(key).label)]
    if pattern and not keys:
        raise ValueError(f"the filter '{pattern.pattern}' matches no tensor's name")
    verdicts: list[Verdict] = []
    weights: dict[str | None, dict[str, list[int]]] = {}
    for key in keys:
        progress(len(verdicts), len(keys))
        verdicts.append(_judge(key, expected.get(key), found.get(key), tolerance, weights))
        if key not in expected and len(verdicts) > 1:
            verdicts[-1].stage = verdicts[-2].stage
    progress(len(keys), len(keys))
    verdicts.sort(key=lambda verdict: (verdict.key.step, verdict.stage))  # each stage counts its dumps from 1
    return Comparison(verdicts, dumps[0].misnamed | dumps[1].misnamed, dumps[0].ignored + dumps[1].ignored)


def _execution_order(expected: dict[Key, list[DumpFile]], found: dict[Key, list[DumpFile]]) -> list[Key]:
    """The baseline's order. A tensor that only the target has follows its predecessor there."""

    def in_order(tensors: dict[Key, list[DumpFile]]) -> list[Key]:
        return sorted(tensors, key=lambda key: (key.step, tensors[key][0].dump_index))

    places = {key: (place, 0) for place, key in enumerate(in_order(expected))}
    previous = (-1, 0)
    for key in in_order(found):
        previous = places.setdefault(key, (previous[0], previous[1] + 1))
    return sorted(places, key=lambda key: (key.step, places[key]))


def _judge(
    key: Key,
    expected: list[DumpFile] | None,
    found: list[DumpFile] | None,
    tolerance: Tolerance,
    weights: dict[str | None, dict[str, list[int]]],
) -> Verdict:
    """`weights` remembers which weights differ for each module, as only its first output has their checksums."""
    verdict = Verdict(key)
    sides: list[tuple[Loaded, Whole | None]] = []
    for run, files in ("baseline", expected), ("target", found):
        try:
            if not files:
                raise MissingRank("there is no such tensor")
            loaded = reading.load(files)
            verdict.stage = loaded.stage if run == "baseline" else verdict.stage
            sides.append((loaded, Whole(loaded.pieces, tolerance) if loaded.pieces else None))
        except (ValueError, RuntimeError, TypeError) as error:  # torch raises the last two for exotic dtypes
            missing = isinstance(error, MissingRank) and verdict.status != "unusable"
            verdict.status = "missing" if missing else "unusable"
            verdict.notes.append(f"{run}: {error}")
    if len(sides) < 2:
        return verdict
    (old, baseline), (new, target) = sides
    if baseline is None or target is None:
        verdict.status = "skipped" if baseline is target else "unusable"
        verdict.notes += [
            f"{files[0].path} holds no tensor"
            for files, whole in ((expected, baseline), (found, target))
            if files and not whole
        ]
        return verdict
    try:
        if new.checksums:
            weights[new.module] = checksums.differing(old.checksums, new.checksums)
        _compare_values(verdict, baseline, target, tolerance)
    except (ValueError, RuntimeError) as error:
        verdict.status = "unusable"
        verdict.notes.append(str(error))
    if verdict.status == "differs":
        verdict.weights = weights.get(new.module, {})
    return verdict


def _compare_values(verdict: Verdict, baseline: Whole, target: Whole, tolerance: Tolerance) -> None:
    expected, found = baseline.value, target.value
    verdict.shape, verdict.dtype = tuple(found.shape), found.dtype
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
    verdict.absolute, verdict.relative, verdict.failing = errors.absolute, errors.relative, errors.count
    verdict.tolerance = Tolerance(errors.rtol, errors.atol)
    index = errors.worst
    if target.conflict and target.conflict.error > errors.absolute:
        verdict.absolute, index = target.conflict.error, target.conflict.element
    if index is not None:
        verdict.status, verdict.worst = "differs", _element(index, baseline, target, verdict.tolerance)


def _element(index: Index, baseline: Whole, target: Whole, tolerance: Tolerance) -> Element:
    expected = baseline.value[index]
    held = {piece.rank: value for piece in target.pieces if (value := piece.element(index)) is not None}
    if any(piece.is_sum for piece in target.pieces):
        return Element(index, expected.item(), target.value[index].item(), sorted(held), True)
    errors = {rank: difference(expected, value, tolerance) for rank, value in held.items()}
    furthest = max(errors, key=lambda rank: errors[rank].absolute)
    wrong = sorted(rank for rank in errors if errors[rank].count) or [furthest]
    return Element(index, expected.item(), held[furthest].item(), wrong, False)


def _conflict_text(conflict: Conflict) -> str:
    (a, b), values = conflict.ranks, " and ".join(map(number_text, conflict.values))
    return f"the replicas on ranks {a} and {b} differ: element {list(conflict.element)} is {values}"


def number_text(value: complex) -> str:
    return str(value) if isinstance(value, int) else f"{value:.8g}"
