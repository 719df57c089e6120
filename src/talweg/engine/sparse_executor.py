"""Running a kernel with a sparse gradient, which is never made dense."""

from collections.abc import Sequence

import numpy as np

from talweg.backends.interface import Array, IntArray, RuntimeInputs
from talweg.compiler.buffer import GRADIENT, LOCAL_STEP, STEP
from talweg.compiler.kernel import Kernel, build_zero_gradient_kernel
from talweg.engine.buffer_table import BufferTable, StepArrays
from talweg.engine.layout import Layout, to_dense_layout
from talweg.engine.single_tensor import bind_single_tensor


class SparseExecutor:
    """Updates a batch's only parameter.

    The entries that its gradient lists are updated in place if possible, and otherwise gathered, updated and
    written back. If a zero gradient changes an element too, as with momentum, a second kernel makes that
    change to the whole tensor between the gather and the write. Of rows that no gradient has listed yet,
    it then usually reads only the state.

    Repeated entries are summed first, even for plain SGD. Added to the weight one at a time, as torch adds
    them, small entries would each be lost to rounding.
    """

    def __init__(self, kernel: Kernel, table: BufferTable) -> None:
        self._kernel = kernel
        state_buffers = table.compiled_rule.sparse_support.skip_if_zero
        skip_if_zero = tuple(buffer for buffer in state_buffers if buffer in kernel.stores)
        self._zero_gradient_kernel = build_zero_gradient_kernel(kernel, skip_if_zero)
        self._table = table
        self._layout = table.entries[0].spec.layout
        self._adapter = table.context.adapter

    def update_addresses(self) -> None:
        """Do nothing: arrays are passed on each step."""

    def run_stage(self, step: StepArrays, inputs: RuntimeInputs) -> Sequence[float | Array]:
        adapter, table, kernel = self._adapter, self._table, self._kernel
        with adapter.use_execution_context():
            arrays = {
                buffer.name: adapter.get_local_view(table.get_arrays(buffer, step)[0])
                for buffer in kernel.buffers
            }
            step.gradients[0], indices, values = adapter.coalesce_sparse(step.gradients[0])
            changes_unlisted_entries = self._changes_unlisted_entries(arrays)
            rows = None if changes_unlisted_entries else self._get_addressable_rows(indices)
            if rows is not None:
                return self._run_kernel(kernel, arrays | {GRADIENT: values}, self._layout, inputs, rows)

            entries = {
                buffer.name: adapter.gather_entries(arrays[buffer.name], indices)
                for buffer in kernel.buffers
                if buffer.shape
            }
            entries[GRADIENT] = adapter.get_local_view(values)
            if changes_unlisted_entries:
                self._run_kernel(self._zero_gradient_kernel, arrays, self._layout, inputs)
            totals = self._run_kernel(kernel, arrays | entries, adapter.get_layout(values), inputs)
            for buffer in kernel.stores:
                if buffer.shape:
                    adapter.scatter_entries(arrays[buffer.name], indices, entries[buffer.name])
            return totals

    def _get_addressable_rows(self, indices: Array) -> IntArray | None:
        """Return the listed rows if a compiled kernel can update them in place."""
        layout = self._layout
        is_row_major = layout == to_dense_layout(layout, layout.dtype, is_row_major=True)
        if self._table.dispatch.backend != "llvm" or not is_row_major or not self._kernel.shape:
            return None
        if len(indices) != 1:
            return None
        rows: IntArray = np.asarray(indices)[0]
        # torch does not validate a sparse tensor's indices. `gather_entries` raises for invalid ones.
        return rows if rows.size and rows.min() >= 0 and rows.max() < layout.shape[0] else None

    def _changes_unlisted_entries(self, arrays: dict[str, Array]) -> bool:
        support = self._table.compiled_rule.sparse_support
        if not self._zero_gradient_kernel.stores or support.on_first_step:
            return False
        # The first step may change every element, as when it gives the state its initial value.
        return not support.on_later_steps or not arrays.get(LOCAL_STEP, arrays.get(STEP, 1))

    def _run_kernel(
        self,
        kernel: Kernel,
        arrays: dict[str, Array],
        layout: Layout,
        inputs: RuntimeInputs,
        rows: IntArray | None = None,
    ) -> Sequence[float | Array]:
        entry, backend = self._table.entries[0], self._table.dispatch.backend
        group_offset = inputs.get_group_offset(entry.group_index)
        run_kernel = bind_single_tensor(
            kernel, arrays, layout, self._adapter, backend, group_offset, entry.parameter_index, rows
        )
        return run_kernel(inputs)
