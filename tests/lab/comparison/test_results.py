"""Selection of the best rule, ties, tuning at the edge of the grid, and the plot."""

import math

import pytest
import torch

from talweg import lab
from talweg.lab.comparison.results import Entry
from talweg.lab.comparison.training import CurvePoint, Run, Score
from talweg.lab.comparison.tuning import search_lr
from talweg.lab.optimizer_spec import parse_spec
from tests.lab.comparison.problems import compare_at_constant_lr, make_quadratic_problem

pytestmark = [pytest.mark.cpu, pytest.mark.lab, pytest.mark.usefixtures("shorten_timings")]


def make_comparison(**losses_by_rule):
    """Return a comparison whose runs have the given validation losses."""
    entries = []
    for rule, losses in losses_by_rule.items():
        runs = [
            Run(seed, [CurvePoint(0, 0, 0, loss, loss)], {"validation": Score(loss, None)})
            for seed, loss in enumerate(losses)
        ]
        entries.append(Entry(parse_spec(rule), "", 1, None, [], runs))
    return lab.Comparison("title", entries=entries)


def test_selection_without_tuning_ignores_test_data():
    test = torch.ones(2, 1), torch.ones(2, 1)  # favors the rule that does not move
    comparison = lab.compare(make_quadratic_problem(validation=None, test=test), ["sgd:lr=0", "sgd:lr=0.5"])
    stationary, moving = comparison.records()
    assert stationary["test_loss"] < moving["test_loss"]
    assert (stationary["best"], moving["best"]) == (False, True)


def test_difference_within_standard_deviation_is_tie():
    comparison = make_comparison(sgd=[0.0297, 0.0333, 0.0369], adam=[0.0287, 0.0332, 0.0377], nag=[0.04] * 3)
    assert [record["tied"] for record in comparison.records()] == [True, True, False]
    assert "standard deviation: adam; sgd\n" in str(comparison)
    assert "Lowest" not in str(comparison)


def test_difference_beyond_standard_deviation_has_winner():
    comparison = make_comparison(sgd=[0.037, 0.038, 0.039], adam=[0.033, 0.034, 0.035])
    assert [record["tied"] for record in comparison.records()] == [False, False]
    assert "Lowest validation loss: adam" in str(comparison)


def test_single_seed_warns_that_ties_are_undetected():
    assert "--seeds" in str(make_comparison(sgd=[0.0333], adam=[0.0332]))


def test_last_tuning_round_extends_grid_past_its_edge():
    def evaluate_trial(spec, step_count):
        optimal_lr = 1e-5 if step_count == 80 else 0.1  # full runs prefer a rate that short trials reject
        return abs(math.log(spec.values["lr"] / optimal_lr))

    spec, trials = search_lr(parse_spec("sgd:lr=0.1"), 80, evaluate_trial)
    assert spec.values["lr"] == 1e-5
    assert {3e-6, 3e-5} <= {trial.lr for trial in trials if trial.steps == 80}


def test_plot_shows_validation_loss_against_steps_and_seconds():
    validation = torch.ones(2, 1), torch.full((2, 1), -1.0)
    comparison = compare_at_constant_lr(make_quadratic_problem(validation=validation), "sgd:lr=0.5", epochs=3)
    by_steps, by_seconds = (axes.lines[0] for axes in comparison.figure().axes)
    expected_losses = pytest.approx([(0.5**step + 1) ** 2 / 2 for step in range(4)])
    assert list(by_steps.get_xdata()) == [0, 1, 2, 3]
    assert list(by_seconds.get_xdata()) == [point.seconds for point in comparison.entries[0].runs[0].curve]
    assert list(by_steps.get_ydata()) == expected_losses
    assert list(by_seconds.get_ydata()) == expected_losses


def test_tuning_plot_shows_loss_against_lr():
    comparison = compare_at_constant_lr(make_quadratic_problem(), "sgd:lr=1", epochs=8, tune=True)
    first_round = comparison.figure().axes[2].lines[0]
    lrs = first_round.get_xdata()
    assert len(lrs) > 5
    assert list(first_round.get_ydata()) == pytest.approx([(1 - lr) ** 2 / 2 for lr in lrs], abs=1e-6)


def test_default_rules_have_distinct_colors():
    comparison = lab.compare(make_quadratic_problem(), epochs=1)
    colors = {line.get_color() for line in comparison.figure().axes[0].lines}
    assert len(colors) == len(comparison.entries) >= 10
