"""When `minimize` stops: step limits, convergence and divergence."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from talweg.arrays.data_sources import DataSource, StreamSource
from talweg.arrays.objective import Evaluation
from talweg.arrays.validation import validate_integer
from talweg.graph.hyperparameters import Hyperparameter, NonNegative

DEFAULT_MAX_STEPS = 10_000
_DIVERGENCE_FACTOR = 100

type Reason = Literal[
    "target_loss",
    "gtol",
    "max_steps",
    "max_epochs",
    "default_limit",
    "end_of_data",
    "callback",
    "nonfinite",
    "interrupted",
]


class StoppingCriteria(NamedTuple):
    """The validated stopping arguments of `minimize`.

    Attributes:
        step_limit: The lower of `max_steps` and `max_epochs`, in steps. It may be infinite.
        limit_reason: The argument that `step_limit` comes from.
    """

    step_limit: float
    limit_reason: Reason
    target_loss: float | None
    gtol: float | None

    @property
    def convergence_reasons(self) -> list[str]:
        """The names of the convergence criteria that are set."""
        return [name for name in ("target_loss", "gtol") if getattr(self, name) is not None]

    def check_convergence(self, evaluation: Evaluation) -> Reason | None:
        """Return the convergence criterion that `evaluation` meets, or None."""
        if not evaluation.is_finite:
            return None
        if self.target_loss is not None and evaluation.loss <= self.target_loss:
            return "target_loss"
        if self.gtol is not None and evaluation.gradient_norm <= self.gtol:
            return "gtol"
        return None


def create_stopping_criteria(
    source: DataSource,
    max_steps: float | None,
    max_epochs: float | None,
    target_loss: float | None,
    gtol: float | None,
) -> StoppingCriteria:
    """Validate these arguments of `minimize`."""
    limits: list[tuple[float, Reason]] = []
    if max_steps is not None:
        if max_steps != math.inf:
            max_steps = validate_integer("max_steps", max_steps, minimum=0)
        limits.append((max_steps, "max_steps"))
    if max_epochs is not None:
        limits.append((_convert_epochs_to_steps(max_epochs, source), "max_epochs"))
    if not limits:
        limits.append((DEFAULT_MAX_STEPS, "default_limit"))
    step_limit, limit_reason = min(limits)
    return StoppingCriteria(
        step_limit,
        limit_reason,
        target_loss=Hyperparameter.from_annotation("target_loss", None).validate(target_loss),
        gtol=Hyperparameter.from_annotation("gtol", None, NonNegative).validate(gtol),
    )


def _convert_epochs_to_steps(max_epochs: float, source: DataSource) -> float:
    if isinstance(source, StreamSource):
        raise ValueError("data is an iterator, which has no epochs; use max_steps instead of max_epochs")
    if max_epochs == math.inf:
        return math.inf
    epoch_count: float = Hyperparameter.from_annotation("max_epochs", None, NonNegative).validate(max_epochs)
    return round(epoch_count * source.steps_per_epoch)


def has_diverged(loss: float, initial_losses: Sequence[float]) -> bool:
    """Return whether `loss` is far above the magnitude of all `initial_losses`."""
    return bool(initial_losses) and loss > _DIVERGENCE_FACTOR * (max(map(abs, initial_losses)) + 1)
