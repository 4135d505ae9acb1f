"""The `sharded` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from sharded.cli import compare, fit, generate, info, plan
from sharded.errors import CollectiveError

_COMMANDS = {"compare": compare, "fit": fit, "generate": generate, "info": info, "plan": plan}
_KEPT = 400  # characters at each end of a message


def _one_line(message: str) -> str:
    """A message may quote an argument of any length, so a long one loses its middle."""
    line = " ".join(message.split())
    return line if len(line) <= 2 * _KEPT else f"{line[:_KEPT]} ... {line[-_KEPT:]}"


class _Parser(argparse.ArgumentParser):
    """Reports a bad argument in one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {_one_line(message)} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="sharded", description="Run PyTorch models split across ranks.")
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except KeyboardInterrupt:
        return 130  # as a shell reports SIGINT
    except BrokenPipeError:  # as with `| head`
        return 141  # as a shell reports SIGPIPE
    except (OSError, ValueError, ImportError, CollectiveError) as error:
        message = str(error)
        if not message.endswith("^"):  # a caret that points at the input needs its lines and spaces
            message = _one_line(message)
        print("sharded:", message, file=sys.stderr)
        return 2
