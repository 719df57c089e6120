"""The eager backend's fused, in-place and `foreach` operations."""

import pytest
import torch
from torch.nn import Parameter

import talweg
from talweg import optim
from tests.helpers import clone_parameters, make_parameters, parametrize_classes, run_steps


def rotate_states(x, g, a, b):
    return x - 0.5 * a, b, a + g


def store_one_value_twice(x, g, a, b):
    a = 0.5 * a + 0.25 * g
    return x - 0.5 * b, a, a


def update_state_from_other_state(x, g, a, b):
    return x - 0.5 * g, 0.5 * b + g, 0.25 * a - 0.5 * g


def store_old_weight(x, g, a, b):
    return 0.5 * x - 0.25 * (g * a), x, g


def reuse_product(x, g, a, b):
    product = 0.5 * g
    return x - product, a + product, b - 0.5 * (product * x)


def use_scalar_as_first_operand(x, g, a, b):
    return 1 - x / (2 + abs(b) ** 0.5), 0.5 - (a + g), 3 / (1 + g * g)


@pytest.mark.parametrize(
    "function",
    [
        rotate_states,
        store_one_value_twice,
        update_state_from_other_state,
        store_old_weight,
        reuse_product,
        use_scalar_as_first_operand,
    ],
)
@pytest.mark.parametrize("ema_decay", [None, 0.5], ids=["foreach", "concatenated"])
def test_in_place_operations_read_the_old_values(function, ema_decay):
    params = make_parameters((5,), (2, 3), ())
    optimizer = optim.from_rule(talweg.rule(function))(params, ema_decay=ema_decay, backend="eager")
    expected = [
        (param.detach().clone(), torch.zeros_like(param), torch.zeros_like(param)) for param in params
    ]
    for _ in range(3):
        run_steps(optimizer, 1)
        expected = [function(x, param.grad, a, b) for (x, a, b), param in zip(expected, params)]
    actual = [(param.data, optimizer.state[param]["a"], optimizer.state[param]["b"]) for param in params]
    torch.testing.assert_close(actual, expected)


@parametrize_classes
def test_weight_can_be_its_own_gradient(case):
    params = make_parameters((5,), (7,))
    reference_params = clone_parameters(params)
    options = {"weight_decay": 0.5, "decoupled_weight_decay": True} if case.name == "NAdam" else {}
    optimizer = case.create_optimizer(params, **options, backend="eager")
    reference = case.create_optimizer(reference_params, **options)
    for _ in range(2):
        for param, reference_param in zip(params, reference_params):
            param.grad = param.detach()
            reference_param.grad = reference_param.detach().clone()
        optimizer.step()
        reference.step()
    torch.testing.assert_close(params, reference_params)


@pytest.mark.parametrize(
    ("class_name", "options"), [("SGD", {"momentum": 0.9}), ("Adagrad", {}), ("RMSprop", {})]
)
def test_step_makes_no_more_passes_than_torch(class_name, options):
    def list_operations(optimizer):
        run_steps(optimizer, 2)
        with torch.profiler.profile() as profile:
            optimizer.step()
        return [event.name for event in profile.events() if event.name.startswith("aten::_foreach")]

    params = make_parameters(*[(4, 4)] * 10)
    actual = list_operations(getattr(optim, class_name)(params, **options, backend="eager"))
    expected = list_operations(getattr(torch.optim, class_name)(params, **options, foreach=True))
    actual.remove("aten::_foreach_copy_")  # writes the step counts
    assert 0 < len(actual) <= len(expected)


def test_learning_rate_beyond_float32_gives_infinity():
    param = Parameter(torch.zeros(3))
    param.grad = torch.ones(3)
    optim.SGD([param], lr=1e300, backend="eager").step()
    assert param.tolist() == [-torch.inf] * 3
