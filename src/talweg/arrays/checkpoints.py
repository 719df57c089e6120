"""Creating, validating and loading the state dict of an `ArrayOptimizer`.

Users store these dicts. A change to their meaning needs a new `FORMAT`, and older formats must still load.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from talweg.arrays.scheduled_engine import ScheduledEngine
from talweg.arrays.validation import validate_integer
from talweg.engine.engine import Engine
from talweg.engine.state import State

FORMAT = 1
_REQUIRED_KEYS = ("format", "rule", "steps", "skipped_steps", "hyperparameters", "state")


def create_state_dict(source: ScheduledEngine) -> dict[str, Any]:
    """Return a state dict that shares no memory with `source`."""
    source.engine.check_not_evaluating("save the optimizer's state")
    unscheduled_names = [name for name in source.rule.hyperparameters if name not in source.schedules]
    return {
        "format": FORMAT,
        "rule": source.rule.name,
        "steps": source.step_count,
        "skipped_steps": source.engine.skipped_step_count,
        "hyperparameters": {name: source.hyperparameters[name] for name in unscheduled_names},
        "state": {
            name: _export_state(source.states.get(index, {}), source.engine)
            for index, name in enumerate(source.names)
        },
    }


def _export_state(state: State, engine: Engine) -> State:
    """Return a copy of `state` that does not depend on the memory layout of its arrays.

    Blocks of 8-bit values follow memory order, so they are decoded to float32, which is lossless.
    """
    for key in engine.get_8bit_keys(state):  # before the copy, which would reorder the codes
        state = engine.decode_8bit_state(state, key, "float32")
    return {key: value.copy() for key, value in state.items()}


def load_state_dict(target: ScheduledEngine, state_dict: Any) -> None:
    """Load a copy of `state_dict` into `target`. If it is invalid, raise and change nothing."""
    target.engine.check_not_evaluating("load a state")
    _validate_keys(state_dict, target)
    # `asarray` strips subclasses, such as the memory maps that joblib loads.
    states = {
        index: {key: np.asarray(value) for key, value in state_dict["state"][name].items()}
        for index, name in enumerate(target.names)
    }
    target.load_checkpoint(
        states,
        state_dict["hyperparameters"],
        step_count=_get_count(state_dict, "steps"),
        skipped_step_count=_get_count(state_dict, "skipped_steps"),
    )


def _get_count(state_dict: Mapping[str, Any], key: str) -> int:
    try:
        return validate_integer(f"state_dict[{key!r}]", state_dict[key], minimum=0)
    except TypeError as error:  # every defect of a state dict is a ValueError
        raise ValueError(str(error)) from None


def _validate_keys(state_dict: Any, target: ScheduledEngine) -> None:
    """Raise unless `state_dict` has this format, and the rule and the weight names of `target`."""
    if not isinstance(state_dict, Mapping) or "format" not in state_dict:
        raise ValueError("expected a dict from ArrayOptimizer.state_dict(), which has the key 'format'")
    if state_dict["format"] != FORMAT:
        raise ValueError(
            f"state_dict has format {state_dict['format']!r}, "
            f"but this version of talweg reads format {FORMAT}"
        )
    missing_keys = [key for key in _REQUIRED_KEYS if key not in state_dict]
    if missing_keys:
        raise ValueError(f"state_dict is missing {', '.join(map(repr, missing_keys))}")
    if state_dict["rule"] != target.rule.name:
        raise ValueError(
            f"state_dict is from the rule {state_dict['rule']}, but this optimizer uses {target.rule.name}"
        )
    missing_names = set(target.names) - state_dict["state"].keys()
    if missing_names:
        raise ValueError(f"the optimizer has {min(missing_names)}, but state_dict does not")
    unexpected_names = state_dict["state"].keys() - set(target.names)
    if unexpected_names:
        raise ValueError(f"state_dict has {min(unexpected_names)}, but the optimizer does not")
