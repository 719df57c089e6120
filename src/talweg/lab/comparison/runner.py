"""Run every optimizer on every seed."""

import functools
import math
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from talweg.graph.rule import Rule
from talweg.lab.comparison import timing, tuning
from talweg.lab.comparison.code_snippets import Schedule, create_optimizer, format_code
from talweg.lab.comparison.images import CLASSIC_RULES, digits
from talweg.lab.comparison.problem import Problem
from talweg.lab.comparison.report import Comparison
from talweg.lab.comparison.results import Entry
from talweg.lab.comparison.training import Run, Trainer
from talweg.lab.errors import InputError, check_positive_integer
from talweg.lab.optimizer_spec import OptimizerSpec, parse_spec

DEFAULT_RULES = (*CLASSIC_RULES, "muon:lr=0.01")
"""The rules for a problem that names none."""
_REFRESH_INTERVAL_SECONDS = 0.1

type RuleArguments = Iterable[str | Rule | OptimizerSpec] | str | Rule | None


def compare(
    problem: Problem | None = None,
    rules: RuleArguments = None,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | Literal["full"] | None = None,
    schedule: Literal["linear", "cosine", "constant"] = "linear",
    seeds: int = 1,
    tune: bool = False,
    device: Any = "cpu",
    target_loss: float | None = None,
    progress: bool = True,
) -> Comparison:
    """Train a problem's model with each rule, from the same weights and on the same batches.

    Args:
        problem: The model, data and loss. Defaults to a small network on scikit-learn's digits.
        rules: Rules, or strings such as "adadelta:rho=0.95". Defaults to the problem's, or a standard set.
        epochs: The number of passes over the training data. Defaults to the problem's length.
        steps: The number of steps, as an alternative to `epochs`.
        batch_size: The number of samples per step. Defaults to the problem's.
        schedule: The decay of the learning rate to zero after a warm-up of a tenth of the run, or "constant".
        seeds: The number of runs of each rule.
        tune: Whether to search for each rule's learning rate first, on validation data.
        device: The device to train on.
        target_loss: The validation loss that runs are timed to. See `Comparison.common_loss`.
        progress: Whether to show a progress bar on a terminal.

    Returns:
        The results. After Ctrl-C they hold the finished runs, and `interrupted` is true.

    Raises:
        ValueError: If the problem, a rule or an option is invalid.
    """
    problem = override_budget(digits() if problem is None else problem, epochs, steps, batch_size)
    runner = ComparisonRunner(Trainer(problem, device), rules, schedule, seeds, tune, target_loss)
    runner.run_comparison(progress)
    return runner.comparison


def override_budget(problem: Problem, epochs: int | None, steps: int | None, batch_size: Any) -> Problem:
    """Return `problem` with the arguments that are not None."""
    if not isinstance(problem, Problem):
        raise InputError(f"expected a talweg.lab.Problem, got {type(problem).__name__}")
    if epochs is not None and steps is not None:
        raise InputError(f"give epochs or steps, not both; got epochs={epochs} and steps={steps}")
    if epochs is not None:
        problem = replace(problem, epochs=epochs, steps=None)
    if steps is not None:
        problem = replace(problem, steps=steps)
    return problem if batch_size is None else replace(problem, batch_size=batch_size)


class ComparisonRunner:
    """Validates its input when created. `comparison` holds the finished runs, even after an error."""

    def __init__(
        self,
        trainer: Trainer,
        rules: RuleArguments,
        schedule: str,
        seeds: int,
        tune: bool,
        target_loss: float | None,
    ) -> None:
        if target_loss is not None and not math.isfinite(target_loss):
            raise InputError(f"target_loss must be finite, got {target_loss}")
        if rules is None:
            rules = trainer.problem.rules or DEFAULT_RULES
        self._specs = [parse_spec(rule) for rule in ([rules] if isinstance(rules, str | Rule) else rules)]
        self._trainer = trainer
        self._schedule = Schedule(schedule, trainer.step_count)
        self._seed_count = check_positive_integer("seeds", seeds)
        self._should_tune = tune
        self._model_with_gradients = trainer.run_smoke_test()
        for spec in self._specs:
            timing.check_can_step(spec, self._model_with_gradients)
        self.comparison = Comparison(self._format_title(), target_loss)

    def run_comparison(self, show_progress: bool) -> None:
        """Add runs to `comparison` seed by seed, so that the rules are comparable after an interrupt."""
        step_count = self._trainer.step_count
        total_steps = len(self._specs) * self._seed_count * step_count
        if self._should_tune:
            total_steps += sum(spec.has_lr for spec in self._specs) * tuning.estimate_search_steps(step_count)
        console = Console(stderr=True)
        is_visible = show_progress and (console.is_terminal or console.is_jupyter)
        # The bar is redrawn between timed intervals. A refresh thread would disturb the timings.
        self._progress = Progress(console=console, auto_refresh=False, transient=True, disable=not is_visible)
        self._task = self._progress.add_task("", total=total_steps)
        self._refresh_time = 0.0
        try:
            with self._progress:
                for spec in self._specs:
                    self.comparison.entries.append(self._run_first_seed(spec))
                for seed in range(1, self._seed_count):
                    for entry in self.comparison:
                        entry.runs.append(self._run_seed(entry.spec, seed))
        except KeyboardInterrupt:
            self.comparison.interrupted = True

    def _run_first_seed(self, spec: OptimizerSpec) -> Entry:
        trials: list[tuning.Trial] = []
        if self._should_tune and spec.has_lr:
            spec, trials = tuning.search_lr(spec, self._trainer.step_count, self._evaluate_trial)
        return Entry(
            spec,
            format_code(spec, self._schedule),
            timing.measure_step_us(spec, self._model_with_gradients),
            timing.measure_torch_step_us(spec, self._model_with_gradients),
            trials,
            runs=[self._run_seed(spec, 0)],
        )

    def _run_seed(self, spec: OptimizerSpec, seed: int) -> Run:
        return self._trainer.train_model(
            functools.partial(create_optimizer, spec, self._schedule),
            seed,
            self._trainer.step_count,
            scored_splits=self._trainer.splits,
            on_progress=functools.partial(self._advance_progress, spec.rule.name),
        )

    def _evaluate_trial(self, spec: OptimizerSpec, step_count: int) -> float:
        run = self._trainer.train_model(
            functools.partial(create_optimizer, spec, replace(self._schedule, total_steps=step_count)),
            0,
            step_count,
            scored_splits=["validation"],
            point_count=2,
            on_progress=functools.partial(self._advance_progress, f"tuning {spec.rule.name}"),
        )
        return math.inf if run.has_diverged else run.scores["validation"].loss

    def _advance_progress(self, description: str, step_count: int) -> None:
        self._progress.update(self._task, advance=step_count, description=escape(f"{description:<26}"))
        if time.monotonic() - self._refresh_time > _REFRESH_INTERVAL_SECONDS:
            self._progress.refresh()
            self._refresh_time = time.monotonic()

    def _format_title(self) -> str:
        problem = self._trainer.problem
        parameters = self._model_with_gradients.parameters()
        details = [
            _format_count(
                sum(parameter.numel() for parameter in parameters if parameter.requires_grad), "parameter"
            ),
            _format_count(problem.steps, "step") if problem.steps else _format_count(problem.epochs, "epoch"),
            f"batches of {self._trainer.batch_size:,}",
            f"{self._schedule.name} schedule",
            _format_count(self._seed_count, "seed"),
        ]
        if self._should_tune:
            details.append("tuned learning rates")
        return f"{problem.name or 'problem'}: {', '.join(details)}"


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
