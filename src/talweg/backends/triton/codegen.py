"""A kernel as the source of up to three Triton functions, which are launched in this order.

`scalars` runs the scalar part with one lane per tensor, and writes the uniforms to each tensor's record.
`elements` runs the element part with one program per chunk. `sums` runs one sum job per program.
"""

from enum import IntEnum
from typing import NamedTuple, override

from talweg.backends.interface import NO_GRADIENT
from talweg.backends.tables import SumJobField, TensorField
from talweg.backends.triton import ops
from talweg.backends.triton.elements import WARP_COUNT, FlatWriter, TiledWriter
from talweg.backends.triton.writer import FunctionWriter
from talweg.compiler.buffer import BufferSpec
from talweg.compiler.kernel import Kernel
from talweg.graph.node import Node
from talweg.graph.op import Op

TENSORS_PER_PROGRAM = 32
"""The lanes of `scalars`. The tables are padded to a multiple of this with tensors that have no gradient."""
MAX_SUM_JOB_LENGTH = 128
WARP_COUNTS = {"scalars": 1, "elements": WARP_COUNT, "sums": WARP_COUNT}


class InputField(IntEnum):
    """The fields of a run-time input. It is read from one of the addresses, unless both are 0."""

    VALUE = 0
    FLOAT32_ADDRESS = 1
    FLOAT64_ADDRESS = 2


class KernelSource(NamedTuple):
    """A kernel in Triton's language.

    Attributes:
        functions: The source of each function that the kernel needs, in launch order.
        inputs: The run-time inputs, in the order in which each group's are uploaded.
    """

    functions: dict[str, str]
    inputs: list[Node]


def get_inputs(kernel: Kernel) -> list[Node]:
    return [node for node in kernel.scalar_nodes if node.op is Op.INPUT]


def generate_source(kernel: Kernel) -> KernelSource:
    writers: dict[str, type[FunctionWriter]] = {}
    computes_scalars = any(node.op is not Op.CONST for node in kernel.scalar_nodes)
    stores_scalars = any(not buffer.shape for buffer in kernel.stores)
    if computes_scalars or stores_scalars:
        writers["scalars"] = _ScalarWriter
    if kernel.shape or kernel.reductions:
        writers["elements"] = TiledWriter if kernel.is_tiled else FlatWriter
    if kernel.has_tensor_sums:
        writers["sums"] = _SumWriter
    functions = {part: writer(kernel, part).render_function() for part, writer in writers.items()}
    return KernelSource(functions, get_inputs(kernel))


class _ScalarWriter(FunctionWriter):
    @override
    def write_body(self) -> None:
        kernel, variables = self.kernel, self.variables
        lanes = f"tl.program_id(0) * {TENSORS_PER_PROGRAM} + tl.arange(0, {TENSORS_PER_PROGRAM})"
        self.write_record_lookup(lanes, after_scalar_part=False)
        self.write_line(f"group = inputs + {self.render_field(TensorField.INPUT_OFFSET)}")
        for index, node in enumerate(get_inputs(kernel)):
            self._write_input(node, index * len(InputField))
        for node in kernel.scalar_nodes:
            if node.args:
                self.assign_node(node, self.render_op(node, "float64"))
            elif node.op is Op.CONST:
                self.assign_node(node, ops.render_constant(node, "float64", (TENSORS_PER_PROGRAM,)))
            elif node.op is Op.LOAD:
                pointer = self._render_scalar_pointer(node.attr)
                self.assign_node(node, f"tl.load({pointer}, mask=is_active, other=0)")
            elif node.op is Op.PARAMETER_INDEX:
                self.assign_node(node, f"{self.render_field(TensorField.PARAMETER_INDEX)}.to(tl.int32)")

        if kernel.predicate is not None:
            self.write_line(f"is_active = is_active & {variables[kernel.predicate]}")
            gradient = f"tl.where(is_active, gradient, {NO_GRADIENT})"
            self.write_line(f"tl.store(record + {TensorField.GRADIENT:d}, {gradient})")
        for node in self.layout.uniform_fields:
            value = ops.encode_value(variables[node], self.get_uniform_dtype(node))
            self.write_line(f"tl.store({self.render_uniform_pointer(node)}, {value})")
        for buffer, node in kernel.stores.items():
            if not buffer.shape:
                pointer = self._render_scalar_pointer(buffer)
                self.write_line(f"tl.store({pointer}, {variables[node]}, mask=is_active)")

    def _render_scalar_pointer(self, buffer: BufferSpec) -> str:
        return ops.render_pointer(self.render_field(self.layout.get_address_field(buffer)), buffer.dtype)

    def _write_input(self, node: Node, offset: int) -> None:
        self.assign_node(node, f"tl.load(group + {offset + InputField.VALUE}).to(tl.float64, bitcast=True)")
        dtypes = {InputField.FLOAT32_ADDRESS: "float32", InputField.FLOAT64_ADDRESS: "float64"}
        for field, dtype in dtypes.items():
            self.write_line(f"address = tl.load(group + {offset + field})")
            pointer = ops.render_pointer("address", dtype)
            loaded = f"tl.load({pointer}, mask=address != 0, other=0).to(tl.float64)"
            self.assign_node(node, f"tl.where(address != 0, {loaded}, {self.variables[node]})")


class _SumWriter(FunctionWriter):
    @override
    def write_body(self) -> None:
        self.write_line(f"job = sum_jobs + tl.program_id(0).to(tl.int64) * {len(SumJobField)}")
        for field in SumJobField:
            self.write_line(f"job_{field.name.lower()} = tl.load(job + {field:d})")
        self.write_record_lookup("job_tensor")
        self.write_line(f"output = {ops.render_pointer('tl.load(record + job_output_field)', 'float64')}")
        self.write_line("count = tl.where(is_active, job_count, 0)")
        with self.write_block("if job_length == 1"):
            self._write_sum("single", 16 * MAX_SUM_JOB_LENGTH, 1)
        with self.write_block("else"):
            self._write_sum("vector", 16, MAX_SUM_JOB_LENGTH)

    def _write_sum(self, prefix: str, term_count: int, length: int) -> None:
        """Write a loop that adds `term_count` partials of each of `length` outputs per iteration."""
        terms, lanes, sums = (f"{prefix}_{name}" for name in ("terms", "lanes", "sums"))
        self.write_line(f"{lanes} = tl.arange(0, {length})")
        self.write_line(f"{sums} = tl.zeros(({term_count}, {length}), tl.float64)")
        self.write_line("first = tl.full((), 0, tl.int64)")
        with self.write_block("while first < count"):
            self.write_line(f"{terms} = first + tl.arange(0, {term_count})[:, None]")
            pointers = f"partials + job_partial_offset + {terms} * job_stride + {lanes}[None, :]"
            mask = f"({terms} < count) & ({lanes}[None, :] < job_length)"
            self.write_line(f"{sums} += tl.load({pointers}, mask={mask}, other=0)")
            self.write_line(f"first += {term_count}")
        outputs = f"output + job_output_offset + {lanes}"
        self.write_line(f"tl.store({outputs}, tl.sum({sums}, 0), mask={lanes} < job_length)")
