"""`ArrayOptimizer`: an optimizer for NumPy arrays, for use in the caller's own loop."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from operator import is_
from types import MappingProxyType
from typing import Any

from talweg.arrays import checkpoints
from talweg.arrays.adapter import Array
from talweg.arrays.aliasing import AliasDetector
from talweg.arrays.scheduled_engine import ScheduledEngine
from talweg.arrays.tree import Tree
from talweg.arrays.validation import GradientConverter, validate_weight
from talweg.engine.engine import Norms
from talweg.engine.interrupts import defer_interrupts
from talweg.engine.report import PlanReport
from talweg.graph.hyperparameters import format_suggestion
from talweg.graph.rule import Rule
from talweg.rules import find


class ArrayOptimizer:
    """An optimizer that updates NumPy arrays in place, from gradients that you compute.

    Each hyperparameter is also an attribute, which may be set between steps: `opt.lr = 1e-4`.

    Args:
        weights: An array, or nested lists, tuples and dicts of arrays. If you later replace an array in one
            of those containers, the new array is updated, with the state of the old one.
        rule: The name of a built-in rule, or a function decorated with `@talweg.rule`.
        **hyperparameters: The rule's hyperparameters, and the common options `max_grad_norm`,
            `skip_nonfinite`, `ema_decay`, `ema_warmup`, `track_norms`, `cautious_weight_decay`,
            `state_dtype` and `backend`. Each numeric one may be a schedule: a function of the step count,
            which starts at 1.

    Raises:
        TypeError: If a weight is not a floating-point or complex array, or a hyperparameter is unknown or
            has the wrong type.
        ValueError: If `weights` contains no arrays or a read-only one, the rule's name is unknown, or a
            hyperparameter is out of range or needs `talweg.optim`.
    """

    def __init__(self, weights: Any, rule: Rule | str, **hyperparameters: Any) -> None:
        rule = find(rule)
        self._weights = weights
        self._tree = Tree(weights)
        if not self._tree.paths:
            raise ValueError("weights contains no arrays; pass an array, or a list, tuple or dict of arrays")
        self._names = [f"weights{path}" for path in self._tree.paths]
        arrays = self._register_weights(self._tree.flatten(weights, "weights"))
        self._scheduled_engine = ScheduledEngine(rule, arrays, self._names, hyperparameters)

    def _register_weights(self, leaves: list[Any]) -> list[Array]:
        """Validate the leaves of `weights`, prepare for their gradients, and return plain views of them."""
        arrays = [validate_weight(leaf, name) for leaf, name in zip(leaves, self._names)]
        self._gradient_converter = GradientConverter(arrays, self._tree.paths)
        self._alias_detector = AliasDetector(arrays)
        self._leaves = leaves
        return arrays

    def _sync_weights(self) -> None:
        """Switch to any arrays that the user has replaced in the containers of `weights`."""
        leaves = self._tree.flatten(self._weights, "weights")
        if not all(map(is_, leaves, self._leaves)):
            with defer_interrupts():
                self._replace_weights(leaves)

    def _replace_weights(self, leaves: list[Any]) -> None:
        self._scheduled_engine.replace_weights(self._register_weights(leaves))

    def step(self, gradients: Any) -> None:
        """Update the weights in place.

        An invalid gradient raises before any weight changes. Ctrl-C takes effect before or after the
        update, so the weights, the state and `steps` always agree.

        Args:
            gradients: Numeric values with the nesting and shapes of `weights`. None inside a container
                leaves the corresponding weight unchanged.

        Raises:
            TypeError: If a gradient is not numeric, has masked entries, or is complex for a real weight.
            ValueError: If the nesting or a shape differs from the weights', or a schedule returns a value
                that is out of range.
            RuntimeError: If called inside `eval_weights()`.
        """
        tree = self._tree
        if not tree.is_leaf:
            self._sync_weights()
        arrays = self._gradient_converter.convert_gradients(tree.flatten(gradients, "gradient"))
        self._alias_detector.copy_aliased_gradients(arrays)
        with defer_interrupts():
            self._scheduled_engine.apply_gradients(arrays)

    def set(self, **hyperparameters: Any) -> None:
        """Change hyperparameters. If one is invalid, raise and change none.

        Args:
            **hyperparameters: New values or schedules, as for the constructor.

        Raises:
            TypeError: If a name is unknown, or a value has the wrong type.
            ValueError: If a value is out of range or needs `talweg.optim`.
        """
        self._scheduled_engine.set_hyperparameters(hyperparameters)

    @property
    def weights(self) -> Any:
        """The object that was passed as `weights`, not a copy."""
        return self._weights

    @property
    def rule(self) -> Rule:
        """The update rule."""
        return self._scheduled_engine.rule

    @property
    def hyperparameters(self) -> Mapping[str, Any]:
        """A read-only view of the value or schedule of every hyperparameter and common option."""
        return MappingProxyType(self._scheduled_engine.hyperparameters)

    @property
    def steps(self) -> int:
        """The number of steps taken, excluding skipped ones."""
        return self._scheduled_engine.step_count

    @property
    def skipped_steps(self) -> int:
        """The number of steps that `skip_nonfinite` has skipped."""
        return self._scheduled_engine.engine.skipped_step_count

    @property
    def grad_norm(self) -> float | None:
        """The last step's gradient norm before clipping. None without `max_grad_norm` or `skip_nonfinite`."""
        return self._scheduled_engine.engine.grad_norm

    def get_norms(self) -> dict[str, Norms]:
        """Return the `gradient`, `update` and `weight` norms of each array that the last step updated.

        Returns:
            The norms by the array's name, such as "weights['dense']".

        Raises:
            RuntimeError: If `track_norms` is off.
        """
        pairs = zip(self._names, self._scheduled_engine.engine.get_norms())
        return {name: norms for name, norms in pairs if norms is not None}

    @contextmanager
    def eval_weights(self) -> Iterator[Any]:
        """Swap the evaluation weights in for the duration of a `with` block.

        They are the exponential moving average (EMA) if `ema_decay` is set. Otherwise the rule defines
        them, as NAG does, or they equal the training weights.

        Yields:
            `weights`, whose arrays contain the evaluation weights until the block ends.

        Raises:
            RuntimeError: If called inside another `eval_weights()` block.
        """
        self._sync_weights()
        with self._scheduled_engine.engine.swap_eval_weights(self._scheduled_engine.states):
            yield self._weights

    def plan(self) -> PlanReport:
        """Report which backend updates each array, and why.

        Returns:
            A printable report, with the attributes `backends`, `placements` and `builds`.
        """
        self._sync_weights()
        gradients = [None] * len(self._names)
        return self._scheduled_engine.engine.describe(self._scheduled_engine.states, gradients)

    def state_dict(self) -> dict[str, Any]:
        """Copy the state, the step counts and the rule's hyperparameters.

        Returns:
            Nested dicts of arrays, numbers and strings, for `load_state_dict`. They do not include the
            weights, schedules or common options.

        Raises:
            RuntimeError: If called inside `eval_weights()`.
        """
        return checkpoints.create_state_dict(self._scheduled_engine)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a copy of a state dict. If it is invalid, raise and change nothing.

        Args:
            state_dict: A result of `state_dict()`. Its hyperparameters replace this optimizer's, except
                for those that have a schedule. The common options are unchanged.

        Raises:
            ValueError: If the state dict is malformed, or its format, rule, weight names or shapes differ.
            RuntimeError: If called inside `eval_weights()`.
        """
        self._sync_weights()
        with defer_interrupts():
            checkpoints.load_state_dict(self._scheduled_engine, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "weights": self._weights,
            "rule": self.rule,
            "hyperparameters": self._scheduled_engine.hyperparameters,
            "state_dict": self.state_dict(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        ArrayOptimizer.__init__(self, state["weights"], state["rule"], **state["hyperparameters"])
        self.load_state_dict(state["state_dict"])

    def _has_hyperparameter(self, name: str) -> bool:
        scheduled_engine = vars(self).get("_scheduled_engine")  # absent during construction and unpickling
        return scheduled_engine is not None and name in scheduled_engine.hyperparameters

    def __getattr__(self, name: str) -> Any:
        if self._has_hyperparameter(name):
            return self._scheduled_engine.hyperparameters[name]
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._has_hyperparameter(name):
            self.set(**{name: value})
        elif name.startswith("_") or hasattr(type(self), name) or type(self) is not ArrayOptimizer:
            super().__setattr__(name, value)
        else:  # otherwise `opt.learning_rate = 0.1` would be ignored silently
            suggestion = format_suggestion(name, self.hyperparameters)
            raise AttributeError(f"{self.rule.name} has no hyperparameter {name!r}; {suggestion}")

    def __repr__(self) -> str:
        rule = self.rule
        arguments = ", ".join(
            f"{name}={value!r}"
            for name, value in self.hyperparameters.items()
            if name in rule.declared_hyperparameters or value != rule.all_options[name].default
        )
        array_count = "1 array" if len(self._names) == 1 else f"{len(self._names)} arrays"
        return f"<{type(self).__name__} {rule.name}({arguments}) on {array_count}, step {self.steps}>"
