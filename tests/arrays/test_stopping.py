"""When minimize stops, and the point that it returns."""

import itertools
import math

import numpy as np
import pytest

from talweg import minimize, schedules
from tests.arrays.reference import (
    compute_least_squares,
    compute_quadratic,
    make_regression_data,
)

pytestmark = pytest.mark.cpu


def test_run_stops_at_the_first_converged_point():
    def run_sgd(**criterion):
        result = minimize(lambda x: (x * x / 2, x), 1, "sgd", lr=0.5, **criterion)
        return result.x, result.nit, result.success, result.reason

    assert (
        run_sgd(target_loss=0.01) == run_sgd(target_loss=0.01, max_steps=3) == (0.125, 3, True, "target_loss")
    )
    assert run_sgd(gtol=0.25) == (0.25, 2, True, "gtol")
    assert run_sgd(gtol=1) == (1, 0, True, "gtol")
    assert run_sgd(gtol=0.1, max_steps=2) == (0.25, 2, False, "max_steps")
    assert run_sgd(max_epochs=1, max_steps=math.inf) == (0.5, 1, True, "max_epochs")
    assert run_sgd(max_steps=0) == (1, 0, True, "max_steps")
    assert run_sgd()[1:] == (10_000, False, "default_limit")


def test_nag_reaches_target_loss_at_its_evaluation_weights():
    for target in np.geomspace(1e-6, 1, 7):
        result = minimize(compute_quadratic, [1, 1], "nag", lr=0.02, target_loss=target)
        assert result.success
        assert compute_quadratic(result.x)[0] == result.fun <= target


@pytest.mark.parametrize("criterion", [{"target_loss": 0.01}, {"gtol": 0.01}])
@pytest.mark.parametrize("streamed", [False, True])
def test_convergence_check_uses_the_full_dataset(criterion, streamed):
    values = np.array([0.0] * 19 + [9.0])
    options = {"data": itertools.cycle(values[:, None])} if streamed else {"data": values, "batch_size": 1}
    result = minimize(lambda x, v: (v[0], v[0]), 0, "sgd", max_steps=100, **options, **criterion)
    assert (result.success, result.nit) == (False, 100)
    assert result.fun == pytest.approx(0.45)
    assert f"before reaching {next(iter(criterion))}" in result.message


def test_mini_batch_runs_converge():
    X, y = make_regression_data()
    options = {"lr": schedules.inverse_time(0.3, 0.05), "data": (X, y), "batch_size": 10}
    by_loss = minimize(compute_least_squares, [0, 0, 0], "sgd", target_loss=0.006, **options)
    by_norm = minimize(compute_least_squares, [0, 0, 0], "sgd", gtol=0.01, **options)
    assert compute_least_squares(by_loss.x, X, y)[0] <= 0.006
    assert np.linalg.norm(compute_least_squares(by_norm.x, X, y)[1]) <= 0.01
    assert max(by_loss.nit, by_norm.nit) < 300


