"""The comparison from Python, on problems with closed-convert results."""

import dataclasses
import math
import random
import statistics

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import talweg
from talweg import lab
from talweg.lab.errors import InputError
from tests.lab.comparison.problems import (
    compare_at_constant_lr,
    get_losses,
    make_classification_problem,
    make_quadratic_problem,
    make_scalar_model,
)

pytestmark = [pytest.mark.cpu, pytest.mark.lab, pytest.mark.usefixtures("shorten_timings")]


def test_loss_curve_matches_closed_form():
    (entry,) = compare_at_constant_lr(make_quadratic_problem(), "sgd:lr=0.5", epochs=4)
    assert get_losses(entry.runs[0]) == pytest.approx([0.25**step / 2 for step in range(5)])
    assert [point.epoch for point in entry.runs[0].curve] == [0, 1, 2, 3, 4]


def test_rule_is_scored_at_eval_weights():
    theta = 1.0
    velocity = 0.0
    for _ in range(3):
        velocity = 0.9 * velocity - 0.1 * (theta + 0.9 * velocity)
        theta += velocity
    comparison = compare_at_constant_lr(make_quadratic_problem(), "nag:lr=0.1", epochs=3)
    assert comparison.records()[0]["train_loss"] == pytest.approx(theta**2 / 2, rel=1e-5)
    assert "eval_weights" in comparison.code


def test_scores_match_plain_torch_loop():
    test = make_classification_problem(1001).train
    problem = make_classification_problem(test=test, validation=test, batch_size="full", epochs=5)
    (record,) = compare_at_constant_lr(problem, "adam:lr=0.1", seeds=3).records()
    scores = []
    for seed in range(3):
        torch.manual_seed(seed)
        model = problem.model()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            F.cross_entropy(model(problem.train[0]), problem.train[1]).backward()
            optimizer.step()
        output = model(test[0])
        scores.append(
            (F.cross_entropy(output, test[1]).item(), (output.argmax(1) == test[1]).double().mean().item())
        )
    for name, values in zip(("test_loss", "test_accuracy"), zip(*scores)):
        assert record[name] == pytest.approx(statistics.mean(values), rel=1e-5)
        assert record["std"][name] == pytest.approx(statistics.stdev(values), rel=1e-3)


def test_rules_share_weights_batches_and_random_draws():
    inputs, labels = make_classification_problem(
        73
    ).train  # 65 are trained on, which is one more than four batches
    unseeded = random.Random(1)

    class Augmented:
        def __len__(self):
            return len(labels)

        def __getitem__(self, index):
            return inputs[index] * random.random() + np.random.rand(), labels[index]

    def make_model():
        layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
        nn.init.constant_(layers[3].bias[:1], unseeded.random())
        return layers

    problem = lab.Problem(make_model, Augmented(), F.cross_entropy, epochs=1, batch_size=16)
    before = torch.get_rng_state(), random.getstate()
    first, _, equivalent = compare_at_constant_lr(
        problem, ["sgd:lr=0.1", "adam", "momentum:lr=0.1,momentum=0"], seeds=2
    )
    assert list(map(get_losses, first.runs)) == list(map(get_losses, equivalent.runs))
    assert get_losses(first.runs[0]) != get_losses(first.runs[1])
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()


def test_model_shared_by_factory_is_not_modified():
    model = make_scalar_model()
    first, second = compare_at_constant_lr(
        dataclasses.replace(make_quadratic_problem(), model=lambda: model), ["sgd:lr=0.5"] * 2
    )
    assert model.weight.item() == 1 and get_losses(first.runs[0]) == get_losses(second.runs[0])


def test_each_epoch_is_a_new_permutation():
    trained_targets = []

    def compute_loss(output, targets):
        trained_targets.extend(targets.tolist() if output.requires_grad else [])
        return output.mean()

    compare_at_constant_lr(
        lab.Problem(
            make_scalar_model,
            (torch.ones(11, 1), torch.arange(11)),
            compute_loss,
            validation=(torch.ones(1, 1), torch.ones(1)),
        ),
        "sgd",
        epochs=2,
        batch_size=4,
    )
    first, second = trained_targets[-22:-11], trained_targets[-11:]
    assert sorted(first) == sorted(second) == list(range(11)) and first != second


@pytest.mark.parametrize(
    "convert",
    [
        list,
        lambda data: TensorDataset(*data),
        lambda data: list(zip(*data)),
        lambda data: (data[0].double().numpy(), data[1].int().numpy()),
        lambda data: (data[0].tolist(), data[1].tolist()),
    ],
)
def test_data_formats_give_equal_curves(convert):
    problem = make_classification_problem(epochs=1, batch_size=16)
    expected, actual = (
        compare_at_constant_lr(variant, "sgd:lr=1").entries[0].runs[0]
        for variant in (problem, dataclasses.replace(problem, train=convert(problem.train)))
    )
    assert get_losses(expected) == get_losses(actual)


