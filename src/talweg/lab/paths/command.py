"""The arguments and output of `talweg paths`."""

import argparse
import math
import re
from dataclasses import replace
from pathlib import Path

from talweg.lab.errors import InputError
from talweg.lab.optimizer_spec import RULE_SYNTAX, parse_spec
from talweg.lab.output import DEFAULT_OUTPUT_DIRECTORY, find_unused_path, format_columns
from talweg.lab.paths.surfaces import SURFACES, Surface, find_surface
from talweg.lab.paths.trajectories import Trajectory, compute_trajectories

FILE_SUFFIXES = (".png", ".svg", ".gif")
MAX_STEPS = 100_000
MAX_RULES = 20
MAX_MAGNITUDE = 1e50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `talweg paths` to `parser`."""
    # By default argparse reads `--start -2,1` and the formula `-cos(x)` as options.
    parser._negative_number_matcher = re.compile("-[^-]")
    add_argument = parser.add_argument
    add_argument(
        "surface",
        nargs="?",
        default="ravine",
        help=f'{", ".join(SURFACES)}, or a formula such as "x^2 + 10y^2" (default: %(default)s)',
    )
    add_argument("--rule", action="append", help=f"{RULE_SYNTAX}; repeatable. A missing lr is tuned")
    add_argument("--start", type=_parse_numbers, metavar="X,Y", help="the initial point")
    add_argument("--steps", type=int, metavar="N", help="the number of steps")
    add_argument("--noise", type=float, default=0.0, metavar="SD", help="add normal noise to the gradients")
    add_argument(
        "--seed", type=int, default=0, metavar="N", help="the seed of the noise, shared by all rules"
    )
    add_argument("--view", type=_parse_numbers, metavar="X0,X1,Y0,Y1", help="the axis limits")
    add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help=f"{', '.join(FILE_SUFFIXES)} (default: a PNG in {DEFAULT_OUTPUT_DIRECTORY})",
    )


def run_command(args: argparse.Namespace) -> None:
    """Write the plot, and print where each trajectory ended."""
    surface = _make_surface(args)
    output_path = _choose_output_path(args.out)
    _check_range("--noise", args.noise, 0, MAX_MAGNITUDE)
    _check_range("--seed", args.seed, 0, math.inf)
    rules = args.rule or surface.rules
    if len(rules) > MAX_RULES:
        raise InputError(f"a plot shows at most {MAX_RULES} rules, got {len(rules)}")
    specs = [parse_spec(text) for text in rules]

    from talweg.lab.paths.plot import TrajectoryPlot

    trajectories = compute_trajectories(surface, specs, args.noise, args.seed)
    plot = TrajectoryPlot(surface, trajectories, f"gradient noise {args.noise:g}" if args.noise else "")
    content = plot.encode_image(output_path.suffix.lower().removeprefix("."))
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_bytes(content)

    rows = [(trajectory.spec.label, _format_outcome(trajectory)) for trajectory in trajectories]
    print(*format_columns(rows), f"wrote {output_path}", sep="\n")


def _format_outcome(trajectory: Trajectory) -> str:
    coordinates = ", ".join(f"{value:.4g}" for value in trajectory.points[-1])
    return trajectory.termination_reason or f"f({coordinates}) = {trajectory.losses[-1]:.4g}"


def _make_surface(args: argparse.Namespace) -> Surface:
    surface = find_surface(args.surface, args.start)
    if args.steps is not None:
        _check_range("--steps", args.steps, 1, MAX_STEPS)
        surface = replace(surface, steps=args.steps)
    if args.view:
        view = tuple(zip(args.view[::2], args.view[1::2]))
        if len(args.view) != 2 * len(surface.start) or any(low >= high for low, high in view):
            variables = " and then ".join(surface.formula.variables)
            raise InputError(
                f"--view needs a lower and a greater upper limit for {variables}, got {args.view}"
            )
        surface = replace(surface, view=view)
    return surface


def _choose_output_path(requested_path: Path | None) -> Path:
    if requested_path is None:
        return find_unused_path(DEFAULT_OUTPUT_DIRECTORY / "paths.png")
    if requested_path.suffix.lower() not in FILE_SUFFIXES:
        raise InputError(f"--out must end in one of {', '.join(FILE_SUFFIXES)}, got {str(requested_path)!r}")
    return requested_path


def _check_range(option: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise InputError(f"{option} must be from {low:g} to {high:g}, got {value}")


def _parse_numbers(text: str) -> tuple[float, ...]:
    items = re.split(r"\s*,\s*|\s+", text.replace("−", "-").strip("()[] "))
    try:
        numbers = tuple(map(float, items))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers separated by commas, got {text!r}") from None
    if not all(abs(number) <= MAX_MAGNITUDE for number in numbers):
        raise argparse.ArgumentTypeError(f"expected numbers within ±{MAX_MAGNITUDE:g}, got {text!r}")
    return numbers
