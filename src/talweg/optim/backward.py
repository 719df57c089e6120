"""`backward_step`: update each parameter during the backward pass, as soon as that cannot change the result.

A parameter is updated once its gradient is complete and every autograd node that may read it has run. If
a gradient hook may read it, it is updated after the pass.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from talweg.engine.engine import Engine
from talweg.engine.param_groups import Group
from talweg.engine.state import States
from talweg.optim import torch_internals
from talweg.optim.distributed import get_world_size
from talweg.optim.gradient_hooks import GradientHookFinder
from talweg.optim.reachability import find_reachable_tensors

_HOOK_FINDER = GradientHookFinder()


def check_supported(engine: Engine, groups: Sequence[Group]) -> None:
    """Raise RuntimeError if an update needs gradients other than the parameter's own local one."""
    engine.sync_param_groups(groups)
    if engine.has_global_reductions:
        raise RuntimeError(
            "backward_step cannot clip or skip, or run a rule with a global sum: those need every gradient "
            "before the first update; use step()"
        )
    if get_world_size() > 1:
        raise RuntimeError(
            "backward_step cannot run in a job of several processes: a gradient is not final until it "
            "has been reduced across them; use step()"
        )


def run_backward_step(loss: Tensor, engine: Engine, groups: Sequence[Group], states: States) -> None:
    """Run backward and update each parameter once: during the pass if that is safe, otherwise after it."""
    parameters = engine.sync_param_groups(groups)
    readers, accumulated_indices = _analyze_graph(loss, parameters)

    def update_parameter(index: int) -> None:
        engine.step(states, {index: parameters[index].grad}, parameter_index=index)
        parameters[index].grad = None

    tracker = _DependencyTracker(parameters, update_parameter)
    with ExitStack() as hooks:
        for index in accumulated_indices:
            # Allocating state during backward would fragment the heap and raise peak memory.
            engine.allocate_states(states, index)
        with _HOOK_FINDER.ignore_new_hooks():
            tracker.register_hooks(hooks, loss, readers, accumulated_indices)
        loss.backward()
    remaining_indices = [index for index in range(len(parameters)) if index not in tracker.updated_indices]
    for index in remaining_indices:
        engine.step(states, {index: parameters[index].grad}, parameter_index=index)
    for index in remaining_indices:
        parameters[index].grad = None


class _DependencyTracker:
    """Counts the events that each parameter still waits for, and updates it after the last one."""

    def __init__(self, parameters: Sequence[Tensor], update_parameter: Callable[[int], None]) -> None:
        self._parameters = parameters
        self._update_parameter = update_parameter
        self._pending_counts: Counter[int] = Counter()
        self._graph_task_id: int | None = None
        self.updated_indices: set[int] = set()

    def register_hooks(
        self, hooks: ExitStack, loss: Tensor, readers: dict[Any, set[int]], accumulated_indices: set[int]
    ) -> None:
        """Register the autograd hooks. Closing `hooks` removes them."""
        if loss.grad_fn is None:
            return
        hooks.enter_context(loss.grad_fn.register_prehook(self._record_graph_task))
        for node, indices in readers.items():
            self._pending_counts.update(indices)
            hooks.enter_context(node.register_hook(partial(self._finish_reader, indices)))
        self._pending_counts.update(accumulated_indices)
        for index in self._pending_counts:
            hook = partial(self._finish_accumulation, index)
            hooks.enter_context(self._parameters[index].register_post_accumulate_grad_hook(hook))

    def _record_graph_task(self, gradients: Any) -> None:
        if self._graph_task_id is None:
            self._graph_task_id = torch_internals.get_graph_task_id()

    def _finish_reader(self, indices: set[int], input_gradients: Sequence[Any], _: Any) -> None:
        # A custom function may return a view of a weight as a gradient, which later nodes then read.
        returned_storage_ids = set(map(_get_storage_id, filter(torch.is_tensor, input_gradients)))
        for index in indices:
            if _get_storage_id(self._parameters[index]) not in returned_storage_ids:
                self._finish_event(index)

    def _finish_accumulation(self, index: int, parameter: Tensor) -> None:
        if index in self.updated_indices:
            raise RuntimeError(
                "backward_step met a second gradient for a parameter that it had updated: a hook runs a "
                "backward pass of its own; use loss.backward() and step()"
            )
        self._finish_event(index)

    def _finish_event(self, index: int) -> None:
        # A nested backward pass, as in reentrant checkpointing, is part of the node that runs it.
        if torch_internals.get_graph_task_id() != self._graph_task_id:
            return
        self._pending_counts[index] -= 1
        if self._pending_counts[index] == 0:
            self.updated_indices.add(index)
            self._update_parameter(index)


