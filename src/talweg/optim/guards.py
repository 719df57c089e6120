"""The layout of a tensor's memory, and fast checks that it has not changed."""

import functools
import math
from collections.abc import Sequence
from contextlib import suppress
from operator import add, attrgetter, gt, mul
from typing import Any

import torch
from torch import Tensor

from talweg.engine.array_adapter import LayoutGuard
from talweg.engine.buffer_table import create_getter
from talweg.engine.layout import (
    InvalidParameterError,
    Layout,
    MemoryKind,
    Sharding,
    get_memory_range,
    normalize_strides,
)
from talweg.optim import torch_internals

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})


def get_layout(tensor: Tensor) -> Layout:
    is_subclass = type(tensor) not in _PLAIN_TYPES
    if is_subclass and torch.nn.parameter.is_lazy(tensor):
        raise InvalidParameterError("is lazy, and has no shape yet")
    if tensor.is_nested:
        raise InvalidParameterError("is a nested tensor, which cannot be optimized")
    sharding = None
    if is_subclass and torch_internals.is_dtensor(tensor):
        sharding = get_sharding(tensor)
        tensor = torch_internals.get_local_shard(tensor)
    memory_kind = _get_memory_kind(tensor)
    strides = (0,) * tensor.dim() if memory_kind is MemoryKind.SPARSE else tensor.stride()
    return _create_layout(tensor.shape, strides, tensor.dtype, tensor.device, memory_kind, sharding)


def get_sharding(dtensor: Any) -> Sharding:
    return _create_sharding(*torch_internals.get_sharding(dtensor))


@functools.lru_cache(maxsize=256)
def _create_sharding(mesh: Any, placements: tuple[Any, ...]) -> Sharding:
    tensor_dims = tuple(
        getattr(placement, "dim", None) if mesh.size(mesh_dim) > 1 else None
        for mesh_dim, placement in enumerate(placements)
    )
    shard_count = math.prod(
        mesh.size(mesh_dim) for mesh_dim, dim in enumerate(tensor_dims) if dim is not None
    )
    return Sharding(
        mesh, placements, tensor_dims, shard_count, any(placement.is_partial() for placement in placements)
    )


@functools.lru_cache(maxsize=4096)
def _create_layout(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    memory_kind: MemoryKind,
    sharding: Sharding | None,
) -> Layout:
    if dtype.is_complex:
        shape = (*shape, 2)
        strides = (*(2 * stride for stride in strides), 1)
    dtype_name = str(dtype.to_real()).removeprefix("torch.")
    return Layout(
        tuple(shape), normalize_strides(shape, strides), dtype_name, str(device), memory_kind, sharding
    )


def _get_memory_kind(tensor: Tensor) -> MemoryKind:
    if not _has_memory(tensor):
        return MemoryKind.SUBCLASS if tensor.layout == torch.strided else MemoryKind.SPARSE
    byte_count = _count_spanned_bytes(tensor)
    if (
        byte_count
        and tensor.storage_offset() * tensor.itemsize + byte_count > tensor.untyped_storage().nbytes()
    ):
        return MemoryKind.FREED
    return MemoryKind.LAZY_VIEW if tensor.is_conj() or tensor.is_neg() else MemoryKind.PLAIN


def _has_memory(tensor: Tensor) -> bool:
    return not (torch_internals.lacks_dense_storage(tensor) or tensor.is_meta)


