"""The Triton function that runs a kernel's element part, as a flat loop or in two-dimensional tiles."""

from collections.abc import Callable
from typing import override

from talweg.backends.interface import IntArray
from talweg.backends.tables import TensorField, Tiling, divide_rounding_up
from talweg.backends.triton import ops
from talweg.backends.triton.writer import FunctionWriter
from talweg.compiler.buffer import GRADIENT, ITEM_SIZES, QUANTIZATION_BLOCK_SIZE, BufferSpec
from talweg.compiler.kernel import Access, Kernel
from talweg.graph.op import Op

WARP_COUNT = 4
_THREAD_COUNT = 32 * WARP_COUNT
_ALIGNMENT = 16  # the bytes in a thread's widest load

# A chunk of a tiled kernel. Its program loops over the rows, `_TILE_ROWS` at a time.
_CHUNK_ROWS = 64
_CHUNK_COLUMNS = 128
_TILE_ROWS = 8


def get_chunk_size(kernel: Kernel) -> int:
    """Return the elements in a chunk of a flat kernel.

    A thread needs a whole load of the narrowest buffer, and enough bytes in flight to hide the latency.
    """
    item_sizes = [ITEM_SIZES[buffer.dtype] for buffer in kernel.element_buffers if not buffer.is_per_block]
    return _THREAD_COUNT * (16 if 1 in item_sizes or sum(item_sizes) <= 8 else 8)


def compute_tiling(kernel: Kernel, extents: IntArray) -> Tiling:
    if not kernel.is_tiled:
        return Tiling(divide_rounding_up(extents.prod(axis=1), get_chunk_size(kernel)))
    batch, rows, columns = extents.T
    row_segments = divide_rounding_up(rows, _CHUNK_ROWS)
    column_segments = divide_rounding_up(columns, _CHUNK_COLUMNS)
    return Tiling(batch * row_segments * column_segments, row_segments, column_segments)


class _ElementWriter(FunctionWriter):
    def __init__(self, kernel: Kernel, part: str) -> None:
        super().__init__(kernel, part)
        self.bases = {buffer: f"base{index}" for index, buffer in enumerate(kernel.element_buffers)}

    def write_bounds(self) -> None:
        """Define the bounds of the chunk, from `local_chunk`, its index within the tensor."""
        raise NotImplementedError

    def write_loops(self) -> None:
        """Process the chunk, and add to the variable `total{slot}` of each reduction to one number."""
        raise NotImplementedError

    @override
    def write_body(self) -> None:
        self.write_line("chunk = tl.program_id(0)")
        self.write_record_lookup("tl.load(chunk_to_tensor + chunk)")
        # The whole record is read before any branch, so that these loads wait for memory together.
        self.write_line(f"local_chunk = chunk - {self.render_field(TensorField.FIRST_CHUNK)}")
        self.write_bounds()
        for buffer, base in self.bases.items():
            field = self.layout.get_address_field(buffer)
            self.write_line(f"{base} = {'gradient' if buffer.name == GRADIENT else self.render_field(field)}")
        for node in self.kernel.uniforms:
            if node.op is Op.CONST:
                self.assign_node(node, ops.render_constant(node, self.kernel.precision))
            else:
                loaded = f"tl.load({self.render_uniform_pointer(node)})"
                self.assign_node(node, f"{loaded} != 0" if node.dtype == "bool" else loaded)

        for slot in self.layout.total_slots.values():
            self.write_line(f"total{slot} = tl.full((), 0, tl.float64)")
        with self.write_block("if is_active"):
            self.write_loops()
        for slot in self.layout.total_slots.values():
            self.write_line(f"tl.store(partials + {slot} * tl.num_programs(0) + chunk, total{slot})")

    def write_tile(
        self, shape: tuple[int, int], render_access: Callable[[BufferSpec], str], is_masked: bool
    ) -> list[str]:
        """Write the element part for one tile, and return the terms of each reduction.

        The variable `element` holds each lane's index, and if `is_masked`, `mask` says which are in bounds.
        `render_access` gives the pointers of a buffer, with `{}` in place of the value to store.
        """
        kernel, variables = self.kernel, self.variables

        def zero_masked_lanes(value: str) -> str:
            value = f"tl.broadcast_to({value}, {shape})"
            return f"tl.where(mask, {value}, 0)" if is_masked else value

        # Loads come first, so that all of them are in flight before a division branches.
        for node in sorted(kernel.element_nodes, key=lambda node: node.op is not Op.LOAD):
            if node.op is Op.ELEMENT_INDEX:
                self.assign_node(node, "element.to(tl.int32)")
            elif node.op is Op.LOAD:
                stored = f"tl.load({render_access(node.attr).format('')})"
                self.assign_node(node, ops.decode_value(stored, node.attr.dtype, kernel.precision))
            elif node.op is Op.BLOCK_MAX:
                operand = zero_masked_lanes(variables[node.args[0]])
                self.assign_node(node, ops.render_op(node, [operand], kernel.precision))
            else:
                self.assign_node(node, self.render_op(node, kernel.precision))
        if kernel.stores:  # one thread may load what another stores, as with the scale of a block
            self.write_line("tl.debug_barrier()")
        for buffer, node in kernel.stores.items():
            if buffer.shape:
                value = ops.encode_value(variables[node], buffer.dtype)
                self.write_line(f"tl.store({render_access(buffer).format(f', {value}')})")
        products = [
            " * ".join(f"{variables[factor]}.to(tl.float64)" for factor in reduction.factors)
            for reduction in kernel.reductions
        ]
        return list(map(zero_masked_lanes, products))


