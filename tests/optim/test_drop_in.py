"""`talweg.optim` must have the interface and the observable behaviour of `torch.optim`."""

import functools
import importlib
import inspect
import re
import warnings

import pytest
import torch

from talweg import optim
from tests.helpers import (
    ADAM,
    OracleComparison,
    assert_bitwise_equal,
    clone_parameters,
    get_parameters,
    make_parameters,
    run_steps,
)
from tests.oracles import TORCH_CLASSES, OptimizerCase

OTHER_TORCH_CLASSES = ["Adafactor", "ASGD", "SparseAdam"]
parametrize_torch_classes = pytest.mark.parametrize("class_name", TORCH_CLASSES)


def get_positional_argument_names(optimizer_class):
    arguments = inspect.signature(optimizer_class).parameters.values()
    return [argument.name for argument in arguments if argument.kind is argument.POSITIONAL_OR_KEYWORD]


def get_torch_optimizer_info(class_name):
    """Return the entry of `class_name` in `optim_db`, the table that drives PyTorch's optimizer tests."""
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_optimizers import optim_db

    return next(info for info in optim_db if info.optim_cls.__name__ == class_name)


@pytest.mark.parametrize("class_name", [*TORCH_CLASSES, *OTHER_TORCH_CLASSES])
def test_signature_and_defaults_match_torch(class_name):
    talweg_class = getattr(optim, class_name)
    torch_class = getattr(torch.optim, class_name)
    assert get_positional_argument_names(talweg_class) == get_positional_argument_names(torch_class)
    assert set(inspect.signature(torch_class).parameters) <= set(inspect.signature(talweg_class).parameters)
    assert talweg_class(make_parameters((1,))).defaults == torch_class(make_parameters((1,))).defaults


def test_names_without_talweg_implementation_are_forwarded_to_torch():
    for name in set(torch.optim.__all__) - {*TORCH_CLASSES, *OTHER_TORCH_CLASSES, "Muon"}:
        assert getattr(optim, name) is getattr(torch.optim, name)
        assert name in optim.__all__
    assert not hasattr(optim, "Adamw")
    assert importlib.import_module("talweg.optim.lr_scheduler") is torch.optim.lr_scheduler
    assert importlib.import_module("talweg.optim.swa_utils") is torch.optim.swa_utils


@pytest.mark.cpu
@parametrize_torch_classes
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_optim_db_configurations_match_torch(class_name, dtype):
    for configuration in get_torch_optimizer_info(class_name).optim_inputs_func(device="cpu"):
        options = configuration.kwargs
        params = make_parameters((3, 4), (5,), dtype=dtype)
        reference_params = clone_parameters(params)
        optimizer = getattr(optim, class_name)(params, **options)
        reference = getattr(torch.optim, class_name)(reference_params, **options, foreach=False)
        actual = run_steps(optimizer, 7).state_dict()
        expected = run_steps(reference, 7).state_dict()

        # torch computes in float32 with tensor hyperparameters and with NAdam's `mu_product`.
        if class_name == "NAdam" or "tensor" in str(options):
            tolerances = {"rtol": 2e-5, "atol": 1e-7}
        else:
            tolerances = {"rtol": 1e-12, "atol": 1e-12}
        torch.testing.assert_close(params, reference_params, **tolerances)
        torch.testing.assert_close(actual["state"], expected["state"], **tolerances, check_dtype=False)
        assert actual["param_groups"][0].keys() == expected["param_groups"][0].keys()


@pytest.mark.cpu
@parametrize_torch_classes
def test_optim_db_invalid_inputs_raise_torch_errors(class_name):
    optimizer_class = getattr(optim, class_name)
    optimizer_info = get_torch_optimizer_info(class_name)
    for error_case in optimizer_info.optim_error_inputs_func(device="cpu", dtype=torch.float32):
        inputs = error_case.optimizer_error_input
        params = make_parameters((2,)) if inputs.params is None else inputs.params
        if "foreach=True" in error_case.error_regex:  # Only torch's foreach implementation has this limit.
            run_steps(optimizer_class(params, **inputs.kwargs), 1)
            continue
        with (
            warnings.catch_warnings(action="error"),
            pytest.raises(error_case.error_type, match=error_case.error_regex),
        ):
            optimizer_class(params, **inputs.kwargs).step()


@pytest.mark.parametrize(
    ("class_name", "options", "message"),
    [
        ("Adam", {"lr": -1}, "Invalid learning rate: -1 (lr must be in [0, inf), got -1.0)"),
        ("Adam", {"eps": -1}, "Invalid epsilon value: -1"),
        ("Adam", {"betas": (0.9,)}, "betas must be a pair"),
        ("Adam", {"ema_decay": 1.5}, "ema_decay must be in [0, 1], got 1.5"),
        ("Adam", {"max_grad_norm": 0}, "max_grad_norm must be in (0, inf], got 0"),
        ("SGD", {"nesterov": True}, "Nesterov momentum requires"),
        ("SGD", {"dampening": 1.5}, "dampening must be in [0, 1]"),
        ("Rprop", {"step_sizes": (2, 1)}, "Invalid step size values: 2, 1"),
        ("NAdam", {"form": "keras"}, "one of 'dozat', 'ruder', 'constant'"),
    ],
)
def test_invalid_constructor_argument_raises(class_name, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        getattr(optim, class_name)(make_parameters((1,)), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": -1}, "eps must be"),
        ({"max_grad_norm": 1.0}, "all groups at once"),
        ({"norm_group": "local"}, "all groups at once"),
    ],
)
def test_invalid_param_group_raises_and_is_not_added(options, message):
    optimizer = optim.Adam(make_parameters((1,)))
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": make_parameters((1,)), **options})
    assert len(optimizer.param_groups) == 1


