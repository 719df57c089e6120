"""What a backend compiles: one fused pass over each tensor of a batch."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import NamedTuple

from talweg.compiler.buffer import GRADIENT, BufferSpec
from talweg.graph.node import ZERO, Node, rewrite_graph, topological_sort
from talweg.graph.op import Op
from talweg.graph.shape import ELEMENT, PER_MATRIX, SCALAR, Dim, Shape, count_dims


class Access(StrEnum):
    """How a buffer is indexed in a kernel's loop over (batch, rows, columns)."""

    SCALAR = auto()
    FULL = auto()
    BLOCK = auto()
    ROW = auto()
    COLUMN = auto()
    MATRIX = auto()


class Reduction(NamedTuple):
    """The sum of the product of one or two `factors`, computed in float64.

    Attributes:
        output: The buffer that receives the sums, whose shape gives the axis. An int is the index of a
            global sum; the kernel then returns its total over all tensors.
    """

    factors: tuple[Node, ...]
    output: BufferSpec | int


@dataclass(frozen=True, eq=False)
class Kernel:
    """One pass. Its scalar part runs once per tensor in float64, and then its element part runs.

    Attributes:
        precision: The dtype of floats in the element part.
        shape: The shape over which the element part iterates.
        stores: The values to write, after everything has been read.
        predicate: If it is given and false for a tensor, that tensor is skipped.
        scalar_nodes: The nodes of the scalar part, in order of evaluation.
        element_nodes: The nodes of the element part, in order of evaluation.
        uniforms: The scalar nodes that the element part uses.
        buffers: Every buffer that is read or written, except the gradient.
        matrix_size: If given, the constant (rows, columns) of each matrix. The element part then runs on
            whole matrices, and may store buffers of every aligned shape. Only the llvm backend supports it.
        skip_if_zero: Buffers such that the stores change no element at which all of them hold zero.
    """

    name: str
    precision: str
    shape: Shape
    stores: Mapping[BufferSpec, Node]
    reductions: tuple[Reduction, ...]
    predicate: Node | None
    scalar_nodes: list[Node]
    element_nodes: list[Node]
    uniforms: list[Node]
    buffers: list[BufferSpec]
    matrix_size: tuple[int, int] | None
    skip_if_zero: tuple[BufferSpec, ...] = ()

    def get_access(self, buffer: BufferSpec | int) -> Access:
        """Return how `buffer`, or the output of a reduction, is indexed.

        A kernel over vectors, such as (rows, 1), loops over (1, batch, length): each vector is one row.
        """
        if isinstance(buffer, int) or buffer.shape == SCALAR:
            return Access.SCALAR
        if buffer.shape == self.shape:
            return Access.BLOCK if buffer.is_per_block else Access.FULL
        if count_dims(self.shape) < 2:
            return Access.ROW
        if buffer.shape == PER_MATRIX:
            return Access.MATRIX
        return Access.ROW if buffer.shape[1] is Dim.ONE else Access.COLUMN

    @functools.cached_property
    def is_tiled(self) -> bool:
        """Whether the loop must know each element's row and column. Otherwise it is one flat loop."""
        accesses = set(map(self.get_access, self.buffers))
        return not self.matrix_size and bool(accesses & {Access.ROW, Access.COLUMN, Access.MATRIX})

    @functools.cached_property
    def element_buffers(self) -> list[BufferSpec]:
        """The buffers that the element part loads or stores, the gradient included."""
        loaded = [node.attr for node in self.element_nodes if node.op is Op.LOAD]
        return [buffer for buffer in dict.fromkeys([*loaded, *self.stores]) if buffer.shape]

    @functools.cached_property
    def has_tensor_sums(self) -> bool:
        """Whether some reduction writes to a buffer, and not to a global sum."""
        return len(self.reductions) > len(self.global_indices)

    @functools.cached_property
    def has_block_buffers(self) -> bool:
        return any(buffer.is_per_block for buffer in self.buffers)

    @functools.cached_property
    def global_indices(self) -> list[int]:
        """The indices of the global sums whose totals the kernel returns, in order."""
        return [reduction.output for reduction in self.reductions if isinstance(reduction.output, int)]


def build_kernel(
    name: str,
    precision: str,
    stores: Mapping[BufferSpec, Node],
    reductions: Iterable[Reduction] = (),
    predicate: Node | None = None,
    shape: Shape = ELEMENT,
    matrix_size: tuple[int, int] | None = None,
) -> Kernel:
    """Split a graph into its scalar and element parts. Equal graphs share one `Kernel`, compiled once."""
    store_items = tuple(stores.items())
    return _build_kernel(name, precision, store_items, tuple(reductions), predicate, shape, matrix_size)


@functools.lru_cache(maxsize=1024)
def build_zero_gradient_kernel(kernel: Kernel, skip_if_zero: tuple[BufferSpec, ...]) -> Kernel:
    """Return `kernel` for a zero gradient, without its scalar stores and its reductions."""

    def visit(node: Node) -> Node:
        return ZERO if node.op is Op.LOAD and node.attr.name == GRADIENT else node

    stores = {buffer: node for buffer, node in kernel.stores.items() if buffer.shape}
    replacements = rewrite_graph(stores.values(), visit)
    stores = {buffer: replacements[node] for buffer, node in stores.items()}
    result = build_kernel(kernel.name, kernel.precision, stores, predicate=kernel.predicate)
    return replace(result, skip_if_zero=skip_if_zero)


@functools.lru_cache(maxsize=4096)
def _build_kernel(
    name: str,
    precision: str,
    stores: tuple[tuple[BufferSpec, Node], ...],
    reductions: tuple[Reduction, ...],
    predicate: Node | None,
    shape: Shape,
    matrix_size: tuple[int, int] | None,
) -> Kernel:
    factors = [factor for reduction in reductions for factor in reduction.factors]
    predicates = [] if predicate is None else [predicate]
    nodes = topological_sort([*predicates, *(value for _, value in stores), *factors])
    scalar_nodes = [node for node in nodes if not node.symbolic_shape]
    element_nodes = [node for node in nodes if node.symbolic_shape]

    operands = [arg for node in element_nodes for arg in node.args]
    operands += [value for buffer, value in stores if buffer.shape]
    uniforms = [node for node in dict.fromkeys(operands + factors) if not node.symbolic_shape]

    buffers = [buffer for buffer, _ in stores]
    buffers += [node.attr for node in nodes if node.op is Op.LOAD and node.attr.name != GRADIENT]
    buffers += [reduction.output for reduction in reductions if isinstance(reduction.output, BufferSpec)]
    return Kernel(
        name=name,
        precision=precision,
        shape=shape,
        stores=dict(stores),
        reductions=reductions,
        predicate=predicate,
        scalar_nodes=scalar_nodes,
        element_nodes=element_nodes,
        uniforms=uniforms,
        buffers=list(dict.fromkeys(buffers)),
        matrix_size=matrix_size,
    )
