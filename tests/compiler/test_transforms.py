"""Options that apply to every rule: gradient clipping, skipping non-finite steps, and the weight EMA."""

import copy
import math

import pytest
import torch
from torch.nn import Parameter

import talweg
from talweg import optim
from tests.helpers import (
    ADAM,
    OracleComparison,
    assert_bitwise_equal,
    assert_close_in_float64,
    clone_parameters,
    make_parameters,
    parametrize_classes,
    run_steps,
    to_float64,
)


@parametrize_classes
def test_clipping_matches_clip_grad_norm_across_groups(case, backend):
    params = [
        *make_parameters((40,), (3, 5), dtype=torch.float64),
        *make_parameters((4,), dtype=torch.complex128),
    ]
    reference_params = [Parameter(to_float64(param)) for param in params]
    param_groups = [{"params": [param]} for param in params]
    optimizer = case.create_optimizer(param_groups, max_grad_norm=2.0, backend=backend)
    reference = case.create_reference(reference_params)
    assert optimizer.grad_norm is None

    for scale in (1.0, 0.01, 50.0):
        for param, reference_param in zip(params, reference_params):
            param.grad = scale * torch.randn_like(param)
            reference_param.grad = to_float64(param.grad)
        unclipped_gradients = [param.grad.clone() for param in params]
        expected_norm = torch.nn.utils.clip_grad_norm_(reference_params, 2.0)
        optimizer.step()
        reference.step()
        assert optimizer.grad_norm == pytest.approx(expected_norm.item(), rel=1e-12)
        assert_bitwise_equal([param.grad for param in params], unclipped_gradients)
    torch.testing.assert_close([to_float64(param) for param in params], reference_params)


@pytest.mark.parametrize(("element_count", "value"), [(40_000_000, 0.1), (1000, 1e20), (1000, 1e-30)])
def test_grad_norm_is_accurate_for_large_tensors_and_extreme_values(element_count, value):
    param = torch.zeros(element_count, requires_grad=True)
    param.grad = torch.full((element_count,), value)
    optimizer = optim.SGD([param], lr=1.0, max_grad_norm=1.0)
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(value * math.sqrt(element_count), rel=1e-7)
    clipped_value = min(value, 1 / math.sqrt(element_count))
    assert -param[-1].item() == pytest.approx(clipped_value, rel=1e-6)


def test_grad_norm_excludes_parameters_without_gradient(backend):
    params = make_parameters((5,), (4,))
    optimizer = run_steps(optim.Adam(params, max_grad_norm=1.0, backend=backend), 1)
    params[0].grad = None
    params[1].grad = torch.ones(4)
    optimizer.step()
    assert optimizer.grad_norm == 2


def test_infinite_max_grad_norm_measures_without_clipping():
    param = torch.zeros(2, requires_grad=True)
    param.grad = torch.tensor([1.0, math.inf])
    optimizer = optim.SGD([param], lr=1.0, max_grad_norm=math.inf)
    optimizer.step()
    assert param.tolist() == [-1, -math.inf]
    assert optimizer.grad_norm == math.inf


@pytest.mark.parametrize("nonfinite_value", [math.nan, -math.inf])
@parametrize_classes
def test_skipped_step_changes_neither_parameters_nor_state(case, nonfinite_value, backend):
    params = make_parameters((40,), (3,), (2,), dtype=torch.bfloat16)
    optimizer = case.create_optimizer(params, skip_nonfinite=True, ema_decay=0.5, backend=backend)
    run_steps(optimizer, 2)
    saved_params = clone_parameters(params)
    saved_state = copy.deepcopy(optimizer.state_dict()["state"])

    params[1].grad[2] = nonfinite_value
    params[2].grad = None  # The EMA of a parameter without a gradient must be skipped too.
    optimizer.step()
    assert_bitwise_equal(params, saved_params)
    assert_bitwise_equal(optimizer.state_dict()["state"], saved_state)
    assert optimizer.skipped_steps == 1

    run_steps(optimizer, 1)
    assert optimizer.skipped_steps == 1
    assert not torch.equal(params[0], saved_params[0])


