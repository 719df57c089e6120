"""PyTorch's schedulers, weight averaging, GradScaler, hooks, profiler and compiler.

Most tests run one training loop twice, with `talweg.optim` and with `torch.optim`, and compare the results.
"""

import inspect
import math
from typing import NamedTuple

import pytest
import torch
from torch.optim import lr_scheduler, swa_utils
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from talweg import optim
from tests.helpers import assert_bitwise_equal, get_parameters, save_and_load
from tests.integration.training import (
    assert_compiled,
    assert_parameters_close,
    compute_loss,
    gather_parameters,
    make_batch,
    make_model,
    train_clipped_reference,
    train_model,
)
from tests.internals import count_llvm_compilations

SCHEDULER_OPTIONS = {
    "LambdaLR": {"lr_lambda": lambda step: step / 4},
    "MultiplicativeLR": {"lr_lambda": lambda step: 0.8},
    "StepLR": {"step_size": 2},
    "MultiStepLR": {"milestones": [2, 5]},
    "ConstantLR": {"total_iters": 3},
    "LinearLR": {"total_iters": 4},
    "ExponentialLR": {"gamma": 0.7},
    "PolynomialLR": {"total_iters": 6},
    "CosineAnnealingLR": {"T_max": 5},
    "CosineAnnealingWarmRestarts": {"T_0": 3},
    "CyclicLR": {"base_lr": 0.001, "max_lr": 0.05, "step_size_up": 2},
    "OneCycleLR": {"max_lr": 0.05, "total_steps": 9},
    "ReduceLROnPlateau": {"patience": 1},
    "SequentialLR": {"milestones": [3]},
    "ChainedScheduler": {},
}


class TrainingRun(NamedTuple):
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer


def create_run(optim_module, class_name="AdamW", use_tensor_lr=False, **options):
    model = make_model()
    lr = torch.tensor(0.01) if use_tensor_lr else 0.01
    return TrainingRun(model, getattr(optim_module, class_name)(model.parameters(), lr=lr, **options))


def create_run_and_reference(*args, **kwargs):
    return create_run(optim, *args, **kwargs), create_run(torch.optim, *args, **kwargs)


def assert_compiled_run_matches(run, reference_run):
    assert_parameters_close(run.model, reference_run.model)
    assert_compiled(run.optimizer)


def create_scheduler(name, optimizer):
    options = dict(SCHEDULER_OPTIONS[name])
    if name in ("SequentialLR", "ChainedScheduler"):
        options["schedulers"] = [
            create_scheduler("LinearLR", optimizer),
            create_scheduler("ExponentialLR", optimizer),
        ]
    return getattr(lr_scheduler, name)(optimizer=optimizer, **options)


def test_scheduler_table_covers_all_torch_schedulers():
    class_names = {name for name in lr_scheduler.__all__ if inspect.isclass(getattr(lr_scheduler, name))}
    assert class_names - {"LRScheduler"} <= SCHEDULER_OPTIONS.keys()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("use_tensor_lr", [False, True], ids=["float", "tensor"])
@pytest.mark.parametrize("class_name", ["SGD", "AdamW"])
@pytest.mark.parametrize("scheduler_name", SCHEDULER_OPTIONS)
def test_scheduler_matches_torch_without_recompiling(scheduler_name, class_name, use_tensor_lr):
    run, reference_run = create_run_and_reference(class_name, use_tensor_lr)
    metrics = [1.0] if scheduler_name == "ReduceLROnPlateau" else []
    compilation_counts = []
    for model, optimizer in (run, reference_run):
        scheduler = create_scheduler(scheduler_name, optimizer)
        for step in range(8):
            train_model(model, optimizer, [step])
            scheduler.step(*metrics)
            compilation_counts.append(count_llvm_compilations())
    assert_compiled_run_matches(run, reference_run)
    assert count_llvm_compilations() == compilation_counts[0]


@pytest.mark.parametrize("average_function", [None, swa_utils.get_ema_multi_avg_fn(0.8)], ids=["SWA", "EMA"])
def test_averaged_model_matches_torch(average_function):
    def train_averaged_model(model, optimizer):
        averaged_model = swa_utils.AveragedModel(model, multi_avg_fn=average_function)
        scheduler = swa_utils.SWALR(optimizer, swa_lr=0.002, anneal_epochs=3)
        for step in range(6):
            train_model(model, optimizer, [step])
            averaged_model.update_parameters(model)
            scheduler.step()
        return averaged_model

    run, reference_run = create_run_and_reference()
    assert_parameters_close(train_averaged_model(*run), train_averaged_model(*reference_run))
    assert_compiled(run.optimizer)


@pytest.mark.parametrize("unscale_and_clip", [False, True], ids=["scaled", "unscaled_and_clipped"])
@pytest.mark.parametrize("overflow_steps", [(0,), (2, 3)], ids=["first_step", "later_steps"])
def test_grad_scaler_skips_steps_that_overflow(overflow_steps, unscale_and_clip):
    run, reference_run = create_run_and_reference(eps=0.01)
    for model, optimizer in (run, reference_run):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for step in range(6):
            loss = compute_loss(model, step)
            if step in overflow_steps:
                loss = loss * math.inf
            scaler.scale(loss).backward()
            if unscale_and_clip:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 1024 / 2 ** len(overflow_steps)
        assert {int(state["step"]) for state in optimizer.state.values()} == {6 - len(overflow_steps)}
    assert_compiled_run_matches(run, reference_run)


