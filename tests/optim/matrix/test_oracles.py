"""Muon, NorMuon and SOAP against their float64 formulas, torch and pytorch_optimizer."""

import inspect
import math
from functools import partial

import numpy as np
import pytest
import torch

import talweg
from talweg import optim
from talweg.optim.adapter import TorchAdapter
from tests.helpers import assert_bitwise_equal, clone_parameters, make_parameters, run_steps, save_and_load
from tests.optim.matrix.reference import (
    POLAR_EXPRESS,
    TORCH_COEFFICIENTS,
    apply_gradients,
    compute_relative_error,
    make_language_model,
    orthogonalize_by_svd,
    parametrize_matrix_classes,
    run_model_steps,
    run_muon_formula,
)

assert_close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-9)


def make_trajectory_inputs(shape, step_count=3):
    """Return a float64 weight and `step_count` gradients."""
    weight, *gradients = torch.randn(step_count + 1, *shape, dtype=torch.float64)
    return weight, gradients


@pytest.mark.parametrize(
    ("shape", "options", "scale", "coefficients"),
    [
        ((6, 6), {}, 1, TORCH_COEFFICIENTS),
        ((20, 5), {"nesterov": False}, 2, TORCH_COEFFICIENTS),
        ((5, 20), {"adjust_lr_fn": "original", "ns_steps": 8}, 1, TORCH_COEFFICIENTS[:1] * 8),
        ((5, 20), {"adjust_lr_fn": "spectral_unclamped"}, 0.5, TORCH_COEFFICIENTS),
        ((4, 25), {"adjust_lr_fn": "match_rms_adamw", "ns_coefficients": "polar_express"}, 1, POLAR_EXPRESS),
        ((7, 7), {"ns_coefficients": [1.5, -0.5, 0], "ns_steps": 2}, 1, [(1.5, -0.5, 0)] * 2),
        ((1, 9), {}, 1, TORCH_COEFFICIENTS),
        ((9, 1), {}, 3, TORCH_COEFFICIENTS),
    ],
)
def test_muon_matches_float64_formula(shape, options, scale, coefficients, backend):
    weight, gradients = make_trajectory_inputs(shape)
    actual = apply_gradients(partial(optim.Muon, lr=0.1, backend=backend, **options), weight, gradients)
    nesterov = options.get("nesterov", True)
    assert_close(actual, run_muon_formula(weight, gradients, 0.1, scale, coefficients, nesterov))


def test_polar_express_converges_with_more_iterations():
    create_optimizer = partial(optim.Muon, lr=1, ns_coefficients="polar_express", ns_steps=9)
    weight, gradients = make_trajectory_inputs((6, 20), 1)
    singular_values = torch.linalg.svdvals(apply_gradients(create_optimizer, 0 * weight, gradients))
    assert_close(singular_values, torch.ones_like(singular_values))


@pytest.mark.parametrize("shape", [(6, 20), (20, 6), (3, 6, 20)], ids=["wide", "tall", "experts"])
def test_normuon_matches_float64_formula(shape, backend):
    weight, gradients = make_trajectory_inputs(shape)

    def create_optimizer(params):
        group = {"params": params, "use_muon": True, "stacked": True}
        return optim.NorMuon([group], lr=0.1, beta2=0.8, backend=backend)

    expected = run_muon_formula(weight, gradients, 0.1, 0.2 * math.sqrt(20), POLAR_EXPRESS, beta2=0.8)
    assert_close(apply_gradients(create_optimizer, weight, gradients), expected)


@pytest.mark.parametrize("iteration_dtype", ["float32", "float16"])
@pytest.mark.parametrize("decay_exponent", [0, 1, 2, 50], ids=["flat", "harmonic", "quadratic", "rank_1"])
@pytest.mark.parametrize("shape", [(48, 48), (32, 128), (200, 8)])
def test_muon_error_is_no_larger_than_torch(shape, decay_exponent, iteration_dtype, monkeypatch):
    monkeypatch.setattr(TorchAdapter, "get_iteration_dtype", lambda self, array: iteration_dtype)
    left, values, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    gradient = left * values * torch.arange(1.0, min(shape) + 1) ** -decay_exponent @ right
    expected = -math.sqrt(max(1, shape[0] / shape[1])) * orthogonalize_by_svd(gradient)
    error, torch_error = (
        compute_relative_error(apply_gradients(partial(cls, lr=1), torch.zeros(shape), [gradient]), expected)
        for cls in (optim.Muon, torch.optim.Muon)
    )
    assert error < torch_error * (0.1 if iteration_dtype == "float32" else 1)


def test_muon_has_the_signature_and_defaults_of_torch():
    torch_parameters = inspect.signature(torch.optim.Muon).parameters
    assert list(inspect.signature(optim.Muon).parameters)[: len(torch_parameters)] == list(torch_parameters)
    optimizer = optim.Muon(make_parameters((2, 2)))
    assert isinstance(optimizer, torch.optim.Muon)
    assert optimizer.defaults.items() >= torch.optim.Muon(make_parameters((2, 2))).defaults.items()


