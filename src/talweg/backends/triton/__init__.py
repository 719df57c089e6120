"""The triton backend: a kernel as up to three launches over all of its tensors on one GPU.

Triton and torch are imported on first use, so that `codegen` can write source without them.
"""

from talweg.backends.interface import BoundKernel, TensorTable, ThreadPool
from talweg.compiler.kernel import Kernel


def get_unsupported_reason(device: str) -> str | None:
    from talweg.backends.triton import jit

    return jit.get_unsupported_reason(device)


def bind_kernel(kernel: Kernel, table: TensorTable, thread_pool: ThreadPool) -> BoundKernel:
    from talweg.backends.triton import launch

    return launch.BoundKernel(kernel, table)
