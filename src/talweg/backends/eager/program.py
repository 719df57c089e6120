"""A kernel's element part as a list of library calls, each with the array that it may overwrite."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from talweg.backends.eager.fusion import select_operations
from talweg.backends.eager.ops import Function, get_function, get_out_function
from talweg.compiler.buffer import WEIGHT
from talweg.compiler.kernel import Access, Kernel, Reduction, build_kernel
from talweg.compiler.storage import flush_subnormals
from talweg.graph.node import Node, rewrite_graph
from talweg.graph.op import Op


class Instruction(NamedTuple):
    """The computation of one node. See `Operation` for the fields that it shares with it.

    Attributes:
        function: The function of `args` that gives its value, if there is one.
        dead_args: The arguments that nothing needs afterwards.
        reused_arg: One of `dead_args` whose array may receive the result. It is a buffer's own memory only
            if that buffer's new value is being computed.
    """

    node: Node
    function: Function | None
    dead_args: list[Node]
    reused_arg: Node | None
    args: tuple[Node, ...]
    fused_name: str | None
    factors: tuple[Node, ...]


class Program:
    """The element part of a kernel.

    Attributes:
        stores: The kernel's stores, except those of scalars.
        buffer_views: The nodes whose array may be a buffer's own memory.
        uniforms: The scalars that are arguments or results.
        branch_uniforms: The `uniforms` among which a `where` selects.
    """

    def __init__(
        self, kernel: Kernel, instructions: list[Instruction], results: set[Node], buffer_views: set[Node]
    ) -> None:
        self.kernel = kernel
        self.instructions = instructions
        self.stores = kernel.stores
        self.reductions = kernel.reductions
        self.buffer_views = buffer_views
        used_nodes = results.union(*(instruction.args for instruction in instructions))
        self.uniforms = [node for node in kernel.uniforms if node in used_nodes]
        selections = [instruction for instruction in instructions if instruction.node.op is Op.WHERE]
        self.branch_uniforms = {arg for instruction in selections for arg in instruction.args[1:]}


def select_program(kernel: Kernel, scalars: Mapping[Node, Any], xp: Any, is_plain: bool) -> Program:
    """Return the program without the work that `scalars` make redundant: dead branches and factors of 1."""
    values = map(scalars.__getitem__, _find_selectors(kernel))
    is_one = tuple([float(value) == 1 if isinstance(value, np.generic) else None for value in values])
    return _build_program(kernel, is_one, xp, is_plain)


@functools.lru_cache(maxsize=1024)
def _find_selectors(kernel: Kernel) -> list[Node]:
    """Return the uniforms that are the condition of a `where`, or a factor."""
    operands = [node.args[0] for node in kernel.element_nodes if node.op is Op.WHERE]
    operands += [arg for node in kernel.element_nodes if node.op is Op.MUL for arg in node.args]
    return [node for node in dict.fromkeys(operands) if not node.symbolic_shape]


def _specialize_kernel(kernel: Kernel, is_one: Mapping[Node, bool | None], keeps_subnormals: bool) -> Kernel:
    """Simplify the element part, given whether each selector is 1 or true, or None if it is a tensor."""

    def simplify(node: Node) -> Node:
        result = node
        if node.op is Op.WHERE and is_one.get(node.args[0]) is not None:
            result = node.args[1] if is_one[node.args[0]] else node.args[2]
        elif node.op is Op.MUL and any(map(is_one.get, node.args)):
            result = node.args[1] if is_one.get(node.args[0]) else node.args[0]
        elif keeps_subnormals and _is_flush(node, kernel.precision):
            result = node.args[2]
        return result if node.symbolic_shape and result.symbolic_shape == node.symbolic_shape else node

    simplified = rewrite_graph(kernel.element_nodes + kernel.uniforms, simplify)
    # The weight comes last, because it may only be overwritten once the gradient has been read.
    buffers = sorted((buffer for buffer in kernel.stores if buffer.shape), key=lambda b: b.name == WEIGHT)
    stores = {buffer: simplified[kernel.stores[buffer]] for buffer in buffers}
    reductions = [
        Reduction(tuple(simplified[factor] for factor in factors), output)
        for factors, output in kernel.reductions
    ]
    return build_kernel(kernel.name, kernel.precision, stores, reductions, shape=kernel.shape)


def _is_flush(node: Node, precision: str) -> bool:
    return node.op is Op.WHERE and node.dtype == "float" and node is flush_subnormals(node.args[2], precision)


@functools.lru_cache(maxsize=4096)
def _build_program(kernel: Kernel, is_one: tuple[bool | None, ...], xp: Any, is_plain: bool) -> Program:
    selectors = dict(zip(_find_selectors(kernel), is_one))
    can_fuse = is_plain and hasattr(xp, "addcmul")
    kernel = _specialize_kernel(kernel, selectors, keeps_subnormals=can_fuse)  # no fused operation flushes
    results = set(kernel.stores.values())
    results.update(factor for reduction in kernel.reductions for factor in reduction.factors)
    host_factors = {node for node, value in selectors.items() if value is not None}
    operations = select_operations(kernel, results, host_factors if can_fuse else None)

    buffer_views: set[Node] = set()
    viewed_nodes: set[Node] = set()  # overwriting one would change another node's value
    for node in operations:
        if node.op is Op.LOAD or (_may_return_view(node) and not buffer_views.isdisjoint(node.args)):
            buffer_views.add(node)
        if node.op is Op.BLOCK_MAX or _may_return_view(node):
            viewed_nodes.update([node, *node.args])

    writers = {
        node
        for node in operations
        if is_plain and node.symbolic_shape == kernel.shape and get_out_function(node.op, xp)
    }
    last_consumers = {arg: node for node in operations for arg in operations[node].args if arg not in results}
    overwriters = {
        arg: node
        for arg, node in last_consumers.items()
        if node in writers and arg.symbolic_shape == kernel.shape and arg not in viewed_nodes
    }
    # A user may assign a weight as its own gradient, so the weight is overwritten only after all other reads.
    weight = next((buffer.load() for buffer in kernel.stores if buffer.name == WEIGHT), None)
    readers = [node for node in operations if not buffer_views.isdisjoint(operations[node].args)]
    if weight in overwriters and (overwriters[weight] is not readers[-1] or results & buffer_views):
        del overwriters[weight]
    reused_args = _find_in_place_updates(kernel, overwriters)

    instructions = []
    for node, operation in operations.items():
        dead_args = [arg for arg in dict.fromkeys(operation.args) if last_consumers.get(arg) is node]
        temporaries = [arg for arg in dead_args if arg in overwriters and arg.op is not Op.LOAD]
        reused_arg = reused_args.get(node, temporaries[0] if temporaries else None)
        function = (get_out_function if node in writers else get_function)(node.op, xp)
        if operation.fused_name:
            function = getattr(xp, operation.fused_name)
        instructions.append(Instruction(node, function, dead_args, reused_arg, *operation))
    return Program(kernel, instructions, results, buffer_views)


def _may_return_view(node: Node) -> bool:
    is_uniform_selection = node.op is Op.WHERE and not node.args[0].symbolic_shape
    return is_uniform_selection or node.op in (Op.BITCAST_TO_INT, Op.BITCAST_TO_FLOAT)


def _find_in_place_updates(kernel: Kernel, overwriters: Mapping[Node, Node]) -> dict[Node, Node]:
    """Return the argument that each node overwrites, along the paths from a buffer's load to its store.

    Args:
        overwriters: For each node whose array may be overwritten, the node that may do so.
    """
    reused_args: dict[Node, Node] = {}
    for buffer, stored_node in kernel.stores.items():
        path = [buffer.load()]
        while path[-1] in overwriters and overwriters[path[-1]] not in reused_args:
            path.append(overwriters[path[-1]])
        if path[-1] is stored_node and kernel.get_access(buffer) is Access.FULL:
            reused_args.update(zip(path[1:], path))
    return reused_args
