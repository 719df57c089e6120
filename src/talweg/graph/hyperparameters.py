"""How hyperparameters are declared, and how their values are validated."""

import difflib
import math
import numbers
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args, get_origin

import numpy as np

from talweg.graph.annotations import expand_annotation


class _Required:
    def __repr__(self) -> str:
        return "<required>"

    def __reduce__(self) -> str:
        return "REQUIRED"


REQUIRED: Any = _Required()
"""The default of a hyperparameter that has none."""


@dataclass(frozen=True)
class Range:
    """The values that a number may take, as in `beta: Annotated[float, Range(0, 1, "[)")] = 0.9`.

    Args:
        low: The lower bound.
        high: The upper bound.
        ends: Which bounds are included, in interval notation.
        off_at_zero: Whether the rule may test the number with `if`. It is traced once for each result.
    """

    low: float = -math.inf
    high: float = math.inf
    ends: Literal["[]", "[)", "(]", "()"] = "[]"
    off_at_zero: bool = False

    def __contains__(self, value: float) -> bool:
        if self.low < value < self.high:
            return True
        return (value == self.low and self.ends[0] == "[") or (value == self.high and self.ends[1] == "]")

    def __str__(self) -> str:
        return f"{self.ends[0]}{self.low:g}, {self.high:g}{self.ends[1]}"


FINITE = Range(ends="()")
NonNegative = Annotated[float, Range(0, math.inf, "[)")]
"""A hyperparameter in [0, ∞)."""
Decay = Annotated[float, Range(0, 1, "[)")]
"""A hyperparameter in [0, 1)."""
Fraction = Annotated[float, Range(0, 1)]
"""A hyperparameter in [0, 1]."""
Switch = Annotated[float, Range(0, math.inf, "[)", off_at_zero=True)]
"""A hyperparameter in [0, ∞) that `if` may compare with zero."""

_STATIC = object()
Static = Annotated[Any, _STATIC]
"""A hyperparameter that the rule receives as a Python value: a number, a string, None or a tuple of them.

Each new value traces and compiles the rule again.
"""


class HyperparameterError(ValueError):
    """A value is not valid for the hyperparameter `name`."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


@dataclass(frozen=True)
class Hyperparameter:
    """A run-time number if it has a `range`, and otherwise a static option, which selects a kernel.

    Attributes:
        choices: The values of a static option. If there are none, it takes any string.
        takes_any_constant: Whether it was annotated with `Static`.
    """

    name: str
    default: Any
    range: Range | None = None
    choices: tuple[Any, ...] = ()
    takes_any_constant: bool = False

    @classmethod
    def from_annotation(
        cls, name: str, default: Any, annotation: Any = None, namespace: Mapping[str, Any] | None = None
    ) -> "Hyperparameter":
        """Declare a hyperparameter. Strings in `annotation` are evaluated in `namespace`."""
        parts = expand_annotation(annotation, namespace or {})
        choices = [choice for part in parts if get_origin(part) is Literal for choice in get_args(part)]
        if _STATIC in parts:
            return cls(name, default, takes_any_constant=True)
        if choices:
            return cls(name, default, choices=(*choices, None) if type(None) in parts else tuple(choices))
        if bool in parts or isinstance(default, bool):
            return cls(name, default, choices=(False, True))
        if str in parts or isinstance(default, str):
            return cls(name, default)
        return cls(name, default, next((part for part in parts if isinstance(part, Range)), FINITE))

    @property
    def is_optional(self) -> bool:
        """Whether this number has a value, 0 or None, that removes its term from the kernel."""
        return self.range is not None and (self.range.off_at_zero or self.default is None)

    def validate(self, value: Any) -> Any:
        """Return `value` as a plain Python value, or raise `TypeError` or `HyperparameterError`."""
        if value is None and self.default is None:
            return None
        if value is REQUIRED:
            raise TypeError(f"{self.name} has no default, so it needs a value")
        if self.range is None:
            return self._validate_constant(value) if self.takes_any_constant else self._validate_choice(value)
        if type(value) is not float:
            if not isinstance(value, numbers.Real):
                raise TypeError(f"{self.name} must be a number in {self.range}, got {value!r}")
            value = float(value)
        if value not in self.range:
            raise HyperparameterError(f"{self.name} must be in {self.range}, got {value!r}", self.name)
        return value

    def _validate_constant(self, value: Any) -> Hashable:
        if value is None or isinstance(value, str | bool):
            return value
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        if isinstance(value, Iterable):
            return tuple(map(self._validate_constant, value))
        raise TypeError(f"{self.name} must be a number, a string, None or a tuple of them, got {value!r}")

    def _validate_choice(self, value: Any) -> Any:
        if self.choices == (False, True) and value is None:
            return False
        if not self.choices and isinstance(value, str):
            return value
        # A dtype such as torch.bfloat16 or np.float32 matches its name.
        text = str(np.dtype(value) if isinstance(value, type) else value).removeprefix("torch.")
        for choice in self.choices:
            if value is choice or text == choice or (np.isscalar(value) and value == choice):
                return choice
        expected = "one of " + ", ".join(map(repr, self.choices)) if self.choices else "a string"
        raise HyperparameterError(f"{self.name} must be {expected}, got {value!r}", self.name)

    def get_static_value(self, value: Any) -> Hashable:
        """Return the part of a validated value that selects a kernel: for a number, whether it is on."""
        if self.range is None:
            return value  # type: ignore[no-any-return]
        return value is not None and not (self.range.off_at_zero and value == 0)


def _index_by_name(*hyperparameters: Hyperparameter) -> dict[str, Hyperparameter]:
    return {hyperparameter.name: hyperparameter for hyperparameter in hyperparameters}


TRANSFORM_OPTIONS = _index_by_name(
    Hyperparameter.from_annotation("weight_decay", 0.0, Switch),
    Hyperparameter.from_annotation("decoupled_weight_decay", False),
    Hyperparameter.from_annotation("maximize", False),
)
"""The hyperparameters that talweg adds to each rule that does not declare them."""

COMMON_OPTIONS = _index_by_name(
    Hyperparameter("max_grad_norm", None, Range(0, math.inf, "(]")),
    Hyperparameter.from_annotation("skip_nonfinite", False),
    Hyperparameter.from_annotation("ema_decay", None, Fraction),
    Hyperparameter.from_annotation("ema_warmup", False),
    Hyperparameter.from_annotation("cautious_weight_decay", False),
    Hyperparameter.from_annotation("track_norms", False),
    Hyperparameter("state_dtype", None, choices=(None, "float32", "bfloat16", "8bit")),
    Hyperparameter.from_annotation("master_weights", False),
    Hyperparameter("backend", "auto", choices=("auto", "llvm", "triton", "eager")),
    Hyperparameter.from_annotation("differentiable", False),
)
"""The options that every optimizer takes."""

_ALIASES = {"learning_rate": "lr", "step_size": "lr", "epsilon": "eps", "nesterov": "nag"}
"""The names that other libraries use."""


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return the hint that ends an error message about the unknown `name`."""
    valid_names = list(valid_names)
    matches = difflib.get_close_matches(_ALIASES.get(name.lower(), name.lower()), valid_names)
    if matches:
        return f"did you mean {' or '.join(map(repr, matches))}?"
    return f"choose from {', '.join(valid_names)}"
