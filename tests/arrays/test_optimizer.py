"""ArrayOptimizer: nesting, hyperparameters, common options and errors."""

import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest

import talweg
from talweg import ArrayOptimizer
from talweg.rules import RULES
from tests.arrays import parametrize_backends, reference

pytestmark = pytest.mark.cpu

Layer = namedtuple("Layer", ["w", "b"])


def make_nested_weights():
    return {"layers": [Layer(np.ones((2, 3)), np.ones(3, np.float32))], "scale": np.array(1.0)}


def test_numpy_front_end_imports_neither_torch_nor_scipy():
    script = """
import sys, numpy, talweg
talweg.ArrayOptimizer(numpy.ones(3), "adam").step([1, 2, 3])
talweg.minimize(lambda x: (x * x, 2 * x), 1, "nag", max_steps=3)
assert not {"torch", "scipy", "pandas", "tqdm"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(talweg.__file__).parents[1])


def test_gradients_are_matched_by_key_and_none_skips_a_weight():
    weights = make_nested_weights()
    opt = ArrayOptimizer(weights, "SGD", lr=0.5)
    opt.step({"scale": 4, "layers": ([np.ones((2, 3)), None],)})
    layer = weights["layers"][0]
    assert (weights["scale"], layer.w.mean(), layer.b.mean()) == (-1, 0.5, 1)
    assert opt.weights is weights


def test_replaced_weight_is_updated_with_the_previous_state():
    weights = {"w": np.zeros(2)}
    opt = ArrayOptimizer(weights, "momentum", lr=1, momentum=0.5)
    opt.step({"w": [1, 1]})
    old = weights["w"]
    weights["w"] = np.full(2, 10.0)
    opt.step({"w": [1, 1]})
    assert (old[0], weights["w"][0]) == (-1, 8.5)
    weights["w"] = np.zeros(3)
    with pytest.raises(ValueError, match=r"weights\['w'\] has shape \(3,\), but its state"):
        opt.step({"w": [1, 1, 1]})
    weights["b"] = np.zeros(3)
    with pytest.raises(ValueError, match="weights has unexpected key 'b'"):
        opt.step({"w": [1, 1, 1]})


@pytest.mark.parametrize("name", RULES)
def test_eager_backend_matches_llvm_backend(name):
    def run_steps(backend):
        rng = np.random.default_rng(0)
        weights = [np.array(rng.normal(size=shape)) for shape in [(3, 5), (), (4,)]]
        opt = ArrayOptimizer(weights, name, lr=0.05, backend=backend)
        for _ in range(8):
            opt.step([rng.normal(size=weight.shape) for weight in weights])
        assert opt.plan().backends == {backend}
        return np.concatenate(weights, axis=None)

    np.testing.assert_allclose(run_steps("eager"), run_steps("llvm"), rtol=1e-11)


def test_hyperparameter_name_may_equal_an_optimizer_attribute():
    @talweg.rule
    def scaled_sgd(x, g, *, steps, lr=1.0):
        return x - steps * lr * g

    with pytest.raises(TypeError, match="steps has no default"):
        ArrayOptimizer(np.zeros(1), scaled_sgd)
    weight = np.zeros(1)
    opt = ArrayOptimizer(weight, scaled_sgd, steps=2)
    opt.step([1])
    opt.set(steps=5)
    opt.step([1])
    assert (weight[0], opt.steps, opt.hyperparameters["steps"]) == (-7, 2, 5)


def test_hyperparameters_change_by_schedule_and_by_assignment():
    weight = np.zeros(1)
    opt = ArrayOptimizer(weight, "sgd", lr=lambda t: np.where(t < 2, 1, 10.0**t))
    updates = []
    for new_lr in (None, None, None, 0.5, lambda t: t, np.float32(2)):
        if new_lr is not None:
            opt.lr = new_lr
        weight[:] = 0
        opt.step([-1])
        updates.append(weight[0])
    assert updates == [1, 100, 1000, 0.5, 5, 2]
    assert opt.lr == 2


def test_schedule_can_enable_and_disable_weight_decay():
    weight = np.ones(1)
    opt = ArrayOptimizer(weight, "sgd", lr=1, weight_decay=lambda t: [0.0, 0.5, 0.25, 0.0][t - 1])
    for expected in (1, 0.5, 0.375, 0.375):
        opt.step([0])
        assert weight[0] == expected


def test_out_of_range_schedule_value_raises_and_changes_nothing():
    weight = np.zeros(1)
    opt = ArrayOptimizer(weight, "sgd", lr=lambda t: 3.0 - 2 * t)
    opt.step([1])
    for _ in range(2):
        with pytest.raises(ValueError, match=r"lr must be in \[0, inf\), got -1.0"):
            opt.step([1])
    assert (weight[0], opt.steps) == (-1, 1)
    opt.lr = 1
    opt.step([1])
    assert weight[0] == -2


def test_invalid_hyperparameter_change_raises_and_changes_nothing():
    opt = ArrayOptimizer(np.zeros(1), "adam", lr=0.5)
    with pytest.raises(ValueError, match="beta1 must be in"):
        opt.set(lr=1, beta1=1)
    with pytest.raises(AttributeError, match="did you mean 'beta1'"):
        opt.beta_1 = 0.5
    assert repr(opt).startswith("<ArrayOptimizer adam(lr=0.5, beta1=0.9, ")


@parametrize_backends
def test_gradients_are_clipped_and_nonfinite_steps_skipped(backend):
    weights = [np.zeros(1), np.zeros(1)]
    opt = ArrayOptimizer(
        weights, "sgd", lr=lambda t: t, max_grad_norm=1, skip_nonfinite=True, backend=backend
    )
    for gradient in ([[3], [4]], [[np.nan], [1]], [[30], [40]]):
        opt.step(gradient)
    np.testing.assert_allclose(weights, [[-1.8], [-2.4]], rtol=1e-6)
    assert (opt.grad_norm, opt.steps, opt.skipped_steps) == (50, 2, 1)


def test_eval_weights_swaps_in_the_ema_and_restores_the_weights():
    weight = np.zeros(2, complex)
    opt = ArrayOptimizer(weight, "sgd", lr=1, ema_decay=0.5)
    for _ in range(2):
        opt.step([1j, 1])
    with pytest.raises(RuntimeError, match="cannot step inside"), opt.eval_weights():
        assert weight.tolist() == [-1.25j, -1.25]
        opt.step([1, 1])
    assert weight.tolist() == [-2j, -2]


def test_eval_weights_swaps_in_the_nesterov_iterate():
    weight = np.ones(2)
    opt = ArrayOptimizer(weight, "nag", lr=0.05)
    for _ in range(5):
        opt.step(reference.CURVATURE * weight)
    expected = reference.run_nesterov(lambda x: reference.CURVATURE * x, [1, 1], 5, lambda t: 0.05)
    with opt.eval_weights():
        np.testing.assert_allclose(weight, expected[-1])


@pytest.mark.parametrize(("state_dtype", "tolerance"), [(np.float32, 1e-6), ("8bit", 0.05)])
@parametrize_backends
def test_compressed_state_is_close_to_reference(state_dtype, tolerance, backend):
    initial, *gradients = np.random.default_rng(0).normal(size=(6, 10, 20))
    weight = np.asfortranarray(initial)
    opt = ArrayOptimizer(weight, "adam", lr=0.1, state_dtype=state_dtype, backend=backend)
    for gradient in gradients:
        opt.step(gradient)
    assert 1e-12 < abs(weight - reference.run_adam(initial, gradients)).max() < tolerance


@pytest.mark.parametrize(
    ("weights", "rule", "options", "message"),
    [
        (np.ones(1), "adamm", {}, "did you mean 'adam'"),
        (np.ones(1), "adam", {"beta": 0.5}, "did you mean 'beta"),
        (np.ones(1), "adam", {"lr": -1}, "lr must be in"),
        (np.ones(1), "adam", {"lr": lambda t: "fast"}, "lr must be a number"),
        (np.ones(1), "adam", {"state_dtype": "bfloat16"}, "NumPy has no bfloat16"),
        (np.ones(1), "adam", {"master_weights": True}, "bfloat16 weights"),
        (np.ones(1), "adam", {"differentiable": True}, "no derivatives"),
        (np.ones(1), "adam", {"backend": "triton"}, "not on a GPU"),
        ({"a": [np.ones(1, int)]}, "adam", {}, r"weights\['a'\]\[0\] has dtype int"),
        ([np.broadcast_to(1.0, 3)], "adam", {}, r"weights\[0\] is read-only"),
        ([1.0, 2.0], "adam", {}, r"weights\[0\] must be a NumPy array"),
        (np.ma.array([1.0]), "adam", {}, "masked array"),
        ({"a": []}, "adam", {}, "no arrays"),
    ],
)
def test_invalid_constructor_arguments_raise(weights, rule, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ArrayOptimizer(weights, rule, **options)


@pytest.mark.parametrize("has_stepped", [False, True])
@pytest.mark.parametrize(
    ("bias", "message"),
    [
        (np.ones(1), r"weights\['layers'\]\[0\]\[1\] has shape \(3,\).* gradient has shape \(1,\)"),
        (np.ones((1, 3)), r"gradient has shape \(1, 3\)"),
        (1.0, r"gradient has shape \(\)"),
        (np.ones(3, complex), "gradient is complex"),
        (["a", "b", "c"], r"gradient\['layers'\]\[0\]\[1\] must be a dense array of numbers"),
        ([1, [2, 3], 4], "is not an array of numbers"),
        (np.ma.log([1.0, 0.0, 2.0]), "masked entries"),
    ],
)
def test_invalid_gradient_raises_and_changes_nothing(bias, message, has_stepped):
    weights = make_nested_weights()
    opt = ArrayOptimizer(weights, "sgd", lr=0.5)
    if has_stepped:
        opt.step(make_nested_weights())
    with pytest.raises((TypeError, ValueError), match=message):
        opt.step({"layers": [[np.ones((2, 3)), bias]], "scale": 1})
    assert weights["layers"][0].w[0, 0] == weights["scale"] == 1 - has_stepped / 2
    assert opt.steps == has_stepped


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        (
            {"layers": [], "scale": 1},
            r"gradient\['layers'\] must be a list or tuple of length 1, got list of length 0",
        ),
        ({"layers": [np.ones((2, 3))], "scale": 1}, r"\['layers'\]\[0\] must be a list or tuple of length 2"),
        ({"layer": [], "scale": 1}, "gradient is missing key 'layers' and has unexpected key 'layer'"),
        ([1, 2], "gradient must be a dict of length 2, got list"),
    ],
)
def test_gradient_with_different_nesting_raises(gradient, message):
    with pytest.raises(ValueError, match=message):
        ArrayOptimizer(make_nested_weights(), "sgd").step(gradient)


def test_none_as_the_root_gradient_raises():
    with pytest.raises(TypeError, match="gradient must be a dense array of numbers, got NoneType"):
        ArrayOptimizer(np.ones(1), "sgd").step(None)


def test_get_norms_reports_each_updated_array_by_name():
    weights = {"a": np.array([6.0, 8.0]), "b": np.ones(1)}
    optimizer = ArrayOptimizer(weights, "sgd", lr=0.5, track_norms=True)
    optimizer.step({"a": np.array([3.0, 4.0]), "b": None})
    assert optimizer.get_norms() == {"weights['a']": (5, 2.5, 7.5)}
