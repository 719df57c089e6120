"""Code that builds, inspects or edits optimizers."""

import collections
import copy
import importlib
import pickle

import numpy as np
import pytest
import torch

import talweg
from talweg import optim
from tests.helpers import assert_bitwise_equal, clone_parameters, make_parameters, run_steps, save_and_load
from tests.oracles import TORCH_CLASSES

requires_torch_2_16 = pytest.mark.skipif(torch.__version__ < "2.16", reason="uses an API of torch 2.16")


@pytest.mark.parametrize("name", TORCH_CLASSES)
def test_optimizer_is_an_instance_of_the_torch_class(name):
    optimizer = getattr(optim, name)(make_parameters((2,)))
    assert isinstance(optimizer, getattr(torch.optim, name))
    assert isinstance(optimizer, torch.optim.AdamW) == (name == "AdamW")


@pytest.mark.parametrize("name", TORCH_CLASSES)
def test_submodule_has_the_talweg_class_and_the_torch_function(name):
    module = importlib.import_module(f"talweg.optim.{name.lower()}")
    torch_module = importlib.import_module(f"torch.optim.{name.lower()}")
    assert getattr(module, name) is getattr(optim, name)
    assert getattr(torch_module, name) is getattr(torch.optim, name)
    assert getattr(module, name.lower()) is getattr(torch_module, name.lower())
    assert getattr(optim, name.lower()) is module


@requires_torch_2_16
def test_functional_submodule_is_importable():
    from talweg.optim.functional import adamw

    assert adamw is torch.optim.functional.adamw


def test_optimizer_is_constructible_from_groups_with_clipping_and_skipping():
    (parameter,) = parameters = [torch.zeros(1, requires_grad=True)]
    source = optim.SGD(parameters, lr=1.0, max_grad_norm=0.5, skip_nonfinite=True)
    optimizer = optim.SGD(source.param_groups)
    optimizer.add_param_group({"params": make_parameters((2,))})
    for gradient in (10.0, torch.nan):
        parameter.grad = torch.tensor([gradient])
        optimizer.step()
    assert (parameter.item(), optimizer.skipped_steps) == (pytest.approx(-0.5), 1)


def test_appended_group_takes_missing_keys_from_the_defaults():
    parameter = torch.ones(1, requires_grad=True)
    optimizer = optim.AdamW(make_parameters((1,)), lr=0.1, weight_decay=0.1)
    optimizer.param_groups.append({"params": [parameter], "lr": 0.5})  # as SAM wrappers do
    parameter.grad = torch.zeros(1)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert parameter.item() == pytest.approx((1 - 0.5 * 0.1) ** 2)


def create_omegaconf_list(values):
    return pytest.importorskip("omegaconf").OmegaConf.create(values)


@pytest.mark.parametrize("create_sequence", [collections.UserList, np.array, create_omegaconf_list])
@pytest.mark.parametrize("optimizer_class", [optim.AdamW, optim.NAdam, optim.Lion])
def test_betas_of_any_sequence_type_load_with_weights_only(optimizer_class, create_sequence):
    first, second, third = make_parameters((2,), (2,), (2,))
    groups = [{"params": first}, {"params": second, "betas": create_sequence([0.5, 0.6])}, {"params": third}]
    optimizer = optimizer_class(groups, betas=create_sequence([0.8, 0.9]), lr=np.float64(0.1))
    optimizer.param_groups[2]["betas"] = create_sequence([0.1, 0.2])
    saved_groups = save_and_load(run_steps(optimizer, 1).state_dict())["param_groups"]
    assert [group["betas"] for group in saved_groups] == [(0.8, 0.9), (0.5, 0.6), (0.1, 0.2)]


@pytest.mark.parametrize("source", ["constructor", "group", "assignment", "update", "appended group"])
def test_from_rule_class_accepts_betas(source):
    parameters = make_parameters((5,), dtype=torch.float64)
    reference = torch.optim.Adam(clone_parameters(parameters), betas=(0.5, 0.6))
    options = {"betas": (0.5, 0.6)}
    group = {"params": parameters} | (options if source == "group" else {})
    optimizer = optim.from_rule("adam")([group], **options if source == "constructor" else {})
    if source == "assignment":
        optimizer.param_groups[0]["betas"] = options["betas"]
    elif source == "update":
        optimizer.param_groups[0].update(options)
    elif source == "appended group":
        optimizer.param_groups.append(optimizer.param_groups.pop() | options)
    run_steps(optimizer, 4)
    torch.testing.assert_close(parameters, run_steps(reference, 4).param_groups[0]["params"])


