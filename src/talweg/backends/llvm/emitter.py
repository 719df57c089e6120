"""What the functions of a kernel's module share: the layout of their tables, and reading them."""

from enum import IntEnum
from typing import Any, NamedTuple

from llvmlite import ir

from talweg.backends.interface import NO_GRADIENT
from talweg.backends.llvm.ops import DOUBLE, I64, POINTER, IRType, IRValue
from talweg.backends.tables import RecordLayout, TensorField
from talweg.compiler.kernel import Kernel


class TargetFeatures(NamedTuple):
    """What the generated code depends on. No feature changes a result."""

    has_native_half: bool
    has_512_bit_vectors: bool


class HeaderField(IntEnum):
    """The fields of the first argument of each function. Plural names hold the address of a table."""

    NEXT_CHUNK = 0
    FINISHED_CHUNK_COUNT = 1
    TENSOR_COUNT = 2
    RECORDS = 3
    CHUNK_COUNT = 4
    CHUNKS = 5
    SUM_JOB_COUNT = 6
    SUM_JOBS = 7
    PARTIALS = 8
    TOTALS = 9
    CHUNKS_PER_CLAIM = 10


class ChunkField(IntEnum):
    """A chunk is a range of elements, of unrolled matrices, or of rows numbered across the batch."""

    TENSOR = 0
    START = 1
    END = 2
    ROW_SEGMENT = 3
    GRADIENT_OFFSET = 4  # added to an element's index to give its index in the gradient


class FunctionEmitter:
    """The base of the classes that emit one function."""

    def __init__(self, kernel: Kernel, function: Any) -> None:
        self.kernel = kernel
        self.layout = RecordLayout(kernel)
        self.args = function.args
        self.header = function.args[0]
        self.builder = ir.IRBuilder(function.append_basic_block())

    def get_address(self, base: IRValue, index: int | IRValue, item_type: IRType = I64) -> IRValue:
        offset = I64(int(index)) if isinstance(index, int) else index
        return self.builder.gep(base, [offset], source_etype=item_type)

    def load_field(self, record: IRValue, field: int | IRValue, field_type: IRType = I64) -> IRValue:
        return self.builder.load(self.get_address(record, field), typ=field_type)

    def get_table_entry(self, table: HeaderField, index: IRValue, width: int) -> IRValue:
        return self.get_address(self.load_field(self.header, table, POINTER), index, ir.ArrayType(I64, width))

    def get_record(self, tensor_index: IRValue) -> IRValue:
        return self.get_table_entry(HeaderField.RECORDS, tensor_index, self.layout.width)

    def get_partial_address(self, offset: IRValue) -> IRValue:
        return self.get_address(self.load_field(self.header, HeaderField.PARTIALS, POINTER), offset, DOUBLE)

    def get_total_address(self, slot: int, chunk_index: IRValue) -> IRValue:
        """Return where a chunk stores its part of the total in `slot`."""
        first = self.builder.mul(self.load_field(self.header, HeaderField.CHUNK_COUNT), I64(slot))
        return self.get_partial_address(self.builder.add(first, chunk_index))

    def is_active(self, record: IRValue) -> IRValue:
        return self.builder.icmp_signed("!=", self.load_field(record, TensorField.GRADIENT), I64(NO_GRADIENT))
