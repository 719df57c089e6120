"""Finding parameters that share memory. They are stepped one at a time, as torch.optim steps them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from talweg.compiler.buffer import ITEM_SIZES
from talweg.engine.context import PlanContext
from talweg.engine.entries import ParameterEntry
from talweg.engine.layout import get_memory_range
from talweg.engine.state import State


def find_aliased_parameters(
    entries: Sequence[ParameterEntry],
    old_states: Mapping[Any, State],
    states: Mapping[Any, State],
    context: PlanContext,
) -> set[int]:
    """Return the indices of the parameters whose weight or state overlaps another's.

    Only the arrays in `states` that come from `old_states` are examined, because new arrays overlap nothing.
    """
    adapter = context.adapter
    arrays, byte_ranges, owners = [], [], []
    for entry in entries:
        layout = entry.spec.layout
        start, end = get_memory_range(layout.shape, layout.strides)
        arrays.append(entry.weight)
        byte_ranges.append((start * ITEM_SIZES[layout.dtype], end * ITEM_SIZES[layout.dtype]))
        owners.append(entry.parameter_index)
        old_state = old_states.get(entry.state_key)
        if not old_state:
            continue
        for state_format in entry.spec.dispatch.compiled_rule.state_formats:
            key = context.state_manager.get_key(state_format.name)
            if states[entry.state_key][key] is old_state.get(key):
                arrays.append(old_state[key])
                byte_ranges.append((0, adapter.get_local_view(old_state[key]).nbytes))
                owners.append(entry.parameter_index)

    addresses = np.array(adapter.get_addresses(arrays), np.int64)
    ranges = np.array(byte_ranges, np.int64).reshape(-1, 2) + addresses[:, None]
    has_memory = (addresses != 0) & (ranges[:, 0] < ranges[:, 1])
    order = np.flatnonzero(has_memory)[np.argsort(ranges[has_memory, 0])]
    starts, ends = ranges[order].T
    overlaps_earlier = starts[1:] < np.maximum.accumulate(ends)[:-1]
    overlaps_next = starts[1:] < ends[:-1]
    return {owners[index] for index in [*order[1:][overlaps_earlier], *order[:-1][overlaps_next]]}
