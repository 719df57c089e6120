"""The op table: each op as LLVM IR, on scalars or on vectors.

No fast-math flag is set, not even `contract`. Each operation is then rounded as IEEE 754 specifies, so every
processor, and every kernel that shares a formula, gives the same bits.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from talweg.graph.node import Node
from talweg.graph.op import QUIET_NAN, Op

type IRValue = Any
type IRType = Any
type OpEmitter = Callable[..., IRValue]

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
HALF, FLOAT, DOUBLE, POINTER = ir.HalfType(), ir.FloatType(), ir.DoubleType(), ir.PointerType()
STORED_TYPES = {
    "float64": DOUBLE,
    "float32": FLOAT,
    "bfloat16": I16,
    "float16": I16,
    "int16": I16,
    "uint8": I8,
}


class VectorBuilder:
    """Emits ops on vectors of `lane_count` lanes, or on scalars if that is None."""

    def __init__(
        self, builder: Any, precision: str, lane_count: int | None = None, has_native_half: bool = True
    ) -> None:
        self.builder = builder
        self.scalar_types = {"float": STORED_TYPES[precision], "int32": I32, "int16": I16, "bool": I1}
        self._lane_count = lane_count
        self._has_native_half = has_native_half

    def get_type(self, scalar_type: IRType) -> IRType:
        return scalar_type if self._lane_count is None else ir.VectorType(scalar_type, self._lane_count)

    def broadcast(self, value: IRValue) -> IRValue:
        if self._lane_count is None:
            return value
        zeros = ir.Constant(self.get_type(value.type), None)
        first_lane = self.builder.insert_element(zeros, value, I32(0))
        return self.builder.shuffle_vector(first_lane, zeros, self.get_type(I32)(None))

    def make_constant(self, node: Node) -> IRValue:
        if node.dtype == "float":
            return self.broadcast(self.convert_float(DOUBLE(node.attr)))
        return self.broadcast(self.scalar_types[node.dtype](node.attr))

    def get_element_offsets(self) -> IRValue:
        """Return for each lane the offset of its element from the vector's first."""
        return self.get_type(I32)(list(range(self._lane_count or 1)))

    def make_int(self, value: int) -> IRValue:
        return self.broadcast(I32(value))

    def call_intrinsic(
        self, name: str, result_type: IRType, args: list[IRValue], overloads: list[IRType]
    ) -> IRValue:
        name = ".".join(["llvm", name, *map(_mangle_type, overloads)])
        module = self.builder.module
        signature = ir.FunctionType(result_type, [arg.type for arg in args])
        return self.builder.call(module.globals.get(name) or ir.Function(module, signature, name), args)

    def load_vector(self, address: IRValue, item_type: IRType, mask: IRValue | None) -> IRValue:
        vector_type = self.get_type(item_type)
        if mask is None:
            return self.builder.load(address, typ=vector_type, align=1)
        args = [address, I32(1), mask, vector_type(None)]
        return self.call_intrinsic("masked.load", vector_type, args, [vector_type, POINTER])

    def store_vector(self, value: IRValue, address: IRValue, mask: IRValue | None) -> None:
        if mask is None:
            self.builder.store(value, address, align=1)
        else:
            args = [value, address, I32(1), mask]
            self.call_intrinsic("masked.store", ir.VoidType(), args, [value.type, POINTER])

    def sum_lanes(self, vector: IRValue) -> IRValue:
        """Add the lanes as a tree, which is faster than in sequence and as reproducible."""
        while vector.type.count > 1:
            vector = self.builder.fadd(*self.split_halves(vector))
        return self.builder.extract_element(vector, I32(0))

    def split_halves(self, vector: IRValue) -> list[IRValue]:
        half_count = vector.type.count // 2
        index_type = ir.VectorType(I32, half_count)
        halves = (range(half_count), range(half_count, 2 * half_count))
        return [self.builder.shuffle_vector(vector, vector, index_type(list(half))) for half in halves]

    def convert_float(self, value: IRValue, target: IRType | None = None) -> IRValue:
        """Convert a float scalar or vector to `target`, by default the working precision."""
        target = target or self.scalar_types["float"]
        is_vector = isinstance(value.type, ir.VectorType)
        source = value.type.element if is_vector else value.type
        if source == target:
            return value
        convert = self.builder.fpext if target == DOUBLE or source == HALF else self.builder.fptrunc
        return convert(value, self.get_type(target) if is_vector else target)

    def bitcast_to_int(self, value: IRValue) -> IRValue:
        return self.builder.bitcast(self.convert_float(value, FLOAT), self.get_type(I32))

    def bitcast_to_float(self, bits: IRValue) -> IRValue:
        return self.convert_float(self.builder.bitcast(bits, self.get_type(FLOAT)))

    def get_high_half(self, bits: IRValue) -> IRValue:
        return self.builder.trunc(self.builder.lshr(bits, self.make_int(16)), self.get_type(I16))

    def from_high_half(self, high_half: IRValue) -> IRValue:
        return self.builder.shl(self.builder.zext(high_half, self.get_type(I32)), self.make_int(16))

    def bitcast_with_short_nan(self, value: IRValue) -> IRValue:
        is_number = self.builder.fcmp_ordered("ord", value, value)
        return self.builder.select(is_number, self.bitcast_to_int(value), self.make_int(QUIET_NAN))

    def decode_value(self, stored: IRValue, dtype: str) -> IRValue:
        """Convert what was loaded from a buffer of `dtype` to a float or an int."""
        builder, int_type = self.builder, self.get_type(I32)
        if dtype == "int16":
            return builder.sext(stored, int_type)
        if dtype == "uint8":
            return builder.zext(stored, self.get_type(I16))
        if dtype == "bfloat16":
            return self.bitcast_to_float(self.from_high_half(stored))
        if dtype != "float16":
            return self.convert_float(stored)
        if self._has_native_half:
            return self.convert_float(builder.bitcast(stored, self.get_type(HALF)))
        # Without F16C, a conversion would call into a library that may not be loaded.
        bits = builder.shl(builder.sext(stored, int_type), self.make_int(13))
        bits = builder.and_(bits, self.make_int(0x8FFF_E000 - 2**32))
        finite = builder.fmul(builder.bitcast(bits, self.get_type(FLOAT)), self.broadcast(FLOAT(2.0**112)))
        magnitude = builder.and_(bits, self.make_int(0x0FFF_E000))
        is_nonfinite = builder.icmp_unsigned(">=", magnitude, self.make_int(0x0F80_0000))
        nonfinite = builder.or_(bits, self.make_int(0x7F80_0000))
        return self.bitcast_to_float(builder.select(is_nonfinite, nonfinite, self.bitcast_to_int(finite)))

    def encode_value(self, value: IRValue, dtype: str) -> IRValue:
        """Convert a float or an int to what a buffer of `dtype` stores."""
        builder, stored_type = self.builder, self.get_type(STORED_TYPES[dtype])
        if dtype in ("int16", "uint8"):
            return builder.trunc(value, stored_type)
        if dtype == "bfloat16":
            return self.get_high_half(self.bitcast_to_int(value))
        if dtype != "float16":
            return self.convert_float(value, STORED_TYPES[dtype])
        if self._has_native_half:
            return builder.bitcast(self.convert_float(value, HALF), stored_type)
        magnitude = self.convert_float(_FLOAT_OPS[Op.ABS](self, value), FLOAT)
        bits = self.bitcast_to_int(builder.fmul(magnitude, self.broadcast(FLOAT(2.0**-112))))
        bits = _INT_OPS[Op.MIN](self, builder.lshr(bits, self.make_int(13)), self.make_int(0x7C00))
        bits = builder.select(builder.fcmp_unordered("uno", value, value), self.make_int(0x7E00), bits)
        high_bits = builder.lshr(self.bitcast_to_int(value), self.make_int(16))
        sign = builder.and_(high_bits, self.make_int(0x8000))
        return builder.trunc(builder.or_(bits, sign), stored_type)

    def apply_op(self, node: Node, args: list[IRValue]) -> IRValue:
        if node.op in (Op.SHIFT_LEFT, Op.SHIFT_RIGHT):
            args = [*args, self.broadcast(self.scalar_types[node.dtype](node.attr))]
        return (_FLOAT_OPS if node.args[-1].dtype == "float" else _INT_OPS)[node.op](self, *args)


