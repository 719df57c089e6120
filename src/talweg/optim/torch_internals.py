"""Wrappers for every private PyTorch name that talweg uses."""

import ctypes
import functools
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
import torch._compile
import torch._utils
from torch.optim import optimizer as optimizer_module

increment_version: Callable[[Sequence[torch.Tensor]], None] = torch._C._increment_version
"""`torch.autograd.graph.increment_version` without its Python wrapper."""

disable_compile: Callable[[Any], Any] = torch._compile._disable_dynamo
"""`torch.compiler.disable`, with the slow import of the compiler deferred until the first call."""

get_local_shard: Callable[[Any], torch.Tensor] = attrgetter("_local_tensor")
"""Return a DTensor's local shard, without the autograd node that `to_local` creates."""

get_version_unchecked: Callable[[torch.Tensor], int] = attrgetter("_version")
get_sharding: Callable[[Any], Any] = attrgetter("device_mesh", "placements")
get_dtensor_spec: Callable[[Any], Any] = attrgetter("_spec")

flatten_tensors: Callable[[Sequence[torch.Tensor]], torch.Tensor] = torch._utils._flatten_dense_tensors
unflatten_tensors: Callable[..., Sequence[torch.Tensor]] = torch._utils._unflatten_dense_tensors
copy_tensors: Callable[..., Any] = torch._foreach_copy_


def get_foreach_function(name: str) -> Callable[..., Any] | None:
    return getattr(torch, f"_foreach_{name}", None)


def get_version(tensor: torch.Tensor) -> int | None:
    """Return the number of in-place writes to `tensor`, or None if they are not counted reliably."""
    return tensor._version if type(tensor) is torch.Tensor and not tensor.is_inference() else None


