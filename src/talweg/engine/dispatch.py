"""Selecting the backend for a parameter."""

import functools
import importlib
from typing import NamedTuple

from talweg.backends.interface import Backend
from talweg.compiler.compile import CompiledRule, compile_rule
from talweg.compiler.unrolling import MAX_UNROLLED_SIZE, MIN_UNROLLED_COUNT, can_unroll_matrices
from talweg.engine.array_adapter import Interception
from talweg.engine.geometry import Geometry
from talweg.engine.layout import InvalidParameterError, Layout, MemoryKind, to_dense_layout
from talweg.graph.shape import ELEMENT, Dim


class Dispatch(NamedTuple):
    """How a parameter is updated. Parameters with equal dispatches can share a batch.

    Attributes:
        is_sparse: Whether a sparse gradient is used without a dense copy.
    """

    compiled_rule: CompiledRule
    backend: str
    reason: str
    is_sparse: bool = False

    def get_scalar_device(self, device: str) -> str:
        """Return where per-tensor scalars live: on an accelerator only if a kernel computes them there."""
        return device if self.backend == "triton" else "cpu"


def load_backend(name: str) -> Backend:
    return importlib.import_module(f"talweg.backends.{name}")


@functools.cache
def get_unsupported_reason(backend: str, device: str) -> str | None:
    try:
        return load_backend(backend).get_unsupported_reason(device)
    except ImportError as error:
        return f"the {backend} backend cannot be loaded: {error}"


def validate_layouts(weight: Layout, gradient: Layout) -> None:
    """Raise `InvalidParameterError` unless the weight can be updated with the gradient."""
    if weight.memory_kind is MemoryKind.FREED:
        raise InvalidParameterError("has no memory: it was freed")
    if gradient.memory_kind is MemoryKind.FREED:
        raise InvalidParameterError("has a gradient with no memory: it was freed")
    if weight.memory_kind is MemoryKind.READ_ONLY:
        raise InvalidParameterError("is read-only, so it cannot be updated in place")
    is_expanded = any(size > 1 and not stride for size, stride in zip(weight.shape, weight.strides))
    if is_expanded and weight.size and weight.memory_kind is MemoryKind.PLAIN:
        raise InvalidParameterError(
            "is expanded, so several of its elements share one address; make a copy of it"
        )
    if gradient.sharding == weight.sharding and gradient.shape != weight.shape:
        raise InvalidParameterError(f"has shape {weight.shape}, but its gradient has shape {gradient.shape}")
    if gradient.device != weight.device:
        raise InvalidParameterError(f"is on {weight.device}, but its gradient is on {gradient.device}")


def get_working_layout(compiled_rule: CompiledRule, weight: Layout) -> Layout:
    """Return the layout in which the weight is updated. If it is not `weight`, a copy is updated."""
    if compiled_rule.schedule.uses_axes:
        return to_dense_layout(weight, weight.dtype, is_row_major=True)
    if weight.memory_kind in (MemoryKind.LAZY_VIEW, MemoryKind.SPARSE):  # no view shows their dense values
        return to_dense_layout(weight, weight.dtype)
    return weight


def needs_gradient_copy(dispatch: Dispatch, working_layout: Layout, gradient: Layout) -> bool:
    """Return whether the gradient must first be copied into the weight's working layout."""
    if dispatch.is_sparse:
        return False
    if dispatch.backend == "eager":
        return gradient.sharding != working_layout.sharding or gradient.memory_kind is MemoryKind.SPARSE
    expected = to_dense_layout(working_layout, gradient.dtype)
    return gradient not in (expected, expected._replace(memory_kind=MemoryKind.READ_ONLY))


def select_dispatch(
    compiled_rule: CompiledRule, weight: Layout, gradient: Layout, interception: Interception
) -> Dispatch:
    backend, reason = _select_backend(compiled_rule, weight, gradient, interception)
    if gradient.memory_kind is MemoryKind.SPARSE:
        if _can_update_sparsely(compiled_rule, weight):
            if compiled_rule.sparse_support.on_later_steps:
                reason = "the gradient is sparse, so only its rows are updated"
                return Dispatch(compiled_rule, "llvm" if backend == "llvm" else "eager", reason, True)
            if backend == "llvm":
                reason = "the gradient is sparse, and the other rows are updated with a zero gradient"
                return Dispatch(compiled_rule, backend, reason, True)
        if compiled_rule.key.rule.sparse:
            raise InvalidParameterError(
                f"has a sparse gradient, and {compiled_rule.key.rule.name} updates only its entries; that "
                "needs a plain weight, no ema_decay, track_norms, differentiable or 8-bit state, and no "
                "reduction to which the other entries contribute"
            )
    return Dispatch(compiled_rule, backend, reason)


def specialize_small_matrices(dispatch: Dispatch, geometry: Geometry) -> Dispatch:
    """Return `dispatch`, with kernels for the size of the matrices if `geometry` has many small ones."""
    compiled_rule = dispatch.compiled_rule
    if dispatch.backend != "llvm" or not can_unroll_matrices(compiled_rule.schedule):
        return dispatch
    count, rows, columns = (geometry.get_size(dim, is_local=False) for dim in (Dim.BATCH, *ELEMENT))
    has_whole_matrices = compiled_rule.key.sharded_dims <= {Dim.BATCH}
    if has_whole_matrices and count >= MIN_UNROLLED_COUNT and 0 < rows * columns <= MAX_UNROLLED_SIZE:
        key = compiled_rule.key._replace(matrix_size=(rows, columns))
        return dispatch._replace(compiled_rule=compile_rule(key))
    return dispatch


def _can_update_sparsely(compiled_rule: CompiledRule, weight: Layout) -> bool:
    schedule = compiled_rule.schedule
    is_supported = compiled_rule.sparse_support.is_separable and not compiled_rule.arguments["differentiable"]
    needs_all_elements = schedule.uses_axes or schedule.has_collectives
    return is_supported and not needs_all_elements and weight.memory_kind is MemoryKind.PLAIN


def _select_backend(
    compiled_rule: CompiledRule, weight: Layout, gradient: Layout, interception: Interception
) -> tuple[str, str]:
    """Return the name of the backend, and the reason for it."""
    requested = compiled_rule.arguments["backend"]
    if requested == "eager":
        return "eager", "as requested"
    if compiled_rule.arguments["differentiable"]:
        return "eager", "the step is differentiable"
    if interception is Interception.TRACED or (interception and requested == "auto"):
        return "eager", "a tracing or dispatch mode is active"
    if MemoryKind.SUBCLASS in (weight.memory_kind, gradient.memory_kind):
        return "eager", "a subclass with its own operations"
    if weight != to_dense_layout(weight, weight.dtype) and not compiled_rule.schedule.uses_axes:
        return "eager", "not a plain dense block of memory"

    backend = requested
    if requested == "auto":
        backend = "llvm" if weight.device == "cpu" else "triton"
    unsupported_reason = get_unsupported_reason(backend, weight.device)
    if not unsupported_reason:
        return backend, f"dense {weight.dtype} on {weight.device}"
    if requested != "auto":
        raise InvalidParameterError(f"cannot run with backend={requested!r}: {unsupported_reason}")
    return "eager", unsupported_reason
