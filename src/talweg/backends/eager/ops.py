"""The op table: each op as a call of NumPy or torch."""

import math
import operator
from collections.abc import Callable
from typing import Any

from talweg.graph.node import Node
from talweg.graph.op import INT_BIT_COUNTS, Op

type Function = Callable[..., Any]

# On NumPy scalars, an operator takes a tenth of the time of a function.
_OPERATORS: dict[Op, Function] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.POW: operator.pow,
    Op.NEG: operator.neg,
    Op.ABS: operator.abs,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
}
_FUNCTION_NAMES = {
    Op.ADD: "add",
    Op.SUB: "subtract",
    Op.MUL: "multiply",
    Op.DIV: "divide",
    Op.POW: "pow",
    Op.NEG: "negative",
    Op.ABS: "abs",
    Op.AND: "bitwise_and",
    Op.OR: "bitwise_or",
    Op.XOR: "bitwise_xor",
    Op.SQRT: "sqrt",
    Op.EXP: "exp",
    Op.LOG: "log",
    Op.FLOOR: "floor",
    Op.MIN: "minimum",
    Op.MAX: "maximum",
}


def get_out_function(op: Op, xp: Any) -> Function | None:
    """Return the function of `xp` that computes `op` and accepts `out`, if there is one."""
    return getattr(xp, _FUNCTION_NAMES[op]) if op in _FUNCTION_NAMES else None


def get_function(op: Op, xp: Any) -> Function | None:
    """Return the function that computes `op` in one call, if there is one."""
    return _OPERATORS.get(op) or get_out_function(op, xp)


def apply_op(node: Node, args: list[Any], xp: Any, cast: Callable[[Any, str], Any]) -> Any:
    match node.op:
        case Op.SHIFT_LEFT:
            return args[0] << node.attr
        case Op.SHIFT_RIGHT:
            shifted = args[0] >> node.attr
            shifted &= (1 << INT_BIT_COUNTS[node.dtype] - node.attr) - 1
            return shifted
        case Op.HIGH_HALF:
            return cast(args[0] >> 16, "int16")
        case Op.FROM_HIGH_HALF:
            return cast(args[0], "int32") << 16
        case Op.BITCAST_WITH_SHORT_NAN:
            value = cast(args[0], "float32")
            return xp.nan_to_num(value, nan=math.nan, posinf=math.inf, neginf=-math.inf).view(xp.int32)
        case Op.BITCAST_TO_INT:
            return cast(args[0], "float32").view(xp.int32)
        case Op.BITCAST_TO_FLOAT:
            return args[0].view(xp.float32)
        case Op.TRUNCATE_TO_INT:
            return cast(cast(args[0], "int64"), "int32")
    return (get_function(node.op, xp) or xp.where)(*args)