@pytest.mark.parametrize("reload_state", [False, True])
def test_step_after_skipped_first_step_initializes_momentum(reload_state):
    """SGD applies no dampening on the first step, which identifies that step."""
    (param,) = make_parameters((3,))
    initial_value = to_float64(param)
    optimizer = optim.SGD([param], lr=1.0, momentum=0.9, dampening=0.5, skip_nonfinite=True)
    param.grad = torch.full((3,), math.inf)
    optimizer.step()
    if reload_state:
        optimizer.load_state_dict(optimizer.state_dict())
    param.grad = torch.ones(3)
    optimizer.step()
    torch.testing.assert_close(to_float64(param), initial_value - 1)
    assert optimizer.skipped_steps == 1


@parametrize_classes
def test_ema_follows_recurrence_with_and_without_gradients(case, backend):
    params = make_parameters((40,), (6,), dtype=torch.float64)
    comparison = OracleComparison(case, params, ema_decay=0.75, backend=backend)
    expected_emas = [to_float64(param) for param in params]
    for step in range(5):
        params[0].grad = torch.randn_like(params[0])
        params[1].grad = torch.randn_like(params[1]) if step in (1, 3) else None
        comparison.step_and_compare(make_gradient=None)

        for index, reference_param in enumerate(comparison.reference_params):
            # NAG averages its iterate `theta`. Its parameter holds the look-ahead point.
            reference_state = comparison.reference.state.get(reference_param, {})
            iterate = reference_state.get("theta", reference_param.data)
            expected_emas[index] = 0.75 * expected_emas[index] + 0.25 * iterate
        with comparison.optimizer.eval_weights():
            assert_close_in_float64([param.data for param in params], expected_emas)


def test_ema_of_bfloat16_parameter_is_accurate_with_decay_near_one():
    param = torch.ones(8, dtype=torch.bfloat16, requires_grad=True)
    optimizer = optim.SGD([param], lr=1.0, ema_decay=0.9999)
    for step in range(1000):  # The parameter moves from 1 to 2 on the first step, and then stays at 2.
        param.grad = torch.full_like(param, -1.0 if step == 0 else 0.0)
        optimizer.step()
    expected_ema = torch.full((8,), 2 - 0.9999**1000)
    torch.testing.assert_close(optimizer.state[param]["ema"], expected_ema, rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_eval_weights_restores_parameters_after_exception(dtype):
    params = make_parameters((30,), dtype=dtype)
    optimizer = run_steps(ADAM.create_optimizer(params, ema_decay=0.9), 3)
    train_values = clone_parameters(params)
    with pytest.raises(KeyError), optimizer.eval_weights():
        assert not torch.equal(params[0], train_values[0])
        raise KeyError
    assert_bitwise_equal(params, train_values)


@pytest.mark.parametrize(
    "use_optimizer",
    [
        pytest.param(lambda optimizer: optimizer.step(), id="step"),
        pytest.param(lambda optimizer: optimizer.state_dict(), id="state_dict"),
        pytest.param(lambda optimizer: optimizer.load_state_dict({}), id="load_state_dict"),
        pytest.param(lambda optimizer: optimizer.backward_step(torch.ones(())), id="backward_step"),
        pytest.param(lambda optimizer: optimizer.eval_weights().__enter__(), id="eval_weights"),
        pytest.param(copy.deepcopy, id="deepcopy"),
    ],
)
def test_using_optimizer_inside_eval_weights_raises(use_optimizer):
    params = make_parameters((3,))
    optimizer = run_steps(optim.Adam(params, ema_decay=0.9), 1)
    with optimizer.eval_weights():
        eval_values = clone_parameters(params)
        with pytest.raises(RuntimeError, match=r"inside eval_weights\(\)"):
            use_optimizer(optimizer)
        assert_bitwise_equal(params, eval_values)


def test_eval_weights_equal_parameters_before_first_applied_step(backend):
    @talweg.rule
    def store_previous_weights(x, g, previous_x):
        return x - g, x

    store_previous_weights.reports(lambda x, previous_x: previous_x)
    param = torch.ones(2, requires_grad=True)
    param.grad = torch.full((2,), math.nan)
    optimizer = optim.from_rule(store_previous_weights)([param], skip_nonfinite=True, backend=backend)
    optimizer.step()  # Allocates `previous_x` as zeros, and skips the update.
    with optimizer.eval_weights():
        assert param.tolist() == [1, 1]
