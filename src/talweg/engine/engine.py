"""The `Engine`: an optimizer without its front end."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from talweg.backends.interface import Array
from talweg.compiler.buffer import RESULT
from talweg.compiler.compile import compile_rule
from talweg.compiler.lowering import CompileKey
from talweg.compiler.schedule import Schedule
from talweg.compiler.transforms import NORM_NAMES
from talweg.engine import loading
from talweg.engine.array_adapter import ArrayAdapter, Interception
from talweg.engine.context import PlanContext
from talweg.engine.entries import ParameterAnalyzer
from talweg.engine.eval_weights import EvalWeightsKernel, WeightSwap, bind_eval_weights
from talweg.engine.global_values import GlobalSums
from talweg.engine.layout import InvalidParameterError
from talweg.engine.param_groups import Group, ParamGroupCache, RuleBinding
from talweg.engine.plan import CheckedStep, ExecutionPlan
from talweg.engine.planning import PlanRequest, build_plan
from talweg.engine.report import BackendAssignment, PlanReport
from talweg.engine.state import State, StateManager, States

ALL_GROUP_OPTIONS = ("max_grad_norm", "skip_nonfinite")
"""The options that must be on in all groups or in none."""


class Norms(NamedTuple):
    """The Euclidean norms of one parameter on the last step.

    Attributes:
        gradient: That of the gradient, before clipping.
        update: That of the change of the weight, weight decay included.
        weight: That of the weight after the step. It is NaN if the step was skipped.
    """

    gradient: float
    update: float
    weight: float


class Engine:
    """Steps the weights in some parameter groups. It keeps only caches: groups and states are the truth.

    Call `sync_param_groups` before any other method, and again whenever the groups may have changed.
    Wherever a method takes `gradients`, it has a gradient or None by parameter index.

    Args:
        get_names: Returns the name of each parameter of some groups, for messages.
        defaults: The values of the keys that a group lacks.
    """

    def __init__(
        self,
        binding: RuleBinding,
        adapter: ArrayAdapter,
        get_names: Callable[[Sequence[Group]], list[str]],
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self._binding = binding
        self._adapter = adapter
        self._get_names = get_names
        self._groups = ParamGroupCache(binding, adapter, {} if defaults is None else defaults)
        self._state_manager = StateManager(binding, adapter)
        self._global_sums = GlobalSums(adapter)
        self._swap = WeightSwap(adapter)
        self._lock = threading.Lock()
        self._context: PlanContext
        self._version = 0  # that of `_groups` when `_context` was created
        self._interception = Interception.NONE
        self._plans: dict[int | None, ExecutionPlan] = {}  # None for all parameters, or one parameter's index
        self._captured_plans: set[ExecutionPlan] = set()  # replays need their tables
        self._build_count = 0
        self._includes_frozen = False
        self._stepped_all = True  # whether the last step used the plan for all parameters
        self._eval_weights_kernels: dict[int, EvalWeightsKernel] | None = None

    def sync_param_groups(self, groups: Sequence[Group]) -> list[Array]:
        """Read what has changed in `groups`, and return their weights."""
        cache = self._groups
        cache.sync_groups(groups)
        if cache.version != self._version:
            for options in set(cache.static_options):
                self._binding.rule.validate_combination(options)
            for name in ALL_GROUP_OPTIONS:
                if len(self._get_option_values(name)) > 1:
                    raise ValueError(f"{name} acts on all groups at once; set it for all of them or for none")
            self._global_sums.skips_nonfinite = any(self._get_option_values("skip_nonfinite"))
            self._reset_context(self._get_names(groups))
            self._version = cache.version
        return cache.weights

    def _get_option_values(self, name: str) -> set[Any]:
        index = self._binding.rule.option_indices[name]
        return {options[index] for options in self._groups.static_options}

    def _reset_context(self, names: Sequence[str]) -> None:
        analyzer = ParameterAnalyzer(self._binding, self._adapter, self._groups, names, self._interception)
        is_differentiable = any(self._get_option_values("differentiable"))
        self._context = PlanContext(
            self._adapter, analyzer, self._state_manager, self._groups.inputs, is_differentiable
        )
        self._state_manager.release_step_counters(analyzer.state_keys)
        self._plans = {}
        self._eval_weights_kernels = None

    def set_hyperparameter(self, groups: Sequence[Group], group_index: int, key: str, value: Any) -> None:
        """Change one hyperparameter of a group, faster than an assignment and `sync_param_groups` would."""
        groups[group_index][key] = value
        if not self._groups.replace_float(group_index, key, value):
            self.sync_param_groups(groups)

    def step(self, states: States, gradients: Any, parameter_index: int | None = None) -> None:
        """Step every parameter that has a gradient, or only the one at `parameter_index`."""
        if self._swap.training_weights is not None:
            self.check_not_evaluating("step")
        with self._lock:
            if self._adapter.get_interception() is not self._interception:
                self._interception = self._adapter.get_interception()
                self._reset_context(self._context.analyzer.names)
            plan = self._plans.get(parameter_index)
            checked_step = plan.check_step(states, gradients) if plan else None
            if self._adapter.is_capturing():
                self._retain_for_replay(None if checked_step is None else plan)
            if plan is None or checked_step is None:
                plan, checked_step = self._update_plan(states, gradients, parameter_index)
            self._stepped_all = parameter_index is None
            plan.run_step(checked_step, self._global_sums)

    def _update_plan(
        self, states: States, gradients: Any, parameter_index: int | None
    ) -> tuple[ExecutionPlan, CheckedStep]:
        self._eval_weights_kernels = None
        plan = self._plans.pop(parameter_index, None)  # so that it is not used again if anything raises
        checked_step = None
        if plan:
            self._includes_frozen |= plan.has_inactive_gradient(gradients)
            checked_step = plan.allocate_new_rows(states, gradients)
        if plan is None or checked_step is None:
            del plan  # frees its workspace first
            plan = self._build_plan(states, gradients, parameter_index)
            checked_step = plan.check_step(states, gradients)
            assert checked_step is not None, "a new plan passes its own guards"
        self._plans[parameter_index] = plan
        return plan, checked_step

    def _build_plan(self, states: States, gradients: Any, parameter_index: int | None) -> ExecutionPlan:
        indices = range(len(self.weights)) if parameter_index is None else [parameter_index]
        group_count = len(self._groups.group_sizes)
        schedule = self._get_reference_schedule()
        request = PlanRequest(indices, gradients, schedule, group_count, self._includes_frozen)
        plan = build_plan(self._context, request, states)
        self._build_count += 1
        return plan

    def _get_reference_schedule(self) -> Schedule:
        key = CompileKey(self._binding.rule, self._groups.static_options[0])
        return compile_rule(key._replace(stores_step_count=self._binding.stores_step_count)).schedule

    def _retain_for_replay(self, plan: ExecutionPlan | None) -> None:
        if plan is None:
            raise RuntimeError(
                "cannot set up a step while a CUDA graph is being captured; first take a step outside "
                "the capture, with the same parameters and options"
            )
        plan.check_capturable()
        self._captured_plans.add(plan)

    def allocate_states(
        self, states: States, parameter_index: int | None = None, gradients: Any = None
    ) -> None:
        """Create state without stepping.

        It is created for the parameter at `parameter_index`, else for those that have one of `gradients`,
        else for all.
        """
        if parameter_index is None or parameter_index not in self._plans:
            self._plans.pop(parameter_index, None)
            self._eval_weights_kernels = None
            gradients = self.weights if gradients is None else gradients
            self._plans[parameter_index] = self._build_plan(states, gradients, parameter_index)

    def load_states(self, states: Mapping[Any, Mapping[str, Any]]) -> dict[Any, State]:
        """Return copies of saved `states`, converted for the weights. Raise if one does not fit."""
        with self._adapter.use_execution_context():
            return loading.load_states(self._context, states)

    def compute_eval_weights(self, states: States) -> list[Array | None]:
        """Return each parameter's EMA or evaluation weights in a new array, or None if it has neither."""
        return self._run_eval_weights_kernels(self._bind_eval_weights(states, is_reused=False))

    def refresh_eval_weights(self, states: States) -> list[Array | None]:
        """Like `compute_eval_weights`, but faster. Call it right after a step. It reuses its arrays."""
        if self._eval_weights_kernels is None:
            self._eval_weights_kernels = self._bind_eval_weights(states, is_reused=True)
        return self._run_eval_weights_kernels(self._eval_weights_kernels)

    def _bind_eval_weights(self, states: States, is_reused: bool) -> dict[int, EvalWeightsKernel]:
        with self._adapter.use_execution_context():
            kernels = {
                entry.parameter_index: bind_eval_weights(entry, state, self._context, is_reused)
                for entry, state in loading.read_states(self._context, states)
            }
        return {index: kernel for index, kernel in kernels.items() if kernel}

    def _run_eval_weights_kernels(self, kernels: dict[int, EvalWeightsKernel]) -> list[Array | None]:
        results: list[Array | None] = [None] * len(self._groups.weights)
        for index, kernel in kernels.items():
            kernel.run(self._groups.inputs)
            results[index] = kernel.arrays[RESULT]
        return results

    def swap_eval_weights(self, states: States) -> AbstractContextManager[None]:
        """Return a context in which the weights hold the evaluation weights."""
        self.check_not_evaluating("enter eval_weights() again")
        return self._swap.swap_weights(self._iter_eval_weights(states))

    def install_eval_weights(self, states: States) -> list[tuple[Array, Array]]:
        """Write the evaluation weights, and return each changed weight with a copy of its training value."""
        return self._swap.replace_weights(self._iter_eval_weights(states))

    def restore_weights(self, training_weights: Iterable[tuple[Array, Array]]) -> None:
        """Undo `install_eval_weights`, given its result."""
        self._swap.write_weights(training_weights)

    def _iter_eval_weights(self, states: States) -> Iterator[tuple[Array, Array]]:
        for weight, value in zip(self.weights, self.compute_eval_weights(states)):
            if value is not None:
                yield weight, value

    def check_not_evaluating(self, action: str) -> None:
        if self.is_evaluating:
            raise RuntimeError(f"cannot {action} inside eval_weights(): these are not the training weights")

    def get_norms(self) -> list[Norms | None]:
        """Return the norms that the last step measured, or None for a parameter that it did not update."""
        if not any(self._get_option_values("track_norms")):
            raise RuntimeError("get_norms() needs track_norms=True; pass it to the optimizer")
        was_skipped = self._global_sums.skips_nonfinite and not math.isfinite(self.grad_norm or 0)
        norms: list[Norms | None] = [None] * len(self.weights)
        plans = [plan for key, plan in self._plans.items() if (key is None) == self._stepped_all]
        for batch in (batch for plan in plans for batch in plan.batches):
            table = batch.table
            if outputs := table.compiled_rule.schedule.outputs:
                columns = [table.workspace.arrays[outputs[name]].tolist() for name in NORM_NAMES]
                for row in batch.stepped_rows:
                    measured = Norms(*(math.sqrt(column[row]) for column in columns))
                    index = table.entries[row].parameter_index
                    norms[index] = Norms(measured.gradient, 0.0, math.nan) if was_skipped else measured
        return norms

    def describe(self, states: States, gradients: Sequence[Array | None]) -> PlanReport:
        """Report the backend that a step would use for each parameter."""
        analyzer, assignments = self._context.analyzer, []
        for index, (name, gradient) in enumerate(zip(analyzer.names, gradients)):
            state = states.get(analyzer.state_keys[index], {})
            try:
                spec = analyzer.analyze_parameter(index, gradient, state).spec
            except InvalidParameterError as error:
                assignments.append(BackendAssignment(name, 0, "none", str(error)))
                continue
            reason = spec.dispatch.reason
            if spec.working_layout != spec.layout:
                reason += "; a row-major copy of the weight is updated"
            if spec.copies_gradient:
                reason += "; the gradient is first copied into the weight's layout"
            assignments.append(BackendAssignment(name, spec.layout.size, spec.dispatch.backend, reason))
        return PlanReport.from_assignments(assignments, self._build_count)

    def get_8bit_keys(self, state: Mapping[str, Any]) -> list[str]:
        """Return the keys of the entries of `state` that are stored in 8 bits."""
        return self._state_manager.get_8bit_keys(state)

    def decode_8bit_state(self, state: Mapping[str, Any], key: str, dtype: str) -> State:
        """Return `state` with its 8-bit entry `key` converted to floats of `dtype`."""
        return self._state_manager.decode_8bit_state(state, key, dtype)

    @property
    def weights(self) -> list[Array]:
        return self._groups.weights

    @property
    def rule_state_keys(self) -> list[str]:
        """The keys of the rule's own states."""
        return list(self._state_manager.rule_keys.values())

    @property
    def is_evaluating(self) -> bool:
        return self._swap.training_weights is not None

    @property
    def swapped_weights(self) -> list[tuple[Array, Array]]:
        """Inside `swap_eval_weights`, each weight that was changed, with its training value."""
        return self._swap.training_weights or []

    @property
    def has_global_reductions(self) -> bool:
        """Whether a step needs every gradient before it can update any weight."""
        schedule = self._get_reference_schedule()
        return bool(schedule.global_sums or schedule.global_kernel)

    @property
    def grad_norm(self) -> float | None:
        return self._global_sums.grad_norm

    @property
    def skip_condition(self) -> float | Array | None:
        """A number that is finite unless the last step was skipped, or None without `skip_nonfinite`.

        It may be an array on an accelerator, so reading this property does not synchronize.
        """
        return self._global_sums.squared_grad_norm if self._global_sums.skips_nonfinite else None

    @property
    def skipped_step_count(self) -> int:
        return int(self._global_sums.skipped_step_count)

    @skipped_step_count.setter
    def skipped_step_count(self, count: int) -> None:
        self._global_sums.skipped_step_count = count
