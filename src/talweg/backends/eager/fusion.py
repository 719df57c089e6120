"""Covering a kernel's element part with library operations, of which torch's may compute several nodes."""

from collections import Counter
from collections.abc import Container
from typing import NamedTuple

from talweg.compiler.kernel import Kernel
from talweg.graph.node import Node, as_float
from talweg.graph.op import Op

_FUSED_NAMES = {Op.MUL: "addcmul", Op.DIV: "addcdiv"}
MINUS_ONE = as_float(-1)
"""The factor of a subtraction. It need not be among the scalars of a kernel."""


class Operation(NamedTuple):
    """The library call that computes a node.

    Attributes:
        fused_name: "add", "addcmul" or "addcdiv", or None for the node's own op. These add to the first of
            `args` the product of `factors` and the second, or of the product or quotient of the others.
        factors: Scalars that are on the host.
    """

    args: tuple[Node, ...]
    fused_name: str | None = None
    factors: tuple[Node, ...] = ()


def select_operations(
    kernel: Kernel, results: set[Node], host_factors: Container[Node] | None
) -> dict[Node, Operation]:
    """Return in order the operations that compute `results`. None is fused if `host_factors` is None."""
    use_counts = Counter([*results, *(arg for node in kernel.element_nodes for arg in node.args)])
    needed_nodes = set(results)
    operations = {}
    for node in reversed(kernel.element_nodes):
        if node in needed_nodes:
            operations[node] = Operation(node.args)
            if host_factors is not None and node.op in (Op.ADD, Op.SUB) and node.dtype == "float":
                operations[node] = _fuse_addition(node, host_factors, use_counts)
            needed_nodes.update(operations[node].args)
    return dict(reversed(operations.items()))


def _fuse_addition(node: Node, host_factors: Container[Node], use_counts: Counter[Node]) -> Operation:
    """Absorb the products in the second operand of `node` that nothing else uses."""
    factors = [MINUS_ONE] if node.op is Op.SUB else []

    def extract_factors(term: Node) -> Node:
        while term.op is Op.MUL and use_counts[term] == 1:
            factor, other = term.args if term.args[0] in host_factors else reversed(term.args)
            if factor not in host_factors:
                break
            factors.append(factor)
            term = other
        return term

    base, addend = node.args
    if not base.symbolic_shape or not addend.symbolic_shape:
        return Operation(node.args)
    term = extract_factors(addend)
    if term.op in _FUSED_NAMES and use_counts[term] == 1 and all(arg.symbolic_shape for arg in term.args):
        left = extract_factors(term.args[0])
        return Operation((base, left, term.args[1]), _FUSED_NAMES[term.op], tuple(factors))
    return Operation(node.args) if term is addend else Operation((base, term), "add", tuple(factors))
