"""An execution plan: batches with their guards and bound stages. It lasts until one of its guards fails."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from operator import is_
from typing import Any

from talweg.engine.array_adapter import Communicator, PartialSum, add_partial_sums
from talweg.engine.batch import Batch
from talweg.engine.buffer_table import StepArrays
from talweg.engine.context import PlanContext
from talweg.engine.global_values import GlobalState, GlobalSums
from talweg.engine.layout import InvalidParameterError
from talweg.engine.state import Purpose, State, States

type CheckedStep = list[tuple[Batch, StepArrays]]


class ExecutionPlan:
    """Steps some of the parameters. In its methods, `gradients` has a gradient or None by parameter index.

    Args:
        inactive_indices: The parameters that are in no batch, because they are frozen or invalid.
        global_sums: The indices of the global sums that each phase but the last computes.
    """

    def __init__(
        self,
        context: PlanContext,
        batches: list[Batch],
        inactive_indices: list[int],
        global_sums: Sequence[Sequence[int]],
        global_state: GlobalState | None,
        communicator: Communicator | None,
    ) -> None:
        self.batches = batches
        self.inactive_indices = inactive_indices
        self._context = context
        self._inputs = context.inputs
        self._global_sums = global_sums
        self._global_state = global_state
        self._communicator = communicator

    def has_inactive_gradient(self, gradients: Any) -> bool:
        return not all(map(is_, map(gradients.__getitem__, self.inactive_indices), repeat(None)))

    def check_step(self, states: Mapping[Any, State], gradients: Any) -> CheckedStep | None:
        """Return this step's arrays, or None if one of them is no longer as planned."""
        if self.inactive_indices and self.has_inactive_gradient(gradients):
            return None
        if self._global_state and not self._global_state.is_attached(states):
            return None
        checked_step = []
        for batch in self.batches:
            arrays = batch.check_step(states, gradients)
            if arrays is None:
                return None
            checked_step.append((batch, arrays))
        return checked_step

    def allocate_new_rows(self, states: States, gradients: Any) -> CheckedStep | None:
        """Create the state of the parameters that have their first gradient, and check the step again.

        If that is not enough, return None and leave `states` unchanged. The plan is then unusable.
        """
        if self._global_state and not self._global_state.is_attached(states):
            return None
        new_states: dict[Any, State] = {}
        with self._context.adapter.use_execution_context():
            for batch in self.batches:
                if not self._allocate_batch_rows(batch, states, new_states, gradients):
                    return None
        if not new_states:
            return None
        previous_keys = {key for key in new_states if key in states}
        commit_states(new_states, states, self._global_state)
        checked_step = self.check_step(states, gradients)
        if checked_step is None:
            for key in new_states:
                if key in previous_keys:
                    states[key].clear()
                else:
                    states.pop(key, None)
        return checked_step

    def _allocate_batch_rows(
        self, batch: Batch, states: States, new_states: dict[Any, State], gradients: Any
    ) -> bool:
        table = batch.table
        rows = [row for row in batch.find_rows_with_gradient(gradients) if row not in table.allocated_rows]
        for row in rows:
            entry = table.entries[row]
            has_state = states.get(entry.state_key) or entry.state_key in new_states
            try:
                if has_state or not table.is_weight_unchanged(row):
                    return False
            except InvalidParameterError:
                return False
            new_states[entry.state_key] = self._context.state_manager.convert_state({}, entry, Purpose.STEP)
        if rows:
            batch.allocate_rows(rows, {}, new_states)
        return True

    def run_step(self, checked_step: CheckedStep, global_sums: GlobalSums) -> None:
        inputs = self._inputs
        if self._global_state:
            self._global_state.publish_values(inputs)
        if self._global_sums:
            self._run_global_phases(checked_step, global_sums)
        for batch, arrays in checked_step:
            batch.run_last_phase(arrays, inputs)
        if self._global_state:
            self._global_state.run_kernel(inputs)

    def _run_global_phases(self, checked_step: CheckedStep, global_sums: GlobalSums) -> None:
        for phase, indices in enumerate(self._global_sums):
            partials: list[PartialSum] = []
            for batch, arrays in checked_step:
                batch.run_global_phase(phase, arrays, self._inputs, partials)
            if self._communicator:
                totals = self._communicator.reduce_global_sums(partials, indices)
            else:
                totals = [add_partial_sums(partials, index) for index in indices]
            for index, total in zip(indices, totals):
                global_sums.publish_total(index, total, self._inputs)

    def check_capturable(self) -> None:
        """Raise unless all the work runs on the device, because a replayed CUDA graph runs no Python."""
        for batch in self.batches:
            table = batch.table
            problem = None
            if table.dispatch.backend != "triton":
                problem = f"runs on the {table.dispatch.backend} backend ({table.dispatch.reason})"
                problem += ", which counts steps on the host"
            elif table.compiled_rule.schedule.has_conditional_stages:
                problem = "has matrix operations that run only on some steps, which the host decides"
            if problem and table.allocated_rows:
                name = self._context.analyzer.names[table.entries[0].parameter_index]
                raise RuntimeError(f"cannot capture a step in a graph: {name} {problem}")


def commit_states(new_states: Mapping[Any, State], states: States, global_state: GlobalState | None) -> None:
    """Store `new_states`. Each dictionary is updated in place, for any code that holds it."""
    for key, new_state in new_states.items():
        if global_state:
            global_state.attach_to_state(key, new_state)
        if new_state or key in states:
            state = states.setdefault(key, {})
            state.clear()
            state.update(new_state)