def test_per_group_hyperparameters_match_torch(backend):
    initial_params = make_parameters((3,), (4,), (5,), dtype=torch.float64)

    def make_param_groups():
        first, second, third = clone_parameters(initial_params)
        return [
            {"params": [first], "lr": 0.5},
            {"params": [second], "initial_accumulator_value": 0.0, "weight_decay": 0.1},
            {"params": [third], "maximize": True},
        ]

    optimizer = run_steps(optim.Adagrad(make_param_groups(), backend=backend), 3)
    reference = run_steps(torch.optim.Adagrad(make_param_groups()), 3)
    torch.testing.assert_close(get_parameters(optimizer), get_parameters(reference))


def test_adagrad_uses_per_group_initial_accumulator_value():
    param = torch.zeros(3, requires_grad=True)
    param.grad = torch.ones(3)
    optim.Adagrad([{"params": [param], "initial_accumulator_value": 15.0}], lr=1.0).step()
    assert param.tolist() == [-0.25] * 3  # -1 / sqrt(15 + 1)


@pytest.mark.parametrize(
    ("case", "key"), [(OptimizerCase("Rprop"), "weight_decay"), (ADAM, "beta1")], ids=str
)
def test_group_key_that_torch_ignores_has_no_effect(case, key):
    comparison = OracleComparison(case, make_parameters((30,)))
    comparison.optimizer.param_groups[0][key] = 0.5
    comparison.step_and_compare(3)


def test_closure_is_called_once_with_grad_enabled():
    (param,) = make_parameters((3,))
    initial_value = param.detach().clone()
    losses = []

    def closure():
        loss = param.sum()
        loss.backward()
        losses.append(loss)
        return loss

    with torch.no_grad():
        returned_loss = optim.SGD([param], lr=1.0).step(closure)
    assert len(losses) == 1
    assert returned_loss is losses[0]
    assert_bitwise_equal(param.data, initial_value - 1)


def test_step_hook_runs_once_per_step_for_subclasses():
    class OverridingAdam(optim.Adam):
        def step(self, closure=None):
            return super().step(closure)

    class WrappingAdam(optim.Adam):
        _step = 0  # Subclasses often use this name for a counter, so the base class must not rely on it.

        @functools.wraps(optim.Adam.step)
        def step(self, closure=None):
            return super().step(closure)

    hook_calls = []
    for optimizer_class in (optim.Adam, optim.AdamW, OverridingAdam, WrappingAdam):
        hook_calls.clear()
        optimizer = optimizer_class(make_parameters((2,)))
        optimizer.register_step_post_hook(lambda caller, *_: hook_calls.append(caller))
        run_steps(optimizer, 1)
        assert hook_calls == [optimizer]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_follows_set_to_none(set_to_none):
    (param,) = make_parameters((2,))
    run_steps(optim.SGD([param]), 1).zero_grad(set_to_none)
    if set_to_none:
        assert param.grad is None
    else:
        assert param.grad.tolist() == [0, 0]


@pytest.mark.cpu
def test_plan_lists_backend_and_reason_without_allocating_state():
    (dense_param,) = make_parameters((8,))
    strided_param = torch.randn(4, 6)[:, :3].requires_grad_()
    optimizer = optim.Adam([("dense", dense_param), ("strided", strided_param)])
    assert optimizer.plan() == (
        "llvm: 1 tensor, 8 elements (dense float32 on cpu)\n"
        "    parameter 'dense'\n"
        "eager: 1 tensor, 12 elements (not a plain dense block of memory)\n"
        "    parameter 'strided'"
    )
    assert not optimizer.state


@pytest.mark.cpu
def test_adagrad_share_memory_keeps_state_shared_across_steps():
    case = OptimizerCase("Adagrad", {"initial_accumulator_value": 0.5})
    comparison = OracleComparison(case, make_parameters((5,)))
    comparison.optimizer.share_memory()
    comparison.step_and_compare(2)
    assert comparison.optimizer.state[comparison.params[0]]["sum"].is_shared()


@parametrize_torch_classes
def test_differentiable_step_passes_gradcheck(class_name):
    options = {"momentum": 0.9} if class_name == "SGD" else {}

    def run_two_steps(initial_value, gradient, lr):
        param = initial_value.clone()
        optimizer = getattr(optim, class_name)([param], lr=lr, differentiable=True, **options)
        for scale in (1.0, 0.7):
            param.grad = gradient * scale
            optimizer.step()
        return param

    initial_value, gradient = make_parameters((4,), (4,), dtype=torch.float64)
    lr = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
    with warnings.catch_warnings(action="ignore"):  # torch warns when `.grad` of a non-leaf is read.
        assert not torch.equal(run_two_steps(initial_value, gradient, lr), initial_value)
        assert torch.autograd.gradcheck(run_two_steps, (initial_value, gradient, lr))
