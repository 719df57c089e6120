"""Storage formats: the subgraphs that decode a value on each load and encode it on each store."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np

from talweg.compiler.buffer import BufferSpec
from talweg.graph.integer_ops import (
    bitcast_to_float,
    bitcast_to_int,
    bitcast_with_short_nan,
    block_max,
    from_high_half,
    get_high_half,
    int_max,
    int_min,
    shift_left,
    shift_right,
)
from talweg.graph.node import Node, as_int, where
from talweg.graph.op import QUIET_NAN
from talweg.graph.shape import ELEMENT, Shape

CODES, SCALES = "_codes", "_scales"
"""The suffixes of the two buffers of an 8-bit value."""

ROUND_TO_NEAREST = as_int(2**31)
"""The random bits with which stochastic rounding rounds to nearest."""

# The fields of a float32. Without its sign, a float is ordered as its bits are.
_SIGN_MASK = 0x8000_0000
_MAGNITUDE_MASK = 0x7FFF_FFFF
_FLOAT16_SMALLEST_NORMAL = 2.0**-14

# 8-bit values are decoded and encoded as the bits of a bfloat16, of which a register holds twice as many.
_BINADE = 1 << 7  # adding this doubles a value
_CODE_SHIFT = 4  # the mantissa bits that a code lacks
_INFINITY = 0x7F80  # also the mask of the exponent
_MAX_SCALED_MAGNITUDE = _INFINITY - 2 * _BINADE  # larger values do not affect their block's scale
_MIN_BLOCK_UNIT = 4 * _BINADE  # large enough that a decaying 8-bit value never becomes subnormal


def flush_subnormals(value: Node, dtype: str) -> Node:
    """Replace subnormals by zero. They would slow every later step, and never decay."""
    smallest_normal = np.finfo(np.float64 if dtype == "float64" else np.float32).tiny
    return where(abs(value) < float(smallest_normal), 0, value)


@dataclass(frozen=True)
class FloatFormat:
    """One buffer of floats. 16-bit floats are rounded stochastically, which preserves their mean."""

    name: str
    dtype: str
    shape: Shape = ELEMENT

    @cached_property
    def buffers(self) -> tuple[BufferSpec, ...]:
        return (BufferSpec(self.name, self.dtype, self.shape),)

    def load(self) -> Node:
        return self.buffers[0].load()

    def store(self, value: Node, random_bits: Node) -> dict[BufferSpec, Node]:
        return {self.buffers[0]: self.round_value(value, random_bits)}

    def store_state(self, value: Node, random_bits: Node) -> dict[BufferSpec, Node]:
        """Like `store`, but with zero in place of subnormals."""
        if self.dtype != "bfloat16":
            return self.store(flush_subnormals(value, self.dtype) if self.shape else value, random_bits)
        bits = get_high_half(_add_bfloat16_noise(value, random_bits))
        return {self.buffers[0]: bitcast_to_float(from_high_half(where(bits & _INFINITY == 0, 0, bits)))}

    def round_value(self, value: Node, random_bits: Node) -> Node:
        """Return what a load gives after `value` has been stored."""
        if self.dtype == "bfloat16":
            return _round_to_bfloat16(value, random_bits)
        return _round_to_float16(value, random_bits) if self.dtype == "float16" else value


def _add_bfloat16_noise(value: Node, random_bits: Node) -> Node:
    """Return the bits of a float32 whose top half is `value` rounded to bfloat16."""
    return bitcast_with_short_nan(value) + shift_right(random_bits, 16)


def _round_to_bfloat16(value: Node, random_bits: Node) -> Node:
    return bitcast_to_float(_add_bfloat16_noise(value, random_bits) & 0xFFFF_0000)


def _round_to_float16(value: Node, random_bits: Node) -> Node:
    # Subnormal values are moved into the lowest normal binade. Dropping 13 bits then rounds both kinds.
    bits = bitcast_to_int(value)
    magnitude = bitcast_to_float(bits & _MAGNITUDE_MASK)
    offset = where(magnitude < _FLOAT16_SMALLEST_NORMAL, _FLOAT16_SMALLEST_NORMAL, 0)
    shifted = int_min(bitcast_to_int(magnitude + offset), QUIET_NAN)  # a larger NaN could overflow
    rounded = bitcast_to_float((shifted + shift_right(random_bits, 19)) & ~0x1FFF) - offset
    return bitcast_to_float(bitcast_to_int(rounded) | (bits & _SIGN_MASK))


@dataclass(frozen=True, kw_only=True)
class SplitFloat32Format(FloatFormat):
    """A float32, stored exactly as the nearest bfloat16 and a signed 16-bit remainder."""

    remainder_name: str

    @cached_property
    @override
    def buffers(self) -> tuple[BufferSpec, ...]:
        return BufferSpec(self.name, self.dtype), BufferSpec(self.remainder_name, "int16")

    @override
    def load(self) -> Node:
        high, remainder = (buffer.load() for buffer in self.buffers)
        # Pruning may zero a weight and leave its remainder, which must not borrow from the sign bit.
        return bitcast_to_float(bitcast_to_int(high) + where(high == 0, 0, remainder))

    @override
    def store(self, value: Node, random_bits: Node) -> dict[BufferSpec, Node]:
        high = _round_to_bfloat16(value, ROUND_TO_NEAREST)
        return dict(zip(self.buffers, (high, bitcast_to_int(value) - bitcast_to_int(high))))

    @override
    def round_value(self, value: Node, random_bits: Node) -> Node:
        return value


@dataclass(frozen=True)
class BlockFloat8Format:
    """An 8-bit float with three mantissa bits, and one exponent per block for its smallest value.

    Signed values reach 2¹⁵ below the largest of their block, and smaller ones become zero. Unsigned values
    reach 2³¹ below it, and smaller ones are rounded up. Neither a numerator nor a divisor can therefore
    enlarge a step. A non-finite value gets the top code and does not affect its block; if unsigned, that
    code loads as infinity.
    """

    name: str
    is_signed: bool
    shape: Shape = ELEMENT

    @cached_property
    def buffers(self) -> tuple[BufferSpec, ...]:
        codes = BufferSpec(self.name + CODES, "uint8")
        scales = BufferSpec(self.name + SCALES, "uint8", is_per_block=True)
        return codes, scales

    def load(self) -> Node:
        code, scale = (buffer.load() for buffer in self.buffers)
        unit = int_max(scale * _BINADE, _MIN_BLOCK_UNIT)
        if self.is_signed:
            offset = shift_left(code & 0x7F, _CODE_SHIFT)
            bits = where(offset == 0, 0, offset + unit) | (shift_left(code, 8) & 0x8000)
        else:
            bits = where(code == 0xFF, _INFINITY, shift_left(code, _CODE_SHIFT) + unit)
        return bitcast_to_float(from_high_half(bits))

    def store(self, value: Node, random_bits: Node) -> dict[BufferSpec, Node]:
        top_code, binade_count = (0x7F, 15) if self.is_signed else (0xFF, 31)
        value = where(value < math.inf, value, math.inf)  # a carry could turn NaN into zero
        bits = get_high_half(bitcast_to_int(value) + shift_right(random_bits, 16 - _CODE_SHIFT))
        magnitude = bits & 0x7FFF
        # The scale leaves one code above the largest value, so that no finite value gets the top code.
        largest = block_max(where(magnitude < _MAX_SCALED_MAGNITUDE, magnitude, 0))
        unit = int_max(largest + ((1 << _CODE_SHIFT) - binade_count * _BINADE), _MIN_BLOCK_UNIT) & _INFINITY
        code = int_min(shift_right(int_max(magnitude, unit) - unit, _CODE_SHIFT), top_code)
        if self.is_signed:
            code = code | (shift_right(bits, 8) & 0x80)
        return dict(zip(self.buffers, (code, shift_right(unit, 7))))

    store_state = store  # no code stands for a subnormal


type StorageFormat = FloatFormat | BlockFloat8Format
