"""A comparison as text, as JSON or as a plot."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sharded.debug.comparison import Comparison, Verdict, number_text
from sharded.debug.pieces import ranks_text

JSON_VERSION = 1
_STATUSES = "match", "differs", "missing", "unusable", "skipped"


def as_text(comparison: Comparison) -> str:
    lines = [*_headline(comparison), "", *_table(comparison.verdicts), ""]
    lines += [f"unusable: {path}: {reason}" for path, reason in comparison.misnamed.items()]
    lines += [f"ignored: {path} is not a .pt file" for path in comparison.ignored]
    counts = _counts(comparison)
    lines.append(", ".join(f"{status}: {count}" for status, count in counts.items() if count))
    # Names come from files, and must not steer the terminal.
    return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)


def _counts(comparison: Comparison) -> dict[str, int]:
    counts = Counter(verdict.status for verdict in comparison.verdicts)
    counts["unusable"] += len(comparison.misnamed)
    return {status: counts[status] for status in _STATUSES}


def _headline(comparison: Comparison) -> Iterator[str]:
    first = comparison.first_divergence
    if not first:
        count = _counts(comparison)["match"]
        yield f"No divergence in {count} tensor{'s' * (count != 1)}."
        return
    lead = "First divergence" if first.status == "differs" else f"First {first.status} tensor"
    yield f"{lead}: {first.label}, at step {first.key.step}"
    if worst := first.worst:
        where = "summed over" if worst.is_sum else "on"
        yield (
            f"  worst element: {list(worst.at)}, {where} {ranks_text(worst.ranks)}, "
            f"is {number_text(worst.target)}; the baseline has {number_text(worst.baseline)}"
        )
    if first.failing and first.tolerance:
        (rtol, atol), size = first.tolerance, math.prod(first.shape or ())
        yield f"  {first.failing:,} of {size:,} elements exceed rtol={rtol:.3g}, atol={atol:.3g}"
    for name, ranks in first.weights.items():
        yield f"  its {name} differs from the baseline's on {ranks_text(ranks)}"
    yield from (f"  {note}" for note in first.notes)


def _dtype(verdict: Verdict) -> str | None:
    return str(verdict.dtype).removeprefix("torch.") if verdict.dtype else None


def _table(verdicts: list[Verdict]) -> Iterator[str]:
    rows = [("step", "name", "shape", "dtype", "abs error", "rel error", "result")]
    for verdict in verdicts:
        shape = "-" if verdict.shape is None else str(list(verdict.shape))
        absolute, relative = (
            "-" if error is None else f"{error:.2e}" for error in (verdict.absolute, verdict.relative)
        )
        result = verdict.status + (f" ({'; '.join(verdict.notes)})" if verdict.notes else "")
        rows.append((str(verdict.key.step), verdict.label, shape, _dtype(verdict) or "-", absolute, relative, result))
    widths = [max(len(row[column]) for row in rows) for column in range(6)]
    for row in rows:
        yield "  ".join([*map(str.ljust, row, widths), row[-1]])


def as_json(comparison: Comparison) -> str:
    first = comparison.first_divergence
    report = {
        "version": JSON_VERSION,
        "match": comparison.exit_status == 0,
        "counts": _counts(comparison),
        "first_divergence": first and _entry(first),
        "tensors": [_entry(verdict) for verdict in comparison.verdicts],
        "misnamed_files": [str(path) for path in comparison.misnamed],
        "ignored_files": [str(path) for path in comparison.ignored],
    }
    return json.dumps(report, indent=2, allow_nan=False)


def _entry(verdict: Verdict) -> dict[str, Any]:
    worst, (rtol, atol) = verdict.worst, verdict.tolerance or (None, None)
    return {
        **verdict.key._asdict(),
        "tags": dict(verdict.key.tags),
        "status": verdict.status,
        "notes": verdict.notes,
        "shape": verdict.shape,
        "dtype": _dtype(verdict),
        "abs_error": _strict(verdict.absolute),
        "rel_error": _strict(verdict.relative),
        "rtol": _strict(rtol),
        "atol": _strict(atol),
        "failing_elements": verdict.failing,
        "worst": worst
        and {
            "index": worst.at,
            "baseline": _strict(worst.baseline),
            "target": _strict(worst.target),
            "ranks": worst.ranks,
            "summed": worst.is_sum,
        },
        "differing_weights": verdict.weights,
    }


def _strict(number: complex | None) -> Any:
    """JSON has no NaN, infinity or complex number, so those become text."""
    return number if number is None or (not isinstance(number, complex) and math.isfinite(number)) else str(number)


def new_figure(path: Path) -> Any:
    """Raises if the plot can't be made, before the comparison has taken its time."""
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
    """Relative error in execution order. Errors of zero lie on the lower edge, and failures with none on the upper."""
    verdicts, axes = comparison.verdicts, figure.subplots()
    errors = [verdict.relative for verdict in verdicts if verdict.relative and math.isfinite(verdict.relative)]
    low, high = min(errors, default=1e-8) / 10, max(errors, default=1e-1) * 10
    for status, style in ("match", "C0o"), ("differs", "C3X"), ("missing", "C1v"), ("unusable", "C7s"):
        points = [
            (at, high if verdict.relative is None else min(max(verdict.relative, low), high))
            for at, verdict in enumerate(verdicts)
            if verdict.status == status
        ]
        if points:
            axes.plot(*zip(*points, strict=True), style, label=status, markersize=5, clip_on=False)
    axes.set(yscale="log", ylim=(low, high), ylabel="relative error", xlabel="tensor, in execution order")
    axes.set_title(next(_headline(comparison)), parse_math=False)
    if first := comparison.first_divergence:
        axes.axvline(verdicts.index(first), color="C3", linestyle=":")
    ticks = range(0, len(verdicts), math.ceil(len(verdicts) / 90))
    steps = len({verdict.key.step for verdict in verdicts}) > 1
    labels = [f"{verdicts[at].key.step}: " * steps + verdicts[at].label[-40:] for at in ticks]
    axes.set_xticks(ticks, labels, rotation=90, fontsize=7, parse_math=False)
    axes.grid(axis="y", alpha=0.3)
    if axes.get_legend_handles_labels()[0]:
        axes.legend()
