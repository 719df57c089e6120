"""`optim.ScheduleFreeAdamW` in train and eval mode, with the schedulefree package as the reference."""

import copy

import pytest
import torch

from talweg import optim
from tests.helpers import (
    assert_bitwise_equal,
    assert_close_in_float64,
    clone_parameters,
    get_parameters,
    make_parameters,
    run_steps,
    save_and_load,
)

schedulefree = pytest.importorskip("schedulefree")

NON_DEFAULT_HYPERPARAMETERS = {
    "lr": 0.05,
    "betas": (0.8, 0.95),
    "eps": 1e-3,
    "weight_decay": 0.1,
    "warmup_steps": 4,
    "r": 0.5,
    "weight_lr_power": 1.5,
}
parametrize_formats = pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.complex64, {}),
        (torch.bfloat16, {}),
        (torch.float16, {}),
        (torch.bfloat16, {"master_weights": True}),
        (torch.float32, {"state_dtype": "8bit", "max_grad_norm": 1.0, "skip_nonfinite": True}),
        (torch.float32, {"ema_decay": 0.7}),
    ],
    ids=str,
)


def create_reference(hyperparameters):
    """Return the reference optimizer in train mode, over new float64 parameters."""
    params = make_parameters((), (37,), (5, 3, 7), dtype=torch.float64)
    reference = schedulefree.AdamWScheduleFree(params, **hyperparameters, foreach=False)
    reference.train()
    return reference


def create_optimizer_and_reference(hyperparameters, **options):
    reference = create_reference(hyperparameters)
    params = clone_parameters(get_parameters(reference))
    return optim.ScheduleFreeAdamW(params, **hyperparameters, **options), reference


def assert_matches_reference(optimizer, reference):
    assert_close_in_float64(get_parameters(optimizer), get_parameters(reference))


def set_mode(optimizer, mode):
    """Call `optimizer.train()` or `optimizer.eval()`."""
    getattr(optimizer, mode)()


@pytest.mark.parametrize(
    "hyperparameters", [{}, NON_DEFAULT_HYPERPARAMETERS, {"betas": (1.0, 0.9), "weight_lr_power": 0}], ids=str
)
def test_parameters_match_reference_in_both_modes(hyperparameters, backend):
    optimizers = create_optimizer_and_reference(hyperparameters, backend=backend)
    for step in range(12):
        for optimizer in optimizers:
            run_steps(optimizer, 1, seed=step)
            optimizer.param_groups[0]["lr"] *= 3 if step % 2 else 0.2
        assert_matches_reference(*optimizers)
        for mode in ("eval", "eval", "train", "train"):  # Setting the current mode again is a no-op.
            for optimizer in optimizers:
                set_mode(optimizer, mode)
            assert_matches_reference(*optimizers)


def test_rule_defaults_match_reference():
    reference = create_reference({})
    optimizer = optim.from_rule("schedule_free_adamw")(clone_parameters(get_parameters(reference)))
    run_steps(optimizer, 20)
    run_steps(reference, 20)
    reference.eval()
    with optimizer.eval_weights():
        assert_matches_reference(optimizer, reference)


def test_lr_schedule_starting_at_zero_matches_reference():
    optimizers = create_optimizer_and_reference({"lr": 0.0})
    for optimizer in optimizers:
        run_steps(optimizer, 2)
        optimizer.param_groups[0]["lr"] = 0.1
        run_steps(optimizer, 3)
    assert_matches_reference(*optimizers)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_reference_checkpoint_resumes(mode):
    reference = run_steps(create_reference(NON_DEFAULT_HYPERPARAMETERS), 3)
    set_mode(reference, mode)
    resumed_optimizer = optim.ScheduleFreeAdamW(clone_parameters(get_parameters(reference)))
    resumed_optimizer.load_state_dict(save_and_load(reference.state_dict()))
    for optimizer in (resumed_optimizer, reference):
        optimizer.train()
        run_steps(optimizer, 4, seed=1)
    assert_matches_reference(resumed_optimizer, reference)


def test_parameter_edit_in_eval_mode_carries_over_to_train_mode():
    optimizers = create_optimizer_and_reference(NON_DEFAULT_HYPERPARAMETERS)
    for optimizer in optimizers:
        run_steps(optimizer, 5)
        optimizer.eval()
        get_parameters(optimizer)[1].data[::2] = 0.5
        optimizer.train()
    assert_matches_reference(*optimizers)


