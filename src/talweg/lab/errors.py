"""The error for invalid user input, and the checks that several commands share."""

from typing import Any

from talweg.arrays.validation import validate_integer


class InputError(ValueError):
    """Invalid input. The command line prints the message on one line, without a traceback."""


def check_positive_integer(name: str, value: Any) -> int:
    """Return `value` as an int, or raise `InputError` if it is not an integer of at least 1."""
    try:
        return validate_integer(name, value)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a positive integer, got {value!r}") from None
