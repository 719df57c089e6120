"""Saving and loading the state of an ArrayOptimizer."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from talweg import ArrayOptimizer, schedules
from tests.arrays import reference

pytestmark = pytest.mark.cpu

RELEASED_DIRECTORY = Path(__file__).with_name("released")
"""State dicts from released versions, after three steps of `make_gradients`. Never regenerate them."""


def make_weights():
    rng = np.random.default_rng(0)
    return {
        "permuted": rng.normal(size=(5, 6, 7)).astype(np.float32).transpose(1, 2, 0),
        "others": [rng.normal(size=70).astype(np.float16), np.array(1.0), np.ones(3, complex), np.ones(0)],
        "frozen": np.ones(2),
    }


def concatenate_weights(opt):
    return np.concatenate([opt.weights["permuted"], *opt.weights["others"]], axis=None)


def run_steps(opt, step_count):
    for _ in range(step_count):
        rng = np.random.default_rng(opt.steps)
        arrays = [opt.weights["permuted"], *opt.weights["others"]]
        shapes = [array.shape for array in arrays]
        gradients = [rng.normal(size=shape) * 10 ** rng.uniform(-6, 0, shape) for shape in shapes]
        opt.step({"permuted": gradients[0], "others": gradients[1:], "frozen": None})
    return opt


@pytest.mark.parametrize(
    ("rule", "options"),
    [("nadam", {}), ("nag", {"ema_decay": 0.9}), ("adam", {"state_dtype": "8bit"})],
)
def test_resumed_run_is_bitwise_identical(rule, options):
    options = {"lr": schedules.cosine(0.1, 12), **options}
    opt = run_steps(ArrayOptimizer(make_weights(), rule, weight_decay=0.1, **options), 5)
    saved = opt.state_dict()
    resumed = ArrayOptimizer(copy.deepcopy(opt.weights), rule, **options)
    duplicate = copy.deepcopy(opt)
    run_steps(opt, 5)
    resumed.load_state_dict(pickle.loads(pickle.dumps(saved)))
    for other in (resumed, duplicate):
        np.testing.assert_array_equal(concatenate_weights(run_steps(other, 5)), concatenate_weights(opt))
        with opt.eval_weights(), other.eval_weights():
            np.testing.assert_array_equal(concatenate_weights(other), concatenate_weights(opt))


def test_8bit_state_round_trips_exactly():
    rng = np.random.default_rng(0)
    opt = ArrayOptimizer(np.zeros(64 * 2000, np.float32), "adam", state_dtype="8bit")
    opt.step(rng.normal(size=opt.weights.size) * 10 ** rng.uniform(-8, 0, opt.weights.size))
    np.testing.assert_equal(copy.deepcopy(opt).state_dict(), opt.state_dict())


def test_pickle_preserves_weight_identity_and_step_counts():
    opt = ArrayOptimizer([np.zeros(1)], "sgd", lr=schedules.inverse_time(6), skip_nonfinite=True)
    opt.step([[1]])
    opt.step([[np.inf]])
    arrays, opt = pickle.loads(pickle.dumps((opt.weights, opt)))
    opt.step([[1]])
    assert (arrays[0][0], opt.steps, opt.skipped_steps) == (-9, 2, 1)


def test_load_state_dict_copies_state_and_matches_weights_by_name():
    opt = ArrayOptimizer({"a": np.zeros(1), "b": np.zeros(1)}, "momentum", lr=1, momentum=0.5)
    opt.step({"a": [2], "b": [4]})
    saved = opt.state_dict()
    other = ArrayOptimizer({"b": np.zeros(1), "a": np.zeros(1)}, "momentum")
    other.load_state_dict(saved)
    other.step({"a": [0], "b": [0]})
    assert other.weights == {"a": -1, "b": -2}
    assert saved["state"]["weights['a']"]["m"] == 2


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda saved: saved.update(format=2), "has format 2, but this version of talweg reads format 1"),
        (lambda saved: saved.pop("format"), "expected a dict from ArrayOptimizer.state_dict"),
        (lambda saved: saved.pop("steps"), "is missing 'steps'"),
        (lambda saved: saved.update(steps=-1), "must be at least 0"),
        (lambda saved: saved.update(steps="3"), "must be an integer"),
        (lambda saved: saved.update(rule="nadam"), "from the rule nadam, but this optimizer uses adam"),
        (lambda saved: saved["hyperparameters"].update(beta2=2), "beta2 must be in"),
        (lambda saved: saved["state"].pop("weights[1]"), r"the optimizer has weights\[1\]"),
        (lambda saved: saved["state"].update({"weights[2]": {}}), r"state_dict has weights\[2\]"),
        (lambda saved: saved["state"]["weights[1]"].pop("v"), r"weights\[1\] has state without 'v'"),
        (lambda saved: saved["state"]["weights[1]"].update(m=np.ones(1)), r"state 'm' has shape \(1,\)"),
    ],
)
def test_invalid_state_dict_raises_and_changes_nothing(corrupt, message):
    opt = ArrayOptimizer([np.ones(2), np.ones(3)], "adam")
    opt.step(opt.weights)
    saved = opt.state_dict()
    opt.lr = 0.5
    opt.step(opt.weights)
    before = opt.state_dict()
    corrupt(saved)
    with pytest.raises(ValueError, match=message):
        opt.load_state_dict(saved)
    np.testing.assert_equal(opt.state_dict(), before)


def make_gradients(shape):
    return [np.cos(t + np.arange(np.prod(shape))).reshape(shape) for t in range(6)]


def load_released_state_dict(name):
    def decode_array(item):
        return np.array(item["values"], item["dtype"]) if item.keys() == {"dtype", "values"} else item

    text = (RELEASED_DIRECTORY / f"{name}.json").read_text(encoding="utf-8")
    return json.loads(text, object_hook=decode_array)


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [("format1-adam", {"ema_decay": 0.5}, 1e-12), ("format1-adam-8bit", {"state_dtype": "8bit"}, 0.02)],
)
def test_released_state_dicts_resume(name, options, tolerance):
    def get_expected_weights(step_count):
        return reference.run_adam(np.ones((2, 3)), make_gradients((2, 3))[:step_count])

    opt = ArrayOptimizer({"w": [get_expected_weights(3)]}, "adam", **options)
    opt.load_state_dict(load_released_state_dict(name))
    for gradient in make_gradients((2, 3))[3:]:
        opt.step({"w": [gradient]})
    assert opt.steps == 6
    np.testing.assert_allclose(opt.weights["w"][0], get_expected_weights(6), atol=tolerance)
    if "ema_decay" in options:
        with opt.eval_weights():
            average = get_expected_weights(0) / 64
            average += sum(get_expected_weights(t) / 2 ** (7 - t) for t in range(1, 7))
            np.testing.assert_allclose(opt.weights["w"][0], average)
