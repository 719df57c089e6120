"""Adafactor, ASGD, LAMB, StableAdamW, Prodigy and AdEMAMix against their oracles and known failures."""

import functools

import numpy as np
import pytest
import torch
from torch.nn import Parameter

import talweg
from talweg import optim, rules
from talweg.compiler.compile import compile_rule
from talweg.compiler.lowering import CompileKey
from talweg.graph.shape import ELEMENT
from tests.helpers import (
    OracleComparison,
    assert_bitwise_equal,
    assert_close_in_float64,
    clone_parameters,
    make_parameters,
    run_steps,
)
from tests.reduction_oracles import (
    ADAFACTOR_OPTIONS,
    ORACLE_CASES,
    OracleCase,
    import_oracle,
    parametrize_oracle_classes,
)

SHAPES = [(), (37,), (11, 19), (5, 3, 7)]
ADAFACTOR = OracleCase("Adafactor", ADAFACTOR_OPTIONS)


def make_correlated_gradient(param, scale=1.0):
    """Return a noisy gradient of a quadratic, on which Prodigy's estimate grows."""
    return scale * (param.detach() + 0.5 * torch.randn_like(param))


def compare_with_oracle(case, shapes, dtype, backend):
    comparison = OracleComparison(case, make_parameters(*shapes, dtype=dtype), backend=backend)
    for step, scale in enumerate([1.0, 1e-3, 5.0, 1.0] * 2):
        comparison.step_and_compare(make_gradient=functools.partial(make_correlated_gradient, scale=scale))
        for optimizer in (comparison.optimizer, comparison.reference):
            optimizer.param_groups[0]["lr"] *= 2.0 if step % 2 else 0.4
    assert comparison.optimizer.plan().backends == {backend}


@pytest.mark.parametrize("case", ORACLE_CASES, ids=str)
def test_rule_matches_oracle_in_float64(case, backend):
    compare_with_oracle(case, SHAPES, torch.float64, backend)


@parametrize_oracle_classes
def test_rule_matches_oracle_in_float32(case, backend):
    compare_with_oracle(case, SHAPES, torch.float32, backend)


@pytest.mark.parametrize(
    ("rule_name", "class_name", "oracle_options"),
    [
        ("adafactor", "Adafactor", {}),
        ("asgd", "ASGD", {}),
        ("lamb", "LAMB", {"max_grad_norm": None}),
        ("stable_adamw", "StableAdamW", {"lr": 1e-3, "triton": False}),
        ("prodigy", "Prodigy", {}),
        ("ademamix", "AdEMAMix", {}),
    ],
)
@pytest.mark.parametrize("numpy_backend", ["llvm", "eager"])
@pytest.mark.cpu
def test_numpy_rule_with_defaults_matches_oracle(rule_name, class_name, oracle_options, numpy_backend):
    params = make_parameters((37,), (11, 19), dtype=torch.float64)
    weights = [param.detach().numpy().copy() for param in params]
    optimizer = talweg.ArrayOptimizer(weights, rule_name, backend=numpy_backend)
    reference = import_oracle(class_name)(params, **oracle_options)
    tolerance = 1e-7 if class_name == "ASGD" else 1e-12  # torch stores its `eta` in float32
    for _ in range(8):
        for param in params:
            param.grad = make_correlated_gradient(param)
        optimizer.step([param.grad.numpy() for param in params])
        reference.step()
        for weight, param in zip(weights, params):
            np.testing.assert_allclose(weight, param.detach().numpy(), rtol=tolerance, atol=tolerance)


def test_lamb_clips_by_default_as_timm_does():
    params = make_parameters((11, 19), dtype=torch.float64)
    reference_params = clone_parameters(params)
    optimizer = run_steps(optim.LAMB(params), 3)
    reference = run_steps(import_oracle("LAMB")(reference_params), 3)
    torch.testing.assert_close(
        optimizer.state[params[0]]["exp_avg"], reference.state[reference_params[0]]["exp_avg"]
    )


@pytest.mark.parametrize(
    ("rule_name", "options", "expected_count"),
    [("adafactor", {}, 3), ("lamb", {"max_grad_norm": 1.0}, 3), ("stable_adamw", {}, 2), ("prodigy", {}, 2)],
)
def test_schedule_has_few_passes_and_no_full_size_temporary(rule_name, options, expected_count):
    rule = rules.find(rule_name)
    schedule = compile_rule(CompileKey(rule, rule.get_static_options(options))).schedule
    assert sum(kernel.shape == ELEMENT for kernel in schedule.kernels) == expected_count
    assert ELEMENT not in {buffer.shape for buffer in schedule.temporaries}


@parametrize_oracle_classes
def test_zero_gradient_gives_finite_state_and_no_update(case, backend):
    params = [*make_parameters((4, 6), (5,)), Parameter(torch.zeros(3))]
    expected = clone_parameters(params)
    options = {"LAMB": {"always_adapt": True}, "ASGD": {"lambd": 0}}.get(case.name, {})
    optimizer = case.create_optimizer(params, weight_decay=0, backend=backend, **options)
    for _ in range(2):
        for param in params:
            param.grad = torch.zeros_like(param)
        optimizer.step()
    assert_bitwise_equal(params, expected)
    assert all(value.isfinite().all() for state in optimizer.state.values() for value in state.values())


def test_adafactor_leaves_zero_row_and_column_unchanged(backend):
    def make_gradient(param):
        gradient = torch.randn_like(param)
        gradient[1] = gradient[:, 2] = 0
        return gradient

    (param,) = make_parameters((4, 6))
    initial = param.detach().clone()
    OracleComparison(ADAFACTOR, [param], backend=backend).step_and_compare(3, make_gradient)
    assert_bitwise_equal([param[1], param[:, 2]], [initial[1], initial[:, 2]])


