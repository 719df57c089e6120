"""Compute the loss and the predicted classes of a batch."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from talweg.lab.comparison.datasets import Batch
from talweg.lab.errors import InputError


class ForwardResult(NamedTuple):
    loss: Tensor
    output: Any
    targets: Any


class Classification(NamedTuple):
    """One way to read a model's output as classes, with the loss that usually goes with it.

    `labels` is floating-point for a single-logit output, and an integer tensor otherwise.
    """

    predictions: Tensor
    labels: Tensor
    standard_loss: Tensor


def run_forward(model: nn.Module, loss_function: Callable[..., Tensor] | None, batch: Batch) -> ForwardResult:
    """Run `model` on `batch`. Without a `loss_function`, the model gets the targets and returns the loss."""
    targets = batch.get("labels") if isinstance(batch, Mapping) else batch[-1]
    if loss_function is None:
        output = model(**batch) if isinstance(batch, Mapping) else model(*batch)
        loss = _get_field(output, "loss")
    else:
        if not isinstance(batch, Mapping):
            output = model(*batch[:-1])
        elif targets is None:
            raise InputError(f'a dict batch needs its targets under "labels", got the keys {list(batch)}')
        else:
            output = model(**{key: value for key, value in batch.items() if key != "labels"})
        loss = loss_function(output, targets)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        actual = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        source = "the problem's loss" if loss_function else "without loss=, the model or its output's .loss"
        raise InputError(f"{source} must give a tensor of one number, the batch's mean; got {actual}")
    return ForwardResult(loss, output, targets)


def classify_batch(result: ForwardResult) -> Classification | None:
    """Return the predicted and the true classes, or None if the batch is not a classification.

    Shapes do not tell whether labels are shifted by one token, which axis of a square output holds the
    classes, or whether a single output is a logit or a probability. Of the readings that fit the shapes,
    this takes the one whose standard loss is closest to the actual loss.
    """
    logits = _get_field(result.output, "logits")
    if not isinstance(logits, Tensor) or not isinstance(result.targets, Tensor) or logits.ndim == 0:
        return None
    candidates = _list_multiclass_readings(logits.float(), result.targets)
    candidates += _list_binary_readings(logits.float(), result.targets)
    return min(
        candidates, key=lambda reading: float((reading.standard_loss - result.loss).abs()), default=None
    )


def compute_accuracy(classifications: list[Classification | None]) -> float | None:
    """Return the accuracy over several batches, or None unless all of them are classifications."""
    batches = [batch for batch in classifications if batch is not None]
    if not batches or len(batches) < len(classifications):
        return None
    labels = torch.cat([batch.labels for batch in batches])
    predictions = torch.cat([batch.predictions for batch in batches])
    is_constant_regression = labels.is_floating_point() and len(labels.unique()) < 2
    if is_constant_regression or len(labels) == 0:
        return None
    return int((predictions == labels).sum()) / len(labels)


def _get_field(output: Any, name: str) -> Any:
    """Return the key or attribute `name` of `output`, or else `output` itself."""
    return output.get(name, output) if isinstance(output, Mapping) else getattr(output, name, output)


def _list_multiclass_readings(logits: Tensor, targets: Tensor) -> list[Classification]:
    if targets.is_floating_point() or logits.ndim < 2:
        return []
    layouts = [(logits.movedim(1, -1), targets)]  # classes on axis 1, as in cross_entropy
    if logits.ndim > 2 and targets.ndim > 1:
        layouts += [(logits, targets), (logits[:, :-1], targets[:, 1:])]  # per token, and for the next token
    readings = []
    for scores, labels in layouts:
        if scores.shape[:-1] == labels.shape and scores.shape[-1] > 1:
            labels = labels.long()
            is_labeled = (labels >= 0) & (labels < scores.shape[-1])  # excludes an ignore_index such as -100
            scores = scores[is_labeled]
            labels = labels[is_labeled]
            readings.append(
                Classification(scores.argmax(-1), labels, functional.cross_entropy(scores, labels))
            )
    return readings


def _list_binary_readings(outputs: Tensor, targets: Tensor) -> list[Classification]:
    has_single_output = outputs.ndim == 1 or outputs.shape[-1] == 1
    labels = targets.flatten().float()
    if not has_single_output or outputs.numel() != len(labels) or not ((labels == 0) | (labels == 1)).all():
        return []
    outputs = outputs.flatten()
    readings = [
        Classification(outputs > 0, labels, functional.binary_cross_entropy_with_logits(outputs, labels)),
        Classification(outputs > 0.5, labels, functional.mse_loss(outputs, labels)),
    ]
    if ((outputs >= 0) & (outputs <= 1)).all():
        readings.append(
            Classification(outputs > 0.5, labels, functional.binary_cross_entropy(outputs, labels))
        )
    return readings
