"""The pass that adds communication to a schedule for sharded parameters.

A buffer whose shape is aligned with the parameter is sharded as the parameter is. Any other buffer, such
as `g @ g.T`, has whole matrices on every rank.
"""

from collections import defaultdict
from dataclasses import replace

from talweg.compiler.buffer import BufferSpec
from talweg.compiler.kernel import Kernel
from talweg.compiler.schedule import CollectiveStage, Distribution, KernelStage, LibraryStage, Schedule, Stage
from talweg.graph.shape import ELEMENT, Dim, Shape, format_shape, is_aligned


class ShardingError(ValueError):
    """A rule cannot run on a parameter with this sharding."""


def get_sharded_dims(shape: Shape, parameter_dims: frozenset[Dim]) -> frozenset[Dim]:
    """Return the dimensions along which a buffer of `shape` is sharded, given those of the parameter."""
    if not shape:
        return frozenset()
    return parameter_dims & {Dim.BATCH, *(shape if is_aligned(shape) else ())}


def insert_collectives(schedule: Schedule, parameter_dims: frozenset[Dim]) -> Schedule:
    """Return `schedule` for a parameter that is sharded along `parameter_dims`."""
    phases = [
        tuple(new_stage for stage in phase for new_stage in _shard_stage(stage, parameter_dims))
        for phase in schedule.phases
    ]
    return replace(schedule, phases=tuple(phases))


def _shard_stage(stage: Stage, parameter_dims: frozenset[Dim]) -> list[Stage]:
    if isinstance(stage, KernelStage):
        _validate_kernel(stage.kernel, parameter_dims)
        return [stage, *_build_all_reduces(stage.kernel, parameter_dims)]
    if isinstance(stage, LibraryStage) and parameter_dims - {Dim.BATCH}:
        shapes = {buffer.shape for buffer in stage.buffers}
        if any(get_sharded_dims(shape, parameter_dims) - {Dim.BATCH} for shape in shapes):
            distribution = Distribution.OWNER if shapes == {ELEMENT} else Distribution.REPLICATED
            return [replace(stage, distribution=distribution)]
    return [stage]


def _build_all_reduces(kernel: Kernel, parameter_dims: frozenset[Dim]) -> list[CollectiveStage]:
    outputs_by_dims: dict[frozenset[Dim], list[BufferSpec]] = defaultdict(list)
    kernel_dims = get_sharded_dims(kernel.shape, parameter_dims)
    for _, output in kernel.reductions:
        if isinstance(output, BufferSpec):
            reduced_dims = kernel_dims - get_sharded_dims(output.shape, parameter_dims)
            outputs_by_dims[reduced_dims].append(output)
    return [CollectiveStage(outputs, dims) for dims, outputs in outputs_by_dims.items() if dims]


def _validate_kernel(kernel: Kernel, parameter_dims: frozenset[Dim]) -> None:
    for buffer in kernel.buffers:
        if get_sharded_dims(buffer.shape, parameter_dims) - get_sharded_dims(kernel.shape, parameter_dims):
            raise ShardingError(
                f"the rule combines a sharded value of shape {format_shape(buffer.shape)} with a replicated "
                f"one of shape {format_shape(kernel.shape)}"
            )
