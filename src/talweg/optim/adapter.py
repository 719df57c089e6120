"""PyTorch, as the engine sees it."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from talweg.backends.llvm import thread_pool
from talweg.engine.array_adapter import Communicator, Interception
from talweg.engine.geometry import Geometry
from talweg.graph.shape import Shape
from talweg.optim import distributed, guards, sparse_gradients, torch_internals

_HAS_CUDA = torch.backends.cuda.is_built()
_COMPLEX_DTYPES = {"float16": torch.complex32, "float32": torch.complex64, "float64": torch.complex128}


class TorchAdapter:
    """See `talweg.engine.array_adapter.ArrayAdapter`."""

    xp: Any = torch
    is_state_private = False
    gomp_parallel_address = torch_internals.get_gomp_parallel_address()
    get_thread_count = staticmethod(torch.get_num_threads)
    is_array = staticmethod(torch.is_tensor)
    is_contiguous = staticmethod(Tensor.is_contiguous)
    increment_versions = staticmethod(torch_internals.increment_version)
    get_version = staticmethod(torch_internals.get_version)
    create_alias = staticmethod(Tensor.detach)
    get_foreach_function = staticmethod(torch_internals.get_foreach_function)
    concatenate = staticmethod(torch_internals.flatten_tensors)
    coalesce_sparse = staticmethod(sparse_gradients.coalesce_sparse)
    gather_entries = staticmethod(sparse_gradients.gather_entries)
    scatter_entries = staticmethod(sparse_gradients.scatter_entries)
    get_layout = staticmethod(guards.get_layout)
    get_addresses = staticmethod(guards.get_addresses)
    create_guard = staticmethod(guards.create_guard)

    def __init__(self, norm_group: Any = None) -> None:
        self._norm_group = norm_group

    def get_state_key(self, weight: Tensor, parameter_index: int) -> Hashable:
        return weight

    def is_trainable(self, weight: Tensor) -> bool:
        return weight.requires_grad

    def must_stay_tensor(self, hyperparameter: Tensor) -> bool:
        return hyperparameter.requires_grad or not hyperparameter.is_cpu

    def get_local_view(self, array: Tensor) -> Tensor:
        if torch_internals.is_dtensor(array):
            array = torch_internals.get_local_shard(array)
        return torch.view_as_real(array.resolve_conj()) if array.is_complex() else array

    def permute_dims(self, array: Tensor, order: tuple[int, ...]) -> Tensor:
        return array.permute(order)

    def from_numpy(self, values: NDArray[Any], device: str) -> Tensor:
        return torch.from_numpy(values).to(device, non_blocking=True)

    def create_zeros(self, shape: tuple[int, ...], dtype: str, device: str) -> Tensor:
        is_unsupported = dtype == "float64" and device.startswith("mps")
        return torch.zeros(shape, dtype=getattr(torch, dtype), device="cpu" if is_unsupported else device)

    def create_scalar(self, value: float, device: str) -> Tensor:
        return torch.scalar_tensor(
            value, dtype=torch.float64, device="cpu" if device.startswith("mps") else device
        )

    def clone(self, array: Tensor) -> Tensor:
        if type(array) is Tensor:
            return array.clone()
        return self.copy_like(array, array, self.get_layout(array).dtype)

    def create_zeros_like(self, weight: Tensor, dtype: str) -> Tensor:
        return _create_empty_like(weight, dtype).zero_()

    def create_template(self, weight: Tensor, geometry: Geometry, shape: Shape) -> Tensor:
        local_shape = geometry.get_array_shape(shape, is_local=True)
        local = torch.empty(local_shape, dtype=weight.dtype, device=self.get_local_view(weight).device)
        if not torch_internals.is_dtensor(weight):
            return local
        global_shape = geometry.get_array_shape(shape, is_local=False)
        return distributed.wrap_shard(
            local, global_shape, guards.get_sharding(weight), geometry.get_kept_dims(shape)
        )

    def copy_like(self, weight: Tensor, source: Tensor, dtype: str) -> Tensor:
        target = _create_empty_like(weight, dtype)
        self.copy_into(target, source)
        return target

    def copy_into(self, target: Tensor, source: Tensor) -> None:
        if type(target) is Tensor and target.dtype == source.dtype:
            if type(source) is Tensor and source.layout == torch.strided:
                target.copy_(source)
                return
            if source.is_sparse:
                target.zero_().add_(source)
                return
        if source.layout != torch.strided:
            source = source.to_dense()
        if torch_internals.is_dtensor(target):
            source = distributed.shard_like(target, source)
        elif torch_internals.is_dtensor(source):
            source = source.full_tensor()  # type: ignore[attr-defined]
        self.get_local_view(target).copy_(self.get_local_view(source))

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        if dtype == "float64" and array.is_mps:
            array = array.cpu()
        return array.to(getattr(torch, dtype))

    def read(self, array: Tensor, dtype: str, device: str) -> Tensor:
        is_ready = array.dtype == getattr(torch, dtype) and array.is_cpu == (device == "cpu")
        if is_ready and not torch.is_grad_enabled():
            return array
        if device == "cpu" or device.startswith("mps"):  # float64 values cross between these two
            array = array.cpu() if dtype == "float64" else array.to(getattr(torch, dtype)).to(device)
        return array.to(getattr(torch, dtype), copy=torch.is_grad_enabled())  # autograd may save it

    def write(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source if target.layout == source.layout else source.to_sparse(layout=target.layout))

    def fill(self, targets: Sequence[Tensor], value: Tensor) -> None:
        torch_internals.copy_tensors(targets, [value] * len(targets))

    def scatter(self, targets: Sequence[Tensor], concatenated: Tensor) -> None:
        sources = torch_internals.unflatten_tensors(concatenated.to(targets[0].dtype), targets)
        torch_internals.copy_tensors(targets, sources)

    def repeat(self, values: NDArray[Any], counts: Sequence[int], device: Any) -> Tensor:
        repeats = torch.as_tensor(counts, device=device)
        return torch.repeat_interleave(
            torch.as_tensor(values, device=device), repeats, output_size=sum(counts)
        )

    def multiply_stacks(self, left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.bmm(left, right, out=out)

    def evaluate_quadratic(self, matrices: Tensor, a: float, b: float, c: float) -> Tensor:
        result = torch.baddbmm(matrices, matrices, matrices, beta=b, alpha=c)
        result.diagonal(0, 1, 2).add_(a)
        return result

    def get_iteration_dtype(self, array: Tensor) -> str:
        # Tensor cores run float16 as fast as bfloat16, with an eighth of its rounding error. Most CPUs
        # emulate both.
        if array.dtype == torch.float64:
            return "float64"
        return "float16" if array.is_cuda else "float32"

    def create_communicator(self, weights: Sequence[Tensor], has_global_sums: bool) -> Communicator | None:
        if distributed.get_world_size() == 1:
            return None
        return distributed.TorchCommunicator(weights if has_global_sums else None, self._norm_group)

    def is_capturing(self) -> bool:
        return _HAS_CUDA and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def get_interception(self) -> Interception:
        if not torch_internals.has_dispatch_mode():
            return Interception.NONE
        return Interception.TRACED if torch_internals.is_tracing() else Interception.OBSERVED

    @contextmanager
    def use_execution_context(self, is_differentiable: bool = False) -> Iterator[None]:
        thread_count = torch.get_num_threads()
        try:
            if thread_pool.is_forked:  # torch's own operations would wait for the parent's threads
                torch.set_num_threads(1)
            # State that is created in inference mode could not be updated outside it.
            with torch_internals.use_default_dispatch_state(), torch.set_grad_enabled(is_differentiable):
                yield
        finally:
            if thread_pool.is_forked:
                torch.set_num_threads(thread_count)


def _create_empty_like(weight: Tensor, dtype: str) -> Tensor:
    if weight.layout != torch.strided:
        weight = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
    if not weight.is_complex():
        return torch.empty_like(weight, dtype=getattr(torch, dtype))
    if dtype in _COMPLEX_DTYPES:
        return torch.empty_like(weight, dtype=_COMPLEX_DTYPES[dtype])
    return torch.empty_like(torch.view_as_real(weight.resolve_conj()), dtype=getattr(torch, dtype))
