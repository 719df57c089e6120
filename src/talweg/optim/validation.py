"""Validation of parameter groups, with error messages that match torch.optim's."""

from collections.abc import Mapping
from typing import Any

import torch

from talweg.engine.param_groups import RuleBinding, validate_one_element
from talweg.graph.hyperparameters import HyperparameterError

_LABELS = {
    "lr": "learning rate",
    "eps": "epsilon value",
    "beta1": "beta parameter at index 0",
    "beta2": "beta parameter at index 1",
    "etas": "eta values",
    "step_sizes": "step size values",
}


def check_group(binding: RuleBinding, group: Mapping[str, Any]) -> None:
    """Raise ValueError if a hyperparameter in `group` is outside its range."""
    values = binding.unpack_group(group)
    if "betas" in binding.tuple_options and "betas" in group:
        first_beta, second_beta = group["betas"][:2]
        if torch.is_tensor(first_beta) != torch.is_tensor(second_beta):
            raise ValueError(f"betas must be either both floats or both Tensors, got {group['betas']}")
    for name, value in values.items():
        if torch.is_tensor(value):
            values[name] = validate_one_element(name, value).item()
    try:
        valid_values = binding.rule.validate_options(values)
    except HyperparameterError as error:
        description = _describe_value(binding, values, error.name)
        raise HyperparameterError(f"Invalid {description} ({error})", error.name) from None
    binding.rule.validate_combination(binding.rule.get_static_options(valid_values))
    if "step_sizes" in binding.tuple_options and values["step_min"] > values["step_max"]:
        description = _describe_value(binding, values, "step_min")
        raise ValueError(f"Invalid {description} (the first must not be the larger)")


def _describe_value(binding: RuleBinding, values: Mapping[str, Any], name: str) -> str:
    for key, pair in binding.tuple_options.items():
        if name in pair and key in _LABELS:
            return f"{_LABELS[key]}: {values[pair[0]]}, {values[pair[1]]}"
    label = _LABELS.get(name, f"{name} value")
    return f"{label}: {values[name]}"
