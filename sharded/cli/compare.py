"""Compare two folders of dumps, and show the first tensor that differs."""

import argparse
import math
import os
import re
import reprlib
import sys
from pathlib import Path

from sharded.debug import report
from sharded.debug.closeness import Tolerance
from sharded.debug.comparison import compare

_BAR_WIDTH = 30


def _tolerance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a finite number of at least 0, such as 1e-3, not {text!r}")


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{reprlib.repr(text)} is not a regular expression: {error}") from None


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))  # as in a shell, the name of an unknown user's home stays as it is


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("baseline", type=_path, help="the folder of the run that is right")
    add("target", type=_path, help="the folder of the run to check, on any number of ranks")
    add("--rtol", type=_tolerance, help="the relative tolerance (by default it follows the dtype)")
    add("--atol", type=_tolerance, help="the absolute tolerance (by default it follows the dtype and the values)")
    add("--filter", type=_pattern, metavar="REGEX", help="compare only the tensors whose names contain a match")
    add("--json", action="store_true", help="print the report as JSON")
    add("--plot", type=_path, metavar="FILE", help="also draw the error by layer (needs matplotlib)")
    parser.epilog = "Exits with 0 for a match, 1 for a difference or a missing tensor, and 2 for unusable input."


def _show_progress(done: int, total: int) -> None:
    if not sys.stderr.isatty():
        return
    filled = "#" * (_BAR_WIDTH * done // total)
    line = f"comparing [{filled:{_BAR_WIDTH}}] {done}/{total}"
    if done >= total:
        line = " " * len(line) + "\r"  # erases the bar
    print("\r" + line, end="", file=sys.stderr, flush=True)


def run(args: argparse.Namespace) -> int:
    figure = report.new_figure(args.plot) if args.plot else None
    comparison = compare(args.baseline, args.target, Tolerance(args.rtol, args.atol), args.filter, _show_progress)
    if figure is not None:  # first, so that `| head` doesn't cost the plot
        report.plot(comparison, figure)
        figure.savefig(args.plot)
    print(report.as_json(comparison) if args.json else report.as_text(comparison))
    return comparison.exit_status
