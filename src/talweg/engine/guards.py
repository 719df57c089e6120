"""The checks that let a kernel trust the addresses in its tables.

Any code may replace or resize a weight, a gradient or a state array between two steps. Each step therefore
checks the arrays that it is about to use. A failed check returns None, and the plan is then rebuilt.
"""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from talweg.backends.interface import Array
from talweg.engine.array_adapter import LayoutGuard
from talweg.engine.buffer_table import BufferTable, StepArrays
from talweg.engine.layout import InvalidParameterError
from talweg.engine.state import Purpose, State


class RowGuard:
    """Checks a fixed set of rows. It is created from arrays that are known to be valid."""

    def __init__(self, table: BufferTable, rows: list[int], states: Mapping[Any, State]) -> None:
        self.rows = rows
        self._table = table
        self._adapter = adapter = table.context.adapter
        self._state_keys = [table.entries[row].state_key for row in rows]
        self._get_state_arrays = table.get_state_arrays
        arrays = table.gather_arrays(rows, states)
        self._weights = arrays[: len(rows)]
        # If users cannot reach the state, only the weights are checked.
        self._fixed_arrays = arrays if adapter.is_state_private or len(arrays) == len(rows) else None
        guarded_arrays = self._weights if self._fixed_arrays else arrays
        self._guard = adapter.create_guard(guarded_arrays)
        self._expected_addresses = self._guard(guarded_arrays)
        self._gradient_guard: LayoutGuard = lambda gradients: None
        self._copied_gradients: list[int] = []  # indices into `rows`

    def check_arrays(self, states: Mapping[Any, State], gradients: list[Array]) -> StepArrays | None:
        """Check the weights and state of the rows, and `gradients`, which has one per row or is empty."""
        arrays = self._fixed_arrays
        if arrays is None:
            try:
                state_arrays = map(self._get_state_arrays, map(states.get, self._state_keys))
                arrays = guarded_arrays = [*self._weights, *chain.from_iterable(state_arrays)]
            except (KeyError, TypeError):
                return None
        else:
            guarded_arrays = self._weights
        if self._guard(guarded_arrays) != self._expected_addresses:
            return None
        if not gradients:
            return StepArrays(self.rows, arrays, [], [0] * len(self.rows))

        addresses = self._gradient_guard(gradients)
        if addresses is None:
            addresses = self._replace_gradient_guard(states, gradients)
            if addresses is None:
                return None
        if self._copied_gradients:
            self._copy_gradients(gradients, addresses)
        return StepArrays(self.rows, arrays, gradients, addresses)

    def _replace_gradient_guard(
        self, states: Mapping[Any, State], gradients: list[Array]
    ) -> list[int] | None:
        """Accept gradients with new layouts, unless one of them needs another kernel or is invalid."""
        table, copied_gradients = self._table, []
        for index, (row, gradient) in enumerate(zip(self.rows, gradients)):
            entry = table.entries[row]
            try:
                if self._adapter.get_layout(gradient) != entry.spec.gradient_layout:
                    state = states.get(entry.state_key, {})
                    entry = table.context.analyzer.analyze_parameter(entry.parameter_index, gradient, state)
            except InvalidParameterError:
                return None
            if entry.spec.dispatch != table.dispatch:
                return None
            table.entries[row] = entry
            if entry.spec.copies_gradient:
                copied_gradients.append(index)
        self._copied_gradients = copied_gradients
        self._gradient_guard = self._adapter.create_guard(gradients)
        return self._gradient_guard(gradients)

    def _copy_gradients(self, gradients: list[Array], addresses: list[int]) -> None:
        """Replace, in both lists, each gradient whose layout differs from its weight's by a copy."""
        table, adapter = self._table, self._adapter
        dtype = table.compiled_rule.key.gradient_dtype
        with adapter.use_execution_context(table.context.is_differentiable):
            for index in self._copied_gradients:
                template = table.weight_copies.get(self.rows[index], self._weights[index])
                gradients[index] = adapter.copy_like(template, gradients[index], dtype)
                addresses[index] = adapter.get_addresses([gradients[index]])[0]


class GuardCache:
    """Checks whichever rows have gradients on a step, in time proportional to their number.

    A set of rows that recurs gets one guard. Rows that vary from step to step, such as those of experts,
    are checked by one guard each.

    Attributes:
        guard: The guard of the set of rows that recurred last.
    """

    def __init__(self, table: BufferTable) -> None:
        self._table = table
        self.guard: RowGuard | None = None
        self._single_row_guards: dict[int, RowGuard] = {}
        self._previous_rows: list[int] = []

    def check_rows(
        self, rows: list[int], states: Mapping[Any, State], gradients: list[Array]
    ) -> StepArrays | None:
        """See `RowGuard.check_arrays`. The addresses in the result are those of `rows` alone."""
        if self.guard and self.guard.rows == rows:
            return self.guard.check_arrays(states, gradients)

        merged, state_arrays = StepArrays(rows, [], [], []), []
        for index, row in enumerate(rows):
            guard = self._single_row_guards.get(row) or self._create_single_row_guard(row, states)
            step = guard.check_arrays(states, gradients[index : index + 1]) if guard else None
            if step is None:
                return None
            merged.arrays.append(step.arrays[0])
            state_arrays += step.arrays[1:]
            merged.gradients += step.gradients
            merged.gradient_addresses += step.gradient_addresses
        merged.arrays += state_arrays
        if len(rows) > 1 and rows == self._previous_rows:
            self.guard = RowGuard(self._table, rows, states)
        self._previous_rows = rows
        return merged

    def _create_single_row_guard(self, row: int, states: Mapping[Any, State]) -> RowGuard | None:
        try:
            if not self._is_row_valid(row, states):
                return None
        except InvalidParameterError:
            return None
        self._single_row_guards[row] = RowGuard(self._table, [row], states)
        return self._single_row_guards[row]

    def _is_row_valid(self, row: int, states: Mapping[Any, State]) -> bool:
        table, context = self._table, self._table.context
        if row not in table.allocated_rows or not table.is_weight_unchanged(row):
            return False
        state = states.get(table.entries[row].state_key, {})
        with context.adapter.use_execution_context():
            converted = context.state_manager.convert_state(state, table.entries[row], Purpose.STEP)
        is_reused = all(value is state.get(key) for key, value in converted.items())
        return is_reused and table.is_state_unchanged(row, state)
