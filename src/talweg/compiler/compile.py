"""Running the passes, and the one cache of their results."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from talweg.compiler.buffer import EMA, EMA_STEP, REMAINDER, STEP, escape_state_name
from talweg.compiler.kernel import Kernel, build_kernel
from talweg.compiler.lowering import CompileKey, Lowering, SparseSupport
from talweg.compiler.materialization import insert_temporaries, separate_blocks_from_axes
from talweg.compiler.schedule import Schedule, StepGraph
from talweg.compiler.scheduler import build_schedule
from talweg.compiler.sharding import insert_collectives
from talweg.compiler.storage import ROUND_TO_NEAREST, FloatFormat, StorageFormat
from talweg.compiler.unrolling import unroll_matrices
from talweg.graph.context import use_context


@dataclass(frozen=True, eq=False)
class CompiledRule:
    """The schedule and kernels for one variant of a rule on one kind of tensor.

    Attributes:
        arguments: Each option as the rule sees it.
        state_precision: The dtype of full-precision state and of the evaluation weights.
        rule_formats: The format of each of the rule's states, except `Global` state.
        state_formats: The formats of all that a parameter keeps between steps, except `Global` state.
        schedule: The step of a parameter that has a gradient.
        ema_only_kernel: The step of a parameter that has none, if there is an EMA.
    """

    key: CompileKey
    arguments: Mapping[str, Any]
    state_precision: str
    rule_formats: Mapping[str, StorageFormat]
    state_formats: list[StorageFormat]
    schedule: Schedule
    ema_only_kernel: Kernel | None
    sparse_support: SparseSupport

    @property
    def global_inputs(self) -> dict[str, int]:
        """The index of the input that passes each `Global` state to the kernels, by buffer name."""
        references = self.key.rule.global_inputs.values()
        return {escape_state_name(reference.name): reference.input_index for reference in references}


def schedule_graph(graph: StepGraph) -> Schedule:
    return build_schedule(separate_blocks_from_axes(insert_temporaries(graph)))


@functools.lru_cache(maxsize=1024)
def compile_rule(key: CompileKey) -> CompiledRule:
    """Trace and schedule a rule. Raise `RuleError` or `ShardingError` if it cannot run as `key` says."""
    key.rule.is_compiled = True
    lowering = Lowering(key)
    ema_only_kernel = None
    with use_context(key.rule.create_context(key.ndim)):
        graph, sparse_support = lowering.build_step()
        if lowering.arguments["ema_decay"]:
            ema_only_kernel = schedule_graph(lowering.build_ema_step()).kernels[-1]
    if key.rule.eval_weights_function:
        compile_eval_weights(key, has_ema=False)  # reports a mistake in it before training starts
    if key.matrix_size:
        schedule = build_schedule(unroll_matrices(graph, key.matrix_size))
    else:
        schedule = schedule_graph(graph)
    schedule = insert_collectives(schedule, key.sharded_dims)

    def find_formats(*names: str) -> list[StorageFormat]:
        stored = {buffer.name: buffer for buffer in graph.stores}
        return [FloatFormat(name, stored[name].dtype, stored[name].shape) for name in names if name in stored]

    rule_formats = lowering.state_formats
    return CompiledRule(
        key=key,
        arguments=lowering.arguments,
        state_precision=lowering.state_precision,
        rule_formats=rule_formats,
        state_formats=[*find_formats(STEP), *rule_formats.values(), *find_formats(EMA, EMA_STEP, REMAINDER)],
        schedule=schedule,
        ema_only_kernel=ema_only_kernel,
        sparse_support=sparse_support,
    )


@functools.lru_cache(maxsize=1024)
def compile_eval_weights(key: CompileKey, has_ema: bool) -> Kernel:
    """Return the kernel that writes the EMA, or else the rule's evaluation weights, to `RESULT`."""
    with use_context(key.rule.create_context(key.ndim)):
        graph = Lowering(key).build_eval_weights(has_ema)
    return build_kernel(graph.name, graph.precision, graph.stores)


@functools.cache
def compile_conversion(source: StorageFormat, target: StorageFormat) -> Kernel:
    """Return the kernel that copies a value from one format to another, rounding to nearest."""
    return build_kernel("convert", "float32", target.store(source.load(), ROUND_TO_NEAREST))
