"""Custom rules: errors while tracing, hyperparameter validation, and results on every backend."""

import copy
import math
import pickle
import random
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pytest
import torch

import talweg
from talweg import Moment, Range, RuleError, Scalar, ops, optim, rules
from tests import internals
from tests.helpers import (
    assert_bitwise_equal,
    get_parameters,
    make_parameters,
    run_steps,
)

# Invalid rules. `test_invalid_rule_error_gives_line_and_hint` depends on their line offsets.


def branch_on_hyperparameter(x, g, *, lr=0.1):
    if lr > 1:
        return x
    return x - lr * g


def call_math_function(x, g):
    return x - math.sqrt(g)


def call_numpy_function(x, g):
    return x - np.sqrt(g)


def call_tensor_method(x, g):
    return x - g.mean()


def call_builtin_max(x, g):
    return x - max(g, 0)


def omit_state_from_result(x, g, m):
    m = m + g
    return x - m


def return_string(x, g):
    return "x"


def declare_positional_hyperparameter(x, g, lr=0.1):
    return x - lr * g


def store_elementwise_value_in_scalar(x, g, total: Scalar):
    return x, total + g


def use_float_as_condition(x, g):
    return ops.where(g, x, 0)


def omit_option_default(x, g, *, signed: bool):
    return x


def call_rule_that_sets_common_option(x, g, m, v, *, t):
    return rules.adamw(x, g, m, v, 0, t=t)[:3]


def redeclare_common_option(x, g, *, ema_decay=0.9):
    return x


def declare_default_out_of_range(x, g, *, beta: talweg.Decay = 1.0):
    return x


