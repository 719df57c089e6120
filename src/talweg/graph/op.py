"""The op set, with the dtype and the shape of each op's result."""

from collections.abc import Sequence
from enum import StrEnum, auto
from typing import Any, Literal

from talweg.graph.errors import RuleError
from talweg.graph.shape import ELEMENT, SCALAR, Dim, Shape, broadcast_shapes, format_shape

type ScalarType = Literal["float", "int32", "int16", "bool"]
"""A float has the precision of its kernel. Ints wrap. A vector register holds twice as many of 16 bits."""

INT_BIT_COUNTS = {"int32": 32, "int16": 16}
QUIET_NAN = 0x7FC0_0000
"""The bits of a float32 NaN that has no payload."""


class Op(StrEnum):
    """An operation in a graph. Comments describe the node's `attr`, where it has one."""

    # Leaves
    CONST = auto()  # the value
    LOAD = auto()  # the BufferSpec
    INPUT = auto()  # the InputRef
    EPSILON = auto()
    ELEMENT_INDEX = auto()
    PARAMETER_INDEX = auto()

    # Element-wise, on floats or ints
    ADD = auto()
    SUB = auto()
    MUL = auto()
    MIN = auto()
    MAX = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()
    WHERE = auto()

    # Element-wise, on floats
    DIV = auto()
    POW = auto()
    NEG = auto()
    ABS = auto()
    FLOOR = auto()
    SQRT = auto()
    EXP = auto()
    LOG = auto()

    # Element-wise, on ints; the first three also on bools
    AND = auto()
    OR = auto()
    XOR = auto()
    SHIFT_LEFT = auto()  # the distance
    SHIFT_RIGHT = auto()  # the distance; the shift is logical
    BLOCK_MAX = auto()

    # Conversions
    BITCAST_TO_INT = auto()
    BITCAST_WITH_SHORT_NAN = auto()  # as BITCAST_TO_INT, but the low 16 bits of a NaN are 0
    BITCAST_TO_FLOAT = auto()
    TRUNCATE_TO_INT = auto()
    HIGH_HALF = auto()  # the top 16 bits of an int32
    FROM_HIGH_HALF = auto()  # the int32 whose top 16 bits are an int16, and whose other bits are 0

    # Reductions. Each sums the product of its one or two arguments, computed in float64.
    SUM = auto()  # the axis, or None for the whole parameter
    GLOBAL_SUM = auto()  # the index of the global input that receives the result

    # Library ops, which run in NumPy or PyTorch on stacked matrices
    MATMUL = auto()  # None, or for each argument whether it is read transposed
    TRANSPOSE = auto()
    NEWTON_SCHULZ = auto()  # the coefficients (a, b, c) of each iteration
    EIGENVECTORS = auto()
    QR = auto()
    SORTING_PERMUTATION = auto()

    # Inserted by the compiler: writes its argument to a temporary buffer
    MATERIALIZE = auto()  # the shape of the buffer
    # Inserted by the compiler: a sum along an axis of constant size, computed within an element part
    UNROLLED_SUM = auto()  # the axis


REDUCTION_OPS = frozenset({Op.SUM, Op.GLOBAL_SUM})
LIBRARY_OPS = frozenset(
    {Op.MATMUL, Op.TRANSPOSE, Op.NEWTON_SCHULZ, Op.EIGENVECTORS, Op.QR, Op.SORTING_PERMUTATION}
)
BOUNDARY_OPS = REDUCTION_OPS | LIBRARY_OPS | {Op.MATERIALIZE}
"""The ops whose results are passed from one stage to a later one."""


def infer_dtype(op: Op, operand_dtype: ScalarType) -> ScalarType:
    """Return the dtype of the result of `op`, given the dtype of its last operand."""
    if op in (Op.LT, Op.LE, Op.EQ, Op.NE):
        return "bool"
    if op in (Op.BITCAST_TO_INT, Op.BITCAST_WITH_SHORT_NAN, Op.TRUNCATE_TO_INT, Op.FROM_HIGH_HALF):
        return "int32"
    if op is Op.HIGH_HALF:
        return "int16"
    return "float" if op is Op.BITCAST_TO_FLOAT else operand_dtype


def infer_shape(op: Op, shapes: Sequence[Shape], attr: Any) -> Shape:
    """Return the shape of the result of `op` on operands of `shapes`, or raise `RuleError`."""
    if op is Op.MATMUL and attr:
        shapes = [shape[::-1] if is_transposed else shape for shape, is_transposed in zip(shapes, attr)]
    if op in LIBRARY_OPS:
        return _infer_library_shape(op, shapes)
    if op is Op.MATERIALIZE:
        return broadcast_shapes(attr, *shapes)
    if op is Op.BLOCK_MAX:
        return ELEMENT
    shape = broadcast_shapes(*shapes)
    if op in (Op.SUM, Op.UNROLLED_SUM) and attr is not None:
        return (shape[0], Dim.ONE) if attr == -1 else (Dim.ONE, shape[1])
    return SCALAR if op in REDUCTION_OPS else shape


def _infer_library_shape(op: Op, shapes: Sequence[Shape]) -> Shape:
    if SCALAR in shapes:
        raise RuleError("a matrix operation needs a matrix, got one number per tensor")
    first, last = shapes[0], shapes[-1]
    rows, columns = first
    match op:
        case Op.MATMUL:
            if columns != last[0]:
                raise RuleError(f"cannot multiply shapes {format_shape(first)} @ {format_shape(last)}")
            return rows, last[1]
        case Op.TRANSPOSE:
            return columns, rows
        case Op.SORTING_PERMUTATION:
            if rows is not Dim.ONE:
                raise RuleError(f"sorting_permutation needs shape (1, n), got {format_shape(first)}")
            return columns, columns
        case Op.EIGENVECTORS | Op.QR if rows != columns:
            raise RuleError(f"eigh and qr need a square matrix, such as g @ g.T, got {format_shape(first)}")
    return first
