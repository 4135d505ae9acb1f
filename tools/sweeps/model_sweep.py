"""Builds each transformers model type tiny, splits it over ranks, and compares it with the plain model.

Usage: python -m tools.sweeps.model_sweep [TYPE ...] [--kind KIND ...] [--ranks 2 3] [--sample N --seed S] [--in-memory]
It exits with 1 if any type gives a wrong answer or hangs. tools/tables/model_table.py explains the verdicts.
"""

import argparse
import json
import random
import re
import signal
import sys
import tempfile
import textwrap
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub.constants
import torch
import torch.distributed as dist
import transformers

import sharded
from tools.sweeps.model_runs import LONG, SHORT, Inputs, Run, decodes_from_cache, run_model
from tools.sweeps.model_verdicts import (
    HANGS,
    NO_PLAIN_MODEL,
    PASSES,
    RAISES,
    VERDICTS,
    WRONG,
    Outcome,
    Report,
    difference,
    judge,
)
from tools.tables import model_table
from tools.tiny.models import KINDS, example_inputs, planned_types, tiny_model, types_of

PAGE = Path(__file__).parents[2] / "docs/model-table.md"
TIMEOUT_SECONDS = 30
# How the pool reports a rank that its alarm ended, and a collective that timed out.
HANG = re.compile(rf"exited with code -{signal.SIGALRM:d}\b|timed? ?out|did not arrive", re.IGNORECASE)


class Case(NamedTuple):
    """What a rank needs to run one model."""

    model_type: str
    auto_class: Any
    folder: str | None  # None stands for a model that is split in memory
    short: Inputs
    long: Inputs
    generates: bool


class Ranks:
    """A pool that is replaced when a failure has spoilt it. One that the caller lends is never closed here."""

    def __init__(self, pool_or_size: sharded.Pool | int, timeout: int) -> None:
        self._pool = pool_or_size if isinstance(pool_or_size, sharded.Pool) else None
        self.size: int = len(self._pool.run(dist.get_rank)) if self._pool else pool_or_size
        self._timeout = timeout
        self._own_pools = ExitStack()

    def run(self, case: Case) -> list[Run]:
        if not self._is_ready():
            self.close()
            pool = sharded.Pool(self.size, device="cpu", timeout=timedelta(seconds=self._timeout))
            self._pool = self._own_pools.enter_context(pool)
            self._pool.run(_set_up_process)
        try:
            return self._pool.run(_run_on_rank, case, 2 * self._timeout)
        except sharded.CollectiveError:
            self._pool = None
            raise

    def _is_ready(self) -> bool:
        try:
            return bool(self._pool and self._pool.run(dist.get_rank))
        except RuntimeError:  # it has closed itself
            return False

    def close(self) -> None:
        self._own_pools.close()


def sweep(
    model_types: Iterable[str],
    ranks: Sequence[sharded.Pool | int] = (2, 3),
    *,
    kind: str = "causal",
    in_memory: bool = False,
    timeout: int = TIMEOUT_SECONDS,
) -> list[Report]:
    """A report for each type. Each item of `ranks` is a running pool on the CPU, or a number of ranks to start."""
    return list(_reports([(kind, model_type) for model_type in model_types], ranks, in_memory, timeout))


def _reports(
    models: Iterable[tuple[str, str]], ranks: Sequence[sharded.Pool | int], in_memory: bool, timeout: int
) -> Iterator[Report]:
    with ExitStack() as stack:
        groups = [stack.enter_context(closing(Ranks(each, timeout))) for each in ranks]
        for kind, model_type in models:
            with tempfile.TemporaryDirectory(prefix="model-sweep-") as folder:
                outcomes = _outcomes(kind, model_type, None if in_memory else folder, groups)
            yield Report(kind, model_type, outcomes)


def _outcomes(kind: str, model_type: str, folder: str | None, groups: Sequence[Ranks]) -> dict[int, Outcome]:
    try:
        case, plain, has_cache = _run_plain_model(kind, model_type, folder)
    except Exception as error:
        return {group.size: _failure(NO_PLAIN_MODEL, error) for group in groups}
    outcomes = {}
    for group in groups:
        try:
            runs = group.run(case)
        except Exception as error:
            hung = isinstance(error, sharded.CollectiveError) and HANG.search(str(error))
            outcomes[group.size] = _failure(HANGS if hung else RAISES, error)
        else:
            outcomes[group.size] = judge(runs, plain, has_cache)
    return outcomes


def _run_plain_model(kind: str, model_type: str, folder: str | None) -> tuple[Case, Run, bool]:
    """Returns the case for the ranks, the run that theirs must match, and whether the model decodes from a cache."""
    auto_class, generates = KINDS[kind]
    model = tiny_model(model_type, auto_class)
    short, long = example_inputs(model, SHORT), example_inputs(model, LONG)
    with torch.no_grad():
        as_built = model(**short).logits
    if folder:
        model.save_pretrained(folder)
        if type(model.config) not in auto_class._model_mapping:  # the text part of a model that has several parts
            auto_class = type(model)
        model = auto_class.from_pretrained(folder)
    plain = run_model(model, short, long, generates)
    if difference(plain.results["logits of the short batch"], as_built):
        raise ValueError("its logits are NaN, or change from call to call or when it is saved and loaded")
    case = Case(model_type, auto_class, folder, short, long, generates)
    return case, plain, generates and decodes_from_cache(model, short)


