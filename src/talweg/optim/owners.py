"""Objects besides the optimizer that hold its parameters: FSDP2 modules, ZeRO and normalization layers."""

import gc
import weakref
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn

from talweg.engine.param_groups import Group
from talweg.optim import torch_internals


class ParameterOwners:
    """Keeps the other holders of the parameters consistent when their values are swapped.

    Args:
        zero: the `ZeroRedundancyOptimizer` that wraps the optimizer, if any.
    """

    def __init__(self, zero: Any = None) -> None:
        self._zero_reference = None if zero is None else weakref.ref(zero)
        self._checked_parameter_ids: set[int] = set()
        self.has_zero = zero is not None

    def _get_zero(self) -> Any:
        return None if self._zero_reference is None else self._zero_reference()

    def get_zero_groups(self) -> list[Group]:
        """Return the groups of the enclosing `ZeroRedundancyOptimizer`, or an empty list."""
        zero = self._get_zero()
        return [] if zero is None else zero.param_groups

    def synchronize(self, groups: Sequence[Group]) -> None:
        """Make the next forward pass use the parameters' current values. Under ZeRO this is a collective."""
        torch.clear_autocast_cache()
        # After a forward pass without backward, FSDP2 keeps the gathered weights and would reuse them.
        for module in torch_internals.find_fsdp_modules(_get_parameter_ids(groups)):
            module.reshard()
        zero = self._get_zero()
        if zero is not None:
            torch_internals.broadcast_zero_shards(zero)

    def check_no_running_statistics(self, groups: Sequence[Group]) -> None:
        """Raise RuntimeError if the parameters belong to a model that has running statistics.

        A parameter has no reference to its module, so this searches the garbage collector's objects, once for
        each set of parameters.
        """
        parameter_ids = _get_parameter_ids(self.get_zero_groups() or groups)
        if parameter_ids == self._checked_parameter_ids:
            return
        for module in gc.get_objects():
            if not issubclass(type(module), nn.Module) or not torch_internals.is_initialized_module(module):
                continue
            layer = _find_layer_with_running_statistics(module, parameter_ids)
            if layer is not None:
                raise RuntimeError(
                    "the EMA of the weights does not match the running statistics of "
                    f"{type(layer).__name__}, which were not averaged; pass the module to the optimizer in "
                    "place of its parameters, or pass module=model"
                )
        self._checked_parameter_ids = parameter_ids


def _get_parameter_ids(groups: Sequence[Group]) -> set[int]:
    return set(map(id, chain.from_iterable(group["params"] for group in groups)))


def _find_layer_with_running_statistics(module: nn.Module, parameter_ids: set[int]) -> nn.Module | None:
    """Return `module` or a child without parameters, if it has running statistics and is being trained."""
    children = [child for child in module.children() if _has_running_statistics(child)]
    layers = [child for child in children if next(child.parameters(), None) is None]
    if _has_running_statistics(module):
        layers.append(module)
    if layers and not parameter_ids.isdisjoint(map(id, module.parameters())):
        return layers[0]
    return None


def _has_running_statistics(module: nn.Module) -> bool:
    buffers, _ = torch_internals.get_own_buffers(module)
    return buffers.get("running_mean") is not None
