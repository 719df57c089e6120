"""Library ops, on stacks of matrices of shape (count, rows, columns), for NumPy and PyTorch."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress

from talweg.backends.interface import Array, ArrayOps
from talweg.graph.node import Node
from talweg.graph.op import Op

type Triple = tuple[float, float, float]
type Coefficients = tuple[Triple, ...]

GRAM_MIN_ASPECT_RATIO = 1.5
"""For r = long side / short side, each iteration in the Gram form saves 4rn³ FLOPs and adds 6n³."""

_MAX_GRAM_GAIN = 1000
"""The largest product of the coefficients `a` for which float32 needs no restart. Polar Express has 990."""


def apply_library_op(node: Node, args: list[Array], array_ops: ArrayOps, out: Array | None = None) -> Array:
    """Compute `node` from the values of its arguments, which stay unchanged.

    Args:
        out: An array that the op may use for its result, to save a copy.
    """
    xp, matrices = array_ops.xp, args[0]
    match node.op:
        case Op.MATMUL:
            flags = node.attr or (False, False)
            left, right = (arg.mT if is_transposed else arg for arg, is_transposed in zip(args, flags))
            return array_ops.multiply_stacks(left, right, out)
        case Op.TRANSPOSE:
            return matrices.mT
        case Op.NEWTON_SCHULZ:
            return iterate_newton_schulz(matrices, node.attr, array_ops, out)
        case Op.EIGENVECTORS:
            return _decompose(lambda stack: xp.linalg.eigh(stack)[1], matrices, array_ops)
        case Op.QR:
            return _decompose(lambda stack: xp.linalg.qr(stack)[0], matrices, array_ops)
    assert node.op is Op.SORTING_PERMUTATION
    order = xp.argsort(matrices, stable=True)
    is_selected = xp.arange(order.shape[-1], device=order.device)[:, None] == order
    return xp.asarray(is_selected, dtype=matrices.dtype)


def iterate_newton_schulz(
    matrices: Array, coefficients: Coefficients, array_ops: ArrayOps, out: Array | None = None
) -> Array:
    """Apply X ← aX + (bA + cA²)X with A = XXᵀ once per triple, to matrices whose norm is at most 1."""
    matrices = array_ops.cast(matrices, array_ops.get_iteration_dtype(matrices))
    if out is not None and out.dtype != matrices.dtype:
        out = None
    short_side, long_side = sorted(matrices.shape[1:])
    is_wide = matrices.shape[1] == short_side
    uses_gram_form = long_side > GRAM_MIN_ASPECT_RATIO * short_side
    segments = _split_iterations(coefficients, uses_gram_form, is_half_precision=matrices.itemsize == 2)
    multiply = array_ops.multiply_stacks
    for index, segment in enumerate(segments, 1):
        gram = multiply(matrices, matrices.mT) if is_wide else multiply(matrices.mT, matrices)
        factor = _compute_factor(gram, segment, array_ops)
        operands = (factor, matrices) if is_wide else (matrices, factor)
        matrices = multiply(*operands, out if index == len(segments) else None)
    return matrices


@functools.cache
def _split_iterations(
    coefficients: Coefficients, uses_gram_form: bool, is_half_precision: bool
) -> list[list[Triple]]:
    """Split the iterations into segments. Each computes A = XXᵀ once, and then iterates on A alone.

    Rounding gives A small negative eigenvalues, which each iteration multiplies by a². A segment must end
    before they approach 1.
    """
    segments: list[list[Triple]] = []
    for index, triple in enumerate(coefficients):
        if not segments or not uses_gram_form:
            needs_restart = True
        elif is_half_precision:
            needs_restart = index % 3 == 2
        else:
            needs_restart = math.prod(abs(a) for a, _, _ in (*segments[-1], triple)) > _MAX_GRAM_GAIN
        if needs_restart:
            segments.append([])
        segments[-1].append(triple)
    return segments


def _compute_factor(gram: Array, segment: Sequence[Triple], array_ops: ArrayOps) -> Array:
    """Return the square matrix whose product with X applies the iterations of `segment`, given XXᵀ."""
    multiply = array_ops.multiply_stacks
    factor = None
    for index, (a, b, c) in enumerate(segment, 1):
        polynomial = array_ops.evaluate_quadratic(gram, a, b, c)
        factor = polynomial if factor is None else multiply(factor, polynomial)
        if index < len(segment):
            gram = multiply(multiply(polynomial, gram), polynomial)
    return factor


def _decompose(decompose: Callable[[Array], Array], matrices: Array, array_ops: ArrayOps) -> Array:
    """Apply a decomposition that gives an orthogonal matrix. Never raise, so that no step stops halfway."""
    if 0 in matrices.shape:
        return matrices
    xp = array_ops.xp
    identity = xp.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    scale = xp.amax(abs(matrices), (1, 2))[:, None, None]  # the result does not depend on it
    matrices = xp.where(xp.isfinite(scale) & (scale > 0), matrices / scale, identity)
    with suppress(xp.linalg.LinAlgError):
        result = decompose(matrices)
        if xp.isfinite(result.sum()):
            return result
    for matrix in matrices:  # retry one at a time, in float64
        result = identity
        with suppress(xp.linalg.LinAlgError):
            result = decompose(array_ops.cast(matrix, "float64"))
        array_ops.write(matrix, result if xp.isfinite(result).all() else identity)
    return matrices
