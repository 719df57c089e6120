"""Running an element-wise kernel on one tensor, outside a batch."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from talweg.backends import eager
from talweg.backends.interface import Array, IntArray, RuntimeInputs, TensorTable
from talweg.compiler.buffer import GRADIENT
from talweg.compiler.kernel import Access, Kernel
from talweg.engine.array_adapter import ArrayAdapter, to_memory_order
from talweg.engine.dispatch import get_unsupported_reason, load_backend
from talweg.engine.layout import Layout, MemoryKind, to_dense_layout

_MIN_COMPILED_SIZE = 100_000
"""The elements from which it pays to compile a kernel that runs once."""


def select_backend(
    kernel: Kernel, arrays: Mapping[str, Array], layout: Layout, adapter: ArrayAdapter, is_reused: bool
) -> str:
    """Return "llvm" if it pays to compile `kernel` for `arrays`, shaped as `layout` is, else "eager"."""
    if not is_reused and layout.size < _MIN_COMPILED_SIZE:
        return "eager"
    buffers = [buffer for buffer in kernel.buffers if kernel.get_access(buffer) is Access.FULL]
    is_dense = layout.memory_kind is MemoryKind.PLAIN and all(
        adapter.get_layout(arrays[buffer.name]) == to_dense_layout(layout, buffer.dtype) for buffer in buffers
    )
    is_supported = not adapter.get_interception() and not get_unsupported_reason("llvm", layout.device)
    return "llvm" if is_dense and is_supported else "eager"


def bind_single_tensor(
    kernel: Kernel,
    arrays: Mapping[str, Array],
    layout: Layout,
    adapter: ArrayAdapter,
    backend: str,
    group_offset: int = 0,
    parameter_index: int = 0,
    sparse_rows: IntArray | None = None,
) -> Callable[[RuntimeInputs], Sequence[float | Array]]:
    """Return a function that runs `kernel` on `arrays`, by buffer name. The caller keeps them alive."""
    size = layout.size if kernel.shape else 1
    row_count = 1 if sparse_rows is None else layout.shape[0]
    extents = np.array([[1, row_count, size // row_count]])
    table = TensorTable(layout.device, extents, [group_offset], [parameter_index], sparse_rows)
    if backend != "eager":
        bound_kernel = load_backend(backend).bind_kernel(kernel, table, adapter)
        addresses = {buffer.name: adapter.get_addresses([arrays[buffer.name]]) for buffer in kernel.buffers}
        bound_kernel.set_addresses(addresses)
        return partial(bound_kernel, adapter.get_addresses([arrays[GRADIENT]]) if GRADIENT in arrays else [0])

    def run_eagerly(inputs: RuntimeInputs) -> Sequence[float | Array]:
        with adapter.use_execution_context():
            views = {buffer.name: [arrays[buffer.name]] for buffer in kernel.buffers}
            for buffer in kernel.buffers:
                if kernel.get_access(buffer) is Access.FULL:
                    views[buffer.name] = [to_memory_order(adapter, arrays[buffer.name], layout)]
            if GRADIENT in arrays:
                views[GRADIENT] = [to_memory_order(adapter, arrays[GRADIENT], layout)]
            is_plain = layout.memory_kind is MemoryKind.PLAIN
            return eager.run_kernel(eager.EagerCall(kernel, table, views, inputs, adapter, is_plain))

    return run_eagerly
