"""The llvm backend: a kernel as one vectorized, threaded call over all of its tensors."""

from talweg.backends.llvm.jit import get_jit_failure
from talweg.backends.llvm.launch import BoundKernel as bind_kernel

__all__ = ["bind_kernel", "get_unsupported_reason"]


def get_unsupported_reason(device: str) -> str | None:
    return get_jit_failure() if device == "cpu" else f"llvm does not run on {device}"
