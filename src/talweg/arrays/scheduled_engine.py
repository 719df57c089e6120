"""The part of an optimizer that `ArrayOptimizer` and `minimize` share."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from talweg.arrays.adapter import Array, NumpyAdapter
from talweg.engine.engine import Engine
from talweg.engine.param_groups import Group, RuleBinding
from talweg.engine.state import State
from talweg.graph.hyperparameters import HyperparameterError
from talweg.graph.rule import Rule

_TORCH_ONLY_OPTIONS = {
    ("state_dtype", "bfloat16"): "NumPy has no bfloat16; state_dtype='8bit' uses even less memory",
    ("master_weights", True): "it applies to bfloat16 weights, which NumPy does not have",
    ("differentiable", True): "NumPy records no derivatives",
    ("backend", "triton"): "NumPy arrays are not on a GPU",
}


class ScheduledEngine:
    """An `Engine` for a flat list of arrays, with their state, hyperparameter schedules and step count.

    Args:
        rule: The update rule.
        weights: The weights, as `validate_weight` returns them.
        names: The name of each weight, for error messages.
        hyperparameters: The values and schedules that differ from the rule's defaults.

    Attributes:
        hyperparameters: The value or schedule of every option of the rule.
        schedules: The entries of `hyperparameters` that are functions of the step count.
        states: The state of each weight, by index.
    """

    def __init__(
        self, rule: Rule, weights: list[Array], names: list[str], hyperparameters: Mapping[str, Any]
    ) -> None:
        self.rule = rule
        self.names = names
        self.hyperparameters: dict[str, Any] = {}
        self.schedules: dict[str, Callable[[int], Any]] = {}
        self.states: dict[int, State] = {}
        self.engine = self._create_engine()
        self._groups: list[Group] = [{"params": weights}]
        self._attempted_step_count = 0  # includes skipped steps
        defaults = {name: option.default for name, option in rule.all_options.items()}
        self.set_hyperparameters({**defaults, **hyperparameters})

    @property
    def step_count(self) -> int:
        """The number of steps taken, excluding skipped ones."""
        return self._attempted_step_count - self.engine.skipped_step_count

    def apply_gradients(self, gradients: list[Array | None]) -> None:
        """Take one step. The gradients must be converted already, and must not alias a weight."""
        engine = self.engine
        if self.schedules:
            engine.check_not_evaluating("step")
            t = self._attempted_step_count - engine.skipped_step_count + 1
            for name, schedule in self.schedules.items():
                engine.set_hyperparameter(self._groups, 0, name, _unwrap_scalar(schedule(t)))
        engine.step(self.states, gradients)
        self._attempted_step_count += 1

    def replace_weights(self, weights: list[Array]) -> None:
        """Update `weights` from now on, with the state of the previous weights."""
        self._groups[0]["params"] = weights
        self.engine.sync_param_groups(self._groups)

    def set_hyperparameters(self, changes: Mapping[str, Any]) -> None:
        """Set values and schedules. If one is invalid, raise and change nothing."""
        self._store_hyperparameters(changes, self._evaluate_hyperparameters(changes, self.step_count))

    def load_checkpoint(
        self,
        states: Mapping[int, State],
        hyperparameters: Mapping[str, Any],
        step_count: int,
        skipped_step_count: int,
    ) -> None:
        """Replace the state, the counts and unscheduled `hyperparameters`, or raise and change nothing."""
        changes = {**hyperparameters, **self.schedules}
        values = self._evaluate_hyperparameters(changes, step_count)
        engine = self._create_engine()  # a new one, so that a failure leaves the current one intact
        engine.sync_param_groups([self._groups[0] | values])
        engine.skipped_step_count = skipped_step_count
        self.states = engine.load_states(states)
        self.engine = engine
        self._attempted_step_count = step_count + skipped_step_count
        self._store_hyperparameters(changes, values)

    def _create_engine(self) -> Engine:
        names = self.names  # a closure over `self` would be a reference cycle that keeps the state alive
        return Engine(RuleBinding(self.rule), NumpyAdapter(), lambda groups: names)

    def _is_schedule(self, name: str, value: Any) -> bool:
        option = self.rule.all_options.get(name)
        return callable(value) and option is not None and option.range is not None

    def _evaluate_hyperparameters(self, changes: Mapping[str, Any], step_count: int) -> dict[str, Any]:
        """Return the validated value of each of `changes`, with schedules evaluated at `step_count`."""
        values = {}
        for name, value in changes.items():
            if self._is_schedule(name, value):
                value = value(max(step_count, 1))
            values[name] = _unwrap_scalar(value)
        values = self.rule.validate_options(values)
        for name, value in values.items():
            reason = _TORCH_ONLY_OPTIONS.get((name, value))
            if reason:
                raise HyperparameterError(f"{name}={value!r} needs talweg.optim: {reason}", name)
        return values

    def _store_hyperparameters(self, changes: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        for name, value in changes.items():
            self.hyperparameters[name] = value if self._is_schedule(name, value) else values[name]
        self.schedules = {name: value for name, value in self.hyperparameters.items() if callable(value)}
        self._groups[0].update(values)
        self.engine.sync_param_groups(self._groups)


def _unwrap_scalar(value: Any) -> Any:
    """Convert a NumPy scalar or a one-element array, such as `np.where` returns, to a Python scalar."""
    if isinstance(value, (np.generic, np.ndarray)) and value.size == 1:
        return value.item()
    return value
