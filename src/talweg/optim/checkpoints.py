"""Conversion between an optimizer's live state and its state dict, and validation of loaded state dicts."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from talweg.compiler.buffer import REMAINDER, STEP
from talweg.compiler.storage import CODES, SCALES
from talweg.engine.engine import Engine
from talweg.engine.param_groups import Group, RuleBinding
from talweg.engine.state import State
from talweg.graph.hyperparameters import COMMON_OPTIONS
from talweg.optim.evaluation import TRAIN_MODE_KEY
from talweg.optim.modules import get_parameter_labels

SKIPPED_STEPS_KEY = "skipped_steps"
"""Stored in the first parameter group, because distributed checkpoints reject non-parameter state keys."""

OPTIMIZER_WIDE_KEYS = ("norm_group", "module")
"""Constructor keywords that are not serializable. ZeRO copies them into the groups."""

_CONSTRUCTOR_ONLY_KEYS = {*COMMON_OPTIONS, *OPTIMIZER_WIDE_KEYS, SKIPPED_STEPS_KEY} - {"differentiable"}
"""Group keys that keep the constructor's values when a state dict is loaded."""

_RULE_SPECIFIC_KEYS = {
    "exp_avg",
    "exp_avg_sq",
    "exp_inf",
    "mu_product",
    "momentum_buffer",
    "square_avg",
    "acc_delta",
}
"""State keys that identify which torch.optim class saved a state dict."""


def finalize_state_dict(state_dict: dict[str, Any], engine: Engine, use_live_keys: bool) -> None:
    """Convert the result of `Optimizer.state_dict` in place to values that every checkpoint format stores.

    Args:
        use_live_keys: keep the keys of `Optimizer.state`, as a flattened distributed checkpoint requires.
    """
    states = state_dict["state"]
    _move_step_counts_to_cpu(states)
    for group in state_dict["param_groups"]:
        for key in OPTIMIZER_WIDE_KEYS:
            group.pop(key, None)
        group.update({key: to_builtin_value(value) for key, value in group.items() if key != "params"})
        if isinstance(group.get("state_dtype"), torch.dtype):  # torch cannot gather a dtype across ranks
            group["state_dtype"] = str(group["state_dtype"]).removeprefix("torch.")
        if group.get("state_dtype") == "8bit" or group.get("master_weights"):
            for index in group["params"]:
                if index in states:
                    states[index] = _to_portable_state(states[index], engine, use_live_keys)


def to_builtin_value(value: Any) -> Any:
    """Return a hyperparameter as a value that `torch.load(weights_only=True)` accepts.

    NumPy scalars become Python numbers. Sequences other than lists, such as OmegaConf's, become tuples.
    """
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is list:
        return list(map(to_builtin_value, value))
    if isinstance(value, np.ndarray):
        return to_builtin_value(tuple(value) if value.ndim else value.item())
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        is_named_tuple = hasattr(value, "_fields")
        return value if is_named_tuple else tuple(map(to_builtin_value, value))
    return value


def _move_step_counts_to_cpu(states: dict[Any, Any]) -> None:
    """Move each "step" to the CPU, since torch.optim would synchronize to read it from an accelerator."""
    indices_by_device: dict[torch.device, list[Any]] = {}
    for index, state in states.items():
        step = state.get(STEP) if isinstance(state, dict) else None
        if isinstance(step, torch.Tensor) and step.device.type not in ("cpu", "meta"):
            indices_by_device.setdefault(step.device, []).append(index)
    for indices in indices_by_device.values():
        step_counts = torch.stack(
            [states[index][STEP].reshape(()) for index in indices]
        ).cpu()  # one transfer
        for index, step_count in zip(indices, step_counts):
            states[index] = states[index] | {STEP: step_count.clone()}


