"""Reading a rule's state and hyperparameters from the signature of its function."""

import inspect
import typing
from types import SimpleNamespace
from typing import Any, NamedTuple

from talweg.graph import hyperparameters, state_kinds
from talweg.graph.annotations import expand_annotation, get_parameters
from talweg.graph.hyperparameters import COMMON_OPTIONS, REQUIRED, Hyperparameter
from talweg.graph.node import Node
from talweg.graph.state_kinds import StateKind
from talweg.graph.tracing import Function, create_error

PROVIDED_KEYWORDS = ("t", "cautious_weight_decay")
"""The keywords that talweg passes to a rule that names them. They are not its own hyperparameters."""


class RuleSignature(NamedTuple):
    states: dict[str, StateKind]
    hyperparameters: dict[str, Hyperparameter]
    provided_keywords: list[str]


def read_signature(function: Function) -> RuleSignature:
    """Parse `function(x, g, *state, **hyperparameters)`, or raise `RuleError`."""
    parameters = get_parameters(function).values()
    positional = [parameter for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]
    keywords = [parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    if len(positional) < 2 or not all(map(_is_traced_argument, positional)):
        raise create_error(function, "write (x, g, state..., *, t, hyperparameters...), with the `*`")
    namespace = _build_namespace(function)
    return RuleSignature(
        {state.name: _read_state_kind(state, namespace) for state in positional[2:]},
        {
            keyword.name: _read_hyperparameter(function, keyword, namespace)
            for keyword in keywords
            if keyword.name not in PROVIDED_KEYWORDS
        },
        [keyword.name for keyword in keywords if keyword.name in PROVIDED_KEYWORDS],
    )


def _build_namespace(function: Function) -> dict[str, Any]:
    """Return the names that annotations may use. talweg's own resolve even under `TYPE_CHECKING`."""
    talweg_names = vars(hyperparameters) | vars(state_kinds)
    modules = {"talweg": SimpleNamespace(**talweg_names, Value=Node), "typing": typing}
    return talweg_names | modules | inspect.unwrap(function).__globals__  # type: ignore[no-any-return]


def _is_traced_argument(parameter: inspect.Parameter) -> bool:
    is_named = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    return is_named and parameter.default is parameter.empty and parameter.name != "t"


def _read_state_kind(parameter: inspect.Parameter, namespace: dict[str, Any]) -> StateKind:
    parts = expand_annotation(parameter.annotation, namespace)
    return next((part for part in parts if isinstance(part, StateKind)), StateKind.FULL_PRECISION)


def _read_hyperparameter(
    function: Function, keyword: inspect.Parameter, namespace: dict[str, Any]
) -> Hyperparameter:
    name = keyword.name
    if name in (*COMMON_OPTIONS, "params", "norm_group"):
        raise create_error(function, f"every optimizer has an option named {name}; choose another name")
    default = REQUIRED if keyword.default is keyword.empty else keyword.default
    hyperparameter = Hyperparameter.from_annotation(name, default, keyword.annotation, namespace)
    if default is REQUIRED and hyperparameter.range is None:
        raise create_error(function, f"give the option {name} a default")
    if default is not REQUIRED:
        try:
            hyperparameter.validate(default)
        except (TypeError, ValueError) as error:
            raise create_error(function, str(error)) from None
    return hyperparameter