@pytest.mark.parametrize(
    ("source_class", "target_class"),
    [(torch.optim.Muon, optim.Muon), (optim.Muon, torch.optim.Muon)],
    ids=["from_torch", "to_torch"],
)
def test_muon_exchanges_checkpoints_with_torch(source_class, target_class):
    params = make_parameters((12, 30), (30, 12))
    source = run_steps(source_class(params, lr=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"), 3)
    initial_params, resumed_params = clone_parameters(params), clone_parameters(params)
    target = target_class(resumed_params)
    target.load_state_dict(save_and_load(source.state_dict()))
    for optimizer in (source, target):
        run_steps(optimizer, 2, seed=1)
    for initial, expected, actual in zip(initial_params, params, resumed_params):
        torch.testing.assert_close(
            target.state[actual]["momentum_buffer"], source.state[expected]["momentum_buffer"]
        )
        assert compute_relative_error(actual - initial, expected - initial) < 0.04  # torch uses bfloat16


def test_normuon_matches_pytorch_optimizer():
    oracle_class = pytest.importorskip("pytorch_optimizer").NorMuon
    weight = torch.zeros(12, 30)
    gradients = torch.randn(4, 12, 30) * torch.logspace(-3, 0, 12)[:, None]
    options = {"ns_coefficients": TORCH_COEFFICIENTS[0], "adjust_lr_fn": "original", "weight_decay": 0}
    expected = apply_gradients(
        lambda params: oracle_class([{"params": params, "use_muon": True}]), weight, gradients
    )
    normuon_error, muon_error = (
        compute_relative_error(apply_gradients(partial(cls, lr=0.02, **options), weight, gradients), expected)
        for cls in (optim.NorMuon, optim.Muon)
    )
    assert normuon_error < 0.04 < 0.2 < muon_error  # the oracle uses bfloat16


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((7, 7), {}),
        ((6, 7), {"betas": (0.8, 0.5), "shampoo_beta": 0.3, "precondition_frequency": 2, "eps": 0.1}),
        ((5, 12), {"max_precondition_dim": 8, "precondition_frequency": 3}),
        ((12, 5), {"max_precondition_dim": 8, "precondition_frequency": 3}),
    ],
    ids=["defaults", "options", "left", "right"],
)
def test_soap_matches_pytorch_optimizer(shape, options, backend):
    oracle_class = pytest.importorskip("pytorch_optimizer").SOAP
    weight, gradients = make_trajectory_inputs(shape, 13)
    # Each step scales other rows and columns, so that the eigenvectors change their order.
    gradients = [gradient * torch.rand(shape[0], 1) * torch.rand(shape[1]) for gradient in gradients]
    options = {"lr": 0.1, "weight_decay": 0} | options
    actual = apply_gradients(partial(optim.SOAP, backend=backend, **options), weight, gradients)
    expected = apply_gradients(partial(oracle_class, **options), weight, gradients)
    assert compute_relative_error(actual - weight, expected - weight) < 1e-4  # the oracle's QR is float32


@parametrize_matrix_classes
def test_other_parameters_match_torch_adamw(cls):
    model, reference_model = make_language_model(), make_language_model()
    prefix = "" if cls is optim.SOAP else "adamw_"
    optimizer = cls(model, lr=0.1, weight_decay=0.3, **{f"{prefix}betas": (0.5, 0.7), f"{prefix}eps": 0.1})
    vectors = [param for param in reference_model.parameters() if param.ndim == 1]
    groups = [{"params": [reference_model[0].weight, reference_model[5].weight]}]
    groups.append({"params": vectors, "weight_decay": 0})
    reference = torch.optim.AdamW(groups, lr=0.1, betas=(0.5, 0.7), eps=0.1, weight_decay=0.3)
    run_model_steps(model, optimizer)
    run_model_steps(reference_model, reference)
    for name, param in model.named_parameters():
        assert torch.allclose(param, reference_model.get_parameter(name)) == (
            name not in ("1.weight", "3.weight")
        )


@pytest.mark.cpu
@parametrize_matrix_classes
def test_numpy_matches_torch_on_a_whole_model(cls):
    params = make_parameters((6, 6), (6,), (8, 2, 2, 2), dtype=torch.float64)
    arrays = [param.detach().numpy().copy() for param in params]
    options = (
        {"ns_coefficients": "polar_express", "adjust_lr_fn": "match_rms_adamw"} if cls is optim.Muon else {}
    )
    optimizer = cls([{"params": [param], "use_muon": param.ndim > 1} for param in params], lr=0.1, **options)
    array_optimizer = talweg.ArrayOptimizer(arrays, cls.__name__, lr=0.1)
    for seed in range(12):
        run_steps(optimizer, 1, seed)
        array_optimizer.step([param.grad.numpy() for param in params])
    for array, param in zip(arrays, params):
        np.testing.assert_allclose(array, param.detach().numpy(), atol=1e-6)


@parametrize_matrix_classes
def test_stacked_matrices_match_separate_optimizers(cls):
    params = make_parameters((6, 6), (6, 6), (6, 6), dtype=torch.float64)
    gradients = torch.randn(14, 3, 6, 6, dtype=torch.float64)
    # Each matrix starts on another step, so SOAP refreshes their bases on different steps.
    expected = [apply_gradients(cls, param, gradients[index:, index]) for index, param in enumerate(params)]
    optimizer = cls(params)
    for step, step_gradients in enumerate(gradients):
        for index, param in enumerate(params):
            param.grad = step_gradients[index] if step >= index else None
        optimizer.step()
    assert_close([param.detach() for param in params], expected)


@parametrize_matrix_classes
@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16, "8bit"])
def test_resuming_is_exact(cls, state_dtype):
    model, resumed_model = make_language_model(torch.float32), make_language_model(torch.float32)
    optimizer, resumed_optimizer = (
        cls(model, state_dtype=state_dtype),
        cls(resumed_model, state_dtype=state_dtype),
    )
    run_model_steps(model, optimizer, range(8))
    resumed_model.load_state_dict(model.state_dict())
    resumed_optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
    expected = run_model_steps(model, optimizer, range(8, 13))
    assert_bitwise_equal(run_model_steps(resumed_model, resumed_optimizer, range(8, 13)), expected)
