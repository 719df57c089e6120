"""`exp`, `log` and `pow` on vectors of float32 or float64. LLVM's intrinsics would call libm for each lane.

They use only IEEE 754 arithmetic and no FMA, so every processor gives the same bits. The error is at most
1 ulp for `exp` and `log` and 2 ulp for `pow`, and special values give the results of C's functions.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from talweg.backends.llvm.ops import DOUBLE, FLOAT, I32, I64, IRType, IRValue, VectorBuilder
from talweg.graph.op import Op

_LN2 = Fraction("0.6931471805599453094172321214581765680755")
_MAX_EXPONENT = 2.0**70
"""With a larger exponent, `pow` overflows or underflows for every base but ±1."""


class _Format(NamedTuple):
    """A float type, and the parameters of the approximations in it.

    Attributes:
        max_exp_argument: A magnitude beyond which `exp` is infinite or zero.
        ln2_bit_count: The leading bits of ln 2 whose product with any exponent is exact.
        exp_degree: The degree of the Taylor polynomial of `exp`.
        log_term_count: The terms after the first in the series of atanh.
    """

    int_type: IRType
    mantissa_bit_count: int
    bias: int
    max_exp_argument: float
    ln2_bit_count: int
    exp_degree: int
    log_term_count: int

    def split_ln2(self) -> tuple[float, float]:
        high = Fraction(round(_LN2 * 2**self.ln2_bit_count), 2**self.ln2_bit_count)
        return float(high), float(_LN2 - high)


_FLOAT32 = _Format(I32, 23, 127, 110.0, 15, 7, 4)
_FLOAT64 = _Format(I64, 52, 1023, 760.0, 32, 13, 10)
_WIDENED_FLOAT32 = _FLOAT64._replace(exp_degree=8, log_term_count=5)


def _define_operator(float_instruction: str, int_instruction: str = "") -> Callable[..., "_Vector"]:
    def emit_instruction(self: "_Vector", other: "_Vector | float") -> "_Vector":
        name = float_instruction if self.value.type.element in (FLOAT, DOUBLE) else int_instruction
        return self.wrap(getattr(self.vectors.builder, name)(self.value, self.unwrap(other)))

    return emit_instruction


class _Vector:
    """An IR vector whose operators emit instructions. A number stands for a constant of the same type."""

    def __init__(self, vectors: VectorBuilder, value: IRValue) -> None:
        self.vectors = vectors
        self.value = value

    __add__ = __radd__ = _define_operator("fadd", "add")
    __sub__ = _define_operator("fsub", "sub")
    __mul__ = __rmul__ = _define_operator("fmul")
    __truediv__ = _define_operator("fdiv")
    __and__ = _define_operator("", "and_")
    __or__ = _define_operator("", "or_")
    __lshift__ = _define_operator("", "shl")
    __rshift__ = _define_operator("", "lshr")

    def wrap(self, value: IRValue) -> "_Vector":
        return _Vector(self.vectors, value)

    def unwrap(self, operand: "_Vector | float") -> IRValue:
        return operand.value if isinstance(operand, _Vector) else self.value.type(operand)

    def make_constant(self, number: float) -> "_Vector":
        return self.wrap(self.unwrap(number))

    def compare(self, symbol: str, other: "_Vector | float") -> "_Vector":
        """Compare floats. The result is false for NaN."""
        return self.wrap(self.vectors.builder.fcmp_ordered(symbol, self.value, self.unwrap(other)))

    def replace_where(self, condition: "_Vector", replacement: "_Vector | float") -> "_Vector":
        return self.wrap(self.vectors.builder.select(condition.value, self.unwrap(replacement), self.value))

    def clamp(self, limit: float) -> "_Vector":
        """Limit the magnitude, and keep NaN."""
        bounded_above = self.replace_where(self.compare(">", limit), limit)
        return bounded_above.replace_where(bounded_above.compare("<", -limit), -limit)

    def call_intrinsic(self, name: str, *others: "_Vector") -> "_Vector":
        args = [self.value, *map(self.unwrap, others)]
        return self.wrap(self.vectors.call_intrinsic(name, self.value.type, args, [self.value.type]))

    def to_bits(self, float_format: _Format) -> "_Vector":
        int_type = self.vectors.get_type(float_format.int_type)
        return self.wrap(self.vectors.builder.bitcast(self.value, int_type))

    def from_bits(self, bits: "_Vector") -> "_Vector":
        """Reinterpret `bits` as floats of this vector's type."""
        return self.wrap(self.vectors.builder.bitcast(bits.value, self.value.type))


