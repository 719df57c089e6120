"""The functions that a rule may call, beside arithmetic, comparisons, `&`, `|`, `~`, `@` and `.T`.

Each takes traced values or numbers, returns a traced value, and propagates NaN. Each raises `RuleError` if
an operand has another type, or if the shapes of the operands do not fit.
"""

from collections.abc import Sequence

from talweg.graph.context import get_context
from talweg.graph.errors import RuleError
from talweg.graph.node import (
    EPSILON,
    Node,
    Operand,
    as_float,
    get_dim_size,
    make_matrix_node,
    make_node,
    make_sum,
    where,
)
from talweg.graph.op import Op
from talweg.graph.shape import ELEMENT, Dim

__all__ = [
    "POLAR_EXPRESS",
    "abs",
    "clip",
    "eigh",
    "exp",
    "global_sum",
    "log",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "orthogonalize",
    "qr",
    "resolution",
    "sign",
    "sorting_permutation",
    "sqrt",
    "sum",
    "where",
]

type Axis = int | tuple[int, ...] | None

POLAR_EXPRESS = (
    (8.156555, -22.483293, 15.878770),
    (4.042930, -2.808917, 0.500018),
    (3.891668, -2.772484, 0.506065),
    (3.285754, -2.368129, 0.464490),
    (2.346541, -1.709783, 0.423236),
)
"""The coefficients of Amsel et al. 2025 (arXiv 2505.16932), with a safety factor of 1.02 built in."""
_POLAR_EXPRESS_SAFETY_FACTOR = 1.02


def sqrt(a: Operand) -> Node:
    """Return the square root of `a`."""
    return make_node(Op.SQRT, as_float(a))


def exp(a: Operand) -> Node:
    """Return e to the power of `a`."""
    return make_node(Op.EXP, as_float(a))


def log(a: Operand) -> Node:
    """Return the natural logarithm of `a`."""
    return make_node(Op.LOG, as_float(a))


def abs(a: Operand) -> Node:
    """Return the magnitude of `a`."""
    return make_node(Op.ABS, as_float(a))


def minimum(a: Operand, b: Operand) -> Node:
    """Return the smaller of `a` and `b`, element by element."""
    return make_node(Op.MIN, as_float(a), as_float(b))


def maximum(a: Operand, b: Operand) -> Node:
    """Return the larger of `a` and `b`, element by element."""
    return make_node(Op.MAX, as_float(a), as_float(b))


def clip(a: Operand, low: Operand | None, high: Operand | None) -> Node:
    """Return `a` limited to the interval [`low`, `high`]. A bound that is None does not apply."""
    bounded = as_float(a) if low is None else maximum(a, low)
    return bounded if high is None else minimum(bounded, high)


def sign(a: Operand) -> Node:
    """Return 1, -1 or 0, as `a` is positive, negative or zero."""
    a = as_float(a)
    return where(a > 0, 1, where(a < 0, -1, a * 0))


def resolution(a: Operand) -> Node:
    """Return machine epsilon times |`a`|, for the precision of the step: float32, or float64."""
    return EPSILON * abs(a)


def sum(a: Operand, axis: Axis = None) -> Node:
    """Sum `a` in float64, however the tensor is sharded.

    Args:
        a: The values to sum.
        axis: None for the whole tensor; or -1, -2 or (-2, -1), which are kept with size 1.

    Returns:
        The sums.

    Raises:
        RuleError: If `axis` has another value, or the parameter lacks that dimension.
    """
    a = as_float(a)
    axes = _validate_axes(axis)
    if not a.symbolic_shape:
        return a
    if not axes or len(axes) == get_context().read_ndim(minimum=-min(axes)):
        return make_sum(Op.SUM, a)
    for index in axes:
        if a.symbolic_shape[index] is not Dim.ONE:
            a = make_sum(Op.SUM, a, index)
    return a


