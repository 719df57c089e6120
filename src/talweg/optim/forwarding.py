"""Importable counterparts of torch.optim's submodules, such as `talweg.optim.adamw`."""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

_TORCH_PREFIX = "torch.optim."


def forward_submodules(namespace: Mapping[str, Any]) -> dict[str, ModuleType]:
    """Register each public submodule of torch.optim in the package whose globals are `namespace`.

    A submodule that defines a class which the package replaces is copied, with that class replaced. A name
    that the package already uses for a module of its own is left unchanged.

    Returns:
        The registered modules by name.
    """
    submodules = {}
    for torch_name, module in list(sys.modules.items()):
        name = torch_name.removeprefix(_TORCH_PREFIX)
        if name == torch_name or name.startswith("_"):
            continue
        qualified_name = f"{namespace['__name__']}.{name}"
        replacements = {
            key: namespace[key]
            for key, value in vars(module).items()
            if isinstance(value, type) and namespace.get(key, value) is not value
        }
        if replacements:
            attributes = {key: value for key, value in vars(module).items() if not key.startswith("__")}
            exported_names = module.__all__
            module = ModuleType(qualified_name, f"`{torch_name}` with talweg's optimizer classes.")
            vars(module).update(attributes | replacements, __all__=exported_names)
        submodules[name] = sys.modules.setdefault(qualified_name, module)
    return submodules