def test_multiple_inputs_with_collate_and_sparse_gradients():
    def collate_texts(samples):
        offsets = torch.tensor([0] + [len(words) for words, _ in samples[:-1]]).cumsum(0)
        return (
            torch.tensor([w for words, _ in samples for w in words]),
            offsets,
            torch.tensor([y for _, y in samples]),
        )

    texts = [([0, 1, 1], 0), ([2], 1), ([1], 0), ([2, 3], 1)]
    problem = lab.Problem(
        lambda: nn.EmbeddingBag(4, 2, sparse=True),
        texts,
        F.cross_entropy,
        collate=collate_texts,
        validation=texts,
        epochs=10,
    )
    sgd, adam = compare_at_constant_lr(problem, ["sgd:lr=5", "adam:lr=0.5"]).records()
    assert sgd["train_accuracy"] == adam["train_accuracy"] == 1
    assert sgd["torch_step_us"] > 0 and adam["torch_step_us"] is None


@pytest.mark.parametrize("lr", [2.1, 1e30])
def test_divergence_is_reported_and_other_runs_continue(lr):
    comparison = compare_at_constant_lr(make_quadratic_problem(), [f"sgd:lr={lr}", "sgd:lr=0.5"])
    diverged, converged = comparison.records()
    assert (diverged["diverged"], diverged["train_loss"], converged["diverged"], converged["best"]) == (
        True,
        None,
        False,
        True,
    )
    assert "diverged" in str(comparison).splitlines()[3]
    assert "NaN" not in comparison.to_json() and "Infinity" not in comparison.to_json()


def test_loss_error_after_divergence_counts_as_divergence():
    def compute_loss(output, targets):
        return F.binary_cross_entropy(torch.sigmoid(output * output - output * output + output), targets)

    comparison = compare_at_constant_lr(
        dataclasses.replace(make_quadratic_problem(), loss=compute_loss), ["sgd:lr=1e30", "sgd:lr=1"]
    )
    assert [entry.diverged_count for entry in comparison] == [1, 0]


def test_rule_that_diverges_on_one_seed_is_not_best():
    class Steep(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = make_scalar_model()
            self.scale = 1 + 2 * torch.initial_seed()

        def forward(self, inputs):
            return self.scale * self.linear(inputs)

    comparison = compare_at_constant_lr(
        dataclasses.replace(make_quadratic_problem(), model=Steep), ["sgd:lr=1", "sgd:lr=0.01"], seeds=2
    )
    assert comparison.best is comparison.entries[1]
    assert "sgd lr=1 diverged in 1 of 2 runs" in str(comparison)


def test_common_loss_ignores_slow_rule():
    comparison = compare_at_constant_lr(
        make_quadratic_problem(), ["sgd:lr=0.5", "sgd:lr=0.75", "sgd:lr=0.001"], epochs=4
    )
    slow, fast, slowest = comparison
    assert comparison.common_loss == pytest.approx(0.25**4 / 2)
    assert slow.get_seconds_to_loss(comparison.common_loss).mean == slow.runs[0].curve[4].seconds
    assert fast.get_seconds_to_loss(comparison.common_loss).mean == fast.runs[0].curve[2].seconds
    assert slowest.get_seconds_to_loss(comparison.common_loss) is None


@pytest.mark.parametrize("curvature", [1e-3, 1, 1e7])
def test_tuning_finds_distant_lr(curvature):
    (entry,) = compare_at_constant_lr(make_quadratic_problem(curvature), "sgd", epochs=8, tune=True)
    assert entry.spec.hyperparameters["lr"] == pytest.approx(1 / curvature)


def test_each_round_halves_lrs_and_doubles_steps():
    (entry,) = compare_at_constant_lr(make_quadratic_problem(), "sgd:lr=1", epochs=8, tune=True)
    assert [trial.steps for trial in entry.trials] == [1] * 12 + [2] * 6 + [4] * 3 + [
        8
    ] * 3  # the best lr and both neighbors


def test_rule_that_diverges_at_every_lr_is_reported():
    (entry,) = compare_at_constant_lr(
        make_quadratic_problem(), talweg.rule(lambda x, g, *, lr=0.1: x / (0 * lr)), tune=True
    )
    assert entry.diverged_count == 1


def test_tuning_uses_validation_and_not_test_data():
    def make_data(weight):
        return torch.ones(2, 1), torch.full((2, 1), weight)

    problem = make_quadratic_problem(validation=make_data(0.7), test=make_data(0.0), epochs=1)
    comparison = compare_at_constant_lr(problem, ["sgd", "sgd:lr=0.001,maximize=true"], tune=True)
    assert comparison.entries[0].spec.hyperparameters["lr"] == 0.3
    assert "Lowest validation loss: sgd lr=0.3" in str(comparison)


@pytest.mark.parametrize("tune", [False, True])
def test_held_out_samples_are_never_trained_on(tune):
    trained, evaluated = set(), set()

    def compute_loss(output, targets):
        (trained if output.requires_grad else evaluated).update(targets.tolist())
        return output.square().mean()

    problem = lab.Problem(make_scalar_model, (torch.ones(50, 1), torch.arange(50)), compute_loss, epochs=1)
    compare_at_constant_lr(problem, "sgd", tune=tune)
    assert (len(trained), len(evaluated)) == (45, 50)


def test_rule_without_lr_is_not_tuned():
    halve = talweg.rule(lambda x, g: x - g / 2)
    (entry,) = compare_at_constant_lr(make_quadratic_problem(), halve, epochs=1, tune=True)
    assert not entry.trials and entry.get_loss("train").mean == pytest.approx(0.125)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": DataLoader([1])}, "pass its .dataset"),
        ({"train": torch.ones(3, 1)}, "must be a tuple"),
        ({"train": (torch.ones(3, 1),)}, r"not \(inputs, targets\)"),
        ({"test": (torch.ones(3, 1), torch.ones(2, 1))}, r"test must have a target .* \[3, 2\]"),
        ({"train": (torch.ones(0, 1), torch.ones(0, 1))}, "no samples"),
        ({"train": (torch.ones(1, 1), ["cat"])}, "must hold numbers"),
        ({"train": (torch.full((1, 1), math.nan), torch.ones(1, 1))}, "nan before any step"),
        ({"model": lambda: None}, "must return a torch.nn.Module"),
        ({"model": nn.ReLU}, "no parameters"),
        ({"loss": torch.sub}, r"one number, .* got shape \(10, 1\)"),
        ({"loss": None, "model": lambda: nn.Bilinear(1, 1, 1)}, "without loss="),
        ({"train": {"input": torch.ones(3, 1)}}, "targets under .labels."),
        ({"train": {"input": [[1], [1, 2]], "labels": [0, 1]}}, "rows of unequal length"),
        ({"steps": 1.5}, "steps must be"),
        ({"epochs": 0}, "epochs must be"),
    ],
)
def test_invalid_problem_raises(change, message):
    with pytest.raises(InputError, match=message):
        compare_at_constant_lr(dataclasses.replace(make_quadratic_problem(), **change), "sgd")