def _mangle_type(ir_type: IRType) -> str:
    if isinstance(ir_type, ir.VectorType):
        return f"v{ir_type.count}{_mangle_type(ir_type.element)}"
    return str(ir_type.intrinsic_name)


def _use_instruction(name: str, *leading_args: str) -> OpEmitter:
    return lambda vectors, *args: getattr(vectors.builder, name)(*leading_args, *args)


def _use_intrinsic(name: str) -> OpEmitter:
    return lambda vectors, *args: vectors.call_intrinsic(name, args[0].type, list(args), [args[0].type])


def _use_min_max(comparison: str) -> OpEmitter:
    """Propagate NaN. LLVM's own minimum and maximum also order zeros, which is slower on x86."""

    def emit_min_max(vectors: VectorBuilder, left: IRValue, right: IRValue) -> IRValue:
        builder = vectors.builder
        selected = builder.select(builder.fcmp_ordered(comparison, left, right), left, right)
        return builder.select(builder.fcmp_unordered("uno", left, left), left, selected)

    return emit_min_max


def _emit_truncation(vectors: VectorBuilder, value: IRValue) -> IRValue:
    return vectors.builder.trunc(vectors.builder.fptosi(value, vectors.get_type(I64)), vectors.get_type(I32))


def _emit_block_max(vectors: VectorBuilder, value: IRValue) -> IRValue:
    return vectors.broadcast(vectors.call_intrinsic("vector.reduce.smax", I16, [value], [value.type]))


