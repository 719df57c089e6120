"""Running the element part of a kernel on one chunk."""

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from talweg.backends.eager.call import EagerCall
from talweg.backends.eager.ops import apply_op
from talweg.backends.eager.program import Program
from talweg.backends.eager.scalars import ScalarOperands
from talweg.backends.interface import Array
from talweg.compiler.buffer import QUANTIZATION_BLOCK_SIZE, BufferSpec
from talweg.compiler.kernel import Access, Reduction
from talweg.graph.node import Node
from talweg.graph.op import Op
from talweg.graph.shape import Dim


class Chunk(NamedTuple):
    """The elements that one library call processes: a tensor, a slice of one, or several tensors.

    Attributes:
        arrays: For each buffer name, the chunk's part of each tensor's array.
        sizes: The number of elements in each part.
        start: The index of a slice's first element in its tensor.
    """

    arrays: Mapping[str, list[Array]]
    sizes: list[int]
    shape: tuple[int, ...]
    start: int = 0


def _is_on_host(value: Array) -> bool:
    return str(getattr(value, "device", "cpu")) == "cpu"


class Interpreter:
    """One run of `program` over `chunk`."""

    def __init__(self, call: EagerCall, program: Program, operands: ScalarOperands, chunk: Chunk) -> None:
        self._kernel = call.kernel
        self._ops = call.array_ops
        self._xp = call.array_ops.xp
        self._device = call.compute_device
        self._program = program
        self._values: dict[Node, Any] = operands.uniforms.copy()
        self._coefficients = operands.coefficients
        self._chunk = chunk
        self._shape = chunk.shape
        self._is_concatenated = len(chunk.sizes) > 1

    def run_program(self) -> list[Array]:
        """Run the program, and return this chunk's part of each reduction."""
        program, values = self._program, self._values
        self._run_instructions()
        sums = list(map(self._reduce, program.reductions))
        # A view of a buffer is copied, because an earlier store could change it.
        results = {
            buffer: values[node] * 1 if node in program.buffer_views else values[node]
            for buffer, node in program.stores.items()
            if values[node] is not self._chunk.arrays[buffer.name][0]
        }
        for buffer, value in results.items():
            self._store_value(buffer, value)
        return sums

    def _run_instructions(self) -> None:
        values, get_value = self._values, self._values.__getitem__
        for node, function, dead_args, reused_arg, args, _, _ in self._program.instructions:
            keywords = self._coefficients.get(node, {})
            if reused_arg is not None and self._shape:  # NumPy's scalars are immutable
                keywords = {"out": values[reused_arg], **keywords}
            if function is None:
                values[node] = self._evaluate_node(node)
            else:
                values[node] = function(*map(get_value, args), **keywords)
            for arg in dead_args:
                del values[arg]

    def _evaluate_node(self, node: Node) -> Array:
        xp, cast = self._xp, self._ops.cast
        args = [self._values[arg] for arg in node.args]
        match node.op:
            case Op.LOAD:
                dtype = self._kernel.precision if node.dtype == "float" else node.dtype
                return self._load_buffer(node.attr, dtype)
            case Op.ELEMENT_INDEX:
                return self._create_element_index()
            case Op.BLOCK_MAX:
                flat = xp.broadcast_to(args[0], self._shape).reshape(-1)
                if padding := -len(flat) % QUANTIZATION_BLOCK_SIZE:
                    flat = xp.concat([flat, xp.zeros(padding, dtype=flat.dtype, device=self._device)])
                return self._broadcast_blocks(xp.amax(flat.reshape(-1, QUANTIZATION_BLOCK_SIZE), 1))
            case Op.WHERE if not node.args[0].symbolic_shape and _is_on_host(args[0]):
                # This also keeps a NaN in the other branch out of derivatives.
                return xp.broadcast_to(args[1] if args[0] else args[2], self._shape)
            case Op.BITCAST_TO_FLOAT:
                return cast(apply_op(node, args, xp, cast), self._kernel.precision)
        return apply_op(node, args, xp, cast)

    def _create_element_index(self) -> Array:
        sizes, start = self._chunk.sizes, self._chunk.start
        index = self._ops.cast(self._xp.arange(start, start + sum(sizes), device=self._device), "int32")
        if self._is_concatenated:
            index -= self._ops.repeat(np.cumsum([0, *sizes[:-1]], dtype=np.int32), sizes, self._device)
        return index.reshape(self._shape)

    def _reduce(self, reduction: Reduction) -> Array:
        factors = {node: self._ops.cast(self._values[node], "float64") for node in set(reduction.factors)}
        terms = functools.reduce(operator.mul, (factors[node] for node in reduction.factors))
        if self._kernel.get_access(reduction.output) is Access.SCALAR:
            return terms.sum()
        assert isinstance(reduction.output, BufferSpec)
        rows_are_reduced = reduction.output.shape[0] is Dim.ONE and self._kernel.shape[0] is not Dim.ONE
        return terms.sum(-2 if rows_are_reduced else -1, keepdims=True)

    def _load_buffer(self, buffer: BufferSpec, dtype: str) -> Array:
        arrays = self._chunk.arrays[buffer.name]
        value = self._ops.concatenate(arrays) if self._is_concatenated else arrays[0]
        value = self._ops.read(value, dtype, self._device)
        return self._broadcast_blocks(value) if buffer.is_per_block else value

    def _broadcast_blocks(self, blocks: Array) -> Array:
        repeated = self._xp.broadcast_to(blocks[:, None], (len(blocks), QUANTIZATION_BLOCK_SIZE))
        return repeated.reshape(-1)[: math.prod(self._shape)].reshape(self._shape)

    def _store_value(self, buffer: BufferSpec, value: Array) -> None:
        arrays = self._chunk.arrays[buffer.name]
        if self._is_concatenated and value.shape != self._shape:
            value = self._xp.broadcast_to(value, self._shape)
        if buffer.is_per_block:
            value = value.reshape(-1)[::QUANTIZATION_BLOCK_SIZE]
        if self._is_concatenated:
            self._ops.scatter(arrays, value)
        else:
            self._ops.write(arrays[0], value)