def _run_on_rank(case: Case, seconds: int) -> Run:
    signal.alarm(seconds)  # ends a rank that is stuck outside any collective
    try:
        rank = dist.get_rank()
        torch.manual_seed(1 + rank)
        if case.folder:
            model = sharded.from_pretrained(case.folder, auto_class=case.auto_class)
        else:  # rank 0 has the plain model's weights, which the others must take over
            model = sharded.parallelize(tiny_model(case.model_type, case.auto_class, seed=rank))
        return run_model(model, case.short, case.long, case.generates)
    finally:
        signal.alarm(0)


def _failure(verdict: str, error: Exception) -> Outcome:
    cause = textwrap.shorten(f"{type(error).__name__}: {error}", 200, placeholder=" ...")
    return Outcome(verdict, cause, traceback="".join(traceback.format_exception(error)))


def _set_up_process() -> None:
    torch.set_num_threads(1)  # threads only slow a tiny model down
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # importing some models asks the hub for kernels
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()


def _print_report(report: Report, verbose: bool) -> None:
    cells = []
    for size, outcome in report.outcomes.items():
        figures = f" ({outcome.share:.0%} held, {outcome.collectives} collectives)" if outcome.share else ""
        cells.append(f"{size} ranks: {outcome.verdict}{figures}")
    failures = {outcome.cause: outcome.traceback for outcome in report.outcomes.values() if outcome.verdict != PASSES}
    print(f"{report.kind} {report.model_type:<28}", " | ".join([*cells, *list(failures)[:1]]), flush=True)
    if verbose:
        for cause, details in failures.items():
            print(textwrap.indent(details or cause, "    "), flush=True)


def _as_json(report: Report) -> dict[str, Any]:
    outcomes = {size: outcome._asdict() for size, outcome in report.outcomes.items()}
    return report._asdict() | {"verdict": report.verdict, "outcomes": outcomes}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="by default, all types of the kinds")
    parser.add_argument("--kind", nargs="+", choices=[*KINDS, "all"], default=["causal"])
    parser.add_argument("--planned", action="store_true", help="only the types with a plan in transformers")
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 3])
    parser.add_argument("--sample", type=int, metavar="N", help="only a random choice of N types")
    parser.add_argument("--seed", type=int, default=0, help="for that choice")
    parser.add_argument("--in-memory", action="store_true", help="use parallelize instead of saving and loading")
    parser.add_argument("--timeout", type=int, default=TIMEOUT_SECONDS, help="seconds that a rank waits for another")
    parser.add_argument("--verbose", action="store_true", help="also print tracebacks")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the reports there")
    parser.add_argument("--write-docs", action="store_true", help="write docs/model-table.md; needs --kind all")
    return parser


def _chosen_models(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[tuple[str, str]]:
    """Pairs of a kind and a model type."""
    if args.write_docs and ("all" not in args.kind or args.types or args.planned or args.sample or args.in_memory):
        parser.error("--write-docs needs a whole sweep from files: --kind all, and no choice of types")
    if min(*args.ranks, args.timeout) < 1 or (args.sample is not None and args.sample < 1):
        parser.error("--ranks, --timeout and --sample must be at least 1")
    kinds = list(KINDS) if "all" in args.kind else args.kind
    models = [(kind, model_type) for kind in kinds for model_type in types_of(KINDS[kind].auto_class)]
    if unknown := set(args.types) - {model_type for _, model_type in models}:
        parser.error(f"not a type of the kind {' or '.join(kinds)}: {', '.join(sorted(unknown))}")
    for wanted in filter(None, [args.types, args.planned and planned_types()]):
        models = [(kind, model_type) for kind, model_type in models if model_type in wanted]
    if args.sample and args.sample < len(models):
        models = sorted(random.Random(args.seed).sample(models, args.sample), key=models.index)
    return models


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    _set_up_process()
    reports = []
    for report in _reports(_chosen_models(parser, args), args.ranks, args.in_memory, args.timeout):
        reports.append(report)
        _print_report(report, args.verbose)
    for group, counts in model_table.count_verdicts(reports).items():
        print(f"{group} ({counts.total()}):", ", ".join(f"{each}: {counts[each]}" for each in VERDICTS if counts[each]))
    if args.json:
        args.json.write_text(json.dumps([_as_json(report) for report in reports], indent=1) + "\n")
    if args.write_docs:
        PAGE.write_text(model_table.render(reports))
    sys.exit(any(report.verdict in (WRONG, HANGS) for report in reports))


if __name__ == "__main__":
    main()
