"""From Triton source to a launchable function: a compiled kernel, or Triton's interpreter."""

import functools
import hashlib
import linecache
import subprocess
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton import knobs
from triton.language.extra import libdevice

from talweg.backends.triton.codegen import WARP_COUNTS, generate_source
from talweg.backends.triton.writer import SIGNATURE, get_function_name
from talweg.compiler.kernel import Kernel

IS_INTERPRETING = bool(knobs.runtime.interpret)
"""Whether TRITON_INTERPRET is set."""

# By default Triton fuses a product into a sum, and flushes the subnormals that the storage formats rely on.
_EXACT_ARITHMETIC = {"enable_fp_fusion": False, "enable_reflect_ftz": False}

get_source = functools.lru_cache(maxsize=1024)(generate_source)


def get_unsupported_reason(device: str) -> str | None:
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        return f"Triton {triton.__version__} is older than 3.6"
    if IS_INTERPRETING:
        return None if device == "cpu" else "TRITON_INTERPRET is set, which is for tensors on the CPU"
    if device == "cpu":
        return "Triton runs on the CPU only with TRITON_INTERPRET=1"
    if not device.startswith("cuda") or torch.version.hip:
        return f"the triton backend needs an NVIDIA GPU, and {device} is not one"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs a GPU of compute capability 8.0 or more"
    try:
        triton.runtime.driver.active.get_current_target()  # builds Triton's own helper, in C
    except (RuntimeError, OSError, AssertionError, subprocess.CalledProcessError) as error:
        return f"Triton cannot start: {error}"
    return None


def _define_function(kernel: Kernel, part: str) -> Any:
    text = get_source(kernel).functions[part]
    # Triton reads a function's source through `inspect`, which looks in this cache before it opens a file.
    filename = f"<talweg {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    namespace = {
        "__name__": __name__,
        "tl": tl,
        "libdevice": _NUMPY_LIBDEVICE if IS_INTERPRETING else libdevice,
    }
    exec(compile(text, filename, "exec"), namespace)
    return triton.jit(namespace[get_function_name(kernel, part)])


def compile_function(kernel: Kernel, part: str, target: Any = None) -> Any:
    """Compile for a `GPUTarget`, by default the current GPU. Triton caches the result on disk."""
    source = triton.compiler.ASTSource(_define_function(kernel, part), SIGNATURE)
    return triton.compile(source, target, {"num_warps": WARP_COUNTS[part], **_EXACT_ARITHMETIC})


@functools.lru_cache(maxsize=1024)
def _load_function(kernel: Kernel, part: str, device: torch.device) -> Any:
    """Compile once per device, because a compiled function belongs to the GPU on which it first ran."""
    return _define_function(kernel, part) if IS_INTERPRETING else compile_function(kernel, part)


def create_launcher(kernel: Kernel, part: str, device: torch.device, grid_size: int) -> Callable[..., None]:
    """Return a function that launches on the current stream. `device` must be current for both calls."""
    launch: Callable[..., None] = _load_function(kernel, part, device)[grid_size, 1, 1]
    return np.errstate(all="ignore")(launch) if IS_INTERPRETING else launch


def _wrap_ufunc(ufunc: np.ufunc) -> Callable[..., Any]:
    def call_ufunc(*args: Any) -> Any:
        largest = max(args, key=lambda arg: arg.handle.data.size)
        result = largest.handle.clone()
        result.data = ufunc(*(arg.handle.data for arg in args))
        return tl.tensor(result, largest.type)

    return call_ufunc


# The interpreter has no libdevice. Its tensors are NumPy arrays, so NumPy's functions replace it.
_NUMPY_LIBDEVICE = SimpleNamespace(
    exp=_wrap_ufunc(np.exp), log=_wrap_ufunc(np.log), pow=_wrap_ufunc(np.power)
)
