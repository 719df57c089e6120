"""`process_chunks` for stacks of small matrices, such as the 3×3 filters of a convolution.

One vector holds several whole matrices. Sums along an axis and broadcasts are then shuffles of that vector.
"""

import functools
from typing import Any, override

import numpy as np
from llvmlite import ir

from talweg.backends.interface import IntArray
from talweg.backends.llvm.control_flow import emit_range_loop
from talweg.backends.llvm.emitter import TargetFeatures
from talweg.backends.llvm.ops import I32, I64, STORED_TYPES, IRValue, VectorBuilder
from talweg.backends.llvm.worker import WorkerEmitter
from talweg.compiler.buffer import BufferSpec
from talweg.compiler.kernel import Kernel
from talweg.graph.node import Node
from talweg.graph.op import Op
from talweg.graph.shape import PER_MATRIX, Dim, Shape, broadcast_shapes


class UnrolledWorkerEmitter(WorkerEmitter):
    """Emits a flat loop over the matrices of a kernel that has a `matrix_size`.

    A value of shape (rows, columns) has one lane per element of the iteration's matrices, in memory order,
    and one of a smaller shape has correspondingly fewer. Uniforms have one lane per matrix.
    """

    def __init__(self, kernel: Kernel, function: Any, features: TargetFeatures) -> None:
        super().__init__(kernel, function, features)
        assert kernel.matrix_size
        rows, columns = kernel.matrix_size
        self._sizes = {Dim.ONE: 1, Dim.ROWS: rows, Dim.COLUMNS: columns}
        self._has_native_half = features.has_native_half
        self._matrix_count = self._width  # in one iteration of the current loop

    @override
    def _emit_vector_loop(self, start: IRValue, length: IRValue) -> None:
        """Emit whole vectors, and then single matrices. LLVM cannot mask vectors of every length."""
        builder = self.builder
        vector_end = builder.add(start, builder.and_(length, I64(-self._width)))
        loops = [(start, vector_end, self._width), (vector_end, builder.add(start, length), 1)]
        for first, end, matrix_count in loops:
            self._matrix_count = matrix_count
            with emit_range_loop(builder, first, end, matrix_count) as matrix:
                self._emit_matrices(matrix)

    def _emit_matrices(self, matrix: IRValue) -> None:
        values = dict(self._invariants)
        for node in self.kernel.element_nodes:
            values[node] = self._emit_node(node, values, matrix)
        for buffer, node in self.kernel.stores.items():
            if buffer.shape:
                vectors = self._create_vector_builder(buffer.shape)
                value = self._broadcast_lanes(values[node], node.symbolic_shape, buffer.shape)
                address = self._get_matrix_address(buffer, matrix)
                vectors.store_vector(vectors.encode_value(value, buffer.dtype), address, None)
        for reduction, (factors, _) in enumerate(self.kernel.reductions):
            terms, shape = self._multiply_factors(factors, values)
            sums = self._add_selections(terms, self._get_lanes(shape).reshape(-1, self._matrix_count))
            if self._matrix_count == 1:
                sums = self.builder.insert_element(self._zeros, self._vectors.sum_lanes(sums), I32(0))
            self._accumulate_terms(reduction, sums, matrix, None)

    def _emit_node(self, node: Node, values: dict[Node, IRValue], matrix: IRValue) -> IRValue:
        shape = node.symbolic_shape
        vectors = self._create_vector_builder(shape)
        if node.op is Op.ELEMENT_INDEX:
            first = self.builder.trunc(self._get_first_index(shape, matrix), I32)
            return self.builder.add(vectors.broadcast(first), vectors.get_element_offsets())
        if node.op is Op.LOAD:
            address, dtype = self._get_matrix_address(node.attr, matrix), node.attr.dtype
            stored = vectors.load_vector(address, STORED_TYPES[dtype], None)
            return vectors.decode_value(stored, dtype)
        if node.op is Op.UNROLLED_SUM:
            terms, terms_shape = self._multiply_factors(node.args, values)
            return self._add_selections(terms, np.moveaxis(self._get_lanes(terms_shape), node.attr, 0))
        args = [self._broadcast_lanes(values[arg], arg.symbolic_shape, shape) for arg in node.args]
        return vectors.apply_op(node, args)

    def _multiply_factors(
        self, factors: tuple[Node, ...], values: dict[Node, IRValue]
    ) -> tuple[IRValue, Shape]:
        shape = broadcast_shapes(*(factor.symbolic_shape for factor in factors))
        operands = [self._broadcast_lanes(values[factor], factor.symbolic_shape, shape) for factor in factors]
        return functools.reduce(self.builder.fmul, operands), shape

    def _get_lanes(self, shape: Shape) -> IntArray:
        """Return the lane of each entry of a value of `shape`, by (matrix, row, column)."""
        rows, columns = (self._sizes[dim] for dim in shape or PER_MATRIX)
        return np.arange(self._matrix_count * rows * columns).reshape(self._matrix_count, rows, columns)

    def _create_vector_builder(self, shape: Shape) -> VectorBuilder:
        lane_count = self._get_lanes(shape).size
        return VectorBuilder(self.builder, self.kernel.precision, lane_count, self._has_native_half)

    def _get_first_index(self, shape: Shape, matrix: IRValue) -> IRValue:
        return self.builder.mul(matrix, I64(self._get_lanes(shape)[0].size))

    def _get_matrix_address(self, buffer: BufferSpec, matrix: IRValue) -> IRValue:
        return self._get_element_address(buffer, self._get_first_index(buffer.shape, matrix))

    def _select_lanes(self, vector: IRValue, lanes: IntArray) -> IRValue:
        indices = ir.VectorType(I32, lanes.size)(lanes.ravel().tolist())
        return self.builder.shuffle_vector(vector, vector, indices)

    def _add_selections(self, vector: IRValue, selections: IntArray) -> IRValue:
        """Return the sum of the selections of lanes along the first axis of `selections`."""
        terms = [self._select_lanes(vector, lanes) for lanes in selections]
        return functools.reduce(self.builder.fadd, terms)

    def _broadcast_lanes(self, vector: IRValue, source: Shape, target: Shape) -> IRValue:
        if source == target:
            return vector
        lanes = np.broadcast_to(self._get_lanes(source), self._get_lanes(target).shape)
        return self._select_lanes(vector, lanes)
