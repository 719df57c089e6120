"""The concrete sizes behind a rule's symbolic shapes, for one parameter."""

import math
from typing import NamedTuple

from talweg.engine.layout import Sharding
from talweg.graph.shape import ELEMENT, Dim, Shape, is_aligned


def assign_roles(ndim: int, flatten: bool) -> tuple[Dim, ...]:
    """Return the symbolic dimension to which each of a parameter's `ndim` dimensions belongs."""
    if ndim < 2:
        return (Dim.COLUMNS,) * ndim
    if flatten:
        return (Dim.ROWS,) + (Dim.COLUMNS,) * (ndim - 1)
    return (Dim.BATCH,) * (ndim - 2) + ELEMENT


def get_mesh_dims(sharding: Sharding | None, roles: tuple[Dim, ...]) -> dict[int, Dim]:
    """Return the symbolic dimension that each splitting mesh dimension splits."""
    tensor_dims = sharding.tensor_dims if sharding else ()
    return {mesh_dim: roles[dim] for mesh_dim, dim in enumerate(tensor_dims) if dim is not None}


class Geometry(NamedTuple):
    """A parameter seen as a stack of matrices.

    Attributes:
        shape: The parameter's global shape.
        local_shape: The shape of this process's shard.
        roles: For each dimension, the symbolic dimension to which it belongs.
    """

    shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    roles: tuple[Dim, ...]

    def get_size(self, dim: Dim, is_local: bool) -> int:
        sizes = self.local_shape if is_local else self.shape
        return math.prod(size for size, role in zip(sizes, self.roles) if role is dim)

    def get_axis_size(self, axis: int | None) -> int:
        """Return the global size of a negative `axis` of the rule, or the element count for None."""
        if axis is None:
            return math.prod(self.shape)
        return self.get_size(ELEMENT[axis], is_local=False) if axis >= -2 else self.shape[axis]

    def get_extents(self, shape: Shape) -> tuple[int, int, int]:
        """Return the (batch, rows, columns) of this process's instance of a buffer of `shape`."""
        if not shape:
            return 1, 1, 1
        rows, columns = (self.get_size(dim, is_local=is_aligned(shape)) for dim in shape)
        return self.get_size(Dim.BATCH, is_local=True), rows, columns

    def get_kept_dims(self, shape: Shape) -> tuple[int, ...]:
        """Return the parameter's dimensions that a buffer of `shape` has too, sharded in the same way."""
        kept_roles = (Dim.BATCH, *shape) if is_aligned(shape) else (Dim.BATCH,)
        return tuple(dim for dim, role in enumerate(self.roles) if role in kept_roles)

    def get_array_shape(self, shape: Shape, is_local: bool) -> tuple[int, ...]:
        """Return the shape of the array that holds a buffer of `shape`."""
        sizes = self.local_shape if is_local else self.shape
        kept_dims = self.get_kept_dims(shape)
        if is_aligned(shape):
            return tuple(size if dim in kept_dims else 1 for dim, size in enumerate(sizes))
        return (*(sizes[dim] for dim in kept_dims), *(self.get_size(dim, is_local=False) for dim in shape))
