"""Hugging Face Accelerate, with gradient clipping and gradient accumulation."""

import math

import pytest
import torch

from talweg import optim
from tests.helpers import assert_bitwise_equal
from tests.integration.training import (
    AUTOCAST_TOLERANCE,
    DEFAULT_TOLERANCE,
    assert_compiled,
    assert_parameters_close,
    compute_loss,
    gather_parameters,
    make_model,
)

accelerate = pytest.importorskip("accelerate")


@pytest.fixture(autouse=True)
def _reset_accelerator_state():
    """`AcceleratorState` is a process-wide singleton that stores the mixed-precision mode."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


class TrainingRun:
    """Trains with the AdamW of `optim_module`, which is `talweg.optim` or `torch.optim`."""

    def __init__(self, optim_module, precision="no", dtype=torch.float32, **options):
        self.accelerator = accelerate.Accelerator(
            cpu=True, mixed_precision=precision, gradient_accumulation_steps=2
        )
        model = make_model(dtype)
        self.unwrapped_optimizer = optim_module.AdamW(model.parameters(), lr=0.01, eps=0.01, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(self.unwrapped_optimizer, gamma=0.8)
        self.model, self.optimizer, self.scheduler = self.accelerator.prepare(
            model, self.unwrapped_optimizer, scheduler
        )

    def train_on_batches(self, batch_indices):
        for batch_index in batch_indices:
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(compute_loss(self.model, batch_index))
                if self.accelerator.sync_gradients:
                    self.accelerator.clip_grad_norm_(self.model.parameters(), 0.1)
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
        return self


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("no", DEFAULT_TOLERANCE), ("bf16", AUTOCAST_TOLERANCE)]
)
def test_training_matches_torch_adamw(precision, tolerance):
    run = TrainingRun(optim, precision).train_on_batches(range(12))
    reference_run = TrainingRun(torch.optim, precision).train_on_batches(range(12))
    assert_parameters_close(run.model, reference_run.model, tolerance)
    assert {int(state["step"]) for state in run.unwrapped_optimizer.state.values()} == {6}
    assert_compiled(run.unwrapped_optimizer)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "bf16", "state_dtype": "8bit", "ema_decay": 0.9},
        {"dtype": torch.bfloat16},
        {"dtype": torch.bfloat16, "master_weights": True},
    ],
    ids=str,
)
def test_resumed_run_matches_uninterrupted_run(options, tmp_path):
    uninterrupted_run = TrainingRun(optim, **options).train_on_batches(range(6))
    uninterrupted_run.accelerator.save_state(tmp_path)
    resumed_run = TrainingRun(optim, **options)
    resumed_run.accelerator.load_state(tmp_path)

    resumed_run.train_on_batches(range(6, 12))
    uninterrupted_run.train_on_batches(range(6, 12))
    assert_bitwise_equal(gather_parameters(resumed_run.model), gather_parameters(uninterrupted_run.model))
    assert_compiled(resumed_run.unwrapped_optimizer)


def test_skip_nonfinite_works_through_optimizer_wrapper():
    run = TrainingRun(optim, skip_nonfinite=True).train_on_batches([0])
    run.model[0].bias.grad.fill_(math.nan)
    run.train_on_batches([1])
    assert run.optimizer.optimizer.skipped_steps == 1
    assert_bitwise_equal(gather_parameters(run.model), gather_parameters(make_model()))
