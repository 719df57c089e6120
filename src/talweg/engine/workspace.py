"""Memory for the temporaries of a schedule."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from talweg.backends.interface import Array, IntArray
from talweg.compiler.buffer import ITEM_SIZES, BufferSpec
from talweg.compiler.lowering import SIZE_BUFFERS
from talweg.compiler.schedule import Schedule
from talweg.engine.array_adapter import ArrayAdapter
from talweg.engine.entries import ParameterSpec
from talweg.graph.shape import count_dims

MAX_CPU_BUCKET_BYTES = 16 * 2**20
MAX_ACCELERATOR_BUCKET_BYTES = 256 * 2**20


def count_temporary_bytes(spec: ParameterSpec) -> int:
    """Return the bytes of one parameter's temporaries, averaged over its shards, so that ranks agree."""
    geometry = spec.geometry._replace(local_shape=spec.geometry.shape)
    temporaries = spec.dispatch.compiled_rule.schedule.temporaries
    total = 0
    for buffer in temporaries:
        total += math.prod(geometry.get_extents(buffer.shape)) * ITEM_SIZES[buffer.dtype]
    return total // (spec.layout.sharding.shard_count if spec.layout.sharding else 1)


def get_max_bucket_size(spec: ParameterSpec) -> int:
    """Return how many parameters like this one may be stacked, so that the workspace stays bounded."""
    max_bytes = MAX_CPU_BUCKET_BYTES if spec.layout.device == "cpu" else MAX_ACCELERATOR_BUCKET_BYTES
    min_count = spec.layout.sharding.shard_count if spec.layout.sharding else 1  # one matrix for each owner
    return max(min_count, max_bytes // max(1, count_temporary_bytes(spec)))


class Arena:
    """Arrays that batches share, because a batch needs them only while it runs one phase."""

    def __init__(self, adapter: ArrayAdapter) -> None:
        self._adapter = adapter
        self._arrays: dict[Hashable, Array] = {}

    def get_array(self, slot: int, size: int, dtype: str, device: str) -> Array:
        key = slot, dtype, device
        if key not in self._arrays or len(self._arrays[key]) < size:
            self._arrays[key] = self._adapter.create_zeros((size,), dtype, device)
        return self._arrays[key][:size]


class Workspace:
    """The temporaries of one batch. Each is one flat array that holds every tensor's instance in turn."""

    def __init__(self, specs: Sequence[ParameterSpec], adapter: ArrayAdapter, arena: Arena) -> None:
        self._adapter = adapter
        self.arrays: dict[BufferSpec, Array] = {}
        self._offsets: dict[BufferSpec, IntArray] = {}
        dispatch, device = specs[0].dispatch, specs[0].layout.device
        schedule = dispatch.compiled_rule.schedule
        shareable = _find_shareable_buffers(schedule)
        for buffer in schedule.temporaries:
            sizes = [math.prod(spec.geometry.get_extents(buffer.shape)) for spec in specs]
            self._offsets[buffer] = np.cumsum([0, *sizes])
            buffer_device = device if buffer.shape else dispatch.get_scalar_device(device)
            if buffer in SIZE_BUFFERS:
                values = [spec.geometry.get_axis_size(SIZE_BUFFERS[buffer]) for spec in specs]
                array = adapter.from_numpy(np.array(values, np.float64), buffer_device)
            elif buffer in shareable:
                array = arena.get_array(shareable.index(buffer), sum(sizes), buffer.dtype, device)
            else:
                array = adapter.create_zeros((sum(sizes),), buffer.dtype, buffer_device)
            self.arrays[buffer] = array

    def get_addresses(self) -> dict[str, IntArray]:
        bases = self._adapter.get_addresses(list(self.arrays.values()))
        return {
            buffer.name: base + self._offsets[buffer][:-1] * ITEM_SIZES[buffer.dtype]
            for buffer, base in zip(self.arrays, bases)
        }

    def get_view(self, buffer: BufferSpec, row: int) -> Array:
        """Return the flat instance of `buffer` for the tensor in `row` of the batch."""
        start, end = self._offsets[buffer][row : row + 2].tolist()
        return self.arrays[buffer][start:end]


def _find_shareable_buffers(schedule: Schedule) -> list[BufferSpec]:
    """Return the vector and matrix temporaries that no other batch's stages interrupt."""
    phase_counts: Counter[BufferSpec] = Counter()
    for phase in schedule.phases:
        phase_counts.update({buffer for stage in phase for buffer in stage.buffers})
    candidates = [buffer for buffer in schedule.temporaries if count_dims(buffer.shape) > 0]
    return [buffer for buffer in candidates if phase_counts[buffer] == 1]
