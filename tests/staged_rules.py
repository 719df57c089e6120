"""Rules with reductions and matrix operations, each with a NumPy reference that uses no talweg code.

Each formula takes its functions from an `ops` argument. With `talweg.ops` it is traced and compiled, and with
`NUMPY_OPS` it runs directly on float64 arrays.
"""

from types import SimpleNamespace

import numpy as np

import talweg
from talweg import ColumnMatrix, Moment, PerColumn, PerRow, RowMatrix, Scalar
from talweg.graph.annotations import get_parameters

COEFFICIENTS = [(3.4445, -4.775, 2.0315)] * 5


class Matrices(np.ndarray):
    T = property(lambda self: self.swapaxes(-1, -2))


def orthogonalize_with_svd(a, coefficients):
    left, values, right = np.linalg.svd(
        a / np.linalg.norm(a, axis=(-2, -1), keepdims=True), full_matrices=False
    )
    for first, second, third in coefficients:
        values = first * values + second * values**3 + third * values**5
    return left * values[..., None, :] @ right


def sum_keeping_axes(a, axis=None):
    return np.sum(a, axis, keepdims=axis is not None)


NUMPY_OPS = SimpleNamespace(
    sum=sum_keeping_axes,
    mean=lambda a, axis=None: np.mean(a, axis, keepdims=axis is not None),
    norm=lambda a, axis=None: np.sqrt(sum_keeping_axes(a**2, axis)),
    sqrt=np.sqrt,
    clip=np.clip,
    where=np.where,
    orthogonalize=orthogonalize_with_svd,
    eigh=lambda a: (np.linalg.eigh(a)[0][..., None, :], np.linalg.eigh(a)[1].view(Matrices)),
    qr=lambda a: tuple(factor.view(Matrices) for factor in np.linalg.qr(a)),
    sorting_permutation=lambda keys: np.eye(keys.shape[-1])[np.argsort(keys[..., 0, :])].swapaxes(-1, -2),
)


def define_formulas(ops):
    def trust_ratio(x, g, m: Moment, size: Scalar, *, t):
        size = 0.5 * size + ops.norm(g) / ops.sqrt(x.size)
        m = 0.9 * m + ops.clip(ops.norm(x) / ops.norm(g - ops.mean(g)), 0.1, 10) * g
        return x - 0.01 * size * m, m, size

    def factored(x, g, rows: PerRow, columns: PerColumn, full, *, t):
        if x.ndim < 2:
            full = variance = 0.9 * full + g**2
        else:
            rows = 0.9 * rows + ops.mean(g**2, axis=-1)
            columns = 0.9 * columns + ops.sum(g**2, axis=-2) / x.shape[-2]
            variance = rows / ops.mean(rows, axis=-2) * columns
        update = g / ops.sqrt(variance)
        return x - 0.1 * update / ops.sqrt(ops.mean(update**2)), rows, columns, full

    def row_normalized(x, g, m: Moment, *, t):
        m = 0.9 * m + g
        is_large = ops.norm(m, axis=-1) > ops.mean(ops.norm(m, axis=-1))
        return x - 0.1 * ops.where(is_large, m / ops.norm(m, axis=-1), m / ops.norm(m, axis=(-2, -1))), m

    def orthogonalized(x, g, m: Moment, *, t):
        m = 0.9 * m + g
        return x - 0.1 * ops.orthogonalize(m, COEFFICIENTS), m

    def whitened(x, g, left: RowMatrix, right: ColumnMatrix, root: RowMatrix, *, t):
        left = 0.5 * left + g @ g.T / g.size
        right = 0.5 * right + g.T @ g / g.size
        values, vectors = ops.eigh(left)
        root = ops.where(t % 2 == 1, vectors / ops.sqrt(values + 1) @ vectors.T, root)
        orthogonal, triangular = ops.qr(right)
        return x - 0.1 * root @ g @ (orthogonal @ triangular), left, right, root

    def sorted_columns(x, g, *, t):
        return (x - 0.1 * g @ ops.sorting_permutation(ops.sum(g, axis=-2)),)

    formulas = (trust_ratio, factored, row_normalized, orthogonalized, whitened, sorted_columns)
    return {formula.__name__: formula for formula in formulas}


STAGED_RULES = {name: talweg.rule(formula) for name, formula in define_formulas(talweg.ops).items()}


def run_reference(name, weight, gradients):
    """Return the weight after one step per gradient. A gradient of None is no step."""
    formula = define_formulas(NUMPY_OPS)[name]
    state = [0.0] * (len(get_parameters(formula)) - 3)
    x = np.asarray(weight, np.float64)
    for t, g in enumerate((g for g in gradients if g is not None), 1):
        x, *state = formula(x.view(Matrices), np.asarray(g, np.float64).view(Matrices), *state, t=t)
    return np.asarray(x)
