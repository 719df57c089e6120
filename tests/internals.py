"""Every use of talweg's private modules by the tests outside `tests/arrays` and `tests/lab`.

Those tests otherwise use only the public API, so a change to the internals needs an update here alone.
Modules that import torch or Triton are imported on first use, because either package may be missing.
"""

from typing import NamedTuple

from talweg.backends.eager import launch as eager_launch
from talweg.backends.llvm import jit as llvm_jit
from talweg.backends.llvm import launch as llvm_launch
from talweg.compiler.buffer import ITEM_SIZES
from talweg.compiler.compile import compile_rule
from talweg.compiler.lowering import CompileKey

LLVM_CHUNK_SIZE = llvm_launch.CHUNK_SIZE


def build_kernel(rule, kind="step", weight_dtype="float32", state_dtype="float32", **options):
    """Return a backend-independent kernel of `rule`. `kind` is "step", "ema_only" or "norm"."""
    if kind == "norm":
        options["max_grad_norm"] = 1.0
    static_options = rule.get_static_options(options)
    compiled_rule = compile_rule(CompileKey(rule, static_options, weight_dtype, weight_dtype, state_dtype))
    kernels = compiled_rule.schedule.kernels
    return {"step": kernels[-1], "ema_only": compiled_rule.ema_only_kernel, "norm": kernels[0]}[kind]


def build_all_kernels(rule):
    """Return the kernel of every stage of `rule` for a float32 matrix."""
    return compile_rule(CompileKey(rule, rule.get_static_options({}))).schedule.kernels


def set_eager_chunk_size(monkeypatch, element_count):
    """Make the eager backend process at most `element_count` elements at once, or whole tensors for 0."""
    monkeypatch.setattr(eager_launch, "CPU_CHUNK_SIZE", element_count)
    monkeypatch.setattr(eager_launch, "ACCELERATOR_CHUNK_SIZE", element_count)


def count_llvm_compilations():
    """Return the number of LLVM kernels that this process has compiled."""
    return llvm_jit.compile_kernel.cache_info().misses


def count_llvm_kernel_lookups():
    """Return hits plus misses of the LLVM kernel cache. Earlier tests may have turned misses into hits."""
    cache_info = llvm_jit.compile_kernel.cache_info()
    return cache_info.hits + cache_info.misses


def get_llvm_host_features():
    """Return the host CPU's feature flags, such as "+avx2"."""
    return llvm_jit.get_host_target().features.split(",")


def set_llvm_host_cpu(monkeypatch, cpu_name, features):
    """Make new optimizers compile their kernels for `cpu_name` with the list of flags `features`."""
    target = llvm_jit.Target(llvm_jit.get_host_target().triple, cpu_name, ",".join(features))
    monkeypatch.setattr(llvm_jit, "get_host_target", lambda: target)


def compile_to_assembly(kernel, target_triple):
    return llvm_jit.emit_assembly(kernel, llvm_jit.Target(target_triple, "generic"))


class PtxKernel(NamedTuple):
    """A compiled element-wise kernel, and the bytes that one thread block must move for a full tile."""

    ptx: str
    warp_count: int
    loaded_bytes: int
    stored_bytes: int


def compile_to_ptx(kernel, gpu_target):
    """Compile all Triton functions of `kernel` for `gpu_target`, and return the element-wise one."""
    from talweg.backends.triton import elements, jit

    source = jit.get_source(kernel)
    functions = {name: jit.compile_function(kernel, name, gpu_target) for name in source.functions}

    def count_tile_bytes(buffers):
        item_sizes = [
            ITEM_SIZES[buffer.dtype] for buffer in buffers if buffer.shape and not buffer.is_per_block
        ]
        return elements.get_chunk_size(kernel) * sum(item_sizes)

    return PtxKernel(
        ptx=functions["elements"].asm["ptx"],
        warp_count=functions["elements"].metadata.num_warps,
        loaded_bytes=count_tile_bytes(node.attr for node in kernel.element_nodes if node.op == "load"),
        stored_bytes=count_tile_bytes(kernel.stores),
    )


def intercept_triton_launches(monkeypatch, handle_launch):
    """Replace each Triton launch with `handle_launch(function_name, launch)`. `launch()` performs it."""
    from talweg.backends.triton import jit

    create_launcher = jit.create_launcher

    def create_intercepted_launcher(kernel, function_name, *launcher_args):
        launch = create_launcher(kernel, function_name, *launcher_args)
        return lambda *args: handle_launch(function_name, lambda: launch(*args))

    monkeypatch.setattr(jit, "create_launcher", create_intercepted_launcher)


def set_capture_predicate(monkeypatch, is_capturing):
    """Make talweg call `is_capturing()` to find out whether a CUDA graph is being captured."""
    from talweg.backends.triton import device_buffers
    from talweg.optim.adapter import TorchAdapter

    monkeypatch.setattr(TorchAdapter, "is_capturing", lambda _: is_capturing())
    monkeypatch.setattr(device_buffers.DeviceBuffers, "_is_capturing", lambda _: is_capturing())