def test_from_rule_class_rejects_conflicting_or_invalid_betas():
    optimizer_class = optim.from_rule("adam")
    with pytest.raises(TypeError, match="either betas, or beta1 and beta2"):
        optimizer_class(make_parameters((1,)), beta1=0.5, betas=(0.5, 0.6))
    with pytest.raises(ValueError, match="betas must be a pair"):
        optimizer_class(make_parameters((1,)), betas=0.5)


def test_from_rule_class_follows_one_cycle_lr_after_a_load():
    results = []
    for optimizer_class in (optim.from_rule("adam"), torch.optim.Adam):
        parameters = [torch.ones(5, dtype=torch.float64, requires_grad=True)]
        optimizer = optimizer_class(parameters, foreach=False)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        for step in range(8):
            run_steps(optimizer, 1, seed=step).load_state_dict(save_and_load(optimizer.state_dict()))
            scheduler.step()
        results.append(parameters)
    torch.testing.assert_close(*results, rtol=1e-10, atol=0)


class FromRuleSubclass(optim.from_rule("adam")):
    pass


@pytest.mark.parametrize("optimizer_class", [optim.from_rule("adamw"), FromRuleSubclass])
def test_from_rule_class_and_instance_are_picklable(optimizer_class):
    assert pickle.loads(pickle.dumps(optimizer_class)) is optimizer_class
    optimizer = pickle.loads(pickle.dumps(optimizer_class(make_parameters((2,)), betas=(0.5, 0.6))))
    assert type(optimizer) is optimizer_class
    assert run_steps(optimizer, 1).param_groups[0]["betas"] == (0.5, 0.6)


@pytest.mark.parametrize("optimizer_class", [optim.Adam, optim.ScheduleFreeAdamW])
def test_loading_a_model_state_dict_raises_a_descriptive_error(optimizer_class):
    model = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"'state' and 'param_groups', got \['weight', 'bias'\]"):
        optimizer_class(model).load_state_dict(model.state_dict())
    with pytest.raises(TypeError, match="got str"):
        optimizer_class(model).load_state_dict("checkpoint.pt")


@pytest.mark.parametrize("saved_lr", [0.25, torch.tensor(0.25)], ids=["float", "tensor"])
def test_load_writes_into_tensor_hyperparameters(saved_lr):
    lr = torch.tensor(1.0)
    betas = torch.tensor(0.9), torch.tensor(0.9)
    parameter = torch.zeros(1, requires_grad=True)
    optimizer = optim.Adam([parameter], lr=lr, betas=betas)
    optimizer.load_state_dict(optim.Adam([parameter], lr=saved_lr, betas=(0.5, 0.75)).state_dict())
    assert (lr.item(), betas[0].item(), betas[1].item()) == (0.25, 0.5, 0.75)
    lr.fill_(2.0)
    parameter.grad = torch.ones(1)
    optimizer.step()
    assert parameter.item() == pytest.approx(-2.0)


def test_groups_that_share_a_tensor_lr_load_different_values():
    first, second = make_parameters((1,), (1,))
    optimizer = optim.SGD([{"params": first}, {"params": second}], lr=torch.tensor(1.0))
    source = optim.SGD([{"params": first, "lr": 0.5}, {"params": second, "lr": 0.25}])
    optimizer.load_state_dict(source.state_dict())
    assert [group["lr"].item() for group in optimizer.param_groups] == [0.5, 0.25]


def test_failed_load_leaves_a_tensor_lr_unchanged():
    lr = torch.tensor(1.0)
    saved = run_steps(optim.Adam(make_parameters((3,)), lr=0.5), 1).state_dict()
    with pytest.raises(ValueError, match="shape"):
        optim.Adam(make_parameters((2,)), lr=lr).load_state_dict(saved)
    assert lr.item() == 1.0


