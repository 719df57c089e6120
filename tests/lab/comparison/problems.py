"""Small problems for the comparison's tests."""

import functools

import torch
from torch import nn
from torch.nn import functional as F

from talweg import lab


def compare_at_constant_lr(*args, **kwargs):
    return lab.compare(*args, schedule="constant", **kwargs)


def make_scalar_model():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    return model


def make_quadratic_problem(curvature=1.0, **options):
    """Return a problem whose loss is curvature·w² / 2, starting at w = 1."""
    data = torch.ones(10, 1), torch.zeros(10, 1)

    def compute_loss(output, targets):
        return curvature / 2 * F.mse_loss(output, targets)

    return lab.Problem(
        make_scalar_model, data, compute_loss, **{"batch_size": "full", "validation": data} | options
    )


def make_classification_problem(sample_count=65, **options):
    inputs = torch.randn(sample_count, 4, generator=torch.Generator().manual_seed(sample_count))
    labels = (inputs[:, 0] > 0).long()
    return lab.Problem(functools.partial(nn.Linear, 4, 2), (inputs, labels), F.cross_entropy, **options)


def get_losses(run):
    return [point.loss for point in run.curve]
