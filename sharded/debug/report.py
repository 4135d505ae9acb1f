"""A comparison as text, as JSON or as a plot."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sharded.debug.comparison import Comparison, Element, Verdict, number_text
from sharded.debug.losses import box_text
from sharded.debug.pieces import ranks_text

JSON_VERSION = 1
_STATUSES = "match", "differs", "missing", "unusable", "skipped"
_MARKERS = {"match": "C0o", "differs": "C3X", "missing": "C1v", "unusable": "C7s"}  # matplotlib's colour and shape
_MOST_TICKS = 90


def as_text(comparison: Comparison) -> str:
    lines = [*_headline(comparison), "", *_table(comparison.verdicts), ""]
    lines += [f"unusable: {path}: {reason}" for path, reason in comparison.misnamed.items()]
    lines += [f"ignored: {path} is not a .pt file" for path in comparison.ignored]
    counts = _counts(comparison)
    lines.append(", ".join(f"{status}: {count}" for status, count in counts.items() if count))
    return "\n".join(map(_escaped, lines))


def _escaped(line: str) -> str:
    """Names come from files, and must not steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)


def _counts(comparison: Comparison) -> dict[str, int]:
    counts = Counter(verdict.status for verdict in comparison.verdicts)
    counts["unusable"] += len(comparison.misnamed)
    return {status: counts[status] for status in _STATUSES}


def _headline(comparison: Comparison) -> Iterator[str]:
    first = comparison.first_divergence
    if not first:
        count = _counts(comparison)["match"]
        noun = "tensor" if count == 1 else "tensors"
        yield f"No divergence in {count} {noun}."
        if sums := sum(verdict.matches_as_sum for verdict in comparison.verdicts):
            yield f"  But {sums} of them matched only with the ranks' pieces added up, as before an all-reduce."
        return
    lead = "First divergence" if first.status == "differs" else f"First {first.status} tensor"
    yield f"{lead}: {first.label}, at step {first.key.step}"
    if worst := first.worst:
        where = "summed over" if worst.is_sum else "on"
        yield (
            f"  worst element: {list(worst.at)}, {where} {ranks_text(worst.ranks)}, "
            f"is {number_text(worst.target)}; the baseline has {number_text(worst.baseline)}"
        )
    if first.failing and first.tolerance is not None and first.shape is not None:
        rtol, atol = first.tolerance
        size = math.prod(first.shape)
        verb = "are lost or exceed" if first.lost else "exceed"
        yield f"  {first.failing:,} of {size:,} elements {verb} rtol={rtol:.3g}, atol={atol:.3g}"
    for name, ranks in first.weights.items():
        yield f"  its {name} differs from the baseline's on {ranks_text(ranks)}"
    if first.lost and first.shape is not None:
        yield f"  lost: {box_text(first.lost, first.shape)}, where most elements are off by over a third"
    for note in first.notes:
        yield f"  {note}"


def _dtype(verdict: Verdict) -> str | None:
    return str(verdict.dtype).removeprefix("torch.") if verdict.dtype else None


def _error_text(error: float | None) -> str:
    return "-" if error is None else f"{error:.2e}"


def _row(verdict: Verdict) -> list[str]:
    shape = "-" if verdict.shape is None else str(list(verdict.shape))
    dtype = _dtype(verdict)
    result = verdict.status
    if verdict.notes:
        result += f" ({'; '.join(verdict.notes)})"
    return [
        str(verdict.key.step),
        verdict.label,
        shape,
        "-" if dtype is None else dtype,
        _error_text(verdict.absolute),
        _error_text(verdict.relative),
        result,
    ]


def _table(verdicts: list[Verdict]) -> Iterator[str]:
    header = ["step", "name", "shape", "dtype", "abs error", "rel error", "result"]
    rows = [header, *map(_row, verdicts)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(header) - 1)]
    for *cells, result in rows:  # the last column is not padded
        padded = [cell.ljust(width) for cell, width in zip(cells, widths, strict=True)]
        yield "  ".join([*padded, result])


