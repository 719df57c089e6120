"""Building an `ExecutionPlan`: grouping parameters into batches, and giving them their state."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from itertools import batched
from typing import Any, NamedTuple

from talweg.compiler.schedule import Schedule
from talweg.engine.aliasing import find_aliased_parameters
from talweg.engine.batch import Batch
from talweg.engine.buffer_table import BufferTable
from talweg.engine.context import PlanContext
from talweg.engine.entries import ParameterEntry
from talweg.engine.global_values import GlobalState
from talweg.engine.layout import InvalidParameterError
from talweg.engine.plan import ExecutionPlan, commit_states
from talweg.engine.state import Purpose, State, States
from talweg.engine.workspace import Arena, count_temporary_bytes, get_max_bucket_size


class PlanRequest(NamedTuple):
    """What to build a plan for.

    Attributes:
        gradients: A gradient or None, by parameter index.
        reference_schedule: A schedule of the rule. Its global sums are computed even by a rank that has no
            parameter to step.
        includes_frozen: Whether parameters that do not require a gradient are expected to get one.
    """

    parameter_indices: Iterable[int]
    gradients: Any
    reference_schedule: Schedule
    group_count: int
    includes_frozen: bool


def build_plan(context: PlanContext, request: PlanRequest, states: States) -> ExecutionPlan:
    """Build a plan, and store the state that it needs. If a parameter is invalid, raise and change nothing.

    Parameters that have had no gradient yet get a row too. Their first gradient then needs no new plan,
    and every rank makes the same collective calls, whichever gradients it has.
    """
    global_sums = request.reference_schedule.global_sums
    with context.adapter.use_execution_context(context.is_differentiable):
        entries, inactive_indices, new_states = _analyze_parameters(context, request, states)
        aliased_indices = find_aliased_parameters(entries, states, new_states, context)
        tables = _create_tables(_group_entries(entries, aliased_indices), context)
        schedules = [table.compiled_rule.schedule for table in tables]
        _validate_global_values(schedules, global_sums)

        communicator = None
        if global_sums or any(schedule.has_collectives for schedule in schedules):
            communicator = context.adapter.create_communicator(context.analyzer.weights, bool(global_sums))
        batches = [Batch(table, communicator) for table in tables]
        for batch in batches:
            rows = [row for row, entry in enumerate(batch.table.entries) if entry.state_key in new_states]
            batch.allocate_rows(rows, states, new_states)
        global_state = None
        if tables and schedules[0].global_kernel:
            global_state = GlobalState(tables[0], list(new_states.values()), request.group_count)
    commit_states(new_states, states, global_state)
    return ExecutionPlan(context, batches, inactive_indices, global_sums, global_state, communicator)


def _validate_global_values(schedules: list[Schedule], global_sums: list[list[int]]) -> None:
    if any(schedule.global_sums != global_sums for schedule in schedules):
        raise ValueError("the rule must make the same calls of global_sum for every parameter and group")
    kernels = {schedule.global_kernel for schedule in schedules}
    formulas = {kernel and tuple(map(id, kernel.stores.values())) for kernel in kernels}
    if len(formulas) > 1:
        raise ValueError(
            "the rule must update its Global state with the same formula for every parameter and group; "
            "give all groups the same static options, and do not make that formula depend on x.ndim"
        )


def _analyze_parameters(
    context: PlanContext, request: PlanRequest, states: Mapping[Any, State]
) -> tuple[list[ParameterEntry], list[int], dict[Any, State]]:
    """Return the entries, the indices of the inactive parameters, and the converted states."""
    analyzer = context.analyzer
    entries, inactive_indices = [], []
    new_states: dict[Any, State] = {}
    for index in request.parameter_indices:
        key, gradient = analyzer.state_keys[index], request.gradients[index]
        state = new_states.get(key) or states.get(key) or {}
        needs_state = gradient is not None or bool(state)
        expects_gradient = request.includes_frozen or context.adapter.is_trainable(analyzer.weights[index])
        if not (needs_state or expects_gradient):
            inactive_indices.append(index)
            continue
        try:
            entry = analyzer.analyze_parameter(index, gradient, state)
            if needs_state:
                new_states[key] = context.state_manager.convert_state(state, entry, Purpose.STEP)
            entries.append(entry)
        except InvalidParameterError as error:
            if gradient is not None:
                raise analyzer.add_parameter_name(index, error) from None
            inactive_indices.append(index)  # it may be offloaded, lazy, or not a float
    return entries, inactive_indices, new_states


def _group_entries(entries: list[ParameterEntry], aliased_indices: set[int]) -> list[list[ParameterEntry]]:
    groups: dict[Hashable, list[ParameterEntry]] = defaultdict(list)
    for entry in entries:
        spec = entry.spec
        runs_alone = spec.dispatch.is_sparse or entry.parameter_index in aliased_indices
        stack_shape = spec.geometry.shape if spec.dispatch.compiled_rule.schedule.needs_stacking else None
        split_key = entry.parameter_index if runs_alone else None
        groups[spec.dispatch, spec.layout.device, spec.layout.sharding, stack_shape, split_key].append(entry)

    buckets: list[list[ParameterEntry]] = []
    for group in groups.values():
        spec = group[0].spec
        needs_stacking = spec.dispatch.compiled_rule.schedule.needs_stacking
        max_size = get_max_bucket_size(spec) if needs_stacking else len(group)
        buckets += map(list, batched(group, max_size))
    return buckets


def _create_tables(buckets: list[list[ParameterEntry]], context: PlanContext) -> list[BufferTable]:
    arena = Arena(context.adapter)
    sizes = [len(bucket) * count_temporary_bytes(bucket[0].spec) for bucket in buckets]
    # The largest bucket allocates first, so that the others fit in its arrays.
    largest_first = sorted(range(len(buckets)), key=lambda index: -sizes[index])
    tables = {index: BufferTable(buckets[index], context, arena) for index in largest_first}
    return [tables[index] for index in range(len(buckets))]