@pytest.mark.parametrize(
    ("shape", "memory_format"),
    [
        ((1, 9), torch.contiguous_format),
        ((9, 1), torch.contiguous_format),
        ((300, 130), torch.contiguous_format),
        ((3, 260, 129), torch.contiguous_format),
        ((64, 64, 1, 1), torch.contiguous_format),
        ((67, 3, 1, 1), torch.channels_last),
        ((7, 11, 3, 3), torch.contiguous_format),
        ((7, 11, 3, 3), torch.channels_last),
        ((4099, 2, 5), torch.contiguous_format),
        ((4, 3, 7, 7), torch.channels_last),
    ],
    ids=str,
)
@pytest.mark.parametrize("cpu_backend", ["llvm", "eager"])
@pytest.mark.cpu
def test_adafactor_matches_oracle_for_any_shape_and_layout(shape, memory_format, cpu_backend):
    param = Parameter(torch.randn(shape).to(memory_format=memory_format))
    comparison = OracleComparison(ADAFACTOR, [param], backend=cpu_backend).step_and_compare(3)
    for key in ("row_var", "col_var"):
        expected = comparison.reference.state[comparison.reference_params[0]][key]
        torch.testing.assert_close(comparison.optimizer.state[param][key], expected.float())


@pytest.mark.parametrize("shape", [(64, 64), (32, 16, 3, 3)], ids=str)
@pytest.mark.parametrize("master_weights", [False, True])
def test_adafactor_makes_float32_progress_on_bfloat16_weights(shape, master_weights):
    distances = []
    for dtype in (torch.bfloat16, torch.float32):
        param = Parameter(torch.ones(shape, dtype=dtype))
        optimizer = optim.Adafactor([param], lr=1e-4, master_weights=master_weights)
        param.grad = torch.full_like(param, 1e-3)
        for _ in range(200):
            optimizer.step()
        distances.append(1 - param.double().mean().item())
    assert distances[1] == pytest.approx(1 - (1 - 1e-4) ** 200, rel=1e-3)
    assert distances[0] == pytest.approx(distances[1], rel=0.05)


def test_absolute_adafactor_matches_transformers(backend):
    transformers = pytest.importorskip("transformers")
    options = {"lr": 0.9, "weight_decay": 0.1, "relative_step": False, "scale_parameter": False}
    params = make_parameters(*SHAPES[1:])
    reference_params = clone_parameters(params)
    run_steps(optim.Adafactor(params, backend=backend, **options), 5)
    run_steps(transformers.Adafactor(reference_params, **options), 5)
    torch.testing.assert_close(params, reference_params)


def test_asgd_evaluation_weights_are_torchs_average():
    params = make_parameters((37,), dtype=torch.float64)
    comparison = OracleComparison(OracleCase("ASGD", {"t0": 1}), params).step_and_compare(6)
    expected = comparison.reference.state[comparison.reference_params[0]]["ax"]
    assert not torch.allclose(params[0], expected)
    with comparison.optimizer.eval_weights():
        assert_close_in_float64(params[0].detach(), expected)


def test_ademamix_warmup_of_zero_steps_is_no_warmup(backend):
    params = make_parameters((37,), dtype=torch.float64)
    reference_params = clone_parameters(params)
    run_steps(optim.AdEMAMix(params, t_alpha_beta3=0, backend=backend), 3)
    run_steps(import_oracle("AdEMAMix")(reference_params), 3)
    assert_close_in_float64(params, reference_params)


def step_on_quadratic(optimizer, params, step_count):
    for _ in range(step_count):
        for param in params:
            param.grad = param.detach() - 3
        optimizer.step()
    return optimizer


def test_prodigy_matches_oracle_with_frozen_group_and_warmup_from_zero(backend):
    def train(optimizer_class, params, **options):
        optimizer = optimizer_class([{"params": [param]} for param in params], d0=1e-3, **options)
        for lr in (0.0, 0.5, 1.0):
            for group, factor in zip(optimizer.param_groups, (1, 0, 1)):
                group["lr"] = lr * factor
            step_on_quadratic(optimizer, params, 3)
        return optimizer

    params = make_parameters((5,), (7,), (3, 4), dtype=torch.float64)
    reference_params = clone_parameters(params)
    optimizer = train(optim.Prodigy, params, backend=backend)
    reference = train(import_oracle("Prodigy"), reference_params)
    assert_close_in_float64(params, reference_params)
    assert optimizer.d == pytest.approx(reference.param_groups[0]["d"], rel=1e-12)
    assert optimizer.d > 2e-3


def test_prodigy_result_does_not_depend_on_order_of_groups_with_different_rates():
    params = make_parameters((5,), (3, 4), dtype=torch.float64)
    reversed_params = clone_parameters(params)
    for weights, order in ((params, 1), (reversed_params, -1)):
        groups = [{"params": [param], "lr": lr} for param, lr in zip(weights, (1.0, 0.3))]
        assert step_on_quadratic(optim.Prodigy(groups[::order]), weights, 10).d > 1e-5
    assert_close_in_float64(params, reversed_params)


def test_prodigy_step_without_learning_rate_does_not_fix_starting_point():
    params = make_parameters((5,), dtype=torch.float64)
    optimizer = run_steps(optim.Prodigy(params, lr=0), 1)
    params[0].detach().add_(1)  # as if a checkpoint of the model were loaded
    optimizer.param_groups[0]["lr"] = 1.0
    reference_params = clone_parameters(params)
    step_on_quadratic(optimizer, params, 10)
    step_on_quadratic(import_oracle("Prodigy")(reference_params), reference_params, 10)
    assert_close_in_float64(params, reference_params)
