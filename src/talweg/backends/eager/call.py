"""The arguments of the eager backend."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from talweg.backends.interface import Array, ArrayOps, RuntimeInputs, TensorTable
from talweg.compiler.kernel import Kernel


class EagerCall(NamedTuple):
    """The arguments of one run of a kernel.

    Attributes:
        arrays: For each buffer name, the array of each tensor. Elements are numbered in row-major order.
            If the kernel uses axes, each array has the shape (batch, rows, columns), with ones where
            it is broadcast.
        is_plain: Whether the arrays are plain, share no memory and need no derivative. They can then be
            concatenated, sliced, and passed as `out`.
    """

    kernel: Kernel
    table: TensorTable
    arrays: Mapping[str, Sequence[Array]]
    inputs: RuntimeInputs
    array_ops: ArrayOps
    is_plain: bool = False

    @property
    def compute_device(self) -> str:
        """The device of the element part. Apple's GPUs have no float64."""
        lacks_precision = self.kernel.precision == "float64" and self.table.device.startswith("mps")
        return "cpu" if lacks_precision else self.table.device