def test_callback_stops_with_true_or_stop_iteration():
    def raise_at_third_step(step):
        if step.nit == 3:
            raise StopIteration
        return 17

    for callback in (raise_at_third_step, lambda step: np.int64(step.nit) == 3):
        result = minimize(compute_quadratic, [1, 1], "sgd", callback=callback)
        assert (result.nit, result.reason, result.success) == (3, "callback", True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rule", ["sgd", "nag"])
def test_divergence_returns_the_last_finite_point(rule):
    result = minimize(compute_quadratic, [1, 1], rule, lr=1, keep_path=True)
    assert not result.success
    assert "lr is probably too large" in result.message
    assert 1e290 < result.fun == compute_quadratic(result.x)[0] < math.inf
    assert len(result.path) == len(result.losses) + 1 == result.nit + 1
    assert (result.path[-1] == result.x).all()


@pytest.mark.parametrize("max_steps", [3, 50])
def test_nonfinite_gradient_returns_the_last_finite_point(max_steps):
    result = minimize(lambda x: (x, 1 if x > 0 else math.nan), 2.5, "sgd", lr=1, max_steps=max_steps)
    assert (result.x, result.fun, result.nit, result.success) == (0.5, 0.5, 2, False)
    assert result.message.startswith("The gradient was not finite after step 3")


def test_nonfinite_message_names_x0_or_the_data():
    result = minimize(lambda x: (math.inf, 1), 2, "sgd")
    assert (result.x, result.fun, result.nit, result.success) == (2, math.inf, 0, False)
    assert "at x0" in result.message
    result = minimize(lambda x, v: (v, 1), 0, "sgd", lr=1, data=iter([1, 1, 1, math.nan]))
    assert (result.x, result.fun) == (-2, 1)
    assert "check the data" in result.message


def test_overflowing_gradient_norm_is_not_a_nonfinite_gradient():
    result = minimize(lambda x: (0, np.full(2, 1e30, np.float32)), [0, 0], "sgd", lr=1e-30, max_steps=1)
    assert result.x == pytest.approx([-1, -1])


@pytest.mark.parametrize(("interrupted_calls", "loss"), [({3}, -3), ({3, 4}, math.nan)])
def test_interrupt_returns_the_last_point(interrupted_calls, loss):
    call_indices = itertools.count()

    def fun(x):
        if next(call_indices) in interrupted_calls:
            raise KeyboardInterrupt
        return x, 1

    result = minimize(fun, 0, "sgd", lr=1, keep_path=True)
    assert (result.x, result.nit, result.success, result.reason) == (-3, 3, False, "interrupted")
    np.testing.assert_equal([result.fun, result.losses, result.path], [loss, [0, -1, -2], [0, -1, -2, -3]])


def test_interrupt_before_the_first_batch_returns_x0():
    def generate_batches():
        raise KeyboardInterrupt
        yield

    result = minimize(lambda x, v: (x, v), 2, "sgd", data=generate_batches())
    assert (result.x, result.nit, result.reason) == (2, 0, "interrupted")


@pytest.mark.parametrize("max_steps", [2, 50])
def test_overflow_error_returns_the_last_finite_point(max_steps):
    def fun(x):
        return math.cosh(x), math.sinh(x)

    result = minimize(fun, 3, "sgd", lr=2, max_steps=max_steps)
    assert (result.reason, result.nit, result.x) == ("nonfinite", 1, pytest.approx(3 - 2 * math.sinh(3)))
    with pytest.raises(OverflowError):
        minimize(fun, 1000, "sgd")


@pytest.mark.parametrize("sign", [1, -1])
def test_finite_divergence_is_not_a_success(sign):
    def run_sgd(fun):
        return minimize(fun, 1, "sgd", lr=1.5, max_steps=20, maximize=sign < 0)

    result = run_sgd(lambda x: (sign * x * x, sign * 2 * x))
    assert (result.fun, result.reason, result.success) == (sign * 4**20, "max_steps", False)
    assert "lr is probably too large" in result.message
    assert run_sgd(lambda x: (-sign * x * x, -sign * 2 * x)).success


def test_max_epochs_may_be_infinite():
    result = minimize(lambda x: (x, 1), 0, "sgd", lr=1, max_epochs=math.inf, target_loss=-10_001)
    assert (result.nit, result.success) == (10_001, True)


@pytest.mark.parametrize("side", [2, 100])
def test_gtol_bounds_the_norm_of_small_and_large_complex_gradients(side):
    def count_steps(gtol):
        x0 = np.full((side, side), 3 + 4j, order="F")
        return minimize(lambda x: (0, x), x0, "sgd", lr=0.5, gtol=gtol * side).nit

    assert (count_steps(5.01), count_steps(4.99)) == (0, 1)


def test_convergence_check_does_not_change_the_iterates_when_fun_reuses_its_gradient_buffer():
    buffer = np.zeros(3)

    def compute_into_buffer(w, X, y):
        loss, buffer[:] = compute_least_squares(w, X, y)
        return loss, buffer

    options = {"lr": 0.1, "data": make_regression_data(), "batch_size": 20, "max_epochs": 3}
    expected = minimize(compute_least_squares, [0, 0, 0], "sgd", **options)
    actual = minimize(compute_into_buffer, [0, 0, 0], "sgd", gtol=0, **options)
    np.testing.assert_array_equal(actual.x, expected.x)
