"""Trajectories, checked against torch.optim and closed forms."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import talweg
from talweg import rules
from talweg.lab.optimizer_spec import parse_spec
from talweg.lab.paths import surfaces, trajectories

pytestmark = pytest.mark.cpu


def compute_trajectory(text, rule, start=None, steps=None, noise=0.0):
    surface = surfaces.find_surface(text, start)
    surface = replace(surface, steps=steps or surface.steps)
    return trajectories.compute_trajectories(surface, [parse_spec(rule)], noise)[0]


def test_adam_trajectory_matches_torch():
    p = torch.tensor([-1.0, 2.0], dtype=torch.float64, requires_grad=True)
    optimizer, expected = torch.optim.Adam([p], lr=0.1), [p.tolist()]
    for _ in range(40):
        optimizer.zero_grad()
        ((1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2).backward()
        optimizer.step()
        expected.append(p.tolist())
    np.testing.assert_allclose(
        compute_trajectory("rosenbrock", "adam:lr=0.1", (-1, 2), 40).points, expected, rtol=1e-10
    )


def test_nag_trajectory_has_textbook_iterates():
    theta, v, expected = 2.0, 0.0, [2.0]
    for _ in range(6):
        v = 0.9 * v - 0.3 * (theta + 0.9 * v)
        theta += v
        expected.append(theta)
    result = compute_trajectory("parabola", "nag:lr=0.3")
    np.testing.assert_allclose(result.points[:, 0], expected)
    np.testing.assert_allclose(result.losses, np.square(expected) / 2)


def test_noise_has_requested_standard_deviation():
    updates = np.diff(compute_trajectory("0x + 0y", "sgd:lr=1", steps=2000, noise=0.3).points, axis=0)
    assert updates.std(axis=0) == pytest.approx([0.3, 0.3], rel=0.06)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("x^2", "diverged at step 19"),  # 3¹⁹ is the first power past 10⁹
        ("exp(10x^2)", "diverged at step 1"),
        ("log(x)", "met an undefined value at step 1"),
    ],
)
def test_failed_trajectory_reports_reason(text, reason):
    result = compute_trajectory(text, "sgd:lr=2", (1.0,))
    assert (
        result.termination_reason == reason and np.isfinite(result.losses).all() and not result.has_descended
    )


@pytest.mark.parametrize("rule", rules.RULES)
def test_tuned_lr_reaches_distant_minimum(rule):
    # By default, Muon's decay confines the weights near the origin, and LAMB's steps grow with their norm.
    if rule in ("muon", "normuon", "lamb"):
        rule += ":weight_decay=0"
    result = compute_trajectory("(x - 100)^2 + 3(y + 40)^2", rule, steps=60)
    assert result.losses[-1] < result.losses[0] / 10


@pytest.mark.parametrize("text", ["1e6(x^2 + 5y^2)", "1e-3(x^2 + 5y^2)"])
def test_tuned_lr_follows_scale_of_formula(text):
    result = compute_trajectory(text, "sgd")
    assert result.losses[-1] < result.losses[0] / 1e4


def test_unbounded_surface_is_explored_near_start():
    result = compute_trajectory("x^2 - y^2", "momentum")
    assert result.has_descended and 2 < np.abs(result.points).max() < 10


def test_default_start_is_inside_domain():
    assert compute_trajectory("x log x + y log y", "sgd").points[-1] == pytest.approx(
        [1 / np.e] * 2, abs=1e-3
    )


@pytest.mark.parametrize("name", surfaces.SURFACES)
def test_declared_minima_are_global_minima(name):
    surface = surfaces.find_surface(name)
    value, gradient = surface.formula.evaluate_with_gradient(surface.minima)
    assert not value.any() and not gradient.any()
    assert surface.formula(np.random.default_rng(0).normal(0, 3, (999, len(surface.start)))).min() > 0


def test_tuned_lr_stays_in_declared_range():
    @talweg.rule
    def bounded(x, g, *, lr: talweg.Fraction = 0.1):
        return x - lr * g

    assert compute_trajectory("x^2/1000", bounded).spec.hyperparameters == {"lr": 1}


def test_single_step_on_unbounded_slope_is_short():
    assert np.ptp(compute_trajectory("x", "sgd", start=(1,), steps=1).points) < 3


def test_diverging_optimizer_does_not_affect_the_others():
    surface = surfaces.find_surface("x^2", (1.0,))
    specs = [parse_spec("sgd:lr=1e300"), parse_spec("sgd:lr=0.25")]
    diverged, converged = trajectories.compute_trajectories(surface, specs)
    assert diverged.termination_reason == "diverged at step 1"
    np.testing.assert_allclose(converged.points[:, 0], 0.5 ** np.arange(101))


def test_muon_steps_along_gradient_unlike_its_adamw_branch():
    start, end = compute_trajectory("x + 3y", "muon:lr=1,weight_decay=0", (0, 0), steps=1).points
    step_x, step_y = end - start
    assert step_y / step_x == pytest.approx(3, rel=1e-3)
