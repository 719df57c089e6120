"""What the engine gives a backend, and what it expects back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from talweg.compiler.kernel import Kernel
from talweg.graph.context import GLOBAL_INPUT_COUNT
from talweg.graph.node import InputRef

type Array = Any
"""A NumPy array or a torch tensor."""
type IntArray = NDArray[np.int64]
type Addresses = Mapping[str, Sequence[int] | IntArray]
"""For each buffer name, the address of each tensor's instance of that buffer."""

NO_GRADIENT = -1
"""The gradient address of a tensor that a kernel must skip. (0 is the address of an empty tensor.)"""


class RuntimeInputs:
    """The numbers that may change on every step: first the global inputs, then each group's hyperparameters.

    Attributes:
        values: All the numbers. The array is rewritten in place.
        tensors: By index, the tensors that replace entries of `values`, because they are on an accelerator
            or need a derivative.
    """

    def __init__(self, group_count: int = 1, option_count: int = 0) -> None:
        self.values = np.zeros(GLOBAL_INPUT_COUNT + group_count * option_count)
        self.address: int = self.values.ctypes.data
        self.tensors: dict[int, Array] = {}
        self._option_count = option_count

    def get_group_offset(self, group_index: int) -> int:
        return GLOBAL_INPUT_COUNT + group_index * self._option_count

    def set_value(self, index: int, value: float | Array) -> None:
        if type(value) is not float:
            self.tensors[index] = value
            return
        self.values[index] = value
        if self.tensors:
            self.tensors.pop(index, None)


def get_input_index(reference: InputRef, group_offset: int) -> int:
    """Return the index in `RuntimeInputs.values` of an input of the group at `group_offset`."""
    return reference.input_index + (0 if reference.is_global else group_offset)


class TensorTable(NamedTuple):
    """The tensors that a kernel runs over.

    Attributes:
        extents: For each tensor, the kernel's loop bounds (batch, rows, columns).
        group_offsets: For each tensor, where its hyperparameters start in `RuntimeInputs.values`.
        parameter_indices: For each tensor, its index among all the optimizer's parameters.
        sparse_rows: For one matrix and an untiled kernel on the llvm backend, the distinct rows to process.
            The gradient then holds only those rows.
    """

    device: str
    extents: IntArray
    group_offsets: Sequence[int]
    parameter_indices: Sequence[int]
    sparse_rows: IntArray | None = None


class ThreadPool(Protocol):
    """The host threads that a step may use."""

    gomp_parallel_address: int
    """The address of `GOMP_parallel` in the OpenMP runtime whose threads are already spinning, or 0."""

    def get_thread_count(self) -> int: ...


class BoundKernel(Protocol):
    """A compiled kernel with the tables of its tensors. Their buffers are dense, in one element order."""

    def set_addresses(self, addresses: Addresses) -> None:
        """Set the address of every buffer. The caller keeps that memory alive."""

    def __call__(self, gradient_addresses: Sequence[int], inputs: RuntimeInputs) -> Sequence[float | Array]:
        """Run the kernel, and return the totals of its `global_indices`.

        On an accelerator the work is only queued, and each total is a tensor on that device.
        """


class Backend(Protocol):
    """A module that compiles kernels."""

    def get_unsupported_reason(self, device: str) -> str | None:
        """Return why the backend cannot run on `device`, or None if it can."""

    def bind_kernel(self, kernel: Kernel, table: TensorTable, thread_pool: ThreadPool) -> BoundKernel: ...


class ArrayOps(Protocol):
    """The operations of an array library that the eager backend and the library stages use."""

    xp: Any
    """Its namespace, for the functions that NumPy and torch spell alike."""

    def cast(self, array: Array, dtype: str) -> Array: ...

    def read(self, array: Array, dtype: str, device: str) -> Array:
        """Like `cast`, for an array that is about to be overwritten and is needed on `device`."""

    def write(self, target: Array, source: Array) -> None: ...

    def fill(self, targets: Sequence[Array], value: Array) -> None:
        """Write the scalar `value` to each of `targets`."""

    def get_foreach_function(self, name: str, /) -> Callable[..., Any] | None:
        """Return the operation on lists of arrays that has torch's `name`, or None if there is none."""

    def is_contiguous(self, array: Array, /) -> bool:
        """Return whether `array` is dense and row-major."""

    def concatenate(self, arrays: Sequence[Array], /) -> Array:
        """Return the elements of `arrays` in one flat array."""

    def scatter(self, targets: Sequence[Array], concatenated: Array) -> None:
        """Invert `concatenate`, writing to `targets`."""

    def repeat(self, values: NDArray[Any], counts: Sequence[int], device: Any) -> Array:
        """Return each of `values` as many times as `counts` says."""

    def multiply_stacks(self, left: Array, right: Array, out: Array | None = None) -> Array:
        """Return `left @ right` for stacks of matrices, in `out` if it is given."""

    def evaluate_quadratic(self, matrices: Array, a: float, b: float, c: float) -> Array:
        """Return aI + bA + cA² for each square matrix A of a stack."""

    def get_iteration_dtype(self, array: Array) -> str:
        """Return the fastest dtype on the device of `array` that is accurate enough to orthogonalize it."""
