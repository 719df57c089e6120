"""Reading signatures and annotations that use `type` aliases or names imported under `TYPE_CHECKING`."""

import inspect
import sys
from collections.abc import Callable, Mapping
from types import UnionType
from typing import Annotated, Any, ForwardRef, Union, get_args, get_origin

if sys.version_info >= (3, 14):  # Python 3.12 has no deferred annotations
    from annotationlib import Format, call_evaluate_function

    _SIGNATURE_OPTIONS: dict[str, Any] = {"annotation_format": Format.FORWARDREF}
else:
    _SIGNATURE_OPTIONS: dict[str, Any] = {}


def get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of `function`. Undefined names in annotations become forward references."""
    return inspect.signature(function, **_SIGNATURE_OPTIONS).parameters


def expand_annotation(annotation: Any, namespace: Mapping[str, Any]) -> list[Any]:
    """Return the types and metadata in `annotation`, looking through aliases, unions and `Annotated`.

    Strings and forward references are evaluated in `namespace`. One that names something unknown
    contributes nothing.
    """
    if isinstance(annotation, str | ForwardRef):
        try:
            return expand_annotation(_evaluate_reference(annotation, dict(namespace)), namespace)
        except NameError:
            return []
    if get_origin(annotation) is Annotated:
        return [*annotation.__metadata__, *expand_annotation(annotation.__origin__, namespace)]
    if get_origin(annotation) in (Union, UnionType):
        return [part for member in get_args(annotation) for part in expand_annotation(member, namespace)]
    try:
        alias_value = annotation.__value__
    except AttributeError:
        return [annotation]
    except NameError:  # the alias itself names a `TYPE_CHECKING` import
        alias_value = _get_alias_source(annotation)
    return expand_annotation(alias_value, namespace)


def _get_alias_source(alias: Any) -> str | None:
    """Return the unevaluated value of a `type` alias, or None where Python cannot provide it."""
    if sys.version_info >= (3, 14):
        return str(call_evaluate_function(alias.evaluate_value, Format.STRING))
    return None


def _evaluate_reference(reference: str | ForwardRef, namespace: dict[str, Any]) -> Any:
    if isinstance(reference, str):
        return eval(reference, namespace)
    if sys.version_info >= (3, 14):
        return reference.evaluate(globals=namespace)
    return eval(reference.__forward_arg__, namespace)