def _evaluate_polynomial(x: _Vector, coefficients: Sequence[float]) -> _Vector:
    """Use Estrin's scheme, whose dependency chain is shorter than Horner's. The constant term comes first."""
    terms = list(map(x.make_constant, coefficients))
    while len(terms) > 1:
        pairs = [low + high * x for low, high in zip(terms[::2], terms[1::2])]
        terms = pairs + terms[2 * len(pairs) :]
        x = x * x
    return terms[0]


def _compute_exp(x: _Vector, float_format: _Format, correction: _Vector | None = None) -> _Vector:
    """Return exp(x + correction) as 2ᵏ·exp(r), with an integer k and |r| ≤ ln(2) / 2."""
    x = x.clamp(float_format.max_exp_argument)
    rounding_offset = x.make_constant(1.5 * 2.0**float_format.mantissa_bit_count)
    shifted = x * float(1 / _LN2) + rounding_offset  # its last mantissa bits are k
    k = shifted - rounding_offset
    ln2_high, ln2_low = float_format.split_ln2()
    r_high = x - k * ln2_high
    r_low = k * -ln2_low if correction is None else correction - k * ln2_low
    r = r_high + r_low
    coefficients = [1 / math.factorial(degree) for degree in range(2, float_format.exp_degree + 1)]
    result = 1.0 + (r_high + (r_low + r * r * _evaluate_polynomial(r, coefficients)))

    # 2ᵏ is applied as two factors, because it may be out of range where the result is not.
    unbiased_exponent = shifted.to_bits(float_format) - rounding_offset.to_bits(float_format)
    exponent_sum = unbiased_exponent + 2 * float_format.bias
    first_exponent = exponent_sum >> 1
    for exponent in (first_exponent, exponent_sum - first_exponent):
        result = result * x.from_bits(exponent << float_format.mantissa_bit_count)
    return result


def _reduce_log_argument(x: _Vector, float_format: _Format) -> tuple[_Vector, _Vector]:
    """Return k and f with x = 2ᵏ·(1 + f) and √½ ≤ 1 + f < √2, for a positive finite `x`."""
    bit_count, bias = float_format.mantissa_bit_count, float_format.bias
    is_subnormal = x.compare("<", 2.0 ** (1 - bias))
    x = x.replace_where(is_subnormal, x * 2.0**bit_count)
    sqrt_half_bits = x.make_constant(math.sqrt(0.5)).to_bits(float_format)
    bits = x.to_bits(float_format) - sqrt_half_bits + (bias << bit_count)
    f = x.from_bits((bits & (2**bit_count - 1)) + sqrt_half_bits) - 1.0
    # The exponent becomes the last bits of a float, because AVX2 cannot convert an int64.
    offset = x.make_constant(2.0**bit_count)
    k = x.from_bits((bits >> bit_count) | offset.to_bits(float_format)) - (2.0**bit_count + bias)
    return k.replace_where(is_subnormal, k - float(bit_count)), f


def _set_special_logs(result: _Vector, x: _Vector) -> _Vector:
    result = x.replace_where(x.compare("<", math.inf), result)
    return result.replace_where(x.compare("==", 0.0), -math.inf).replace_where(x.compare("<", 0.0), math.nan)


def _compute_log(x: _Vector, float_format: _Format) -> _Vector:
    """Use log(1 + f) = 2·atanh(s) with s = f / (2 + f), arranged so that the exact f is the leading term."""
    k, f = _reduce_log_argument(x, float_format)
    s = f / (f + 2.0)
    z = s * s
    coefficients = [2 / (2 * index + 3) for index in range(float_format.log_term_count)]
    half_square = 0.5 * f * f
    ln2_high, ln2_low = float_format.split_ln2()
    small_terms = s * (half_square + z * _evaluate_polynomial(z, coefficients)) + k * ln2_low
    return _set_special_logs(k * ln2_high + (f - (half_square - small_terms)), x)


def _add_exactly(larger: _Vector, smaller: _Vector) -> tuple[_Vector, _Vector]:
    """Return the rounded sum and its error. `larger` must have the larger magnitude, or be zero."""
    total = larger + smaller
    return total, smaller - (total - larger)


