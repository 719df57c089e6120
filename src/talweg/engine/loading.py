"""Converting the states of all parameters, to load them or to read them."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from operator import call
from typing import Any

from talweg.backends.interface import Array
from talweg.engine.array_adapter import ArrayAdapter
from talweg.engine.context import PlanContext
from talweg.engine.entries import ParameterEntry
from talweg.engine.layout import InvalidParameterError
from talweg.engine.state import Purpose, State

type SavedState = Mapping[str, Any]
type StateCopier = Callable[[SavedState], State | None]
"""Repeats a conversion for a state with the same keys, or returns None if its arrays have other layouts."""


def read_states(
    context: PlanContext, states: Mapping[Any, SavedState]
) -> Iterator[tuple[ParameterEntry, State]]:
    """Yield the entry and the converted state of each parameter that has state."""
    for entry, state in _iter_entries(context, states, Purpose.READ):
        yield entry, _convert_state(context, entry, state, Purpose.READ)


def load_states(context: PlanContext, states: Mapping[Any, SavedState]) -> dict[Any, State]:
    """Return copies of `states`, converted for the weights. Raise if one does not fit.

    Models repeat few shapes many times, so each distinct combination is validated in Python only once.
    """
    entries = list(_iter_entries(context, states, Purpose.LOAD))
    spec_counts = Counter(id(entry.spec) for entry, _ in entries)
    copiers: dict[Hashable, StateCopier | None] = {}
    loaded_states = {}
    for entry, saved in entries:
        signature = id(entry.spec), *saved
        copier = copiers.get(signature)
        loaded = copier(saved) if copier else None
        if loaded is None:
            loaded = _convert_state(context, entry, saved, Purpose.LOAD)
            has_8bit_state = context.state_manager.get_8bit_keys({**saved, **loaded})
            if spec_counts[id(entry.spec)] > 1 and not has_8bit_state:
                copiers[signature] = _create_copier(context.adapter, saved, loaded)
        loaded_states[entry.state_key] = loaded
    return loaded_states


def _iter_entries(
    context: PlanContext, states: Mapping[Any, SavedState], purpose: Purpose
) -> Iterator[tuple[ParameterEntry, SavedState]]:
    analyzer = context.analyzer
    for index, key in enumerate(analyzer.state_keys):
        state = states.get(key, {})
        if all(value is None for value in state.values()):
            continue
        try:
            yield analyzer.analyze_parameter(index, None, state), state
        except InvalidParameterError as error:
            # A weight that is lazy, frozen or offloaded during a load is validated at its next step.
            if purpose is not Purpose.LOAD:
                raise analyzer.add_parameter_name(index, error) from None


def _convert_state(context: PlanContext, entry: ParameterEntry, state: SavedState, purpose: Purpose) -> State:
    try:
        return context.state_manager.convert_state(state, entry, purpose)
    except InvalidParameterError as error:
        raise context.analyzer.add_parameter_name(entry.parameter_index, error) from None


def _create_copier(adapter: ArrayAdapter, saved: SavedState, loaded: State) -> StateCopier | None:
    """Return a function that repeats the conversion of `saved` to `loaded`, if that only copied arrays."""
    if list(saved) != list(loaded) or not all(map(adapter.is_array, saved.values())):
        return None
    copy_functions: list[Callable[[Array], Array]] = []
    for source, target in zip(saved.values(), loaded.values()):
        if source is target or source.shape != target.shape:
            return None
        layout = adapter.get_layout(target)
        if adapter.get_layout(source) == layout:
            copy_functions.append(adapter.clone)
        else:
            copy_functions.append(partial(adapter.copy_like, target, dtype=layout.dtype))
    guard = adapter.create_guard(list(saved.values()))

    def copy_state(state: SavedState) -> State | None:
        arrays = list(state.values())
        return None if guard(arrays) is None else dict(zip(state, map(call, copy_functions, arrays)))

    return copy_state
