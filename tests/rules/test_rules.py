"""Each built-in rule against its reference optimizer, and against values that its formula implies."""

import functools
import math

import pytest
import torch

from talweg import optim, rules
from tests.helpers import (
    OracleComparison,
    assert_bitwise_equal,
    make_parameters,
    run_steps,
)
from tests.oracles import CASES, TORCH_CLASSES, OptimizerCase, apply_nesterov


def perturb_hyperparameters(group, step):
    """Change every scheduled hyperparameter of `group` as a function of `step`, within its valid range."""
    factor = 1 - 0.02 * (step % 3 + 1)
    for key, value in group.items():
        if key == "lr":
            group[key] = value * (3.0 if step % 2 else 0.3)
        elif key == "betas":
            group[key] = (value[0] * factor, value[1] * factor)
        elif isinstance(value, tuple):  # Rprop's `etas` and `step_sizes`: widen the interval.
            group[key] = (value[0] * factor, value[1] * 1.01)
        elif isinstance(value, float) and key != "initial_accumulator_value":
            group[key] = value * factor


def make_gradient_with_zeros(param, scale):
    """Return a normally distributed gradient in which about 20% of the elements are zero."""
    return scale * torch.randn_like(param) * (torch.rand_like(param) > 0.2)


def get_first_step_size(optimizer_class, **options):
    """Return the distance that the first step moves a parameter whose gradient is 1."""
    param = torch.zeros(1, requires_grad=True)
    param.grad = torch.ones(1)
    optimizer_class([param], **options).step()
    return -param.item()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_rule_matches_reference_while_hyperparameters_change(case, dtype, backend):
    comparison = OracleComparison(case, make_parameters((), (37,), (5, 3, 7), dtype=dtype), backend=backend)
    for step, scale in enumerate([1.0, 1e-6, 30.0, 1.0] * 3):
        comparison.step_and_compare(make_gradient=functools.partial(make_gradient_with_zeros, scale=scale))
        for optimizer in (comparison.optimizer, comparison.reference):
            perturb_hyperparameters(optimizer.param_groups[0], step)
    assert comparison.optimizer.plan().backends == {backend}


@pytest.mark.parametrize("rule_name", ["momentum", *TORCH_CLASSES])
def test_rule_defaults_match_torch(rule_name):
    if rule_name == "momentum":
        case = OptimizerCase("SGD", {"lr": 1e-3, "momentum": 0.9})
    else:
        default_lr = getattr(torch.optim, rule_name)([torch.zeros(1)]).defaults["lr"]
        case = OptimizerCase(rule_name, {"lr": default_lr})
    comparison = OracleComparison(case, make_parameters((20,), dtype=torch.float64))
    comparison.optimizer = optim.from_rule(rules.find(rule_name))(comparison.params)
    # Small gradients make the result sensitive to the default `eps`.
    comparison.step_and_compare(8, lambda param: torch.randn_like(param) * 1e-4)


@pytest.mark.parametrize(("form", "expected"), [("dozat", 1.056), ("ruder", 1.9), ("constant", 1.474)])
def test_nadam_first_step_size_depends_on_form(form, expected):
    assert get_first_step_size(optim.NAdam, lr=1.0, form=form) == pytest.approx(expected, abs=1e-3)


def test_adadelta_first_step_size_depends_on_eps():
    expected = math.sqrt(1e-6 / 0.1)  # sqrt(eps / (1 - rho)) with the default values
    assert get_first_step_size(optim.Adadelta) == pytest.approx(expected, rel=1e-4)


def test_nag_eval_weights_match_textbook_iterate_under_schedule(backend):
    case = OptimizerCase("NAG", {"momentum": 0.9}, apply_nesterov)
    comparison = OracleComparison(case, make_parameters((9,), dtype=torch.float64), backend=backend)
    (param,) = comparison.params
    reference_state = comparison.reference.state[comparison.reference_params[0]]
    for step in range(6):
        comparison.step_and_compare()
        for optimizer in (comparison.optimizer, comparison.reference):
            perturb_hyperparameters(optimizer.param_groups[0], step)
        look_ahead_value = param.detach().clone()
        with comparison.optimizer.eval_weights():
            torch.testing.assert_close(param.data, reference_state["theta"])
        assert_bitwise_equal(param.data, look_ahead_value)


def test_sgd_matches_torch_when_momentum_is_toggled(backend):
    case = OptimizerCase("SGD", {"dampening": 0.5})
    comparison = OracleComparison(case, make_parameters((20,)), backend=backend)
    for momentum in (0, 0.9, 0.8, 0, 0.5):
        for optimizer in (comparison.optimizer, comparison.reference):
            optimizer.param_groups[0]["momentum"] = momentum
        comparison.step_and_compare(2)


def test_rprop_detects_sign_changes_when_gradient_product_underflows(backend):
    comparison = OracleComparison(OptimizerCase("Rprop"), make_parameters((40,)), backend=backend)
    comparison.step_and_compare(5, lambda param: 1e-30 * torch.randn_like(param))


@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16, "8bit"], ids=str)
def test_centered_rmsprop_step_is_bounded_for_constant_gradient(state_dtype):
    """The variance estimate cancels to zero, so rounding errors could make it negative."""
    (param,) = make_parameters((256,))
    optimizer = optim.RMSprop([param], lr=1.0, alpha=0.9, centered=True, state_dtype=state_dtype)
    param.grad = torch.rand(256) + 0.5
    max_step_size = 1.01 / math.sqrt(torch.finfo(torch.float32).eps)
    for _ in range(300):
        param.data.zero_()
        optimizer.step()
        assert param.abs().max() <= max_step_size


def test_state_of_disabled_options_is_not_allocated():
    (param,) = make_parameters((3,))
    adam = run_steps(optim.Adam([param]), 1)
    assert set(adam.state[param]) == {"step", "exp_avg", "exp_avg_sq"}
    sgd = run_steps(optim.SGD([param]), 1)
    assert not sgd.state
