"""Filling a kernel's tables, and calling it on the right number of threads."""

import struct
from collections.abc import Sequence

import numpy as np

from talweg.backends.interface import Addresses, IntArray, RuntimeInputs, TensorTable, ThreadPool
from talweg.backends.llvm import jit, thread_pool
from talweg.backends.llvm.codegen import MIN_PARALLEL_SIZE
from talweg.backends.llvm.emitter import ChunkField, HeaderField
from talweg.backends.tables import RecordLayout, Tiling, build_tables, divide_rounding_up, enumerate_items
from talweg.compiler.kernel import Access, Kernel

CHUNK_SIZE = 32_768
"""The elements in a chunk. Large tensors stream better in chunks eight times as long."""
_MIN_SEGMENT_ROWS = 128  # keeps the partial column sums small beside the matrix
_MAX_SUM_JOB_LENGTH = 2**30

# Our worker threads are asleep, where OpenMP's are spinning, so they need more work to pay.
_ELEMENTS_PER_WORKER_THREAD = 150_000


class BoundKernel:
    """See `talweg.backends.interface.BoundKernel`."""

    def __init__(self, kernel: Kernel, table: TensorTable, pool: ThreadPool) -> None:
        self._run, self._process_chunks = jit.compile_kernel(kernel, jit.get_host_target())
        self._pool = pool
        self._layout = RecordLayout(kernel)
        self._pack_addresses = struct.Struct(f"{len(table.extents)}q").pack
        elements_per_thread = MIN_PARALLEL_SIZE if pool.gomp_parallel_address else _ELEMENTS_PER_WORKER_THREAD
        element_count = int(table.extents.prod(axis=1).sum())
        if table.sparse_rows is not None:
            column_count = int(table.extents[0, 2])
            element_count = len(table.sparse_rows) * column_count
            chunks, tiling = _list_sparse_rows(table.sparse_rows, column_count)
        else:
            chunks, tiling = (_split_rows if kernel.is_tiled else _split_elements)(kernel, table.extents)
        self._max_thread_count = element_count // elements_per_thread

        tables = build_tables(kernel, self._layout, table, tiling, _MAX_SUM_JOB_LENGTH)
        self._records = tables.records
        totals = np.zeros(len(kernel.global_indices))
        self._get_totals = totals.tolist
        self._tables = {
            HeaderField.RECORDS: tables.records,
            HeaderField.CHUNKS: chunks,
            HeaderField.SUM_JOBS: tables.sum_jobs,
            HeaderField.PARTIALS: np.zeros(tables.partial_count),
            HeaderField.TOTALS: totals,
        }
        self._header = np.zeros(len(HeaderField), np.int64)
        for field, array in self._tables.items():
            self._header[field] = array.ctypes.data
        self._header[HeaderField.TENSOR_COUNT] = len(tables.records)
        self._header[HeaderField.SUM_JOB_COUNT] = len(tables.sum_jobs)
        self._header[HeaderField.CHUNK_COUNT] = len(chunks)
        # Threads contend for the counter, so they claim short chunks several at a time.
        self._header[HeaderField.CHUNKS_PER_CLAIM] = max(len(chunks) * CHUNK_SIZE // (element_count + 1), 1)
        self._header[HeaderField.NEXT_CHUNK] = len(chunks)  # nothing can be claimed until a run starts
        self._header_address = self._header.ctypes.data

    def set_addresses(self, addresses: Addresses) -> None:
        self._layout.write_addresses(self._records, addresses)

    def __call__(self, gradient_addresses: Sequence[int], inputs: RuntimeInputs) -> Sequence[float]:
        if inputs.tensors:
            for index, tensor in inputs.tensors.items():
                inputs.values[index] = tensor.item()
        thread_count, gomp_parallel = 1, 0
        if self._max_thread_count > 1 and not thread_pool.is_forked:
            thread_count = min(self._max_thread_count, self._pool.get_thread_count())
            if thread_count > 1:
                gomp_parallel = self._pool.gomp_parallel_address
                if not gomp_parallel:
                    thread_pool.submit_tasks(thread_count - 1, self._run_worker)
        packed_addresses = self._pack_addresses(*gradient_addresses)
        self._run(self._header_address, packed_addresses, inputs.address, thread_count, gomp_parallel)
        return self._get_totals()

    def _run_worker(self) -> None:
        self._process_chunks(self._header_address)


def _get_chunk_sizes(extents: IntArray) -> IntArray:
    return np.where(extents.prod(axis=1) > 64 * CHUNK_SIZE, 8 * CHUNK_SIZE, CHUNK_SIZE)


def _split_elements(kernel: Kernel, extents: IntArray) -> tuple[IntArray, Tiling]:
    """Cut each tensor into ranges of elements, or of matrices if the kernel unrolls them."""
    sizes, chunk_sizes = extents.prod(axis=1), _get_chunk_sizes(extents)
    if kernel.matrix_size:
        sizes = extents[:, 0]
        chunk_sizes = chunk_sizes // 8
    chunk_counts = divide_rounding_up(sizes, chunk_sizes)
    tensors, indices = enumerate_items(chunk_counts)
    chunks = np.zeros((len(tensors), len(ChunkField)), np.int64)
    chunks[:, ChunkField.TENSOR] = tensors
    chunks[:, ChunkField.START] = indices * chunk_sizes[tensors]
    chunks[:, ChunkField.END] = np.minimum((indices + 1) * chunk_sizes[tensors], sizes[tensors])
    return chunks, Tiling(chunk_counts)


def _list_sparse_rows(rows: IntArray, column_count: int) -> tuple[IntArray, Tiling]:
    chunks = np.zeros((len(rows), len(ChunkField)), np.int64)
    chunks[:, ChunkField.START] = rows * column_count
    chunks[:, ChunkField.END] = (rows + 1) * column_count
    chunks[:, ChunkField.GRADIENT_OFFSET] = (np.arange(len(rows)) - rows) * column_count
    return chunks, Tiling(np.array([len(rows)]))


def _split_rows(kernel: Kernel, extents: IntArray) -> tuple[IntArray, Tiling]:
    """Cut each tensor into chunks of whole rows: several whole matrices, or one segment of one matrix."""
    batch, rows, columns = extents.T
    has_column_sums = any(kernel.get_access(output) is Access.COLUMN for _, output in kernel.reductions)
    min_rows = _MIN_SEGMENT_ROWS if has_column_sums else 1
    chunk_rows = np.maximum(_get_chunk_sizes(extents) // np.maximum(columns, 1), min_rows)
    segment_counts = divide_rounding_up(rows, chunk_rows)
    matrices_per_chunk = np.maximum(chunk_rows // np.maximum(rows, 1), 1)
    chunk_counts = divide_rounding_up(batch, matrices_per_chunk) * segment_counts * (columns > 0)

    tensors, indices = enumerate_items(chunk_counts)
    matrix_groups, segments = np.divmod(indices, segment_counts[tensors])
    first_matrices = matrix_groups * matrices_per_chunk[tensors]
    end_matrices = np.minimum(first_matrices + matrices_per_chunk[tensors], batch[tensors])
    starts = first_matrices * rows[tensors] + segments * chunk_rows[tensors]
    chunks = np.zeros((len(tensors), len(ChunkField)), np.int64)
    chunks[:, ChunkField.TENSOR] = tensors
    chunks[:, ChunkField.START] = starts
    chunks[:, ChunkField.END] = np.minimum(starts + chunk_rows[tensors], end_matrices * rows[tensors])
    chunks[:, ChunkField.ROW_SEGMENT] = segments
    return chunks, Tiling(chunk_counts, row_segment_counts=segment_counts)
