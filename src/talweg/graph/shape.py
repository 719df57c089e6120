"""Symbolic shapes.

A rule sees each parameter as a stack of matrices. A shape gives the last two dimensions of a value, and
the stack's dimension is implied. Sizes are run-time values, so one kernel serves every parameter.
"""

from enum import StrEnum

from talweg.graph.errors import RuleError


class Dim(StrEnum):
    """A dimension of the parameter, or one of size 1."""

    ONE = "1"
    BATCH = "batch"  # all leading dimensions; it never appears in a `Shape`
    ROWS = "rows"
    COLUMNS = "columns"


type Shape = tuple[Dim, ...]

SCALAR: Shape = ()
"""One number for the whole parameter."""
ELEMENT: Shape = (Dim.ROWS, Dim.COLUMNS)
"""The shape of the parameter itself."""
PER_ROW: Shape = (Dim.ROWS, Dim.ONE)
PER_COLUMN: Shape = (Dim.ONE, Dim.COLUMNS)
PER_MATRIX: Shape = (Dim.ONE, Dim.ONE)
ROW_MATRIX: Shape = (Dim.ROWS, Dim.ROWS)
COLUMN_MATRIX: Shape = (Dim.COLUMNS, Dim.COLUMNS)


def format_shape(shape: Shape) -> str:
    return f"({', '.join(shape)})"


def count_dims(shape: Shape) -> int:
    """Return the number of dimensions of `shape` whose size is not 1."""
    return len(shape) - shape.count(Dim.ONE)


def is_aligned(shape: Shape) -> bool:
    """Return whether `shape` is the parameter's own shape, with some dimensions possibly reduced to 1."""
    return shape in (ELEMENT, PER_ROW, PER_COLUMN, PER_MATRIX)


def is_broadcastable(source: Shape, target: Shape) -> bool:
    if not target:
        return not source
    return all(dim in (Dim.ONE, target_dim) for dim, target_dim in zip(source, target))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the shape of an element-wise operation on operands of `shapes`."""
    result = SCALAR
    for shape in shapes:
        if not result:
            result = shape
        elif shape and shape != result:
            merged = tuple(left if right is Dim.ONE else right for left, right in zip(result, shape))
            if not is_broadcastable(result, merged):
                raise RuleError(f"shapes {format_shape(result)} and {format_shape(shape)} do not broadcast")
            result = merged
    return result
