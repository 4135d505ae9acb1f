"""The `sharded` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from sharded.cli import generate, info
from sharded.errors import CollectiveError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="sharded", description="Run PyTorch models split across ranks.")
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, command in ("generate", generate), ("info", info):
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
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print("sharded:", " ".join(str(error).split()), file=sys.stderr)
        return 2
