"""The pass that keeps sums along the axes of small matrices inside the kernels.

Row and column sums of a stack of 3×3 matrices would take more memory than the stack itself, and a loop over
rows would leave most vector lanes empty. So each kernel recomputes the sums that it needs.
"""

from dataclasses import replace

from talweg.compiler.materialization import rewrite_step
from talweg.compiler.schedule import Schedule, StepGraph
from talweg.graph.node import Node, make_node
from talweg.graph.op import Op
from talweg.graph.shape import is_aligned

MAX_UNROLLED_SIZE = 16
"""The most elements of an unrolled matrix."""
MIN_UNROLLED_COUNT = 64
"""The fewest matrices in a parameter for which kernels are compiled for their size."""


def can_unroll_matrices(schedule: Schedule) -> bool:
    """Return whether `schedule` uses axes only for sums and broadcasts."""
    has_plain_buffers = all(
        not buffer.shape or (is_aligned(buffer.shape) and not buffer.is_per_block)
        for buffer in schedule.buffers
    )
    return schedule.uses_axes and not schedule.needs_stacking and has_plain_buffers


def unroll_matrices(graph: StepGraph, matrix_size: tuple[int, int]) -> StepGraph:
    """Return `graph` for matrices of `matrix_size`. It computes in float64, as formulas of sums must."""

    def visit(node: Node) -> Node:
        is_axis_sum = node.op is Op.SUM and node.attr is not None
        return make_node(Op.UNROLLED_SUM, *node.args, attr=node.attr) if is_axis_sum else node

    return replace(rewrite_step(graph, visit), precision="float64", matrix_size=matrix_size)
