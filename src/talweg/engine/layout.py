"""How an array lies in memory, and how it is spread over processes."""

import functools
import math
from collections.abc import Hashable, Sequence
from enum import StrEnum, auto
from typing import NamedTuple


class InvalidParameterError(ValueError):
    """A weight, its gradient and its state do not fit together. The message follows the weight's name."""


class MemoryKind(StrEnum):
    """Whether a kernel can use an array's memory directly, and if not, why."""

    PLAIN = auto()
    READ_ONLY = auto()
    LAZY_VIEW = auto()  # the memory holds other values than the array shows: negated or byte-swapped
    SUBCLASS = auto()  # the array has its own operations
    SPARSE = auto()
    FREED = auto()


class Sharding(NamedTuple):
    """How a tensor is spread over a device mesh.

    Attributes:
        tensor_dims: For each mesh dimension, the tensor dimension that it splits, or None.
        shard_count: The number of distinct shards.
        is_partial: Whether the ranks hold summands of the tensor.
    """

    mesh: Hashable
    placements: tuple[Hashable, ...]
    tensor_dims: tuple[int | None, ...]
    shard_count: int
    is_partial: bool


class Layout(NamedTuple):
    """This process's part of an array. A complex array has one more dimension, of size 2.

    Attributes:
        strides: In elements, as `normalize_strides` returns them.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: str
    memory_kind: MemoryKind = MemoryKind.PLAIN
    sharding: Sharding | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dim_order(self) -> tuple[int, ...]:
        """The dimensions, from the outermost in memory to the innermost."""
        return _sort_dims(self.strides)


@functools.lru_cache(maxsize=4096)
def _sort_dims(strides: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(strides)), key=lambda dim: -abs(strides[dim])))


def normalize_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Return `strides`, with 0 for each one that does not affect any element's address."""
    if 0 in shape:
        return (0,) * len(shape)
    if 1 in shape:
        return tuple(0 if size == 1 else stride for size, stride in zip(shape, strides))
    return tuple(strides)


@functools.lru_cache(maxsize=4096)
def to_dense_layout(layout: Layout, dtype: str, is_row_major: bool = False) -> Layout:
    """Return the layout of a new array without gaps, in the order of `layout` or in row-major order."""
    strides = [0] * len(layout.shape)
    stride = 1
    for dim in reversed(range(len(strides)) if is_row_major else layout.dim_order):
        strides[dim] = stride
        stride *= layout.shape[dim]
    memory_kind = MemoryKind.SUBCLASS if layout.memory_kind is MemoryKind.SUBCLASS else MemoryKind.PLAIN
    dense_strides = normalize_strides(layout.shape, strides)
    return layout._replace(strides=dense_strides, dtype=dtype, memory_kind=memory_kind)


@functools.lru_cache(maxsize=4096)
def get_memory_range(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    """Return the start and end of an array's memory, in elements from its first element."""
    if 0 in shape:
        return 0, 0
    offsets = [(size - 1) * stride for size, stride in zip(shape, strides)]
    start = sum(offset for offset in offsets if offset < 0)
    return start, sum(offsets) - start + 1