def as_json(comparison: Comparison) -> str:
    first = comparison.first_divergence
    report = {
        "version": JSON_VERSION,
        "match": comparison.exit_status == 0,
        "counts": _counts(comparison),
        "first_divergence": None if first is None else _entry(first),
        "tensors": [_entry(verdict) for verdict in comparison.verdicts],
        "misnamed_files": [str(path) for path in comparison.misnamed],
        "ignored_files": [str(path) for path in comparison.ignored],
    }
    return json.dumps(report, indent=2, allow_nan=False)


def _entry(verdict: Verdict) -> dict[str, Any]:
    rtol, atol = (None, None) if verdict.tolerance is None else verdict.tolerance
    return {
        **verdict.key._asdict(),
        "tags": dict(verdict.key.tags),
        "status": verdict.status,
        "notes": verdict.notes,
        "shape": verdict.shape,
        "dtype": _dtype(verdict),
        "abs_error": _json_number(verdict.absolute),
        "rel_error": _json_number(verdict.relative),
        "rtol": _json_number(rtol),
        "atol": _json_number(atol),
        "failing_elements": verdict.failing,
        "worst": None if verdict.worst is None else _element_entry(verdict.worst),
        "lost": None if verdict.lost is None else [[span.start, span.stop] for span in verdict.lost],
        "differing_weights": verdict.weights,
    }


def _element_entry(element: Element) -> dict[str, Any]:
    return {
        "index": element.at,
        "baseline": _json_number(element.baseline),
        "target": _json_number(element.target),
        "ranks": element.ranks,
        "summed": element.is_sum,
    }


def _json_number(number: complex | None) -> Any:
    """JSON has no NaN, infinity or complex number, so those become text."""
    if number is None:
        return None
    if isinstance(number, complex) or not math.isfinite(number):
        return str(number)
    return number


def new_figure(path: Path) -> Any:
    """Makes an empty figure. Call it first: it raises if the plot can't be saved, and comparing takes time."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("--plot needs matplotlib: install it, or this package's extra [plot]") from None
    figure = Figure(figsize=(12, 6), layout="constrained")
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"--plot: {path} must end in an image format's suffix, such as .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise ValueError(f"--plot: the folder {path.parent} doesn't exist")
    return figure


def plot(comparison: Comparison, figure: Any) -> None:
    """Draws each tensor's relative error, in execution order.

    Errors of zero lie on the lower edge, and failures that have no error on the upper.
    """
    verdicts = comparison.verdicts
    axes = figure.subplots()
    errors = [verdict.relative for verdict in verdicts if verdict.relative and math.isfinite(verdict.relative)]
    low = min(errors, default=1e-8) / 10
    high = max(errors, default=1e-1) * 10
    for status, marker in _MARKERS.items():
        positions = []
        heights = []
        for position, verdict in enumerate(verdicts):
            if verdict.status == status:
                positions.append(position)
                heights.append(high if verdict.relative is None else min(max(verdict.relative, low), high))
        if positions:
            axes.plot(positions, heights, marker, label=status, markersize=5, clip_on=False)
    axes.set(yscale="log", ylim=(low, high), ylabel="relative error", xlabel="tensor, in execution order")
    axes.set_title(next(_headline(comparison)), parse_math=False)
    if first := comparison.first_divergence:
        axes.axvline(verdicts.index(first), color="C3", linestyle=":")
    ticks = range(0, len(verdicts), math.ceil(len(verdicts) / _MOST_TICKS))
    has_several_steps = len({verdict.key.step for verdict in verdicts}) > 1
    labels = []
    for position in ticks:
        label = verdicts[position].label[-40:]
        if has_several_steps:
            label = f"{verdicts[position].key.step}: {label}"
        labels.append(label)
    axes.set_xticks(ticks, labels, rotation=90, fontsize=7, parse_math=False)
    axes.grid(axis="y", alpha=0.3)
    handles, _ = axes.get_legend_handles_labels()
    if handles:
        axes.legend()
