"""Dividing a kernel's tensors into chunks, and running it on each.

Small tensors that have the same scalars share a chunk, so that each operation serves many of them. Large
tensors are sliced, so that the temporaries are small.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from talweg.backends.eager import foreach
from talweg.backends.eager.call import EagerCall
from talweg.backends.eager.elements import Chunk, Interpreter
from talweg.backends.eager.scalars import ScalarPart
from talweg.backends.interface import Array
from talweg.compiler.buffer import QUANTIZATION_BLOCK_SIZE, BufferSpec
from talweg.compiler.kernel import Access, Kernel
from talweg.graph.node import PARAMETER_INDEX
from talweg.graph.op import Op
from talweg.graph.shape import ELEMENT

CPU_CHUNK_SIZE = 2**19
"""The most elements in a chunk on the CPU, so that the temporaries stay in the cache."""
ACCELERATOR_CHUNK_SIZE = 2**23
"""The same on an accelerator, where an operation of this size takes longer to run than to launch."""
_MIN_TENSORS_PER_CONCATENATION = 4  # for larger tensors, the copies cost more than the calls saved


class _KernelInfo(NamedTuple):
    """What the division into chunks needs to know about a kernel.

    Attributes:
        scalar_names: The scalar buffers that it loads.
        full_buffer_name: One of its element buffers that has the kernel's shape, if there is one.
    """

    scalar_names: list[str]
    full_buffer_name: str | None
    uses_parameter_index: bool


@functools.lru_cache(maxsize=1024)
def _analyze_kernel(kernel: Kernel) -> _KernelInfo:
    full_buffers = [buffer for buffer in kernel.element_buffers if kernel.get_access(buffer) is Access.FULL]
    return _KernelInfo(
        [node.attr.name for node in kernel.scalar_nodes if node.op is Op.LOAD],
        full_buffers[0].name if full_buffers else None,
        any(node is PARAMETER_INDEX for node in kernel.scalar_nodes),
    )


def run_kernel(call: EagerCall) -> list[float | Array]:
    """Run the kernel on every tensor, and return the totals of its `global_indices`."""
    get_function = call.array_ops.get_foreach_function
    totals: dict[int, float | Array] = dict.fromkeys(call.kernel.global_indices, 0.0)
    sizes = list(map(math.prod, call.table.extents.tolist()))
    with np.errstate(all="ignore"):
        for indices in _group_by_scalars(call, sizes):
            scalars = ScalarPart(call, indices)
            if not scalars.evaluate_nodes():
                continue
            program = scalars.select_program()
            foreach_calls = None
            if _get_max_chunk_size(call) and not call.inputs.tensors:
                foreach_calls = foreach.translate_program(program, get_function)
            if foreach_calls is None:
                operands = scalars.get_operands(program, [sizes[index] for index in indices])
                for group in _pack_tensors(call, indices, sizes, _MIN_TENSORS_PER_CONCATENATION):
                    chunks = _iter_chunks(call, group, sizes)
                    partials = [Interpreter(call, program, operands, chunk).run_program() for chunk in chunks]
                    _add_partials(call, partials, group[0], totals)
            else:
                operands = scalars.get_foreach_operands(program)
                for group in _pack_tensors(call, indices, sizes, min_count=1):
                    for chunk in _iter_chunks(call, group, sizes):
                        foreach.run_calls(program, foreach_calls, operands, chunk.arrays, get_function)
            scalars.store_values()
    return list(totals.values())


def _add_partials(
    call: EagerCall, partials: list[list[Array]], tensor_index: int, totals: dict[int, float | Array]
) -> None:
    """Add up each reduction over some chunks, into the tensor's buffer or into the global `totals`."""
    for (_, output), terms in zip(call.kernel.reductions, zip(*partials)):
        total = functools.reduce(operator.add, terms)
        if isinstance(output, int):
            totals[output] = totals[output] + total
        else:
            call.array_ops.write(call.arrays[output.name][tensor_index], total)