class FlatWriter(_ElementWriter):
    """Writes a loop over a range of elements. A tile has one line per quantization block."""

    @override
    def write_bounds(self) -> None:
        chunk_size = get_chunk_size(self.kernel)
        self.write_line(f"start = local_chunk * {chunk_size}")
        size = self.render_field(TensorField.SIZE)
        self.write_line(f"length = tl.minimum({size} - start, {chunk_size}).to(tl.int32)")

    @override
    def write_loops(self) -> None:
        chunk_size = get_chunk_size(self.kernel)
        addresses = " | ".join(base for buffer, base in self.bases.items() if not buffer.is_per_block)
        is_aligned = f"({addresses or 'start'}) % {_ALIGNMENT} == 0"
        with self.write_block(f"if (length == {chunk_size}) & ({is_aligned})"):
            self._write_range("start", chunk_size, is_masked=False)
        with self.write_block("else"):
            tile_size = 4 * _THREAD_COUNT  # short, because each element needs its own load and mask
            self.write_line("processed_count = tl.full((), 0, tl.int32)")
            with self.write_block("while processed_count < length"):
                self._write_range("(start + processed_count)", tile_size, is_masked=True)
                self.write_line(f"processed_count += {tile_size}")

    def _write_range(self, first: str, size: int, is_masked: bool) -> None:
        shape = (size // QUANTIZATION_BLOCK_SIZE, QUANTIZATION_BLOCK_SIZE)
        self.write_line(f"line = tl.arange(0, {shape[0]})[:, None]")
        self.write_line(f"offset = line * {shape[1]} + tl.arange(0, {shape[1]})[None, :]")
        self.write_line(f"element = tl.add({first}.to(tl.int32), offset, sanitize_overflow=False)")
        if is_masked:
            self.write_line("mask = offset < length - processed_count")

        def render_access(buffer: BufferSpec) -> str:
            base = ops.render_pointer(self.bases[buffer], buffer.dtype)
            if buffer.is_per_block:
                mask = f", mask=line * {shape[1]} < length - processed_count" if is_masked else ""
                return f"{base} + {first} // {shape[1]} + line{{}}{mask}"
            if is_masked:
                return f"{base} + {first} + offset{{}}, mask=mask"
            return f"tl.multiple_of({base}, {_ALIGNMENT}) + {first} + offset{{}}"

        for index, terms in enumerate(self.write_tile(shape, render_access, is_masked)):
            self.write_line(f"total{self.layout.total_slots[index]} += tl.sum({terms})")


class TiledWriter(_ElementWriter):
    """Writes a loop over the rows of a rectangle in one matrix."""

    @override
    def write_bounds(self) -> None:
        self.write_line(f"batch_size = {self.render_field(TensorField.BATCH)}")
        self.write_line(f"row_count = {self.render_field(TensorField.ROWS)}")
        self.write_line(f"column_count = {self.render_field(TensorField.COLUMNS)}")
        self.write_line(f"row_segment_count = (row_count + {_CHUNK_ROWS - 1}) // {_CHUNK_ROWS}")
        self.write_line(f"column_segment_count = (column_count + {_CHUNK_COLUMNS - 1}) // {_CHUNK_COLUMNS}")
        self.write_line("column_segment = local_chunk % column_segment_count")
        self.write_line("row_segment = local_chunk // column_segment_count % row_segment_count")
        self.write_line("matrix = local_chunk // column_segment_count // row_segment_count")

    @override
    def write_loops(self) -> None:
        shape = (_TILE_ROWS, _CHUNK_COLUMNS)
        accesses = [self.kernel.get_access(reduction.output) for reduction in self.kernel.reductions]
        first_column = f"column_segment * {_CHUNK_COLUMNS}"
        self.write_line(f"column = {first_column} + tl.arange(0, {_CHUNK_COLUMNS})[None, :]")
        self.write_line("column_mask = column < column_count")
        self.write_line(f"first_row = row_segment * {_CHUNK_ROWS}")
        self.write_line(f"end_row = tl.minimum(first_row + {_CHUNK_ROWS}, row_count)")
        for index, access in enumerate(accesses):
            if access is not Access.ROW:
                self.write_line(f"sums{index} = tl.zeros({shape}, tl.float64)")

        with self.write_block("while first_row < end_row"):
            self.write_line(f"row = first_row + tl.arange(0, {_TILE_ROWS})[:, None]")
            self.write_line("row_mask = row < end_row")
            self.write_line("mask = row_mask & column_mask")
            self.write_line("element = (matrix * row_count + row) * column_count + column")
            for index, terms in enumerate(self.write_tile(shape, self._render_access, is_masked=True)):
                if accesses[index] is Access.ROW:
                    offset = "(column_segment * batch_size + matrix) * row_count + row"
                    pointers = f"{self._render_partials(index)} + {offset}"
                    row_sums = f"tl.sum({terms}, 1, keep_dims=True)"
                    self.write_line(f"tl.store({pointers}, {row_sums}, mask=row_mask)")
                else:
                    self.write_line(f"sums{index} += {terms}")
            self.write_line(f"first_row += {_TILE_ROWS}")

        for index, access in enumerate(accesses):
            if access is Access.SCALAR:
                self.write_line(f"total{self.layout.total_slots[index]} += tl.sum(sums{index})")
            elif access is Access.COLUMN:
                offset = "(row_segment * batch_size + matrix) * column_count + column"
                pointers = f"{self._render_partials(index)} + {offset}"
                column_sums = f"tl.sum(sums{index}, 0, keep_dims=True)"
                self.write_line(f"tl.store({pointers}, {column_sums}, mask=column_mask)")

    def _render_partials(self, reduction: int) -> str:
        return f"partials + {self.render_field(self.layout.partial_fields[reduction])}"

    def _render_access(self, buffer: BufferSpec) -> str:
        offsets = {
            Access.FULL: "element{}, mask=mask",
            Access.ROW: "matrix * row_count + row{}, mask=row_mask",
            Access.COLUMN: "matrix * column_count + column{}, mask=column_mask",
            Access.MATRIX: "matrix{}",
        }
        base = ops.render_pointer(self.bases[buffer], buffer.dtype)
        return f"{base} + {offsets[self.kernel.get_access(buffer)]}"
