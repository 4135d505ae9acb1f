"""Sums up the reports of tools/sweeps/model_sweep.py: as counts, and as the page docs/model-table.md."""

import textwrap
from collections import Counter
from collections.abc import Sequence

import transformers

from tools.sweeps.model_verdicts import NO_PLAIN_MODEL, PASSES, VERDICTS, Outcome, Report
from tools.tiny.models import planned_types

INTRODUCTION = """\
# Model types

<!-- Written by `python -m tools.sweeps.model_sweep --kind all --write-docs`. -->

This page says which model types of transformers {version} can be [split](models.md). Each type is built tiny with
random weights, saved, loaded with `sharded.from_pretrained`, and compared with the plain model in fp32 on the CPU.
A model that takes sound beside its text gets only text.

| Verdict | Meaning |
|---|---|
| passes | The logits match to within 1e-4 of the largest one, and greedy decoding gives the same tokens. |
| falls back | The results match, but an op without a [sharding rule](ops.md) gathers its operands. |
| gathers | The results match, but a step moves a weight, or moves more as the context grows. |
| raises | Loading or running the split model raises an error. |
| WRONG, hangs | The results differ, or never come. |
| no plain model | The tiny model can't be built or run even in one process, so the type is untested. |

A type gets its worst verdict on {ranks} ranks. The percentage after a type is the share of the parameters' bytes on the
fullest of {most} ranks. It is higher than at full size, since a tiny model's few heads and experts divide badly.
"""


def count_verdicts(reports: Sequence[Report]) -> dict[str, Counter[str]]:
    """For the causal types that have a plan in transformers, and for each kind."""
    planned = set(planned_types())
    counts: dict[str, Counter[str]] = {"causal, with a plan in transformers": Counter()}
    for report in reports:
        counts.setdefault(report.kind, Counter())[report.verdict] += 1
        if report.kind == "causal" and report.model_type in planned:
            counts["causal, with a plan in transformers"][report.verdict] += 1
    return {group: counted for group, counted in counts.items() if counted}


def render(reports: Sequence[Report]) -> str:
    *fewer, most = sorted(reports[0].outcomes)
    ranks = f"{', '.join(map(str, fewer))} and {most}" if fewer else most
    sections = [INTRODUCTION.format(version=transformers.__version__, ranks=ranks, most=most), _summary(reports)]
    for kind in dict.fromkeys(report.kind for report in reports):
        sections += _sections_of_kind(kind, [report for report in reports if report.kind == kind], most)
    return "\n".join(sections)


def _summary(reports: Sequence[Report]) -> str:
    counts = count_verdicts(reports)
    verdicts = [verdict for verdict in VERDICTS if any(counted[verdict] for counted in counts.values())]
    rows = [[group, counted.total(), *(counted[each] for each in verdicts)] for group, counted in counts.items()]
    return _table(["Kind", "Types", *verdicts], rows)


def _sections_of_kind(kind: str, reports: Sequence[Report], ranks: int) -> list[str]:
    passing = [f"`{each.model_type}` ({each.outcomes[ranks].share:.0%})" for each in reports if each.verdict == PASSES]
    untested = [f"`{each.model_type}`" for each in reports if each.verdict == NO_PLAIN_MODEL]
    failing = [
        [f"`{each.model_type}`", each.verdict, _cause(_worst_outcome(each))]
        for each in reports
        if each.verdict not in (PASSES, NO_PLAIN_MODEL)
    ]
    sections = [f"## Kind `{kind}`\n"]
    if passing:
        sections.append(_paragraph("These pass", passing))
    if failing:
        sections.append(_table(["Type", "Verdict", "Cause"], failing))
    if untested:
        sections.append(_paragraph("These have no plain model", untested))
    return sections


def _worst_outcome(report: Report) -> Outcome:
    return next(outcome for outcome in report.outcomes.values() if outcome.verdict == report.verdict)


def _cause(outcome: Outcome) -> str:
    return textwrap.shorten(outcome.cause, 100, placeholder=" ...").replace("|", "\\|")


def _paragraph(lead: str, items: Sequence[str]) -> str:
    return textwrap.fill(f"{lead}: {', '.join(items)}.", 120, break_on_hyphens=False) + "\n"


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    first, *rest = [f"| {' | '.join(map(str, row))} |" for row in [header, *rows]]
    return "\n".join([first, "|---" * len(header) + "|", *rest]) + "\n"
