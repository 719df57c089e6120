"""The iterates, result and arguments of minimize."""

import itertools
import math
import re

import numpy as np
import pytest

from talweg import minimize, schedules
from talweg.arrays import descent
from tests.arrays import parametrize_backends
from tests.arrays.reference import (
    CURVATURE,
    compute_quadratic,
    run_nesterov,
)

pytestmark = pytest.mark.cpu


def test_sgd_result_matches_closed_form():
    x0 = np.ones(2)
    result = minimize(compute_quadratic, x0, "sgd", lr=0.05, max_steps=4, keep_path=True)
    path = (1 - 0.05 * CURVATURE) ** np.arange(5)[:, None]
    np.testing.assert_allclose(result.path, path)
    np.testing.assert_allclose(result.x, path[-1])
    np.testing.assert_allclose(result.jac, CURVATURE * path[-1])
    np.testing.assert_allclose([*result.losses, result.fun], [compute_quadratic(x)[0] for x in path])
    assert (result.nit, result.nfev, result.success, result.reason) == (4, 5, True, "max_steps")
    assert x0.tolist() == [1, 1]


@parametrize_backends
def test_nag_iterates_match_reference_under_a_schedule(backend):
    lr = schedules.inverse_sqrt(0.05)
    steps = []
    result = minimize(
        compute_quadratic,
        [1, 2],
        "nag",
        lr=lr,
        max_steps=9,
        keep_path=True,
        callback=steps.append,
        backend=backend,
    )
    path = run_nesterov(lambda x: CURVATURE * x, [1, 2], 9, lr)
    np.testing.assert_allclose(result.path, path)
    np.testing.assert_allclose([step.x for step in steps], path[1:])
    assert result.fun == pytest.approx(compute_quadratic(path[-1])[0])


def test_x_is_the_ema_with_ema_decay():
    result = minimize(lambda x: (x, 1), 0, "sgd", lr=1, ema_decay=0.5, max_steps=3, keep_path=True)
    assert result.path.tolist() == [0, -0.5, -1.25, -2.125]
    assert result.x == result.fun == -2.125


@pytest.mark.parametrize("rule", ["sgd", "nag"])
def test_x_keeps_the_nesting_and_dtypes_of_x0(rule):
    def fun(x):
        assert isinstance(x["number"], float)
        return x["number"] ** 2 / 2, x | {"frozen": None}

    arrays = [np.ones(2, np.float16), np.ones(2, ">f4"), np.full(2, 1 + 1j), np.broadcast_to(1.0, 2)]
    x0 = {"number": 1, "grid": [[1, 1], [1, 1]], "arrays": arrays, "frozen": 7}
    options = {"momentum": 0} if rule == "nag" else {}
    result = minimize(fun, x0, rule, lr=0.5, max_steps=2, keep_path=True, **options)
    assert (result.x["number"], result.x["frozen"]) == (0.25, 7)
    assert result.path["grid"].shape == (3, 2, 2)
    for actual, initial in zip(result.x["arrays"], arrays, strict=True):
        assert actual.dtype == initial.dtype.type
        assert (actual == initial / 4).all()


def test_fun_and_callback_may_mutate_x():
    def fun(x):
        loss_and_gradient = compute_quadratic(x)
        x[:] = np.nan
        return loss_and_gradient

    result = minimize(
        fun, [1, 1], "sgd", lr=0.1, max_steps=2, keep_path=True, callback=lambda step: step.x.fill(9)
    )
    np.testing.assert_allclose(result.path, [[1, 1], [0.9, 0], [0.81, 0]], atol=1e-15)


def test_progress_bar_is_shown_only_on_a_terminal(monkeypatch, capsys):
    pytest.importorskip("tqdm")
    monkeypatch.setattr(descent, "PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(descent, "PROGRESS_INTERVAL_SECONDS", 0)
    minimize(compute_quadratic, [1, 1], "sgd", max_steps=5)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    minimize(compute_quadratic, [1, 1], "sgd", max_steps=5, progress=False)
    assert capsys.readouterr().err == ""
    minimize(compute_quadratic, [1, 1], "sgd", max_steps=5)
    output = capsys.readouterr().err
    assert re.search(r" 1/5 \[[^\r]*loss=5\.5\]", output)
    assert output.endswith(" \r")  # the bar is erased


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_step": 3}, "did you mean 'max_steps'"),
        ({"max_steps": -1}, "at least 0"),
        ({"max_steps": 2.5}, "must be an integer"),
        ({"gtol": -1}, "gtol must be in"),
        ({"target_loss": math.nan}, "target_loss must be in"),
        ({"callback": 3}, "callback must be a function"),
        ({"batch_size": 2}, "batch_size needs data"),
        ({"data": (np.ones(3),), "batch_size": 0}, "at least 1"),
        ({"data": (np.ones(3), np.ones(4))}, r"data\[0\] has 3, data\[1\] has 4"),
        ({"data": (np.ones((0, 2)),)}, "no rows"),
        ({"data": ()}, "no rows"),
        ({"data": iter([])}, "no rows"),
        ({"data": (np.ones(3), 0.1)}, r"data\[1\] must have a row for each sample"),
        ({"data": [np.ones(3), np.ones(3)]}, "must be a tuple of arrays"),
        ({"data": iter([1]), "batch_size": 2}, "omit batch_size"),
        ({"data": iter([1]), "max_epochs": 2}, "no epochs"),
        ({"skip_nonfinite": True}, "use ArrayOptimizer"),
        ({"maximize": True, "target_loss": 1}, "negate fun"),
        ({"x0": ["a"]}, r"x0\[0\] must be a dense array of numbers"),
        ({"x0": []}, "no numbers"),
        ({"fun": lambda x: x}, r"must return the pair \(loss, gradient\)"),
        ({"fun": lambda x: (x, 1.0)}, "the loss must be one real number"),
        ({"fun": lambda x: (1.0, 1.0)}, r"gradient has shape \(\)"),
        ({"fun": lambda x: (1.0, 0.0), "gtol": 1}, r"gradient has shape \(\)"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        minimize(**{"fun": compute_quadratic, "x0": [1, 1], "rule": "sgd"} | options)


def test_ragged_list_is_a_container_of_weights():
    result = minimize(lambda x: (0, x), [[2, 4], 6], "sgd", lr=0.5, max_steps=1)
    assert (result.x[0].tolist(), result.x[1]) == ([1, 2], 3)


@pytest.mark.parametrize("order", ["C", "F"])
def test_large_point_is_not_overwritten_while_a_view_of_it_exists(order):
    views = []

    def keep_every_third_point(x):
        if next(call_indices) % 3 == 0:
            views.append(x[::2].T[:5])
        assert x.flags[order]
        return 1.0, np.ones_like(x)

    call_indices = itertools.count()
    result = minimize(keep_every_third_point, np.zeros((300, 200), order=order), "sgd", lr=1.0, max_steps=10)
    assert [np.unique(view).tolist() for view in views] == [[0], [-3], [-6], [-9]]
    assert (result.x == -10).all()
