"""The gradient descent loop of `minimize`, and its result. Pickled results store this module's path."""

import math
import sys
from array import array
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from talweg.arrays.adapter import Array
from talweg.arrays.data_sources import WINDOW_SIZE, DataSource, FullBatchSource, StreamSource
from talweg.arrays.objective import Evaluation, Objective, compute_squared_norm
from talweg.arrays.stopping import Reason, StoppingCriteria, has_diverged

PROGRESS_DELAY_SECONDS = 1.0
PROGRESS_INTERVAL_SECONDS = 0.2

_MESSAGES: dict[Reason, str] = {
    "target_loss": "The loss reached target_loss",
    "gtol": "The gradient norm reached gtol",
    "max_steps": "The step limit was reached",
    "max_epochs": "The epoch limit was reached",
    "default_limit": "The default step limit, which max_steps or max_epochs overrides, was reached",
    "end_of_data": "The data iterator was exhausted",
    "callback": "The callback stopped the run",
    "interrupted": "The run was interrupted",
}


@dataclass(slots=True)
class Step:
    """The argument of the callback of `minimize`.

    Attributes:
        nit: The number of steps taken.
        x: A copy of the point after the last step.
        loss: The loss on the last step's batch, before the update.
    """

    nit: int
    x: Any
    loss: float


@dataclass(eq=False)
class Result:
    """The result of `minimize`.

    Attributes:
        message: A sentence that explains why the run stopped.
        success: With `target_loss` or `gtol`, whether one was reached. Otherwise, whether `max_steps`,
            `max_epochs`, the callback or the end of the data stopped the run, and the loss did not diverge.
        reason: Why the run stopped: "target_loss", "gtol", "max_steps", "max_epochs", "default_limit",
            "end_of_data", "callback", "nonfinite" or "interrupted".
        fun: The loss at `x` on the full dataset, or on the latest 20 batches of an iterator.
        x: The final evaluation weights, with the nesting of `x0`.
        nit: The number of steps that led to `x`.
        nfev: The number of calls of the loss function.
        jac: The gradient at `x` on the same data as `fun`. After a failed run it may be None.
        losses: The loss on each step's batch, before the update.
        path: With `keep_path=True`, `x0` and the point after each step, stacked along a new first dimension.
    """

    message: str
    success: bool
    reason: Reason
    fun: float
    x: Any
    nit: int
    nfev: int
    jac: Any = field(repr=False)
    losses: Array = field(repr=False)
    path: Any = field(repr=False)


