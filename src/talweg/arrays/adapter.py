"""NumPy, as the engine sees it."""

import os
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from talweg.arrays.guards import create_guard, get_addresses
from talweg.engine.array_adapter import Interception
from talweg.engine.geometry import Geometry
from talweg.engine.layout import Layout, MemoryKind, normalize_strides
from talweg.graph.shape import Shape

type Array = NDArray[Any]

_CACHE_LINE_BYTES = 64


class NumpyAdapter:
    """See `talweg.engine.array_adapter.ArrayAdapter`. Every array given to it must be a plain `ndarray`."""

    xp: Any = np
    is_state_private = True
    gomp_parallel_address = 0
    create_guard = staticmethod(create_guard)
    get_addresses = staticmethod(get_addresses)

    def get_thread_count(self) -> int:
        core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        return min(core_count, int(limit) or core_count) if limit.isdecimal() else core_count

    def get_state_key(self, weight: Array, parameter_index: int) -> Hashable:
        return parameter_index

    def is_array(self, value: Any) -> bool:
        return type(value) is np.ndarray

    def is_trainable(self, weight: Array) -> bool:
        return True

    def must_stay_tensor(self, hyperparameter: Array) -> bool:
        return False

    def get_local_view(self, array: Array) -> Array:
        return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array

    def get_layout(self, array: Array) -> Layout:
        array = self.get_local_view(array)
        memory_kind = MemoryKind.PLAIN if array.flags.writeable else MemoryKind.READ_ONLY
        strides = normalize_strides(array.shape, array.strides)
        if array.dtype.isnative and not any(stride % array.itemsize for stride in strides):
            strides = tuple(stride // array.itemsize for stride in strides)
        else:  # byte-swapped, or a field of packed records; only the order of these strides matters
            memory_kind = MemoryKind.LAZY_VIEW
        return Layout(array.shape, strides, array.dtype.name, "cpu", memory_kind)

    def permute_dims(self, array: Array, order: tuple[int, ...]) -> Array:
        return array.transpose(order)

    def from_numpy(self, values: Array, device: str) -> Array:
        return values

    def create_zeros(self, shape: tuple[int, ...], dtype: str, device: str) -> Array:
        return np.zeros(shape, dtype)

    def create_scalar(self, value: float, device: str) -> Array:
        return np.array(value, np.float64)

    def clone(self, array: Array) -> Array:
        return self.copy_like(array, array, array.real.dtype.name)

    def create_zeros_like(self, weight: Array, dtype: str) -> Array:
        # NumPy does not align arrays to cache lines, and a kernel's vectors should not straddle two.
        template = np.empty_like(self.get_local_view(weight), dtype)
        memory = np.zeros(template.nbytes + _CACHE_LINE_BYTES, np.uint8)
        return np.ndarray(
            template.shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE_BYTES, template.strides
        )

    def create_template(self, weight: Array, geometry: Geometry, shape: Shape) -> Array:
        return np.empty(geometry.get_array_shape(shape, is_local=True), weight.dtype.type)

    def copy_like(self, weight: Array, source: Array, dtype: str) -> Array:
        target = self.create_zeros_like(weight, dtype)
        self.write(target, source)
        return target

    def write(self, target: Array, source: Array) -> None:
        self.get_local_view(target)[...] = self.get_local_view(source)

    copy_into = write

    def coalesce_sparse(self, *args: Array) -> Any:
        raise TypeError("NumPy has no sparse arrays")

    gather_entries = scatter_entries = coalesce_sparse

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype, copy=False)

    def read(self, array: Array, dtype: str, device: str) -> Array:
        return array.astype(dtype, copy=False)

    def fill(self, targets: Sequence[Array], value: Array) -> None:
        for target in targets:
            target[...] = value

    @staticmethod
    def get_foreach_function(name: str) -> None:
        return None

    def is_contiguous(self, array: Array) -> bool:
        return array.flags.c_contiguous

    def concatenate(self, arrays: Sequence[Array]) -> Array:
        return np.concatenate(arrays, axis=None)

    def scatter(self, targets: Sequence[Array], concatenated: Array) -> None:
        parts = np.split(concatenated, np.cumsum([target.size for target in targets[:-1]], dtype=int))
        for target, part in zip(targets, parts):
            target[...] = part.reshape(target.shape)

    def repeat(self, values: Array, counts: Sequence[int], device: Any) -> Array:
        return np.repeat(values, counts)

    def multiply_stacks(self, left: Array, right: Array, out: Array | None = None) -> Array:
        return np.matmul(left, right, out=out)

    def evaluate_quadratic(self, matrices: Array, a: float, b: float, c: float) -> Array:
        identity = np.eye(matrices.shape[-1], dtype=matrices.dtype)
        result: Array = a * identity + b * matrices + c * (matrices @ matrices)
        return result

    def get_iteration_dtype(self, array: Array) -> str:
        return array.dtype.name

    def create_alias(self, array: Array) -> Array:
        return array.copy()  # a view would keep `array` alive, and users cannot edit this state

    def get_version(self, array: Array) -> None:
        return None

    def increment_versions(self, arrays: Sequence[Array]) -> None:
        """Do nothing: NumPy arrays have no version counter."""

    def create_communicator(self, weights: Sequence[Array], has_global_sums: bool) -> None:
        return None

    def is_capturing(self) -> bool:
        return False

    def get_interception(self) -> Interception:
        return Interception.NONE

    def use_execution_context(self, is_differentiable: bool = False) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore")  # as in a kernel, overflow gives infinity and no warning
