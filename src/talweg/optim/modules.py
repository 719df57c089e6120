"""What an optimizer derives from the `nn.Module` that owns its parameters: groups and names."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from talweg.engine.param_groups import Group


def resolve_module(params: Any, module: Any) -> nn.Module | None:
    """Return the module among a constructor's `params` and `module` arguments, or None.

    Raises:
        TypeError: if `module` is not a module, or if `params` is a different module.
    """
    if module is not None and not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    # torch.optim iterates over a ParameterList, which says nothing about the model around it.
    if not isinstance(params, nn.Module) or isinstance(params, nn.ParameterList):
        return module
    if module is not None and module is not params:
        raise TypeError("params and module are two different modules; pass params.parameters() as params")
    return params


def split_groups(params: Iterable[Any], module_groups: Sequence[Group]) -> list[Group]:
    """Return the groups in `params`, each split by which of `module_groups` contains its parameters.

    A resulting group has the options of both of its sources. Those from `params` take precedence.
    """
    groups = list(params)
    if groups and not isinstance(groups[0], dict):
        groups = [{"params": groups}]
    module_group_indices = {
        id(_strip_name(entry)): index
        for index, group in enumerate(module_groups)
        for entry in group["params"]
    }
    result = []
    for group in groups:
        entries = [group["params"]] if torch.is_tensor(group["params"]) else list(group["params"])
        if "param_names" in group:
            entries = list(zip(group["param_names"], map(_strip_name, entries)))
        partitions: dict[int | None, list[Any]] = {} if entries else {None: []}
        for entry in entries:
            partitions.setdefault(module_group_indices.get(id(_strip_name(entry))), []).append(entry)
        for index, partition in partitions.items():
            module_options = {} if index is None else module_groups[index]
            result.append(module_options | group | {"params": partition})
    return result


def _strip_name(entry: Any) -> Any:
    return entry[1] if isinstance(entry, tuple) else entry


def get_parameter_names(groups: Sequence[Group], module: nn.Module | None) -> list[str | int]:
    """Return each parameter's name in its group or in `module`, or its index if it has neither."""
    module_names = {} if module is None else {id(value): name for name, value in module.named_parameters()}
    names: list[str | int] = []
    for group in groups:
        group_names = group.get("param_names") or ()
        for index, parameter in enumerate(group["params"]):
            if index < len(group_names):
                names.append(group_names[index])
            else:
                names.append(module_names.get(id(parameter), len(names)))
    return names


def get_parameter_labels(groups: Sequence[Group], module: nn.Module | None = None) -> list[str]:
    """Return the label of each parameter for messages, such as "parameter 'bias'" or "parameter 3"."""
    return [f"parameter {name!r}" for name in get_parameter_names(groups, module)]


def is_replicated(module: nn.Module | None) -> bool:
    """Return whether `module` is a `DistributedDataParallel`, possibly inside `torch.compile`."""
    return isinstance(getattr(module, "_orig_mod", module), nn.parallel.DistributedDataParallel)
