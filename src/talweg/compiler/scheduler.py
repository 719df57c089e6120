"""The pass that splits a graph into stages.

A *boundary* is a node whose result passes through memory: a reduction, a library op or a materialized
value. Each is computed as late as its consumers allow, so that it shares a pass with other work and its
temporary is short-lived. The weight and the state are stored last, so every stage reads their old values.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from talweg.compiler.analysis import find_boundaries, find_conditions
from talweg.compiler.buffer import BufferSpec, Lifetime
from talweg.compiler.kernel import Reduction, build_kernel
from talweg.compiler.materialization import get_iteration_shape, has_block_buffers, materialize
from talweg.compiler.schedule import KernelStage, LibraryStage, Schedule, Stage, StepGraph
from talweg.graph.node import InputRef, Node, as_float, make_leaf, replace_args, topological_sort
from talweg.graph.op import BOUNDARY_OPS, LIBRARY_OPS, Op
from talweg.graph.shape import ELEMENT, SCALAR, Shape, count_dims


class Position(NamedTuple):
    """When a node is computed. The last level of each phase is 0, and earlier ones are negative."""

    phase: int
    level: int


class _KernelKey(NamedTuple):
    shape: Shape
    has_block_buffers: bool
    condition_id: int


@dataclass
class _KernelParts:
    condition: Node | None = None
    stores: dict[BufferSpec, Node] = field(default_factory=dict)
    reductions: list[Reduction] = field(default_factory=list)


def build_schedule(graph: StepGraph) -> Schedule:
    """Schedule a graph that `insert_temporaries` has prepared."""
    return _Scheduler(graph).build_schedule()


def count_global_depths(nodes: list[Node]) -> dict[Node, int]:
    """Return for each of the sorted `nodes` the longest chain of global sums that ends in it."""
    depths: dict[Node, int] = {}
    for node in nodes:
        depths[node] = max((depths[arg] for arg in node.args), default=0) + (node.op is Op.GLOBAL_SUM)
    return depths


class _Scheduler:
    def __init__(self, graph: StepGraph) -> None:
        self._graph = graph
        conditions = {node: test for node, test in find_conditions(graph.roots).items() if test is not None}
        # For each conditional library op, the temporary that tells the host whether to run it.
        self._flags = {
            node: materialize(as_float(condition))
            for node, condition in conditions.items()
            if node.op in LIBRARY_OPS
        }
        # A kernel whose results only one branch needs tests the condition itself, if it needs no other stage.
        self._kernel_conditions = {
            node: condition
            for node, condition in conditions.items()
            if node.op in (Op.MATERIALIZE, Op.SUM) and not find_boundaries([condition])
        }
        # A flag is listed before the ops that it controls, as an argument would be.
        nodes = topological_sort([*self._flags.values(), *graph.roots])
        self._boundaries = [node for node in nodes if node.op in BOUNDARY_OPS]
        self._depths = count_global_depths(nodes)
        self._last = Position(max(self._depths.values(), default=0), 0)
        self._buffers = {
            node: self._create_temporary(node, index)
            for index, node in enumerate(self._boundaries)
            if node.op is not Op.GLOBAL_SUM
        }
        self._lowered: dict[Node, Node] = {}  # each node, with boundaries replaced by loads of their results
        for node in nodes:
            self._lowered[node] = self._lower_node(node)
        self._positions: dict[Node, Position] = {}

    def _create_temporary(self, node: Node, index: int) -> BufferSpec:
        dtype = "float64" if node.op is Op.SUM or not node.symbolic_shape else self._graph.precision
        name = f"%{'value' if node.op is Op.MATERIALIZE else node.op}{index}"
        return BufferSpec(name, dtype, node.symbolic_shape, lifetime=Lifetime.TEMPORARY)

    def _lower_node(self, node: Node) -> Node:
        if node.op is Op.GLOBAL_SUM:
            return make_leaf(Op.INPUT, InputRef("global_sum", node.attr, is_global=True))
        if node.op in BOUNDARY_OPS:
            return self._buffers[node].load()
        return replace_args(node, [self._lowered[arg] for arg in node.args])

    def build_schedule(self) -> Schedule:
        graph = self._graph
        self._assign_positions()
        self._merge_sum_passes()
        phases: list[list[Stage]] = [[] for _ in range(self._last.phase + 1)]
        for position in sorted({*self._positions.values(), self._last}):
            nodes = [node for node in self._boundaries if self._positions[node] == position]
            phases[position.phase] += self._build_library_stages(nodes)
            phases[position.phase] += self._build_kernel_stages(nodes, position)

        global_kernel = None
        if graph.global_stores:
            stores = {buffer: self._lowered[node] for buffer, node in graph.global_stores.items()}
            predicate = self._get_predicate(self._last)
            global_kernel = build_kernel(f"{graph.name}_global", "float64", stores, (), predicate, SCALAR)
        outputs = {name: self._buffers[node] for name, node in graph.outputs.items()}
        return Schedule(tuple(map(tuple, phases)), outputs, global_kernel)

    def _assign_positions(self) -> None:
        """Walk from the stores back to the leaves, and place each boundary just before its first use."""
        global_sums = {
            tuple(map(id, node.args)): node for node in self._boundaries if node.op is Op.GLOBAL_SUM
        }
        for node in self._graph.outputs.values():
            # An output shares the pass of a global sum of the same terms, which runs even on a skipped step.
            global_sum = global_sums.get(tuple(map(id, node.args)))
            position = self._last if global_sum is None else self._get_global_position(global_sum)
            self._limit_position(node, position)
        for node in find_boundaries(self._graph.stores.values()):
            self._limit_position(node, Position(self._last.phase, -1))
        pending = True
        while pending:  # one round is enough, unless a flag depends on a conditional library op
            previous_positions = dict(self._positions)
            for node in reversed(self._boundaries):
                if node.op is Op.GLOBAL_SUM:
                    self._positions[node] = self._get_global_position(node)
                if node in self._positions:
                    self._position_dependencies(node)
            pending = self._positions != previous_positions

    def _merge_sum_passes(self) -> None:
        """Remove each pass whose sums an earlier pass over the same shape can all compute."""
        passes: dict[tuple[Position, _KernelKey], list[Node]] = defaultdict(list)
        for node in sorted(self._boundaries, key=self._positions.__getitem__):
            if node.op not in LIBRARY_OPS:
                passes[self._positions[node], self._get_kernel_key(node)].append(node)
        for (position, key), nodes in list(passes.items()):
            if position == self._last or any(node.op is not Op.SUM for node in nodes):
                continue
            dependencies = find_boundaries([arg for node in nodes for arg in node.args])
            earlier_positions = [
                other
                for other, other_key in passes
                if other_key == key
                and other.phase == position.phase
                and other < position
                and all(self._positions[dependency] < other for dependency in dependencies)
            ]
            if earlier_positions:
                self._positions |= dict.fromkeys(passes.pop((position, key)), max(earlier_positions))

    def _get_kernel_key(self, node: Node) -> _KernelKey:
        """There is one kernel per shape and condition. 8-bit state is kept apart from axis indexing."""
        shape = self._get_kernel_shape(get_iteration_shape(node))
        return _KernelKey(shape, has_block_buffers(list(node.args)), id(self._kernel_conditions.get(node)))

    def _get_kernel_shape(self, shape: Shape) -> Shape:
        """Return the shape of the kernel that computes values of `shape`."""
        return ELEMENT if shape and self._graph.matrix_size else shape

    def _get_global_position(self, node: Node) -> Position:
        """Return the earliest position of a global sum, so that it is the same for every tensor."""
        return Position(self._depths[node] - 1, 0)

    def _position_dependencies(self, node: Node) -> None:
        phase, level = self._positions[node]
        flags = [self._flags[node]] if node in self._flags else []
        for dependency in find_boundaries([*node.args, *flags]):
            is_same_stage = {node.op, dependency.op} <= LIBRARY_OPS and self._has_same_flag(node, dependency)
            self._limit_position(dependency, Position(phase, level if is_same_stage else level - 1))

    def _has_same_flag(self, first: Node, second: Node) -> bool:
        return self._flags.get(first) is self._flags.get(second)

    def _limit_position(self, node: Node, latest: Position) -> None:
        self._positions[node] = min(self._positions.get(node, latest), latest)

    def _build_library_stages(self, nodes: list[Node]) -> list[LibraryStage]:
        nodes_by_flag = defaultdict(list)
        for node in nodes:
            if node.op in LIBRARY_OPS:
                nodes_by_flag[self._flags.get(node)].append(node)
        return [self._build_library_stage(members, flag) for flag, members in nodes_by_flag.items()]

    def _build_library_stage(self, members: list[Node], flag: Node | None) -> LibraryStage:
        values: dict[Node, Node] = {}
        for node in members:
            values[node] = replace_args(node, [values.get(arg, self._lowered[arg]) for arg in node.args])
        other_operands = [arg for node in self._boundaries if node not in values for arg in node.args]
        used_later = set(find_boundaries([*other_operands, *self._graph.stores.values()]))
        stores = {self._buffers[node]: value for node, value in values.items() if node in used_later}
        return LibraryStage(stores, None if flag is None else self._buffers[flag])

    def _build_kernel_stages(self, nodes: list[Node], position: Position) -> list[KernelStage]:
        kernels: dict[_KernelKey, _KernelParts] = defaultdict(_KernelParts)
        for node in nodes:
            if node.op in LIBRARY_OPS:
                continue
            parts = kernels[self._get_kernel_key(node)]
            parts.condition = self._kernel_conditions.get(node)
            operands = tuple(self._lowered[arg] for arg in node.args)
            if node.op is Op.MATERIALIZE:
                parts.stores[self._buffers[node]] = operands[0]
            else:
                parts.reductions.append(Reduction(operands, self._buffers.get(node, node.attr)))
        if position == self._last:
            return self._build_final_stages(kernels)
        return [self._build_kernel_stage(key.shape, parts, position) for key, parts in kernels.items()]

    def _build_final_stages(self, kernels: dict[_KernelKey, _KernelParts]) -> list[KernelStage]:
        parts_by_shape: dict[Shape, _KernelParts] = defaultdict(_KernelParts)
        for key, parts in kernels.items():
            parts_by_shape[key.shape].reductions += parts.reductions
        stores = {buffer: self._lowered[node] for buffer, node in self._graph.stores.items()}
        for buffer, value in stores.items():
            if buffer.shape:
                parts_by_shape[self._get_kernel_shape(buffer.shape)].stores[buffer] = value
        # A kernel may read the old state of a smaller shape, so larger shapes go first and scalars last.
        shapes = sorted(parts_by_shape, key=count_dims, reverse=True)
        scalar_stores = {buffer: value for buffer, value in stores.items() if not buffer.shape}
        parts_by_shape[shapes[-1]].stores |= scalar_stores
        return [self._build_kernel_stage(shape, parts_by_shape[shape], self._last) for shape in shapes]

    def _build_kernel_stage(self, shape: Shape, parts: _KernelParts, position: Position) -> KernelStage:
        precision = self._graph.precision if count_dims(shape) == 2 else "float64"
        predicate = self._get_predicate(position)
        if parts.condition is not None:
            predicate = parts.condition if predicate is None else predicate & parts.condition
        matrix_size = self._graph.matrix_size if shape else None
        name = self._graph.name
        kernel = build_kernel(name, precision, parts.stores, parts.reductions, predicate, shape, matrix_size)
        return KernelStage(kernel)

    def _get_predicate(self, position: Position) -> Node | None:
        """Return the step's predicate, if it is known at `position`."""
        predicate = self._graph.predicate
        if predicate is None or position.phase < self._depths[predicate]:
            return None
        return self._lowered[predicate]
