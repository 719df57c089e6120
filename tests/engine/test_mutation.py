"""Changes that a caller makes to parameters, groups or state between two steps."""

import gc
import weakref

import pytest
import torch

from talweg import optim
from tests.helpers import (
    ADAM,
    OracleComparison,
    assert_bitwise_equal,
    clone_parameters,
    make_parameters,
    run_steps,
    to_float64,
)


def replace_parameter_data(optimizer, param):
    param.data = param.data.clone()


def transpose_parameter(optimizer, param):
    param.data = param.data.T


def replace_parameter_state(optimizer, param):
    optimizer.state[param] = {key: value * 2 for key, value in optimizer.state[param].items()}


def transpose_state_in_place(optimizer, param):
    optimizer.state[param]["exp_avg"].t_()


def replace_state_storage(optimizer, param):
    optimizer.state[param]["exp_avg"].set_(torch.ones_like(param))


def reset_step_count(optimizer, param):
    optimizer.state[param]["step"] = torch.tensor(0.0)


def delete_parameter_state(optimizer, param):
    del optimizer.state[param]


def replace_state_mapping(optimizer, param):
    optimizer.state = type(optimizer.state)(dict)


def add_unknown_keys(optimizer, param):
    optimizer.state[param]["note"] = "text"
    optimizer.param_groups[0]["note"] = "text"


def replace_param_groups(optimizer, param):
    optimizer.param_groups = [group | {"lr": 0.3, "betas": (0.5, 0.6)} for group in optimizer.param_groups]


def remove_parameter(optimizer, param):
    del optimizer.param_groups[0]["params"][0]


def move_parameter_to_new_group(optimizer, param):
    last_param = optimizer.param_groups[0]["params"].pop()
    optimizer.add_param_group({"params": last_param, "lr": 0.2})


def enable_static_options(optimizer, param):
    optimizer.param_groups[0].update(maximize=True, weight_decay=0.3)


@pytest.mark.parametrize(
    "mutate",
    [
        replace_parameter_data,
        transpose_parameter,
        replace_parameter_state,
        transpose_state_in_place,
        replace_state_storage,
        reset_step_count,
        delete_parameter_state,
        replace_state_mapping,
        add_unknown_keys,
        replace_param_groups,
        remove_parameter,
        move_parameter_to_new_group,
        enable_static_options,
    ],
)
def test_mutation_takes_effect_at_next_step(mutate, backend):
    comparison = OracleComparison(ADAM, make_parameters((5, 5), (3,)), backend=backend).step_and_compare(2)
    mutate(comparison.optimizer, comparison.params[0])
    mutate(comparison.reference, comparison.reference_params[0])
    comparison.step_and_compare(2)


def test_replacing_parameter_with_equal_tensor_updates_only_the_new_one():
    (old_param,) = make_parameters((1,))
    optimizer = run_steps(optim.SGD([old_param], lr=1.0), 1)
    old_value = old_param.detach().clone()
    (new_param,) = clone_parameters([old_param])
    optimizer.param_groups[0]["params"] = [new_param]
    new_param.grad = torch.ones(1)
    optimizer.step()
    assert_bitwise_equal(old_param.data, old_value)
    assert_bitwise_equal(new_param.data, old_value - 1)


def test_hyperparameters_mutated_in_place_are_read_at_each_step(backend):
    comparison = OracleComparison(ADAM, make_parameters((9,)), backend=backend)
    group = comparison.optimizer.param_groups[0]
    reference_group = comparison.reference.param_groups[0]
    lr = torch.tensor([0.5])
    betas = [0.5, 0.75]
    group.update(lr=lr, betas=betas)
    for _ in range(3):
        lr.mul_(0.5)
        betas[0] += 0.125
        reference_group.update(lr=lr.item(), betas=tuple(betas))
        comparison.step_and_compare()

    group["lr"] = torch.zeros_like(lr)  # The previous tensor must no longer be read.
    reference_group["lr"] = 0.0
    comparison.step_and_compare()


def test_casting_model_converts_state_dtype():
    model = torch.nn.Linear(3, 2)
    optimizer = OracleComparison(ADAM, list(model.parameters())).step_and_compare(2).optimizer
    model.double()
    run_steps(optimizer, 1)
    assert optimizer.state[model.weight]["exp_avg"].dtype == torch.float64


def test_slightly_negative_scheduled_lr_is_accepted():
    comparison = OracleComparison(ADAM, make_parameters((3,)))
    for optimizer in (comparison.optimizer, comparison.reference):
        optimizer.param_groups[0]["lr"] = -1e-9
    comparison.step_and_compare()


def free_storage(tensor):
    tensor.untyped_storage().resize_(0)


def make_nested_parameter():
    param = torch.nested.nested_tensor(
        [torch.ones(2), torch.ones(3)], layout=torch.jagged, requires_grad=True
    )
    param.grad = param.detach()
    return param


