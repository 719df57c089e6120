"""The annotations that declare a rule's state."""

from enum import Enum
from typing import Annotated

from talweg.graph import shape
from talweg.graph.node import Node


class StateKind(Enum):
    """The shape of a state, and whether it may be compressed."""

    FULL_PRECISION = "Value", shape.ELEMENT, "never narrower than float32"
    MOMENT = "Moment", shape.ELEMENT, "signed, may be compressed"
    SQUARE = "Square", shape.ELEMENT, "non-negative, may be compressed"
    SCALAR = "Scalar", shape.SCALAR, "one float64 per tensor"
    GLOBAL = "Global", shape.SCALAR, "one float64 for the whole optimizer"
    PER_ROW = "PerRow", shape.PER_ROW, "one number per row"
    PER_COLUMN = "PerColumn", shape.PER_COLUMN, "one number per column"
    ROW_MATRIX = "RowMatrix", shape.ROW_MATRIX, "a matrix of rows × rows"
    COLUMN_MATRIX = "ColumnMatrix", shape.COLUMN_MATRIX, "a matrix of columns × columns"

    def __init__(self, annotation: str, state_shape: shape.Shape, description: str) -> None:
        self.annotation = annotation
        self.shape = state_shape
        self.description = description

    @property
    def is_compressible(self) -> bool:
        return self in (StateKind.MOMENT, StateKind.SQUARE)


Moment = Annotated[Node, StateKind.MOMENT]
"""State that is signed and noisy. `state_dtype` may compress it."""
Square = Annotated[Node, StateKind.SQUARE]
"""State that is non-negative and used as a divisor. `state_dtype` may compress it, but never to zero."""
Scalar = Annotated[Node, StateKind.SCALAR]
"""State that is one float64 per tensor."""
Global = Annotated[Node, StateKind.GLOBAL]
"""State that is one float64 for the whole optimizer. It may depend on `global_sum` and hyperparameters.

It is updated on every step that is not skipped, even if no parameter has a gradient.
"""
PerRow = Annotated[Node, StateKind.PER_ROW]
"""State with the shape of `sum(x, axis=-1)`."""
PerColumn = Annotated[Node, StateKind.PER_COLUMN]
"""State with the shape of `sum(x, axis=-2)`."""
RowMatrix = Annotated[Node, StateKind.ROW_MATRIX]
"""State with the shape of `x @ x.T`."""
ColumnMatrix = Annotated[Node, StateKind.COLUMN_MATRIX]
"""State with the shape of `x.T @ x`."""
