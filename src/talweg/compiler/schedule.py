"""The compiler's output: the stages of one step."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import cached_property

from talweg.compiler.buffer import BufferSpec, Lifetime
from talweg.compiler.kernel import Kernel
from talweg.graph.node import Node, topological_sort
from talweg.graph.op import Op
from talweg.graph.shape import ELEMENT, SCALAR, Dim, Shape, count_dims, format_shape


@dataclass(frozen=True, eq=False)
class StepGraph:
    """One step before it is scheduled.

    Attributes:
        precision: The dtype in which elements are computed.
        stores: The new values of the weight and the state.
        outputs: Per-tensor sums that the caller reads after the step, by name.
        global_stores: The new values of `Global` state.
        predicate: If it is given and false, nothing is stored.
        matrix_size: The constant (rows, columns) of each matrix, if `unroll_matrices` has been applied.
    """

    name: str
    precision: str
    stores: Mapping[BufferSpec, Node]
    outputs: Mapping[str, Node] = field(default_factory=dict)
    global_stores: Mapping[BufferSpec, Node] = field(default_factory=dict)
    predicate: Node | None = None
    matrix_size: tuple[int, int] | None = None

    @property
    def roots(self) -> list[Node]:
        predicates = [] if self.predicate is None else [self.predicate]
        return [*predicates, *self.stores.values(), *self.outputs.values(), *self.global_stores.values()]


@dataclass(frozen=True, eq=False)
class KernelStage:
    """One fused pass."""

    kernel: Kernel

    @property
    def buffers(self) -> list[BufferSpec]:
        return self.kernel.buffers

    def __str__(self) -> str:
        kernel = self.kernel
        outputs = [buffer.name for buffer in kernel.stores]
        for _, output in kernel.reductions:
            outputs.append(f"global_sum{output}" if isinstance(output, int) else output.name)
        return f"kernel over {format_shape(kernel.shape)} -> {', '.join(outputs)}"


class Distribution(StrEnum):
    """Where a library stage runs."""

    LOCAL = auto()  # each rank has whole matrices
    OWNER = auto()  # each matrix is sent to one rank, which sends the result back
    REPLICATED = auto()  # every rank gathers the matrices and computes the same result


@dataclass(frozen=True, eq=False)
class LibraryStage:
    """Matrix operations on the stacked temporaries of same-shape tensors.

    Attributes:
        stores: Graphs of library ops, whose leaves load temporaries.
        predicate: A per-tensor temporary. If it is given and zero for every tensor, the stage is skipped.
    """

    stores: Mapping[BufferSpec, Node]
    predicate: BufferSpec | None = None
    distribution: Distribution = Distribution.LOCAL

    @cached_property
    def nodes(self) -> list[Node]:
        return topological_sort(self.stores.values())

    @property
    def buffers(self) -> list[BufferSpec]:
        return [*(node.attr for node in self.nodes if node.op is Op.LOAD), *self.stores]

    def __str__(self) -> str:
        operations = ", ".join(node.op for node in self.nodes if node.op is not Op.LOAD)
        condition = "" if self.predicate is None else f" if {self.predicate.name}"
        return f"library {operations} -> {', '.join(buffer.name for buffer in self.stores)}{condition}"


@dataclass(frozen=True, eq=False)
class CollectiveStage:
    """An in-place sum of `buffers` over the ranks that shard the parameter along `dims`."""

    buffers: list[BufferSpec]
    dims: frozenset[Dim]

    def __str__(self) -> str:
        names = ", ".join(buffer.name for buffer in self.buffers)
        return f"all-reduce over {', '.join(sorted(self.dims))} -> {names}"


type Stage = KernelStage | LibraryStage | CollectiveStage


@dataclass(frozen=True, eq=False)
class Schedule:
    """The stages for one rule, its static options, dtypes, `ndim` and sharding.

    Attributes:
        phases: The stages, in order. Every tensor finishes a phase before any starts the next, because
            each phase but the last computes global sums.
        outputs: The temporaries that hold `StepGraph.outputs` after the step.
        global_kernel: Stores the `Global` state. It runs once for the optimizer, after the last phase.
    """

    phases: tuple[tuple[Stage, ...], ...]
    outputs: Mapping[str, BufferSpec]
    global_kernel: Kernel | None = None

    @property
    def stages(self) -> Iterator[Stage]:
        return (stage for phase in self.phases for stage in phase)

    @cached_property
    def kernels(self) -> list[Kernel]:
        return [stage.kernel for stage in self.stages if isinstance(stage, KernelStage)]

    @cached_property
    def buffers(self) -> list[BufferSpec]:
        return list(dict.fromkeys(buffer for stage in self.stages for buffer in stage.buffers))

    @cached_property
    def temporaries(self) -> list[BufferSpec]:
        return [buffer for buffer in self.buffers if buffer.lifetime is Lifetime.TEMPORARY]

    @cached_property
    def global_sums(self) -> list[list[int]]:
        """The indices of the global sums that each phase but the last computes."""
        global_sums = []
        for phase in self.phases[:-1]:
            kernels = [stage.kernel for stage in phase if isinstance(stage, KernelStage)]
            global_sums.append(sorted(index for kernel in kernels for index in kernel.global_indices))
        return global_sums

    @cached_property
    def needs_stacking(self) -> bool:
        """Whether tensors must run in same-shape buckets of bounded size, for their large temporaries."""
        has_library_stage = any(isinstance(stage, LibraryStage) for stage in self.stages)
        return has_library_stage or any(count_dims(buffer.shape) == 2 for buffer in self.temporaries)

    @cached_property
    def uses_axes(self) -> bool:
        """Whether the result depends on rows and columns, so that buffers must be in row-major order."""
        shapes: set[Shape] = {buffer.shape for buffer in self.buffers}
        is_unrolled = any(kernel.matrix_size for kernel in self.kernels)
        return self.needs_stacking or is_unrolled or not shapes <= {SCALAR, ELEMENT}

    @cached_property
    def has_collectives(self) -> bool:
        """Whether every rank must run these stages, even one that has no gradient."""
        return any(
            isinstance(stage, CollectiveStage)
            or (isinstance(stage, LibraryStage) and stage.distribution is not Distribution.LOCAL)
            for stage in self.stages
        )

    @cached_property
    def has_conditional_stages(self) -> bool:
        return any(isinstance(stage, LibraryStage) and stage.predicate for stage in self.stages)

    def __str__(self) -> str:
        phases = ["\n".join(map(str, phase)) for phase in self.phases]
        return "\n-- all tensors reach this point --\n".join(phases)
