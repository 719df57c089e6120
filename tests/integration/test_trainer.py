"""Hugging Face's Trainer with `for_trainer`. The reference is the Trainer's default AdamW."""

import pytest
import torch

from talweg import optim
from tests.helpers import assert_bitwise_equal
from tests.integration.training import (
    AUTOCAST_TOLERANCE,
    assert_compiled,
    assert_parameters_close,
    gather_parameters,
)

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from talweg.optim.huggingface import for_trainer  # noqa: E402

TOKENS = torch.randint(50, (32, 8), generator=torch.Generator().manual_seed(0))
TRAINING_ARGUMENTS = {
    "learning_rate": 3e-3,
    "adam_beta1": 0.8,
    "adam_beta2": 0.95,
    "adam_epsilon": 1e-3,
    "weight_decay": 0.3,
    "warmup_steps": 2,
    "max_grad_norm": 0.1,
    "gradient_accumulation_steps": 2,
    "per_device_train_batch_size": 2,
    "max_steps": 6,
    "save_steps": 3,
    "use_cpu": True,
    "report_to": "none",
    "disable_tqdm": True,
}


def create_arguments(output_directory, **overrides):
    return transformers.TrainingArguments(str(output_directory), **(TRAINING_ARGUMENTS | overrides))


def create_trainer(arguments, optimizer_cls_and_kwargs, dtype=torch.float32):
    """Return a Trainer for a one-layer GPT-2 that has the same initial weights on every call."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).to(dtype)
    dataset = [{"input_ids": row, "labels": row} for row in TOKENS]
    return transformers.Trainer(
        model, arguments, train_dataset=dataset, optimizer_cls_and_kwargs=optimizer_cls_and_kwargs
    )


def train_with_talweg(
    arguments, optimizer_class=optim.AdamW, dtype=torch.float32, checkpoint=None, **options
):
    trainer = create_trainer(arguments, for_trainer(arguments, optimizer_class, **options), dtype)
    trainer.train(resume_from_checkpoint=None if checkpoint is None else str(checkpoint))
    return trainer


def train_with_default_adamw(arguments):
    trainer = create_trainer(arguments, optimizer_cls_and_kwargs=None)
    trainer.train()
    return trainer


def unwrap_optimizer(trainer):
    """Return the optimizer inside the Accelerate wrapper that `Trainer.train` adds."""
    return trainer.optimizer.optimizer


@pytest.mark.parametrize(
    ("bf16", "tolerance"), [(False, 1e-6), (True, AUTOCAST_TOLERANCE)], ids=["float32", "autocast"]
)
def test_training_matches_default_adamw(bf16, tolerance, tmp_path):
    arguments = create_arguments(tmp_path / "talweg", bf16=bf16)
    trainer = create_trainer(arguments, for_trainer(arguments))
    trainer.train()
    reference_trainer = train_with_default_adamw(create_arguments(tmp_path / "reference", bf16=bf16))
    assert_parameters_close(trainer.model, reference_trainer.model, tolerance)
    assert_compiled(unwrap_optimizer(trainer))


@pytest.mark.parametrize(
    ("class_name", "dtype", "bf16", "options"),
    [
        ("AdamW", torch.float32, False, {}),
        (
            "AdamW",
            torch.float32,
            True,
            {"state_dtype": torch.bfloat16, "ema_decay": 0.9, "skip_nonfinite": True},
        ),
        ("AdamW", torch.bfloat16, False, {"state_dtype": "8bit"}),
        ("AdamW", torch.bfloat16, False, {"master_weights": True}),
        ("ScheduleFreeAdamW", torch.float32, False, {}),
    ],
    ids=str,
)
def test_resumed_run_matches_uninterrupted_run(class_name, dtype, bf16, options, tmp_path):
    def train_from(checkpoint, output_directory):
        arguments = create_arguments(output_directory, bf16=bf16)
        return train_with_talweg(arguments, getattr(optim, class_name), dtype, checkpoint, **options)

    uninterrupted_trainer = train_from(None, tmp_path / "uninterrupted")
    resumed_trainer = train_from(tmp_path / "uninterrupted/checkpoint-3", tmp_path / "resumed")
    assert_bitwise_equal(
        gather_parameters(resumed_trainer.model), gather_parameters(uninterrupted_trainer.model)
    )
    assert_compiled(unwrap_optimizer(resumed_trainer))


def test_default_adamw_checkpoint_resumes_with_talweg(tmp_path):
    reference_trainer = train_with_default_adamw(create_arguments(tmp_path / "reference"))
    checkpoint = tmp_path / "reference/checkpoint-3"
    trainer = train_with_talweg(create_arguments(tmp_path / "talweg"), checkpoint=checkpoint)
    assert_parameters_close(trainer.model, reference_trainer.model, 1e-6)
    assert_compiled(unwrap_optimizer(trainer))


def test_optimizer_clipping_matches_trainer_clipping(tmp_path):
    trainer = train_with_talweg(create_arguments(tmp_path / "talweg", max_grad_norm=0), max_grad_norm=0.1)
    reference_trainer = train_with_default_adamw(create_arguments(tmp_path / "reference"))
    assert_parameters_close(trainer.model, reference_trainer.model, 1e-6)
    assert unwrap_optimizer(trainer).grad_norm > 0.1
    assert_compiled(unwrap_optimizer(trainer))


def test_learning_rate_changed_after_for_trainer_is_used(tmp_path):
    arguments = create_arguments(tmp_path)
    trainer = create_trainer(arguments, for_trainer(arguments))
    trainer.args.learning_rate = 0.25
    assert [group["lr"] for group in trainer.create_optimizer().param_groups] == [0.25, 0.25]


class KwargsForwardingAdamW(optim.AdamW):
    """A subclass whose signature does not name the hyperparameters that it accepts."""

    def __init__(self, params, **options):
        super().__init__(params, **options)


@pytest.mark.parametrize(
    ("optimizer_class", "options", "expected"),
    [
        (optim.NAdam, {"eps": 0.5}, {"betas": (0.8, 0.95), "eps": 0.5}),
        (KwargsForwardingAdamW, {}, {"betas": (0.8, 0.95), "eps": 1e-3}),
        (optim.Lion, {}, {"betas": (0.8, 0.95)}),
        (optim.from_rule("adam"), {}, {"beta1": 0.8, "beta2": 0.95, "eps": 1e-3}),
        (optim.RMSprop, {}, {"eps": 1e-8}),
        (optim.SGD, {"momentum": 0.7}, {"momentum": 0.7}),
    ],
)
def test_for_trainer_passes_arguments_that_apply_to_the_class(optimizer_class, options, expected, tmp_path):
    arguments = create_arguments(tmp_path)
    trainer = create_trainer(arguments, for_trainer(arguments, optimizer_class, **options))
    optimizer = trainer.create_optimizer()
    assert type(optimizer) is optimizer_class
    for group, weight_decay in zip(optimizer.param_groups, (0.3, 0), strict=True):
        expected_entries = expected | {"lr": 3e-3, "weight_decay": weight_decay}
        assert {key: group[key] for key in expected_entries} == expected_entries


def test_for_trainer_rejects_options_that_conflict_with_training_arguments(tmp_path):
    arguments = create_arguments(tmp_path)
    with pytest.raises(ValueError, match="weight_decay; set it in TrainingArguments"):
        for_trainer(arguments, weight_decay=0.1)
    with pytest.raises(ValueError, match="max_grad_norm=0 in TrainingArguments"):
        for_trainer(arguments, max_grad_norm=5.0)


def test_for_trainer_rejects_arguments_of_wrong_type(tmp_path):
    with pytest.raises(TypeError, match="TrainingArguments first"):
        for_trainer(optim.AdamW)
    with pytest.raises(TypeError, match="optimizer class"):
        for_trainer(create_arguments(tmp_path), "adamw")


def test_adafactor_matches_trainers_own_adafactor(tmp_path):
    trainer = create_trainer(create_arguments(tmp_path, optim="adafactor"), None, torch.float64)
    trainer.train()
    arguments = create_arguments(tmp_path)
    talweg_trainer = create_trainer(arguments, for_trainer(arguments, optim.Adafactor), torch.float64)
    talweg_trainer.train()
    assert_parameters_close(talweg_trainer.model, trainer.model, 1e-4)
