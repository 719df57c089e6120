"""Run optimizers on a surface, and choose learning rates whose trajectories are easy to read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from talweg.arrays.optimizer import ArrayOptimizer
from talweg.graph.hyperparameters import HyperparameterError
from talweg.lab.errors import InputError
from talweg.lab.optimizer_spec import OptimizerSpec
from talweg.lab.paths.autodiff import FloatArray
from talweg.lab.paths.surfaces import Surface

CANDIDATE_LRS = [float(f"{digit}e{power}") for power in range(-9, 4) for digit in (1, 2, 5)]
MAX_TUNING_STEPS = 500
_MAX_RELATIVE_MAGNITUDE = 1e9
"""A trajectory ends when a coordinate exceeds the start's magnitude by this factor."""


@dataclass(frozen=True)
class Trajectory:
    """The evaluation weights of one optimizer before each step and after the last, and their losses.

    Attributes:
        termination_reason: Why the trajectory ended early, or "" if it has every step.
    """

    spec: OptimizerSpec
    points: FloatArray
    losses: FloatArray
    termination_reason: str = ""

    @property
    def has_descended(self) -> bool:
        return not self.termination_reason and bool(self.losses[-1] <= self.losses[0])


def compute_trajectories(
    surface: Surface, specs: Sequence[OptimizerSpec], noise_std: float = 0.0, seed: int = 0
) -> list[Trajectory]:
    """Run each optimizer for `surface.steps` steps. A spec without `lr` is tuned first.

    Every optimizer gets the same normal gradient noise, which has standard deviation `noise_std`.
    """
    noise = np.random.default_rng(seed).normal(0, noise_std, (surface.steps, len(surface.start)))
    specs = [_tune_lr(surface, spec, noise[:MAX_TUNING_STEPS]) for spec in specs]
    points = _run_optimizers(surface, specs, noise)
    return [_make_trajectory(surface, spec, points[:, index]) for index, spec in enumerate(specs)]


def _make_trajectory(surface: Surface, spec: OptimizerSpec, points: FloatArray) -> Trajectory:
    """Truncate `points` before the first one that is out of bounds or has no finite loss."""
    losses = surface.formula(points)
    is_in_bounds = _is_in_bounds(surface, points)
    is_valid = is_in_bounds & np.isfinite(losses)
    if is_valid.all():
        return Trajectory(spec, points, losses)
    end = int(is_valid.argmin())
    is_undefined = np.isnan(points[end]).any() or is_in_bounds[end]
    has_overflowed = np.abs(losses[end - 1 : end + 1]).max() > 1e100
    cause = "met an undefined value" if is_undefined and not has_overflowed else "diverged"
    return Trajectory(spec, points[:end], losses[:end], f"{cause} at step {end}")


def _get_start_magnitude(surface: Surface) -> float:
    return max(1, *map(abs, surface.start))


def _is_in_bounds(surface: Surface, points: FloatArray) -> np.ndarray:
    return np.asarray(np.abs(points).max(axis=-1) < _MAX_RELATIVE_MAGNITUDE * _get_start_magnitude(surface))


def _run_optimizers(surface: Surface, specs: Sequence[OptimizerSpec], noise: FloatArray) -> FloatArray:
    """Return points of shape (step, spec, variable). They are NaN after an optimizer goes out of bounds.

    Each optimizer updates one row of `weights`, so that a step evaluates the formula once for all of them.
    It sees the row as a 1 × n matrix, because a matrix rule would update a vector with AdamW.
    """
    weights = np.tile(np.array(surface.start, np.float64), (len(specs), 1))
    try:
        optimizers = [
            ArrayOptimizer(row, spec.rule, **spec.hyperparameters)
            for row, spec in zip(weights[:, None], specs)
        ]
    except HyperparameterError as error:  # an option that only talweg.optim supports
        raise InputError(str(error)) from None
    points = np.full((len(noise) + 1, *weights.shape), np.nan)
    points[0] = weights
    for step, step_noise in enumerate(noise, 1):
        _, gradients = surface.formula.evaluate_with_gradient(weights)
        for index in np.flatnonzero(_is_in_bounds(surface, weights)).tolist():
            optimizers[index].step(gradients[index, None] + step_noise)
            points[step, index] = weights[index]
            if specs[index].has_eval_weights:
                with optimizers[index].eval_weights():
                    points[step, index] = weights[index]
    return points


def _tune_lr(surface: Surface, spec: OptimizerSpec, noise: FloatArray) -> OptimizerSpec:
    """Return `spec` with the fastest lr whose trajectory is readable, unless it already has an lr."""
    lrs = [lr for lr in CANDIDATE_LRS if spec.accepts_lr(lr)]
    if "lr" in spec.hyperparameters or not lrs:
        return spec
    candidates = [spec.with_hyperparameters(lr=lr) for lr in lrs]
    points = _run_optimizers(surface, candidates, noise)
    losses = surface.formula(points)
    with np.errstate(all="ignore"):
        readable_indices = np.flatnonzero(_is_readable(surface, points, losses))
        if len(readable_indices) == 0:
            return spec.with_hyperparameters(lr=spec.values["lr"])
        # Rank by the area under the log-loss curve. The running maximum from the last step backwards
        # removes the dips of a trajectory that only passes through a minimum.
        losses = losses[:, readable_indices]
        excess_losses = np.maximum.accumulate(losses[::-1] - losses.min())
        areas = np.log(excess_losses + 1e-6 * excess_losses[-1].min()).mean(axis=0)
    return candidates[int(readable_indices[areas.argmin()])]


def _is_readable(surface: Surface, points: FloatArray, losses: FloatArray) -> np.ndarray:
    """Return for each trajectory whether it is finite, bounded, gradual and stable."""
    step_count = len(points) - 1
    step_lengths = np.linalg.norm(np.diff(points, axis=0), axis=-1)
    distances = np.linalg.norm(points - points[0], axis=-1)
    max_distance = distances.max(axis=0)
    # A surface can be unbounded below, so a long trajectory must have stopped by 80% of the steps.
    has_stopped = distances[: step_count * 4 // 5 + 1].max(axis=0) > 0.95 * max_distance
    is_bounded = has_stopped | (max_distance < 3 * _get_start_magnitude(surface))
    is_gradual = step_lengths.max(axis=0) <= max_distance * max(0.4, 2 / step_count)
    is_stable = losses.max(axis=0) - losses[0] <= (losses[0] - losses[-1]) / 4
    return np.asarray(np.isfinite(losses).all(axis=0) & is_bounded & is_gradual & is_stable)
