"""The `@rule` decorator, and the `Rule` that it returns."""

import functools
import sys
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, overload

from talweg.graph.annotations import get_parameters
from talweg.graph.context import GRADIENT_NORM_INDEX, TraceContext, get_context, use_context
from talweg.graph.errors import AxisError, RuleError
from talweg.graph.hyperparameters import (
    COMMON_OPTIONS,
    REQUIRED,
    TRANSFORM_OPTIONS,
    Hyperparameter,
    format_suggestion,
)
from talweg.graph.node import ZERO, InputRef, Node, SizeRef, make_leaf, topological_sort
from talweg.graph.op import BOUNDARY_OPS, Op
from talweg.graph.shape import ELEMENT
from talweg.graph.signature import read_signature
from talweg.graph.state_kinds import StateKind
from talweg.graph.tracing import Function, create_error, find_return_line, is_elementwise, trace_function

type StaticOptions = tuple[Hashable, ...]
"""For each of `Rule.all_options`: the value of a static option, or whether a number is switched on."""

DEFAULT_NDIM = 2
"""The `ndim` at which a rule is traced first, and the only one if it never asks for `ndim`."""


class Variant(NamedTuple):
    """What a rule does for some static options and one `ndim`.

    Attributes:
        updated_states: The states that it changes, or whose shape a reduction or a matrix operation needs.
            The others are the constant 0 and need no memory.
        uses_ndim: Whether parameters with another `ndim` need another trace.
        is_elementwise: Whether it has no reductions, matrix operations or `Global` state.
    """

    updated_states: list[str]
    uses_ndim: bool
    is_elementwise: bool