def _get_max_chunk_size(call: EagerCall) -> int:
    """Return the most elements in a chunk, or 0 if each tensor must be one chunk."""
    if not call.is_plain or call.kernel.is_tiled or call.kernel.shape != ELEMENT:
        return 0
    return CPU_CHUNK_SIZE if call.table.device == "cpu" else ACCELERATOR_CHUNK_SIZE


def _group_by_scalars(call: EagerCall, sizes: list[int]) -> Iterator[list[int]]:
    """Yield the tensors that have the same scalars, or that share a chunk if they need their indices."""
    kernel, info = call.kernel, _analyze_kernel(call.kernel)
    scalars = [[array.item() for array in call.arrays[name]] for name in info.scalar_names]
    group_offsets = call.table.group_offsets if kernel.scalar_nodes else [0] * len(sizes)
    indices_by_scalars: dict[Hashable, list[int]] = defaultdict(list)
    for index, key in enumerate(zip(group_offsets, *scalars)):
        indices_by_scalars[key].append(index)
    for indices in indices_by_scalars.values():
        if info.uses_parameter_index:
            yield from _pack_tensors(call, indices, sizes, _MIN_TENSORS_PER_CONCATENATION)
        else:
            yield indices


def _pack_tensors(call: EagerCall, indices: list[int], sizes: list[int], min_count: int) -> list[list[int]]:
    """Divide `indices` into chunks. A tensor is alone unless `min_count` of its size fit in one chunk."""
    max_size = 0 if call.kernel.has_tensor_sums else _get_max_chunk_size(call)
    alignment = QUANTIZATION_BLOCK_SIZE if call.kernel.has_block_buffers else 1
    groups: list[list[int]] = []
    open_group: list[int] = []
    free_size = 0
    for index in indices:
        size = sizes[index]
        if not 0 < size * min_count <= max_size or size % alignment:
            groups.append([index])
            continue
        if size > free_size:
            open_group = []
            free_size = max_size
            groups.append(open_group)
        open_group.append(index)
        free_size -= size
    return groups


def _iter_chunks(call: EagerCall, indices: list[int], all_sizes: list[int]) -> Iterator[Chunk]:
    """Yield the tensors at `indices` as one chunk, or the slices of the only one."""
    info = _analyze_kernel(call.kernel)
    sizes = [all_sizes[index] for index in indices]
    buffers = call.kernel.element_buffers
    arrays = {buffer.name: list(map(call.arrays[buffer.name].__getitem__, indices)) for buffer in buffers}
    size, max_size = sum(sizes), _get_max_chunk_size(call)
    if len(indices) > 1:
        yield Chunk(arrays, sizes, (size,))
    elif 0 < max_size < size and all(call.array_ops.is_contiguous(parts[0]) for parts in arrays.values()):
        flat_arrays = {buffer: arrays[buffer.name][0].reshape(-1) for buffer in buffers}
        yield from _slice_tensor(flat_arrays, size, max_size)
    elif info.full_buffer_name:
        yield Chunk(arrays, sizes, arrays[info.full_buffer_name][0].shape)
    else:
        extents = tuple(call.table.extents[indices[0]].tolist())
        yield Chunk(arrays, sizes, extents if call.kernel.shape else ())


def _slice_tensor(flat_arrays: dict[BufferSpec, Array], size: int, max_size: int) -> Iterator[Chunk]:
    """Yield slices of about equal size that do not split a quantization block."""
    slice_count = -(-size // max_size)
    slice_size = -(-size // (slice_count * QUANTIZATION_BLOCK_SIZE)) * QUANTIZATION_BLOCK_SIZE
    for start in range(0, size, slice_size):
        arrays = {}
        for buffer, array in flat_arrays.items():
            divisor = QUANTIZATION_BLOCK_SIZE if buffer.is_per_block else 1
            arrays[buffer.name] = [array[start // divisor : (start + slice_size) // divisor]]
        length = min(slice_size, size - start)
        yield Chunk(arrays, [length], (length,), start)