def _to_portable_state(state: State, engine: Engine, use_live_keys: bool) -> State:
    """Return a copy of `state` that stays valid if its tensors are gathered, resharded or made contiguous.

    Quantization blocks follow the local memory order. Where that order can change, 8-bit state is saved as
    bfloat16, which represents every 8-bit value exactly. Otherwise the codes are saved under a separate key,
    so that torch.optim cannot read them as values.
    """
    state = dict(state)
    is_distributed = dist.is_available() and dist.is_initialized()
    for key in engine.get_8bit_keys(state):
        if is_distributed or not state[key].is_contiguous():
            state = engine.decode_8bit_state(state, key, "bfloat16")
        elif not use_live_keys:
            state[key + CODES] = state.pop(key)
    if is_distributed and REMAINDER in state:  # neither gloo nor NCCL supports int16
        state[REMAINDER] = state[REMAINDER].int()
    return state


def check_is_optimizer_state_dict(state_dict: Any) -> None:
    """Raise if `state_dict` does not have the structure of an optimizer's state dict."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"state_dict must be the dict from optimizer.state_dict(), got {type(state_dict).__name__}"
        )
    if not state_dict.keys() >= {"state", "param_groups"}:
        keys = ", ".join(map(repr, islice(state_dict, 4))) + (", ..." if len(state_dict) > 4 else "")
        raise ValueError(
            f"state_dict must have the keys 'state' and 'param_groups', got [{keys}]; "
            "pass the result of optimizer.state_dict(), not a model's state dict or a whole checkpoint"
        )


def map_states_to_parameters(state_dict: dict[str, Any], groups: list[Group]) -> dict[Any, Any]:
    """Return the saved states keyed by the parameters in `groups`, with their live state keys."""
    parameters: dict[Any, torch.Tensor] = {}
    for saved_group, group in zip(state_dict["param_groups"], groups):
        parameters.update(zip(saved_group["params"], group["params"]))
    states = {}
    for index, state in state_dict["state"].items():
        if index in parameters:
            states[parameters[index]] = _restore_live_keys(state)
        else:
            states[index] = state
    return states


def _restore_live_keys(saved_state: State) -> State:
    state = dict(saved_state)
    for saved_key in map(str, saved_state):
        key = saved_key.removesuffix(CODES)
        if key != saved_key and key + SCALES in state:
            # A round trip through torch.optim casts both tensors to floating point.
            state[key] = state.pop(saved_key).byte()
            state[key + SCALES] = state[key + SCALES].byte()
    return state


def validate_state_keys(states: Mapping[Any, Any], engine: Engine, groups: Sequence[Group]) -> None:
    """Raise ValueError if a state has codes without scales, or a key of a different torch.optim class."""
    saved_keys = {key for state in states.values() if isinstance(state, dict) for key in state}
    unexpected_keys = saved_keys & (_RULE_SPECIFIC_KEYS - set(engine.rule_state_keys))
    # `_restore_live_keys` has renamed the codes of complete pairs.
    unpaired_keys = saved_keys & {key + CODES for key in engine.rule_state_keys}
    if not unexpected_keys and not unpaired_keys:
        return
    parameters = chain.from_iterable(group["params"] for group in groups)
    for label, parameter in zip(get_parameter_labels(groups), parameters):
        if keys := unpaired_keys.intersection(states.get(parameter, ())):
            key = min(keys).removesuffix(CODES)
            raise ValueError(
                f"{label} has 8-bit state {key + CODES!r} without the {key + SCALES!r} that belong to it; "
                "load a state dict that has both keys"
            )
        if keys := unexpected_keys.intersection(states.get(parameter, ())):
            raise ValueError(f"{label} was saved by another kind of optimizer: it has {min(keys)!r}")


def merge_groups(
    binding: RuleBinding, invariant_options: Iterable[str], groups: list[Group], saved_groups: list[Group]
) -> list[Group]:
    """Return new groups with the saved hyperparameters, and the parameters and common options of `groups`.

    Args:
        invariant_options: options that determine the meaning of the state, and so must be equal in both.

    Raises:
        ValueError: if the groups differ in number, size or an invariant option.
    """
    if len(groups) != len(saved_groups):
        raise ValueError(
            "loaded state dict has a different number of parameter groups: "
            f"{len(saved_groups)}, where the optimizer has {len(groups)}"
        )
    merged_groups = []
    first_parameter_index = 0
    for index, (group, saved_group) in enumerate(zip(groups, saved_groups)):
        parameter_count = len(group["params"])
        if parameter_count != len(saved_group["params"]):
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of optimizer's "
                f"group: group {index} has {len(saved_group['params'])} parameters, not {parameter_count}"
            )
        mismatch = _describe_mismatch(binding, invariant_options, group, saved_group)
        if mismatch:
            label = (
                get_parameter_labels(groups)[first_parameter_index] if parameter_count else f"group {index}"
            )
            raise ValueError(f"{label} was saved {mismatch}")
        loaded_keys = [key for key in saved_group if key not in _CONSTRUCTOR_ONLY_KEYS and key != "params"]
        merged_group = {key: value for key, value in group.items() if key != TRAIN_MODE_KEY}
        merged_groups.append(merged_group | copy.deepcopy({key: saved_group[key] for key in loaded_keys}))
        first_parameter_index += parameter_count
    return merged_groups


def _describe_mismatch(
    binding: RuleBinding, invariant_options: Iterable[str], group: Group, saved_group: Group
) -> str | None:
    hyperparameters = binding.rule.declared_hyperparameters
    current_values = binding.unpack_group(group)
    saved_values = binding.unpack_group(saved_group)
    for name, hyperparameter in hyperparameters.items():
        is_required = hyperparameter.range is not None and hyperparameter.default is not None
        if is_required and name in current_values and name not in saved_values:
            return f"by another kind of optimizer: its group has no {name}"
    for name in invariant_options:
        current_value = current_values.get(name, hyperparameters[name].default)
        saved_value = saved_values.get(name, hyperparameters[name].default)
        if current_value != saved_value:
            return f"with {name}={saved_value!r}, but this optimizer has {name}={current_value!r}"
    return None


def load_into_tensor_hyperparameters(groups: Sequence[Group], loaded_groups: Sequence[Group]) -> None:
    """Copy loaded values into the tensors of `groups`, and put those tensors in `loaded_groups`.

    The user's code or a CUDA graph may hold a reference to a tensor hyperparameter.
    """
    loaded_values: dict[int, Any] = {}

    def load_value(current: Any, loaded: Any) -> Any:
        if (
            isinstance(current, tuple)
            and isinstance(loaded, tuple | list)
            and any(map(torch.is_tensor, current))
        ):
            return tuple(map(load_value, current, loaded))
        if not torch.is_tensor(current) or current is loaded or current.numel() != 1 or not current.is_leaf:
            return loaded
        if not (isinstance(loaded, int | float) or (torch.is_tensor(loaded) and loaded.numel() == 1)):
            return loaded
        value = loaded.item() if torch.is_tensor(loaded) else loaded
        if loaded_values.setdefault(id(current), value) != value:
            # Several groups share this tensor, but their saved values differ.
            return torch.full_like(current, value)
        with torch.no_grad():
            return current.fill_(value)

    for group, loaded_group in zip(groups, loaded_groups):
        for key in group:
            if key in loaded_group:
                loaded_group[key] = load_value(group[key], loaded_group[key])


def copy_remaining_entries(loaded_state: Any, saved_state: Any) -> Any:
    """Return `loaded_state` with copies of the entries that it still shares with `saved_state`."""
    if not isinstance(loaded_state, Mapping):
        return copy.deepcopy(loaded_state)
    return {
        key: _copy_value(value) if value is saved_state.get(key) else value
        for key, value in loaded_state.items()
    }


def _copy_value(value: Any) -> Any:
    return value.detach().clone() if torch.is_tensor(value) else copy.deepcopy(value)