def test_plot_escapes_names_and_ignores_diverged_losses(tmp_path):
    comparison = compare_at_constant_lr(
        make_quadratic_problem(name=r"$\cost$"), [talweg.rule(_private), "sgd:lr=3", "sgd:lr=1e30"], seeds=2
    )
    comparison.save(tmp_path)  # as mathematics, the title would not parse_spec
    figure = comparison.figure()
    assert [text.get_text() for text in figure.legends[0].texts[:2]] == ["_private", "sgd lr=3 (diverged)"]
    assert figure.axes[0].get_ylim()[1] < 1


def _private(x, g):
    return x - g / 2


@pytest.mark.parametrize("dtypes", [(">f8", ">i2"), ("f2", "u2"), ("f4", "u8"), ("f4", "u1")])
def test_array_dtype_and_byte_order_do_not_change_curve(dtypes):
    def get_curve(dtypes):
        data = tuple(map(np.array, ([[0.5] * 4, [-2] * 4], [0, 1]), dtypes))
        (entry,) = compare_at_constant_lr(
            dataclasses.replace(make_classification_problem(), train=data), "sgd", epochs=2
        )
        return get_losses(entry.runs[0])

    assert get_curve(dtypes) == get_curve(("f4", "i8"))


def test_loss_class_instead_of_instance_raises():
    with pytest.raises(InputError, match=r"as in CrossEntropyLoss\(\)"):
        compare_at_constant_lr(
            dataclasses.replace(make_classification_problem(), loss=nn.CrossEntropyLoss), "sgd"
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: compare_at_constant_lr(make_scalar_model, ["sgd"]),
            "expected a talweg.lab.Problem, got function",
        ),
        (
            lambda: lab.compare(make_classification_problem(), "sgd", schedule="step"),
            "schedule must be .* got 'step'",
        ),
        (lambda: lab.digits(hidden=[0]), "hidden width must be a positive integer, got 0"),
        (
            lambda: compare_at_constant_lr(make_classification_problem(1), ["sgd"]),
            "at least 2 training samples",
        ),
        (
            lambda: compare_at_constant_lr(lab.Problem(make_scalar_model, "rows", F.mse_loss), ["sgd"]),
            "train must be .* got str",
        ),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_error_unrelated_to_divergence_is_raised():
    def compute_loss(output, targets):
        if output.requires_grad and output[0] < 0.9:
            raise RuntimeError("unrelated error")
        return F.mse_loss(output, targets)

    with pytest.raises(RuntimeError, match="unrelated error"):
        compare_at_constant_lr(
            dataclasses.replace(make_quadratic_problem(), loss=compute_loss), ["sgd:lr=0.01"], epochs=20
        )


def test_unknown_attribute_raises():
    assert not hasattr(lab, "compar")
