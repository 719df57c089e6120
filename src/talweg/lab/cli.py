"""The `talweg` command.

A subcommand is a module with `add_arguments(parser)` and `run_command(args)`. It imports the lab's optional
packages only in `run_command`, so that `--help` is fast and works without them.
"""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from talweg.lab.errors import InputError

COMMANDS = {
    "compare": ("talweg.lab.comparison.command", "train a model with several rules, and compare them"),
    "paths": ("talweg.lab.paths.command", "plot the trajectories of rules on a surface"),
    "explain": ("talweg.lab.explain", "show a rule's formula, source, defaults, state and kernel"),
}
LAB_PACKAGES = {"torch", "matplotlib", "PIL", "rich", "sklearn"}
LAB_INSTALL_COMMAND = "pip install torch matplotlib rich scikit-learn"
EXIT_INVALID_INPUT = 2
EXIT_INTERRUPTED = 130


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _build_parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    """Build the parser. Only the subcommand that `arguments` names is imported."""
    parser = _ArgumentParser(prog="talweg", description="See how optimizers differ, and which suits a model.")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    parser.set_defaults(run_command=lambda _: parser.print_help())
    for name, (module_name, summary) in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        if name in arguments[:1]:
            module = importlib.import_module(module_name)
            module.add_arguments(subparser)
            subparser.set_defaults(run_command=module.run_command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the subcommand in `arguments` (by default `sys.argv[1:]`), and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):  # formulas contain characters that some encodings lack
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = _build_parser(arguments).parse_args(arguments)
        args.run_command(args)
        sys.stdout.flush()
        return 0
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:  # a reader such as `head` has exited; the flush at exit would fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except InputError as error:
        return _report_error(str(error), *getattr(error, "__notes__", ()))
    except OSError as error:
        return _report_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in LAB_PACKAGES:
            raise
        return _report_error(
            f"{arguments[0]} needs {package}, from the lab extra; run: {LAB_INSTALL_COMMAND}"
        )


def _report_error(message: str, *notes: str) -> int:
    print("talweg:", *message.split(), file=sys.stderr)
    for note in notes:
        print(note, file=sys.stderr)
    return EXIT_INVALID_INPUT
