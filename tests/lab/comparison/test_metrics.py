"""Dict batches, models that return their loss, and accuracy."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from talweg import lab
from tests.lab.comparison.problems import get_losses, make_classification_problem

pytestmark = [pytest.mark.cpu, pytest.mark.lab, pytest.mark.usefixtures("shorten_timings")]


class Passthrough(nn.Module):
    """A model whose output is its input."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        return self.scale * inputs


class Classifier(nn.Linear):
    """A model that returns its loss if it gets labels."""

    def __init__(self, make_output):
        super().__init__(4, 2)
        self.make_output = make_output

    def forward(self, features, labels=None):
        logits = super().forward(features)
        return (
            logits
            if labels is None
            else self.make_output(loss=F.cross_entropy(logits, labels), logits=logits)
        )


def get_initial_accuracy(model, data, loss=None):
    problem = lab.Problem(model, data, loss, validation=data, epochs=1)
    return lab.compare(problem, "sgd:lr=0").records()[0]["validation_accuracy"]


@pytest.mark.parametrize("make_output", [dict, SimpleNamespace])
@pytest.mark.parametrize("loss", [None, F.cross_entropy])
@pytest.mark.parametrize(
    "convert",
    [
        lambda inputs, labels: (inputs, labels),
        lambda inputs, labels: {"labels": labels, "features": inputs},
        lambda inputs, labels: [{"features": x, "labels": y} for x, y in zip(inputs, labels)],
        lambda inputs, labels: [
            {"features": x, "label": y} for x, y in zip(inputs.tolist(), labels.tolist())
        ],
    ],
    ids=["tuple", "dict of columns", "dicts of tensors", "dicts of lists"],
)
def test_dict_batches_and_model_losses_match_tuple_problem(convert, loss, make_output):
    reference = make_classification_problem(epochs=1, batch_size=16)
    problem = lab.Problem(
        lambda: Classifier(make_output), convert(*reference.train), loss, epochs=1, batch_size=16
    )
    (expected,) = lab.compare(reference, "sgd:lr=1").entries[0].runs
    (actual,) = lab.compare(problem, "sgd:lr=1").entries[0].runs
    assert get_losses(actual) == get_losses(expected)
    assert actual.scores == expected.scores


def test_hugging_face_causal_model_has_next_token_accuracy():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=8, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    tokens = (torch.arange(8) + torch.arange(40)[:, None]) % 8  # each token is the previous one plus 1
    data = transformers.BatchEncoding(
        {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    )
    problem = lab.Problem(lambda: transformers.GPT2LMHeadModel(config), data, steps=60)
    assert lab.compare(problem, "adamw:lr=0.03").records()[0]["validation_accuracy"] == 1


@pytest.mark.parametrize("shape", [(4,), (4, 1)])
@pytest.mark.parametrize(
    ("outputs", "loss", "expected"),
    [
        ([2.0, -1.0, 0.3, 0.2], F.binary_cross_entropy_with_logits, 0.75),
        ([0.6, 0.1, 0.7, 0.2], F.binary_cross_entropy_with_logits, 0.5),
        ([0.9, 0.2, 0.6, 0.7], F.binary_cross_entropy, 0.75),
        ([1.2, 0.2, 0.6, 0.7], F.mse_loss, 0.75),
    ],
)
def test_single_output_accuracy_uses_threshold_of_loss(outputs, loss, expected, shape):
    data = torch.tensor(outputs).view(shape), torch.tensor([1.0, 0.0, 1.0, 0.0]).view(shape)
    assert get_initial_accuracy(Passthrough, data, loss) == expected


@pytest.mark.parametrize("targets", [[0.0, 0.5, 1.0], [1.0, 1.0, 1.0]])
def test_regression_has_no_accuracy(targets):
    assert get_initial_accuracy(Passthrough, (torch.ones(3), torch.tensor(targets)), F.mse_loss) is None


@pytest.mark.parametrize("class_count", [3, 5], ids=["as many classes as tokens", "more classes"])
@pytest.mark.parametrize("class_axis", [1, 2])
def test_per_token_accuracy_skips_ignored_labels(class_axis, class_count):
    predictions = torch.tensor([[1, 2, 0], [1, 1, 2]])
    labels = torch.tensor([[1, 2, 0], [1, 0, -100]])
    logits = 5.0 * F.one_hot(predictions, class_count).movedim(2, class_axis)

    def compute_loss(output, targets):
        return F.cross_entropy(output.movedim(class_axis, 1), targets)

    assert get_initial_accuracy(Passthrough, (logits, labels), compute_loss) == 4 / 5
