"""Optimizers that receive an `nn.Module`."""

import copy

import pytest
import torch
from torch import nn

from talweg import optim
from tests.helpers import assert_bitwise_equal, get_parameters, parametrize_classes, run_steps


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))


class RoutingSGD(optim.SGD):
    """Uses momentum for matrices only."""

    def _create_param_groups(self, module):
        parameters = list(module.parameters())
        return [
            {"params": [parameter for parameter in parameters if parameter.ndim == 2], "momentum": 0.5},
            {"params": [parameter for parameter in parameters if parameter.ndim == 1]},
        ]


@parametrize_classes
def test_module_is_equivalent_to_its_parameters(case):
    model = make_model()
    reference_model = make_model()
    actual = run_steps(case.create_optimizer(model), 2).state_dict()
    expected = run_steps(case.create_optimizer(reference_model.parameters()), 2).state_dict()
    assert_bitwise_equal(model.state_dict(), reference_model.state_dict())
    assert actual["param_groups"] == expected["param_groups"]


@pytest.mark.parametrize("optimizer_class", [optim.Lion, optim.ScheduleFreeAdamW, optim.from_rule("adam")])
def test_module_provides_parameter_names(optimizer_class):
    model = make_model()
    assert "parameter '1.bias'" in optimizer_class(model).plan()
    assert "parameter '1.bias'" in optimizer_class([model[1].bias], module=model).plan()


def test_copied_optimizer_refers_to_the_copied_module():
    model = make_model()
    copied_model, copied_optimizer = copy.deepcopy((model, optim.Adam(model)))
    assert get_parameters(copied_optimizer)[0] is copied_model[0].weight
    assert "parameter '0.weight'" in copied_optimizer.plan()


def test_parameter_list_is_accepted_as_parameters():
    parameters = nn.ParameterList([torch.ones(2)])
    assert get_parameters(optim.SGD(parameters))[0] is parameters[0]


def test_subclass_creates_groups_from_the_module():
    groups = RoutingSGD(make_model()).param_groups
    assert [(len(group["params"]), group["momentum"]) for group in groups] == [(2, 0.5), (2, 0)]


def test_explicit_groups_are_split_by_the_subclass_groups():
    model = make_model()
    groups = [
        {"params": model[0].named_parameters(), "lr": 0.25},
        {"params": model[1].named_parameters(), "momentum": 0.75},
    ]
    optimizer = RoutingSGD(groups, lr=0.5, module=model)
    assert [(group["param_names"], group["lr"], group["momentum"]) for group in optimizer.param_groups] == [
        (["weight"], 0.25, 0.5),
        (["bias"], 0.25, 0),
        (["weight"], 0.5, 0.75),
        (["bias"], 0.5, 0.75),
    ]


def test_invalid_module_arguments_raise():
    with pytest.raises(TypeError, match=r"module must be a torch\.nn\.Module, got str"):
        optim.SGD(make_model().parameters(), module="model")
    with pytest.raises(TypeError, match="two different modules"):
        optim.SGD(make_model(), module=make_model())
    with pytest.raises(ValueError, match="empty parameter list"):
        optim.SGD(nn.Tanh())