class Rule:
    """An update rule: a function from a weight, its gradient and its state to the next weight and state.

    Create one with `@talweg.rule`. Calling it inside another rule applies its formula.

    Attributes:
        name: The name of the rule.
        states: The kind of each state argument, in order.
        declared_hyperparameters: The hyperparameters that the function names.
        hyperparameters: Those, and the ones that talweg adds, such as `weight_decay` and `maximize`.
        all_options: Those, and the common options.
    """

    def __init__(self, function: Function, flatten: bool = False, sparse: bool = False) -> None:
        copied_attributes = ("__module__", "__name__", "__qualname__", "__doc__")
        functools.update_wrapper(self, function, assigned=copied_attributes)
        self.function = function
        self.name: str = function.__name__
        self.flatten = flatten
        self.sparse = sparse
        self.eval_weights_function: Function | None = None
        self.is_compiled = False
        self._rebuild: Callable[[], Rule] | None = None
        self.states, self.declared_hyperparameters, self.provided_keywords = read_signature(function)
        self._set_hyperparameters(self.declared_hyperparameters | self._get_added_hyperparameters())

        global_states = [name for name, kind in self.states.items() if kind is StateKind.GLOBAL]
        self.global_inputs = {
            name: InputRef(name, index, is_global=True)
            for index, name in enumerate(global_states, GRADIENT_NORM_INDEX + 1)
        }
        self.get_variant = functools.cache(self._trace_variant)
        self._validate_definition()

    def _get_added_hyperparameters(self) -> dict[str, Hyperparameter]:
        declared = self.declared_hyperparameters
        added = {name: option for name, option in TRANSFORM_OPTIONS.items() if name not in declared}
        if "weight_decay" in declared or "lr" not in declared:
            added.pop("decoupled_weight_decay", None)
        if self.flatten and "stacked" not in declared:
            added["stacked"] = Hyperparameter.from_annotation("stacked", False)
        return added

    def _set_hyperparameters(self, hyperparameters: dict[str, Hyperparameter]) -> None:
        self.hyperparameters = hyperparameters
        self.declared_hyperparameters = {
            name: hyperparameters[name] for name in self.declared_hyperparameters
        }
        self.all_options = hyperparameters | COMMON_OPTIONS
        self.option_indices = {name: index for index, name in enumerate(self.all_options)}

    def _validate_definition(self) -> None:
        """Trace the defaults, so that a mistake is reported where the rule is defined."""
        options = self.get_static_options({})
        if self.get_variant(options, DEFAULT_NDIM).uses_ndim:
            for ndim in (1, 3):
                with suppress(AxisError):  # which is an error only once there is such a parameter
                    self.get_variant(options, ndim)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Apply the formula inside another rule."""
        declared = self.declared_hyperparameters
        for name, hyperparameter in self.hyperparameters.items():
            if name not in declared and hyperparameter.default:
                raise RuleError(f"{self.name} sets {name}, which wraps a rule and is no part of its formula")
        if self.flatten and get_context().ndim > 2 and not get_context().flatten:
            raise AxisError(f"{self.name} has flatten=True, so define its caller with flatten=True too")
        defaults = {
            name: option.default for name, option in declared.items() if option.default is not REQUIRED
        }
        return self.function(*args, **defaults | kwargs)

    def __repr__(self) -> str:
        defaults = ", ".join(f"{name}={option.default!r}" for name, option in self.hyperparameters.items())
        return f"<rule {self.name}({defaults})>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        if self._rebuild:
            return self._rebuild, ()
        is_importable: bool = _find_global(self.function) is self
        if is_importable:
            if self.__module__ != "__main__":
                return self.function.__name__
            # cloudpickle saves these functions by value. pickle needs a name that leads to each of them.
            for attribute in ("function", "eval_weights_function"):
                if function := getattr(self, attribute):
                    function.__qualname__ = f"{self.name}.{attribute}"
        return _restore_rule, (self.function, self.eval_weights_function, self.flatten, self.sparse)

    def reports[F: Function](self, function: F) -> F:
        """Declare the weights to evaluate, if they differ from those at which gradients are taken.

        Args:
            function: An element-wise function of `x` and the state. It may also take `t` and any of the
                rule's hyperparameters, by name.

        Returns:
            `function`, so that this method works as a decorator.

        Raises:
            RuleError: If an optimizer has already used the rule.
        """
        if self.is_compiled:
            message = f"an optimizer has already used {self.name}; define this right after the rule"
            raise create_error(function, message)
        self.eval_weights_function = function
        self.get_variant.cache_clear()  # `function` may depend on x.ndim
        return function

    def with_defaults(self, name: str, doc: str | None = None, /, **defaults: Any) -> "Rule":
        """Return the same formula under another name, with other defaults.

        Args:
            name: The name of the new rule.
            doc: Its docstring. By default, that of this rule.
            **defaults: The new defaults of some hyperparameters.

        Returns:
            The new rule. This rule is unchanged.

        Raises:
            TypeError: If a name in `defaults` is unknown or is a common option.
            ValueError: If a value is out of range.
        """
        if common := defaults.keys() & COMMON_OPTIONS:
            raise TypeError(f"{common.pop()} is a common option: pass it to the optimizer")
        changed = {
            key: replace(self.hyperparameters[key], default=value)
            for key, value in self.validate_options(defaults).items()
        }
        derived = object.__new__(Rule)
        vars(derived).update(vars(self), name=name, __name__=name, __doc__=doc or self.__doc__)
        derived._rebuild = functools.partial(self.with_defaults, name, doc, **defaults)
        derived._set_hyperparameters(self.hyperparameters | changed)
        derived.get_variant = functools.cache(derived._trace_variant)
        return derived

    def validate_options(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values` as plain Python values. Raise if a name is unknown or a value is invalid."""
        for name in values:
            if name not in self.all_options:
                hint = format_suggestion(name, self.all_options)
                raise TypeError(f"{self.name} has no hyperparameter {name!r}; {hint}")
        return {name: self.all_options[name].validate(value) for name, value in values.items()}

    def validate_combination(self, options: StaticOptions) -> None:
        """Raise `ValueError` if one of `options` needs another that is off."""
        is_on = dict(zip(self.all_options, options))
        if is_on["ema_warmup"] and not is_on["ema_decay"]:
            raise ValueError("ema_warmup=True needs ema_decay, which is the decay after the warm-up")
        declares_decay = "weight_decay" in self.declared_hyperparameters
        is_decoupled = is_on.get("decoupled_weight_decay") and not declares_decay
        is_supported = is_decoupled or "cautious_weight_decay" in self.provided_keywords
        if is_on["cautious_weight_decay"] and not is_supported:
            raise ValueError(
                f"cautious_weight_decay=True needs decoupled weight decay, which {self.name} does not apply "
                "with these options; use a rule such as AdamW, or decoupled_weight_decay=True"
            )
        variant = self.get_variant(options, DEFAULT_NDIM)  # the function may reject a combination itself
        if is_on["differentiable"] and not variant.is_elementwise:
            raise ValueError(
                f"differentiable=True needs an element-wise rule such as Adam, but {self.name} has "
                "reductions, matrix operations or Global state"
            )

    def get_static_options(self, values: Mapping[str, Any]) -> StaticOptions:
        """Return the static options that validated `values` select, with defaults for the rest."""
        return tuple(
            option.get_static_value(values.get(name, option.default))
            for name, option in self.all_options.items()
        )

    def bind_arguments(self, options: StaticOptions) -> dict[str, Any]:
        """Return each option as the function sees it: a static value, an input node, or None or 0 if off."""
        arguments: dict[str, Any] = {}
        for index, (option, static_value) in enumerate(zip(self.all_options.values(), options)):
            if option.range is None:
                arguments[option.name] = static_value
            elif static_value:
                reference = InputRef(option.name, index, is_optional=option.is_optional)
                arguments[option.name] = make_leaf(Op.INPUT, reference)
            else:
                arguments[option.name] = None if option.default is None else ZERO
        return arguments

    def create_context(self, ndim: int) -> TraceContext:
        next_global_index = GRADIENT_NORM_INDEX + 1 + len(self.global_inputs)
        return TraceContext(ndim, next_global_index, self.flatten)

    def _trace_variant(self, options: StaticOptions, ndim: int) -> Variant:
        x, g = (make_leaf(Op.LOAD, name, shape=ELEMENT) for name in "xg")
        old_state = {
            name: make_leaf(Op.LOAD, (name,), shape=kind.shape) for name, kind in self.states.items()
        }
        old_state |= {name: make_leaf(Op.INPUT, reference) for name, reference in self.global_inputs.items()}
        t = make_leaf(Op.LOAD, "t")
        arguments = self.bind_arguments(options)
        context = self.create_context(ndim)
        with use_context(context):
            new_x, new_state = self.trace_step(x, g, old_state, t, arguments)
            self.trace_eval_weights(x, old_state, t, arguments)  # for `context.uses_ndim`
        nodes = topological_sort([new_x, *new_state.values()])
        boundary_operands = set(topological_sort(node for node in nodes if node.op in BOUNDARY_OPS))
        updated_states = [
            name
            for name, old in old_state.items()
            if new_state[name] is not old or (old.symbolic_shape and old in boundary_operands)
        ]
        has_axis_state = any(self.states[name].shape not in ((), ELEMENT) for name in updated_states)
        results = [new_x, *(new_state[name] for name in updated_states)]
        return Variant(updated_states, context.uses_ndim or has_axis_state, all(map(is_elementwise, results)))

    def trace_step(
        self, x: Node, g: Node, state: Mapping[str, Node], t: Node, arguments: Mapping[str, Any]
    ) -> tuple[Node, dict[str, Node]]:
        """Return the next weight and state. A state that is missing from `state` is zero."""
        available = {**arguments, "t": t}
        keywords = {
            name: available[name] for name in (*self.declared_hyperparameters, *self.provided_keywords)
        }
        args = [x, g, *(state.get(name, ZERO) for name in self.states)]
        new_x, *new_state = trace_function(self.function, args, keywords, self.states)
        return new_x, dict(zip(self.states, new_state))

    def trace_eval_weights(
        self, x: Node, state: Mapping[str, Node], t: Node, arguments: Mapping[str, Any]
    ) -> Node:
        """Return the evaluation weights after `t` steps."""
        function = self.eval_weights_function
        if function is None:
            return x
        available = {**arguments, "t": t}
        parameter_names = list(get_parameters(function))[1:]
        state_names = [name for name in parameter_names if name not in available]
        unknown_names = [name for name in state_names if name not in self.states]
        if unknown_names and unknown_names == state_names:
            state_names = list(self.states)  # all are renamed, so they are passed in order
        elif unknown_names:
            hint = format_suggestion(unknown_names[0], self.states)
            raise create_error(function, f"there is no state {unknown_names[0]!r}; {hint}")
        keywords = {name: available[name] for name in parameter_names if name in available}
        args = [x, *(state.get(name, ZERO) for name in state_names)]
        return trace_function(function, args, keywords, {})[0]

    def validate_eval_weights(self, value: Node) -> None:
        """Raise `RuleError` unless `value`, traced from stored buffers, can be computed in one pass."""
        function = self.eval_weights_function
        reads_size = any(isinstance(node.attr, SizeRef) for node in topological_sort([value]))
        if function and (reads_size or not is_elementwise(value)):
            message = (
                "evaluation weights must be an element-wise formula of x, full-size state and Scalar state; "
                "keep a norm or a size in a Scalar state"
            )
            raise create_error(function, message, find_return_line(function))


