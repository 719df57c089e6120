"""Finding the tensors that gradient hooks can read.

Autograd does not expose the hooks of a graph. Every hook is stored in an `OrderedDict` under the id of its
`RemovableHandle`, so this module searches the garbage collector's objects for such dicts. The search runs
again only after a hook has been registered.
"""

import gc
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from talweg.optim import torch_internals
from talweg.optim.reachability import find_reachable_tensors

type _HookDict = OrderedDict[int, Any]


class GradientHookFinder:
    """Finds the hooks on tensors and autograd nodes, which include each call's module backward hooks."""

    def __init__(self) -> None:
        self._hook_dicts: list[weakref.ref[_HookDict]] = []
        self._next_handle_id = 0  # the hooks with lower ids are in `_hook_dicts`

    def find_readable_tensors(self, parameters: Sequence[Tensor]) -> list[Tensor] | None:
        """Return the tensors that any gradient hook may read, or None if a hook may read any tensor.

        A hook on one of `parameters` runs before that parameter's update, so that read is left out.
        """
        if self._next_handle_id != RemovableHandle.next_id:
            self._next_handle_id = RemovableHandle.next_id
            self._hook_dicts = list(map(weakref.ref, _find_hook_dicts()))
        hook_dicts = [hooks for reference in self._hook_dicts if (hooks := reference())]
        if not hook_dicts:
            return []
        owners = {
            id(hooks): parameter
            for parameter in parameters
            for hooks in torch_internals.get_tensor_hook_dicts(parameter)
        }
        readable_tensors = []
        for hooks in hook_dicts:
            tensors = find_reachable_tensors(hooks.values())
            if tensors is None:
                return None
            readable_tensors += [tensor for tensor in tensors if tensor is not owners.get(id(hooks))]
        return readable_tensors

    @contextmanager
    def ignore_new_hooks(self) -> Iterator[None]:
        """Do not search again because of the hooks that the block registers."""
        is_current = self._next_handle_id == RemovableHandle.next_id
        yield
        if is_current:
            self._next_handle_id = RemovableHandle.next_id


def _find_hook_dicts() -> list[_HookDict]:
    """Return the dicts of hooks, except those of modules and optimizers, which autograd does not call."""
    objects = gc.get_objects()
    owner_types = {cls for cls in set(map(type, objects)) if issubclass(cls, nn.Module | Optimizer)}
    namespaces = [vars(value) for value in objects if type(value) in owner_types]
    namespaces += torch_internals.get_global_hook_namespaces()
    excluded_ids = {id(value) for namespace in namespaces for value in namespace.values()}
    return [
        value
        for value in objects
        if type(value) is OrderedDict and id(value) not in excluded_ids and _is_hook_dict(value)
    ]


def _is_hook_dict(mapping: OrderedDict[Any, Any]) -> bool:
    return bool(mapping) and all(type(key) is int and callable(value) for key, value in list(mapping.items()))