@pytest.mark.parametrize(
    ("function", "line_offset", "hint"),
    [
        (branch_on_hyperparameter, 1, "where(condition, a, b)"),
        (call_math_function, 1, "passed to `math` or `float`; use talweg.ops"),
        (call_numpy_function, 1, "talweg.ops"),
        (call_tensor_method, 1, "a rule computes with traced values"),
        (call_builtin_max, 1, "maximum"),
        (omit_state_from_result, 2, "`return x, m`"),
        (return_string, 1, "got str"),
        (declare_positional_hyperparameter, 0, "with the `*`"),
        (store_elementwise_value_in_scalar, 1, "total is a Scalar"),
        (use_float_as_condition, 1, "must be a comparison"),
        (omit_option_default, 0, "give the option signed a default"),
        (call_rule_that_sets_common_option, 1, "adamw sets weight_decay"),
        (redeclare_common_option, 0, "choose another name"),
        (declare_default_out_of_range, 0, "beta must be in [0, 1)"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_invalid_rule_error_gives_line_and_hint(function, line_offset, hint):
    with pytest.raises(RuleError) as error:
        talweg.rule(function)
    line_number = function.__code__.co_firstlineno + line_offset
    assert f"{Path(__file__).name}, line {line_number})" in str(error.value)
    assert hint in str(error.value)


@talweg.rule
def anchored_momentum(
    x,
    g,
    step: Moment,  # Deliberately has the same name as the state key of the step count.
    initial_x,
    *,
    t,
    lr,
    penalty: Annotated[float, Range(0, 2, "(]")] = 0.5,
    mode: Literal["plain", "signed"] = "plain",
):
    """Apply momentum, and penalize the distance from the initial weights."""
    initial_x = ops.where(t == 1, x, initial_x)
    step = 0.5 * step + (ops.sign(g) if mode == "signed" else g)
    return x - lr * (step + penalty * (x - initial_x)), step, initial_x


@anchored_momentum.reports
def compute_anchored_eval_weights(x, initial_x, *, penalty):
    return x + penalty * initial_x


def test_custom_rule_matches_its_formula(backend):
    (param,) = make_parameters((50,), dtype=torch.float64)
    optimizer_class = optim.from_rule(anchored_momentum)
    optimizer = optimizer_class([param], 0.1, mode="signed", weight_decay=0.2, backend=backend)
    initial_value = param.detach().clone()
    expected = initial_value
    momentum = 0
    for _ in range(4):
        param.grad = torch.randn_like(param)
        optimizer.step()
        momentum = 0.5 * momentum + (param.grad + 0.2 * expected).sign()
        expected = expected - 0.1 * (momentum + 0.5 * (expected - initial_value))
    torch.testing.assert_close(param.data, expected)
    assert optimizer.state[param]["step"] == 4
    with optimizer.eval_weights():
        torch.testing.assert_close(param.data, expected + 0.5 * initial_value)


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({}, TypeError, "lr has no default"),
        ({"lr": 1, "penalty": 0}, ValueError, r"penalty must be in \(0, 2\], got 0"),
        ({"lr": math.nan}, ValueError, r"lr must be in \(-inf, inf\), got nan"),
        ({"lr": "1e-3"}, TypeError, "lr must be a number"),
        ({"lr": 1, "mode": "sign"}, ValueError, "mode must be one of 'plain', 'signed', got 'sign'"),
        ({"lr": 1, "learning_rate": 1}, TypeError, "did you mean 'lr'"),
        ({"lr": 1, "penalt": 1}, TypeError, "did you mean 'penalty'"),
        ({"lr": 1, "maximize": "no"}, ValueError, "maximize must be one of False, True"),
        ({"lr": 1, "state_dtype": torch.float16}, ValueError, "state_dtype must be one of"),
        ({"lr": 1, "backend": "cuda"}, ValueError, "backend must be one of"),
        ({"lr": 1, "norm_group": "world"}, ValueError, "norm_group must be"),
    ],
)
def test_invalid_hyperparameter_error_gives_name_range_and_value(options, error_type, message):
    with pytest.raises(error_type, match=message):
        optim.from_rule(anchored_momentum)(make_parameters((2,)), **options)


def test_find_ignores_case():
    assert rules.find("AdamW") is rules.adamw


def test_find_suggests_closest_name():
    with pytest.raises(ValueError, match="did you mean 'rmsprop'"):
        rules.find("rmsprob")


def test_find_rejects_undecorated_function():
    with pytest.raises(TypeError, match=r"@talweg\.rule"):
        rules.find(branch_on_hyperparameter)


def test_weight_decay_declared_by_rule_is_not_applied_twice():
    @talweg.rule
    def decay_weights(x, g, *, weight_decay=0.25):
        return x * (1 - weight_decay) - g

    param = torch.ones(3, requires_grad=True)
    param.grad = torch.zeros(3)
    optim.from_rule(decay_weights)([param]).step()
    assert param.tolist() == [0.75] * 3


def apply_delayed_gradient(x, g, newer, older):
    """Apply the gradient from two steps earlier. `newer` and `older` form a queue."""
    return x - older, g, newer


def test_state_assigned_from_another_state_gets_its_previous_value(backend):
    param = torch.zeros(2, requires_grad=True)
    optimizer = optim.from_rule(talweg.rule(apply_delayed_gradient))([param], backend=backend)
    for gradient_value in (1.0, 10.0, 100.0, 1000.0):
        param.grad = torch.full((2,), gradient_value)
        optimizer.step()
    assert param.tolist() == [-11.0] * 2


def test_eval_weights_function_with_unknown_state_raises():
    rule = talweg.rule(apply_delayed_gradient)
    rule.reports(lambda x, older, newre: x - older)
    with pytest.raises(RuleError, match="no state 'newre'; did you mean 'newer'"):
        run_steps(optim.from_rule(rule)(make_parameters((1,))), 1)


def test_setting_eval_weights_function_after_first_use_raises():
    rule = talweg.rule(apply_delayed_gradient)
    run_steps(optim.from_rule(rule)(make_parameters((1,))), 1)
    with pytest.raises(RuleError, match="has already used"):
        rule.reports(lambda x: x)


def test_with_defaults_rejects_common_option():
    with pytest.raises(TypeError, match="ema_decay is a common option"):
        talweg.rule(apply_delayed_gradient).with_defaults("averaged", ema_decay=0.9)


def copy_through_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("make_copy", [copy.deepcopy, copy_through_pickle])
@pytest.mark.parametrize("rule", [anchored_momentum, rules.adamw], ids=["custom", "derived"])
def test_copy_of_from_rule_optimizer_continues_identically(rule, make_copy):
    optimizer = run_steps(optim.from_rule(rule)(make_parameters((5,)), lr=0.1), 2)
    copied_optimizer = make_copy(optimizer)
    run_steps(optimizer, 2, seed=1)
    run_steps(copied_optimizer, 2, seed=1)
    assert_bitwise_equal(get_parameters(copied_optimizer), get_parameters(optimizer))


@pytest.mark.cpu
def test_hyperparameter_change_needs_new_kernel_only_if_it_enables_a_term():
    optimizer = optim.RMSprop(make_parameters((5,)), weight_decay=0.1, ema_decay=0.9, max_grad_norm=1.0)
    run_steps(optimizer, 1)

    def count_lookups_after_setting(**hyperparameters):
        initial_count = internals.count_llvm_kernel_lookups()
        optimizer.param_groups[0].update(hyperparameters)
        run_steps(optimizer, 1)
        return internals.count_llvm_kernel_lookups() - initial_count

    for value in (0.0, 0.5, 1.0):
        assert count_lookups_after_setting(lr=value, alpha=value, eps=value + 1e-8, ema_decay=value) == 0
        assert count_lookups_after_setting(weight_decay=value + 0.1, max_grad_norm=value + 0.1) == 0
    assert count_lookups_after_setting(momentum=0.5) > 0
    assert count_lookups_after_setting(momentum=0.7) == 0


# `xp` is `talweg.ops` or `numpy`. No expression amplifies rounding errors much or overflows.
EXPRESSIONS = [
    lambda xp, a, b, c: a + b,
    lambda xp, a, b, c: a - 0.5,
    lambda xp, a, b, c: -a * b / 4,
    lambda xp, a, b, c: a / (xp.abs(b) + 1),
    lambda xp, a, b, c: 2 / (a**2 + 1),
    lambda xp, a, b, c: xp.sqrt(abs(a) + 0.1),
    lambda xp, a, b, c: xp.exp(-xp.abs(a)),
    lambda xp, a, b, c: xp.log(xp.abs(a) + 1),
    lambda xp, a, b, c: (xp.abs(a) + 1) ** -0.3,
    lambda xp, a, b, c: 0.7 ** xp.abs(a),
    lambda xp, a, b, c: xp.minimum(a, b),
    lambda xp, a, b, c: xp.maximum(a, b),
    lambda xp, a, b, c: xp.sign(a) * a,
    lambda xp, a, b, c: xp.where((a > 0.123) & ~(b <= -0.321), b, c),
    lambda xp, a, b, c: xp.where((a == b) | (c < 0.456), a, c),
    lambda xp, a, b, c: a + (b >= 0.789),
]


def evaluate_random_formula(xp, seed, x, *other_inputs):
    """Compose 12 expressions that `seed` selects. Return the new `x` and two new state values."""
    generator = random.Random(seed)
    values = [x, *other_inputs]
    for _ in range(12):
        expression = generator.choice(EXPRESSIONS)
        operands = generator.sample(values, 3)
        values.append(expression(xp, *operands))
    return x - 0.1 * values[-1], *generator.sample(values, 2)


@pytest.mark.parametrize("seed", range(25))
def test_random_rule_matches_numpy(seed, backend):
    @talweg.rule
    def random_rule(x, g, a, b, *, t, lr=0.3, coefficient=1.5):
        return evaluate_random_formula(ops, seed, x, g, a, b, t, lr, coefficient)

    (param,) = make_parameters((45,), dtype=torch.float64)
    optimizer = optim.from_rule(random_rule)([param], backend=backend)
    expected = param.detach().cpu().numpy().copy()
    states = [np.zeros(45), np.zeros(45)]
    for step in (1, 2, 3):
        run_steps(optimizer, 1, seed=step)
        gradient = param.grad.cpu().numpy()
        scalars = np.array([step, 0.3, 1.5])  # t, lr and coefficient
        expected, *states = evaluate_random_formula(np, seed, expected, gradient, *states, *scalars)
        np.testing.assert_allclose(param.detach().cpu(), expected, rtol=1e-11, atol=1e-11)


def test_disabled_optional_hyperparameter_evaluates_to_zero():
    @talweg.rule
    def optional_terms(x, g, *, mu: talweg.Switch = 0.0, limit: talweg.NonNegative | None = None):
        scale = ~(mu > 0) * ops.where(mu > 0, 1 / mu, 1)  # `1 / mu` must not raise while `mu` is 0.
        if limit:
            g = ops.minimum(g, limit)
        return x - scale * g

    param = torch.zeros(1, requires_grad=True)
    param.grad = torch.ones(1)
    optim.from_rule(optional_terms)([param]).step()
    assert param.item() == -1
    with pytest.raises(ValueError, match=r"limit must be in \[0, inf\)"):
        optim.from_rule(optional_terms)([param], limit=-1)
