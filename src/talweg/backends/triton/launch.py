"""Filling a kernel's tables, and launching its functions."""

import struct
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from talweg.backends.interface import (
    NO_GRADIENT,
    Addresses,
    Array,
    RuntimeInputs,
    TensorTable,
    get_input_index,
)
from talweg.backends.tables import RecordLayout, TensorField, build_tables
from talweg.backends.triton import jit
from talweg.backends.triton.codegen import MAX_SUM_JOB_LENGTH, TENSORS_PER_PROGRAM, InputField
from talweg.backends.triton.device_buffers import DeviceBuffers
from talweg.backends.triton.elements import compute_tiling
from talweg.compiler.kernel import Kernel

_ADDRESS_FIELDS = {torch.float32: InputField.FLOAT32_ADDRESS, torch.float64: InputField.FLOAT64_ADDRESS}


class BoundKernel:
    """See `talweg.backends.interface.BoundKernel`. A call never waits for the GPU.

    All that may change between steps is one array of arguments: the gradient addresses, then the inputs.
    """

    def __init__(self, kernel: Kernel, table: TensorTable) -> None:
        source = jit.get_source(kernel)
        self._layout = RecordLayout(kernel)
        tiling = compute_tiling(kernel, table.extents)
        tables = build_tables(kernel, self._layout, table, tiling, MAX_SUM_JOB_LENGTH)
        self._tensor_count = len(tables.records)
        self._records = np.pad(tables.records, ((0, -self._tensor_count % TENSORS_PER_PROGRAM), (0, 0)))
        padded_count = len(self._records)

        # Only the inputs that the kernel reads are uploaded, for the groups that the tensors belong to.
        group_offsets, group_indices = np.unique(table.group_offsets, return_inverse=True)
        input_offsets = group_indices * len(source.inputs) * len(InputField)
        self._records[: self._tensor_count, TensorField.INPUT_OFFSET] = input_offsets
        indices = [
            get_input_index(node.attr, offset) for offset in group_offsets.tolist() for node in source.inputs
        ]
        self._input_indices = np.array(indices, np.intp)
        self._input_rows = defaultdict(list)  # by index in `RuntimeInputs.values`
        for row, index in enumerate(indices):
            self._input_rows[index].append(row)

        self._host_arguments = np.full(padded_count + len(indices) * len(InputField), NO_GRADIENT, np.int64)
        self._host_inputs = self._host_arguments[padded_count:].reshape(-1, len(InputField))
        self._host_values = self._host_inputs[:, InputField.VALUE].view(np.float64)
        self._pack_addresses = struct.Struct(f"{self._tensor_count}q").pack_into

        self._buffers = buffers = DeviceBuffers(table.device, self._host_arguments)
        chunk_count, global_count = len(tables.chunk_to_tensor), len(kernel.global_indices)
        grid_sizes = {
            "scalars": padded_count // TENSORS_PER_PROGRAM,
            "elements": chunk_count,
            "sums": len(tables.sum_jobs),
        }
        with buffers.guard_device():
            self._device_records = buffers.upload_table(self._records)
            partials = buffers.allocate_partials(tables.partial_count)
            self._global_partials = [
                partials[slot * chunk_count :][:chunk_count] for slot in range(global_count)
            ]
            self._arguments = (
                self._device_records,
                buffers.upload_table(tables.chunk_to_tensor.astype(np.int32)),
                buffers.upload_table(tables.sum_jobs),
                partials,
                buffers.device_arguments,
                buffers.device_arguments[padded_count:],
            )
            self._launchers = [
                jit.create_launcher(kernel, part, buffers.device, grid_sizes[part])
                for part in source.functions
                if grid_sizes[part]
            ]

    def set_addresses(self, addresses: Addresses) -> None:
        self._layout.write_addresses(self._records[: self._tensor_count], addresses)
        with self._buffers.guard_device():
            self._buffers.rewrite_table(self._device_records, self._records)

    def __call__(self, gradient_addresses: Sequence[int], inputs: RuntimeInputs) -> Sequence[float | Array]:
        with self._buffers.guard_device():
            self._pack_addresses(self._host_arguments.data, 0, *gradient_addresses)
            retained_tensors = self._fill_inputs(inputs)
            self._buffers.upload_arguments()
            for launch in self._launchers:
                launch(*self._arguments)
            del retained_tensors  # torch reuses memory in stream order, so they can be freed from here on
            totals = [partials.sum() for partials in self._global_partials]  # atomics would vary the order
        return [total.item() if total.is_cpu else total for total in totals]

    def _fill_inputs(self, inputs: RuntimeInputs) -> list[torch.Tensor]:
        """Write the inputs to the host's arguments, and return the tensors whose addresses they hold."""
        self._host_inputs[:] = 0
        self._host_values[:] = inputs.values.take(self._input_indices)
        retained_tensors = []
        for index, tensor in inputs.tensors.items():
            if index in self._input_rows:
                dtype = tensor.dtype if tensor.dtype in _ADDRESS_FIELDS else torch.float64
                retained_tensors.append(tensor.to(self._buffers.device, dtype))
                for row in self._input_rows[index]:
                    self._host_inputs[row, _ADDRESS_FIELDS[dtype]] = retained_tensors[-1].data_ptr()
        return retained_tensors
