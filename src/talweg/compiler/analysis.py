"""Questions about graphs. Answering them changes nothing."""

from collections.abc import Collection, Iterable, Mapping
from functools import reduce
from operator import and_

from talweg.graph.node import ZERO, Node, rewrite_graph, topological_sort
from talweg.graph.op import BOUNDARY_OPS, Op


def find_boundaries(nodes: Iterable[Node]) -> list[Node]:
    """Return the results of earlier stages that the element-wise formulas `nodes` read."""
    return [node for node in topological_sort(nodes, BOUNDARY_OPS) if node.op in BOUNDARY_OPS]


def find_conditions(roots: list[Node]) -> dict[Node, Node | None]:
    """Return for each node the per-tensor condition under which its value is used, or None if it always is.

    It is the conjunction of the branches of `where` through which every path to the node passes. The terms
    of a global sum are always used, because another tensor may select the branch that reads the sum.
    """
    branches: dict[Node, dict[Node, None]] = {root: {} for root in roots}  # ordered sets of conditions
    for node in reversed(topological_sort(roots)):
        arg_branches = [{} if node.op is Op.GLOBAL_SUM else branches[node]] * len(node.args)
        if node.op is Op.WHERE and not node.args[0].symbolic_shape:
            arg_branches[1:] = [branches[node] | {test: None} for test in (node.args[0], ~node.args[0])]
        for arg, tests in zip(node.args, arg_branches):
            branches[arg] = {test: None for test in branches.get(arg, tests) if test in tests}
    return {node: reduce(and_, tests) if tests else None for node, tests in branches.items()}


def is_identity_at_zero_gradient(
    updates: Mapping[Node, Node], g: Node, false_conditions: list[Node], zero_states: Collection[Node] = ()
) -> bool:
    """Return whether a step over only the elements with a non-zero gradient equals the full step.

    Args:
        updates: The new value of each old value, for the weight and all state.
        g: The gradient.
        false_conditions: Conditions of `where` to assume false, such as `t == 1`.
        zero_states: Old values to assume zero in the other elements.
    """
    if not is_separable(updates.values(), g):
        return False
    simplified = _substitute_zeros([*updates, *updates.values()], {g, *zero_states}, false_conditions)
    return all(simplified[new] is simplified[old] for old, new in updates.items() if old.symbolic_shape)


def is_separable(values: Iterable[Node], g: Node) -> bool:
    """Return whether no element of `values` depends on other elements whose gradient `g` is zero."""
    boundaries = [node for node in topological_sort(values) if node.op in BOUNDARY_OPS]
    if any(node.symbolic_shape for node in boundaries):  # an axis sum or a library op
        return False
    element_sums = [node for node in boundaries if any(factor.symbolic_shape for factor in node.args)]
    simplified = _substitute_zeros(element_sums, {g}, [])
    return all(any(simplified[factor] is ZERO for factor in node.args) for node in element_sums)


def _substitute_zeros(
    values: Iterable[Node], zero_nodes: set[Node], false_conditions: list[Node]
) -> dict[Node, Node]:
    """Return each node of `values` as simplified for an element at which `zero_nodes` are zero."""

    def simplify(node: Node) -> Node:
        is_zero = [arg is ZERO for arg in node.args]
        if node in zero_nodes or (node.op is Op.MUL and any(is_zero)):
            return ZERO
        if node.op in (Op.DIV, Op.NEG, Op.ABS) and is_zero[0]:
            return ZERO
        if node.op in (Op.ADD, Op.SUB) and is_zero[1]:
            return node.args[0]
        if node.op is Op.ADD and is_zero[0]:
            return node.args[1]
        if node.op is Op.WHERE and is_zero[1] and is_zero[2]:
            return ZERO
        if node.op is Op.WHERE and any(node.args[0] is condition for condition in false_conditions):
            return node.args[2]
        return node

    return rewrite_graph(values, simplify)
