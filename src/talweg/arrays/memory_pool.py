"""Copying large arrays into recycled memory. New memory takes longer to map than to fill."""

import weakref
from collections import defaultdict

import numpy as np

from talweg.arrays.adapter import Array

MIN_POOLED_BYTES = 2**17
"""The size from which glibc returns freed memory to the operating system."""


class MemoryPool:
    """Reuses the memory of a copy once neither the copy nor any view of it is referenced."""

    def __init__(self) -> None:
        self._free_buffers: dict[int, list[bytearray]] = defaultdict(list)  # by size

    def copy_array(self, array: Array) -> Array:
        """Return a copy of `array`, with its dimensions in the same order."""
        if array.nbytes < MIN_POOLED_BYTES or not array.flags.forc:
            return array.copy("K")
        free_buffers = self._free_buffers[array.nbytes]
        buffer = free_buffers.pop() if free_buffers else bytearray(array.nbytes)
        # Because `buffer` is not an array, NumPy makes `copy` the base of each of its views.
        copy: Array = np.ndarray(array.shape, array.dtype, buffer, strides=array.strides)
        copy[...] = array
        weakref.finalize(copy, _release_buffer, weakref.ref(self), buffer).atexit = False
        return copy


def _release_buffer(pool_reference: weakref.ref[MemoryPool], buffer: bytearray) -> None:
    if pool := pool_reference():
        pool._free_buffers[len(buffer)].append(buffer)
