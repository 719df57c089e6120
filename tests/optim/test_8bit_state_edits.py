"""8-bit state under code that edits or swaps it."""

import copy

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from talweg import optim
from tests.helpers import assert_bitwise_equal, clone_parameters, make_parameters, run_steps


def create_stepped_optimizer(gradient):
    parameter = nn.Parameter(torch.zeros_like(gradient))
    optimizer = optim.Adam([parameter], lr=0.1, state_dtype="8bit")
    for _ in range(3):
        parameter.grad = gradient
        optimizer.step()
    return optimizer


def select_rows(optimizer, rows):
    """Prune or reorder the parameter's rows and those of each state tensor with its shape."""
    (parameter,) = optimizer.param_groups[0]["params"]
    pruned = nn.Parameter(parameter.detach()[rows].clone())
    optimizer.state[pruned] = {
        key: value[rows].clone() if value.shape == parameter.shape else value
        for key, value in optimizer.state.pop(parameter).items()
    }
    optimizer.param_groups[0]["params"] = [pruned]
    return pruned


@pytest.mark.parametrize("rows", [slice(3, None), slice(32, None), list(range(63, -1, -1))], ids=str)
def test_selecting_rows_raises_unless_the_state_is_decoded_first(rows):
    gradient = torch.logspace(-3, 0, 64)[:, None].repeat(1, 16)
    optimizer = create_stepped_optimizer(gradient)
    pruned = select_rows(optimizer, rows)
    pruned.grad = gradient[rows]
    before = pruned.detach().clone()
    with pytest.raises(ValueError, match=r"exp_avg_scales.*decode_state\(\)"):
        optimizer.step()
    assert_bitwise_equal(pruned.detach(), before)

    optimizer = create_stepped_optimizer(gradient)
    optimizer.decode_state()
    pruned = select_rows(optimizer, rows)
    pruned.grad = gradient[rows]
    optimizer.step()
    # With a constant gradient, each step of Adam equals lr.
    torch.testing.assert_close(before - pruned.detach(), torch.full_like(before, 0.1), rtol=0.2, atol=0)
    assert optimizer.state[pruned]["exp_avg"].dtype == torch.uint8


def permute_in_place(codes):
    codes.copy_(codes.flip(0))


def permute_by_assigning_data(codes):
    codes.data = codes.flip(0)


@pytest.mark.parametrize("permute_rows", [permute_in_place, permute_by_assigning_data])
def test_permuting_the_rows_of_the_same_tensor_raises(permute_rows, backend):
    (parameter,) = make_parameters((64, 16))
    optimizer = run_steps(optim.Adam([parameter], state_dtype="8bit", backend=backend), 3)
    permute_rows(optimizer.state[parameter]["exp_avg"])
    before = parameter.detach().clone()
    with pytest.raises(ValueError, match=r"exp_avg_scales.*decode_state\(\)"):
        optimizer.step()
    assert_bitwise_equal(parameter.detach(), before)


def test_slicing_the_codes_and_cloning_the_scales_raises():
    gradient = torch.logspace(-3, 0, 64)[:, None].repeat(1, 16)
    optimizer = create_stepped_optimizer(gradient)
    pruned = select_rows(optimizer, slice(3, None))  # the number of blocks is unchanged
    optimizer.state[pruned] = {key: value.clone() for key, value in optimizer.state[pruned].items()}
    pruned.grad = gradient[3:]
    with pytest.raises(ValueError, match=r"exp_avg_scales.*decode_state\(\)"):
        optimizer.step()


def test_restoring_codes_and_scales_in_place_is_accepted():
    gradient = torch.logspace(-3, 0, 130)
    optimizer, reference = create_stepped_optimizer(gradient), create_stepped_optimizer(gradient)
    (state,), (reference_state,) = run_steps(optimizer, 2).state.values(), reference.state.values()
    for key, value in state.items():
        value.copy_(reference_state[key])
    for entry in (optimizer, reference):
        entry.param_groups[0]["params"][0].detach().zero_()
    assert_bitwise_equal(*(run_steps(entry, 1).state_dict()["state"] for entry in (optimizer, reference)))


def test_replaced_codes_are_freed():
    optimizer = create_stepped_optimizer(torch.ones(130))
    (state,) = optimizer.state.values()
    storage = StorageWeakRef(state["exp_avg"].untyped_storage())
    state.update({key: value.clone() for key, value in state.items()})
    assert storage.expired()
    optimizer.step()


def test_copying_or_zeroing_the_codes_is_accepted():
    gradient = torch.logspace(-3, 0, 130)
    optimizer, reference = create_stepped_optimizer(gradient), create_stepped_optimizer(gradient)
    (state,), (reference_state,) = optimizer.state.values(), reference.state.values()
    state["exp_avg_sq"] = state["exp_avg_sq"].clone()
    state["exp_avg"] = torch.zeros_like(state["exp_avg"])
    reference_state["exp_avg"].zero_()
    assert_bitwise_equal(*(run_steps(entry, 1).state_dict()["state"] for entry in (optimizer, reference)))


@pytest.mark.skipif(torch.__version__ < "2.16", reason="uses an API of torch 2.16")
@pytest.mark.parametrize("is_transposed", [False, True], ids=["saved as bytes", "saved as bfloat16"])
def test_swapped_in_state_is_updated_in_place(is_transposed):
    values = torch.randn(13, 10)
    parameter = nn.Parameter(values.T if is_transposed else values)
    optimizer = run_steps(optim.Adam([parameter], state_dtype="8bit"), 2)
    (swapped_parameter,) = clone_parameters(optimizer.param_groups[0]["params"])
    swapped_state = copy.deepcopy(optimizer.state_dict())
    with optim.swap_in_optimizer_params_and_state(optimizer, {"weight": swapped_parameter}, swapped_state):
        run_steps(optimizer, 2, seed=1)
    run_steps(optimizer, 2, seed=1)
    assert_bitwise_equal([swapped_parameter], optimizer.param_groups[0]["params"])
    assert_bitwise_equal(swapped_state["state"], optimizer.state_dict()["state"])
