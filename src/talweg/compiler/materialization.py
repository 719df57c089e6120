"""The pass that marks the element-wise values that must be written to temporaries.

Every other element-wise value is recomputed in each stage that needs it.
"""

from collections.abc import Callable
from dataclasses import replace

from talweg.compiler.schedule import StepGraph
from talweg.graph.node import Node, as_float, make_node, replace_args, rewrite_graph, topological_sort
from talweg.graph.op import BOUNDARY_OPS, LIBRARY_OPS, Op
from talweg.graph.shape import ELEMENT, SCALAR, Shape, broadcast_shapes

_STACKED_OPS = LIBRARY_OPS | {Op.MATERIALIZE}


def rewrite_step(graph: StepGraph, visit: Callable[[Node], Node]) -> StepGraph:
    """Apply `rewrite_graph` to all the roots of `graph`."""
    replacements = rewrite_graph(graph.roots, visit)
    return replace(
        graph,
        stores={buffer: replacements[node] for buffer, node in graph.stores.items()},
        outputs={name: replacements[node] for name, node in graph.outputs.items()},
        global_stores={buffer: replacements[node] for buffer, node in graph.global_stores.items()},
        predicate=None if graph.predicate is None else replacements[graph.predicate],
    )


def materialize(node: Node, shape: Shape | None = None) -> Node:
    """Return `node` as read from a temporary of `shape`, by default its own shape."""
    temporary = make_node(Op.MATERIALIZE, as_float(node), attr=shape or node.symbolic_shape)
    return temporary != 0 if node.dtype == "bool" else temporary


def insert_temporaries(graph: StepGraph) -> StepGraph:
    """Materialize the operands of library ops, and the formulas that are broadcast along an axis.

    A broadcast formula is then computed once per row or column and in float64, not once per element.
    """

    def visit(node: Node) -> Node:
        if node.op in LIBRARY_OPS:
            node = _fold_transposes(node)
            args = [arg if arg.op in _STACKED_OPS else materialize(arg) for arg in node.args]
        else:
            args = [materialize(arg) if _is_broadcast_formula(arg, node) else arg for arg in node.args]
        return replace_args(node, args)

    return rewrite_step(graph, visit)


def _fold_transposes(node: Node) -> Node:
    """Let a product read its operands transposed, so that no transposed copy passes between stages."""
    flags = tuple(arg.op is Op.TRANSPOSE for arg in node.args)
    if node.op is not Op.MATMUL or not any(flags):
        return node
    operands = [arg.args[0] if is_transposed else arg for arg, is_transposed in zip(node.args, flags)]
    return make_node(Op.MATMUL, *operands, attr=flags)


def _is_broadcast_formula(arg: Node, consumer: Node) -> bool:
    is_in_memory = arg.op is Op.LOAD or arg.op in BOUNDARY_OPS
    return not is_in_memory and arg.symbolic_shape not in (SCALAR, get_iteration_shape(consumer))


def get_iteration_shape(node: Node) -> Shape:
    """Return the shape over which a kernel iterates to compute `node`."""
    return broadcast_shapes(node.symbolic_shape, *(arg.symbolic_shape for arg in node.args))


def has_block_buffers(nodes: list[Node]) -> bool:
    """Return whether the element-wise formulas `nodes` read 8-bit state."""
    loads = [node for node in topological_sort(nodes, BOUNDARY_OPS) if node.op is Op.LOAD]
    return any(load.attr.is_per_block for load in loads)


def separate_blocks_from_axes(graph: StepGraph) -> StepGraph:
    """Keep row and column indexing out of the kernels that touch 8-bit state, whose blocks cross rows."""
    if not any(buffer.is_per_block for buffer in graph.stores):
        return graph

    def expand(node: Node) -> Node:
        return node if node.symbolic_shape in (SCALAR, ELEMENT) else materialize(node, ELEMENT)

    def visit(node: Node) -> Node:
        if node.op in LIBRARY_OPS or get_iteration_shape(node) != ELEMENT:
            return node
        if node.op is Op.SUM and node.attr is not None:
            args = [materialize(arg) if has_block_buffers([arg]) else arg for arg in node.args]
            return replace_args(node, args)
        return replace_args(node, list(map(expand, node.args)))

    graph = rewrite_step(graph, visit)
    stores = {
        buffer: expand(node) if buffer.shape == ELEMENT else node for buffer, node in graph.stores.items()
    }
    return replace(graph, stores=stores)
