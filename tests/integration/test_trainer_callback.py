"""Evaluation weights in Hugging Face's Trainer, and what `for_trainer` passes to a class."""

import sys

import pytest
import torch
from torch import nn

from talweg import optim
from tests.helpers import assert_bitwise_equal

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
pytest.importorskip("accelerate")

from talweg.optim.huggingface import EvalWeightsCallback, for_trainer  # noqa: E402

pytestmark = pytest.mark.cpu

OPTIMIZERS = {"ema": (optim.AdamW, {"ema_decay": 0.7}), "schedule-free": (optim.ScheduleFreeAdamW, {})}
parametrize_optimizers = pytest.mark.parametrize("name", OPTIMIZERS)


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 1))

    def forward(self, inputs, labels):
        return {"loss": (self.layers(inputs)[:, 0] - labels).square().mean()}


def make_batch():
    inputs = torch.arange(32.0).view(8, 4).square().sin()
    return {"inputs": inputs, "labels": inputs[:, 0] + inputs[:, 1]}


def create_trainer(output_directory, optimizer_class, options, **arguments):
    """Return a Trainer whose every step sees the whole dataset, in order."""
    defaults = {"learning_rate": 0.05, "lr_scheduler_type": "constant", "max_grad_norm": 0, "max_steps": 7}
    args = transformers.TrainingArguments(
        output_directory,
        save_steps=3,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        **defaults | arguments,
    )
    batch = make_batch()
    return transformers.Trainer(
        Regression(),
        args,
        data_collator=lambda rows: batch,
        train_dataset=[{}] * 40,
        eval_dataset=[{}] * 8,
        optimizer_cls_and_kwargs=for_trainer(args, optimizer_class, **options),
        callbacks=[EvalWeightsCallback()],
    )


def compute_eval_state(name, step_count):
    """Return the evaluation weights after `step_count` steps of a plain training loop."""
    optimizer_class, options = OPTIMIZERS[name]
    model = Regression()
    optimizer = optimizer_class(model, lr=0.05, weight_decay=0, **options)
    for _ in range(step_count):
        optimizer.backward_step(model(**make_batch())["loss"])
    return optimizer.eval_state_dict()


@parametrize_optimizers
def test_checkpoints_and_the_trained_model_hold_the_evaluation_weights(name, tmp_path):
    trainer = create_trainer(tmp_path, *OPTIMIZERS[name])
    trainer.train()
    trainer.save_model(tmp_path / "export")
    for directory, step_count in [("checkpoint-3", 3), ("export", 7)]:
        actual = safetensors.load_file(tmp_path / directory / "model.safetensors")
        assert_bitwise_equal(actual, dict(compute_eval_state(name, step_count)))


@parametrize_optimizers
def test_resumed_run_is_exact(name, tmp_path):
    create_trainer(tmp_path, *OPTIMIZERS[name]).train()
    trainer = create_trainer(tmp_path / "resumed", *OPTIMIZERS[name])
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_bitwise_equal(trainer.model.state_dict(), compute_eval_state(name, 7))


@parametrize_optimizers
def test_best_model_is_selected_and_exported_with_the_evaluation_weights(name, tmp_path):
    # Selecting the highest loss makes an early checkpoint the best.
    selection = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = create_trainer(tmp_path, *OPTIMIZERS[name], eval_strategy="steps", eval_steps=3, **selection)
    trainer.train()
    expected_model = Regression().eval()
    expected_model.load_state_dict(compute_eval_state(name, 3))
    expected_loss = pytest.approx(expected_model(**make_batch())["loss"].item())
    assert trainer.state.best_metric == expected_loss
    assert trainer.evaluate()["eval_loss"] == expected_loss
    with trainer.optimizer.optimizer.eval_weights():
        assert_bitwise_equal(trainer.model.state_dict(), expected_model.state_dict())


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({}, (0.9, 0.99)), ({"adam_beta1": 0.8}, (0.8, 0.99))],
    ids=["default", "beta1"],
)
def test_lion_keeps_its_default_betas(arguments, expected, tmp_path):
    optimizer = create_trainer(tmp_path, optim.Lion, {}, **arguments).create_optimizer()
    assert optimizer.defaults["betas"] == expected


def test_class_that_routes_parameters_receives_the_model(tmp_path):
    class RoutingSGD(optim.SGD):
        def _create_param_groups(self, module):
            return [{"params": [module.layers[0].weight], "momentum": 0.5}]

    trainer = create_trainer(tmp_path, RoutingSGD, {}, weight_decay=0.25)
    groups = trainer.create_optimizer().param_groups
    assert groups[0]["params"] == [trainer.model.layers[0].weight]
    assert [(group["momentum"], group["weight_decay"]) for group in groups] == [
        (0.5, 0.25),
        (0, 0.25),
        (0, 0),
    ]


def test_muon_routes_the_model_within_the_decay_groups(tmp_path):
    trainer = create_trainer(tmp_path, optim.Muon, {}, weight_decay=0.25)
    trainer.model.layers.append(nn.Linear(1, 1)).insert(1, nn.Linear(8, 8))
    groups = trainer.create_optimizer().param_groups
    hidden_layer = trainer.model.layers[1]
    options = {
        id(entry): (group["use_muon"], group["weight_decay"]) for group in groups for entry in group["params"]
    }
    assert (options[id(hidden_layer.weight)], options[id(hidden_layer.bias)]) == ((True, 0.25), (False, 0))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs deferred annotations")
def test_class_with_a_deferred_annotation_is_accepted(tmp_path):
    class AnnotatedAdamW(optim.AdamW):
        def __init__(self, params: TypeCheckingOnlyName, lr: float = 1.0) -> None:  # noqa: F821
            super().__init__(params, lr=lr)

    assert create_trainer(tmp_path, AnnotatedAdamW, {}).create_optimizer().defaults["lr"] == 0.05
