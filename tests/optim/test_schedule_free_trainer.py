"""`optim.ScheduleFreeAdamW` under Hugging Face's Trainer, which calls its `train()` and `eval()`."""

import pytest
import torch

from talweg import optim
from tests.helpers import assert_bitwise_equal

transformers = pytest.importorskip("transformers")
schedulefree = pytest.importorskip("schedulefree")


class RegressionModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))

    def forward(self, inputs, labels):
        predictions = self.layers(inputs)[:, 0]
        return {"loss": (predictions - labels).square().mean()}


def train_and_evaluate(optimizer_class, output_directory, checkpoint=None, eval_steps=4, **options):
    """Train up to step 12, saving every 4 steps. Return the evaluation loss and the model's state dict."""
    torch.manual_seed(0)
    dataset = [{"inputs": row, "labels": row[0] * row[1]} for row in torch.randn(40, 6)]
    training_arguments = transformers.TrainingArguments(
        output_directory,
        max_steps=12,
        save_steps=4,
        eval_strategy="steps",
        eval_steps=eval_steps,
        use_cpu=True,
        lr_scheduler_type="constant",
        report_to=[],
        disable_tqdm=True,
    )
    optimizer_options = {"lr": 0.05, "weight_decay": 0.1, "warmup_steps": 3, **options}
    trainer = transformers.Trainer(
        RegressionModel(),
        training_arguments,
        train_dataset=dataset,
        eval_dataset=dataset,
        optimizer_cls_and_kwargs=(optimizer_class, optimizer_options),
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainer.evaluate()["eval_loss"], trainer.model.state_dict()


def test_trainer_evaluation_matches_reference_optimizer(tmp_path):
    loss, weights = train_and_evaluate(optim.ScheduleFreeAdamW, tmp_path / "talweg")
    expected_loss, expected_weights = train_and_evaluate(
        schedulefree.AdamWScheduleFree, tmp_path / "reference"
    )
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    torch.testing.assert_close(weights, expected_weights)


@pytest.mark.parametrize("options", [{}, {"ema_decay": 0.5, "state_dtype": "8bit"}], ids=str)
@pytest.mark.parametrize(("eval_steps", "is_saved_in_train_mode"), [(4, False), (3, True)])
def test_resumed_run_matches_uninterrupted_run(tmp_path, eval_steps, is_saved_in_train_mode, options):
    expected = train_and_evaluate(optim.ScheduleFreeAdamW, tmp_path, eval_steps=eval_steps, **options)
    checkpoint = tmp_path / "checkpoint-8"
    saved_group = torch.load(checkpoint / "optimizer.pt")["param_groups"][0]
    assert saved_group["train_mode"] is is_saved_in_train_mode

    actual = train_and_evaluate(
        optim.ScheduleFreeAdamW, tmp_path / "resumed", str(checkpoint), eval_steps, **options
    )
    assert_bitwise_equal(actual, expected)
