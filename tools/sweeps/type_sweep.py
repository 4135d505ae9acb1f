"""Runs one check on each transformers model type. A type that spoils the pool gets the next one a new pool."""

import argparse
from collections import Counter
from collections.abc import Callable
from datetime import timedelta

import sharded
from tools.tiny.models import KINDS, types_of

NOT_PLAIN_EITHER, FAILS, WRONG = "the plain model fails too", "FAILS", "WRONG"


def parser_for(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--kind", choices=list(KINDS), default="causal")
    parser.add_argument("--ranks", type=int, default=2)
    return parser


def reason_of(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    places = [index for index, line in enumerate(lines) if line.startswith("File ")]
    return f"{type(error).__name__}: " + " ".join(lines[:2] + (lines[places[-1] :][:2] if places else []))


def sweep(check: Callable[[str, str], tuple[str, str]], args: argparse.Namespace) -> int:
    """`check` runs on every rank, and gives a verdict and its reason for a type and a kind. Returns the exit status."""
    verdicts: Counter[str] = Counter()
    remaining = args.types or types_of(KINDS[args.kind].auto_class)

    def report(verdict: str, reason: str) -> None:
        verdicts[verdict] += 1
        print(f"{remaining.pop(0)}: {verdict} {reason}", flush=True)

    while remaining:
        try:
            with sharded.Pool(args.ranks, device="cpu", timeout=timedelta(seconds=120)) as pool:
                while remaining:
                    of_ranks = pool.run(check, remaining[0], args.kind)
                    report(*next((each for each in of_ranks if each[0] in (FAILS, WRONG)), of_ranks[0]))
        except Exception as error:
            report(FAILS, reason_of(error))
    print(dict(verdicts))
    return int(verdicts[FAILS] + verdicts[WRONG] > 0)
