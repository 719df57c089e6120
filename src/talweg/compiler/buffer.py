"""The description of a buffer that stages read or write."""

from enum import StrEnum, auto
from typing import NamedTuple

from talweg.graph.node import Node, make_leaf
from talweg.graph.op import Op, ScalarType
from talweg.graph.shape import ELEMENT, Shape

QUANTIZATION_BLOCK_SIZE = 64
ITEM_SIZES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2, "int16": 2, "uint8": 1}
INT_LOAD_TYPES: dict[str, ScalarType] = {"int16": "int32", "uint8": "int16"}

# The names of the buffers that talweg itself defines.
WEIGHT = "x"
GRADIENT = "g"
RESULT = "result"
EMA = "ema"
EMA_STEP = "ema_step"
REMAINDER = "weight_remainder"
STEP = "step"
LOCAL_STEP = "t"
"""Distinguishes a rule's first step from later ones where the state has no step count, as in SGD."""


class Lifetime(StrEnum):
    """Who provides a buffer, and for how long it holds its values."""

    PERSISTENT = auto()  # a weight, a gradient or state; the caller provides it
    TEMPORARY = auto()  # written and read within one step


class BufferSpec(NamedTuple):
    """A buffer of which each parameter has its own instance.

    Float dtypes load as floats, and the others as ints of twice their width. A kernel rounds a float before
    it stores it in 16 bits, so a backend may narrow it in any way that preserves exact values, infinities
    and NaN.

    Attributes:
        is_per_block: Whether it has one entry per quantization block of `shape`, not one per element.
    """

    name: str
    dtype: str
    shape: Shape = ELEMENT
    is_per_block: bool = False
    lifetime: Lifetime = Lifetime.PERSISTENT

    def load(self) -> Node:
        return make_leaf(Op.LOAD, self, INT_LOAD_TYPES.get(self.dtype, "float"), self.shape)


def escape_state_name(name: str) -> str:
    """Return the buffer name of a rule's state, which must differ from talweg's own names."""
    return name + "_" if name in (WEIGHT, GRADIENT, RESULT, EMA, EMA_STEP, REMAINDER, STEP) else name
