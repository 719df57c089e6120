"""The search and the baseline of `benchmarks.time_to_loss`."""

import math
import os

import pytest
import torch

from benchmarks import grid_search, time_to_loss
from talweg.lab.comparison.code_snippets import Schedule

pytestmark = [pytest.mark.cpu, pytest.mark.lab]

GRIDS = {"a": (1, 2, 3, 4, 5), "b": (1, 2, 3, 4, 5)}


@pytest.mark.parametrize(("optimum", "expected", "edge_names"), [(3, 3, []), (9, 5, ["b"])])
def test_search_finds_optimum_and_reports_edges(optimum, expected, edge_names):
    def get_losses(candidates):
        return [(settings["a"] - 4) ** 2 + (settings["b"] - optimum) ** 2 for settings in candidates]

    settings = grid_search.search_settings(get_losses, {"a": 1, "b": 1, "steps": 7}, GRIDS)
    assert settings == {"a": 4, "b": expected, "steps": 7}
    assert grid_search.find_edge_names(settings, GRIDS) == edge_names


@pytest.mark.parametrize(("target_loss", "expected_steps"), [(1 / 310, 320), (1 / 320, 320), (0, 800)])
def test_search_finds_fewest_steps_that_reach_target(target_loss, expected_steps):
    settings = grid_search.search_min_steps(lambda settings: 1 / settings["steps"], target_loss, 800, {})
    assert settings == {"steps": expected_steps}


def run_fake_trial(name, settings, seed):
    return {"loss": math.inf if settings["diverges"] else os.getpid() + torch.get_num_threads() / 10}


def test_trials_run_in_single_threaded_worker_and_are_cached(tmp_path):
    def get_losses(trial_function):
        with grid_search.TrialRunner(trial_function, 1, tmp_path / "cache.json", "scope") as runner:
            return runner.get_losses("adam", [{"diverges": False}, {"diverges": True}], seeds=[0])

    losses = get_losses(run_fake_trial)
    assert int(losses[0]) != os.getpid()
    assert losses[0] % 1 == pytest.approx(0.1)
    assert get_losses(None) == [losses[0], math.inf]


def test_baseline_clips_gradients():
    model = torch.nn.Linear(3, 1)
    hyperparameters = {"lr": 0.1, "beta1": 0, "beta2": 0.9, "weight_decay": 0}
    optimizer, _ = time_to_loss.create_baseline(hyperparameters, Schedule("linear", 10), model)
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 7.0)
    optimizer.step()
    assert optimizer.state[model.bias]["exp_avg"].item() == pytest.approx(0.5)
