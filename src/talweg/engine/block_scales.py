"""Detecting 8-bit codes that were sliced or reordered without their scales.

The scales belong to blocks of consecutive codes, so the codes of a pruned weight no longer match them, even
if the number of blocks is unchanged.
"""

import weakref
from collections.abc import Hashable
from typing import NamedTuple

from talweg.backends.interface import Array
from talweg.engine.array_adapter import ArrayAdapter


class _PairRecord(NamedTuple):
    """A pair of codes and scales, as it was when last validated.

    Attributes:
        version_offset: The number of in-place writes to the codes, less that of the scales. A step writes
            both, so it changes only when other code writes one of them.
    """

    codes: Array
    shape: tuple[int, ...]
    version_offset: int
    codes_address: int
    scales_address: int


_records: dict[int, _PairRecord] = {}
"""By the id of each live array of scales. It is global because a state dict shares the arrays."""


class BlockScalesValidator:
    """Checks that the scales of an 8-bit state belong to its codes.

    The `location` of a pair identifies its parameter's index and its state key.
    """

    def __init__(self, adapter: ArrayAdapter) -> None:
        self._adapter = adapter
        self._previous_scales: dict[Hashable, tuple[Array, tuple[int, ...]]] = {}  # with the codes' shape

    def record_pair(self, location: Hashable, codes: Array, scales: Array) -> None:
        if id(scales) not in _records:
            weakref.finalize(scales, _records.pop, id(scales), None)
        _records[id(scales)] = self._create_record(codes, scales)
        # A reference to `scales` itself would keep its record, and so the codes, alive.
        self._previous_scales[location] = self._adapter.create_alias(scales), tuple(codes.shape)

    def is_valid_pair(self, location: Hashable, codes: Array, scales: Array) -> bool:
        """Return False if `scales` was computed for other codes. Copying or zeroing codes is valid."""
        previous = _records.get(id(scales))
        if previous is None:
            return not self._are_copied_from_other_shape(location, codes, scales)
        current = self._create_record(codes, scales)
        if current.shape != previous.shape:
            return False
        if codes is previous.codes:
            is_written = current.version_offset > previous.version_offset
            is_reassigned = (
                current.codes_address != previous.codes_address
                and current.scales_address == previous.scales_address
            )
            return not ((is_written or is_reassigned) and codes.any())
        if codes.device != previous.codes.device:
            return True
        return bool(((codes == previous.codes) | (codes == 0)).all())

    def _create_record(self, codes: Array, scales: Array) -> _PairRecord:
        codes_version, scales_version = map(self._adapter.get_version, (codes, scales))
        version_offset = 0
        if codes_version is not None and scales_version is not None:
            version_offset = codes_version - scales_version
        addresses = self._adapter.get_addresses([codes, scales])
        return _PairRecord(codes, tuple(codes.shape), version_offset, *addresses)

    def _are_copied_from_other_shape(self, location: Hashable, codes: Array, scales: Array) -> bool:
        if location not in self._previous_scales:
            return False
        previous_scales, previous_shape = self._previous_scales[location]
        if tuple(codes.shape) == previous_shape or len(scales) < 2:
            return False
        if (scales.shape, scales.device) != (previous_scales.shape, previous_scales.device):
            return False
        # If all blocks have one scale, it does not matter which block a code is in.
        return bool((scales == previous_scales).all() and (scales != scales[0]).any())
