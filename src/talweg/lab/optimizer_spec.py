"""Parse `--rule` arguments: a rule with hyperparameter values."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from talweg import rules
from talweg.graph.hyperparameters import REQUIRED, Hyperparameter
from talweg.graph.rule import Rule
from talweg.lab.errors import InputError
from talweg.lab.object_loader import ObjectReference, parse_reference

RULE_SYNTAX = 'a name, "adadelta:rho=0.95,eps=1e-6" or file.py:my_rule'
_BOOLEANS = {"true": True, "false": False}
# A comma outside parentheses, or the space before `name=value`, so that a label is a valid argument.
_ASSIGNMENT_SEPARATOR = re.compile(r",(?![^(]*\))|\s(?=\w+\s*=)")


@dataclass(frozen=True)
class OptimizerSpec:
    """A rule, and the hyperparameters and common options that override its defaults.

    Attributes:
        reference: The location of the rule, if it was loaded from a user's file.
    """

    rule: Rule
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    reference: ObjectReference | None = None

    @property
    def label(self) -> str:
        """A string such as `adadelta rho=0.95 eps=1e-06`."""
        assignments = [f"{name}={format_value(value)}" for name, value in self.hyperparameters.items()]
        return " ".join([self.rule.name, *assignments])

    @property
    def values(self) -> dict[str, Any]:
        """The rule's defaults, updated with `hyperparameters`."""
        defaults = {name: option.default for name, option in self.rule.hyperparameters.items()}
        return defaults | dict(self.hyperparameters)

    @property
    def has_eval_weights(self) -> bool:
        """Whether the evaluation weights differ from the training weights."""
        return bool(self.rule.eval_weights_function or self.hyperparameters.get("ema_decay"))

    @property
    def is_builtin(self) -> bool:
        return rules.RULES.get(self.rule.name) is self.rule

    @property
    def is_matrix_rule(self) -> bool:
        """Whether this is a built-in rule whose class routes a model between a matrix update and AdamW."""
        return self.is_builtin and "use_muon" in self.rule.hyperparameters

    @property
    def has_lr(self) -> bool:
        option = self.rule.declared_hyperparameters.get("lr")
        return option is not None and option.range is not None

    def accepts_lr(self, lr: float) -> bool:
        """Return whether the rule has a learning rate whose range contains `lr`."""
        return self.has_lr and lr in (self.rule.declared_hyperparameters["lr"].range or ())

    def with_hyperparameters(self, **values: Any) -> "OptimizerSpec":
        """Return a copy whose `hyperparameters` are updated with `values`."""
        return replace(self, hyperparameters=_validate_values(self.rule, {**self.hyperparameters, **values}))


def format_value(value: Any) -> str:
    """Return the shortest text that parses back to `value`."""
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def parse_spec(text: str | Rule | OptimizerSpec, allow_missing: bool = False) -> OptimizerSpec:
    """Parse `name`, `name:key=value,...`, `file.py:name` or `file.py:name:key=value,...`.

    Args:
        text: The specification. A `Rule` stands for itself with its defaults.
        allow_missing: Whether a hyperparameter without a default may be omitted.

    Raises:
        InputError: If the rule does not exist, or a value is missing or invalid.
    """
    if isinstance(text, OptimizerSpec):
        return text
    reference, assignments = parse_reference(text) if isinstance(text, str) else (None, "")
    if reference is not None:
        rule = reference.load_object()
        if not isinstance(rule, Rule):
            raise InputError(
                f"{reference.name} in {reference.path} is not a rule; decorate it with @talweg.rule"
            )
    else:
        if isinstance(text, str):
            text, assignments = re.split(r"[:\s]+|$", text.strip(), maxsplit=1)
        try:
            rule = rules.find(text)
        except (TypeError, ValueError) as error:
            raise InputError(str(error)) from None

    values = _parse_assignments(rule, assignments)
    if not allow_missing:  # validation rejects the REQUIRED placeholder
        for name, option in rule.declared_hyperparameters.items():
            if option.default is REQUIRED:
                values.setdefault(name, REQUIRED)
    return OptimizerSpec(rule, _validate_values(rule, values), reference)


def _parse_assignments(rule: Rule, text: str) -> dict[str, Any]:
    values = {}
    for assignment in filter(str.strip, _ASSIGNMENT_SEPARATOR.split(text)):
        name, equals_sign, value = map(str.strip, assignment.partition("="))
        if not equals_sign:
            raise InputError(f"{rule.name}: expected name=value, got {name!r}; write a rule as {RULE_SYNTAX}")
        if name in values:
            raise InputError(f"{rule.name}: {name} is given twice")
        values[name] = _parse_value(value.strip("'\""), rule.all_options.get(name))
    return values


def _parse_value(text: str, option: Hyperparameter | None) -> Any:
    """Convert `text` to the type of `option` if possible. `_validate_values` reports invalid values."""
    if option is None or isinstance(option.default, str) or text in option.choices:
        return text
    if text.lower() == "none":
        return None
    if option.range is None and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    try:
        return float(text)
    except ValueError:
        return text


def _validate_values(rule: Rule, values: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return rule.validate_options(values)
    except (TypeError, ValueError) as error:
        prefix = "" if str(error).startswith(f"{rule.name} ") else f"{rule.name}: "
        raise InputError(f"{prefix}{error}") from None
