"""The built-in surfaces, and surfaces made from a user's formula."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from talweg.graph.hyperparameters import format_suggestion
from talweg.lab.errors import InputError
from talweg.lab.paths.autodiff import FUNCTIONS, Formula
from talweg.lab.paths.parser import MAX_LENGTH, parse_formula

type Point = tuple[float, ...]


@dataclass(frozen=True)
class Surface:
    """A formula with the default settings of its plot.

    Attributes:
        rules: Specifications in the syntax of `--rule`. A rule without `lr` is tuned.
        view: The (low, high) axis limits of each variable. None fits them to the trajectories.
        minima: The global minima, if they are known.
    """

    text: str
    start: Point = ()
    steps: int = 100
    rules: tuple[str, ...] = ("sgd", "momentum", "nag", "rmsprop", "adam")
    view: tuple[tuple[float, float], ...] | None = None
    minima: tuple[Point, ...] = ()
    name: str = ""

    @functools.cached_property
    def formula(self) -> Formula:
        return parse_formula(self.text)

    def with_start(self, start: Point) -> "Surface":
        """Return a copy that starts at `start`. Its `view` is None if `start` lies outside of it."""
        variables = self.formula.variables
        if len(start) != len(variables):
            raise InputError(
                f"--start needs one number for each variable ({', '.join(variables)}), got {len(start)}"
            )
        if not self.is_finite_at(start):
            location = ", ".join(f"{name} = {value:g}" for name, value in zip(variables, start))
            raise InputError(
                f"the formula has no finite value and gradient at {location}; try another --start"
            )
        is_visible = self.view and all(low < value < high for value, (low, high) in zip(start, self.view))
        return replace(self, start=start, view=self.view if is_visible else None)

    def is_finite_at(self, point: Point) -> bool:
        """Return whether the value and the gradient at `point` are finite."""
        value, gradient = self.formula.evaluate_with_gradient(point)
        return bool(np.isfinite(value) and np.isfinite(gradient).all())


_BUILTIN_SURFACES = (
    Surface(
        "x²/2",
        name="parabola",
        start=(2.0,),
        steps=6,
        rules=("sgd:lr=0.4", "sgd:lr=1.8", "sgd:lr=2.1"),
        view=((-4, 4),),
        minima=((0,),),
    ),
    Surface(
        "x²/2 + 25y²/2",
        name="ravine",
        start=(-9.0, 2.0),
        steps=60,
        rules=("sgd:lr=0.075", "momentum:lr=0.075,momentum=0.6", "nag:lr=0.04,momentum=0.7", "adam:lr=0.4"),
        view=((-10, 3), (-4, 4)),
        minima=((0, 0),),
    ),
    Surface(
        "x² + (y² − 4)²/8",
        name="saddle",
        start=(-2.5, 0.001),
        steps=150,
        rules=("sgd:lr=0.03", "momentum:lr=0.03,momentum=0.8", "rmsprop:lr=0.02", "adam:lr=0.05"),
        view=((-3, 3), (-2.6, 2.9)),
        minima=((0, 2), (0, -2)),
    ),
    Surface(
        "(1 − x)² + 100(y − x²)²",
        name="rosenbrock",
        start=(-1.5, 1.3),
        steps=1000,
        rules=("sgd:lr=0.0005", "momentum:lr=0.0005", "rmsprop:lr=0.005", "adam:lr=0.2"),
        view=((-2, 2), (-0.7, 2.7)),
        minima=((1, 1),),
    ),
    Surface(
        "(1.5 − x + xy)² + (2.25 − x + xy²)² + (2.625 − x + xy³)²",
        name="beale",
        start=(1.0, 1.5),
        steps=400,
        rules=("sgd:lr=0.005", "momentum:lr=0.002", "nag:lr=0.002", "rmsprop:lr=0.02", "adam:lr=0.1"),
        view=((-0.5, 4), (-1.6, 2)),
        minima=((3, 0.5),),
    ),
    Surface(
        "(x² + y²)/15 + sin²x + sin²y",
        name="wells",
        start=(-7.4, 4.3),
        steps=70,
        rules=("sgd:lr=0.05", "momentum:lr=0.1", "rmsprop:lr=0.2", "adam:lr=0.8"),
        view=((-8.5, 5), (-4.5, 5.5)),
        minima=((0, 0),),
    ),
)
SURFACES = {surface.name: surface for surface in _BUILTIN_SURFACES}

# These avoid the axes and diagonals, where many formulas are stationary or undefined.
_DEFAULT_STARTS = ((-2.2, 1.4), (2.2, 1.4), (0.6, 0.3), (1.4, 2.2), (2.2, -1.4), (-2.2, -1.4), (22.0, 14.0))


def find_surface(text: str, start: Point | None = None) -> Surface:
    """Return the built-in surface named `text`, or else the surface of the formula `text`."""
    name = text.strip().lower()
    surface = SURFACES.get(name) or Surface(text)
    try:
        variable_count = len(surface.formula.variables)
    except InputError:
        if name.isascii() and name.isalpha() and name not in FUNCTIONS and len(name) <= MAX_LENGTH:
            raise InputError(f"there is no surface {text!r}; {format_suggestion(name, SURFACES)}") from None
        raise
    start = start or surface.start
    if not start:
        candidates = [point[:variable_count] for point in _DEFAULT_STARTS]
        start = next(filter(surface.is_finite_at, candidates), candidates[0])
    return surface.with_start(start)