def _count_spanned_bytes(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    return get_memory_range(tensor.shape, tensor.stride())[1] * tensor.itemsize


def get_addresses(tensors: Sequence[Tensor]) -> list[int]:
    is_one_sparse_tensor = len(tensors) == 1 and tensors[0].is_sparse  # raising would slow down its step
    if _PLAIN_TYPES.issuperset(map(type, tensors)) and not is_one_sparse_tensor:
        # A tensor without a storage raises. A meta tensor gives its offset, which no kernel dereferences.
        with suppress(RuntimeError):
            return list(map(Tensor.data_ptr, tensors))
    shards = [
        torch_internals.get_local_shard(tensor) if torch_internals.is_dtensor(tensor) else tensor
        for tensor in tensors
    ]
    return [shard.data_ptr() if _has_memory(shard) else 0 for shard in shards]


def create_guard(tensors: Sequence[Tensor]) -> LayoutGuard:
    """Return a guard for `tensors`, whose memory must not have been freed."""
    check_layouts = _create_layout_guard(tensors)
    byte_indices = [index for index, tensor in enumerate(tensors) if tensor.dtype == torch.uint8]
    versions = [torch_internals.get_version(tensors[index]) for index in byte_indices]
    if versions and None not in versions:
        return _add_8bit_write_check(check_layouts, tensors, byte_indices)
    return check_layouts


def _add_8bit_write_check(
    check_layouts: LayoutGuard, expected_tensors: Sequence[Tensor], byte_indices: list[int]
) -> LayoutGuard:
    """Return a guard that also fails after other code has written 8-bit codes in place.

    Args:
        byte_indices: the indices of the 8-bit state, in which codes alternate with their scales.
    """
    get_codes = create_getter(byte_indices[::2])
    get_scales = create_getter(byte_indices[1::2])
    get_version = torch_internals.get_version_unchecked

    def compute_version_offset(tensors: Sequence[Tensor]) -> int:
        return sum(map(get_version, get_codes(tensors))) - sum(map(get_version, get_scales(tensors)))

    expected_offset = compute_version_offset(expected_tensors)

    def check_tensors(tensors: list[Tensor]) -> list[int] | None:
        addresses = check_layouts(tensors)
        return None if addresses is None or compute_version_offset(tensors) != expected_offset else addresses

    return check_tensors


def _create_layout_guard(tensors: Sequence[Tensor]) -> LayoutGuard:
    if all(map(_has_memory, tensors)) and len(set(map(id, tensors))) == len(tensors):
        return _NativeGuard(tensors)
    if any(map(torch_internals.is_dtensor, tensors)):
        return _create_dtensor_guard(tensors)
    return _create_python_guard(tensors)


class _NativeGuard:
    """The guard for distinct tensors that have their own memory. It runs in C++."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        # The check depends on autocast and inference mode, so it is created, and retried, without them.
        with torch_internals.use_default_dispatch_state():
            self._check_metadata = torch_internals.create_tensor_guard(tensors)
        self._count = len(tensors)
        self._addresses = list(map(Tensor.data_ptr, tensors))
        self._byte_counts = list(map(_count_spanned_bytes, tensors))

    def __call__(self, tensors: list[Tensor]) -> list[int] | None:
        if len(tensors) != self._count:
            return None
        if not self._check_metadata(*tensors):
            with torch_internals.use_default_dispatch_state():
                if not self._check_metadata(*tensors):
                    return None
        addresses = list(map(Tensor.data_ptr, tensors))
        if addresses != self._addresses:  # freeing or shrinking a storage changes its address too
            if not self._are_inside_storage(tensors):
                return None
            self._addresses = addresses.copy()
        return addresses

    def _are_inside_storage(self, tensors: Sequence[Tensor]) -> bool:
        ends = self._byte_counts
        offsets = list(map(Tensor.storage_offset, tensors))
        if any(offsets):
            starts = map(mul, offsets, map(attrgetter("itemsize"), tensors))
            ends = [byte_count and end for byte_count, end in zip(ends, map(add, starts, ends))]
        return not any(map(gt, ends, map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))))


def _create_dtensor_guard(expected_tensors: Sequence[Tensor]) -> LayoutGuard:
    types = list(map(type, expected_tensors))
    dtensor_indices = [
        index for index, tensor in enumerate(expected_tensors) if torch_internals.is_dtensor(tensor)
    ]

    def get_specs(tensors: Sequence[Tensor]) -> list[Any]:
        return [torch_internals.get_dtensor_spec(tensors[index]) for index in dtensor_indices]

    def get_shards(tensors: Sequence[Tensor]) -> list[Tensor]:
        shards = list(tensors)
        for index in dtensor_indices:
            shards[index] = torch_internals.get_local_shard(tensors[index])
        return shards

    specs = get_specs(expected_tensors)
    check_shards = _create_layout_guard(get_shards(expected_tensors))

    def check_dtensors(tensors: list[Tensor]) -> list[int] | None:
        is_unchanged = list(map(type, tensors)) == types and get_specs(tensors) == specs
        return check_shards(get_shards(tensors)) if is_unchanged else None

    return check_dtensors


def _create_python_guard(expected_tensors: Sequence[Tensor]) -> LayoutGuard:
    layouts = list(map(get_layout, expected_tensors))

    def check_layouts(tensors: list[Tensor]) -> list[int] | None:
        is_unchanged = all(map(torch.is_tensor, tensors)) and list(map(get_layout, tensors)) == layouts
        return get_addresses(tensors) if is_unchanged else None

    return check_layouts
