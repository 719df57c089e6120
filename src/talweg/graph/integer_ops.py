"""Integer ops, which storage formats use and rules cannot, and the random bits built from them."""

from talweg.graph.node import ELEMENT_INDEX, PARAMETER_INDEX, Node, Operand, as_int, make_node
from talweg.graph.op import Op

_GOLDEN_RATIO = 0x9E3779B1  # 2³² divided by the golden ratio; its multiples are spread evenly
_MURMUR_MULTIPLIER = 0x85EBCA6B  # from the finalizer of MurmurHash3


def bitcast_to_int(value: Node) -> Node:
    """Return the bits of `value` as a float32."""
    return make_node(Op.BITCAST_TO_INT, value)


def bitcast_to_float(bits: Operand) -> Node:
    return make_node(Op.BITCAST_TO_FLOAT, as_int(bits))


def bitcast_with_short_nan(value: Node) -> Node:
    """Like `bitcast_to_int`, but with 0 in the low 16 bits of NaN, so that no addition carries from them."""
    return make_node(Op.BITCAST_WITH_SHORT_NAN, value)


def get_high_half(bits: Node) -> Node:
    """Return the top 16 bits of an int32 as an int16. Those of a float32 are the bits of a bfloat16."""
    return make_node(Op.HIGH_HALF, bits)


def from_high_half(high_half: Node) -> Node:
    return make_node(Op.FROM_HIGH_HALF, high_half)


def shift_left(value: Node, distance: int) -> Node:
    return make_node(Op.SHIFT_LEFT, value, attr=distance)


def shift_right(value: Node, distance: int) -> Node:
    return make_node(Op.SHIFT_RIGHT, value, attr=distance)


def int_min(left: Node, right: Operand) -> Node:
    return make_node(Op.MIN, left, as_int(right, left.dtype))


def int_max(left: Node, right: Operand) -> Node:
    return make_node(Op.MAX, left, as_int(right, left.dtype))


def block_max(value: Node) -> Node:
    """Return for each element the largest of the non-negative ints in its quantization block."""
    return make_node(Op.BLOCK_MAX, value)


def _hash_int(value: Node) -> Node:
    for multiplier in (_GOLDEN_RATIO, _MURMUR_MULTIPLIER):
        value = value * multiplier
        value = value ^ shift_right(value, 15)
    return value


def generate_random_bits(step_count: Node, gradient: Node, buffer_index: int) -> Node:
    """Return random bits for one element of one buffer on one step. Use only the top 20.

    The bits are a hash, not a stream, so they do not depend on threads, ranks or restarts. The gradient
    is part of the hash because the step count repeats whenever an optimizer is recreated.

    This is multiply-shift hashing (Dietzfelbinger et al. 1997), which costs one multiplication per buffer.
    A new offset on each step makes an element's bits uniform and independent of its earlier ones. A new
    multiplier, which all parameters share, makes them uncorrelated with those of other elements and buffers.
    """
    step_hash = _hash_int(make_node(Op.TRUNCATE_TO_INT, step_count))
    offset = _hash_int(step_hash + PARAMETER_INDEX)
    multiplier = _hash_int(step_hash + (-1 - buffer_index)) | 1
    return (ELEMENT_INDEX + offset + bitcast_to_int(gradient)) * multiplier
