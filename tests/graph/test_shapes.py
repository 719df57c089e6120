"""Shape mistakes and NumPy calls, which raise where a rule is defined."""

import numpy as np
import pytest

import talweg
from talweg import Global, PerColumn, PerRow, RowMatrix, Scalar, ops


def multiply_unequal_sides(x, g):
    return x - g @ g


def add_transpose(x, g):
    return x - g.T


def return_square_weight(x, g):
    return g @ g.T


def store_columns_per_row(x, g, v: PerRow):
    return x, ops.sum(g, axis=-2)


def store_elements_per_column(x, g, v: PerColumn):
    return x, g


def store_rows_in_scalar(x, g, v: Scalar):
    return x, ops.sum(g, axis=-1)


def store_wrong_square(x, g, v: RowMatrix):
    return x, g.T @ g


def store_tensor_norm_globally(x, g, v: Global):
    return x, ops.norm(g)


def use_positive_axis(x, g):
    return x - ops.mean(g, axis=0)


def decompose_rectangle(x, g):
    return ops.qr(g)[0]


def misuse_vectors(x, g):
    return x - g if x.ndim > 1 else (x, g)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (multiply_unequal_sides, "cannot multiply shapes (rows, columns) @ (rows, columns)"),
        (add_transpose, "shapes (rows, columns) and (columns, rows) do not broadcast"),
        (return_square_weight, "x must have shape (rows, columns), got (rows, rows)"),
        (store_columns_per_row, "v must have shape (rows, 1), got (1, columns)"),
        (store_elements_per_column, "v must have shape (1, columns), got (rows, columns)"),
        (store_rows_in_scalar, "v is a Scalar"),
        (store_wrong_square, "v must have shape (rows, rows), got (columns, columns)"),
        (store_tensor_norm_globally, "v is a Global"),
        (use_positive_axis, "axis must be None, -1, -2 or (-2, -1), got 0"),
        (decompose_rectangle, "need a square matrix"),
        (misuse_vectors, "returns 2 value(s), expected 1"),
    ],
)
def test_shape_mistake_raises_with_its_line(function, message):
    with pytest.raises(talweg.RuleError) as raised:
        talweg.rule(function)
    assert message in str(raised.value)
    assert f"line {function.__code__.co_firstlineno + 1})" in str(raised.value)


@pytest.mark.parametrize(
    "function",
    [
        np.mean,
        np.median,
        np.average,
        np.size,
        np.ndim,
        np.sum,
        np.sqrt,
        np.asarray,
        np.linalg.norm,
        np.float32,
        lambda g: np.dot(g, g),
        lambda g: np.where(g > 0, g, 0),
        lambda g: np.mean([g, g]),
        lambda g: np.ones(2) * g,
    ],
)
def test_numpy_function_in_a_rule_raises(function):
    with pytest.raises(talweg.RuleError, match=r"traced (value|number)"):
        talweg.rule(lambda x, g: x - function(g))


def test_static_option_reaches_the_rule_as_a_python_value():
    @talweg.rule
    def polynomial(x, g, *, coefficients: talweg.Static = (1.0,)):
        return x - sum(coefficient * g**power for power, coefficient in enumerate(coefficients, 1))

    weights = np.zeros(1)
    talweg.ArrayOptimizer(weights, polynomial, coefficients=[1, 0, 2]).step(np.full(1, 2.0))
    assert weights[0] == -18
