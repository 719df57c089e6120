"""Loading of state under `torch.optim.preserve_state_dtype_on_load`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from talweg.engine.engine import Engine
from talweg.engine.param_groups import Group
from talweg.engine.state import State
from talweg.optim import torch_internals


def load_states(engine: Engine, groups: Sequence[Group], states: Mapping[Any, Any]) -> dict[Any, State]:
    """Return `engine.load_states(states)` with the dtypes that `preserve_state_dtype_on_load` requests.

    The request does not apply to a group that sets `state_dtype` or `master_weights`, or to state that the
    engine always stores in float32 or wider. To preserve a dtype that the next step would widen, this sets
    `state_dtype` in `groups`.
    """
    preserve_dtype = torch_internals.get_preserve_state_dtype()
    loaded_states = engine.load_states(states)
    if preserve_dtype is None:
        return loaded_states
    default_groups = [
        group for group in groups if not (group.get("state_dtype") or group.get("master_weights"))
    ]
    if preserve_dtype:
        for group in default_groups:
            _set_saved_state_dtype(group, engine.rule_state_keys, states, loaded_states)
        engine.sync_param_groups(groups)
        return engine.load_states(states)

    cast_states = {}
    for group in default_groups:
        for parameter in filter(loaded_states.__contains__, group["params"]):
            state = loaded_states[parameter]
            keys = [key for key in engine.rule_state_keys if _is_float_tensor(state.get(key))]
            if parameter.is_floating_point():
                cast_states[parameter] = state | {key: state[key].to(parameter.dtype) for key in keys}
    for parameter, state in engine.load_states(cast_states).items():
        for key in engine.rule_state_keys:
            # An entry that the engine widened again keeps its unrounded value.
            if _is_float_tensor(state.get(key)) and state[key].dtype == parameter.dtype:
                loaded_states[parameter][key] = state[key]
    return loaded_states


def _set_saved_state_dtype(
    group: Group, keys: Sequence[str], saved_states: Mapping[Any, Any], loaded_states: Mapping[Any, State]
) -> None:
    """Set `state_dtype` if the group's saved moments have one dtype that loading would have widened."""
    widened_dtypes = set()
    for parameter in filter(loaded_states.__contains__, group["params"]):
        for key in keys:
            saved = saved_states[parameter].get(key)
            if (
                _is_float_tensor(saved)
                and saved.dim()
                and saved.itemsize < loaded_states[parameter][key].itemsize
            ):
                widened_dtypes.add(saved.dtype)
    if widened_dtypes in ({torch.bfloat16}, {torch.float32}):
        group["state_dtype"] = widened_dtypes.pop()


def _is_float_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
