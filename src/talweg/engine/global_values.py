"""The values that all parameters share: global sums, `Global` state, and the count of skipped steps."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from talweg.backends.interface import Array, RuntimeInputs
from talweg.engine.array_adapter import ArrayAdapter
from talweg.engine.buffer_table import BufferTable
from talweg.engine.layout import Layout
from talweg.engine.single_tensor import bind_single_tensor
from talweg.engine.state import State
from talweg.graph.context import GRADIENT_NORM_INDEX
from talweg.graph.op import Op


class GlobalSums:
    """Passes finished global sums to the kernels.

    On an accelerator each number stays there, in one tensor that a replayed CUDA graph rewrites too.
    """

    def __init__(self, adapter: ArrayAdapter) -> None:
        self._adapter = adapter
        self._totals: dict[int, float | Array] = {}
        self.skips_nonfinite = False
        self.skipped_step_count: int | Array = 0

    @property
    def squared_grad_norm(self) -> float | Array | None:
        return self._totals.get(GRADIENT_NORM_INDEX)

    @property
    def grad_norm(self) -> float | None:
        squared_norm = self.squared_grad_norm
        return None if squared_norm is None else math.sqrt(squared_norm)

    def publish_total(self, index: int, total: float | Array, inputs: RuntimeInputs) -> None:
        counts_skips = self.skips_nonfinite and index == GRADIENT_NORM_INDEX
        if isinstance(total, float):
            self._totals[index] = total = float(total)
            if counts_skips and not math.isfinite(total):
                self.skipped_step_count += 1
        else:
            with self._adapter.use_execution_context():
                if getattr(self._totals.get(index), "device", None) == total.device:
                    self._adapter.write(self._totals[index], total)
                else:
                    self._totals[index] = total * 1
                    self.skipped_step_count = int(self.skipped_step_count)
                if counts_skips:
                    self.skipped_step_count += ~(total < math.inf)
            if not total.requires_grad:  # the stored copy keeps its address, so no new one must be uploaded
                total = self._totals[index]
        inputs.set_value(index, total)


class GlobalState:
    """A rule's `Global` state. Every parameter's state holds the same arrays, so any checkpoint has them."""

    def __init__(self, table: BufferTable, states: Sequence[Mapping[str, Any]], group_count: int) -> None:
        """Take each value from the first of `states` that has it. `table` gives the kernel and the device."""
        context = table.context
        kernel = table.compiled_rule.schedule.global_kernel
        assert kernel is not None
        device = table.dispatch.get_scalar_device(table.device)
        self._must_stay_tensor = context.adapter.must_stay_tensor
        self._arrays: dict[str, Array] = {}  # by state key
        self._input_indices: list[int] = []
        buffer_arrays = {}
        for buffer in kernel.stores:
            key = context.state_manager.get_key(buffer.name)
            value = next((state[key] for state in states if key in state), 0.0)
            array = context.state_manager.convert_scalar(key, value, device, must_copy=True)
            self._arrays[key] = buffer_arrays[buffer.name] = array
            self._input_indices.append(table.compiled_rule.global_inputs[buffer.name])
        self._holder_key: Any = None  # a parameter whose state holds the arrays

        group_offset = context.inputs.get_group_offset(table.entries[0].group_index)
        layout = Layout((), (), "float64", device)
        self.run_kernel = bind_single_tensor(
            kernel, buffer_arrays, layout, context.adapter, table.dispatch.backend, group_offset
        )
        references = [
            node.attr for node in kernel.scalar_nodes if node.op is Op.INPUT and not node.attr.is_global
        ]
        offsets = np.array([context.inputs.get_group_offset(index) for index in range(group_count)])
        self._shared_hyperparameters = {
            reference.name: offsets + reference.input_index for reference in references if group_count > 1
        }

    def attach_to_state(self, state_key: Any, state: State) -> None:
        state.update(self._arrays)
        self._holder_key = state_key

    def is_attached(self, states: Mapping[Any, State]) -> bool:
        """Return False if the state has been replaced or cleared since the arrays were attached."""
        if self._holder_key is None:
            return True
        state = states.get(self._holder_key, {})
        return all(state.get(key) is array for key, array in self._arrays.items())

    def publish_values(self, inputs: RuntimeInputs) -> None:
        """Pass the current values to the kernels. Raise if the groups disagree on how to update them."""
        for name, indices in self._shared_hyperparameters.items():
            values = inputs.values[indices].tolist()
            if len(set(values)) > 1:
                raise ValueError(
                    f"{name} updates state that all groups share, so it must be equal in all, got {values}"
                )
        for index, array in zip(self._input_indices, self._arrays.values()):
            inputs.set_value(index, array if self._must_stay_tensor(array) else float(array))
