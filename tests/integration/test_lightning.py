"""Lightning, with gradient clipping and gradient accumulation."""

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

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

BATCHES_PER_EPOCH = 6


class RegressionModule(lightning.LightningModule):
    """Trains with the AdamW of `optim_module`, which is `talweg.optim` or `torch.optim`."""

    def __init__(self, optim_module, **options):
        super().__init__()
        self.model = make_model()
        self.optim_module = optim_module
        self.options = options

    def training_step(self, batch_index):
        return compute_loss(self.model, batch_index + BATCHES_PER_EPOCH * self.current_epoch)

    def configure_optimizers(self):
        optimizer = self.optim_module.AdamW(self.parameters(), lr=0.01, eps=0.01, **self.options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def train_module(module, precision="32-true", max_epochs=2, checkpoint_path=None, gradient_clip_val=0.1):
    trainer = lightning.Trainer(
        accelerator="cpu",
        precision=precision,
        max_epochs=max_epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=gradient_clip_val,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    batch_indices = torch.utils.data.DataLoader(range(BATCHES_PER_EPOCH), batch_size=None)
    trainer.fit(module, batch_indices, ckpt_path=checkpoint_path)
    return module


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("32-true", DEFAULT_TOLERANCE), ("bf16-mixed", AUTOCAST_TOLERANCE)]
)
def test_training_matches_torch_adamw(precision, tolerance):
    module = train_module(RegressionModule(optim), precision)
    reference_module = train_module(RegressionModule(torch.optim), precision)
    assert_parameters_close(module, reference_module, tolerance)
    (optimizer,) = module.trainer.optimizers
    assert_compiled(optimizer)


@pytest.mark.parametrize(
    ("precision", "options"),
    [
        ("32-true", {}),
        ("bf16-mixed", {"state_dtype": "8bit", "ema_decay": 0.9}),
        ("bf16-true", {}),
        ("bf16-true", {"master_weights": True}),
    ],
    ids=str,
)
def test_resumed_run_matches_uninterrupted_run(precision, options, tmp_path):
    checkpoint_path = tmp_path / "epoch-1.ckpt"
    interrupted_module = train_module(RegressionModule(optim, **options), precision, max_epochs=1)
    interrupted_module.trainer.save_checkpoint(checkpoint_path)

    resumed_module = train_module(
        RegressionModule(optim, **options), precision, checkpoint_path=checkpoint_path
    )
    uninterrupted_module = train_module(RegressionModule(optim, **options), precision)
    assert_bitwise_equal(gather_parameters(resumed_module), gather_parameters(uninterrupted_module))
    (optimizer,) = resumed_module.trainer.optimizers
    assert_compiled(optimizer)


def test_clipping_and_eval_weights_work_through_optimizer_wrapper():
    module = train_module(RegressionModule(optim, max_grad_norm=0.1, ema_decay=0.9), gradient_clip_val=None)
    assert_parameters_close(module, train_module(RegressionModule(torch.optim)))

    wrapper = module.optimizers()
    (optimizer,) = module.trainer.optimizers
    assert wrapper is not optimizer
    assert wrapper.grad_norm == optimizer.grad_norm
    assert optimizer.grad_norm > 0.1
    assert_compiled(wrapper)
    with wrapper.eval_weights(), pytest.raises(RuntimeError, match="inside eval_weights"):
        optimizer.step()