def _analyze_graph(loss: Tensor, parameters: Sequence[Tensor]) -> tuple[dict[Any, set[int]], set[int]]:
    """Return the parameter indices that each node may read, and those that the graph accumulates into.

    Parameters that must wait for the end of the pass are in neither result.
    """
    storage_ids = list(map(_get_storage_id, parameters))
    hook_tensors = _HOOK_FINDER.find_readable_tensors(parameters)
    if hook_tensors is None or _may_run_nested_backward(hook_tensors):
        return {}, set()
    # Parameters that share memory are updated after the pass, in the order that `step` uses. So are those
    # whose memory a hook may read.
    storage_counts = Counter([*storage_ids, *map(_get_storage_id, hook_tensors)])
    indices_by_storage = {
        storage_id: index
        for index, storage_id in enumerate(storage_ids)
        if storage_counts[storage_id] == 1 and parameters[index].requires_grad and parameters[index].is_leaf
    }
    readers: dict[Any, set[int]] = defaultdict(set)
    accumulated_indices = set()
    cache: dict[int, list[Tensor] | None] = {}
    for node in _iter_graph_nodes(loss):
        leaf = torch_internals.get_accumulated_leaf(node)
        if leaf is not None:
            index = indices_by_storage.get(_get_storage_id(leaf))
            if index is not None and parameters[index] is leaf:
                accumulated_indices.add(index)
            continue
        tensors = _find_readable_tensors(node, cache)
        if tensors is None:
            return {}, set()
        for storage_id in indices_by_storage.keys() & map(_get_storage_id, tensors):
            readers[node].add(indices_by_storage[storage_id])
    return readers, accumulated_indices


def _find_readable_tensors(node: Any, cache: dict[int, list[Tensor] | None]) -> list[Tensor] | None:
    """Return the tensors that `node` may read when it runs, or None if it may read any tensor.

    Args:
        cache: the result for each unpack hook. All nodes of a checkpointed segment share one hook.
    """
    results = []
    for saved_tensor in torch_internals.iter_saved_tensors(node):
        data, unpack_hook = torch_internals.get_saved_tensor_contents(saved_tensor)
        results.append(find_reachable_tensors([data]))
        if unpack_hook is not None:
            if id(unpack_hook) not in cache:
                cache[id(unpack_hook)] = find_reachable_tensors(
                    [unpack_hook, torch_internals.get_global_module_hooks()]
                )
            results.append(cache[id(unpack_hook)])
    function_class = torch_internals.get_custom_function_class(node)
    if function_class is not None:
        captured_tensors = find_reachable_tensors(
            [vars(node), function_class, torch_internals.get_global_module_hooks()]
        )
        if captured_tensors is None or _may_run_nested_backward(captured_tensors):
            return None
        results.append(captured_tensors)
    if any(result is None for result in results):
        return None
    return [tensor for result in results for tensor in result or ()]


def _may_run_nested_backward(captured_tensors: Sequence[Tensor]) -> bool:
    """Return whether code holds an activation, through which a backward pass could reach any parameter."""
    return any(tensor.grad_fn is not None for tensor in captured_tensors)


def _get_storage_id(tensor: Tensor) -> int:
    if torch_internals.is_dtensor(tensor):
        tensor = torch_internals.get_local_shard(tensor)
    has_storage = tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor)
    return id(tensor.untyped_storage() if has_storage else tensor)


def _iter_graph_nodes(loss: Tensor) -> Iterator[Any]:
    visited: set[Any] = {None}
    stack: list[Any] = [loss.grad_fn]
    while stack:
        node = stack.pop()
        if node not in visited:
            visited.add(node)
            yield node
            stack += [child for child, _ in node.next_functions]
