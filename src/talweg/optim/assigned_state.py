"""Keeping the tensors of an assigned `optimizer.state` up to date.

`swap_in_optimizer_params_and_state` assigns the entries of a state dict, and expects steps to update them in
place. The engine instead replaces an entry whose dtype, device or layout it cannot use, such as a step count
on the CPU for a weight on a GPU, or 8-bit state that was saved as bfloat16.
"""

import torch

from talweg.engine.engine import Engine
from talweg.engine.state import States


class AssignedState:
    """Remembers the tensors that `states` holds before its first step."""

    def __init__(self, states: States) -> None:
        self._entries = [
            (state, key, value)
            for state in states.values()
            if isinstance(state, dict)
            for key, value in state.items()
            if torch.is_tensor(value) and not value.requires_grad
        ]

    def write_back(self, engine: Engine) -> bool:
        """Copy each entry that was replaced into its original tensor, and return whether there was any."""
        self._entries = [
            (state, key, original)
            for state, key, original in self._entries
            if state.get(key, original) is not original and _has_same_format(state[key], original)
        ]
        with torch.no_grad():
            for state, key, original in self._entries:
                is_encoded = key in engine.get_8bit_keys(state)
                original.copy_(
                    (engine.decode_8bit_state(state, key, "float32") if is_encoded else state)[key]
                )
        return bool(self._entries)


def _has_same_format(value: object, original: torch.Tensor) -> bool:
    """Return whether `original` can represent `value`, or the numbers that it encodes."""
    if not isinstance(value, torch.Tensor) or type(value) is not type(original):
        return False
    return (
        value.shape == original.shape and original.layout == torch.strided and original.dtype != torch.uint8
    )
