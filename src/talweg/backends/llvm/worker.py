"""The function `process_chunks`: it claims chunks until none is left, and runs the element part on each.

Any number of threads may call it, at any time.
"""

from contextlib import nullcontext
from typing import Any

from llvmlite import ir

from talweg.backends.llvm.control_flow import emit_range_loop, emit_variable, emit_while_loop
from talweg.backends.llvm.emitter import ChunkField, FunctionEmitter, HeaderField, TargetFeatures
from talweg.backends.llvm.ops import DOUBLE, I1, I8, I32, I64, POINTER, STORED_TYPES, IRValue, VectorBuilder
from talweg.backends.llvm.paired_lanes import PairedVectorBuilder
from talweg.backends.llvm.transcendentals import TRANSCENDENTAL_OPS, emit_transcendental
from talweg.backends.tables import TensorField
from talweg.compiler.buffer import GRADIENT, ITEM_SIZES, QUANTIZATION_BLOCK_SIZE, BufferSpec
from talweg.compiler.kernel import Access, Kernel
from talweg.graph.node import Node
from talweg.graph.op import Op

PREFETCH_BYTES = 512
"""How far ahead to prefetch. With this many streams, the processor's own prefetcher falls behind.

A longer distance evicts lines before they are used, and is slower than no prefetching on some processors.
"""


def select_vector_width(kernel: Kernel, features: TargetFeatures) -> int:
    """Return the lanes per iteration."""
    if kernel.has_block_buffers:
        return QUANTIZATION_BLOCK_SIZE
    # With sums, the width is the same on every processor, so that the results are too.
    if kernel.matrix_size:  # counts matrices
        return 8 if kernel.matrix_size == (1, 1) else 4
    if kernel.is_tiled:  # rows may be short, and a masked store is slow
        return 8
    if kernel.reductions:
        return 32 if len(kernel.reductions) == 1 else 16
    # A long formula waits for its own results, so it takes two registers' worth of lanes.
    is_long = len(kernel.element_nodes) > 32
    return 32 if is_long and features.has_512_bit_vectors else 16


def can_reorder_lanes(kernel: Kernel) -> bool:
    """Return whether `kernel` has only bfloat16 and 8-bit buffers, and no result depends on lane order."""
    dtypes = {buffer.dtype for buffer in kernel.element_buffers}
    return kernel.precision == "float32" and dtypes <= {"bfloat16", "uint8"} and not kernel.reductions


