"""Validating user input, and converting it to the plain arrays that the engine requires."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy import ndarray

from talweg.arrays.adapter import Array

# NumPy's type codes for the dtypes that have kernels.
_REAL_TYPE_CODES = "efd"
_COMPLEX_TYPE_CODES = "FD"
_SUPPORTED_TYPE_CODES = _REAL_TYPE_CODES + _COMPLEX_TYPE_CODES


def validate_integer(name: str, value: Any, minimum: int = 1) -> int:
    """Return the argument `name` as an int. A float with an integer value, such as 1e4, is accepted.

    Raises:
        TypeError: If `value` is not an integer, or is a bool.
        ValueError: If `value` is less than `minimum`.
    """
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value).is_integer():
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value!r}")
    return int(value) if isinstance(value, Integral) else int(float(value))


def as_float_array(value: Any, name: str) -> Array:
    """Convert the numeric value `name` to a plain array of real or complex floats, copying only if needed.

    Raises:
        TypeError: If `value` is not numeric, or has masked entries.
        ValueError: If `value` is ragged.
    """
    if isinstance(value, ndarray) and type(value) is not ndarray and np.ma.is_masked(value):
        raise TypeError(f"{name} has masked entries, whose values are undefined; call .filled(0) on it")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not an array of numbers: {error}") from None
    if array.dtype.char in _SUPPORTED_TYPE_CODES:
        return array
    if array.dtype.kind not in "biufc":
        actual = f"dtype {array.dtype}" if array is value else type(value).__name__
        raise TypeError(f"{name} must be a dense array of numbers, got {actual}")
    return array.astype(complex if array.dtype.kind == "c" else float)


def validate_weight(value: Any, name: str) -> Array:
    """Return a plain `ndarray` view of the weight `name`.

    Raises:
        TypeError: If `value` is not an array of a supported dtype, or is a masked array.
        ValueError: If `value` is read-only.
    """
    if not issubclass(type(value), ndarray):
        raise TypeError(
            f"{name} must be a NumPy array, to be updated in place, got {type(value).__name__}; "
            "wrap numbers in np.array(..., dtype=float)"
        )
    if type(value) is not ndarray and np.ma.isMaskedArray(value):
        raise TypeError(f"{name} is a masked array, and a step would ignore its mask; pass its .data")
    if value.dtype.char not in _SUPPORTED_TYPE_CODES:
        raise TypeError(
            f"{name} has dtype {value.dtype}, but only floats of 16, 32 or 64 bits can be optimized; "
            "convert it with .astype(float)"
        )
    if not value.flags.writeable:
        raise ValueError(f"{name} is read-only, so it cannot be updated in place; pass a copy")
    return np.asarray(value)


class GradientConverter:
    """Converts gradients to arrays that kernels can read. The engine checks their shapes.

    Args:
        weights: The weights, as `validate_weight` returns them.
        paths: The path of each weight, for error messages.
    """

    def __init__(self, weights: Sequence[Array], paths: Sequence[str]) -> None:
        self._weights = weights
        self._paths = paths
        self._accepted_dtypes = [_get_gradient_dtypes(weight) for weight in weights]

    def convert_gradients(self, gradients: list[Any]) -> list[Array | None]:
        """Convert the items of `gradients` in place, and return the list."""
        index = 0
        for dtypes in self._accepted_dtypes:
            gradient = gradients[index]
            if type(gradient) is not ndarray or gradient.dtype not in dtypes:
                gradients[index] = self._convert_gradient(gradient, index)
            index += 1  # noqa: SIM113 (for one array, enumerate costs more than the rest of the loop)
        return gradients

    def _convert_gradient(self, value: Any, index: int) -> Array | None:
        path = self._paths[index]
        if value is None and path:  # at the root, None is more likely a missing `return` than a frozen weight
            return None
        gradient = as_float_array(value, f"gradient{path}")
        weight_is_complex = self._weights[index].dtype.kind == "c"
        gradient_is_complex = gradient.dtype.kind == "c"
        if gradient_is_complex and not weight_is_complex:
            raise TypeError(f"weights{path} is real, but its gradient is complex")
        if weight_is_complex and not gradient_is_complex:
            return gradient.astype(complex)
        return gradient


def _get_gradient_dtypes(weight: Array) -> tuple[np.dtype[Any], ...]:
    """Return the gradient dtypes that need no conversion. The weight's own is first, as the most likely."""
    type_codes = _COMPLEX_TYPE_CODES if weight.dtype.kind == "c" else _REAL_TYPE_CODES
    return tuple(map(np.dtype, weight.dtype.char + type_codes))
