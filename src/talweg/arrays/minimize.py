"""`minimize`: the arguments of full-batch, mini-batch and stochastic gradient descent."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from talweg.arrays.data_sources import create_data_source
from talweg.arrays.descent import Descent, Result, Step
from talweg.arrays.objective import Objective
from talweg.arrays.stopping import create_stopping_criteria
from talweg.graph.hyperparameters import format_suggestion
from talweg.graph.rule import Rule
from talweg.rules import find


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    rule: Rule | str,
    *,
    data: Any = None,
    batch_size: int | None = None,
    max_steps: int | None = None,
    max_epochs: float | None = None,
    target_loss: float | None = None,
    gtol: float | None = None,
    seed: Any = 0,
    callback: Callable[[Step], Any] | None = None,
    keep_path: bool = False,
    progress: bool | None = None,
    **hyperparameters: Any,
) -> Result:
    """Minimize `fun` by gradient descent from `x0`.

    A non-finite loss or gradient, or Ctrl-C, ends the run without an exception. The result then has the
    last valid point, and `success` is False.

    Args:
        fun: `fun(x, *batch)` returns `(loss, gradient)`, both averaged over the batch.
        x0: The initial point: a number, an array, a list of numbers, or nested lists, tuples and dicts of
            them. It is not modified.
        rule: The name of a built-in rule, or a function decorated with `@talweg.rule`.
        data: A tuple of array-likes with a row for each sample, or an iterator of batches.
        batch_size: The number of rows per step. None uses all rows.
        max_steps: The maximum number of steps. Without this or `max_epochs`, the limit is 10,000 steps.
        max_epochs: The maximum number of passes over `data`. It may be fractional.
        target_loss: Stop when the loss on the full dataset is at most this value.
        gtol: Stop when the Euclidean norm of the gradient on the full dataset is at most this value.
        seed: The seed for shuffling: anything that `np.random.default_rng` accepts.
        callback: A function that is called with a `Step` after each step. To stop the run, it returns
            True or raises StopIteration.
        keep_path: Whether to record every point in `Result.path`.
        progress: Whether to show a progress bar on standard error after the first second. By default, it
            is shown if standard error is a terminal.
        **hyperparameters: As for `ArrayOptimizer`, except for `skip_nonfinite`.

    Returns:
        A `Result` with the final point, its loss and gradient, and the reason for stopping.

    Raises:
        TypeError: If a keyword is unknown, an argument has the wrong type, or `fun` does not return a pair.
        ValueError: If an argument is out of range, two arguments conflict, `data` is empty, or the loss or
            gradient has the wrong shape.
    """
    rule = find(rule)
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function, got {callback!r}")
    _validate_hyperparameters(rule, hyperparameters, target_loss)
    source = create_data_source(data, batch_size, seed)
    criteria = create_stopping_criteria(source, max_steps, max_epochs, target_loss, gtol)
    objective = Objective(fun, x0, rule, hyperparameters)
    if progress is None:
        progress = sys.stderr is not None and sys.stderr.isatty()
    return Descent(objective, source, criteria, keep_path).run_to_completion(callback, progress)


def _validate_hyperparameters(rule: Rule, hyperparameters: dict[str, Any], target_loss: float | None) -> None:
    """Reject unknown names, and the options that `minimize` does not support."""
    for name in hyperparameters:
        if name not in rule.all_options:
            keywords = inspect.getfullargspec(minimize).kwonlyargs
            suggestion = format_suggestion(name, [*rule.all_options, *keywords])
            raise TypeError(f"neither minimize nor {rule.name} takes {name!r}; {suggestion}")
    if hyperparameters.get("skip_nonfinite"):
        raise ValueError("minimize stops at a non-finite gradient; for skip_nonfinite, use ArrayOptimizer")
    if hyperparameters.get("maximize") and target_loss is not None:
        raise ValueError("target_loss is an upper bound, so it conflicts with maximize=True; negate fun")