def make_view_of_freed_storage():
    view = torch.ones(100)[60:68]
    free_storage(view)
    return view


def assert_step_raises_and_changes_nothing(corrupt, message):
    """Call `corrupt(param, state, group)` on the second of two groups, and check the first after a step."""
    valid_param, corrupted_param = make_parameters((3,), (8,))
    optimizer = run_steps(optim.Adam([{"params": [valid_param]}, {"params": [corrupted_param]}]), 1)
    expected = to_float64(valid_param)
    corrupt(corrupted_param, optimizer.state[corrupted_param], optimizer.param_groups[1])
    for _ in range(2):  # The first failure must not leave a cached plan that lets the second step run.
        with pytest.raises(ValueError, match=message):
            optimizer.step()
    assert_bitwise_equal(to_float64(valid_param), expected)
    assert optimizer.state[valid_param]["step"] == 1


@pytest.mark.parametrize(
    ("corrupt_parameter", "message"),
    [
        (free_storage, "parameter 1 has no memory"),
        (lambda param: free_storage(param.grad), "parameter 1 has a gradient with no memory"),
        (lambda param: param.grad.untyped_storage().resize_(8), "a gradient with no memory"),
        (lambda param: setattr(param, "grad", make_view_of_freed_storage()), "a gradient with no memory"),
        (lambda param: setattr(param.grad, "data", torch.ones(4)), r"its gradient has shape \(4,\)"),
        (lambda param: setattr(param, "data", torch.ones(1).expand(8)), "is expanded"),
    ],
)
def test_invalid_parameter_raises_before_any_update(corrupt_parameter, message):
    assert_step_raises_and_changes_nothing(lambda param, state, group: corrupt_parameter(param), message)


@pytest.mark.parametrize(
    ("corrupt_state", "message"),
    [
        (lambda state: free_storage(state["exp_avg"]), "'exp_avg' whose memory was freed"),
        (lambda state: state.update(exp_avg=torch.ones(4)), r"'exp_avg' has shape \(4,\)"),
        (lambda state: state.update(exp_avg=0.0), "of type float"),
        (lambda state: state.update(step=torch.ones(2)), "'step' that is not one number"),
        (lambda state: state.pop("exp_avg_sq"), "state without 'exp_avg_sq'"),
        (lambda state: state.pop("step"), "state without 'step'"),
    ],
)
def test_invalid_state_raises_before_any_update(corrupt_state, message):
    assert_step_raises_and_changes_nothing(lambda param, state, group: corrupt_state(state), message)


@pytest.mark.parametrize(
    ("corrupt_group", "message"),
    [
        (lambda group: group.update(params=[make_nested_parameter()]), "is a nested tensor"),
        (lambda group: group.update(betas=(0.9, 1.0)), r"beta2 must be in \[0, 1\)"),
        (lambda group: group.update(lr=torch.nan), "lr must be in"),
        (lambda group: group.update(lr=torch.ones(2)), "lr must be 1-element"),
        (lambda group: group.update(skip_nonfinite=True), "all groups at once"),
    ],
)
def test_invalid_group_raises_before_any_update(corrupt_group, message):
    assert_step_raises_and_changes_nothing(lambda param, state, group: corrupt_group(group), message)


def test_cleared_state_and_gradients_are_garbage_collected(backend):
    (param,) = make_parameters((5,))
    optimizer = run_steps(optim.Adam([param], backend=backend), 2)
    gradient_reference = weakref.ref(param.grad)
    state_reference = weakref.ref(optimizer.state[param]["exp_avg"])
    optimizer.zero_grad()
    optimizer.state.clear()
    gc.collect()
    assert gradient_reference() is None
    assert state_reference() is None


def test_tensor_lr_that_replaces_equal_float_is_differentiable():
    param = torch.ones(1, requires_grad=True).clone()
    optimizer = optim.SGD([param], lr=0.5, differentiable=True)
    tensor_lr = torch.tensor(0.5, requires_grad=True)
    for lr in (0.5, tensor_lr):
        optimizer.param_groups[0]["lr"] = lr
        param.grad = torch.full((1,), 2.0)
        optimizer.step()
    assert torch.autograd.grad(param, tensor_lr) == (-2,)


def test_rejected_value_and_deleted_key_do_not_affect_later_steps():
    comparison = OracleComparison(ADAM, make_parameters((9,))).step_and_compare()
    group = comparison.optimizer.param_groups[0]
    valid_betas = group["betas"]
    group.update(betas=(0.0, 1.0), maximize=True)
    with pytest.raises(ValueError, match="beta2"):
        comparison.optimizer.step()

    group["betas"] = valid_betas
    comparison.optimizer.plan()  # Reads the group while `maximize` is True.
    del group["maximize"]
    comparison.step_and_compare(2)