_COMPARISONS = {Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}
_FLOAT_OPS: dict[Op, OpEmitter] = {
    **{op: _use_instruction(f"f{op}") for op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG)},
    **{op: _use_intrinsic(op) for op in (Op.SQRT, Op.EXP, Op.LOG, Op.POW, Op.FLOOR)},
    **{op: _use_instruction("fcmp_ordered", symbol) for op, symbol in _COMPARISONS.items()},
    Op.NE: _use_instruction("fcmp_unordered", "!="),
    Op.ABS: _use_intrinsic("fabs"),
    Op.MIN: _use_min_max("<"),
    Op.MAX: _use_min_max(">"),
    Op.WHERE: _use_instruction("select"),
    Op.BITCAST_TO_INT: VectorBuilder.bitcast_to_int,
    Op.BITCAST_WITH_SHORT_NAN: lambda vectors, value: vectors.bitcast_with_short_nan(value),
    Op.TRUNCATE_TO_INT: _emit_truncation,
}
_INT_OPS: dict[Op, OpEmitter] = {
    **{op: _use_instruction(op) for op in (Op.ADD, Op.SUB, Op.MUL, Op.XOR)},
    **{op: _use_instruction("icmp_signed", symbol) for op, symbol in _COMPARISONS.items()},
    Op.AND: _use_instruction("and_"),
    Op.OR: _use_instruction("or_"),
    Op.SHIFT_LEFT: _use_instruction("shl"),
    Op.SHIFT_RIGHT: _use_instruction("lshr"),
    Op.MIN: _use_intrinsic("smin"),
    Op.MAX: _use_intrinsic("smax"),
    Op.WHERE: _use_instruction("select"),
    Op.BITCAST_TO_FLOAT: VectorBuilder.bitcast_to_float,
    Op.HIGH_HALF: lambda vectors, bits: vectors.get_high_half(bits),
    Op.FROM_HIGH_HALF: lambda vectors, high_half: vectors.from_high_half(high_half),
    Op.BLOCK_MAX: _emit_block_max,
}
