"""The scalar part of a kernel. Scalars are NumPy's, on the host, unless their formula has a tensor input."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from talweg.backends.eager.call import EagerCall
from talweg.backends.eager.fusion import MINUS_ONE
from talweg.backends.eager.ops import Function, apply_op, get_function
from talweg.backends.eager.program import Program, select_program
from talweg.backends.interface import Array, get_input_index
from talweg.compiler.kernel import Kernel
from talweg.graph.node import Node
from talweg.graph.op import Op

_HOST_DTYPES = {"float": np.float64, "int32": np.int32, "int16": np.int16, "bool": np.bool_}
_HOST_TYPES = (np.generic, np.ndarray)


@functools.lru_cache(maxsize=1024)
def _get_scalar_steps(kernel: Kernel) -> tuple[dict[Node, Any], list[tuple[Node, Function | None]]]:
    """Return the constants, and each other scalar node with its NumPy function if it has one."""
    nodes = kernel.scalar_nodes
    constants = {node: _HOST_DTYPES[node.dtype](node.attr) for node in nodes if node.op is Op.CONST}
    return constants, [(node, get_function(node.op, np)) for node in nodes if node not in constants]


class ScalarOperands(NamedTuple):
    """The scalars that a program needs.

    Attributes:
        coefficients: For each node that a fused operation computes, the keyword argument of that operation.
    """

    uniforms: dict[Node, Any]
    coefficients: dict[Node, dict[str, float]]


class ScalarPart:
    """The scalars of the tensors at `indices`. They are the same for all, except for the parameter index."""

    def __init__(self, call: EagerCall, indices: list[int]) -> None:
        self._call = call
        self._ops = call.array_ops
        self._indices = indices
        self._values: dict[Node, Any] = {}

    def evaluate_nodes(self) -> bool:
        """Compute every scalar, and return whether the kernel's predicate holds."""
        kernel, values = self._call.kernel, self._values
        constants, steps = _get_scalar_steps(kernel)
        values.update(constants)
        is_on_host = not self._call.inputs.tensors
        for node, function in steps:
            if function and is_on_host:
                values[node] = function(*map(values.__getitem__, node.args))
            else:
                values[node] = self._evaluate_node(node)
        return kernel.predicate is None or bool(values[kernel.predicate])

    def select_program(self) -> Program:
        return select_program(self._call.kernel, self._values, self._ops.xp, self._call.is_plain)

    def get_operands(self, program: Program, sizes: list[int]) -> ScalarOperands:
        """Return the operands of `program` for the concatenation of tensors of `sizes`."""
        uniforms = {
            node: self._convert_uniform(node, sizes, node in program.branch_uniforms)
            for node in program.uniforms
        }
        return ScalarOperands(uniforms, self._compute_coefficients(program))

    def get_foreach_operands(self, program: Program) -> ScalarOperands:
        """Return the operands of `program` for `foreach` operations. No input may be a tensor."""
        # On the CPU, torch would convert a number to a tensor again for each tensor of the list.
        convert = self._to_array if self._call.table.device == "cpu" else float
        uniforms = {node: convert(self._round_to_precision(self._values[node])) for node in program.uniforms}
        return ScalarOperands(uniforms, self._compute_coefficients(program))

    def _compute_coefficients(self, program: Program) -> dict[Node, dict[str, float]]:
        coefficients = {}
        for node, *_, fused_name, factors in program.instructions:
            if fused_name:
                product = math.prod(-1 if factor is MINUS_ONE else self._values[factor] for factor in factors)
                keyword = "alpha" if fused_name == "add" else "value"
                coefficients[node] = {keyword: float(self._round_to_precision(product))}
        return coefficients

    def _round_to_precision(self, value: Any) -> Any:
        return np.float32(value) if self._call.kernel.precision == "float32" else np.float64(value)

    def store_values(self) -> None:
        """Write the scalar buffers."""
        for buffer, node in self._call.kernel.stores.items():
            if not buffer.shape:
                arrays = self._call.arrays[buffer.name]
                self._ops.fill([arrays[index] for index in self._indices], self._to_array(self._values[node]))

    def _evaluate_node(self, node: Node) -> Any:
        if not node.args:
            return self._read_leaf(node)
        args = [self._values[arg] for arg in node.args]
        if node.op is Op.WHERE and isinstance(args[0], np.generic):
            return args[1] if args[0] else args[2]
        if isinstance(args[0], _HOST_TYPES) and isinstance(args[-1], _HOST_TYPES):
            return apply_op(node, args, np, lambda value, dtype: value.astype(dtype))
        return apply_op(node, list(map(self._to_array, args)), self._ops.xp, self._ops.cast)

    def _read_leaf(self, node: Node) -> Any:
        call, first = self._call, self._indices[0]
        if node.op is Op.PARAMETER_INDEX:
            indices = np.array([call.table.parameter_indices[index] for index in self._indices], np.int32)
            return indices if len(indices) > 1 else indices[0]
        if node.op is Op.LOAD:
            return np.float64(call.arrays[node.attr.name][first].item())
        index = get_input_index(node.attr, call.table.group_offsets[first])
        tensor = call.inputs.tensors.get(index)
        if tensor is None:
            return call.inputs.values[index]
        if not tensor.is_cpu:  # torch mixes devices only for a scalar that is on the CPU
            tensor = tensor.to(call.compute_device)
        return self._ops.cast(tensor.reshape(()), "float64")

    def _convert_uniform(self, node: Node, sizes: list[int], is_branch: bool) -> Array:
        """Convert a scalar to the form in which the element part takes it."""
        value, precision = self._values[node], self._call.kernel.precision
        if not isinstance(value, _HOST_TYPES):
            return self._ops.cast(value, precision) if node.dtype == "float" else value
        if node.dtype == "float":
            value = self._round_to_precision(value)
        if isinstance(value, np.ndarray):
            return self._ops.repeat(value, sizes, self._call.compute_device)
        # torch passes a CPU scalar along with the launch, except in `where`, which would wait for a copy.
        return self._to_array(value, self._call.compute_device if is_branch else "cpu")

    def _to_array(self, value: Any, device: str = "cpu") -> Array:
        xp = self._ops.xp
        if xp is np or not isinstance(value, np.generic):
            return value
        return xp.scalar_tensor(value.item(), dtype=getattr(xp, type(value).__name__), device=device)
