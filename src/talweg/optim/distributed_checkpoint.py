"""Support for `torch.distributed.checkpoint.state_dict`.

A distributed checkpoint loads exactly the keys in the receiving optimizer's state dict, and fails if one is
missing. So the training weights that exist only in eval mode cannot have a key of their own. They are stored
as the imaginary part of an existing state tensor, which is complex in the state dict of an optimizer that is
in eval mode or has not stepped yet. A real tensor from any other checkpoint loads into it unchanged.

Any other optimizer receives only the real part. So that it can raise, a checkpoint from eval mode is marked:
one option of each group is stored as a string such as "0.01 in eval mode".
"""

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from talweg.compiler.buffer import EMA
from talweg.engine.param_groups import Group
from talweg.engine.state import State
from talweg.optim import torch_internals
from talweg.optim.buffer_ema import BUFFER_STATES_KEY
from talweg.optim.evaluation import TRAIN_MODE_KEY, TRAIN_WEIGHTS_KEY, is_in_eval_mode

_MARKED_KEYS = ("weight_decay", "lr", "maximize")
"""The first of these that a group has as a Python number is marked."""

_EVAL_MODE_MARKER = " in eval mode"
_EMA_MARKER = " in eval mode with EMA"


def pack_training_weights(
    state_dict: dict[str, Any], optimizer: torch.optim.Optimizer, rule_keys: Sequence[str], options: Any
) -> None:
    """Move the training weights in `state_dict` into the imaginary part of another state tensor.

    Args:
        rule_keys: the state keys from which the rule computes evaluation weights; empty if it has none.
        options: the `StateDictOptions` of the calling `get_state_dict`.

    Raises:
        RuntimeError: if a state with training weights has no suitable tensor.
    """
    states = state_dict["state"]
    for group, saved_group in zip(optimizer.param_groups, state_dict["param_groups"]):
        for parameter, index in zip(group["params"], saved_group["params"]):
            if not states.get(index):
                continue
            state = states[index] = _pack_state(states[index], parameter.shape, [*rule_keys, EMA], options)
            if BUFFER_STATES_KEY in state:
                state[BUFFER_STATES_KEY] = {
                    name: _pack_state(buffer_state, buffer_state[EMA].shape, [EMA], options)
                    for name, buffer_state in state[BUFFER_STATES_KEY].items()
                }
        if TRAIN_MODE_KEY not in optimizer.defaults and not options.flatten_optimizer_state_dict:
            # A new optimizer lacks this key, so loading a full state dict would fail on it.
            saved_group.pop(TRAIN_MODE_KEY, None)
        if is_in_eval_mode(optimizer.param_groups):
            _mark_group(saved_group)


def _mark_group(group: Group) -> None:
    marker = _EVAL_MODE_MARKER if group.get("ema_decay") is None else _EMA_MARKER
    for key in _MARKED_KEYS:
        if isinstance(group.get(key), int | float):
            group[key] = f"{group[key]!r}{marker}"
            return


def _pack_state(state: State, shape: torch.Size, candidate_keys: Sequence[str], options: Any) -> State:
    state = dict(state)
    training_weights = state.pop(TRAIN_WEIGHTS_KEY, None)
    for key in candidate_keys:
        value = state.get(key)
        if torch.is_tensor(value) and value.shape == shape and value.dtype in (torch.float32, torch.float64):
            imaginary = torch.zeros_like(value) if training_weights is None else training_weights
            parts = [_gather_if_requested(part.to(value.dtype), options) for part in (value, imaginary)]
            state[key] = torch_internals.map_local_shards(torch.complex, *parts)
            return state
    if training_weights is not None:
        raise RuntimeError(
            "a distributed checkpoint cannot store the training weights of complex parameters or of state in "
            "16 or 8 bits while the optimizer is in eval mode; call optimizer.train() before saving"
        )
    return state


def _gather_if_requested(tensor: Any, options: Any) -> Any:
    """Gather `tensor` for a full state dict before packing, because not every backend gathers complex."""
    if not (options.full_state_dict and torch_internals.is_dtensor(tensor)):
        return tensor
    full_tensor = tensor.full_tensor()
    return full_tensor.cpu() if options.cpu_offload else full_tensor


def unpack_training_weights(states: Mapping[Any, Any], groups: Sequence[Group], keys: Sequence[str]) -> None:
    """Undo `pack_training_weights` in the loaded `states` and `groups`, and set the mode accordingly.

    Args:
        keys: the state keys that may hold a packed tensor.

    Raises:
        RuntimeError: if the checkpoint is from eval mode, and was loaded into tensors that were not packed.
    """
    was_in_eval_mode = _unpack_mode(groups)
    training_weights = []
    for state in _iter_real_states(states):
        if not torch.is_tensor(state.get(TRAIN_WEIGHTS_KEY)):
            # A flattened checkpoint yields an empty dict for a live key that it lacks.
            state.pop(TRAIN_WEIGHTS_KEY, None)
        for key in keys:
            packed = state.get(key)
            if torch.is_tensor(packed) and packed.is_complex():
                state[key] = torch_internals.map_local_shards(lambda value: value.real.clone(), packed)
                if was_in_eval_mode:
                    imaginary = torch_internals.map_local_shards(lambda value: value.imag.clone(), packed)
                    state[TRAIN_WEIGHTS_KEY] = imaginary
                    training_weights.append(imaginary)
    if was_in_eval_mode and any(states.values()) and not _were_loaded(training_weights):
        raise RuntimeError(
            "the distributed checkpoint was saved in eval mode, but its training weights were not loaded; "
            "load it into a new optimizer, or call optimizer.eval() before get_state_dict(), and use the "
            "ema_decay and state_dtype that it was saved with"
        )


def _unpack_mode(groups: Sequence[Group]) -> bool:
    """Replace the eval mode markers in `groups` by `TRAIN_MODE_KEY`, and return whether there were any."""
    was_in_eval_mode = False
    for group in groups:
        for key in _MARKED_KEYS:
            value = group.get(key)
            if isinstance(value, str) and _EVAL_MODE_MARKER in value:
                was_in_eval_mode = True
                group[key] = ast.literal_eval(value.partition(_EVAL_MODE_MARKER)[0])
                # None tells a receiver without `ema_decay` that the model holds an EMA, not edited weights.
                group[TRAIN_MODE_KEY] = None if value.endswith(_EMA_MARKER) else False
    return was_in_eval_mode


def _were_loaded(imaginary_parts: Sequence[Tensor]) -> bool:
    """Return False if there is no packed tensor, or if only real tensors were loaded into them."""
    shards = [
        torch_internals.get_local_shard(part) if torch_internals.is_dtensor(part) else part
        for part in imaginary_parts
    ]
    nonempty_shards = [shard for shard in shards if shard.numel()]
    return any(shard.any() for shard in nonempty_shards) if nonempty_shards else bool(shards)


def _iter_real_states(states: Mapping[Any, Any]) -> Iterator[State]:
    """Yield the states of real parameters and of buffers. Each buffer's state is first replaced by a copy."""
    for parameter, state in states.items():
        if torch.is_tensor(parameter) and not parameter.is_complex():
            yield state
            if BUFFER_STATES_KEY in state:
                state[BUFFER_STATES_KEY] = {
                    name: dict(entry) for name, entry in state[BUFFER_STATES_KEY].items()
                }
                yield from state[BUFFER_STATES_KEY].values()
