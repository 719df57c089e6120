"""The executors of the stages that work on a batch's temporaries as a whole: library ops and collectives."""

from collections.abc import Sequence

from talweg.backends.interface import Array, RuntimeInputs
from talweg.backends.linear_algebra import apply_library_op
from talweg.compiler.buffer import BufferSpec
from talweg.compiler.schedule import CollectiveStage, Distribution, LibraryStage
from talweg.engine.array_adapter import Communicator, ShardedStack
from talweg.engine.buffer_table import BufferTable, StepArrays
from talweg.engine.geometry import get_mesh_dims
from talweg.graph.node import Node
from talweg.graph.op import Op
from talweg.graph.shape import Dim, is_aligned


class _WorkspaceExecutor:
    def __init__(self, table: BufferTable, communicator: Communicator | None) -> None:
        self._table = table
        self._adapter = table.context.adapter
        self._communicator = communicator
        self._arrays = table.workspace.arrays
        self._geometry = table.entries[0].spec.geometry

    def update_addresses(self) -> None:
        """Do nothing: temporaries never move."""

    def _find_mesh_dims(self, dims: set[Dim] | frozenset[Dim]) -> list[int]:
        mesh_dims = get_mesh_dims(self._table.sharding, self._geometry.roles)
        return [mesh_dim for mesh_dim, dim in mesh_dims.items() if dim in dims]

    def _all_reduce(self, arrays: list[Array], mesh_dims: list[int]) -> None:
        assert self._communicator and self._table.sharding
        self._communicator.all_reduce(arrays, self._table.sharding, mesh_dims)


class CollectiveExecutor(_WorkspaceExecutor):
    def __init__(self, stage: CollectiveStage, table: BufferTable, communicator: Communicator | None) -> None:
        super().__init__(table, communicator)
        self._buffers = stage.buffers
        self._mesh_dims = self._find_mesh_dims(stage.dims)

    def run_stage(self, step: StepArrays, inputs: RuntimeInputs) -> Sequence[float]:
        with self._adapter.use_execution_context():
            self._all_reduce([self._arrays[buffer] for buffer in self._buffers], self._mesh_dims)
        return ()


class LibraryExecutor(_WorkspaceExecutor):
    """Runs library ops on a bucket of same-shape tensors, as one stack of matrices."""

    def __init__(self, stage: LibraryStage, table: BufferTable, communicator: Communicator | None) -> None:
        super().__init__(table, communicator)
        self._stage = stage
        self._dtype = stage.buffers[0].dtype
        is_local = stage.distribution is Distribution.LOCAL
        self._mesh_dims = [] if is_local else self._find_mesh_dims({Dim.ROWS, Dim.COLUMNS})
        self._gathered_count = len(table.entries)  # the tensors that this rank processes
        self._local_stacks = {
            buffer: self._view_as_matrices(self._arrays[buffer], buffer, len(table.entries))
            for buffer in stage.buffers
            if not self._is_sharded(buffer)
        }
        self._outputs = {node: self._local_stacks.get(buffer) for buffer, node in stage.stores.items()}

    def run_stage(self, step: StepArrays, inputs: RuntimeInputs) -> Sequence[float]:
        with self._adapter.use_execution_context():
            if self._is_needed(step):
                self._run_operations(step)
        return ()

    def _run_operations(self, step: StepArrays) -> None:
        values: dict[Node, Array] = {}
        for node in self._stage.nodes:
            if node.op is Op.LOAD:
                values[node] = self._load_stack(node.attr, step)
            else:
                # On a GPU, the result of Newton-Schulz iterations is float16.
                args = [self._adapter.cast(values[arg], self._dtype) for arg in node.args]
                values[node] = apply_library_op(node, args, self._adapter, self._outputs.get(node))
        for buffer, node in self._stage.stores.items():
            if values[node] is not self._outputs[node]:
                self._store_stack(buffer, values[node])

    def _is_needed(self, step: StepArrays) -> bool:
        """Evaluate the stage's predicate. On a GPU this synchronizes."""
        if self._stage.predicate is None:
            return True
        flags = self._arrays[self._stage.predicate]
        flag_count = (flags if len(step.rows) == len(flags) else flags[step.rows]).sum()
        if self._mesh_dims:  # all ranks must agree
            flag_count = flag_count.reshape(1)
            self._all_reduce([flag_count], self._mesh_dims)
        return bool(flag_count)

    def _is_sharded(self, buffer: BufferSpec) -> bool:
        return bool(self._mesh_dims) and is_aligned(buffer.shape)

    def _describe_stack(self, buffer: BufferSpec) -> ShardedStack:
        assert self._table.sharding
        return ShardedStack(
            shape=(len(self._table.entries), *self._geometry.get_array_shape(buffer.shape, is_local=False)),
            sharding=self._table.sharding,
            kept_dims=self._geometry.get_kept_dims(buffer.shape),
            mesh_dims=self._mesh_dims,
            has_owners=self._stage.distribution is Distribution.OWNER,
        )

    def _view_as_matrices(self, array: Array, buffer: BufferSpec, tensor_count: int) -> Array:
        """Return `tensor_count` whole instances of `buffer` with shape (count, rows, columns)."""
        rows, columns = (self._geometry.get_size(dim, is_local=False) for dim in buffer.shape)
        return array.reshape(tensor_count * self._geometry.get_size(Dim.BATCH, is_local=True), rows, columns)

    def _load_stack(self, buffer: BufferSpec, step: StepArrays) -> Array:
        """Return the whole matrices of `buffer` that this rank processes."""
        tensor_count = len(self._table.entries)
        if len(step.rows) < tensor_count:  # no kernel has written the rows without a gradient
            for row in set(range(tensor_count)).difference(step.rows):
                self._table.workspace.get_view(buffer, row)[...] = 0
        if buffer in self._local_stacks:
            return self._local_stacks[buffer]
        assert self._communicator
        shard_shape = self._geometry.get_array_shape(buffer.shape, is_local=True)
        shards = self._arrays[buffer].reshape(tensor_count, *shard_shape)
        tensors = self._communicator.gather_stack(shards, self._describe_stack(buffer))
        self._gathered_count = len(tensors)
        return self._view_as_matrices(tensors, buffer, len(tensors))

    def _store_stack(self, buffer: BufferSpec, matrices: Array) -> None:
        if self._is_sharded(buffer):
            assert self._communicator
            geometry = self._geometry
            global_shape = geometry.get_array_shape(buffer.shape, is_local=False)
            sizes = zip(geometry.roles, geometry.local_shape, global_shape)
            tensor_shape = [local_size if role is Dim.BATCH else size for role, local_size, size in sizes]
            tensors = matrices.reshape(self._gathered_count, *tensor_shape)
            matrices = self._communicator.scatter_stack(tensors, self._describe_stack(buffer))
        self._adapter.write(self._arrays[buffer].reshape(matrices.shape), matrices)
