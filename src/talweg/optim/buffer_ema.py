"""The EMA of a module's floating-point buffers, such as BatchNorm's running statistics.

A second engine treats the buffers as parameters that never have a gradient, so they share the EMA's formula,
warm-up and kernels with the weights.
"""

import functools
from collections.abc import Sequence
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from talweg.compiler.buffer import EMA
from talweg.engine.engine import Engine
from talweg.engine.param_groups import Group, RuleBinding
from talweg.engine.state import State, States
from talweg.graph.node import Node
from talweg.graph.rule import rule
from talweg.optim import torch_internals
from talweg.optim.adapter import TorchAdapter
from talweg.optim.modules import get_parameter_labels

BUFFER_STATES_KEY = "ema_buffers"
"""The key of a dict from buffer names to their states.

It is stored in one parameter's state, because ZeRO and distributed checkpoints reject any other location.
"""

type _Locations = dict[str, tuple[dict[str, Any], str]]

_AVERAGED_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module")


@rule
def _identity(x: Node, g: Node) -> Node:
    return x


_BINDING = RuleBinding(_identity, stores_step_count=False)


class BufferEma:
    """Advances the EMA of the persistent floating-point buffers of `module`.

    The optimizer's `state` holds the averages. This object holds only caches.

    Attributes:
        engine: the engine whose weights are the buffers.
        states: the state of each buffer in `engine`, which is shared with the optimizer's `state`.
        is_active: False if `update` has nothing to do.
    """

    def __init__(self, module: nn.Module | None) -> None:
        self._module = module
        self._group: Group = {"params": []}
        self._condition_group: Group = {"params": []}
        self._locations: list[tuple[dict[str, Any], str]] = []
        self._shapes: list[torch.Size] = []
        self._owner: Tensor | None = None  # the parameter whose state holds `_states_by_name`
        self._states_by_name: dict[str, State] = {}
        self._may_have_states = True
        self.states: dict[Tensor, State] = {}
        self.is_active = True

    @functools.cached_property
    def engine(self) -> Engine:
        return Engine(_BINDING, TorchAdapter("local"), get_parameter_labels)

    def update(self, groups: Sequence[Group], parameter_states: States, skip_condition: Any = None) -> None:
        """Advance the averages with the first `ema_decay` in `groups`, or delete them if there is none.

        Args:
            skip_condition: see `Engine.skip_condition`.
        """
        if not self._read_options(groups):
            if self._may_have_states:  # averages that are not advanced would be stale
                self._delete_states(parameter_states)
            return
        if not self._is_bound(parameter_states):
            self.allocate(groups, parameter_states)
        condition_gradients = self._create_condition_gradients(skip_condition)
        self.engine.sync_param_groups([self._group, self._condition_group])
        self.engine.step(self.states, [None] * len(self._locations) + condition_gradients)

    def allocate(self, groups: Sequence[Group], parameter_states: States) -> None:
        """Create the averages that are missing, without starting them."""
        if not self._read_options(groups):
            return
        locations = _find_buffers(self._module)
        empty_states: dict[str, State] = {name: {} for name in locations}
        states_by_name = empty_states | _find_states(locations, parameter_states)
        self._delete_states(parameter_states)
        # A distributed checkpoint must have the averages where a new optimizer allocates them.
        parameters = chain.from_iterable(group["params"] for group in groups)
        self._owner = next((key for key in parameters if EMA in parameter_states.get(key, ())), None)
        if self._owner is None or not locations:
            self._set_buffers({}, {})
            return
        parameter_states[self._owner][BUFFER_STATES_KEY] = states_by_name
        self._may_have_states = True
        self._set_buffers(locations, states_by_name)
        self.engine.allocate_states(self.states, gradients=self.engine.weights)

    def bind_existing(self, parameter_states: States) -> None:
        """Set `engine` and `states` to those of the module's buffers that have an average."""
        locations = _find_buffers(self._module)
        states_by_name = _find_states(locations, parameter_states)
        if not self._is_bound(parameter_states) or states_by_name.keys() != locations.keys():
            self._owner = None  # so that the next update allocates what is missing
            self._set_buffers(locations, states_by_name)

    def _read_options(self, groups: Sequence[Group]) -> bool:
        """Copy the EMA's options from `groups`, and return whether buffers are averaged."""
        group = None if self._module is None else _find_ema_group(groups)
        if group is not None:
            self._group["ema_decay"] = group["ema_decay"]
            self._group["ema_warmup"] = group.get("ema_warmup", False)
            self._group["skip_nonfinite"] = bool(group.get("skip_nonfinite"))
            self._condition_group["skip_nonfinite"] = self._group["skip_nonfinite"]
        return group is not None

    def _set_buffers(self, locations: _Locations, states_by_name: dict[str, State]) -> None:
        self._states_by_name = states_by_name
        self._locations = [locations[name] for name in states_by_name]
        buffers = [container[key] for container, key in self._locations]
        self._shapes = [buffer.shape for buffer in buffers]
        self._group.update(params=buffers, param_names=list(states_by_name))
        self._condition_group["params"] = []
        self.states = dict(zip(buffers, states_by_name.values()))
        self.engine.sync_param_groups([self._group, self._condition_group])

    def _is_bound(self, parameter_states: States) -> bool:
        if parameter_states.get(self._owner, {}).get(BUFFER_STATES_KEY) is not self._states_by_name:
            return False
        buffers = [container.get(key) for container, key in self._locations]
        if not all(map(is_, buffers, self._group["params"])):
            return False
        return [buffer.shape for buffer in self._group["params"]] == self._shapes

    def _create_condition_gradients(self, skip_condition: Any) -> list[Tensor]:
        """Return `skip_condition` as the gradient of a placeholder parameter, so that `engine` skips too."""
        if skip_condition is None:
            self._condition_group["params"] = []
            return []
        gradient = torch.as_tensor(
            skip_condition, dtype=torch.float64, device=getattr(skip_condition, "device", "cpu")
        )
        placeholders = self._condition_group["params"]
        if not placeholders or placeholders[0].device != gradient.device:
            with torch.inference_mode(False):
                self._condition_group["params"] = [torch.zeros_like(gradient)]
        return [gradient]

    def _delete_states(self, parameter_states: States) -> None:
        for state in parameter_states.values():
            if isinstance(state, dict):
                state.pop(BUFFER_STATES_KEY, None)
        self._may_have_states = False
        self.is_active = bool(_find_buffers(self._module))


