"""The `sharded` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from sharded.cli import compare, generate, info, plan
from sharded.errors import CollectiveError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="sharded", description="Run PyTorch models split across ranks.")
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, command in ("compare", compare), ("generate", generate), ("info", info), ("plan", plan):
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as with `| head`
        return 141
    except (OSError, ValueError, ImportError, CollectiveError) as error:
        points_at_input = str(error).endswith("^")
        print("sharded:", error if points_at_input else " ".join(str(error).split()), file=sys.stderr)
        return 2