def test_max_grad_norm_clips_gradients_after_grad_scaler_unscales_them():
    model, optimizer = create_run(optim, eps=0.01, max_grad_norm=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(6):
        scaler.scale(compute_loss(model, step)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    reference_model, expected_norm = train_clipped_reference(0.1, lr=0.01, eps=0.01)
    assert_parameters_close(model, reference_model)
    assert optimizer.grad_norm == pytest.approx(expected_norm, rel=1e-5)
    assert_compiled(optimizer)


def test_step_hooks_run_in_torch_order_and_can_replace_gradients():
    run, reference_run = create_run_and_reference("SGD")
    hook_calls = {run.optimizer: [], reference_run.optimizer: []}

    def make_recording_hook(label):
        def record_call(optimizer, args, kwargs):
            hook_calls[optimizer].append((label, len(args), sorted(kwargs)))

        return record_call

    def replace_gradients(optimizer, args, kwargs):
        for param in get_parameters(optimizer):
            param.grad = param.grad.sign()

    with (
        register_optimizer_step_pre_hook(make_recording_hook("global_pre")),
        register_optimizer_step_post_hook(make_recording_hook("global_post")),
    ):
        for model, optimizer in (run, reference_run):
            optimizer.register_step_pre_hook(replace_gradients)
            optimizer.register_step_pre_hook(make_recording_hook("pre"))
            optimizer.register_step_post_hook(make_recording_hook("post"))
            train_model(model, optimizer, range(3))
    assert_compiled_run_matches(run, reference_run)
    assert hook_calls[run.optimizer] == hook_calls[reference_run.optimizer]
    assert len(hook_calls[run.optimizer]) == 12  # 4 recording hooks on each of 3 steps


def test_state_dict_hooks_run_and_can_edit_checkpoint():
    def add_next_lr(_, state_dict):
        return state_dict | {"next_lr": 0.002}

    def apply_next_lr(_, state_dict):
        group = state_dict["param_groups"][0] | {"lr": state_dict["next_lr"]}
        return state_dict | {"param_groups": [group]}

    run, reference_run = create_run_and_reference()
    hook_calls = []
    for model, optimizer in (run, reference_run):
        hook_calls.clear()
        optimizer.register_state_dict_pre_hook(lambda _: hook_calls.append("pre_save"))
        optimizer.register_state_dict_post_hook(add_next_lr)
        optimizer.register_load_state_dict_pre_hook(apply_next_lr)
        optimizer.register_load_state_dict_post_hook(lambda _: hook_calls.append("post_load"))
        train_model(model, optimizer, range(3))
        optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
        train_model(model, optimizer, range(3, 6))
        assert hook_calls == ["pre_save", "post_load"]
        assert optimizer.param_groups[0]["lr"] == 0.002
    assert_compiled_run_matches(run, reference_run)


def test_profiler_records_each_step_and_zero_grad():
    run, reference_run = create_run_and_reference()
    for model, optimizer in (run, reference_run):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            train_model(model, optimizer, range(3))
        event_counts = {
            event.key: event.count for event in profile.key_averages() if "Optimizer" in event.key
        }
        assert event_counts == {"Optimizer.step#AdamW.step": 3, "Optimizer.zero_grad#AdamW.zero_grad": 3}
    assert_compiled_run_matches(run, reference_run)


@pytest.mark.parametrize("class_name", ["SGD", "AdamW"])
def test_compiled_training_step_matches_torch_without_recompiling(class_name):
    run, reference_run = create_run_and_reference(class_name)
    schedulers = [
        lr_scheduler.ExponentialLR(run.optimizer, gamma=0.8),
        lr_scheduler.ExponentialLR(reference_run.optimizer, gamma=0.8),
    ]

    # Inductor would need a C++ compiler, and `optimizer.step` is not part of the captured graph anyway.
    @torch.compile(backend="aot_eager")
    def run_training_step(inputs, targets):
        torch.nn.functional.mse_loss(run.model(inputs), targets).backward()
        run.optimizer.step()
        run.optimizer.zero_grad()

    torch.compiler.reset()
    for step in range(6):
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            run_training_step(*make_batch(step))
        train_model(reference_run.model, reference_run.optimizer, [step])
        for scheduler in schedulers:
            scheduler.step()
    assert_compiled_run_matches(run, reference_run)


def test_compiled_step_method_matches_uncompiled_step():
    model, optimizer = create_run(optim)
    compiled_step = torch.compile(optimizer.step, backend="aot_eager")
    for step in range(6):
        compute_loss(model, step).backward()
        compiled_step()
        optimizer.zero_grad()
    uncompiled_model = train_model(*create_run(optim))
    assert_bitwise_equal(gather_parameters(model), gather_parameters(uncompiled_model))
    assert_compiled(optimizer)