class Descent:
    """One run of `minimize`.

    Invariant: `_point` is a copy of the evaluation weights after `_step_count` steps. The result is built
    from it, so Ctrl-C may interrupt the optimizer at any time.
    """

    def __init__(
        self, objective: Objective, source: DataSource, criteria: StoppingCriteria, keep_path: bool
    ) -> None:
        self._objective = objective
        self._source = source
        self._criteria = criteria
        self._window_size = min(source.steps_per_epoch, WINDOW_SIZE)
        self._step_count = 0
        self._point = objective.copy_weights()
        self._previous_point = self._point
        self._losses = array("d")
        self._path = [self._point] if keep_path else None
        self._evaluation: Evaluation | None = None  # of the final point, if it is already known
        self._failure_message = ""

    def run_to_completion(self, callback: Callable[[Step], Any] | None, show_progress: bool) -> Result:
        try:
            with self._create_progress_bar() if show_progress else nullcontext() as progress_bar:
                reason = self._run_steps(callback, progress_bar)
        except KeyboardInterrupt:
            reason = "interrupted"
        return self._create_result(reason)

    def _create_progress_bar(self) -> AbstractContextManager[Any]:
        from tqdm import tqdm  # imported here to keep `import talweg` fast

        step_limit = self._criteria.step_limit
        return tqdm(
            total=step_limit if step_limit < math.inf else None,
            unit="step",
            delay=PROGRESS_DELAY_SECONDS,
            mininterval=PROGRESS_INTERVAL_SECONDS,
            leave=False,
        )

    def _run_steps(self, callback: Callable[[Step], Any] | None, progress_bar: Any) -> Reason:
        objective = self._objective
        copy_point = objective.copy_eval_weights if objective.has_eval_weights else objective.copy_weights
        step_limit = self._criteria.step_limit
        check_interval = self._source.steps_per_epoch if self._criteria.convergence_reasons else 0
        for batch in islice(self._source, int(step_limit) if step_limit < sys.maxsize else None):
            loss, gradients = objective.evaluate_batch(objective.copy_weights(), batch)
            squared_norm = compute_squared_norm(gradients)
            if math.isnan(squared_norm) or not math.isfinite(loss):
                if self._step_count and isinstance(self._source, StreamSource):
                    self._source.discard_last_batch()
                return self._roll_back(Evaluation(loss))
            self._losses.append(loss)

            is_check_due = check_interval and self._step_count % check_interval == 0
            if is_check_due and self._may_have_converged(squared_norm):
                # The evaluation calls `fun`, which may reuse the buffers of these gradients.
                gradients = [None if gradient is None else gradient.copy("K") for gradient in gradients]
                evaluation = self._evaluate_point()
                reason = self._criteria.check_convergence(evaluation)
                if reason:
                    self._evaluation = evaluation
                    return reason

            objective.apply_gradients(gradients)
            point = copy_point()
            if self._path is not None:
                self._path.append(point)
            # Python handles signals only at calls and loop ends, so Ctrl-C cannot separate these lines.
            self._previous_point = self._point
            self._point = point
            self._step_count += 1

            if progress_bar is not None and progress_bar.update():  # True if the bar was redrawn
                progress_bar.set_postfix(loss=f"{self._compute_running_loss():.6g}")
            if callback is not None:
                try:
                    response = callback(Step(self._step_count, objective.copy_point(point), loss))
                except StopIteration:
                    return "callback"
                # Other truthy values must not stop the run: `lambda step: log.write(...)` returns a count.
                if response is True or response is np.True_:
                    return "callback"
        return self._criteria.limit_reason if self._step_count == step_limit else "end_of_data"

    def _evaluate_point(self) -> Evaluation:
        return self._objective.evaluate_full_dataset(self._point, self._source.iter_weighted_batches())

    def _compute_running_loss(self) -> float:
        window = self._losses[-self._window_size :]
        return sum(window) / len(window)

    def _may_have_converged(self, squared_norm: float) -> bool:
        """Return whether the latest batches justify the cost of a pass over the full dataset."""
        uses_mini_batches = self._source.steps_per_epoch > 1
        if uses_mini_batches and self._step_count == 0:
            return False
        gtol = self._criteria.gtol
        # A mini-batch gradient is large even at the minimum, so it cannot rule out convergence.
        if gtol is not None and (uses_mini_batches or math.sqrt(squared_norm) <= gtol):
            return True
        target_loss = self._criteria.target_loss
        return target_loss is not None and self._compute_running_loss() <= target_loss

    def _roll_back(self, nonfinite_evaluation: Evaluation) -> Reason:
        """Return to the last point with a finite loss and gradient, or stay at `x0` if there is none."""
        quantity_name = "gradient" if math.isfinite(nonfinite_evaluation.loss) else "loss"
        self._failure_message = self._describe_nonfinite_value(quantity_name)
        is_full_batch = isinstance(self._source, FullBatchSource)
        self._evaluation = None
        if self._step_count > 0:
            self._point = self._previous_point
            self._step_count -= 1
            if is_full_batch and not self._objective.has_eval_weights:
                self._evaluation = Evaluation(self._losses[self._step_count])
        elif is_full_batch:
            self._evaluation = nonfinite_evaluation
        return "nonfinite"

    def _describe_nonfinite_value(self, quantity_name: str) -> str:
        if self._step_count == 0:
            return f"The {quantity_name} is not finite at x0: check x0, fun and the data for NaN or infinity."
        cause = self._describe_divergence(self._losses[self._step_count - 1])
        if not cause:
            cause = "A step may have overflowed, or left fun's domain, as with log or sqrt: try a smaller lr"
            if not isinstance(self._source, FullBatchSource):
                cause += ", and check the data for NaN or infinity"
        return (
            f"The {quantity_name} was not finite after step {self._step_count:,}; "
            f"x is the last finite point. {cause}."
        )

    def _describe_divergence(self, loss: float) -> str:
        """Return a sentence if `loss` shows that the run diverged, and an empty string otherwise."""
        initial_losses = self._losses[: self._window_size]
        if not has_diverged(self._objective.loss_sign * loss, initial_losses):
            return ""
        return f"The loss diverged from {initial_losses[0]:.3g} to {loss:.3g}, so lr is probably too large"

    def _evaluate_final_point(self) -> Evaluation | None:
        """Return the evaluation of `_point`, or None if Ctrl-C interrupts it."""
        try:
            return self._evaluation or self._evaluate_point()
        except KeyboardInterrupt:
            return None

    def _describe_outcome(self, reason: Reason, loss: float) -> tuple[bool, str]:
        """Return the `success` and `message` of the result."""
        if reason == "nonfinite":
            return False, self._failure_message
        unit = "step" if self._step_count == 1 else "steps"
        message = f"{_MESSAGES[reason]} after {self._step_count:,} {unit}"
        convergence_reasons = self._criteria.convergence_reasons
        if reason in convergence_reasons:
            return True, f"{message}."
        if convergence_reasons:
            message += f", before reaching {' or '.join(convergence_reasons)}"
        divergence = self._describe_divergence(loss)
        if divergence:
            return False, f"{message}. {divergence}."
        success = not convergence_reasons and reason not in ("interrupted", "default_limit")
        return success, f"{message}."

    def _create_result(self, reason: Reason) -> Result:
        """Evaluate the final point, which may change the `reason` that ended the loop."""
        if reason == "interrupted" and self._step_count == 0:
            evaluation = None  # a stream may still be blocking on its first batch
        else:
            evaluation = self._evaluate_final_point()

        if reason != "nonfinite":
            if evaluation is None:
                reason = "interrupted"
            elif not evaluation.is_finite:
                reason = self._roll_back(evaluation)
                evaluation = self._evaluate_final_point()
            elif reason not in ("interrupted", "callback"):
                reason = self._criteria.check_convergence(evaluation) or reason
        evaluation = evaluation or Evaluation()

        success, message = self._describe_outcome(reason, evaluation.loss)
        path = None
        if self._path is not None:
            path = self._objective.stack_points(self._path[: self._step_count + 1])
        return Result(
            message=message,
            success=success,
            reason=reason,
            fun=evaluation.loss,
            x=self._point,
            nit=self._step_count,
            nfev=self._objective.call_count,
            jac=evaluation.gradient,
            losses=np.array(self._losses[: self._step_count]),
            path=path,
        )
