"""The steps that conversions of other libraries' state dicts share."""

from collections.abc import Mapping
from typing import Any

from talweg.compiler.buffer import STEP


def copy_containers(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `state_dict` whose groups and states may be edited. It shares the tensors."""
    states = {
        index: dict(state) if isinstance(state, Mapping) else state
        for index, state in state_dict["state"].items()
    }
    return {**state_dict, "state": states, "param_groups": list(map(dict, state_dict["param_groups"]))}


def move_step_counts_to_states(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `state_dict` in which each group's step count is in its parameters' states."""
    converted = copy_containers(state_dict)
    for group in converted["param_groups"]:
        if STEP in group:
            step_count = group.pop(STEP)
            for state in filter(None, map(converted["state"].get, group["params"])):
                state.setdefault(STEP, step_count)
    return converted
