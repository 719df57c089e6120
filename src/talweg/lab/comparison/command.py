"""The arguments and output of `talweg compare`."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from talweg import lab
from talweg.lab.errors import InputError, check_positive_integer
from talweg.lab.object_loader import ObjectReference, format_user_error, parse_reference
from talweg.lab.optimizer_spec import RULE_SYNTAX, parse_spec
from talweg.lab.output import DEFAULT_OUTPUT_DIRECTORY

if TYPE_CHECKING:
    from talweg.lab import Comparison, Problem


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `talweg compare` to `parser`."""
    parser.epilog = "With no arguments, a standard set of rules trains a small network on handwritten digits."
    add_argument = parser.add_argument
    add_argument(
        "problem",
        nargs="?",
        metavar="text|FILE.py:NAME",
        help="the built-in language model, or a talweg.lab.Problem, or a function that returns one",
    )
    add_argument(
        "--data", type=Path, metavar="PATH", help="a directory of MNIST-format files; for text, a file"
    )
    add_argument(
        "--hidden", type=_parse_widths, metavar="N,N", help="hidden widths (128; with --data, 500,300)"
    )
    add_argument("--rule", action="append", help=f"{RULE_SYNTAX}; repeatable")
    add_argument("--tune", action="store_true", help="search for each rule's learning rate first")
    add_argument(
        "--schedule",
        choices=("linear", "cosine", "constant"),
        default="linear",
        help="the learning rate's decay after a warm-up, or constant (default: linear)",
    )
    add_argument(
        "--epochs", type=_parse_count, metavar="N", help="passes over the data (default: the problem's)"
    )
    add_argument("--steps", type=_parse_count, metavar="N", help="optimizer steps, instead of --epochs")
    add_argument("--batch-size", type=_parse_batch_size, metavar="N|full", help="samples per step")
    add_argument("--seeds", type=_parse_count, default=1, metavar="N", help="runs of each rule (default: 1)")
    add_argument("--target-loss", type=float, metavar="X", help="time the runs to this validation loss")
    add_argument("--device", default="cpu", help="such as cuda or mps (default: cpu)")
    add_argument(
        "--out",
        type=Path,
        default=DEFAULT_OUTPUT_DIRECTORY,
        metavar="DIR",
        help="the output directory (default: %(default)s)",
    )
    add_argument("--json", action="store_true", help="print JSON instead of the table")


def run_command(args: argparse.Namespace) -> None:
    """Run the comparison, and print and save the runs that finish."""
    reference = _parse_problem_reference(args)
    specs = None if args.rule is None else [parse_spec(text) for text in args.rule]

    from talweg.lab.comparison.runner import ComparisonRunner, override_budget
    from talweg.lab.comparison.training import Trainer

    with _guard_user_code(reference):
        problem = _load_builtin_problem(args) if reference is None else _load_user_problem(reference)
        trainer = Trainer(override_budget(problem, args.epochs, args.steps, args.batch_size), args.device)
        runner = ComparisonRunner(trainer, specs, args.schedule, args.seeds, args.tune, args.target_loss)
    _check_writable(args.out)
    try:
        with _guard_user_code(reference):
            runner.run_comparison(show_progress=True)
    finally:
        if runner.comparison.entries or runner.comparison.interrupted:
            _save_and_print(runner.comparison, args)
    if runner.comparison.interrupted:
        raise KeyboardInterrupt


def _parse_problem_reference(args: argparse.Namespace) -> ObjectReference | None:
    """Return the location of the user's problem, or None for a built-in problem."""
    if args.problem == "text" and args.hidden is not None:
        raise InputError("--hidden sets the layers of the built-in image network; omit it with text")
    if args.problem in (None, "text"):
        return None
    reference, remainder = parse_reference(args.problem)
    if reference is None or remainder:
        raise InputError(
            f"expected the problem text or file.py:name, got {args.problem!r}; "
            "name rules with --rule, and data with --data"
        )
    if args.data is not None or args.hidden is not None:
        raise InputError("--data and --hidden describe the built-in network; omit them with your own problem")
    return reference


def _load_builtin_problem(args: argparse.Namespace) -> "Problem":
    if args.problem == "text":
        return lab.text(args.data)
    options = {} if args.hidden is None else {"hidden": args.hidden}
    return lab.digits(**options) if args.data is None else lab.mnist(args.data, **options)


def _load_user_problem(reference: ObjectReference) -> "Problem":
    name = f"{reference.path.name}:{reference.name}"
    problem_or_factory = reference.load_object()
    problem = problem_or_factory() if callable(problem_or_factory) else problem_or_factory
    if not isinstance(problem, lab.Problem):
        raise InputError(f"{name} gives a {type(problem).__name__}, expected a talweg.lab.Problem")
    return replace(problem, name=problem.name or name)


@contextmanager
def _guard_user_code(reference: ObjectReference | None) -> Iterator[None]:
    """Redirect stdout to stderr, and convert the exceptions of a user's problem to `InputError`."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Exception as error:
        if reference is None or isinstance(error, InputError):
            raise
        raise InputError(f"could not train {format_user_error(error, reference.path)}") from error


def _check_writable(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(f"cannot write results in the directory {directory}: {error.strerror}") from None


def _save_and_print(comparison: "Comparison", args: argparse.Namespace) -> None:
    try:
        if comparison.entries:
            print("Saved", " and ".join(map(str, comparison.save(args.out))), file=sys.stderr)
    finally:  # print the results even if the disk is full
        print(comparison.to_json() if args.json else comparison)


def _parse_count(text: str, expected: str = "a positive integer") -> int:
    try:
        return check_positive_integer("the argument", int(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}") from None


def _parse_batch_size(text: str) -> int | str:
    return "full" if text.lower() == "full" else _parse_count(text, "'full' or a positive integer")


def _parse_widths(text: str) -> list[int]:
    return [
        _parse_count(item, "positive integers, such as 500,300") for item in text.split(",") if item.strip()
    ]