@parametrize_formats
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_checkpoint_from_either_mode_resumes_bitwise_identically(mode, dtype, options):
    shapes = [(130,), (4, 5)]
    expected_params = make_parameters(*shapes, dtype=dtype)
    saved_params = clone_parameters(expected_params)
    uninterrupted_optimizer = optim.ScheduleFreeAdamW(
        expected_params, **NON_DEFAULT_HYPERPARAMETERS, **options
    )
    run_steps(uninterrupted_optimizer, 6)
    run_steps(uninterrupted_optimizer, 4, seed=1)

    saved_optimizer = optim.ScheduleFreeAdamW(saved_params, **NON_DEFAULT_HYPERPARAMETERS, **options)
    run_steps(saved_optimizer, 6)
    with torch.inference_mode():
        set_mode(saved_optimizer, mode)

    # Load the optimizer's state before the model's weights.
    resumed_params = make_parameters(*shapes, dtype=dtype)
    resumed_optimizer = optim.ScheduleFreeAdamW(resumed_params, **options)
    resumed_optimizer.load_state_dict(save_and_load(saved_optimizer.state_dict()))
    for resumed_param, saved_param in zip(resumed_params, saved_params):
        resumed_param.data.copy_(saved_param)

    for optimizer in (copy.deepcopy(saved_optimizer), saved_optimizer, resumed_optimizer):
        optimizer.train()
        run_steps(optimizer, 4, seed=1)
        assert_bitwise_equal(get_parameters(optimizer), expected_params)
        assert "train_weights" not in optimizer.state_dict()["state"][0]


@parametrize_formats
def test_eval_mode_and_eval_weights_give_same_values_and_nest(dtype, options):
    params = make_parameters((70,), dtype=dtype)
    optimizer = run_steps(optim.ScheduleFreeAdamW(params, lr=0.3, **options), 8)
    train_values = clone_parameters(params)
    with optimizer.eval_weights():
        eval_values = clone_parameters(params)
        optimizer.eval()  # Hugging Face's `Trainer.evaluate()` makes this call.
        assert_bitwise_equal(params, eval_values)
        with pytest.raises(RuntimeError, match="inside eval_weights"):
            optimizer.train()
    assert_bitwise_equal(params, train_values)
    assert not torch.equal(eval_values[0], train_values[0])

    optimizer.eval()
    with optimizer.eval_weights():
        assert_bitwise_equal(params, eval_values)
    assert_bitwise_equal(params, eval_values)


@pytest.mark.parametrize("has_step_hook", [False, True])
def test_step_in_eval_mode_raises(has_step_hook):
    params = make_parameters((5,))
    optimizer = run_steps(optim.ScheduleFreeAdamW(params), 3)
    if has_step_hook:  # With a hook, `backward_step` falls back to `step`.
        optimizer.register_step_post_hook(lambda *_: None)
    optimizer.eval()
    eval_values = clone_parameters(params)
    with pytest.raises(RuntimeError, match=r"optimizer\.train\(\)"):
        optimizer.step()
    with pytest.raises(RuntimeError, match=r"optimizer\.train\(\)"):
        optimizer.backward_step(params[0].sum())
    assert_bitwise_equal(params, eval_values)


def test_mode_switch_leaves_never_updated_parameters_unchanged():
    params = make_parameters((5,), (3,))
    skipped_param, frozen_param = params
    initial_values = clone_parameters(params)
    optimizer = optim.ScheduleFreeAdamW(params, skip_nonfinite=True)
    skipped_param.grad = torch.full((5,), torch.nan)
    optimizer.step()

    with optimizer.eval_weights():
        assert_bitwise_equal(params, initial_values)
    for mode in ("eval", "train"):
        set_mode(optimizer, mode)
        assert_bitwise_equal(params, initial_values)
    assert frozen_param not in optimizer.state


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_eval_weights_equal_mean_of_iterates_for_constant_gradient(dtype):
    param = torch.ones(4096, dtype=dtype, requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = optim.ScheduleFreeAdamW([param], lr=1e-3)
    for _ in range(199):
        optimizer.step()
    optimizer.eval()
    # Iterate t is 1 - t * lr, and the mean of t over 1..199 is 100.
    assert param.float().mean().item() == pytest.approx(0.9, abs=2e-3)


def test_zero_beta1_raises():
    with pytest.raises(ValueError, match=r"beta1 must be in \(0, 1\]"):
        optim.ScheduleFreeAdamW(make_parameters((3,)), betas=(0.0, 0.999))
