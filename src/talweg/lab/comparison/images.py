"""The built-in image problems: a multilayer perceptron on scikit-learn's digits or on MNIST-format files."""

import functools
from collections.abc import Sequence
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from talweg.lab.comparison.idx import load_mnist_directory
from talweg.lab.comparison.problem import Problem
from talweg.lab.errors import InputError, check_positive_integer

CLASSIC_RULES = (
    "sgd:lr=1",
    "momentum:lr=0.3",
    "nag:lr=0.3",
    "count_scaled:lr=3",
    "adagrad:lr=0.1",
    "rprop:lr=0.0003,step_max=0.01",
    "rmsprop:lr=0.01",
    "adadelta:lr=10",
    "adam:lr=0.01",
    "nadam:lr=0.01",
)
"""Ten rules, with learning rates near their optimum on the digits."""
MAX_WEIGHT_COUNT = 10**9
_DIGITS_TEST_SIZE = 360
_DIGITS_VALIDATION_SIZE = 285  # leaves nine full batches of training data

type _LabeledImages = tuple[Tensor, Tensor]


def digits(hidden: Sequence[int] = (128,)) -> Problem:
    """Return the classification of scikit-learn's 1,797 handwritten digits.

    Args:
        hidden: The widths of the hidden layers, which have ReLU activations and Glorot-uniform weights.

    Returns:
        A problem with training, validation and test data, 30 epochs and a batch size of 128.
    """
    from sklearn.datasets import load_digits  # slow to import, and only this problem needs it

    images, labels = load_digits(return_X_y=True)
    indices = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).numpy()
    split_indices = np.split(indices, [_DIGITS_TEST_SIZE, _DIGITS_TEST_SIZE + _DIGITS_VALIDATION_SIZE])
    test, validation, train = (
        _to_tensors(images[rows], labels[rows], max_pixel=16) for rows in split_indices
    )
    rules = (*CLASSIC_RULES, "muon:lr=0.1")  # the optimum here, but too large for wider networks
    return _make_problem(
        "digits", train, test, hidden, validation=validation, rules=rules, epochs=30, batch_size=128
    )


def mnist(directory: str | PathLike[str], hidden: Sequence[int] = (500, 300)) -> Problem:
    """Return the classification of MNIST-format images, with pixels divided by 255.

    Args:
        directory: The directory of `train-images-idx3-ubyte`, `train-labels-idx1-ubyte`,
            `t10k-images-idx3-ubyte` and `t10k-labels-idx1-ubyte`, which may be gzipped or in a subdirectory
            `raw`. The spelling `.idx3-ubyte` and EMNIST's names are accepted too. A file may contain up to
            2 GiB of data.
        hidden: The widths of the hidden layers. The network may have up to 10⁹ weights.

    Returns:
        A problem with training and test data, 6 epochs and a batch size of 100.

    Raises:
        ValueError: If a file is missing or invalid.
    """
    path = Path(directory).expanduser()
    train, test = (_to_tensors(*split, max_pixel=255) for split in load_mnist_directory(path))
    return _make_problem(path.resolve().name, train, test, hidden, epochs=6, batch_size=100)


def make_mlp(widths: Sequence[int]) -> nn.Module:
    """Return linear layers with ReLU between them, Glorot-uniform weights and zero biases."""
    layers: list[nn.Module] = []
    for input_width, output_width in pairwise(widths):
        linear = nn.Linear(input_width, output_width)
        nn.init.xavier_uniform_(linear.weight)
        nn.init.zeros_(linear.bias)
        layers += [linear, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def _to_tensors(images: Any, labels: Any, max_pixel: int) -> _LabeledImages:
    pixels = torch.tensor(images).to(torch.get_default_dtype()).flatten(1).div_(max_pixel)
    return pixels, torch.tensor(labels).long()


def _make_problem(
    name: str, train: _LabeledImages, test: _LabeledImages, hidden: Sequence[int], **options: Any
) -> Problem:
    hidden_widths = [check_positive_integer("each hidden width", width) for width in hidden]
    class_count = int(max(train[1].max(), test[1].max())) + 1
    widths = [train[0].shape[1], *hidden_widths, class_count]
    weight_count = sum(input_width * output_width for input_width, output_width in pairwise(widths))
    if weight_count > MAX_WEIGHT_COUNT:
        raise InputError(
            f"hidden={hidden_widths} gives {weight_count:,} weights; the limit is {MAX_WEIGHT_COUNT:,}"
        )
    title = f"{name}, {'-'.join(map(str, widths))}"
    make_model = functools.partial(make_mlp, widths)
    return Problem(make_model, train, nn.functional.cross_entropy, test=test, name=title, **options)
