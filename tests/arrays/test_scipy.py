"""A rule as a method of scipy.optimize.minimize."""

import sys

import numpy as np
import pytest

from talweg import scipy_method
from tests.arrays.reference import CURVATURE, compute_quadratic, run_nesterov

optimize = pytest.importorskip("scipy.optimize")
pytestmark = pytest.mark.cpu


def run_scipy_minimize(rule="sgd", options=(), **arguments):
    arguments = {
        "jac": True,
        "method": scipy_method(rule),
        "options": {"lr": 0.05, **dict(options)},
    } | arguments
    return optimize.minimize(compute_quadratic, [1, 1], **arguments)


def test_adam_minimizes_rosenbrock_with_args():
    result = optimize.minimize(
        lambda x, shift: optimize.rosen(x - shift),
        [0, 2],
        args=(1,),
        jac=lambda x, shift: optimize.rosen_der(x - shift),
        method=scipy_method("adam"),
        options={"lr": 0.1},
    )
    assert isinstance(result, optimize.OptimizeResult)
    assert (result.success, result.status) == (True, 0)
    assert result.x == pytest.approx([2, 2], abs=1e-4)


def test_tol_is_the_default_for_gtol():
    assert 0.095 < np.linalg.norm(run_scipy_minimize(tol=0.1).jac) <= 0.1
    assert 0.0095 < np.linalg.norm(run_scipy_minimize(tol=0.1, options={"gtol": 0.01}).jac) <= 0.01


def test_maxiter_limits_steps_and_callback_receives_each_iterate():
    iterates = []
    result = run_scipy_minimize(
        "nag", {"maxiter": 5, "return_all": True}, callback=lambda xk: iterates.append(xk) or True
    )
    path = run_nesterov(lambda x: CURVATURE * x, [1, 1], 5, lambda t: 0.05)
    assert (result.success, result.status, result.nit) == (False, 1, 5)
    np.testing.assert_allclose(result.allvecs, path)
    np.testing.assert_allclose(iterates, path[1:])


def test_intermediate_result_callback_can_stop_the_run_scipy_minimize():
    def callback(intermediate_result):
        assert intermediate_result.fun == compute_quadratic(intermediate_result.x)[0]
        if intermediate_result.nit == 2:
            raise StopIteration

    result = run_scipy_minimize(callback=callback)
    assert (result.success, result.status, result.nit) == (False, 99, 2)


CALLBACK_MODULE = """
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult
    from numpy import ndarray

points = []

def record_result(intermediate_result: OptimizeResult) -> None:
    points.append(intermediate_result.x)

def record_point(xk: ndarray) -> None:
    points.append(xk)
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from Python 3.14")
@pytest.mark.parametrize("callback_name", ["record_result", "record_point"])
def test_callback_annotation_may_name_a_type_checking_import(callback_name):
    namespace = {}
    exec(CALLBACK_MODULE, namespace)
    run_scipy_minimize(options={"maxiter": 2}, callback=namespace[callback_name])
    np.testing.assert_allclose(namespace["points"], [[0.95, 0.5], [0.9025, 0.25]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bounds": [(0, 1), (0, 1)]}, "does not support bounds"),
        ({"constraints": {"type": "eq", "fun": sum}}, "does not support constraints"),
        ({"constraints": optimize.LinearConstraint([[1, 1]], 0, 1)}, "does not support constraints"),
        ({"hess": "2-point"}, "does not support hess"),
        ({"hessp": np.dot}, "does not support hessp"),
        ({"jac": None}, "needs the gradient"),
        ({"jac": "2-point"}, "needs the gradient"),
        ({"options": {"max_iter": 3}}, "did you mean 'maxiter'"),
    ],
)
def test_unsupported_arguments_raise(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_scipy_minimize(**arguments)


def test_scalar_gradient_is_accepted_for_one_variable():
    method = scipy_method("sgd")
    options = {"lr": 0.25, "maxiter": 2}
    result = optimize.minimize(lambda x: x**2, 1, jac=lambda x: 2 * x[0], method=method, options=options)
    assert result.x.tolist() == [0.25]