@requires_torch_2_16
@pytest.mark.parametrize("preserve_dtype", [True, False])
@pytest.mark.parametrize(
    ("saved_dtype", "weight_dtype"),
    [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32), (torch.float32, torch.float64)],
    ids=str,
)
def test_preserve_state_dtype_on_load_matches_torch(saved_dtype, weight_dtype, preserve_dtype):
    saved = run_steps(torch.optim.Adam(make_parameters((9,), dtype=saved_dtype)), 2).state_dict()
    (parameter,) = make_parameters((9,), dtype=weight_dtype)
    optimizer = optim.Adam([parameter])
    reference = torch.optim.Adam([parameter])
    with optim.preserve_state_dtype_on_load(preserve_dtype):
        optimizer.load_state_dict(saved)
        reference.load_state_dict(copy.deepcopy(saved))
    expected = reference.state[parameter]["exp_avg"]
    assert_bitwise_equal(optimizer.state[parameter]["exp_avg"], expected)
    assert run_steps(optimizer, 1).state[parameter]["exp_avg"].dtype == expected.dtype


@requires_torch_2_16
def test_casting_on_load_does_not_round_full_precision_state():
    parameters = make_parameters((9,), dtype=torch.bfloat16)
    optimizer = run_steps(optim.ScheduleFreeAdamW(parameters, ema_decay=0.5), 3)
    saved = save_and_load(optimizer.state_dict())
    with optim.preserve_state_dtype_on_load(False):
        optimizer.load_state_dict(saved)
    assert_bitwise_equal(optimizer.state_dict()["state"], saved["state"])


def test_from_rule_class_of_a_local_rule_survives_cloudpickle():
    cloudpickle = pytest.importorskip("cloudpickle")

    @talweg.rule
    def scaled_sgd(x, g, *, lr=0.5, beta1=1.0, beta2=1.0):
        return x - lr * beta1 * beta2 * g

    optimizer_class = pickle.loads(cloudpickle.dumps(optim.from_rule(scaled_sgd)))
    parameter = torch.zeros(1, requires_grad=True)
    optimizer_class([parameter], betas=(0.5, 0.25)).backward_step(parameter.sum())
    assert parameter.item() == -0.0625


@requires_torch_2_16
@pytest.mark.cpu
def test_make_fx_records_a_step_on_swapped_in_state():
    from torch.fx.experimental.proxy_tensor import make_fx

    (parameter,) = make_parameters((5,))
    optimizer = run_steps(optim.Lion([parameter], lr=0.1), 2)
    state_dict = copy.deepcopy(optimizer.state_dict())

    def apply_step(weight, gradient, states):
        weight.grad = gradient
        with optim.swap_in_optimizer_params_and_state(
            optimizer, {"weight": weight}, state_dict | {"state": states}
        ):
            optimizer.step()
        return weight

    def create_arguments():
        return parameter.detach().clone(), parameter.grad.clone(), copy.deepcopy(state_dict["state"])

    actual = make_fx(apply_step)(*create_arguments())(*create_arguments())
    optimizer.step()
    torch.testing.assert_close(actual, parameter.detach())


@requires_torch_2_16
def test_swapped_in_torch_state_counts_its_steps():
    (parameter,) = make_parameters((3,))
    optimizer = run_steps(optim.Adam([parameter]), 1)
    swapped_state = run_steps(torch.optim.Adam([parameter]), 2).state_dict()  # its step count is float32
    with optim.swap_in_optimizer_params_and_state(optimizer, {"weight": parameter}, swapped_state):
        run_steps(optimizer, 2)
    run_steps(optimizer, 1)
    assert (swapped_state["state"][0]["step"], optimizer.state[parameter]["step"]) == (4, 2)


def test_saved_step_counts_keep_their_values_on_the_cpu():
    optimizer = run_steps(optim.Adam(make_parameters((2,), (3,))), 3)
    steps = [state["step"] for state in optimizer.state_dict()["state"].values()]
    assert [(step.device.type, step.item()) for step in steps] == [("cpu", 3), ("cpu", 3)]


@pytest.mark.cpu
def test_step_counts_on_a_simulated_gpu_are_saved_on_the_cpu():
    from torch._subclasses import FakeTensorMode

    optimizer = run_steps(optim.Adam(make_parameters((2,), (3,))), 1)
    with FakeTensorMode():
        for state in optimizer.state.values():
            state["step"] = torch.empty((), dtype=torch.float64, device="cuda")
        saved_states = optimizer.state_dict()["state"]
    assert [state["step"].device.type for state in saved_states.values()] == ["cpu", "cpu"]
    assert [state["step"].device.type for state in optimizer.state.values()] == ["cuda", "cuda"]
