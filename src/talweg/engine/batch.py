"""Parameters that share a schedule, a device and a sharding, and run through each stage together."""

from collections.abc import Iterator, Mapping
from itertools import compress, repeat
from operator import is_not
from typing import Any

from talweg.backends.interface import NO_GRADIENT, Array, RuntimeInputs
from talweg.compiler.buffer import WEIGHT
from talweg.compiler.schedule import CollectiveStage, KernelStage, Stage
from talweg.engine.array_adapter import Communicator, PartialSum
from talweg.engine.buffer_table import BufferTable, StepArrays, create_getter
from talweg.engine.executors import Executor, create_kernel_executor
from talweg.engine.guards import GuardCache, RowGuard
from talweg.engine.stacked_executors import CollectiveExecutor, LibraryExecutor
from talweg.engine.state import State


class Batch:
    """Checks and runs the rows of a `BufferTable`. Its kernels are compiled once a row is allocated.

    Attributes:
        stepped_rows: The rows that had a gradient on the last step.
    """

    def __init__(self, table: BufferTable, communicator: Communicator | None) -> None:
        self.table = table
        self.stepped_rows: list[int] = []
        self._communicator = communicator
        self._adapter = table.context.adapter
        self._schedule = table.compiled_rule.schedule
        self._is_compiled = table.dispatch.backend != "eager"
        self._all_rows = list(range(len(table.entries)))
        self._get_gradients = create_getter([entry.parameter_index for entry in table.entries])
        self._guards = GuardCache(table)
        self._ema_only_guards = GuardCache(table)
        self._full_guard: RowGuard | None = None  # for the common case that every row has a gradient
        self._phases: list[list[Executor]] = []
        self._global_outputs = [list(map(self._get_global_outputs, phase)) for phase in self._schedule.phases]
        self._phase_reads_weight = [
            any(buffer.name == WEIGHT for stage in phase for buffer in stage.buffers)
            for phase in self._schedule.phases
        ]
        self._ema_only_executor: Executor | None = None

    def allocate_rows(
        self, rows: list[int], old_states: Mapping[Any, State], states: Mapping[Any, State]
    ) -> None:
        """Prepare to step `rows`. This does all that can fail or take long, before any weight changes."""
        if not rows and not self._schedule.has_collectives:
            return
        self.table.register_rows(rows, old_states, states)
        if not self._phases:
            self._phases = [list(map(self._create_executor, phase)) for phase in self._schedule.phases]
            if rows:
                self._guards.guard = RowGuard(self.table, rows, states)
        for executor in self._iter_executors():
            executor.update_addresses()

    def _iter_executors(self) -> Iterator[Executor]:
        for phase in self._phases:
            yield from phase
        if self._ema_only_executor:
            yield self._ema_only_executor

    def _create_executor(self, stage: Stage) -> Executor:
        if isinstance(stage, KernelStage):
            return create_kernel_executor(stage.kernel, self.table)
        if isinstance(stage, CollectiveStage):
            return CollectiveExecutor(stage, self.table, self._communicator)
        return LibraryExecutor(stage, self.table, self._communicator)

    def find_rows_with_gradient(self, all_gradients: Any) -> list[int]:
        return list(compress(self._all_rows, map(is_not, self._get_gradients(all_gradients), repeat(None))))

    def check_step(self, states: Mapping[Any, State], all_gradients: Any) -> StepArrays | None:
        """Return this step's arrays, or None if one of them is no longer as planned."""
        gradients = [*self._get_gradients(all_gradients)]
        for gradient in gradients:
            if gradient is None:
                return self._check_partial_step(states, gradients)
        if self._full_guard:
            return self._full_guard.check_arrays(states, gradients)
        step = self._guards.check_rows(self._all_rows, states, gradients)
        if self._guards.guard and self._guards.guard.rows == self._all_rows:
            self._full_guard = self._guards.guard
        return step

    def _check_partial_step(
        self, states: Mapping[Any, State], gradients: list[Array | None]
    ) -> StepArrays | None:
        rows = list(compress(self._all_rows, map(is_not, gradients, repeat(None))))
        step = self._check_rows(self._guards, rows, states, [gradients[row] for row in rows])
        ema_only_kernel = self.table.compiled_rule.ema_only_kernel
        if step is None or ema_only_kernel is None or len(rows) == len(self.table.allocated_rows):
            return step
        ema_only_rows = sorted(self.table.allocated_rows.difference(rows))
        step.ema_only = self._check_rows(self._ema_only_guards, ema_only_rows, states, [])
        if self._ema_only_executor is None:
            self._ema_only_executor = create_kernel_executor(ema_only_kernel, self.table)
            self._ema_only_executor.update_addresses()
        return step if step.ema_only else None

    def _check_rows(
        self, guards: GuardCache, rows: list[int], states: Mapping[Any, State], gradients: list[Array]
    ) -> StepArrays | None:
        step = guards.check_rows(rows, states, gradients)
        if step is not None:
            addresses = [NO_GRADIENT] * len(self._all_rows)
            for row, address in zip(rows, step.gradient_addresses):
                addresses[row] = address
            step.gradient_addresses = addresses
        return step

    def run_global_phase(
        self, phase: int, step: StepArrays, inputs: RuntimeInputs, partials: list[PartialSum]
    ) -> None:
        """Run a phase other than the last, and add this batch's parts of its global sums to `partials`."""
        if not step.rows and not self._schedule.has_collectives:
            return
        if self.table.weight_copies and self._phase_reads_weight[phase]:
            self._copy_weights_in(step)
        sharding = self.table.sharding
        for executor, (indices, share) in zip(self._phases[phase], self._global_outputs[phase]):
            for index, total in zip(indices, executor.run_stage(step, inputs)):
                if share != 1:
                    total = total * share
                partials.append((sharding, index, total))

    def _get_global_outputs(self, stage: Stage) -> tuple[list[int], float]:
        """Return the indices of a stage's global sums, and the fraction of its totals that this rank adds."""
        if not isinstance(stage, KernelStage):
            return [], 1
        sharding = self.table.sharding
        is_repeated = sharding and not stage.kernel.shape  # every shard has the same per-tensor value
        return stage.kernel.global_indices, 1 / sharding.shard_count if sharding and is_repeated else 1

    def run_last_phase(self, step: StepArrays, inputs: RuntimeInputs) -> None:
        """Run the stages that store the weights and the state."""
        self.stepped_rows = step.rows
        if step.rows or self._schedule.has_collectives:
            if self._is_compiled:  # first, while the guards have left the tensor objects in the cache
                self._adapter.increment_versions(step.arrays)
            has_weight_copies = self.table.weight_copies
            if has_weight_copies:  # an earlier batch may just have updated an alias of the weight
                self._copy_weights_in(step)
            for executor in self._phases[-1]:
                executor.run_stage(step, inputs)
            if has_weight_copies:
                self._copy_weights_out(step)
        if step.ema_only and self._ema_only_executor:
            self._copy_weights_in(step.ema_only)
            self._ema_only_executor.run_stage(step.ema_only, inputs)

    def _iter_weight_copies(self, step: StepArrays) -> Iterator[tuple[Array, Array]]:
        copies = self.table.weight_copies
        return ((weight, copies[row]) for row, weight in zip(step.rows, step.arrays) if row in copies)

    def _copy_weights_in(self, step: StepArrays) -> None:
        with self._adapter.use_execution_context(self.table.context.is_differentiable):
            for weight, weight_copy in self._iter_weight_copies(step):
                self._adapter.copy_into(weight_copy, weight)

    def _copy_weights_out(self, step: StepArrays) -> None:
        with self._adapter.use_execution_context(self.table.context.is_differentiable):
            for weight, weight_copy in self._iter_weight_copies(step):
                self._adapter.write(weight, weight_copy)
