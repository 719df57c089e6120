"""Search for a rule's learning rate by successive halving."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from talweg.lab.optimizer_spec import OptimizerSpec

ROUNDS = ((12, 1 / 8), (6, 1 / 4), (3, 1 / 2), (2, 1))
"""The number of learning rates in each round, and the length of its trials as a fraction of a full run."""
MAX_GRID_EXTENSIONS = 12


class Trial(NamedTuple):
    lr: float
    steps: int
    validation_loss: float


def estimate_search_steps(step_count: int) -> int:
    """Return the steps of a search whose last round adds one neighbor of the best learning rate."""
    return step_count + sum(lr_count * math.ceil(fraction * step_count) for lr_count, fraction in ROUNDS)


def search_lr(
    spec: OptimizerSpec, step_count: int, evaluate_trial: Callable[[OptimizerSpec, int], float]
) -> tuple[OptimizerSpec, list[Trial]]:
    """Return `spec` with its best learning rate, and all trials.

    The grid has 1 and 3 times each power of ten, centered on the learning rate of `spec`. Every trial starts
    from the initial weights, so that it has a complete schedule and only one model is in memory.

    Args:
        spec: The optimizer to tune.
        step_count: The length of a full run.
        evaluate_trial: Returns the validation loss of a run with the given spec and number of steps.
    """
    trials: list[Trial] = []

    def evaluate_lr(trial_steps: int, lr_index: int) -> float:
        lr = _get_grid_lr(lr_index)
        if not spec.accepts_lr(lr):
            return math.inf
        trials.append(Trial(lr, trial_steps, evaluate_trial(spec.with_hyperparameters(lr=lr), trial_steps)))
        return trials[-1].validation_loss

    center = round(2 * math.log10(abs(spec.values["lr"] or 1e-3)))
    half_width = ROUNDS[0][0] // 2
    candidates = list(range(center - half_width + 1, center + half_width + 1))
    for round_index, (lr_count, fraction) in enumerate(ROUNDS):
        evaluate = functools.partial(evaluate_lr, math.ceil(fraction * step_count))
        losses: dict[int, float] = {}
        for lr_index in candidates:  # the next candidate replaces one that diverges
            if sum(map(math.isfinite, losses.values())) < lr_count:
                losses[lr_index] = evaluate(lr_index)
        if round_index in (0, len(ROUNDS) - 1):
            _extend_grid(losses, evaluate)
        candidates = [lr_index for lr_index in _sort_by_loss(losses) if math.isfinite(losses[lr_index])]
        if not candidates:
            return spec, trials
    return spec.with_hyperparameters(lr=_get_grid_lr(candidates[0])), trials


def _extend_grid(losses: dict[int, float], evaluate: Callable[[int], float]) -> None:
    """Add entries to `losses` until both neighbors of the best learning rate have been evaluated."""
    for _ in range(MAX_GRID_EXTENSIONS):
        best_index = _sort_by_loss(losses)[0]
        for lr_index in (best_index - 1, best_index + 1):
            if lr_index not in losses:
                losses[lr_index] = evaluate(lr_index)


def _get_grid_lr(lr_index: int) -> float:
    return float(f"{3 if lr_index % 2 else 1}e{lr_index // 2}")


def _sort_by_loss(losses: dict[int, float]) -> list[int]:
    return sorted(losses, key=lambda lr_index: (losses[lr_index], lr_index))
