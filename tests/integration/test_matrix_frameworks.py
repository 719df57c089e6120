"""Matrix rules inside Hugging Face's Trainer and Lightning."""

import pytest
import torch

from talweg import optim
from tests.helpers import assert_bitwise_equal
from tests.integration.training import (
    assert_parameters_close,
    compute_loss,
    gather_parameters,
    make_model,
    train_model,
)
from tests.optim.matrix.reference import parametrize_matrix_classes

pytestmark = pytest.mark.cpu


@parametrize_matrix_classes
def test_trainer_routes_the_model_and_resumes_exactly(cls, tmp_path):
    from tests.integration.test_trainer import create_arguments, train_with_talweg, unwrap_optimizer

    trainer = train_with_talweg(create_arguments(tmp_path / "first"), cls)
    optimizer = unwrap_optimizer(trainer)
    matrix_names = {route.name for route in optimizer.plan().routes if route.rule != "adamw"}
    layer_names = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    assert matrix_names == {f"transformer.h.0.{name}.weight" for name in layer_names}
    prefix = "" if cls is optim.SOAP else "adamw_"
    for group in optimizer.param_groups:
        assert (group["initial_lr"], group[f"{prefix}betas"], group[f"{prefix}eps"]) == (
            3e-3,
            (0.8, 0.95),
            1e-3,
        )
        assert group["weight_decay"] == (0.3 if group["params"][0].ndim == 2 else 0)

    checkpoint = tmp_path / "first" / "checkpoint-3"
    resumed_trainer = train_with_talweg(create_arguments(tmp_path / "second"), cls, checkpoint=checkpoint)
    assert_bitwise_equal(gather_parameters(resumed_trainer.model), gather_parameters(trainer.model))


@parametrize_matrix_classes
@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_matches_a_plain_loop(cls):
    lightning = pytest.importorskip("lightning")

    class RegressionModule(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_model()

        def training_step(self, batch_index):
            return compute_loss(self.model, batch_index)

        def configure_optimizers(self):
            return cls(self, lr=0.01, max_grad_norm=0.1)

    module, reference_model = RegressionModule(), make_model()
    options = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, **options)
    trainer.fit(module, torch.utils.data.DataLoader(range(6), batch_size=None))
    train_model(reference_model, cls(reference_model, lr=0.01, max_grad_norm=0.1))
    assert_parameters_close(module, reference_model, 0)