def get_sparse_entries(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the indices and values of a COO tensor, which need not be coalesced."""
    return sparse._indices(), sparse._values()


@contextmanager
def use_default_dispatch_state() -> Iterator[None]:
    """Leave inference mode and autocast for the duration of the block. This enables gradients."""
    with torch._C._InferenceMode(False), torch._C._DisableAutocast():
        yield


def is_flattened_shard(parameter: torch.Tensor) -> bool:
    """Return whether FSDP1 or DeepSpeed's ZeRO stage 3 keeps `parameter` as a flat shard between passes."""
    return any(hasattr(parameter, name) for name in ("_is_flat_param", "_fsdp_flattened", "ds_id"))


def has_dispatch_mode() -> bool:
    """Return whether a dispatch mode or a tracer is watching torch's operations."""
    if _count_dispatch_modes() or _is_jit_tracing():
        return True
    return _count_function_modes() > 0 and _has_dispatch_key(_PRE_DISPATCH)  # the first test is much faster


_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_count_function_modes = torch._C._len_torch_function_stack
_is_jit_tracing = torch._C._is_tracing
_has_dispatch_key = torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def is_tracing() -> bool:
    """Return whether operations are being recorded into a graph, or run on fake tensors."""
    keys = torch._C._TorchDispatchModeKey
    has_tracing_mode = any(
        torch._C._get_dispatch_mode(key) for key in (keys.PROXY, keys.FAKE, keys.FUNCTIONAL)
    )
    return bool(has_tracing_mode or _is_jit_tracing() or _has_dispatch_key(_PRE_DISPATCH))


def shift_shard_dim(placement: Any, offset: int) -> Any:
    """Return a `Shard` or `_StridedShard` placement for a tensor with `offset` more leading dimensions."""
    options = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
    return type(placement)(placement.dim + offset, **options)


def wait_for_collective(tensor: torch.Tensor) -> torch.Tensor:
    """Return a plain tensor for the result of a functional collective, which may still be in flight."""
    return tensor.wait() if hasattr(tensor, "wait") else tensor


def create_tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a C++ predicate that tests whether its arguments have the same metadata as `tensors`.

    It compares type, dtype, device, shape, strides, sparsity and lazy conjugation. It also returns False if
    the same tensor is passed twice.
    """
    guards = torch._C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    return guards.check


def lacks_dense_storage(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` cannot be read through its pointer: sparse, a wrapper, or under `vmap`."""
    overrides_dispatch = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return (
        overrides_dispatch
        or not torch._C._has_storage(tensor)
        or tensor._is_zerotensor()
        or torch._is_functional_tensor(tensor)
    )


def is_dtensor(tensor: torch.Tensor) -> bool:
    # Importing this module is slow, and no DTensor can exist before it has been imported.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def iter_saved_tensors(node: Any) -> Iterator[Any]:
    """Yield the `SavedTensor` objects that the autograd `node` holds for backward."""
    for name in _get_saved_attribute_names(node.__class__):
        attribute = getattr(node, name)
        for saved_tensor in attribute if isinstance(attribute, tuple) else (attribute,):
            if saved_tensor is not None:
                yield saved_tensor


def is_saved_tensor(value: Any) -> bool:
    return type(value) is torch._C._autograd.SavedTensor


def get_saved_tensor_contents(saved_tensor: Any) -> tuple[Any, Any]:
    """Return the tensor and None, or a pack hook's result and the unpack hook. No hook is called."""
    return saved_tensor.data, saved_tensor.unpack_hook


def get_accumulated_leaf(node: Any) -> torch.Tensor | None:
    """Return the tensor whose gradient `node` accumulates, or None for any other kind of node."""
    return node.variable if type(node) is torch._C._functions.AccumulateGrad else None


def get_custom_function_class(node: Any) -> type | None:
    """Return the `torch.autograd.Function` subclass that created `node`, or None for a built-in node."""
    return getattr(node, "_forward_cls", None)


def get_graph_task_id() -> int:
    """Return the id of the running backward pass. A nested pass has its own id."""
    return torch._C._current_graph_task_id()


def get_global_module_hooks() -> tuple[Any, ...]:
    """Return the hooks that run around the `forward` of every module."""
    return torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks


def get_global_hook_namespaces() -> list[dict[str, Any]]:
    """Return the namespaces that hold the dicts of hooks for all modules and for all optimizers."""
    return [vars(torch.nn.modules.module), vars(optimizer_module)]


def get_tensor_hook_dicts(tensor: torch.Tensor) -> tuple[Any, Any]:
    """Return the hooks that run before and after the gradient of `tensor` is accumulated, or None."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def get_saved_checkpoint_inputs(tensor: torch.Tensor) -> list[Any]:
    """Return the `SavedTensor` arguments of a checkpoint, if `tensor` is where torch 2.11 keeps them."""
    node = tensor.grad_fn
    return list(iter_saved_tensors(node)) if type(node).__name__ == "_NoopSaveInputsBackward" else []


def is_script_object(value: Any) -> bool:
    """Return whether `value` is a TorchScript object, which holds its tensors in C++."""
    return issubclass(type(value), torch._C.ScriptObject | torch._C.ScriptMethod | torch._C.ScriptFunction)


@functools.lru_cache(maxsize=1024)
def _get_saved_attribute_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def mark_step_called(optimizer: torch.optim.Optimizer) -> None:
    """Set the flag that stops an lr scheduler from warning that it was stepped before `optimizer`."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def get_gomp_parallel_address() -> int:
    """Return the address of `GOMP_parallel` in the OpenMP runtime that torch links to, or 0."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if function is None:
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def is_profiling() -> bool:
    return torch._C._autograd._profiler_enabled()


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or optimizer_module._global_optimizer_pre_hooks
        or optimizer_module._global_optimizer_post_hooks
    )


def get_preserve_state_dtype() -> bool | None:
    """Return the argument of the enclosing `preserve_state_dtype_on_load` block, or None outside one."""
    setting = getattr(optimizer_module, "_preserve_state_dtype_on_load", None)  # absent in torch 2.11
    return None if setting is None else setting.get()


def find_caller_locals(function_name: str) -> Mapping[str, Any] | None:
    """Return the local variables of the nearest caller with this name, or None if there is none.

    Some libraries call an optimizer for a special purpose and pass nothing that identifies it.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != function_name:
        frame = frame.f_back
    return None if frame is None else frame.f_locals


def is_allocation_step() -> bool:
    """Return whether the running step is the one that `get_state_dict` takes to create the state."""
    is_imported = "torch.distributed.checkpoint.state_dict" in sys.modules
    return is_imported and find_caller_locals("_init_optim_state") is not None


def get_distributed_checkpoint_options() -> Any:
    """Return the `StateDictOptions` of the calling `get_state_dict`, or None if it is not the caller."""
    return (find_caller_locals("_get_optim_state_dict") or {}).get("info")


def get_constructing_zero_optimizer() -> Any:
    """Return the `ZeroRedundancyOptimizer` that is constructing its local optimizer, or None."""
    if "torch.distributed.optim" not in sys.modules:
        return None
    return (find_caller_locals("_init_local_optimizer") or {}).get("self")


def broadcast_zero_shards(zero: Any) -> None:
    """Send the parameters that each rank of a `ZeroRedundancyOptimizer` owns to all other ranks."""
    zero._sync_params()


def find_fsdp_modules(parameter_ids: Container[int]) -> list[Any]:
    """Return the FSDP2 modules that manage a sharded parameter whose id is in `parameter_ids`."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return []
    modules = []
    for module in list(sys.modules["torch.distributed._composable_state"]._module_state_mapping):
        if not isinstance(module, fsdp.FSDPModule):
            continue
        state = module._get_fsdp_state()
        # torch 2.11 has one group per module.
        groups = (
            state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        )
        parameters = [entry.sharded_param for group in filter(None, groups) for entry in group.fsdp_params]
        if any(id(parameter) in parameter_ids for parameter in parameters):
            modules.append(module)
    return modules


def map_local_shards(function: Callable[..., torch.Tensor], *tensors: Any) -> torch.Tensor:
    """Apply an element-wise `function` to plain tensors, or to the shards of equally sharded DTensors."""
    first = tensors[0]
    if not is_dtensor(first):
        return function(*tensors)
    result = function(*map(get_local_shard, tensors))
    dtensor: torch.Tensor = type(first).from_local(
        result, first.device_mesh, first.placements, shape=first.shape, stride=first.stride()
    )
    return dtensor


def is_initialized_module(module: torch.nn.Module) -> bool:
    return "_modules" in vars(module)


def get_own_buffers(module: torch.nn.Module) -> tuple[dict[str, Any], Container[str]]:
    """Return the dict that holds the buffers of `module` itself, and the keys of the non-persistent ones."""
    return module._buffers, module._non_persistent_buffers_set


def get_load_hooks(optimizer: torch.optim.Optimizer) -> tuple[Iterable[Any], Iterable[Any]]:
    """Return the pre-hooks and the post-hooks of `load_state_dict`."""
    return (
        optimizer._optimizer_load_state_dict_pre_hooks.values(),
        optimizer._optimizer_load_state_dict_post_hooks.values(),
    )