def _find_global(function: Function) -> Any:
    return getattr(sys.modules.get(function.__module__), function.__name__, None)


def _restore_rule(
    function: Function, eval_weights_function: Function | None, flatten: bool, sparse: bool
) -> Rule:
    existing = _find_global(function)
    if isinstance(existing, Rule) and existing.function is function:
        return existing
    restored = Rule(function, flatten, sparse)
    if eval_weights_function:
        restored.reports(eval_weights_function)
    return restored


@overload
def rule(function: Function, /) -> Rule: ...
@overload
def rule(*, flatten: bool = False, sparse: bool = False) -> Callable[[Function], Rule]: ...
def rule(function: Function | None = None, *, flatten: bool = False, sparse: bool = False) -> Any:
    """Turn `function(x, g, *state, t, **hyperparameters) -> (x, *state)` into an update rule.

    State starts at zero, and `t` counts a tensor's steps from 1. Numeric keywords are read at run time.
    Bool, string and `Static` keywords are known when the rule is traced, so `if` may test them.

    Args:
        function: The formula.
        flatten: Whether the rule sees a tensor of more than two dimensions, such as a convolution, as the
            matrix (out, rest). It gains the option `stacked`; where that is True, a tensor stays a stack
            of matrices.
        sparse: Whether a sparse gradient updates only the entries that it lists, even if a zero gradient
            would change the others.

    Returns:
        The `Rule`, or a decorator if `function` is not given.

    Raises:
        RuleError: If the signature or the body cannot be traced.
    """
    create_rule = functools.partial(Rule, flatten=flatten, sparse=sparse)
    return create_rule if function is None else create_rule(function)
