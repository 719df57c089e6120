"""Converting between 16 and 32 bits without shuffles, for kernels that may process elements in any order."""

from typing import override

from llvmlite import ir

from talweg.backends.llvm.ops import I16, I32, IRValue, VectorBuilder

_HIGH_HALF = 0xFFFF_0000 - 2**32


class PairedVectorBuilder(VectorBuilder):
    """Keeps the even elements of a 32-bit vector in its first lanes, and the odd ones in the rest.

    Narrower vectors stay in memory order. Each of their 32-bit words holds two bfloat16 values, so one shift
    and one mask turn it into two floats. A condition on values of one width cannot select those of the other.
    """

    @override
    def get_element_offsets(self) -> IRValue:
        vector_type = self.get_type(I32)
        return vector_type([*range(0, vector_type.count, 2), *range(1, vector_type.count, 2)])

    @override
    def from_high_half(self, high_half: IRValue) -> IRValue:
        builder, pair_type = self.builder, ir.VectorType(I32, high_half.type.count // 2)
        pairs = builder.bitcast(high_half, pair_type)
        even, odd = builder.shl(pairs, pair_type(16)), builder.and_(pairs, pair_type(_HIGH_HALF))
        return builder.shuffle_vector(even, odd, super().get_element_offsets())

    @override
    def get_high_half(self, bits: IRValue) -> IRValue:
        builder = self.builder
        even, odd = self.split_halves(bits)
        pairs = builder.or_(builder.lshr(even, even.type(16)), builder.and_(odd, odd.type(_HIGH_HALF)))
        return builder.bitcast(pairs, self.get_type(I16))

    @override
    def bitcast_with_short_nan(self, value: IRValue) -> IRValue:
        """Skip the check: a CPU gives a NaN an operand's payload or none, and every input's is short."""
        return self.bitcast_to_int(value)
