"""`optim.Lion`, with the lion-pytorch package as the reference."""

import pytest
import torch

from talweg import optim
from tests.helpers import (
    assert_bitwise_equal,
    assert_close_in_float64,
    clone_parameters,
    make_parameters,
    run_steps,
    save_and_load,
)

lion_pytorch = pytest.importorskip("lion_pytorch")

parametrize_options = pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.05, "betas": (0.7, 0.9), "weight_decay": 0.3},
        {"lr": 0.05, "weight_decay": 0.01, "decoupled_weight_decay": True},
    ],
    ids=str,
)


@parametrize_options
def test_lion_matches_reference_under_lr_schedule(options, backend):
    params = make_parameters((), (37,), (5, 3, 7), dtype=torch.float64)
    reference_params = clone_parameters(params)
    optimizers = [
        optim.Lion(params, **options, backend=backend),
        lion_pytorch.Lion(reference_params, **options),
    ]
    for step in range(12):
        for optimizer in optimizers:
            run_steps(optimizer, 1, seed=step)
            optimizer.param_groups[0]["lr"] *= 3 if step % 2 else 0.4
        assert_close_in_float64(params, reference_params)


def test_lion_rule_defaults_match_reference():
    params = make_parameters((30,), dtype=torch.float64)
    reference_params = clone_parameters(params)
    run_steps(optim.from_rule("lion")(params), 30)
    run_steps(lion_pytorch.Lion(reference_params), 30)
    assert_close_in_float64(params, reference_params)


@parametrize_options
@pytest.mark.parametrize(
    ("source_class", "target_class"),
    [(lion_pytorch.Lion, optim.Lion), (optim.Lion, lion_pytorch.Lion)],
    ids=["from_reference", "to_reference"],
)
def test_lion_checkpoint_is_compatible_with_reference(source_class, target_class, options):
    source_params = make_parameters((30,), dtype=torch.float64)
    source_optimizer = run_steps(source_class(source_params, **options), 5)
    target_params = clone_parameters(source_params)
    target_optimizer = target_class(target_params, **options)
    target_optimizer.load_state_dict(save_and_load(source_optimizer.state_dict()))

    run_steps(source_optimizer, 5, seed=1)
    run_steps(target_optimizer, 5, seed=1)
    assert_close_in_float64(target_params, source_params)


def test_zero_gradient_and_zero_momentum_leave_parameter_unchanged():
    (param,) = make_parameters((9,))
    initial_value = param.detach().clone()
    param.grad = torch.zeros(9)
    optim.Lion([param], lr=1.0).step()
    assert_bitwise_equal(param.data, initial_value)


def test_bfloat16_parameters_accumulate_updates_smaller_than_one_ulp():
    param = torch.ones(4096, dtype=torch.bfloat16, requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = optim.Lion([param])  # The default lr is 1e-4.
    for _ in range(200):
        optimizer.step()
    assert param.float().mean().item() == pytest.approx(1 - 200 * 1e-4, abs=1e-3)


def test_decoupled_weight_decay_with_zero_lr_raises():
    with pytest.raises(ValueError, match="lr cannot be 0"):
        optim.Lion(make_parameters((3,)), lr=0, decoupled_weight_decay=True)