def _multiply_exactly(left: _Vector, right: _Vector) -> tuple[_Vector, _Vector]:
    """Return the rounded float64 product and its error, from the products of the factors' halves."""
    left_high, right_high = (x.from_bits(x.to_bits(_FLOAT64) & -(2**27)) for x in (left, right))
    left_low, right_low = left - left_high, right - right_high
    product = left * right
    error = left_high * right_high - product + left_high * right_low + left_low * right_high
    return product, error + left_low * right_low


def _compute_extended_log(x: _Vector) -> tuple[_Vector, _Vector]:
    """Return log(x) to about 64 bits as a sum of two float64s: k·ln 2 + 2s + ⅔s³ + ⅖s⁵ + …"""
    k, f = _reduce_log_argument(x, _FLOAT64)
    divisor, divisor_error = _add_exactly(f.make_constant(2.0), f)
    s = f / divisor
    product, product_error = _multiply_exactly(s, divisor)
    s_error = (f - product - product_error - s * divisor_error) / divisor

    z, z_error = _multiply_exactly(s, s)
    cube, cube_error = _multiply_exactly(z, s)
    cubic_term, cubic_error = _multiply_exactly(cube, f.make_constant(2 / 3))
    cubic_error += (cube_error + z_error * s) * (2 / 3) + cube * float(Fraction(2, 3) - Fraction(2 / 3))
    later_terms = cube * z * _evaluate_polynomial(z, [2 / (2 * index + 5) for index in range(11)])

    ln2_high, ln2_low = _FLOAT64.split_ln2()
    high = k * ln2_high
    low = cubic_error + s_error * _evaluate_polynomial(z, [2.0, 2.0, 2.0]) + k * ln2_low
    for term in (s + s, cubic_term, later_terms):
        high, error = _add_exactly(high, term)
        low += error
    high, low = _add_exactly(high, low)
    return _set_special_logs(high, x), low


def _compute_positive_pow(base: _Vector, exponent: _Vector) -> _Vector:
    """Return exp(exponent·log(base)). The product needs about 10 bits more than the result."""
    vectors = base.vectors
    if base.value.type.element == FLOAT:
        base, exponent = (base.wrap(vectors.convert_float(x.value, DOUBLE)) for x in (base, exponent))
        result = _compute_exp(exponent * _compute_log(base, _WIDENED_FLOAT32), _WIDENED_FLOAT32)
        return base.wrap(vectors.convert_float(result.value, FLOAT))
    log_high, log_low = _compute_extended_log(base)
    product, error = _multiply_exactly(exponent, log_high)
    is_in_range = product.call_intrinsic("fabs").compare("<", _FLOAT64.max_exp_argument)
    correction = base.make_constant(0.0).replace_where(is_in_range, error + exponent * log_low)
    return _compute_exp(product, _FLOAT64, correction)


def _compute_pow(base: _Vector, exponent: _Vector) -> _Vector:
    exponent = exponent.clamp(_MAX_EXPONENT)
    result = _compute_positive_pow(base.call_intrinsic("fabs"), exponent)
    floor = exponent.call_intrinsic("floor")
    is_odd = (exponent - 2.0 * (0.5 * floor).call_intrinsic("floor")).compare("==", 1.0)
    is_odd_integer = is_odd & floor.compare("==", exponent)
    result = result.replace_where(is_odd_integer, result.call_intrinsic("copysign", base))
    is_complex = base.compare("<", 0.0) & base.compare(">", -math.inf) & floor.compare("!=", exponent)
    result = result.replace_where(is_complex, math.nan)
    return result.replace_where(base.compare("==", 1.0) | exponent.compare("==", 0.0), 1.0)


TRANSCENDENTAL_OPS = frozenset({Op.EXP, Op.LOG, Op.POW})


def emit_transcendental(vectors: VectorBuilder, op: Op, args: list[IRValue]) -> IRValue:
    """Emit one of `TRANSCENDENTAL_OPS` on vectors."""
    operands = [_Vector(vectors, arg) for arg in args]
    if op is Op.POW:
        return _compute_pow(*operands).value
    float_format = _FLOAT32 if args[0].type.element == FLOAT else _FLOAT64
    return (_compute_exp if op is Op.EXP else _compute_log)(operands[0], float_format).value
