"""From LLVM IR to machine code, in memory."""

import ctypes
import functools
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from talweg.backends.llvm.codegen import build_module
from talweg.backends.llvm.emitter import TargetFeatures
from talweg.compiler.kernel import Kernel

_POINTER = ctypes.c_void_p
_RUN_SIGNATURE = ctypes.CFUNCTYPE(None, _POINTER, _POINTER, _POINTER, ctypes.c_int32, _POINTER)
_WORKER_SIGNATURE = ctypes.CFUNCTYPE(None, _POINTER)


class Target(NamedTuple):
    """A processor, in LLVM's terms."""

    triple: str
    cpu: str
    features: str = ""

    def create_machine(self) -> Any:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        return llvm.Target.from_triple(self.triple).create_target_machine(self.cpu, self.features, jit=True)

    def parse_module(self, ir_module: Any) -> Any:
        module = llvm.parse_assembly(str(ir_module), llvm.create_context())
        module.triple = self.triple
        module.verify()
        return module

    def build_module(self, kernel: Kernel) -> Any:
        has_native_half = "+f16c" in self.features or not self.triple.startswith("x86")
        features = TargetFeatures(has_native_half, has_512_bit_vectors="+avx512f" in self.features)
        module = self.parse_module(build_module(kernel, features))
        # These passes are enough, and a full pipeline would double the compile time.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()  # keeps the running sums in registers
        if not kernel.has_block_buffers:  # where it would narrow vectors that must then be shuffled
            passes.add_instruction_combine_pass()
        options = llvm.create_pipeline_tuning_options()
        passes.run(module, llvm.create_pass_builder(self.create_machine(), options))
        return module


@functools.cache
def get_host_target() -> Target:
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


@functools.cache
def get_jit_failure() -> str | None:
    """Return why this process may not run generated code, or None if it may."""
    try:
        llvm.check_jit_execution()
    except OSError as error:
        return f"the system denies executable memory, which the llvm backend needs: {error.strerror}"
    return None


def load_functions(module: Any, target: Target, **signatures: Any) -> list[Any]:
    """Compile `module`, and return its functions of the given names and ctypes signatures.

    Each function keeps its machine code alive. A cache may therefore drop it, or lose a race to store it,
    while a caller still uses it.
    """
    engine = llvm.create_mcjit_compiler(module, target.create_machine())
    engine.finalize_object()
    functions = [signature(engine.get_function_address(name)) for name, signature in signatures.items()]
    for function in functions:
        function.engine = engine
    return functions


@functools.lru_cache(maxsize=1024)
def compile_kernel(kernel: Kernel, target: Target) -> list[Any]:
    """Return the functions `run` and `process_chunks` of `kernel`. They release the GIL."""
    module = target.build_module(kernel)
    return load_functions(module, target, run=_RUN_SIGNATURE, process_chunks=_WORKER_SIGNATURE)


def emit_assembly(kernel: Kernel, target: Target) -> str:
    return str(target.create_machine().emit_assembly(target.build_module(kernel)))