def _find_states(locations: _Locations, parameter_states: States) -> dict[str, State]:
    """Return the stored state of each buffer in `locations` that has one of its own shape."""
    states = (state for state in parameter_states.values() if isinstance(state, dict))
    stored_states: dict[str, State] = next(
        (state[BUFFER_STATES_KEY] for state in states if BUFFER_STATES_KEY in state), {}
    )
    return {
        name: stored_states[name]
        for name, (container, key) in locations.items()
        if EMA in stored_states.get(name, ()) and stored_states[name][EMA].shape == container[key].shape
    }


def _find_ema_group(groups: Sequence[Group]) -> Group | None:
    for group in groups:
        if group.get("ema_decay") is not None:
            return group
    return None


def _find_buffers(module: nn.Module | None) -> _Locations:
    """Return the dict and key that hold each buffer to average, by a name that ignores wrapper modules."""
    module = getattr(module, "_orig_mod", module)
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        module = module.module
    locations = {}
    seen_ids = set()
    for prefix, submodule in () if module is None else module.named_modules():
        buffers, non_persistent_keys = torch_internals.get_own_buffers(submodule)
        for key, buffer in buffers.items():
            if key not in non_persistent_keys and id(buffer) not in seen_ids and _can_average(buffer):
                seen_ids.add(id(buffer))
                parts = [part for part in prefix.split(".") if part and part not in _WRAPPER_ATTRIBUTES]
                # A flattened distributed checkpoint would split a name at each dot.
                locations["/".join([*parts, key])] = buffers, key
    return locations


def _can_average(buffer: Tensor | None) -> bool:
    if buffer is None or nn.parameter.is_lazy(buffer) or buffer.is_meta:
        return False
    if buffer.dtype not in _AVERAGED_DTYPES or buffer.layout != torch.strided:
        return False
    return 0 not in buffer.stride()  # an expanded tensor cannot be written
