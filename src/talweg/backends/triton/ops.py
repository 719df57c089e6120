"""The op table: each op as Triton source.

Division and the square root are the correctly rounded ones, which Triton's are not by default. With the
options in `jit`, every op but exp, log and pow then gives the same bits as in the llvm backend.
"""

import numpy as np

from talweg.compiler.buffer import INT_LOAD_TYPES
from talweg.graph.node import Node
from talweg.graph.op import QUIET_NAN, Op

STORED_TYPES = {name: f"tl.{name}" for name in ("float64", "float32", "float16", "int32", "int16", "uint8")}
STORED_TYPES["bfloat16"] = "tl.int16"  # because Triton's interpreter converts bfloat16 wrongly

_FLOAT32_BITS = "{0}.to(tl.float32).to(tl.int32, bitcast=True)"
_COMMON_OPS = {
    **{op: f"tl.{op}({{0}}, {{1}}, sanitize_overflow=False)" for op in (Op.ADD, Op.SUB, Op.MUL)},
    Op.LT: "{0} < {1}",
    Op.LE: "{0} <= {1}",
    Op.EQ: "{0} == {1}",
    Op.NE: "{0} != {1}",
    Op.WHERE: "tl.where({0}, {1}, {2})",
}
_INT_OPS = _COMMON_OPS | {
    Op.AND: "{0} & {1}",
    Op.OR: "{0} | {1}",
    Op.XOR: "{0} ^ {1}",
    Op.SHIFT_LEFT: "{0} << {distance}",
    Op.SHIFT_RIGHT: "({0}.to(tl.u{dtype}) >> {distance}).to(tl.{dtype})",
    Op.MIN: "tl.minimum({0}, {1})",
    Op.MAX: "tl.maximum({0}, {1})",
    Op.BITCAST_TO_FLOAT: "{0}.to(tl.float32, bitcast=True).to({float_type})",
    Op.HIGH_HALF: "({0} >> 16).to(tl.int16)",
    Op.FROM_HIGH_HALF: "({0}.to(tl.int32) << 16)",
    Op.BLOCK_MAX: "tl.max({0}, axis=1, keep_dims=True).to(tl.int16)",
}
_FLOAT64_OPS = _COMMON_OPS | {
    Op.DIV: "{0} / {1}",
    Op.SQRT: "tl.sqrt({0})",
    Op.NEG: "{0} * -1.0",  # Triton's minus subtracts from 0, which loses the sign of a zero
    Op.ABS: "tl.abs({0})",
    Op.FLOOR: "tl.floor({0})",
    Op.EXP: "libdevice.exp({0})",
    Op.LOG: "libdevice.log({0})",
    Op.POW: "libdevice.pow({0}, {1})",
    Op.MIN: "tl.where({0} != {0}, {0}, tl.where({0} < {1}, {0}, {1}))",
    Op.MAX: "tl.where({0} != {0}, {0}, tl.where({0} > {1}, {0}, {1}))",
    Op.BITCAST_TO_INT: _FLOAT32_BITS,
    Op.BITCAST_WITH_SHORT_NAN: f"tl.where({{0}} == {{0}}, {_FLOAT32_BITS}, {QUIET_NAN})",
    Op.TRUNCATE_TO_INT: "{0}.to(tl.int64).to(tl.int32)",
}
_FLOAT_OPS = {
    "float64": _FLOAT64_OPS,
    "float32": _FLOAT64_OPS | {Op.DIV: "tl.div_rn({0}, {1})", Op.SQRT: "tl.sqrt_rn({0})"},
}


def render_op(node: Node, args: list[str], precision: str) -> str:
    table = _FLOAT_OPS[precision] if node.args[-1].dtype == "float" else _INT_OPS
    return table[node.op].format(
        *args, distance=node.attr, dtype=node.dtype, float_type=STORED_TYPES[precision]
    )


def render_constant(node: Node, precision: str, shape: tuple[int, ...] = ()) -> str:
    if node.dtype != "float":
        return f"tl.full({shape}, {node.attr}, tl.{'int1' if node.dtype == 'bool' else node.dtype})"
    # A float is given by its bits, because Triton has no literal for infinity, NaN or -0.
    int_dtype = precision.replace("float", "int")
    with np.errstate(all="ignore"):
        bits = np.float64(node.attr).astype(precision).view(int_dtype)
    constant = f"tl.full({shape}, {bits}, tl.{int_dtype})"
    return f"{constant}.to({STORED_TYPES[precision]}, bitcast=True)  # {node.attr}"


def render_pointer(address: str, dtype: str) -> str:
    return f"{address}.to(tl.pointer_type({STORED_TYPES[dtype]}))"


def decode_value(stored: str, dtype: str, precision: str) -> str:
    """Convert what was loaded from a buffer of `dtype` to a float or an int."""
    if dtype == "bfloat16":
        bits = _INT_OPS[Op.FROM_HIGH_HALF].format(stored)
        return _INT_OPS[Op.BITCAST_TO_FLOAT].format(bits, float_type=STORED_TYPES[precision])
    return f"{stored}.to({STORED_TYPES[INT_LOAD_TYPES.get(dtype, precision)]})"


def encode_value(value: str, dtype: str) -> str:
    """Convert a float or an int to what a buffer of `dtype` stores."""
    if dtype == "bfloat16":
        return _INT_OPS[Op.HIGH_HALF].format(_FLOAT32_BITS.format(value))
    return f"{value}.to({STORED_TYPES[dtype]})"