def mean(a: Operand, axis: Axis = None) -> Node:
    """Return the mean of `a`. `axis` and the errors are as for `sum`."""
    a = as_float(a)
    total = sum(a, axis)
    if axis is None or not a.symbolic_shape:
        return total / a.size
    for index in _validate_axes(axis):
        total = total / get_dim_size(a.symbolic_shape[index])
    return total


def norm(a: Operand, axis: Axis = None) -> Node:
    """Return the Euclidean norm of `a`. `axis` and the errors are as for `sum`."""
    return sqrt(sum(as_float(a) ** 2, axis))


def global_sum(a: Operand) -> Node:
    """Sum `a` over every tensor of the optimizer that has a gradient, on every rank.

    All tensors must make the same calls of `global_sum`, in the same order.

    Args:
        a: The values to sum.

    Returns:
        One number, which is the same for all tensors.

    Raises:
        RuleError: If the rule has more than 63 global sums and `Global` states in total.
    """
    a = as_float(a)
    summand = a if a.symbolic_shape == ELEMENT else sum(a)
    return make_sum(Op.GLOBAL_SUM, summand, get_context().allocate_global_index())


def _validate_axes(axis: Axis) -> list[int]:
    if axis is None:
        return []
    axes = list(axis) if isinstance(axis, tuple | list) else [axis]
    if not all(type(index) is int for index in axes) or sorted(axes) not in ([-1], [-2], [-2, -1]):
        raise RuleError(f"axis must be None, -1, -2 or (-2, -1), got {axis!r}")
    return sorted(axes, reverse=True)


def orthogonalize(
    a: Node, coefficients: Sequence[Sequence[float]] = POLAR_EXPRESS, eps: Operand = 1e-7
) -> Node:
    """Replace each matrix's singular values by values near 1, with Newton-Schulz iterations.

    Args:
        a: The matrices. Each is first divided by max(its norm, `eps`).
        coefficients: One triple (a, b, c) per iteration X ← aX + (bA + cA²)X, where A = XXᵀ.
        eps: The lower bound of the divisor.

    Returns:
        An approximation of U @ V.T, where U @ S @ V.T is the singular value decomposition of `a`.

    Raises:
        RuleError: If `coefficients` is not a sequence of triples of numbers.
    """
    triples = tuple(tuple(map(float, triple)) for triple in coefficients)
    if any(len(triple) != 3 for triple in triples):
        raise RuleError(f"coefficients must hold one triple (a, b, c) per iteration, got {coefficients!r}")
    safety_factor = _POLAR_EXPRESS_SAFETY_FACTOR if triples[:1] == POLAR_EXPRESS[:1] else 1
    normalized = a / maximum(safety_factor * norm(a, axis=(-2, -1)), eps)
    return make_matrix_node(Op.NEWTON_SCHULZ, normalized, attr=triples)


def eigh(a: Node) -> tuple[Node, Node]:
    """Compute the eigendecomposition of a symmetric matrix.

    Args:
        a: The matrix, such as `g @ g.T`.

    Returns:
        The eigenvalues in ascending order, with shape (1, n), and the eigenvectors as columns. If `a` is
        not finite, or the decomposition fails in float64 too, the eigenvectors are the identity.
    """
    vectors = make_matrix_node(Op.EIGENVECTORS, a)
    return sum(vectors * (a @ vectors), axis=-2), vectors


def qr(a: Node) -> tuple[Node, Node]:
    """Compute the QR decomposition of a square matrix.

    Args:
        a: The matrix.

    Returns:
        An orthogonal Q and an upper triangular R, with Q @ R = `a`. If `a` is not finite, Q is the identity.
    """
    orthogonal = make_matrix_node(Op.QR, a)
    return orthogonal, orthogonal.T @ a


def sorting_permutation(keys: Node) -> Node:
    """Return the permutation matrix P for which `keys @ P` is ascending. `keys` has shape (1, n)."""
    return make_matrix_node(Op.SORTING_PERMUTATION, keys)
