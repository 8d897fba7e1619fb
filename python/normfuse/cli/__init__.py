"""The `normfuse` command."""

import argparse
import sys
from collections.abc import Sequence

from normfuse.cli import bench, census, check, demo, info


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="normfuse", description="Fused RMSNorm kernels.")
    commands = parser.add_subparsers(required=True, metavar="command")
    for module in (info, check, demo, bench, census):
        name, summary = module.__name__.rpartition(".")[2], module.__doc__
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (RuntimeError, ValueError, OSError) as error:
        print(f"normfuse: {error}", file=sys.stderr)
        return 1
