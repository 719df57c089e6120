"""The buffers of a batch: one row per parameter, one column per buffer name.

The table keeps addresses, not state or gradients, so memory that a user frees is really freed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from talweg.backends.interface import Array, IntArray, TensorTable
from talweg.compiler.buffer import GRADIENT, LOCAL_STEP, WEIGHT, BufferSpec, Lifetime
from talweg.engine.context import PlanContext
from talweg.engine.entries import ParameterEntry
from talweg.engine.state import State
from talweg.engine.workspace import Arena, Workspace
from talweg.graph.shape import Shape, count_dims


@dataclass(slots=True)  # created on every step, in half the time of a NamedTuple
class StepArrays:
    """The arrays of some rows of a batch, once they have passed their guards.

    Attributes:
        arrays: The weight of each of `rows`, and then each one's state arrays.
        gradients: The gradient of each of `rows`.
        gradient_addresses: For every row of the batch, its gradient's address or `NO_GRADIENT`.
        ema_only: The rows that have an EMA to advance but no gradient, if there are any.
    """

    rows: list[int]
    arrays: list[Array]
    gradients: list[Array]
    gradient_addresses: list[int]
    ema_only: "StepArrays | None" = None


def create_getter(keys: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """Return an `itemgetter` that gives a tuple for any number of keys."""
    if len(keys) == 1:
        key = keys[0]
        return lambda items: (items[key],)
    return itemgetter(*keys) if keys else lambda items: ()


class BufferTable:
    """Locates every buffer of the parameters in a batch.

    A row is *allocated* once its state exists. That may happen on any step, without rebuilding the batch.

    Attributes:
        weight_copies: By row, the array that is updated in place of a weight with an unsuitable layout.
        get_state_arrays: Returns the arrays of a state, in the order of `StepArrays.arrays`.
    """

    def __init__(self, entries: list[ParameterEntry], context: PlanContext, arena: Arena) -> None:
        self.entries = entries
        self.context = context
        self.dispatch = entries[0].spec.dispatch
        self.compiled_rule = self.dispatch.compiled_rule
        self.device = entries[0].spec.layout.device
        self.sharding = entries[0].spec.layout.sharding
        self.workspace = Workspace([entry.spec for entry in entries], context.adapter, arena)
        self.allocated_rows: set[int] = set()
        self.weight_copies: dict[int, Array] = {}

        formats = self.compiled_rule.state_formats
        self._state_names = [buffer.name for state_format in formats for buffer in state_format.buffers]
        self.get_state_arrays = create_getter(list(map(context.state_manager.get_key, self._state_names)))
        self._step_counters: dict[int, Array] = {}
        self.addresses: dict[str, IntArray] = self.workspace.get_addresses()
        for name in (WEIGHT, LOCAL_STEP, *self._state_names):
            self.addresses[name] = np.zeros(len(entries), np.int64)
        self._weight_addresses = context.adapter.get_addresses([entry.weight for entry in entries])

    def register_rows(
        self, rows: list[int], old_states: Mapping[Any, State], states: Mapping[Any, State]
    ) -> None:
        """Record the buffers of newly allocated `rows`, whose state was converted from `old_states`."""
        adapter, state_manager = self.context.adapter, self.context.state_manager
        needs_counter = any(buffer.name == LOCAL_STEP for buffer in self.compiled_rule.schedule.buffers)
        for row in rows:
            entry = self.entries[row]
            if entry.spec.working_layout != entry.spec.layout:
                template = state_manager.create_template(entry)
                self.weight_copies[row] = adapter.create_zeros_like(template, entry.spec.layout.dtype)
            if needs_counter:
                device = self.dispatch.get_scalar_device(self.device)
                old_state = old_states.get(entry.state_key, {})
                self._step_counters[row] = state_manager.get_step_counter(entry.state_key, old_state, device)

        step = StepArrays(rows, self.gather_arrays(rows, states), [], [])
        for name in (WEIGHT, *self._state_names, *([LOCAL_STEP] if needs_counter else [])):
            self.addresses[name][rows] = adapter.get_addresses(self._get_persistent_arrays(name, step))
        self.allocated_rows.update(rows)

    def gather_arrays(self, rows: list[int], states: Mapping[Any, State]) -> list[Array]:
        """Return `StepArrays.arrays` for `rows`."""
        entries = [self.entries[row] for row in rows]
        state_arrays = [
            array for entry in entries for array in self.get_state_arrays(states.get(entry.state_key))
        ]
        return [entry.weight for entry in entries] + state_arrays

    def is_weight_unchanged(self, row: int) -> bool:
        adapter, entry = self.context.adapter, self.entries[row]
        is_same_layout = adapter.get_layout(entry.weight) == entry.spec.layout
        return is_same_layout and adapter.get_addresses([entry.weight])[0] == self._weight_addresses[row]

    def is_state_unchanged(self, row: int, state: State) -> bool:
        """Return whether the state arrays of `row` still have the recorded addresses."""
        expected = [self.addresses[name][row] for name in self._state_names]
        return self.context.adapter.get_addresses(self.get_state_arrays(state)) == expected

    def get_arrays(self, buffer: BufferSpec, step: StepArrays) -> list[Array]:
        """Return the instance of `buffer` for each row of `step`."""
        if buffer.lifetime is Lifetime.TEMPORARY:
            return [self.workspace.get_view(buffer, row) for row in step.rows]
        return step.gradients if buffer.name == GRADIENT else self._get_persistent_arrays(buffer.name, step)

    def _get_persistent_arrays(self, name: str, step: StepArrays) -> list[Array]:
        if name == WEIGHT and not self.weight_copies:
            return step.arrays[: len(step.rows)]
        if name == WEIGHT:
            return [self.weight_copies.get(row, weight) for row, weight in zip(step.rows, step.arrays)]
        if name == LOCAL_STEP:
            return [self._step_counters[row] for row in step.rows]
        return step.arrays[len(step.rows) + self._state_names.index(name) :: len(self._state_names)]

    def build_tensor_table(self, shape: Shape) -> TensorTable:
        """Return the table for a kernel that iterates over `shape`."""
        geometries = [entry.spec.geometry for entry in self.entries]
        extents_by_geometry = {geometry: geometry.get_extents(shape) for geometry in set(geometries)}
        extents = np.array([extents_by_geometry[geometry] for geometry in geometries], np.int64)
        if count_dims(shape) < 2:  # see `Kernel.get_access`
            batch, rows, columns = extents.T
            extents = np.stack([np.ones_like(batch), batch, rows * columns], axis=1)
        group_offsets = [self.context.inputs.get_group_offset(entry.group_index) for entry in self.entries]
        parameter_indices = [entry.parameter_index for entry in self.entries]
        return TensorTable(self.device, extents, group_offsets, parameter_indices)
