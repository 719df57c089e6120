"""The tables that compiled kernels walk. Every field is an int64.

A kernel's work is cut into chunks, whose bounds depend only on the tensors' sizes. Each chunk writes its own
partial sums, and *sum jobs* then add them in a fixed order. No result depends on the number of threads.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from talweg.backends.interface import Addresses, IntArray, TensorTable
from talweg.compiler.buffer import GRADIENT, BufferSpec
from talweg.compiler.kernel import Access, Kernel
from talweg.graph.op import Op


class TensorField(IntEnum):
    """The fixed fields of a tensor's record. `RecordLayout` gives the others."""

    GRADIENT = 0  # the scalar part writes its address here, or NO_GRADIENT to skip the tensor
    PARAMETER_INDEX = 1
    INPUT_OFFSET = 2
    FIRST_CHUNK = 3
    BATCH = 4
    ROWS = 5
    COLUMNS = 6
    SIZE = 7


class SumJobField(IntEnum):
    """A job sets `output[i]` to the sum of `partials[i + k * STRIDE]` over `k < COUNT`, for `i < LENGTH`."""

    TENSOR = 0
    OUTPUT_FIELD = 1  # the field of the tensor's record that holds the output's address
    OUTPUT_OFFSET = 2
    PARTIAL_OFFSET = 3
    COUNT = 4
    LENGTH = 5
    STRIDE = 6


class RecordLayout:
    """The fields of a tensor's record that depend on the kernel.

    Attributes:
        address_fields: By buffer name, the field that holds its address.
        partial_fields: By the index of a row or column reduction, the field with the offset of its partials.
        uniform_fields: By node, the field in which the scalar part passes its value to the element part.
        total_slots: By the index of a reduction to one number, its row in the partials that come first:
            a matrix with one column per chunk. The global sums take the first rows.
        width: The number of fields.
    """

    def __init__(self, kernel: Kernel) -> None:
        outputs = [reduction.output for reduction in kernel.reductions]
        totals = [index for index, output in enumerate(outputs) if kernel.get_access(output) is Access.SCALAR]
        totals.sort(key=lambda index: isinstance(outputs[index], BufferSpec))
        self.total_slots = {index: slot for slot, index in enumerate(totals)}

        self.width = len(TensorField)
        self.address_fields = {buffer.name: self._add_field() for buffer in kernel.buffers}
        self.partial_fields = {
            index: self._add_field() for index in range(len(outputs)) if index not in totals
        }
        self.uniform_fields = {node: self._add_field() for node in kernel.uniforms if node.op is not Op.CONST}

    def _add_field(self) -> int:
        self.width += 1
        return self.width - 1

    def get_address_field(self, buffer: BufferSpec) -> int:
        return TensorField.GRADIENT if buffer.name == GRADIENT else self.address_fields[buffer.name]

    def write_addresses(self, records: IntArray, addresses: Addresses) -> None:
        for name, field in self.address_fields.items():
            records[:, field] = addresses[name]


class Tiling(NamedTuple):
    """For each tensor: its number of chunks, and into how many segments they cut each matrix's axes."""

    chunk_counts: IntArray
    row_segment_counts: IntArray | int = 1
    column_segment_counts: IntArray | int = 1


class Tables(NamedTuple):
    records: IntArray
    chunk_to_tensor: IntArray
    sum_jobs: IntArray
    partial_count: int


def divide_rounding_up(dividend: IntArray, divisor: IntArray | int) -> IntArray:
    return -(-dividend // divisor)


def get_offsets(counts: IntArray) -> IntArray:
    """Return where each of several consecutive ranges of `counts` items starts."""
    return counts.cumsum() - counts


def enumerate_items(counts: IntArray) -> tuple[IntArray, IntArray]:
    """Return for each item of consecutive ranges the index of its range, and its index within that range."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - get_offsets(counts)[owners]


def build_tables(
    kernel: Kernel, layout: RecordLayout, table: TensorTable, tiling: Tiling, max_job_length: int
) -> Tables:
    """Build every table but the buffers' addresses.

    The partials of a row reduction are indexed [column segment, batch, row], and those of a column
    reduction [row segment, batch, column].
    """
    batch, rows, columns = table.extents.T
    records = np.zeros((len(batch), layout.width), np.int64)
    records[:, TensorField.PARAMETER_INDEX] = table.parameter_indices
    records[:, TensorField.INPUT_OFFSET] = table.group_offsets
    records[:, TensorField.FIRST_CHUNK] = first_chunks = get_offsets(tiling.chunk_counts)
    records[:, TensorField.BATCH : TensorField.COLUMNS + 1] = table.extents
    records[:, TensorField.SIZE] = batch * rows * columns
    chunk_to_tensor = np.repeat(np.arange(len(batch)), tiling.chunk_counts)

    jobs = [np.zeros((0, len(SumJobField)), np.int64)]
    partial_count = len(layout.total_slots) * len(chunk_to_tensor)
    for index, (_, output) in enumerate(kernel.reductions):
        if isinstance(output, int):
            continue
        if index in layout.total_slots:
            lengths, counts = np.ones_like(batch), tiling.chunk_counts
            offsets = layout.total_slots[index] * len(chunk_to_tensor) + first_chunks
        else:
            is_row = kernel.get_access(output) is Access.ROW
            lengths = batch * (rows if is_row else columns)
            segment_counts = tiling.column_segment_counts if is_row else tiling.row_segment_counts
            counts = np.where(tiling.chunk_counts > 0, segment_counts, 0)
            offsets = partial_count + get_offsets(lengths * counts)
            records[:, layout.partial_fields[index]] = offsets
            partial_count += int((lengths * counts).sum())
        output_field = layout.address_fields[output.name]
        jobs.append(_build_sum_jobs(output_field, offsets, counts, lengths, max_job_length))
    return Tables(records, chunk_to_tensor, np.concatenate(jobs), partial_count)


def _build_sum_jobs(
    output_field: int, partial_offsets: IntArray, counts: IntArray, lengths: IntArray, max_length: int
) -> IntArray:
    tensors, indices = enumerate_items(divide_rounding_up(lengths, max_length))
    starts = indices * max_length
    jobs = np.empty((len(tensors), len(SumJobField)), np.int64)
    jobs[:, SumJobField.TENSOR] = tensors
    jobs[:, SumJobField.OUTPUT_FIELD] = output_field
    jobs[:, SumJobField.OUTPUT_OFFSET] = starts
    jobs[:, SumJobField.PARTIAL_OFFSET] = partial_offsets[tensors] + starts
    jobs[:, SumJobField.COUNT] = counts[tensors]
    jobs[:, SumJobField.LENGTH] = np.minimum(lengths[tensors] - starts, max_length)
    jobs[:, SumJobField.STRIDE] = lengths[tensors]
    return jobs