class WorkerEmitter(FunctionEmitter):
    """Emits `process_chunks`."""

    def __init__(self, kernel: Kernel, function: Any, features: TargetFeatures) -> None:
        super().__init__(kernel, function)
        self._width = select_vector_width(kernel, features)
        builder_class = PairedVectorBuilder if can_reorder_lanes(kernel) else VectorBuilder
        self._vectors = builder_class(self.builder, kernel.precision, self._width, features.has_native_half)
        self._lane_indices = self._vectors.get_type(I32)(list(range(self._width)))
        self._zeros = self._vectors.get_type(DOUBLE)(None)
        # The current chunk and row:
        self._bases: dict[BufferSpec, IRValue] = {}  # the address of each buffer
        self._invariants: dict[Node, IRValue] = {}  # the vectors that are the same throughout the row
        self._accumulators: dict[int, IRValue] = {}  # by reduction: a vector variable, or the column sums
        self._column_offset = I64(0)  # where the row's matrix starts in a per-column buffer

    def emit_function(self) -> None:
        builder, header = self.builder, self.header
        with emit_while_loop(builder) as break_unless:
            claim_size = self.load_field(header, HeaderField.CHUNKS_PER_CLAIM)
            chunk_count = self.load_field(header, HeaderField.CHUNK_COUNT)
            next_chunk = self.get_address(header, HeaderField.NEXT_CHUNK)
            first = builder.atomic_rmw("add", next_chunk, claim_size, "acquire")
            break_unless(builder.icmp_signed("<", first, chunk_count))
            claim_end = builder.add(first, claim_size)
            end = self._vectors.call_intrinsic("smin", I64, [claim_end, chunk_count], [I64])
            with emit_range_loop(builder, first, end) as index:
                self._emit_claimed_chunk(index)
            finished_count = self.get_address(header, HeaderField.FINISHED_CHUNK_COUNT)
            builder.atomic_rmw("add", finished_count, builder.sub(end, first), "release")
        builder.ret_void()

    def _emit_claimed_chunk(self, index: IRValue) -> None:
        builder = self.builder
        chunk = self.get_table_entry(HeaderField.CHUNKS, index, len(ChunkField))
        record = self.get_record(self.load_field(chunk, ChunkField.TENSOR))
        for reduction in self.layout.total_slots:
            self._accumulators[reduction] = emit_variable(builder, self._zeros)
        with builder.if_then(self.is_active(record)):
            self._emit_chunk(chunk, record)
        for reduction, slot in self.layout.total_slots.items():
            builder.store(self._sum_lanes(reduction), self.get_total_address(slot, index))

    def _emit_chunk(self, chunk: IRValue, record: IRValue) -> None:
        kernel, vectors = self.kernel, self._vectors
        for buffer in kernel.element_buffers:
            self._bases[buffer] = self.load_field(record, self.layout.get_address_field(buffer), POINTER)
            if buffer.name == GRADIENT:
                offset = self.load_field(chunk, ChunkField.GRADIENT_OFFSET)
                self._bases[buffer] = self._get_element_address(buffer, offset)
        for node in kernel.uniforms:
            if node.op is Op.CONST:
                self._invariants[node] = vectors.make_constant(node)
            else:
                field = self.layout.uniform_fields[node]
                value = self.load_field(record, field, vectors.scalar_types[node.dtype])
                self._invariants[node] = vectors.broadcast(value)

        start, end = self.load_field(chunk, ChunkField.START), self.load_field(chunk, ChunkField.END)
        if not kernel.is_tiled:
            self._emit_vector_loop(start, self.builder.sub(end, start))
            return
        builder, row_count = self.builder, self.load_field(record, TensorField.ROWS)
        last_matrix = builder.udiv(builder.sub(end, I64(1)), row_count)
        # A chunk is either several whole matrices, or some rows of one.
        rows_per_matrix = vectors.call_intrinsic("smin", I64, [builder.sub(end, start), row_count], [I64])
        first_matrix = builder.udiv(start, row_count)
        with emit_range_loop(builder, first_matrix, builder.add(last_matrix, I64(1))) as matrix:
            matrix_start = builder.mul(matrix, row_count)
            first_row = builder.select(builder.icmp_signed("<", start, matrix_start), matrix_start, start)
            self._emit_matrix(matrix, first_row, builder.add(first_row, rows_per_matrix), chunk, record)

    def _emit_matrix(
        self, matrix: IRValue, first_row: IRValue, end_row: IRValue, chunk: IRValue, record: IRValue
    ) -> None:
        builder, kernel = self.builder, self.kernel
        column_count = self.load_field(record, TensorField.COLUMNS)
        self._column_offset = builder.mul(matrix, column_count)
        self._load_invariants(Access.MATRIX, matrix)
        row_sums = {}
        for reduction, field in self.layout.partial_fields.items():
            partials = self.get_partial_address(self.load_field(record, field))
            if kernel.get_access(kernel.reductions[reduction].output) is Access.ROW:
                row_sums[reduction] = partials
            else:
                segment = self.load_field(chunk, ChunkField.ROW_SEGMENT)
                segment_start = builder.mul(segment, self.load_field(record, TensorField.BATCH))
                offset = builder.mul(builder.add(segment_start, matrix), column_count)
                self._accumulators[reduction] = sums = self.get_address(partials, offset)
                args = [sums, I8(0), builder.mul(column_count, I64(ITEM_SIZES["float64"])), I1(0)]
                self._vectors.call_intrinsic("memset", ir.VoidType(), args, [POINTER, I64])

        with emit_range_loop(builder, first_row, end_row) as row:
            self._load_invariants(Access.ROW, row)
            for reduction in row_sums:
                self._accumulators[reduction] = emit_variable(builder, self._zeros)
            self._emit_vector_loop(builder.mul(row, column_count), column_count)
            for reduction, partials in row_sums.items():
                builder.store(self._sum_lanes(reduction), self.get_address(partials, row))

    def _load_invariants(self, access: Access, index: IRValue) -> None:
        """Load entry `index` of each buffer that has one entry per row, or one per matrix."""
        for node in self.kernel.element_nodes:
            if node.op is Op.LOAD and self.kernel.get_access(node.attr) is access:
                address = self._get_element_address(node.attr, index)
                value = self.builder.load(address, typ=STORED_TYPES[node.attr.dtype])
                self._invariants[node] = self._vectors.broadcast(self._vectors.convert_float(value))

    def _emit_vector_loop(self, start: IRValue, length: IRValue) -> None:
        """Emit whole vectors for the elements from `start`, and then a masked one for the remainder."""
        builder = self.builder
        unmasked_length = builder.and_(length, I64(-self._width))
        with emit_range_loop(builder, I64(0), unmasked_length, self._width) as column:
            element = builder.add(start, column)
            with builder.if_then(self._may_change(element)) if self.kernel.skip_if_zero else nullcontext():
                self._emit_element_part(element, column, None)
        with builder.if_then(builder.icmp_signed("<", unmasked_length, length)):
            remainder = self._vectors.broadcast(builder.trunc(builder.sub(length, unmasked_length), I32))
            mask = builder.icmp_signed("<", self._lane_indices, remainder)
            self._emit_element_part(builder.add(start, unmasked_length), unmasked_length, mask)

    def _may_change(self, element: IRValue) -> IRValue:
        """Return whether any bit of the buffers in `skip_if_zero` is set in the vector at `element`."""
        vectors, is_nonzero = self._vectors, I1(0)
        for buffer in self.kernel.skip_if_zero:
            stored = self._load_buffer(buffer, element, element, None)
            word_count = self._width * ITEM_SIZES[buffer.dtype] // 8
            words = self.builder.bitcast(stored, ir.VectorType(I64, word_count))
            bits = vectors.call_intrinsic("vector.reduce.or", I64, [words], [words.type])
            is_nonzero = self.builder.or_(is_nonzero, self.builder.icmp_signed("!=", bits, I64(0)))
        return is_nonzero

    def _emit_element_part(self, element: IRValue, column: IRValue, mask: IRValue | None) -> None:
        builder, vectors, kernel = self.builder, self._vectors, self.kernel
        values = dict(self._invariants)
        for node in kernel.element_nodes:
            if node in values:
                continue
            if node.op is Op.ELEMENT_INDEX:
                first_index = vectors.broadcast(builder.trunc(element, I32))
                values[node] = builder.add(first_index, vectors.get_element_offsets())
            elif node.op is Op.LOAD:
                stored = self._load_buffer(node.attr, element, column, mask)
                values[node] = vectors.decode_value(stored, node.attr.dtype)
            elif node.op is Op.BLOCK_MAX:
                values[node] = vectors.apply_op(node, [self._zero_masked_lanes(values[node.args[0]], mask)])
            elif node.op in TRANSCENDENTAL_OPS:
                values[node] = emit_transcendental(vectors, node.op, [values[arg] for arg in node.args])
            else:
                values[node] = vectors.apply_op(node, [values[arg] for arg in node.args])
        for buffer, node in kernel.stores.items():
            if buffer.shape:
                self._store_buffer(buffer, vectors.encode_value(values[node], buffer.dtype), element, mask)
        for reduction, (factors, _) in enumerate(kernel.reductions):
            terms, *others = (vectors.convert_float(values[factor], DOUBLE) for factor in factors)
            self._accumulate_terms(reduction, builder.fmul(terms, *others) if others else terms, column, mask)

    def _accumulate_terms(
        self, reduction: int, terms: IRValue, column: IRValue, mask: IRValue | None
    ) -> None:
        builder, address = self.builder, self._accumulators[reduction]
        if self.kernel.get_access(self.kernel.reductions[reduction].output) is not Access.COLUMN:
            builder.store(builder.fadd(builder.load(address), self._zero_masked_lanes(terms, mask)), address)
            return
        address = self.get_address(address, column)
        sums = self._vectors.load_vector(address, DOUBLE, mask)
        self._vectors.store_vector(builder.fadd(sums, terms), address, mask)

    def _zero_masked_lanes(self, value: IRValue, mask: IRValue | None) -> IRValue:
        return value if mask is None else self.builder.select(mask, value, value.type(None))

    def _sum_lanes(self, reduction: int) -> IRValue:
        return self._vectors.sum_lanes(self.builder.load(self._accumulators[reduction]))

    def _get_element_address(self, buffer: BufferSpec, element: IRValue) -> IRValue:
        index = self.builder.udiv(element, I64(QUANTIZATION_BLOCK_SIZE)) if buffer.is_per_block else element
        return self.get_address(self._bases[buffer], index, STORED_TYPES[buffer.dtype])

    def _load_buffer(
        self, buffer: BufferSpec, element: IRValue, column: IRValue, mask: IRValue | None
    ) -> IRValue:
        access = self.kernel.get_access(buffer)
        index = self.builder.add(self._column_offset, column) if access is Access.COLUMN else element
        address = self._get_element_address(buffer, index)
        if access is Access.BLOCK:
            return self._vectors.broadcast(self.builder.load(address, typ=I8))
        if access is Access.FULL and mask is None:
            for offset in range(PREFETCH_BYTES, PREFETCH_BYTES + self._width * ITEM_SIZES[buffer.dtype], 64):
                args = [self.get_address(address, offset, I8), I32(0), I32(3), I32(1)]  # read, keep, data
                self._vectors.call_intrinsic("prefetch", ir.VoidType(), args, [POINTER])
        return self._vectors.load_vector(address, STORED_TYPES[buffer.dtype], mask)

    def _store_buffer(
        self, buffer: BufferSpec, value: IRValue, element: IRValue, mask: IRValue | None
    ) -> None:
        address = self._get_element_address(buffer, element)
        if buffer.is_per_block:
            self.builder.store(self.builder.extract_element(value, I32(0)), address)
        else:
            self._vectors.store_vector(value, address, mask)
