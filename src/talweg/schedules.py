"""Hyperparameter schedules for `ArrayOptimizer` and `minimize`.

A schedule is a function from the step count `t`, which starts at 1, to a value. Any such function works,
but the ones in this module can also be pickled.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Annotated

from talweg.graph.hyperparameters import Fraction, Hyperparameter, NonNegative, Range

__all__ = ["cosine", "exponential", "inverse_sqrt", "inverse_time", "step", "warmup"]

_Positive = Annotated[float, Range(0, math.inf, "()")]


@dataclass(frozen=True)
class _Schedule:
    """Validates each numeric field against the range in its annotation."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            is_nested_schedule = field.name == "then" and callable(value)
            if not is_nested_schedule:
                Hyperparameter.from_annotation(field.name, 0.0, field.type).validate(value)


@dataclass(frozen=True)
class inverse_time(_Schedule):
    """A schedule that returns start / (1 + decay·(t − 1)).

    This decay is slow enough for SGD to converge (Robbins and Monro 1951).

    Args:
        start: The value at t = 1.
        decay: The decay rate, at least 0.

    Raises:
        TypeError: If an argument is not a number.
        ValueError: If an argument is out of range or not finite.
    """

    start: float
    decay: NonNegative = 1.0

    def __call__(self, t: int) -> float:
        return self.start / (1 + self.decay * (t - 1))


@dataclass(frozen=True)
class inverse_sqrt(_Schedule):
    """A schedule that returns start / √(1 + decay·(t − 1)).

    Args:
        start: The value at t = 1.
        decay: The decay rate, at least 0.

    Raises:
        TypeError: If an argument is not a number.
        ValueError: If an argument is out of range or not finite.
    """

    start: float
    decay: NonNegative = 1.0

    def __call__(self, t: int) -> float:
        return self.start / math.sqrt(1 + self.decay * (t - 1))


@dataclass(frozen=True)
class exponential(_Schedule):
    """A schedule that returns start · factor^((t − 1) / every).

    Its sum is finite, so with it as the learning rate a descent may stall before the minimum.

    Args:
        start: The value at t = 1.
        factor: The multiplier per `every` steps, in [0, 1].
        every: The positive number of steps over which `factor` is applied once.

    Raises:
        TypeError: If an argument is not a number.
        ValueError: If an argument is out of range or not finite.
    """

    start: float
    factor: Fraction
    every: _Positive = 1

    def __call__(self, t: int) -> float:
        return self.start * math.pow(self.factor, (t - 1) / self.every)


@dataclass(frozen=True)
class step(_Schedule):
    """A piecewise constant schedule that returns start · factor^⌊(t − 1) / every⌋.

    Args:
        start: The value at t = 1.
        factor: The multiplier at each change, in [0, 1].
        every: The positive number of steps between changes.

    Raises:
        TypeError: If an argument is not a number.
        ValueError: If an argument is out of range or not finite.
    """

    start: float
    factor: Fraction
    every: _Positive

    def __call__(self, t: int) -> float:
        return self.start * math.pow(self.factor, (t - 1) // self.every)


@dataclass(frozen=True)
class cosine(_Schedule):
    """A cosine annealing schedule, which returns half a cosine period from `start` to `end`.

    Args:
        start: The value at t = 1.
        steps: The positive length of the annealing phase.
        end: The value from t = steps + 1 on.

    Raises:
        TypeError: If an argument is not a number.
        ValueError: If an argument is out of range or not finite.
    """

    start: float
    steps: _Positive
    end: float = 0.0

    def __call__(self, t: int) -> float:
        progress = min((t - 1) / self.steps, 1)
        start_weight = (1 + math.cos(math.pi * progress)) / 2
        return start_weight * self.start + (1 - start_weight) * self.end


@dataclass(frozen=True)
class warmup(_Schedule):
    """A linear warm-up schedule, which returns t / steps times the initial value of `then`, and then `then`.

    Args:
        then: The value after the warm-up: a number, or a schedule whose step count starts at that point.
        steps: The length of the warm-up, at least 0.

    Raises:
        TypeError: If `steps` is not a number, or `then` is neither a number nor callable.
        ValueError: If an argument is out of range or not finite.
    """

    then: float | Callable[[int], float]
    steps: NonNegative

    def __call__(self, t: int) -> float:
        steps_after_warmup = max(t - math.ceil(self.steps), 1)
        value = self.then(steps_after_warmup) if callable(self.then) else self.then
        return value * (t / self.steps) if t < self.steps else value
