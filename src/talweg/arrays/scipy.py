"""A rule as a custom `method` for `scipy.optimize.minimize`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from talweg.arrays.descent import Step
from talweg.arrays.minimize import minimize
from talweg.graph.annotations import get_parameters
from talweg.graph.hyperparameters import format_suggestion
from talweg.graph.rule import Rule
from talweg.rules import find

_DEFAULT_GTOL = 1e-5  # as for SciPy's own gradient methods
_STATUS_CODES = {"gtol": 0, "target_loss": 0, "nonfinite": 3, "callback": 99, "interrupted": 99}
_STEP_LIMIT_STATUS = 1
_SOLVER_OPTIONS = ("maxiter", "gtol", "target_loss", "disp", "return_all")
_SHARED_RESULT_FIELDS = ("x", "fun", "jac", "nit", "success", "message", "losses")


def scipy_method(rule: Rule | str) -> Callable[..., Any]:
    """Create a `method` for `scipy.optimize.minimize`.

    Args:
        rule: The name of a built-in rule, or a function decorated with `@talweg.rule`.

    Returns:
        A method whose `options` are the rule's hyperparameters, `maxiter`, `gtol`, `target_loss`, `disp`
        and `return_all`. It raises ValueError if `jac` is missing or if bounds, constraints or a Hessian
        are given, and TypeError for an unknown option.

    Raises:
        TypeError: If `rule` is neither a string nor a rule.
        ValueError: If no built-in rule has that name.
    """
    return partial(_method, find(rule))


def _method(
    rule: Rule,
    fun: Callable[..., Any],
    x0: Any,
    /,
    args: tuple[Any, ...] = (),
    *,
    jac: Callable[..., Any] | None = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    callback: Callable[..., Any] | None = None,
    maxiter: int | None = None,
    tol: float = _DEFAULT_GTOL,
    gtol: float | None = None,
    target_loss: float | None = None,
    disp: bool = False,
    return_all: bool = False,
    **hyperparameters: Any,
) -> Any:
    """Run `minimize` with SciPy's calling convention. Pickled methods store this function's name."""
    from scipy.optimize import OptimizeResult

    unsupported = {"hess": hess, "hessp": hessp, "bounds": bounds, "constraints": constraints or None}
    _validate_arguments(rule, unsupported, hyperparameters)
    if jac is None:  # SciPy also passes None for jac="2-point"
        raise ValueError(
            f"{rule.name} needs the gradient: pass jac=function, or jac=True if fun returns (loss, gradient)"
        )

    def compute_loss_and_gradient(x: Any) -> tuple[Any, Any]:
        return fun(x.copy(), *args), np.atleast_1d(jac(x, *args))

    # SciPy selects the callback's convention by the name of its parameter.
    callback_takes_result = callback is not None and set(get_parameters(callback)) == {"intermediate_result"}

    def invoke_callback(step: Step) -> None:
        assert callback is not None
        if callback_takes_result:
            loss = fun(step.x.copy(), *args)
            callback(intermediate_result=OptimizeResult(x=step.x, fun=loss, nit=step.nit))
        else:
            callback(step.x)

    result = minimize(
        compute_loss_and_gradient,
        x0,
        rule,
        max_steps=maxiter,
        target_loss=target_loss,
        gtol=tol if gtol is None else gtol,
        callback=None if callback is None else invoke_callback,
        keep_path=return_all,
        **hyperparameters,
    )
    if disp:
        print(f"{result.message} The loss is {result.fun:.6g}.")
    fields = {name: getattr(result, name) for name in _SHARED_RESULT_FIELDS}
    if return_all:
        fields["allvecs"] = list(result.path)
    callback_evaluation_count = len(result.losses) if callback_takes_result else 0
    return OptimizeResult(
        fields,
        status=_STATUS_CODES.get(result.reason, _STEP_LIMIT_STATUS),
        nfev=result.nfev + callback_evaluation_count,
        njev=result.nfev,
    )


def _validate_arguments(rule: Rule, unsupported: dict[str, Any], hyperparameters: dict[str, Any]) -> None:
    for name, value in unsupported.items():
        if value is not None:
            raise ValueError(f"{rule.name} uses only the gradient, so it does not support {name}")
    for name in hyperparameters:
        if name not in rule.all_options:
            suggestion = format_suggestion(name, [*rule.all_options, *_SOLVER_OPTIONS])
            raise TypeError(f"{rule.name} has no option {name!r}; {suggestion}")
