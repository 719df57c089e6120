"""Running a kernel over a batch, compiled or eagerly."""

from collections.abc import Sequence
from typing import Protocol

from talweg.backends import eager
from talweg.backends.interface import Array, RuntimeInputs, TensorTable
from talweg.compiler.buffer import BufferSpec
from talweg.compiler.kernel import Kernel
from talweg.engine.array_adapter import to_memory_order
from talweg.engine.buffer_table import BufferTable, StepArrays
from talweg.engine.dispatch import load_backend
from talweg.engine.entries import ParameterEntry
from talweg.engine.layout import MemoryKind
from talweg.engine.sparse_executor import SparseExecutor


class Executor(Protocol):
    """Runs one stage for one batch."""

    def run_stage(self, step: StepArrays, inputs: RuntimeInputs) -> Sequence[float | Array]:
        """Run the stage, and return this batch's parts of the global sums that it computes."""

    def update_addresses(self) -> None:
        """Read the buffer table's addresses again, after rows have been allocated."""


def create_kernel_executor(kernel: Kernel, table: BufferTable) -> Executor:
    if table.dispatch.is_sparse:
        return SparseExecutor(kernel, table)
    if table.dispatch.backend == "eager":
        return EagerExecutor(kernel, table)
    return CompiledExecutor(kernel, table)


class CompiledExecutor:
    def __init__(self, kernel: Kernel, table: BufferTable) -> None:
        self._table = table
        backend = load_backend(table.dispatch.backend)
        tensor_table = table.build_tensor_table(kernel.shape)
        self._bound_kernel = backend.bind_kernel(kernel, tensor_table, table.context.adapter)

    def update_addresses(self) -> None:
        self._bound_kernel.set_addresses(self._table.addresses)

    def run_stage(self, step: StepArrays, inputs: RuntimeInputs) -> Sequence[float | Array]:
        return self._bound_kernel(step.gradient_addresses, inputs)


class EagerExecutor:
    def __init__(self, kernel: Kernel, table: BufferTable) -> None:
        self._kernel = kernel
        self._table = table
        self._adapter = table.context.adapter
        self._tensor_table = table.build_tensor_table(kernel.shape)
        self._buffers = list(dict.fromkeys(kernel.buffers + kernel.element_buffers))
        self._needs_view = list(map(_needs_view, table.entries))
        self._needs_any_view = table.compiled_rule.schedule.uses_axes or any(self._needs_view)

    def update_addresses(self) -> None:
        """Do nothing: arrays are passed on each step."""

    def run_stage(self, step: StepArrays, inputs: RuntimeInputs) -> Sequence[float | Array]:
        table = self._table
        specs = [table.entries[row].spec for row in step.rows]
        memory_kinds = {
            layout.memory_kind for spec in specs for layout in (spec.layout, spec.gradient_layout)
        }
        is_differentiable = table.compiled_rule.arguments["differentiable"]
        is_plain = memory_kinds <= {MemoryKind.PLAIN, MemoryKind.READ_ONLY} and not is_differentiable
        with self._adapter.use_execution_context(is_differentiable):
            if len(step.rows) < len(table.entries):  # other ranks may add to the sums of the missing rows
                for _, output in self._kernel.reductions:
                    if isinstance(output, BufferSpec):
                        table.workspace.arrays[output][...] = 0
            arrays = {buffer.name: self._get_views(buffer, step) for buffer in self._buffers}
            tensor_table = self._select_rows(step.rows)
            call = eager.EagerCall(self._kernel, tensor_table, arrays, inputs, self._adapter, is_plain)
            return eager.run_kernel(call)

    def _select_rows(self, rows: list[int]) -> TensorTable:
        device, extents, group_offsets, parameter_indices, _ = self._tensor_table
        if len(rows) == len(extents):
            return self._tensor_table
        return TensorTable(
            device,
            extents[rows],
            [group_offsets[row] for row in rows],
            [parameter_indices[row] for row in rows],
        )

    def _get_views(self, buffer: BufferSpec, step: StepArrays) -> list[Array]:
        arrays = self._table.get_arrays(buffer, step)
        if not self._needs_any_view or not buffer.shape or buffer.is_per_block:
            return arrays
        adapter, entries = self._adapter, self._table.entries
        if self._table.compiled_rule.schedule.uses_axes:
            return [
                adapter.get_local_view(array).reshape(entries[row].spec.geometry.get_extents(buffer.shape))
                for array, row in zip(arrays, step.rows)
            ]
        return [
            to_memory_order(adapter, array, entries[row].spec.working_layout)
            if self._needs_view[row]
            else array
            for array, row in zip(arrays, step.rows)
        ]


def _needs_view(entry: ParameterEntry) -> bool:
    """Return whether the parameter is sharded, complex or not row-major."""
    layout = entry.spec.working_layout
    return bool(layout.sharding) or layout.dim_order != tuple(range(entry.weight.ndim))
