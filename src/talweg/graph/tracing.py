"""Calling a user's function on nodes, and reporting its mistakes with their source line."""

import dis
import linecache
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from talweg.graph.errors import RuleError
from talweg.graph.node import OPS_HINT, Node, as_float, topological_sort
from talweg.graph.op import BOUNDARY_OPS, Op
from talweg.graph.shape import ELEMENT, SCALAR, format_shape, is_broadcastable
from talweg.graph.state_kinds import StateKind

type Function = Callable[..., Any]


def trace_function(
    function: Function, args: list[Node], keywords: Mapping[str, Any], state_kinds: Mapping[str, StateKind]
) -> list[Node]:
    """Call `function`, and return its validated results: the weight, and then each of `state_kinds`."""
    try:
        results = function(*args, **keywords)
    except (TypeError, AttributeError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == function.__code__.co_filename]
        line = lines[-1] if lines else None
        if isinstance(error, RuleError):
            raise create_error(function, str(error), line, type(error)) from error
        message = f"{error}; a rule computes with traced values: {OPS_HINT}"
        raise create_error(function, message, line) from error
    try:
        return _validate_results(results, state_kinds)
    except RuleError as error:
        raise create_error(function, str(error), find_return_line(function)) from None


def _validate_results(results: Any, state_kinds: Mapping[str, StateKind]) -> list[Node]:
    if not isinstance(results, tuple | list):
        results = () if results is None else (results,)
    expected = [("x", StateKind.FULL_PRECISION), *state_kinds.items()]
    if len(results) != len(expected):
        names = ", ".join(name for name, _ in expected)
        raise RuleError(
            f"it returns {len(results)} value(s), expected {len(expected)}; write `return {names}`"
        )
    values = list(map(as_float, results))
    for value, (name, kind) in zip(values, expected):
        if kind.shape == SCALAR and value.symbolic_shape:
            raise RuleError(
                f"{name} is a {kind.annotation}, so it cannot depend on x, g or other state except through "
                "a reduction such as norm; drop the annotation, or reduce the value"
            )
        if not is_broadcastable(value.symbolic_shape, kind.shape):
            raise RuleError(
                f"{name} must have shape {format_shape(kind.shape)}, got {format_shape(value.symbolic_shape)}"
            )
        if kind is StateKind.GLOBAL and not _is_global(value):
            raise RuleError(
                f"{name} is a Global, so it may depend only on global_sum, hyperparameters and other Global "
                "state, not on t or on one tensor's values"
            )
    return values


def _is_global(value: Node) -> bool:
    return not any(node.op in (Op.LOAD, Op.SUM) for node in topological_sort([value], {Op.GLOBAL_SUM}))


def is_elementwise(value: Node) -> bool:
    """Return whether each element of `value` depends only on that element and on per-tensor buffers."""
    for node in topological_sort([value]):
        is_global_state = node.op is Op.INPUT and node.attr.is_global
        if is_global_state or node.op in BOUNDARY_OPS or node.symbolic_shape not in (SCALAR, ELEMENT):
            return False
    return True


def find_return_line(function: Function) -> int | None:
    instructions = dis.get_instructions(function)
    returns = [instruction for instruction in instructions if instruction.opname.startswith("RETURN_")]
    return returns[-1].positions.lineno if returns and returns[-1].positions else None


def create_error(
    function: Function, message: str, line: int | None = None, error_type: type[RuleError] = RuleError
) -> RuleError:
    """Return an error that quotes `line` of `function`, by default its first."""
    filename = function.__code__.co_filename
    line = line or function.__code__.co_firstlineno
    source = linecache.getline(filename, line).strip()
    location = f"{Path(filename).name}, line {line}"
    return error_type(f"rule {function.__name__} ({location}): {message}\n    {source}")
