"""Evaluation weights in Lightning."""

import pytest
import torch
from torch import nn

from talweg import optim
from tests.helpers import assert_bitwise_equal
from tests.integration.training import compute_loss, make_model, train_model

lightning = pytest.importorskip("lightning")

from talweg.optim.lightning import EvalWeightsCallback  # noqa: E402

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore:::lightning")]

BATCHES_PER_EPOCH = 3
OPTIMIZERS = {"ema": (optim.AdamW, {"ema_decay": 0.7}), "schedule-free": (optim.ScheduleFreeAdamW, {})}
parametrize_optimizers = pytest.mark.parametrize("name", OPTIMIZERS)


class RegressionModule(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.model = make_model().insert(1, nn.BatchNorm1d(33, affine=False))
        self.optimizer_name = name
        self.validation_losses = []

    def training_step(self, batch_index):
        return compute_loss(self.model, batch_index + BATCHES_PER_EPOCH * self.current_epoch)

    def validation_step(self, batch_index):
        self.validation_losses.append(compute_loss(self.model, 99))

    def configure_optimizers(self):
        optimizer_class, options = OPTIMIZERS[self.optimizer_name]
        return optimizer_class(self.parameters(), lr=0.05, **options)


def fit_module(name, directory, validate=False, checkpoint_path=None, **checkpoint_options):
    module = RegressionModule(name)
    checkpoints = lightning.pytorch.callbacks.ModelCheckpoint(
        directory, "{step}", save_top_k=-1, **checkpoint_options
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[checkpoints, EvalWeightsCallback()],
    )
    train_batches = torch.utils.data.DataLoader(range(BATCHES_PER_EPOCH), batch_size=None)
    validation_batches = torch.utils.data.DataLoader(range(1), batch_size=None) if validate else None
    trainer.fit(module, train_batches, validation_batches, ckpt_path=checkpoint_path)
    return module


def create_eval_module(name, step_count):
    """Return a module that holds the evaluation weights after `step_count` steps of a plain training loop."""
    module = RegressionModule(name)
    optimizer_class, options = OPTIMIZERS[name]
    optimizer = optimizer_class(module, lr=0.05, **options)
    train_model(module.model, optimizer, range(step_count))
    module.load_state_dict(optimizer.eval_state_dict())
    return module.eval()


@parametrize_optimizers
def test_validation_and_the_fitted_model_use_the_evaluation_weights(name, tmp_path):
    module = fit_module(name, tmp_path, validate=True)
    expected_modules = [create_eval_module(name, step_count) for step_count in (0, 3, 6)]
    expected_losses = [compute_loss(expected.model, 99).detach() for expected in expected_modules]
    assert_bitwise_equal(module.validation_losses, expected_losses)
    assert_bitwise_equal(module.state_dict(), expected_modules[-1].state_dict())


@parametrize_optimizers
@pytest.mark.parametrize("weights_only", [False, True])
def test_checkpoint_within_an_epoch_holds_the_evaluation_weights(name, weights_only, tmp_path):
    module = fit_module(name, tmp_path, every_n_train_steps=2, save_weights_only=weights_only)
    checkpoint = torch.load(tmp_path / "step=4.ckpt")
    assert_bitwise_equal(checkpoint["state_dict"], create_eval_module(name, 4).state_dict())
    assert_bitwise_equal(module.state_dict(), create_eval_module(name, 6).state_dict())


@parametrize_optimizers
def test_resumed_run_is_exact(name, tmp_path):
    fit_module(name, tmp_path)
    module = fit_module(name, tmp_path / "resumed", checkpoint_path=tmp_path / "step=3.ckpt")
    assert_bitwise_equal(module.state_dict(), create_eval_module(name, 6).state_dict())
