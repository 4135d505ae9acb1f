"""Judges the ranks' runs of a split model against the plain model's run."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tools.sweeps.model_runs import Run

VERDICTS = PASSES, FALLS_BACK, GATHERS, RAISES, WRONG, HANGS, NO_PLAIN_MODEL = (
    "passes",
    "falls back",
    "gathers",
    "raises",
    "WRONG",
    "hangs",
    "no plain model",
)
TOLERANCE = 1e-4  # as a share of the largest logit
# Flags and counts travel too, and the trace rounds. The smallest weight of a tiny model is about this large.
NEGLIGIBLE_BYTES = 64


class Outcome(NamedTuple):
    verdict: str
    cause: str = ""
    share: float | None = None  # of the parameters' bytes, on the fullest rank
    collectives: int | None = None  # in one decode step, or in a short forward if the model doesn't generate
    traceback: str = ""


class Report(NamedTuple):
    kind: str
    model_type: str
    outcomes: dict[int, Outcome]  # for each number of ranks

    @property
    def verdict(self) -> str:
        """The worst one."""
        return max((outcome.verdict for outcome in self.outcomes.values()), key=VERDICTS.index)


def judge(runs: Sequence[Run], plain: Run, has_cache: bool) -> Outcome:
    faults = {
        WRONG: _wrong_result(runs, plain),
        FALLS_BACK: next((message for run in runs for message in run.fallbacks), ""),
        GATHERS: _moved_weights(runs) or (_moved_cache(runs) if has_cache else ""),
    }
    verdict, cause = next(((verdict, cause) for verdict, cause in faults.items() if cause), (PASSES, ""))
    share = max(run.parameter_bytes for run in runs) / plain.parameter_bytes
    return Outcome(verdict, cause, share, max(map(len, runs[0].steps["short"]), default=None))


def difference(found: Tensor, expected: Tensor) -> str:
    """Empty if the two match."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"are {found.dtype} {list(found.shape)}, not {expected.dtype} {list(expected.shape)}"
    if not expected.is_floating_point():
        return "" if found.equal(expected) else f"are {found.tolist()}, not {expected.tolist()}"
    # Forbidden tokens score -inf or nearly so, which must not widen the tolerance.
    scale = expected[expected.abs() < 1e8].abs().max()
    error = (found - expected).where(found != expected, 0).abs().max() / scale
    return "" if error <= TOLERANCE else f"differ by {error:.1e} of the largest"


def _wrong_result(runs: Sequence[Run], plain: Run) -> str:
    for name, expected in plain.results.items():
        for rank, run in enumerate(runs):
            if how := difference(run.results[name], expected):
                return f"on rank {rank}, the {name} {how}"
    return ""


def _moved_cache(runs: Sequence[Run]) -> str:
    growth = _bytes_by_op(runs, "long") - _bytes_by_op(runs, "short")
    return _blame(growth, "more bytes in a step with a longer context")


def _moved_weights(runs: Sequence[Run]) -> str:
    """Twice the batch moves twice the activations, but the same weights."""
    once = _bytes_by_op(runs, "short")
    return _blame(once + once - _bytes_by_op(runs, "doubled"), "bytes in a step whatever the batch is, as of a weight")


def _bytes_by_op(runs: Sequence[Run], batch: str) -> Counter[str]:
    """What all ranks together receive in an average step."""
    received: Counter[str] = Counter()
    for run in runs:
        for step in run.steps[batch]:
            for event in step:
                received[event.op] += event.bytes / len(run.steps[batch])
    return received


def _blame(excess: Counter[str], what: str) -> str:
    op, size = max(excess.items(), key=lambda item: item[1], default=("", 0))
    return f"{op} moves {size:,.0f} {what}" if size >= NEGLIGIBLE_BYTES else ""
