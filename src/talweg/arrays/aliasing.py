"""Copying the gradients that share memory with a weight.

The gradient of a·b is [b, a]. Without a copy, the step would update `a` before it reads the gradient of `b`.
"""

import mmap
import os
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from enum import Enum, auto
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from numpy.lib.array_utils import byte_bounds

from talweg.arrays.adapter import Array

_MAX_LINEAR_SEARCH_LENGTH = 6
"""Up to this many weights, `np.may_share_memory` on each is faster than one call of `byte_bounds`."""


class _BufferKind(Enum):
    NUMPY = auto()
    MEMORY_MAP = auto()
    EXTERNAL = auto()  # imported through DLPack, ctypes or another library, so it may be any memory


class _Buffer(NamedTuple):
    """The memory behind an array. `identity` is that of the owning array or the mapped file, if known."""

    kind: _BufferKind
    identity: Hashable = None


class AliasDetector:
    """Finds the gradients that may share memory with any of `weights`."""

    def __init__(self, weights: Sequence[Array]) -> None:
        self._weights = weights
        buffers = {_get_buffer(weight) for weight in weights}
        self._owner_ids = {buffer.identity for buffer in buffers if buffer.kind is _BufferKind.NUMPY}
        self._mapped_files = {buffer.identity for buffer in buffers if buffer.kind is _BufferKind.MEMORY_MAP}
        self._has_external_weights = _Buffer(_BufferKind.EXTERNAL) in buffers
        ranges = sorted(byte_bounds(weight) for weight in weights if weight.size)
        self._start_addresses = [start for start, _ in ranges]
        self._max_end_addresses = list(accumulate((end for _, end in ranges), max))

    def copy_aliased_gradients(self, gradients: list[Array | None]) -> None:
        """Replace each item of `gradients` that may share memory with a weight by a copy."""
        owner_ids = self._owner_ids
        if not self._has_external_weights:
            # Fast path: every gradient is a NumPy allocation of its own, and allocations never overlap.
            for gradient in gradients:
                if gradient is not None and (id(gradient) in owner_ids or not gradient.flags.owndata):
                    break
            else:
                return
        for index, gradient in enumerate(gradients):
            if gradient is not None and self._may_alias_weight(gradient):
                gradients[index] = gradient.copy("K")

    def _may_alias_weight(self, gradient: Array) -> bool:
        owner = gradient if gradient.base is None else gradient.base
        if type(owner) is ndarray and owner.flags.owndata and not self._has_external_weights:
            return id(owner) in self._owner_ids
        if self._overlaps_weight(gradient):
            return True
        if not (self._mapped_files or self._has_external_weights):
            return False
        return self._may_map_same_file(_get_buffer(gradient))

    def _may_map_same_file(self, buffer: _Buffer) -> bool:
        """Check for a second mapping of a weight's file, which has the same memory at other addresses."""
        if buffer.kind is _BufferKind.NUMPY:
            return False
        if buffer.kind is _BufferKind.MEMORY_MAP and self._has_external_weights:
            return True
        if buffer.identity is None:
            return bool(self._mapped_files)
        return buffer.identity in self._mapped_files or None in self._mapped_files

    def _overlaps_weight(self, gradient: Array) -> bool:
        if len(self._weights) <= _MAX_LINEAR_SEARCH_LENGTH:
            return any(map(np.may_share_memory, self._weights, repeat(gradient)))
        start, end = byte_bounds(gradient)
        # A weight that starts below `end` overlaps the gradient if it also ends above `start`.
        candidate_count = bisect_left(self._start_addresses, end)
        return candidate_count > 0 and self._max_end_addresses[candidate_count - 1] > start


def _get_buffer(array: Array) -> _Buffer:
    """Follow the chain of views from `array` to the object that provides its memory."""
    base: Any = array
    filename = None
    while isinstance(base, (ndarray, memoryview)):
        if isinstance(base, memoryview):
            base = base.obj
        elif base.flags.owndata:
            return _Buffer(_BufferKind.NUMPY, id(base))
        else:
            if isinstance(base, np.memmap):
                filename = base.filename
            base = base.base
    if isinstance(base, mmap.mmap):
        return _Buffer(_BufferKind.MEMORY_MAP, _get_file_id(filename))
    return _Buffer(_BufferKind.EXTERNAL)


def _get_file_id(filename: Any) -> tuple[int, int] | None:
    """Return the device and inode of a file, or None if it has no name or no longer exists."""
    if filename is None:
        return None
    try:
        status = os.stat(filename)
    except OSError:
        return None
    return status.st_dev, status.st_ino
