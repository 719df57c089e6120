"""What the engine needs from an array library."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from talweg.backends.interface import Array, ArrayOps, ThreadPool
from talweg.engine.geometry import Geometry
from talweg.engine.layout import Layout, MemoryKind, Sharding
from talweg.graph.shape import Shape

type LayoutGuard = Callable[[list[Array]], list[int] | None]
"""Returns the addresses of some arrays if they have the layouts of those it was created from, else None."""

type PartialSum = tuple[Sharding | None, int, float | Array]
"""One batch's part of a global sum: the sharding of its tensors, the index of the sum, and the value."""


class Interception(IntEnum):
    """Whether something is observing the library's operations, and would miss a compiled kernel."""

    NONE = 0
    OBSERVED = 1  # as by an operation counter
    TRACED = 2  # recorded into a graph


class ShardedStack(NamedTuple):
    """Describes a stack of same-shape sharded tensors, whose first dimension is not sharded.

    Attributes:
        shape: The global shape, the stack's dimension included.
        sharding: That of the parameter.
        kept_dims: The parameter's dimensions that the tensors have too.
        mesh_dims: The mesh dimensions along which to make the tensors whole.
        has_owners: Whether each tensor is whole on one rank, and not on all.
    """

    shape: tuple[int, ...]
    sharding: Sharding
    kept_dims: tuple[int, ...]
    mesh_dims: list[int]
    has_owners: bool


class Communicator(Protocol):
    """The collective operations of a job. Every rank must make the same calls."""

    def reduce_global_sums(
        self, partials: Sequence[PartialSum], indices: Sequence[int]
    ) -> Sequence[float | Array]:
        """Return the global sums of `indices`, in which each element of the model counts once."""

    def all_reduce(self, arrays: Sequence[Array], sharding: Sharding, mesh_dims: Sequence[int]) -> None:
        """Sum flat `arrays` in place over `mesh_dims`."""

    def gather_stack(self, shards: Array, stack: ShardedStack) -> Array:
        """Return the whole tensors that this rank is to process, given its shards of all of them."""

    def scatter_stack(self, tensors: Array, stack: ShardedStack) -> Array:
        """Invert `gather_stack`."""


class ArrayAdapter(ArrayOps, ThreadPool, Protocol):
    """NumPy or torch."""

    is_state_private: bool
    """Whether users cannot reach the state, so that it need not be checked on each step."""

    def get_state_key(self, weight: Array, parameter_index: int) -> Hashable:
        """Return the key of a weight's state."""

    def is_array(self, value: Any) -> bool: ...

    def is_trainable(self, weight: Array) -> bool:
        """Return whether `weight` is expected to receive gradients."""

    def must_stay_tensor(self, hyperparameter: Array) -> bool:
        """Return whether converting it to a float would lose its derivative or synchronize a GPU."""

    def get_layout(self, array: Array) -> Layout: ...

    def get_addresses(self, arrays: Sequence[Array]) -> list[int]:
        """Return the address of each array's local memory, or 0 if it has none."""

    def get_local_view(self, array: Array) -> Array:
        """Return a view of this process's part of `array`, with complex numbers as pairs."""

    def create_guard(self, arrays: Sequence[Array]) -> LayoutGuard: ...

    def permute_dims(self, array: Array, order: tuple[int, ...]) -> Array: ...

    def from_numpy(self, values: NDArray[Any], device: str) -> Array: ...

    def create_zeros(self, shape: tuple[int, ...], dtype: str, device: str) -> Array: ...

    def create_scalar(self, value: float, device: str) -> Array:
        """Return `value` as a float64 array with no dimensions, without synchronizing `device`."""

    def clone(self, array: Array, /) -> Array:
        """Return a copy of the dense `array` that has the same layout."""

    def create_zeros_like(self, weight: Array, dtype: str) -> Array:
        """Return an array whose layout is `to_dense_layout(get_layout(weight), dtype)`."""

    def create_template(self, weight: Array, geometry: Geometry, shape: Shape) -> Array:
        """Return an uninitialized row-major array for a buffer of `shape`, sharded as `weight` implies."""

    def copy_like(self, weight: Array, source: Array, dtype: str) -> Array:
        """Return the values of `source` in an array like that of `create_zeros_like`."""

    def copy_into(self, target: Array, source: Array) -> None:
        """Copy `source`, whatever its layout and sharding, into the dense array `target`."""

    def coalesce_sparse(self, sparse: Array, /) -> tuple[Array, Array, Array]:
        """Return `sparse` with each entry listed once, and then its indices and its row-major values."""

    def gather_entries(self, array: Array, indices: Array, /) -> Array:
        """Return a row-major copy of the entries of `array` at the `indices` of a sparse array."""

    def scatter_entries(self, array: Array, indices: Array, entries: Array, /) -> None:
        """Invert `gather_entries`."""

    def create_alias(self, array: Array, /) -> Array:
        """Return a separate array object that has the values of `array`, sharing its memory if possible."""

    def get_version(self, array: Array, /) -> int | None:
        """Return the number of in-place writes to `array`, or None if the library does not count them."""

    def increment_versions(self, arrays: Sequence[Array]) -> None:
        """Record that a compiled kernel has changed `arrays`."""

    def create_communicator(self, weights: Sequence[Array], has_global_sums: bool) -> Communicator | None:
        """Return the communicator for `weights`, or None if there is only one process."""

    def is_capturing(self) -> bool:
        """Return whether a CUDA graph is being captured."""

    def get_interception(self) -> Interception: ...

    def use_execution_context(self, is_differentiable: bool = False) -> AbstractContextManager[Any]:
        """Return the context in which the engine calls the library's own operations."""


def to_memory_order(adapter: ArrayAdapter, array: Array, weight_layout: Layout) -> Array:
    """Return a view for the eager backend, with its elements in the order in which a kernel visits them."""
    array = adapter.get_local_view(array)
    order = weight_layout.dim_order
    if weight_layout.memory_kind is MemoryKind.SUBCLASS or list(order) == sorted(order):
        return array
    return adapter.permute_dims(array, order)


def add_partial_sums(partials: Iterable[PartialSum], index: int) -> float | Array:
    """Add the parts of the global sum `index`. They are floats, or tensors on any devices."""
    total: float | Array = None
    for _, partial_index, value in partials:
        if partial_index != index:
            continue
        is_on_accelerator = str(getattr(total, "device", "cpu")) != "cpu"
        if is_on_accelerator and not isinstance(value, float):
            value = value.to(total.device)  # type: ignore[union-attr]
        total = value if total is None else total + value
    return 0.0 if total is None else total
