"""What the Triton functions of a kernel share: their signature, writing lines, and reading records."""

from collections.abc import Iterator
from contextlib import contextmanager

from talweg.backends.interface import NO_GRADIENT
from talweg.backends.tables import RecordLayout, TensorField
from talweg.backends.triton import ops
from talweg.compiler.kernel import Kernel
from talweg.graph.node import Node

SIGNATURE = {
    "records": "*i64",
    "chunk_to_tensor": "*i32",
    "sum_jobs": "*i64",
    "partials": "*fp64",
    "gradients": "*i64",
    "inputs": "*i64",
}
"""Every function has the same arguments, because Triton 3.6 builds a launcher in C for each signature."""


def get_function_name(kernel: Kernel, part: str) -> str:
    """Return the name that a profiler shows. A rule may have any name, but PTX takes only ASCII."""
    name = "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in kernel.name)
    return f"talweg_{name}_{part}"


class FunctionWriter:
    """The base of the classes that write one Triton function."""

    def __init__(self, kernel: Kernel, part: str) -> None:
        self.kernel = kernel
        self.layout = RecordLayout(kernel)
        nodes = [*kernel.scalar_nodes, *kernel.element_nodes]
        self.variables = {node: f"v{index}" for index, node in enumerate(nodes)}
        self._lines = [f"def {get_function_name(kernel, part)}({', '.join(SIGNATURE)}):"]
        self._indent_level = 1

    def write_body(self) -> None:
        raise NotImplementedError

    def render_function(self) -> str:
        self.write_body()
        return "\n".join([*self._lines, ""])

    def write_line(self, text: str) -> None:
        self._lines.append("    " * self._indent_level + text)

    @contextmanager
    def write_block(self, header: str) -> Iterator[None]:
        self.write_line(f"{header}:")
        self._indent_level += 1
        yield
        self._indent_level -= 1

    def assign_node(self, node: Node, expression: str) -> None:
        self.write_line(f"{self.variables[node]} = {expression}")

    def render_op(self, node: Node, precision: str) -> str:
        return ops.render_op(node, [self.variables[arg] for arg in node.args], precision)

    def write_record_lookup(self, tensor_index: str, after_scalar_part: bool = True) -> None:
        """Define `record`, `gradient` and `is_active` for the tensor at `tensor_index`."""
        self.write_line(f"tensor = {tensor_index}")
        self.write_line(f"record = records + tensor.to(tl.int64) * {self.layout.width}")
        if after_scalar_part and self.kernel.predicate is not None:
            self.write_line(f"gradient = {self.render_field(TensorField.GRADIENT)}")
        else:
            self.write_line("gradient = tl.load(gradients + tensor)")
        self.write_line(f"is_active = gradient != {NO_GRADIENT}")

    @staticmethod
    def render_field(field: int) -> str:
        return f"tl.load(record + {field:d})"

    def get_uniform_dtype(self, node: Node) -> str:
        return self.kernel.precision if node.dtype == "float" else "int32"

    def render_uniform_pointer(self, node: Node) -> str:
        address = f"(record + {self.layout.uniform_fields[node]})"
        return ops.render_pointer(address, self.get_uniform_dtype(node))
